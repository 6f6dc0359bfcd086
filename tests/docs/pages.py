"""The pages of the docs, and their parts."""

import re
from pathlib import Path

from tests.support.helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
NO_ZIP = "a checkpoint that is not in the zipfile format"
FENCE = re.compile(r"^```(?P<language>\w*)\n(?P<body>.*?)^```$", re.DOTALL | re.MULTILINE)


def name_of(page: Path) -> str:
    return page.relative_to(ROOT).as_posix()


def read(page: str | Path) -> str:
    return (DOCS / page).read_text(encoding="utf-8")


def first_cells(text: str) -> list[str]:
    """The code that each row of a table starts with."""
    return re.findall(r"^\| `([^`]+)` \|", text, re.MULTILINE)
