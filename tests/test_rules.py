"""The laws that every rule obeys, from the example in its own file, and the rule file format."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import ckptcompat
from ckptcompat import UsageError
from ckptcompat.engine import releases
from ckptcompat.engine.rule_files import builtin_rules, read_rule
from ckptcompat.transforms.patterns import Pattern

from helpers import ROOT, assert_same, migrated, quietly

CHANGING = [rule for rule in builtin_rules() if rule.transforms]
REVERSIBLE = [rule for rule in CHANGING if rule.is_reversible and not rule.wrapper]


def example(rule, side):
    entries = rule.example[side]
    if rule.scope == "weights":
        return {key: torch.randn(shape) for key, shape in entries.items()}
    return {
        k: Counter({int(n): c for n, c in v.items()}) if isinstance(v, dict) else v
        for k, v in entries.items()
    }


def outline(entries):
    return [
        (key, value.shape if isinstance(value, torch.Tensor) else value) for key, value in entries.items()
    ]


def only(rule):
    return [other.id for other in builtin_rules() if other is not rule]


@pytest.mark.parametrize("rule", CHANGING, ids=lambda rule: rule.id)
def test_a_rule_turns_its_example_into_a_safe_file_once(rule):
    options = {"apply": [rule.id], "skip_rules": only(rule)}
    result, report = migrated(example(rule, "before"), **options)
    assert outline(result) == outline(example(rule, "after"))
    assert {change.rule for change in report.changes} == {rule.id}
    assert not migrated(result, **options)[1].needs_migration


@pytest.mark.parametrize("rule", REVERSIBLE, ids=lambda rule: rule.id)
def test_a_declared_inverse_restores_the_example(rule):
    before = example(rule, "before")
    after = quietly(ckptcompat.load, before, apply=[rule.id], skip_rules=only(rule))
    older = next(name for name in reversed(releases.KNOWN) if not rule.holds_in(Version(name)))
    assert_same(quietly(ckptcompat.load, after, to=older, skip_rules=only(rule)), before)


def test_every_rule_file_is_named_after_its_id_and_explains_itself():
    paths = list((ROOT / "rules").rglob("*.toml"))
    assert sorted(path.stem for path in paths) == sorted({rule.id for rule in builtin_rules()})
    for path in paths:
        rule = read_rule(path)
        assert rule.id == path.stem
        assert all((rule.explanation, rule.source, rule.example))


def test_the_manual_lists_every_id():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [info.id for info in ckptcompat.rules() if f"`{info.id}`" not in manual] == []


RULE = """
id = "mine"
title = "t"
grade = "exact"
[[transforms]]
verb = "rename"
key = "{**layer}.gamma"
to = "{**layer}.weight"
"""


def test_a_rule_file_may_have_a_bom_and_crlf():
    Path("r.toml").write_bytes(b"\xef\xbb\xbf" + RULE.replace("\n", "\r\n").encode())
    (edit,) = read_rule(Path("r.toml")).edits({"a.b.gamma": 1, "a.b.xgamma": 2}, forward=True)
    assert edit.written == {"a.b.weight": 1}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rename"', '"renam"', "transform 1.*Did you mean 'rename'"),
        ("title", "titel", "Did you mean 'title'"),
        ('to = "{**layer}.weight"', "", "transform 1 lacks the key 'to'"),
        ("{**layer}.weight", "{**block}.weight", "{block}"),
        ("{**layer}.gamma", "{layer.gamma", "malformed"),
        ('"exact"', "exact", "line 4"),
        ('id = "mine"', 'id = "mine"\nformat = 2', "Upgrade"),
        ('id = "mine"', 'id = "mine"\nrelease = 1.10', "expected str"),
    ],
)
def test_a_mistake_in_a_rule_file_is_reported_with_its_place(old, new, message):
    Path("r.toml").write_text(RULE.replace(old, new))
    with pytest.raises(UsageError, match=f"(?s)r.toml.*{message}"):
        read_rule(Path("r.toml"))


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
    with pytest.raises(UsageError, match="--to"):
        releases.resolve(text)
