"""The generated sections are fresh, and together they cover the public interface."""

import inspect
import re
import runpy

import pytest
import typer.main

import ckptcompat
from ckptcompat.cli.app import app

from tests.docs.pages import DOCS, PAGES, name_of, read

GENERATED = [page for page in PAGES if "\n<!-- generated: " in read(page)]


def arguments_of(section, page):
    return sorted(re.findall(rf"<!-- generated: {section} (\S+) -->", read(page)))


@pytest.mark.parametrize("page", GENERATED, ids=name_of)
def test_generated_sections_are_up_to_date(page):
    regenerated = runpy.run_path(str(DOCS / "generate.py"))["regenerated"]
    assert read(page) == regenerated(read(page)), "run `make docs`"


def test_every_command_has_a_section():
    assert arguments_of("command", "reference/cli.md") == sorted(typer.main.get_command(app).commands)


def test_every_function_has_a_section():
    functions = [name for name in ckptcompat.__all__ if inspect.isfunction(getattr(ckptcompat, name))]
    assert arguments_of("function", "reference/python.md") == sorted(functions)


def test_every_exported_name_is_described():
    described = re.findall(r"(?:^|`)(\w+)", read("reference/python.md"), re.MULTILINE)
    assert set(ckptcompat.__all__) - set(described) == set()
