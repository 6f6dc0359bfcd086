"""The files that torch's HuggingFaceStorageWriter saves for each rank."""

import io
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed._tensor import Replicate, Shard

import ckptcompat
from ckptcompat import UnreadableError
from ckptcompat.core.errors import JoinError
from ckptcompat.pipeline.opening import open_source

from tests.support import cluster
from tests.support.helpers import assert_same
from tests.support.simulated_ranks import save_as_ranks

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch does not write safetensors by rank"),
]
CASE = "fsdp2-safetensors-shards-w3"
ASSUMED, FLAGGED = {"read/ranks"}, {"read/ranks", "read/piece"}


def by_rows(key, tensor):
    return [Shard(0)] if tensor.dim() and "running" not in key else None


def save(state, mesh, placements_of=by_rows, folder="folder", **options):
    options = {"save_distributed": True} | options
    save_as_ranks(state, mesh, placements_of, lambda: dcp.HuggingFaceStorageWriter(folder, **options))
    return Path(folder)


def weights(**shapes):
    return {key.replace("__", "."): torch.randn(shape) for key, shape in shapes.items()}


def shard(rank, part=1, parts=1, folder="folder"):
    return Path(folder, f"shard-{rank + 1:05}-model-{part:05}-of-{parts:05}.safetensors")


def read(source):
    with open_source(source) as opened:
        doubts = {change.rule for change in opened.checkpoint.conversions if change.grade != "exact"}
    return dict(sorted(ckptcompat.load(source).items())), doubts


def assert_joins(source, state, doubts=None):
    result, found = read(source)
    assert_same(result, dict(sorted(state.items())))
    assert doubts is None or found == doubts


def refusal(source="folder"):
    with pytest.raises(JoinError) as caught:
        ckptcompat.load(source)
    return caught.value


def test_real_ranks_by_their_folder_or_by_one_file():
    for source in (folder := cluster.source(CASE), shard(2, folder=folder)):
        ckptcompat.load_state_dict(model := cluster.tiny(), source)
        cluster.assert_weights(model.state_dict(), CASE)
        with open_source(source) as opened:
            assert opened.checkpoint.layout.world_size == 3
            assert [change.rule for change in opened.checkpoint.conversions] == ["read/join", "read/ranks"]
    report = ckptcompat.migrate(cluster.copied(CASE, "."))
    assert report.destination == "copy.migrated.safetensors"
    assert read(report.destination)[1] == set()


def test_any_mesh_and_any_number_of_parts():
    rng = random.Random(0)
    for number in range(8):
        mesh, parts = (rng.randint(1, 3), rng.randint(2, 3)), rng.randint(1, 3)
        state = {f"t{n}": torch.randn(rng.randint(1, 9), rng.randint(1, 9)).bfloat16() for n in range(6)}
        choices = [Shard(0), Shard(1)], [Shard(1), Shard(0)], [Replicate(), Shard(0)], [Shard(1), Replicate()]
        chosen = {key: rng.choice([*choices, None]) for key in state}
        state["all"], chosen["all"] = torch.randn(6, 6), choices[0]
        mapping = {key: index % parts + 1 for index, key in enumerate(state)}
        folder = save(
            state, mesh, lambda key, _, c=chosen: c[key], f"f{number}", fqn_to_index_mapping=mapping
        )
        assert_joins(folder, state)


def test_consolidated_output_and_its_subfolder():
    state = weights(a=(5, 3), b=(3,))
    folder = save(state, (2,), enable_consolidation=True)
    assert_joins(folder, state, set())
    assert_joins(folder / "sharded", state, ASSUMED)
    for path in folder.glob("model*"):
        path.unlink()
    assert_joins(folder, state, ASSUMED)
    torch.save(other := weights(c=(2,)), folder / "other.pt")
    assert_joins(folder, other, set())


def test_a_shard_without_its_name_or_its_folder():
    state = weights(a=(4, 4))
    save(state, (2,))
    assert "one rank's shard" in refusal(io.BytesIO(shard(1).read_bytes())).cause
    assert "one rank's shard" in refusal(shard(1).rename("model.safetensors")).cause
    first = {"a": state["a"][:2]}
    for source in ("folder", shard(0), io.BytesIO(shard(0).read_bytes())):
        assert_joins(source, first, {"read/piece"})


def test_whole_files_of_the_same_writer_and_ranks_that_overwrote_each_other():
    state = weights(a=(4, 4))
    folder = save(state, (1,), save_distributed=False)
    assert_joins(folder, state, set())
    assert_joins(folder / "model-00001-of-00001.safetensors", state, set())
    assert "overwrote" in refusal(save(state, (2,), folder="last", save_distributed=False)).next_step
    save(state, (2,), folder="ranks")
    shutil.copy(shard(0, folder="ranks"), "last/model-00001-of-00001.safetensors")
    assert "overwrote" in refusal("last").next_step


