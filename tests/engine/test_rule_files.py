"""The format of rule files, patterns and releases."""

from pathlib import Path

import pytest
import torch
from packaging.version import Version

import ckptcompat
from ckptcompat import UsageError
from ckptcompat.core import releases
from ckptcompat.transforms.patterns import Pattern

RULE = """
id = "mine"
title = "t"
grade = "exact"
[[transforms]]
verb = "rename"
key = "{**layer}.gamma"
to = "{**layer}.weight"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_rule_file_may_be_saved_by_any_editor(encoding, newline):
    Path("r.toml").write_bytes(RULE.replace("\n", newline).encode(encoding))
    state = dict.fromkeys(["a.b.gamma", "a.b.xgamma"], torch.ones(1))
    assert list(ckptcompat.load(state, rules="r.toml")) == ["a.b.weight", "a.b.xgamma"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rename"', '"renam"', "transform 1.*Did you mean 'rename'"),
        ("title", "titel", "Did you mean 'title'"),
        ('to = "{**layer}.weight"', "", "transform 1 lacks the key 'to'"),
        ("{**layer}.weight", "{**block}.weight", r"{\*\*block}"),
        ("{**layer}.gamma", "{layer.gamma", "malformed"),
        ("{**layer}.weight", "**.weight", r"uses \*\*, which"),
        ('"mine"', '"zero-dim"', "built-in"),
        ("[[transforms]]", "[[cases]]\n[[cases.transforms]]\nkye = 1", "transform 1 of case 1.*'key'"),
        ('"exact"', "exact", "line 4"),
        ('id = "mine"', 'id = "mine"\nformat = 2', "Upgrade"),
        ('id = "mine"', 'id = "mine"\nrelease = 1.10', "expected str"),
    ],
)
def test_a_mistake_in_a_rule_file_is_reported_with_its_place(old, new, message):
    Path("r.toml").write_text(RULE.replace(old, new))
    with pytest.raises(UsageError, match=f"(?s)r.toml.*{message}"):
        ckptcompat.rules(rules="r.toml")


@pytest.mark.parametrize(
    ("pattern", "key", "matches"),
    [
        ("**.attn.bias", "h.0.attn.bias", True),
        ("**.attn.bias", "attn.bias", True),
        ("**.attn.bias", "h.0.c_attn.bias", False),
        ("*.bias", "a.b.bias", False),
        ("head.**", "head.fc.weight", True),
        ("head.**", "header.weight", False),
        ("{n}_g", "weight_hh_l0_g", True),
        ("{n}.{n}", "a.b", False),
        ("a+b.*", "aab.c", False),
    ],
)
def test_patterns_match_whole_segments(pattern, key, matches):
    assert (Pattern(pattern).match(key) is not None) == matches


@pytest.mark.parametrize(
    ("text", "release"),
    [
        ("1.x", "1.13"),
        ("0.x", "0.4.1"),
        ("0.3.x", "0.3.1"),
        ("1.10", "1.10"),
        ("2.0.1", "2.0"),
        ("v2.1.0+cu118", "2.1"),
    ],
)
def test_to_takes_a_release_or_a_series(text, release):
    assert releases.resolve(text) == Version(release)


@pytest.mark.parametrize("text", ["", "2", "3.x", "1.14", "9.0", "latest", "2.x.1", 1.10])
def test_to_refuses_what_is_no_release(text):
    with pytest.raises(UsageError, match=r"to=.* is not a PyTorch release"):
        ckptcompat.migrate("old.pth", to=text)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (RULE.replace("id =", "id\u00a0="), "no-break space in column 3"),
        (f"```toml{RULE}```\n", "lines of Markdown"),
        (RULE.replace('"t"', "\u201ct\u201d"), "straight quotes"),
    ],
)
def test_what_copying_from_a_web_page_brings_along_is_named(text, hint):
    Path("r.toml").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=hint):
        ckptcompat.rules(rules="r.toml")
