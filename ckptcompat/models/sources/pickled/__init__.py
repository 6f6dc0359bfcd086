"""A pickled model is its own blueprint."""

from collections.abc import Mapping
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.models.sources.blueprint import Blueprint, Saved
from ckptcompat.models.sources.pickled.choosing import chosen
from ckptcompat.pipeline.opening import OpenCheckpoint

# By container, what runs the program that it holds.
_LOADERS = {
    "torchscript": "torch.jit.load(file)",
    "export": "torch.export.load(file).module()",
    "package": "torch.package.PackageImporter(file).load_pickle(...)",
}


def find(saved: Saved, opened: OpenCheckpoint, model_args: Mapping[str, Any]) -> Blueprint | None:
    if loader := _LOADERS.get(opened.container.id):
        raise UsageError(
            f"the model in a {opened.container.label} is code, and no code from a file is run",
            f"Name the class that it was made from, as in {spell(model='models/net.py:Net')}. "
            f"If you trust the file, name a function that returns {loader}.",
        )
    if not (found := chosen(opened, saved.select)):
        return None
    if model_args:
        raise UsageError(
            "a pickled model is rebuilt from its fields, and takes no arguments",
            f"Leave {spell('model_args')} out, or name the model's class with {spell('model')}.",
        )
    from ckptcompat.models.sources.pickled.building import blueprint

    return blueprint(saved, opened, found)
