"""The laws that every case of every rule obeys, from the example in its own file."""

import io
import re
import tomllib
from collections import Counter, OrderedDict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch import nn

import ckptcompat
from ckptcompat.core import releases
from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rules.loading import builtin_rules, read_rules
from ckptcompat.engine.rules.rule import Policy
from ckptcompat.models.describe import describe
from ckptcompat.tensors.bridge import Materializer, borrow
from ckptcompat.transforms.general.tensors import MatchShape
from ckptcompat.transforms.torch_history.layers import ExpectLayer, FromModel, Reroot

from tests.support.helpers import ROOT, migrated, quietly, saved

FILES = {
    path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted((ROOT / "rules").rglob("*.toml"))
}


def cases(wanted):
    numbers = Counter()
    rules = [rule for rule in builtin_rules() if wanted(rule)]
    ids = [f"{rule.id}-{numbers.update([rule.id]) or numbers[rule.id]}" for rule in rules]
    return pytest.mark.parametrize("rule", rules, ids=ids)


def value_of(spec, is_weight):
    """In a state dict a list is a shape. Elsewhere a tensor is a table with `shape` or `values`."""
    match spec:
        case list() if is_weight:
            return torch.rand(spec) + 0.5
        case list():
            return [value_of(item, False) for item in spec]
        case {"tuple": items}:
            return tuple(value_of(item, is_weight) for item in items)
        case {"shape": shape, "dtype": "qint8"}:
            return torch.quantize_per_tensor(torch.randn(shape), 0.1, 0, torch.qint8)
        case {"shape": shape}:
            return torch.randn(shape)
        case {"values": values}:
            return torch.tensor(values, dtype=getattr(torch, spec.get("dtype", "float32")))
        case {"dtype": name}:
            return getattr(torch, name)
        case dict() if spec:
            table = {int(k) if k.isdigit() else k: value_of(v, False) for k, v in spec.items()}
            return Counter(table) if all(type(x) is int for pair in table.items() for x in pair) else table
    return None if spec == {} else spec


def example(rule, side):
    torch.manual_seed(0)
    specs = rule.example.get(side, rule.example["before"])
    entries = OrderedDict((key, value_of(spec, rule.scope == "weights")) for key, spec in specs.items())
    # Without a tensor it would be no state dict.
    if rule.scope == "weights" and not any(
        isinstance(spec, list) for spec in rule.example["before"].values()
    ):
        entries["other.weight"] = torch.ones(1)
    if "metadata" in rule.example:
        entries._metadata = dict(rule.example["metadata"])
    return entries


def checkpoint(rule, entries):
    """The example where its rule looks for it, and the way back to it."""
    match rule.scope:
        case "optimizer-group":
            return {
                "state": {9: {}},
                "loss": torch.ones(1),
                "param_groups": [{"params": [], **entries}],
            }, lambda root: {
                key: value
                for key, value in root["param_groups"][0].items()
                if key in entries or key != "params"
            }
        case "optimizer-state":
            group = dict.fromkeys(rule.example["setup"]["options"], 0) | {"params": [9]}
            return {"state": {9: entries}, "param_groups": [group]}, lambda root: root["state"][9]
        case "scheduler":
            usual = {
                key: value for key, value in {"last_epoch": 1, "base_lrs": [1]}.items() if key not in entries
            }
            return usual | entries, lambda root: {
                key: value for key, value in root.items() if key not in usual
            }
    return entries, lambda root: root


class Holder(nn.Module):
    """Its buffers may hold any value."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination.update({prefix + name: value for name, value in self._buffers.items()})


def model_for(rule):
    """For a rule that needs one: its state dict is the example's result, and its layers those of the rule."""
    needs_shapes = any(isinstance(step, FromModel | MatchShape | Reroot) for step in rule.transforms)
    return built(rule, example(rule, "after"), class_of(rule)) if rule.layers or needs_shapes else None


def class_of(rule):
    expected = (step.classes for step in rule.transforms if isinstance(step, ExpectLayer))
    return next((names[0] for names in (*rule.layers.values(), *expected)), "Layer")