def test_missing_doubled_and_foreign_ranks():
    save(state := weights(a=(9, 4), b=(9,)), (3,), folder="sound")
    save({key: tensor.half() for key, tensor in state.items()}, (3,), folder="half")
    save(state, (4,), folder="four")
    save(weights(a=(8, 4), b=(8,)), (4,), folder="larger")
    for change, rank in (
        (lambda: shard(1).unlink(), 1),
        (lambda: shutil.copy(shard(0), shard(2)), 2),
        (lambda: shutil.copy(shard(1), "folder/shard-2-model-1-of-1.safetensors"), 1),
        (lambda: shutil.copy(shard(1, folder="half"), shard(1)), 1),
        (lambda: shutil.copy(shard(3, folder="larger"), shard(3)), 3),
        (lambda: shard(2).rename(shard(2, 1, 2)), 2),
    ):
        shutil.rmtree("folder", ignore_errors=True)
        shutil.copytree("sound", "folder")
        change()
        assert f"rank {rank} " in refusal().cause
    shutil.copy(shard(2, folder="sound"), shard(2, 1, 2).rename(shard(2)))
    shard(0).unlink()
    assert refusal(shard(1)).layout.missing_ranks == (0,)


NORMS = {"n0__weight": (8,), "a__weight": (16, 8), "n1__weight": (8,), "b__weight": (8, 16)}


@pytest.mark.parametrize(
    ("shapes", "mesh", "placements_of"),
    [
        ({"a": (4, 4)}, (2, 2), lambda *_: [Shard(0), Shard(1)]),
        ({"a": (8, 8), "b": (8, 8)}, (2, 2), lambda *_: [Replicate(), Shard(0)]),
        (NORMS, (4,), by_rows),
        ({"n__running_mean": (8,), "n__weight": (8,)}, (4,), by_rows),
        ({"embed_tokens__weight": (12, 4)}, (4,), by_rows),
    ],
)
def test_signs_that_the_last_rank_is_missing(shapes, mesh, placements_of):
    folder = save(state := weights(**shapes), mesh, placements_of)
    (folder / "config.json").write_text(json.dumps({"vocab_size": 12}))
    assert_joins(folder, state, ASSUMED)
    shard(3).unlink()
    assert refusal().layout.missing_ranks == (3,)


def test_the_last_of_the_real_ranks_is_missed():
    shard(2, folder=cluster.copied(CASE, ".")).unlink()
    assert "rank 2" in refusal("copy").cause


def test_weaker_signs_are_flagged():
    chain = weights(a__weight=(16, 8), b__weight=(8, 16))
    layers = {f"layers.{n}.{k}": torch.randn(8, 8) for n in range(4) for k in ("up", "down", "norm")}
    for name, state, placements_of in (
        ("chain", chain, by_rows),
        ("layers", layers, lambda key, _: None if "norm" in key else [Shard("down" in key)]),
    ):
        assert_joins(save(state, (4,), placements_of, name), state, ASSUMED)
        shard(3, folder=name).unlink()
        assert read(name)[1] == FLAGGED


def test_what_replicas_took_turns_to_save_is_missed():
    state = {f"layers.{n}.attention.{k}.weight": torch.randn(8, 8) for n in range(4) for k in "qkv"}
    mapping = {key: 1 + ("layers.3" in key) for key in state}
    save(state, (3, 2), lambda *_: [Replicate(), Shard(0)], fqn_to_index_mapping=mapping)
    assert_joins("folder", state, ASSUMED)
    shard(5, 2, 2).unlink()
    assert read("folder")[1] == FLAGGED
    state = {f"layers.{n}.attention.{k}.weight": torch.randn(8, 8) for n in range(4) for k in "qkvo"}
    save(state, (3, 2), lambda *_: [Replicate(), Shard(0)], "replica")
    for rank in (4, 5):
        shard(rank, folder="replica").unlink()
    assert read("replica")[1] == FLAGGED


def test_one_missing_file_of_several():
    state = weights(a=(12, 12), b=(12,))
    for world in (2, 3):
        save(state, (world,), folder=f"w{world}", fqn_to_index_mapping={"a": 1, "b": 2})
        shard(world - 1, 2, 2, f"w{world}").unlink()
    assert read("w2")[1] == FLAGGED
    assert refusal("w3").layout.missing_ranks == (2,)
    shard(0, 2, 2, "w2").unlink()
    assert "part 2 of 2" in refusal("w2").cause


def test_damage_to_a_header_is_refused_or_harmless():
    save(weights(a=(5, 3), b=(3,)), (2,))
    sound, rng = shard(1).read_bytes(), random.Random(0)
    for _ in range(200):
        place = rng.randrange(int.from_bytes(sound[:8], "little"))
        shard(1).write_bytes(sound[:place] + bytes([rng.choice(b'09-[]",x')]) + sound[place + 1 :])
        try:
            result = ckptcompat.load("folder")
        except UnreadableError:
            continue
        assert {key: tuple(x.shape) for key, x in result.items()} == {"a": (5, 3), "b": (3,)}
