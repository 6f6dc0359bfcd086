"""Checkpoints inside others: in bytes, in an archive, in a zlib stream, and between joblib's opcodes."""

import copy
import io
import lzma
import os
import pickle
import shlex
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import UnreadableError, UsageError
from ckptcompat.core import limits

from tests.support.helpers import assert_same, cli, migrated, quietly, saved
from tests.support.samples import archived, named, tarred

WRITERS = [pickle.dumps, partial(pickle.dumps, protocol=2), saved, partial(saved, legacy=True)]
SKORCH = "__cuda_dependent_attributes__"


def said(report):
    return "\n".join(change.message for change in report.changes)


def assert_loads(source, expected, **options):
    model = nn.Linear(3, 2)
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    report = quietly(ckptcompat.load_state_dict, model, source, **options)
    assert_same(model.state_dict(), expected.state_dict())
    return report


@pytest.mark.parametrize("inner", WRITERS)
@pytest.mark.parametrize("outer", [pickle.dumps, saved])
def test_weights_in_bytes_are_found(outer, inner):
    trained = nn.Linear(3, 2)
    data = outer({"lr": 0.1, "blobs": (1, inner({"module_": trained}))})
    assert assert_loads(data, trained).migration.selected == "blobs.1.module_"
    result, report = migrated(data)
    assert torch.equal(result["blobs"][1]["module_"]["weight"], trained.weight)
    assert named(report, "read/plain-value") == {"blobs.1"}
    assert named(report, "read/module") == {"blobs.1.module_"}


def test_a_stale_module_beside_the_trained_one_is_never_taken():
    given, trained = nn.Linear(3, 2), nn.Linear(3, 2)
    assert_loads(pickle.dumps({"module": trained, SKORCH: pickle.dumps({"module_": trained})}), trained)
    data = pickle.dumps({"module": given, SKORCH: pickle.dumps({"module_": trained})})
    with pytest.raises(ckptcompat.CheckpointError, match=f'Name one: select="{SKORCH}'):
        assert_loads(data, trained)
    assert_loads(data, trained, select=f"{SKORCH}.module_")


def test_bytes_beside_other_weights_are_opened_only_if_selected():
    last, best = nn.Linear(3, 2), nn.Linear(3, 2)
    value = {"model": last.state_dict(), "best": saved(best.state_dict())}
    assert "kept the bytes at best, which hold more" in said(assert_loads(saved(value), last).migration)
    assert_same(migrated(saved(value))[0], value)
    for select in ("best", ("best",)):
        assert_loads(saved(value), best, select=select)
    assert_loads(archived({"a.pt": saved(value), "b.pt": saved({})}), best, select="a.pt.best")
    assert {part.path for part in ckptcompat.inspect(io.BytesIO(saved(value))).parts} == {"model", "best"}


def test_trained_weights_that_cannot_be_opened_are_named_beside_stale_ones():
    given = nn.Linear(3, 2)
    data = pickle.dumps({"module": given, SKORCH: pickle.dumps({"module_": nn.Linear(3, 2)})[:-9]})
    with pytest.warns(ckptcompat.MigrationWarning, match=f"kept the bytes at {SKORCH}, which may"):
        ckptcompat.load_state_dict(nn.Linear(3, 2), io.BytesIO(data))


# What takes more than half of a limit, once that is lowered to 10,000.
BALLAST = {
    "PICKLE_OPERATIONS": lambda: [None] * 7000,
    "PICKLE_OBJECTS": lambda: [[] for _ in range(7000)],
    "PICKLE_MEMO": lambda: [str(n) for n in range(7000)],
    "EXPANSION_FLOOR": lambda: bytes(6000),
}


@pytest.mark.parametrize("limit", BALLAST)
def test_the_checkpoints_in_a_file_share_its_limits(limit, monkeypatch):
    one, other = (saved({"net": {"a.weight": torch.ones(n)}, "more": BALLAST[limit]()}) for n in (1, 2))
    monkeypatch.setattr(limits, limit, 10_000)
    monkeypatch.setattr(limits, "MOST_GROWTH", 1)
    monkeypatch.setattr(limits, "EXPANSION_RATIO", 0)
    inspection = ckptcompat.inspect(io.BytesIO(pickle.dumps([one, other])))
    assert [part.path for part in inspection.parts] == ["0.net"]
    is_unpacked = limit == "EXPANSION_FLOOR"
    outer = zlib.compress(pickle.dumps([one])) if is_unpacked else pickle.dumps([one, BALLAST[limit]()])
    assert not ckptcompat.inspect(io.BytesIO(outer)).parts
    archive = tarred({"one": one, "other": other})
    assert migrated(archive, select="other")[0]["net"]["a.weight"].numel() == 2
    with pytest.raises(UnreadableError, match="limit of 10,000"):
        ckptcompat.inspect(io.BytesIO(archive))


