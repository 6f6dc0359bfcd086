"""The generated parts of the docs say what the code does."""

import runpy

import ckptcompat

from tests.support.helpers import ROOT


def test_the_rule_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"


def test_the_manual_lists_every_id():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").rglob("*.md"))
    assert [info.id for info in ckptcompat.rules() if f"`{info.id}`" not in manual] == []