def built(rule, entries, class_name):
    kind, model = type(class_name, (Holder,), {}), Holder()

    def layer_at(path):
        layer = model
        for name in filter(None, path.split(".")):
            if not hasattr(layer, name):
                layer.add_module(name, Holder())
            layer = getattr(layer, name)
        return layer

    for key, value in entries.items():
        layer_at(layer_of(key))._buffers[leaf_of(key)] = value
    for path in rule.example.get("setup", {}).get("layers", map(layer_of, entries)):
        layer = layer_at(path)
        layer.__class__, layer.num_features = kind, 4
    return model


def outline(value):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    if isinstance(value, dict) and not isinstance(value, Counter):
        return {key: outline(item) for key, item in value.items()}
    return [outline(item) for item in value] if isinstance(value, list | tuple) else value


def tensors_of(value):
    if isinstance(value, dict):
        return {key: tensors_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [tensors_of(item) for item in value]
    return value if isinstance(value, torch.Tensor) else None


def only(rule):
    helpers = rule.example.get("setup", {}).get("other_rules", ())
    return {other.id for other in builtin_rules()} - {rule.id, *helpers}


def before_its_release(rule):
    return next(name for name in reversed(releases.KNOWN) if not rule.holds_in(Version(name)))


def as_of_0_3(root):
    skipped = {rule.id for rule in builtin_rules()}
    ckptcompat.migrate(io.BytesIO(saved(root)), "old.pth", to="0.3", skip_rules=skipped, overwrite=True)
    # Without its record of origin, such a file passes for one of 0.3.
    return io.BytesIO(Path("old.pth").read_bytes().replace(b"ckptcompat", b"irrelevant"))


@cases(lambda rule: not rule.is_advice)
def test_a_rule_turns_its_example_into_a_safe_file_once(rule):
    root, find = checkpoint(rule, example(rule, "before"))
    options = {"skip_rules": only(rule), "model": model_for(rule)}
    result, report = migrated(root, apply=[rule.id], **options)
    assert outline(find(result)) == outline(example(rule, "after"))
    assert rule.id in {change.rule for change in report.changes if change.applied}
    assert not migrated(result, apply=[rule.id], **options)[1].needs_migration


@cases(lambda rule: rule.is_advice)
def test_advice_is_given_for_its_example_and_changes_nothing(rule):
    root, find = checkpoint(rule, example(rule, "before"))
    reports, options = (
        [],
        {"to": before_its_release(rule)} if rule.is_for_downgrades else {"model": model_for(rule)},
    )
    result = quietly(
        ckptcompat.load,
        as_of_0_3(root),
        skip_rules=only(rule),
        strict=False,
        on_report=reports.append,
        **options,
    )
    assert (rule.id, "undecided") in {(change.rule, change.grade) for change in reports[0].changes}
    assert outline(find(result)) == outline(example(rule, "before"))


@cases(lambda rule: rule.inverses and not rule.declaration)
def test_a_declared_inverse_round_trips(rule):
    def run(entries, forward):
        draft = DictDraft((), borrow(entries).root, describe(model_for(rule)) if rule.layers else None)
        root, _ = checkpoint(rule, entries)
        edits = list(rule.edits(draft, forward, fields=set(root.get("param_groups", [root])[0])))
        assert edits
        draft.accept(edits)
        return Materializer().tree(draft.commit())

    after = run(example(rule, "before"), forward=True)
    undone = run(after, forward=False)
    again = run(undone, forward=True)
    assert outline(undone) == outline(example(rule, "undone"))
    assert outline(again) == outline(after)
    # What a fold used up cannot come back, but what it computes must.
    torch.testing.assert_close(tensors_of(again), tensors_of(after))


NEAR_MISS_KEYS = {"case", "side", "options", "old", "with", "without", "metadata", "setup", "new", "model"}
NEAR_MISS_KEYS |= {"asks", "refused"}


def varied(rule, miss):
    """The rule with the near miss for its example."""
    side = miss.get("side", "before")
    entries = rule.example[side] | miss.get("with", {})
    entries = {key: value for key, value in entries.items() if key not in miss.get("without", ())}
    tables = {name: miss[name] for name in ("metadata", "setup") if name in miss}
    return replace(rule, example={**rule.example, side: entries, **tables})


def outcome(rule, miss, model, is_new):
    """What the rule makes of its example in a near miss's setting, and whether it applied or asked."""
    entries = example(rule, miss.get("side", "before"))
    root, find = checkpoint(rule, entries)
    source = io.BytesIO(saved(root)) if is_new else as_of_0_3(root) if miss.get("old") else root
    reports, options = [], {"model": model, "skip_rules": only(rule), **miss.get("options", {})}
    result = quietly(ckptcompat.load, source, on_report=reports.append, **options)
    return find(result), {change.applied for change in reports[0].changes if change.rule == rule.id}


def check_near_miss(rule, miss):
    assert miss.keys() <= NEAR_MISS_KEYS
    side, other, kind = miss.get("side", "before"), varied(rule, miss), miss.get("model")
    entries = example(other, side)
    if side == "after":  # An example's metadata is that of its old form.
        rule = replace(rule, example={name: x for name, x in rule.example.items() if name != "metadata"})

    # It is near: the rule looks at one of its keys, and acts on the example in the same setting.
    anchor = rule.anchor(forward=side == "before")
    telling = anchor.literal if anchor else getattr(rule.declaration, "segment", "")
    assert any(telling in key for key in entries) or any(
        key.literal in name for key in rule.keys for name in entries
    )
    fitting = built(rule, example(rule, "after"), class_of(rule)) if kind else None
    try:
        _, on_example = outcome(rule, miss, fitting, is_new=False)
    except ckptcompat.IncompatibleError as error:
        on_example = {False for finding in error.findings if rule.id in finding.message}
    assert on_example - ({False} if miss.get("asks") else set()), "the rule leaves its example alone too"

    if kind in ("own", "namesake"):
        own_class = "Own" if kind == "own" else class_of(rule).removeprefix("torch.")
        fitting = built(rule, entries if kind == "own" else example(rule, "after"), own_class)
    if miss.get("refused"):
        with pytest.raises(ckptcompat.IncompatibleError) as refusal:
            outcome(other, miss, fitting, miss.get("new"))
        assert not (rule.is_advice and rule.id in str(refusal.value))
        return
    result, on_miss = outcome(other, miss, fitting, miss.get("new"))
    assert on_miss == ({False} if miss.get("asks") else set())
    assert outline(result) == outline(entries)
    torch.testing.assert_close(tensors_of(result), tensors_of(entries), rtol=0, atol=0)
    assert getattr(result, "_metadata", None) == getattr(entries, "_metadata", None)


@pytest.mark.parametrize("name", FILES)
def test_every_rule_file_has_near_misses_and_leaves_them_alone(name):
    assert FILES[name].get("near_misses"), "say what resembles the rule's case, and must stay as it is"
    in_file_order = read_rules(next((ROOT / "rules").rglob(f"{name}.toml")), Policy.WHERE_NEEDED)
    for miss in FILES[name]["near_misses"]:
        check_near_miss(in_file_order[miss.get("case", 1) - 1], miss)


@pytest.mark.parametrize(
    "miss",
    [
        {"with": {"milestones": [4, 9]}},
        {"without": ["milestones", "gamma"], "with": {"step_size": 3}},
        {"with": {"warmup_iters": 500}, "options": {"to": "1.0"}},
    ],
    ids=["the rule's own case", "unrelated", "a setting in which the rule is idle"],
)
def test_the_law_of_near_misses_can_fail(miss):
    with pytest.raises(AssertionError):
        check_near_miss(builtin_rules().by_id()["multistep-milestones"][0], miss)


def test_every_rule_file_is_named_after_its_id_and_explains_itself():
    names = [path.stem for path in (ROOT / "rules").rglob("*.toml")]
    assert sorted(names) == sorted(builtin_rules().by_id())
    assert [file["id"] for file in FILES.values()] == list(FILES)
    for rule in builtin_rules():
        assert all((rule.explanation, rule.source, rule.example, rule.title != rule.id))


def test_no_rule_spells_a_flag_since_python_callers_read_its_texts_too():
    assert [rule.id for rule in builtin_rules() if re.search(r"--\w", rule.explanation + rule.question)] == []
