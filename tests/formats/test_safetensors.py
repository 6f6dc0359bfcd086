"""safetensors and shards, judged by the safetensors library."""

import json
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError, UsageError, WriteError
from ckptcompat.formats.single import safetensors as container

from fixtures import models
from tests.support import samples
from tests.support.helpers import MAIN, assert_same, cli, fixture, grades, migrated, quietly, saved
from tests.support.samples import named
from tests.support.strategies import DTYPES, tensors

KNOWS_COMPLEX = Version(safetensors.__version__) >= Version("0.7")
HELD = [dtype for dtype in DTYPES if not dtype.is_complex] + [torch.complex64] * KNOWS_COMPLEX
HELD += [torch.float8_e4m3fn, torch.float8_e5m2] + [torch.uint16, torch.uint64] * (torch.__version__ >= "2.6")
state_dicts = st.dictionaries(
    st.text('ab."é', min_size=1, max_size=4), tensors(HELD).map(torch.detach), min_size=1
)
INDEX = "model.safetensors.index.json"


def in_order(state):
    return dict(sorted(state.items()))


def files():
    return sorted(path.name for path in Path().iterdir())


def test_a_dtype_that_the_installed_library_lacks_is_refused_with_the_remedy(monkeypatch):
    # A code that no release knows, as those before 0.7 do not know C64.
    monkeypatch.setitem(container.CODES, "complex64", "C99")
    monkeypatch.setitem(container._DTYPES, "C99", container._DTYPES["C64"])
    with pytest.raises(WriteError, match=r"(?s)holds complex64.*upgrade safetensors"):
        ckptcompat.migrate({"a": torch.ones(1, dtype=torch.complex64)}, "model.safetensors")
    assert files() == []


@given(state=state_dicts)
def test_what_the_library_wrote_is_read(state):
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, "old")
    assert_same(in_order(migrated("old")[0]), in_order(state))


@given(state=state_dicts, limit=st.none() | st.integers(1, 200))
def test_what_is_written_is_read_by_the_library_and_here(state, limit):
    report = ckptcompat.migrate(state, "model.safetensors", max_shard_size=limit, overwrite=True)
    shards = {path.name: load_file(path) for path in Path().glob("*.safetensors")}
    assert_same(in_order({k: v for shard in shards.values() for k, v in shard.items()}), in_order(state))
    assert_same(dict(ckptcompat.load(report.destination)), state)
    assert Path(INDEX).exists() == (len(shards) > 1)
    if len(shards) > 1:
        assert json.loads(Path(INDEX).read_text()) == {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in state.values())},
            "weight_map": {key: name for name, shard in shards.items() for key in shard},
        }
    for shard in shards.values() if limit else ():
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= limit


@pytest.mark.parametrize("limit", [None, 100])
def test_tied_tensors_are_stored_once_and_restored(limit):
    state = models.word_model().state_dict()
    destination = ckptcompat.migrate(state, "model.safetensors", max_shard_size=limit).destination
    stored = {key for path in Path().glob("*.safetensors") for key in load_file(path)}
    assert state.keys() - stored == {"decoder.weight"}
    for result in (ckptcompat.load(destination), migrated(destination)[0]):
        assert_same(result, state)
        assert result["encoder.weight"].data_ptr() == result["decoder.weight"].data_ptr()


def test_ties_agree_with_the_librarys_own_convention():
    model, fresh = models.word_model(), models.word_model()
    ckptcompat.migrate(model.state_dict(), "ours.safetensors")
    load_model(fresh, "ours.safetensors")
    assert_same(fresh.state_dict(), model.state_dict())

    save_model(model, "theirs")
    result, report = migrated("theirs")
    assert_same(in_order(result), in_order(model.state_dict()))
    assert ("read/tie", "assumed") in grades(report)


def test_views_of_one_memory_as_two_dtypes_are_no_tie():
    first = torch.ones(2).to(torch.float8_e4m3fn)
    state = {"a": first, "b": first.view(torch.float8_e5m2)}
    ckptcompat.migrate(state, "new.safetensors")
    assert_same(in_order(load_file("new.safetensors")), state)
    assert [tensor.tied_to for tensor in ckptcompat.inspect(state).tensors] == [None, None]


def test_migrating_again_gives_the_same_bytes_and_keeps_the_origin():
    first = ckptcompat.migrate(fixture("0.3.1/tied_embedding"), "new.safetensors")
    second = ckptcompat.migrate("new.safetensors")
    assert Path("new.migrated.safetensors").read_bytes() == Path("new.safetensors").read_bytes()
    assert (second.origin.evidence, second.needs_migration) == (first.origin.evidence, False)


def test_the_headers_metadata_is_kept_or_named():
    save_file({"w": torch.ones(1)}, "old", {"licence": "MIT"})
    ckptcompat.migrate("old", "new.safetensors")
    with safe_open("new.safetensors", "pt") as opened:
        assert opened.metadata().items() >= {"licence": "MIT", "format": "pt"}.items()
    assert named(migrated("old")[1], "write/format") == {"licence"}


def test_what_safetensors_cannot_hold_is_named():
    report = ckptcompat.migrate(fixture(MAIN), "new.safetensors")
    assert named(report, "write/extract") >= {"optimizer", "epoch", "args"}

    base = torch.arange(4.0)
    state = {
        "a.low": base[:3],
        "a.high": base[1:],
        "a.p": torch.nn.Parameter(torch.ones(1)),
        "a._extra_state": 1,
    }
    report = ckptcompat.migrate(state, "views.safetensors")
    assert {(change.grade, change.keys) for change in report.changes if change.rule == "write/format"} == {
        ("lossy", ("a._extra_state",)),
        ("exact", ("a.low", "a.high")),
        ("exact", ("a.p",)),
    }