def test_nested_pickles_share_the_values_that_may_be_generated(monkeypatch):
    monkeypatch.setattr(limits, "GENERATED_VALUES", 10_000)
    blobs = [pickle.dumps([{"a.weight": torch.ones(n)}, range(9000)]) for n in (1, 2)]
    assert [type(blob[1]) for blob in migrated(pickle.dumps(blobs))[0]] == [list, dict]


def test_other_bytes_stay_bytes():
    state = nn.Linear(3, 2).state_dict()
    whole = saved(state)
    flipped = whole.replace(state["bias"].numpy().tobytes(), bytes(8))
    others = [
        b"\x80\x02torch",
        whole[:-40],
        flipped,
        pickle.dumps({"torch": 1}),
        archived({"torch": b"text"}),
    ]
    value = {
        "model": state,
        "others": [*others, pickle.dumps({"random": torch.get_rng_state()})],
        "layer": {"a.weight": torch.ones(1), "a._extra_state": [whole]},
        "optimizer": {"state": {0: {"best": whole}}, "param_groups": []},
        whole: "a key",
    }
    assert_same(migrated(saved(value))[0], value)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


@pytest.mark.parametrize("beside", [None, {"a.weight": torch.ones(1)}])
def test_inspect_lists_what_a_nested_pickle_would_import(beside):
    report = ckptcompat.inspect(io.BytesIO(saved({"blob": pickle.dumps([Payload(), beside])})))
    assert f"{os.mkdir.__module__}.mkdir" in {code.name for code in report.code}
    assert not Path("it-ran").exists()


def test_bytes_beyond_the_limits_are_kept_and_named():
    blobs = [saved({"a.weight": torch.full((1,), n)}) for n in range(limits.INNER_CHECKPOINTS + 1)]
    result, report = migrated(saved(blobs))
    assert result[-1] == blobs[-1]
    assert isinstance(result[-2], dict)
    assert f"kept the bytes at {limits.INNER_CHECKPOINTS}, which may" in said(report)
    deep = blobs[0]
    for _ in range(limits.ARCHIVE_LAYERS):
        deep = pickle.dumps([deep])
    assert migrated(saved([deep]))[0] == [deep]


class Keeper:
    best = b""

    def state_dict(self):
        return {"best": self.best, "patience": 3}

    def load_state_dict(self, state):
        self.best = state["best"]


def test_a_live_object_gets_its_bytes():
    trained, old, new = nn.Linear(3, 2), Keeper(), Keeper()
    old.best = saved(nn.Linear(1, 1).state_dict())
    assert_loads(
        saved({"model": trained.state_dict(), "scheduler": old.state_dict()}), trained, scheduler=new
    )
    assert new.best == old.best


@pytest.fixture(params=[archived, tarred])
def agent(request):
    """An archive as stable-baselines3 lays it out, and one more member."""
    policy = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(policy.parameters())
    policy(torch.ones(3)).sum().backward()
    optimizer.step()
    members = {
        "data": b"{}",
        "pytorch_variables.pth": saved({}),
        "policy.pth": saved(policy.state_dict()),
        "policy.optimizer.pth": saved(optimizer.state_dict()),
        "best one.pt": saved({"raw": nn.Linear(3, 2).state_dict(), "ema": policy.state_dict()}),
    }
    Path("agent.zip").write_bytes(request.param(members))
    return policy, optimizer


def test_select_reaches_a_member(agent):
    policy, _ = agent
    for select in ("policy.pth", ("policy.pth",), "best one.pt.ema", ("best one.pt", "ema")):
        assert_loads("agent.zip", policy, select=select)
    assert_same(quietly(ckptcompat.load, "agent.zip", select="policy.pth"), policy.state_dict())
    result, report = migrated("agent.zip", select="policy.pth")
    assert_same(result, policy.state_dict())
    assert "policy.optimizer.pth" in named(report, "read/left-out")
    assert ckptcompat.diff("agent.zip", "new.pth", select="policy.pth").equal == 2
    assert ckptcompat.diff("agent.zip", "new.pth", select="best one.pt.ema").equal == 2
    (batched,) = ckptcompat.migrate_all("agent.zip", "out", select="policy.pth").migrations
    assert Path(batched.destination).parent == Path("out")
    paths = {part.path for part in ckptcompat.inspect("agent.zip").parts}
    assert paths == {"policy.pth", "policy.optimizer.pth", "best one.pt.raw", "best one.pt.ema"}


