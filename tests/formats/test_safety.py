"""No code runs, and a bad file only ever gives a clean refusal."""

import io
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptcompat
from ckptcompat import UnreadableError

from tests.support.helpers import (
    MAIN,
    cli,
    fixture,
    grades,
    migrated,
    python,
    quietly,
    rezipped,
    saved,
    zipped,
)

SAMPLES = [MAIN, "1.0.0-py27/train_critic", "1.12.1/train_critic"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_function_that_the_pickle_names_is_not_called(legacy):
    data = saved({"w": torch.ones(1), "payload": MakesAFolder()}, legacy=legacy)
    result, report = migrated(data)
    quietly(ckptcompat.load, io.BytesIO(data))
    assert not Path("it-ran").exists()
    assert result["payload"] == {"__call__": f"{os.mkdir.__module__}.mkdir", "__args__": ("it-ran",)}
    assert ("read/code", "lossy") in grades(report)

    torch.load(io.BytesIO(data), weights_only=False)
    assert Path("it-ran").exists(), "the payload must be one that works"


def test_a_module_that_the_pickle_names_is_not_imported(monkeypatch):
    Path("planted.py").write_text("class Net: pass")
    monkeypatch.syspath_prepend(".")
    assert migrated(zipped(b"\x80\x02cplanted\nNet\n."))[0] == "planted.Net"
    assert "planted" not in sys.modules


@pytest.mark.parametrize("name", SAMPLES)
def test_migrate_imports_neither_torch_nor_numpy(name):
    done = python("-X", "importtime", "-m", "ckptcompat", "migrate", fixture(name), "-o", "new.pth")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "ckptcompat" in imported
    assert not imported & {"torch", "numpy"}
    assert "state_dict" in torch.load("new.pth", weights_only=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_cut_is_called_truncated(name):
    data = fixture(name).read_bytes()
    for length in [*range(1, 40), *range(40, len(data), 53), len(data) - 1]:
        with pytest.raises(UnreadableError, match="truncated"):
            ckptcompat.migrate(io.BytesIO(data[:length]), "new.pth")
    assert not list(Path().iterdir())


@settings(max_examples=300)
@given(name=st.sampled_from(SAMPLES), random=st.randoms(use_true_random=True))
def test_damage_gives_a_refusal_or_a_file_that_torch_loads(name, random):
    data = bytearray(fixture(name).read_bytes())
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.randrange(256)
    try:
        migrated(bytes(data))
    except ckptcompat.CheckpointError as error:
        refusal = error
    else:
        return
    assert refusal.file
    assert refusal.next_step


def flipped_checkpoint():
    """Its second tensor has one wrong bit."""
    marker = torch.full((2,), 1234.5)
    data = bytearray(saved({"weight": torch.ones(2, 2), "bias": marker}))
    data[data.index(marker.numpy().tobytes())] ^= 1
    return io.BytesIO(data)


def test_one_flipped_bit_is_caught_and_the_tensor_named():
    with pytest.raises(UnreadableError, match="data of bias fails its CRC"):
        ckptcompat.migrate(flipped_checkpoint(), "new.pth")
    assert not list(Path().iterdir())


def test_a_flipped_bit_leaves_the_model_untouched():
    model = torch.nn.Linear(2, 2)
    before = model.weight.clone()
    with pytest.raises(UnreadableError):
        ckptcompat.load_state_dict(model, flipped_checkpoint())
    assert torch.equal(model.weight, before)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="needs torch 2.6")
def test_crcs_that_were_never_recorded_are_no_damage():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(torch.ones(3))
    finally:
        torch.serialization.set_crc32_options(True)
    assert migrated(data)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda name, record: record.replace(b"K\x00K\x07\x85", b"K\x01K\x07\x85"), "outside its storage"),
        (lambda name, record: record[:-4] if name == "data/0" else record, "another length"),
        (lambda name, record: None if name == "data/0" else record, "lacks the record"),
    ],
)
def test_a_tensor_without_its_data_is_refused(edit, cause):
    with pytest.raises(UnreadableError, match=cause):
        migrated(rezipped(saved({"w": torch.ones(7)}), edit))


def test_a_tensor_without_values_is_never_loaded_into_a_model():
    data = saved(torch.nn.Linear(2, 2, device="meta").state_dict())
    assert migrated(data)[0]["weight"].is_meta
    with pytest.raises(ckptcompat.IncompatibleError, match="without data"):
        ckptcompat.load_state_dict(torch.nn.Linear(2, 2), io.BytesIO(data))


def doubled(levels):
    value = ()
    for _ in range(levels):
        value = value, value
    return value


@pytest.mark.parametrize(
    "index",
    [
        b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.",
        b"\x80\x02}" + pickle.dumps(doubled(60), 2)[2:-1] + b"Ns.",
        pickle.dumps(range(10**15), 2),
        b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".",
    ],
    ids=["deep key", "doubling key", "huge range", "deep list"],
)
def test_a_small_file_cannot_ask_for_unbounded_work(index):
    _, report = migrated(zipped(index))
    assert "lossy" in {grade for _, grade in grades(report)}
    assert Path("new.pth").stat().st_size < 5000


def test_a_huge_length_allocates_nothing():
    with pytest.raises(UnreadableError, match="truncated"):
        migrated(zipped(b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little")))


def test_shared_references_are_not_expanded():
    result, _ = migrated(saved(doubled(60)))
    assert result[0] is result[1]


def test_text_from_a_file_cannot_drive_the_terminal():
    torch.save({"module.\x1b[2J[bold]a\nb": torch.ones(1)}, "old.pth")
    assert "\\x1b[2J[bold]a\\nb" in cli("migrate", "old.pth").stdout
