"""Distributed checkpoints that two real processes saved, and shards that lack their layout."""

import inspect
import io
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptcompat
from ckptcompat import UnreadableError

from tests.support.helpers import ROOT, assert_same, migrated, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    options = {
        "cwd": folder,
        "env": os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
        "stderr": subprocess.PIPE,
        "text": True,
    }
    processes = [
        subprocess.Popen([sys.executable, "-m", "tests.support.scripts.two_ranks", rank], **options)
        for rank in "01"
    ]
    try:
        for process in processes:
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.fixture
def folder(ranks):
    return Path(shutil.copytree(ranks / "folder", "folder"))


def unordered(value):
    if type(value).__name__ in ("dict", "OrderedDict"):
        return {key: unordered(value[key]) for key in sorted(value)}
    return [unordered(item) for item in value] if isinstance(value, list) else value


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.slow
def test_two_ranks_give_one_file_equal_to_the_unsharded_state(ranks, folder):
    chunks = pickle.loads((folder / ".metadata").read_bytes()).state_dict_metadata
    assert [len(chunks[key].chunks) for key in ("model.0.weight", "optimizer.state.0.exp_avg", "ema.0")] == [
        2
    ] * 3

    report = ckptcompat.migrate(folder)
    assert (report.container, report.destination) == ("distributed", "folder.migrated.pth")
    whole = torch.load(ranks / "whole-0.pth", weights_only=True)
    assert_same(unordered(torch.load(report.destination, weights_only=True)), unordered(whole))
    assert ckptcompat.diff(ranks / "whole-0.pth", folder).is_same


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "__1_0.distcp").unlink(), "'__1_0.distcp' is missing"),
        (lambda folder: (folder / ".metadata").unlink(), "lacks its .metadata"),
        (lambda folder: os.truncate(folder / "__1_0.distcp", 100), "__1_0.distcp: the file is truncated"),
        (lambda folder: os.truncate(folder / ".metadata", 100), "truncated"),
    ],
)
def test_an_incomplete_folder_is_refused(folder, damage, cause):
    damage(folder)
    with pytest.raises(UnreadableError, match=cause):
        migrated(folder)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_one_file_does_not_pass_for_the_folder(folder, name):
    with pytest.raises(UnreadableError, match="Name its folder"):
        migrated(folder / name)


def test_chunks_must_cover_their_tensor_exactly_once(folder):
    def overlap(metadata):
        second = max(metadata.state_dict_metadata["ema.0"].chunks, key=lambda chunk: chunk.offsets)
        for index in metadata.storage_data:
            if (index.fqn, index.offset) == ("ema.0", second.offsets):
                vars(index)["offset"] = torch.Size([2, 0])
        second.offsets = torch.Size([2, 0])

    for edit in (overlap, lambda metadata: metadata.state_dict_metadata["ema.0"].chunks.pop()):
        sound = (folder / ".metadata").read_bytes()
        edit_metadata(folder, edit)
        with pytest.raises(UnreadableError, match=r"chunks of ema\.0 do not cover"):
            migrated(folder)
        (folder / ".metadata").write_bytes(sound)


@pytest.fixture
def by_rank(ranks):
    """Folders that were saved without collectives: `by-rank`, which is sharded, and `unsharded`."""
    from torch.distributed import checkpoint as dcp

    if "use_collectives" not in inspect.signature(dcp.save).parameters:
        pytest.skip("this torch always saves with collectives")
    shutil.copytree(ranks / "unsharded", "unsharded")
    return Path(shutil.copytree(ranks / "by-rank", "by-rank"))


def doubts(report):
    return [(change.rule, change.grade, change.keys) for change in report.changes if change.grade != "exact"]


def remove(folder, *patterns):
    for path in [path for pattern in patterns for path in Path(folder).glob(pattern)]:
        path.unlink()


RANKS_ASSUMED = "read/ranks", "assumed", ()


@pytest.mark.slow
def test_ranks_that_saved_without_collectives_are_joined(ranks, by_rank):
    state, report = migrated(by_rank)
    assert_same(unordered(state), unordered(torch.load(ranks / "whole-0.pth", weights_only=True)))
    assert doubts(report) == [RANKS_ASSUMED]


@pytest.mark.slow
def test_one_rank_that_saved_without_collectives(by_rank):
    from torch.distributed import checkpoint as dcp

    state = {"epoch": 2, "weight": torch.randn(2, 3)}
    dcp.save(state, checkpoint_id="alone", no_dist=True, use_collectives=False)
    dcp.load(theirs := {"epoch": 0, "weight": torch.zeros(2, 3)}, checkpoint_id="alone", no_dist=True)
    assert_same(unordered(migrated("alone")[0]), theirs)
    with pytest.raises(UnreadableError, match="Name its folder"):
        migrated("alone/__0.metadata")