@pytest.mark.parametrize(
    "value",
    [
        samples.special_tensors()["coo"],
        samples.special_tensors()["per_tensor"],
        torch.ones(1, dtype=torch.complex128),
        torch.ones(1, device="meta"),
        (torch.ones(1),),
    ],
    ids=["sparse", "quantized", "complex128", "meta", "nested"],
)
def test_a_tensor_that_safetensors_cannot_hold_is_refused(value):
    with pytest.raises(IncompatibleError, match=r"cannot hold all of it:\n.*: a\.odd"):
        ckptcompat.migrate({"a.w": torch.ones(1), "a.odd": value}, "new.safetensors")
    assert files() == []


def test_shards_replace_earlier_ones_only_on_request_and_leave_none_behind():
    state = {f"w{number}": torch.ones(250) for number in range(4)}
    torch.save(state, "old.pth")
    arguments = "migrate", "old.pth", "-o", "model.safetensors", "--max-shard-size"
    assert cli(*arguments, "1kB").exit_code == 0
    with pytest.raises(WriteError, match="already exists"):
        ckptcompat.migrate(state, "model.safetensors")
    assert cli(*arguments, "2KiB", "--force").exit_code == 0
    assert files() == [*(f"model-0000{number}-of-00002.safetensors" for number in (1, 2)), INDEX, "old.pth"]
    with pytest.raises(UsageError, match="replace the input"):
        ckptcompat.migrate(INDEX, "model.safetensors", overwrite=True)


@pytest.mark.parametrize(
    ("output", "size"), [("a.safetensors", "big"), ("a.safetensors", 0), ("a.pth", "1GB")]
)
def test_a_shard_size_that_means_nothing_is_wrong_usage(output, size):
    with pytest.raises(UsageError, match="max_shard_size="):
        ckptcompat.migrate(fixture(MAIN), output, max_shard_size=size)


WEIGHTS = OrderedDict(a=torch.ones(2), b=torch.zeros(3), c=torch.ones(1))


def shard_folder(save=save_file, **changes):
    Path("folder").mkdir()
    save({key: WEIGHTS[key] for key in "ac"}, "folder/first")
    save({"b": WEIGHTS["b"]}, "folder/second")
    weight_map = {
        key: name for key, name in ({"a": "first", "b": "second", "c": "first"} | changes).items() if name
    }
    Path("folder/weights.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return "folder"


@pytest.mark.parametrize(
    "save", [save_file, torch.save, lambda state, path: Path(path).write_bytes(saved(state, legacy=True))]
)
def test_shards_are_read_from_their_folder_or_their_index(save):
    assert_same(migrated(shard_folder(save))[0], WEIGHTS)
    assert_same(quietly(ckptcompat.load, "folder/weights.index.json"), WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"d": "first"}, r"first: this shard does not match its index: it lacks d"),
        ({"c": None}, "also holds c"),
        ({"c": "second"}, "also holds c"),
        ({"b": "third"}, "'third' is missing"),
        ({"b": 3}, "index of shards is malformed"),
    ],
)
def test_the_index_is_checked_against_the_shards(changes, cause):
    with pytest.raises(UnreadableError, match=cause):
        migrated(shard_folder(**changes))


@pytest.mark.parametrize("name", ["../outside", "..\\outside", "{absolute}", "link", "C:outside"])
def test_a_shard_cannot_lie_outside_its_folder(name):
    outside = Path("outside").resolve()
    save_file({"b": WEIGHTS["b"]}, outside)
    shard_folder(b=name.format(absolute=outside))
    Path("folder/link").symlink_to(outside)
    with pytest.raises(UnreadableError, match="outside its folder"):
        migrated("folder")


def test_the_links_of_a_hugging_face_cache_are_followed():
    shutil.move(shard_folder(), "blobs")
    Path("snapshots/commit").mkdir(parents=True)
    for blob in Path("blobs").iterdir():
        Path("snapshots/commit", blob.name).symlink_to(Path("../..", blob))
    assert_same(migrated("snapshots/commit")[0], WEIGHTS)


def cached_with_shared_blobs():
    """A snapshot whose shards huggingface_hub itself has moved to the store of the whole cache."""
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    repository = Path("hub/models--owner--name").absolute()
    (snapshot := repository / "snapshots/commit").mkdir(parents=True)
    shutil.move(shard_folder(), repository / "blobs")
    for number, blob in enumerate(sorted((repository / "blobs").iterdir())):
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
        if blob.suffix != ".json":
            assert publish_blob_to_shared_store(
                blob_path=str(blob),
                xet_hash=str(number) * 64,
                cache_dir=repository.parent,
                expected_size=blob.stat().st_size,
            )
    return snapshot


def test_shards_in_the_store_that_a_hugging_face_cache_shares_are_read():
    assert_same(migrated(cached_with_shared_blobs())[0], WEIGHTS)


@pytest.mark.parametrize("change", ["no marker", "a link out of the store", "the store is a link"])
def test_the_shared_store_opens_no_way_to_other_files(change):
    snapshot = cached_with_shared_blobs()
    if change == "no marker":
        Path("hub/blobs/.huggingface-shared-blobs").unlink()
    else:
        moved = Path("hub/blobs") if change == "the store is a link" else min(Path("hub/blobs").glob("??/*"))
        moved.symlink_to(moved.rename("elsewhere").absolute())
    with pytest.raises(UnreadableError, match="outside its folder"):
        migrated(snapshot)


def test_one_shard_does_not_pass_for_the_folder():
    Path("folder").mkdir()
    save_file(WEIGHTS, "folder/model-00001-of-00002.safetensors")
    with pytest.raises(UnreadableError, match="without their index"):
        migrated("folder")
