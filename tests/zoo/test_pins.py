"""A zoo that records its own references, and accepted warnings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptcompat
from ckptcompat.core.reports import Change, Finding, Grade, Verdict
from ckptcompat.zoo.cache.result_cache import ResultCache
from ckptcompat.zoo.manifest.reading import read_zoo
from ckptcompat.zoo.manifest.warning_kinds import WARNING_KINDS
from ckptcompat.zoo.options import ZooOptions
from ckptcompat.zoo.pins.folder import PinFolder
from ckptcompat.zoo.pins.pinning import Pinning
from ckptcompat.zoo.reporting import documents
from ckptcompat.zoo.reporting.levels import accepting
from ckptcompat.zoo.results import ModelResult, Pin

from fixtures import models
from tests.support.helpers import ROOT, cli
from tests.support.zoos import checked, kinds, levels, manifest, model, own_cache  # noqa: F401

PINS = Path("zoo.references")


def pin(name="net", output=None, **facts):
    """Pin `model()` to what stock torch computes, which is much quicker than recording."""
    net, x = models.mlp(), torch.randn(4, 6)
    net.load_state_dict(torch.load("net.pth"))
    np.savez("made.npz", input=x.numpy(), output=net(x).detach().numpy() if output is None else output)
    folder, facts = PinFolder(Path("zoo.toml")), {"inputs": ("4x6",)} | facts
    folder.keep(name, Path("made.npz").read_bytes(), Pin("", 0, **facts), overwrite=True)
    return folder.file_of(name)


@pytest.mark.slow
def test_record_pins_what_passes_and_replaces_nothing_unless_told():
    tables = [model("good"), model("fails", devices="auto", require_gpus=64)]
    report = checked(*tables, record=True)
    assert [result.exit_code for result in report] == [0, 4]
    assert levels(report["good"])["reference"] == "passed"
    assert (kinds(report["fails"]), report["fails"].pin) == (["gpus-unavailable", "not-pinned"], None)
    path = Path(report["good"].pin.reference)
    assert sorted(PINS.iterdir()) == [path.with_suffix(".json"), path]
    net, first = models.mlp(), path.read_bytes()
    net.load_state_dict(torch.load("net.pth"))
    with np.load(path) as arrays:
        torch.testing.assert_close(net(torch.tensor(arrays["input"])), torch.tensor(arrays["output"]))
    assert json.loads(path.with_suffix(".json").read_text())["libraries"] == {"torch": torch.__version__}

    torch.save({key: value + 1 for key, value in net.state_dict().items()}, "net.pth")
    result = checked(*tables, record=True, only="good")["good"]
    assert (kinds(result), path.read_bytes()) == (["reference-mismatch"], first)
    assert checked(*tables, record=True, overwrite=True, only="good")["good"].pin.is_new
    assert path.read_bytes() != first


@pytest.mark.slow
def test_the_cache_notices_a_pin_and_a_failure_names_the_versions():
    table = model()
    assert "no pin or reference" in cli("zoo", manifest(table)).stdout
    pin()
    first, second = checked(table)["net"], checked(table)["net"]
    assert (first.cached, second.cached, levels(second)["reference"]) == (False, True, "passed")
    assert second.libraries == {"torch": torch.__version__}
    pin(output=np.ones((4, 2), "float32"), libraries={"torch": "1.4.0", "gone-library": "2"})
    report = checked(table)
    assert (kinds(report["net"]), report["net"].not_cached) == (["reference-mismatch"], "it did not pass")
    for form in ("junit", "markdown", "html"):
        text = documents.render(form, report)
        assert f"torch 1.4.0 is now {torch.__version__}, gone-library 2 is now not found" in text


@pytest.mark.slow
def test_no_pin_goes_missing_or_stale_without_a_word():
    tables = [
        model("renamed"),
        model("ignored"),
        model("exempt", pin=False),
        model("other input", inputs=["8x6"]),
        model("accepted", inputs=["8x6"], accept="outdated-pin"),
        model("tolerant", atol=100),
        {"name": "bare", "checkpoint": "net.pth"},
    ]
    old = pin("old name")
    pin("ignored").unlink()
    pin("other input"), pin("accepted"), pin("tolerant", np.ones((4, 2), "float32"))
    report = checked(*tables)
    assert {result.name: (kinds(result), result.exit_code) for result in report} == {
        "renamed": (["not-pinned"], 4),
        "ignored": (["not-pinned"], 4),
        "exempt": ([], 0),
        "other input": (["outdated-pin"], 0),
        "accepted": ([], 0),
        "tolerant": (["weak-reference"], 0),
        "bare": (["not-pinned"], 4),
    }
    assert 'name = "old name"' in report["renamed"].findings[0].fix
    assert (report["accepted"].verdict, report["accepted"].accepted[0].kind) == ("pass", "outdated-pin")
    assert report.unused_pins == (old.as_posix(),)
    assert checked(*tables, only="bare").unused_pins == report.unused_pins
    shutil.rmtree(PINS)
    assert checked(tables[-1]).exit_code == 0
    assert ckptcompat.check_zoo(manifest(tables[-1], pin=True)).exit_code == 4


@pytest.mark.slow
def test_a_new_manifest_runs_what_auto_can_build_and_so_does_its_migrated_zoo():
    model()
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    torch.save(net, "whole.pth")
    ckptcompat.init_zoo(".", "zoo.toml")
    assert Path("zoo.toml").read_text().count("# Only the file is checked") == 1
    report = ckptcompat.check_zoo("zoo.toml", devices="cpu", output="new")
    assert [(r.factory, levels(r)["gradients"], kinds(r)[-1:], r.exit_code) for r in report] == [
        (None, "not run", [], 0),
        ("auto", "passed", ["model-not-written"], 0),
    ]
    assert "migrated file" in report["whole.pth"].not_cached
    assert torch.equal(torch.load("new/whole.pth", weights_only=True)["0.weight"], net[0].weight)
    assert [entry.factory for entry in read_zoo(Path("new/zoo.toml"), ZooOptions()).chosen] == [None, None]


def test_the_cache_notices_a_config_that_appears_or_changes():
    (entry,) = read_zoo(Path(manifest(model() | {"factory": "auto"})), ZooOptions()).chosen
    cache, slots = ResultCache(Path("cache")), set()
    for text in ("{}", '{"eps": 1}', '{"eps": 2}'):
        slots.add(cache.slot(entry, lambda: None))
        Path("config.json").write_text(text)
    assert len(slots) == 3


def test_any_name_gets_a_file_of_its_own():
    names = ["a", "A", "a/b", "a-b", "../../a", "con", "é", "e\u0301", "\udcff", "x" * 300, "y" + "x" * 300]
    files = [PinFolder(Path("zoo.toml")).file_of(name) for name in names]
    assert len({file.name.casefold() for file in files}) == len(names)
    assert all(file.parent == PINS and file.name.isascii() and len(file.name) < 80 for file in files)
    assert files[2].name == "a-b-c14cddc033f6.npz"  # People have committed files under these names.


def test_a_pin_is_never_taken_for_a_checkpoint_or_used_over_the_manifests_reference():
    table = model(reference="made.npz")
    kept = pin()
    assert read_zoo(Path(manifest(table)), ZooOptions(record=True)).pinned_names == []
    Path("made.npz").unlink()
    assert ckptcompat.list_zoo(manifest({"checkpoint": "**/net*.[pn][tp][hz]"})) == ["net.pth"]
    assert kept.exists()
    assert ckptcompat.list_zoo(".") == ["net.pth"]


@pytest.mark.parametrize(
    ("keys", "options", "phrase"),
    [
        ({"accept": ["not-coverd"]}, {}, "Did you mean 'not-covered'?"),
        ({"accept": "reference-mismatch"}, {}, "Only a baseline excuses a failure"),
        ({"pin": "no"}, {}, "neither true nor false"),
        ({"atol": 0.1}, {}, "a tolerance against a reference"),
        ({}, {"record": True, "output": "new", "overwrite": True}, "a run each"),
    ],
)
def test_a_mistake_is_refused(keys, options, phrase):
    with pytest.raises(ckptcompat.UsageError) as caught:
        checked(model(**keys), **options)
    assert phrase in str(caught.value)


def test_a_kind_is_accepted_only_where_it_warns():
    found = (
        Finding("non-finite-weight", ("a",), "NaN"),
        Finding("non-finite-weight", ("b",), "inf", Verdict.WARN),
    )
    result = accepting(ModelResult("m", "m.pth", None, (), found), ["non-finite-weight"])
    assert (result.findings, result.accepted, result.exit_code) == (found[:1], found[1:], 1)


@pytest.mark.parametrize(
    ("rule", "grade", "warns"),
    [
        ("position-ids", Grade.EXACT, False),
        ("module-prefix", Grade.ASSUMED, True),
        ("mine", Grade.EXACT, True),
    ],
)
def test_a_pin_warns_only_of_changes_that_need_proof(rule, grade, warns):
    path = Path(manifest(model()))
    pin()
    zoo, warning = read_zoo(path, ZooOptions()), Finding("migrated-reference", (rule,), "", Verdict.WARN)
    result = ModelResult("net", "net.pth", "auto", (), (warning,), (Change(rule, grade, ""),))
    assert (
        Pinning(path, zoo, ZooOptions()).settled(zoo.chosen[0], result, None).findings == (warning,) * warns
    )


def test_every_warning_can_be_accepted():
    text = (ROOT / "docs/reference/findings.md").read_text(encoding="utf-8").partition("\n## Findings\n")[2]
    rows = {line.split("`")[1]: line for line in text.splitlines() if line.startswith("| `")}
    assert {kind for kind, row in rows.items() if "| warn |" in row} - WARNING_KINDS == set()
    assert WARNING_KINDS - rows.keys() == set()