@pytest.mark.slow
def test_values_that_differ_between_ranks_are_named(by_rank):
    state, report = migrated("unsharded")
    assert (state["random"].tolist(), state["seed"], state["epoch"]) == ([0, 0], 0, 3)
    assert (state["stage0"].tolist(), state["stage1"].tolist()) == ([0.5] * 3, [1.5] * 3)
    assert doubts(report) == [RANKS_ASSUMED, ("read/left-out", "lossy", ("random", "seed"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "pattern", "cause"),
    [
        ("by-rank", "__1*", "ranks hold only"),
        ("by-rank", "__0*", "lacks __0.metadata"),
        ("unsharded", "__0*", "lacks __0.metadata"),
        ("unsharded", "__1.metadata", "lacks __1.metadata"),
        ("unsharded", "__1_0.distcp", "'__1_0.distcp' is missing"),
        ("unsharded", "*.distcp", "'__0_0.distcp' is missing"),
    ],
)
def test_a_missing_rank_is_refused(by_rank, folder, pattern, cause):
    remove(folder, pattern)
    with pytest.raises(UnreadableError, match=cause):
        migrated(folder)


@pytest.mark.slow
def test_a_last_rank_that_left_no_trace_is_warned_of(by_rank):
    remove("unsharded", "__1*")
    with pytest.warns(ckptcompat.MigrationWarning, match="1 rank for the whole"):
        assert "stage1" not in ckptcompat.load("unsharded")


@pytest.mark.slow
def test_a_chunk_that_two_ranks_hold_must_be_the_same_in_both(ranks, by_rank):
    index = (by_rank / "__0.metadata").read_bytes()
    (by_rank / "__2.metadata").write_bytes(index.replace(b"__0_0.distcp", b"__2_0.distcp"))
    data = bytearray((by_rank / "__0_0.distcp").read_bytes())
    (by_rank / "__2_0.distcp").write_bytes(data)
    assert ckptcompat.diff(ranks / "whole-0.pth", by_rank).is_same

    stored = pickle.loads(index).storage_data
    place = next(place for index, place in stored.items() if index.fqn == "model.0.weight")
    span = slice(place.offset, place.offset + place.length)
    data[span] = saved(torch.load(io.BytesIO(data[span]), weights_only=True) + 1)
    (by_rank / "__2_0.distcp").write_bytes(data)
    with pytest.raises(UnreadableError, match=r"disagree about model\.0\.weight"):
        migrated(by_rank)


@pytest.mark.slow
def test_a_rank_left_over_from_a_larger_run_is_refused(ranks, by_rank):
    from torch.distributed import checkpoint as dcp

    whole = torch.load(ranks / "whole-0.pth", weights_only=True)
    dcp.save(whole, checkpoint_id=by_rank, no_dist=True, use_collectives=False)
    with pytest.raises(UnreadableError, match="ranks disagree"):
        migrated(by_rank)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


def test_the_metadata_runs_no_code_and_names_no_file_outside(folder):
    edit_metadata(folder, lambda metadata: vars(metadata).update(payload=MakesAFolder()))
    assert f"{os.mkdir.__module__}.mkdir" in {code.name for code in ckptcompat.inspect(folder).code}
    assert not Path("it-ran").exists()

    shutil.copy(folder / "__0_0.distcp", "0_0.distcp")
    data = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(data.replace(b"__0_0.distcp", b"../00.distcp"))
    with pytest.raises(UnreadableError, match="outside its folder"):
        migrated(folder)


def test_an_optimizer_without_state_still_loads():
    from torch.distributed import checkpoint as dcp

    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.5)
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id="folder")
    assert_same(unordered(migrated("folder")[0]["optimizer"]), unordered(optimizer.state_dict()))


def test_chunks_in_the_safetensors_format():
    from torch.distributed.checkpoint import filesystem, save

    if not hasattr(filesystem, "SerializationFormat"):
        pytest.skip("needs torch 2.8")
    state = {"a": torch.randn(3, 2), "b": torch.randn(3, 2), "count": torch.tensor(2), "epoch": 5}
    writer = filesystem.FileSystemWriter(
        "folder", serialization_format=filesystem.SerializationFormat.SAFETENSORS
    )
    save(state, storage_writer=writer, no_dist=True)
    assert_same(unordered(migrated("folder")[0]), state)


@pytest.mark.parametrize("name", ["dtensor-0.pth", "sharded-tensor-1.pth"])
def test_one_ranks_share_of_a_tensor_is_refused(ranks, name):
    with pytest.raises(UnreadableError, match="one rank's shard from FSDP"):
        migrated(Path(shutil.copy(ranks / name, ".")))


@pytest.mark.parametrize(
    ("state", "name"),
    [
        ({"layer._flat_param": torch.ones(4)}, "FSDP"),
        ({"model": {"_fsdp_wrapped_module.flat_param": torch.ones(4)}}, "FSDP"),
        ({"model": {"decoder.flat_param_0": torch.ones(4)}}, "FSDP"),
        ({"optimizer_state_dict": {"single_partition_of_fp32_groups": [torch.ones(4)]}}, "ZeRO"),
        ({"optimizer_state_dict": {"fp32_flat_groups": [torch.ones(4)]}}, "ZeRO"),
        ({"module": {"weight": torch.ones(0)}, "param_shapes": [{"weight": torch.Size([2])}]}, "ZeRO"),
    ],
)
def test_flat_shards_are_refused_by_name(state, name):
    with pytest.raises(UnreadableError, match=name):
        migrated(saved(state))


def test_a_zero_folder_is_refused_but_whole_weights_from_deepspeed_are_read():
    state = {"module": {"weight": torch.ones(2)}, "param_shapes": [{"weight": torch.Size([2])}]}
    Path("step").mkdir()
    torch.save(state, "step/mp_rank_00_model_states.pt")
    torch.save({}, "step/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    with pytest.raises(UnreadableError, match="optimizer state is malformed"):
        migrated("step")
    assert_same(migrated("step/mp_rank_00_model_states.pt")[0], state)
