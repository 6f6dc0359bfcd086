"""A zoo's report as files. Names and messages come from checkpoints and models, and stay text in each."""

import importlib

from ckptcompat.zoo.results import ZooReport


def render(form: str, report: ZooReport) -> str:
    """`form` is the name of a module here."""
    return str(importlib.import_module(f"{__name__}.{form}").render(report))