@pytest.mark.slow
def test_the_choices_of_record_name_the_member_too(agent):
    options = "--model", "torch.nn:Linear", "--model-arg", "in_features=3", "--model-arg", "out_features=2"
    result = cli("record", "agent.zip", "-o", "a.npz", "--input", "2x3", *options, "--select", "best one.pt")
    assert shlex.split(result.stderr)[-2:] == ["--select", "best one.pt.ema"]


def test_an_optimizer_comes_from_another_member(agent):
    model = nn.Linear(3, 2)
    new = torch.optim.Adam(model.parameters())
    places = {"select": "policy.pth", "select_optimizer": "policy.optimizer.pth"}
    quietly(ckptcompat.load_state_dict, model, "agent.zip", optimizer=new, **places)
    assert_same(new.state_dict()["state"], agent[1].state_dict()["state"])


def test_the_choices_can_be_pasted(agent):
    for select in (None, "data"):
        with pytest.raises(UnreadableError, match=r'select="policy\.pth"'):
            ckptcompat.load("agent.zip", select=select)
    with pytest.raises(UsageError, match=r'select="best one\.pt\.ema"'):
        migrated("agent.zip", select="best one.pt", extract=True)
    choice = []
    for exit_code in (3, 2, 0):
        result = cli("migrate", "agent.zip", "-o", "out.pth", "--extract", *choice)
        assert result.exit_code == exit_code
        choice = shlex.split(result.stderr.partition("Name one:")[2])[-2 if choice else 0 :][:2]
    assert_same(torch.load("out.pth", weights_only=True), agent[0].state_dict())


@pytest.mark.parametrize("level", [1, 3, 6, 9, "lzma"])
def test_a_bare_stream_is_unpacked(level):
    data = pickle.dumps(trained := nn.Linear(3, 2))
    packed = lzma.compress(data, lzma.FORMAT_ALONE) if level == "lzma" else zlib.compress(data, level)
    assert_loads(packed, trained)
    with pytest.raises(UnreadableError, match="truncated"):
        migrated(packed[:-3])


def test_a_zlib_stream_is_checked_to_its_end():
    packed = zlib.compress(pickle.dumps([os.urandom(5000), bytes(20_000_000)]))
    assert len(migrated(packed)[0][1]) == 20_000_000
    for damaged in (packed[:-1] + bytes([packed[-1] ^ 1]), packed + b"more"):
        with pytest.raises(UnreadableError, match="zlib"):
            migrated(damaged)


def joblib_file(arrays, *, is_aligned=True, wrapper=b"NumpyArrayWrapper"):
    """A list of arrays, each followed by one shared string, in joblib's layout."""

    def opcodes(value):
        (pickler := pickle.Pickler(buffer := io.BytesIO(), 2)).fast = True  # It leaves the memo alone.
        pickler.dump(value)
        return buffer.getvalue()[2:-1]

    data = b"\x80\x02" + opcodes("between") + b"q\x000("
    for array in arrays:
        order = "F" if np.isfortran(array) else "C"
        fields = {"subclass": np.ndarray, "shape": array.shape, "order": order, "dtype": array.dtype}
        fields |= {"numpy_array_alignment_bytes": 16} if is_aligned else {}
        data += b"cjoblib.numpy_pickle\n" + wrapper + b"\n)\x81" + opcodes(fields) + b"b"
        if array.dtype.hasobject:
            data += pickle.dumps(array, 5)
        else:
            padding = 16 - (len(data) + 1) % 16
            data += (bytes([padding]) + b"\xff" * padding) * is_aligned + array.tobytes(order)
        data += b"h\x00"
    return data + b"l."


@pytest.mark.parametrize("is_aligned", [True, False])
def test_joblibs_arrays_read_as_those_of_a_pickle(is_aligned):
    grid = np.arange(6.0).reshape(2, 3)
    arrays = [grid, grid.T, grid.astype(">i2"), np.array(1.5), np.zeros((0, 2)), np.array(["ab", "c"])]
    arrays += [np.array([1, "a"], object), np.ones(2, bool)]
    expected = migrated(pickle.dumps([x for array in arrays for x in (copy.copy(array), "between")], 2))[0]
    assert_same(migrated(zlib.compress(joblib_file(arrays, is_aligned=is_aligned)))[0], expected)


def test_a_joblib_file_that_cannot_be_read_is_named():
    arrays = [np.ones(100)]
    for data in (joblib_file(arrays, wrapper=b"NDArrayWrapper"), joblib_file(arrays)[:-50], b"ZF0x1f" * 9):
        with pytest.raises(UnreadableError, match="joblib"):
            migrated(data)
