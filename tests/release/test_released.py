"""What a release offered is still offered, and what it stored still opens. `snapshot.py` recorded both."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ckptcompat

from tests.release import snapshot
from tests.support.helpers import assert_same, quietly

RELEASES = {
    folder: json.loads((folder / "interface.json").read_text())
    for folder in sorted(Path(__file__).with_name("releases").iterdir())
}


def promises(part):
    return [
        pytest.param(folder, name, value, id=f"{folder.name} {name}")
        for folder, interface in RELEASES.items()
        for name, value in interface[part].items()
    ]


def unpack(release):
    snapshot.copy_inputs()
    shutil.copytree(release / "stored", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_the_library_keeps_its_names_arguments_and_rule_ids(release):
    # An argument that was required may gain a default.
    today = {name: {*new, *(x.partition("=")[0] for x in new)} for name, new in snapshot.library().items()}
    lost = {name: set(old) - set(today[name]) for name, old in RELEASES[release]["library"].items()}
    assert {name: features for name, features in lost.items() if features} == {}
    assert set(RELEASES[release]["rules"]) <= {rule.id for rule in ckptcompat.rules()}


@pytest.mark.slow
@pytest.mark.parametrize(("release", "command", "flags"), promises("flags"))
def test_a_command_keeps_its_flags(release, command, flags):
    assert set(flags) <= set(snapshot.flags(command))


@pytest.mark.slow
@pytest.mark.parametrize(("release", "line", "outcome"), promises("commands"))
def test_a_command_keeps_its_exit_code_and_json_on_stored_files(release, line, outcome):
    unpack(release)
    if line == "verify tied.safetensors --model models.py:word_model":  # Its input is worked out now.
        outcome = [{"exit 4": "exit 0"}.get(fact, fact) for fact in outcome]
    assert set(outcome) <= set(snapshot.outcome(line))


@pytest.mark.parametrize(("release", "name", "origin"), promises("origins"))
def test_a_stored_checkpoint_opens_whole(release, name, origin):
    unpack(release)
    assert snapshot.origin(name) == origin
    loaded = quietly(ckptcompat.load, name, to="1.4" if name == "legacy.pth" else None)
    if name.endswith(".pth"):
        assert_same(loaded, torch.load(name, weights_only=name != "legacy.pth"))  # 2.16 takes only a zip.
        return
    files = sorted(Path(name).glob("*.safetensors")) or [name]
    expected = {key: value for file in files for key, value in safetensors.torch.load_file(file).items()}
    assert_same([loaded[key] for key in expected], list(expected.values()))
    # The format holds a tied tensor once, and the metadata gives its other names.
    restored = [value.data_ptr() for key, value in loaded.items() if key not in expected]
    assert len(restored) == (name == "tied.safetensors")
    assert set(restored) <= {loaded[key].data_ptr() for key in expected}
