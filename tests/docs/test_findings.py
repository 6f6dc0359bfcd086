"""The page of findings lists the kinds that the source can report, each once."""

import ast
import re
from collections import Counter
from functools import cache

import ckptcompat

from tests.docs.pages import first_cells, read
from tests.support.helpers import ROOT

PACKAGE = ROOT / "ckptcompat"
LISTED = first_cells(read("reference/findings.md").partition("\n## Findings\n")[2])

# A kind often reaches `Finding` through a table or a helper. So in the layers that judge models, any
# string with the look of a kind counts as one, unless it is known to be something else.
JUDGING_LAYERS = {"api", "engine", "models", "verification", "workers", "zoo"}
LOOK_OF_A_KIND = re.compile(r"(?!utf-|latin-)[a-z][a-z0-9]*(-[a-z0-9]+)+")
NOT_KINDS = {
    *("as-is", "non-finite", "optimizer-group", "optimizer-state", "sharded-safetensors"),
    *("built-in", "conda-meta", "dist-packages", "site-packages", "system-err", "system-out"),
}
# The source puts these together from two parts.
COMPOSED = {"scheduler-mismatch", "scaler-mismatch"}


@cache
def nodes():
    """Each node of the package's source, with its layer."""
    return [
        (path.relative_to(PACKAGE).parts[0], node)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def kinds_in_the_source():
    for layer, node in nodes():
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding":
            yield from (kind.value for kind in node.args[:1] if is_text(kind))
        elif layer in JUDGING_LAYERS and is_text(node) and LOOK_OF_A_KIND.fullmatch(node.value):
            yield node.value


def test_every_kind_is_listed():
    kinds = set(kinds_in_the_source()) - NOT_KINDS - {rule.id for rule in ckptcompat.rules()}
    assert kinds - set(LISTED) == set(), "add it to docs/reference/findings.md, or to NOT_KINDS"


def test_every_listed_kind_is_in_the_source():
    assert set(LISTED) - COMPOSED - {node.value for _, node in nodes() if is_text(node)} == set()


def test_no_kind_is_listed_twice():
    assert [kind for kind, times in Counter(LISTED).items() if times > 1] == []
