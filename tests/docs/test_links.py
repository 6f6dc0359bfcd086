"""Every relative link in the docs leads to a file, and to a heading if it names one."""

import re

import pytest

from tests.docs.pages import FENCE, PAGES, name_of, read


def targets(page):
    text = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, target):
    path, _, anchor = target.partition("#")
    file = page.parent / path if path else page
    return file.exists() and (not anchor or anchor in anchors(file))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert [target for target in targets(page) if not resolves(page, target)] == []


def test_the_index_links_to_every_page():
    readme, index = PAGES[0], next(page for page in PAGES if page.name == "index.md")
    linked = {(index.parent / target.partition("#")[0]).resolve() for target in targets(index)}
    assert set(PAGES) - linked - {readme, index} == set()
