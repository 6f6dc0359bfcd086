"""The legacy stream as an output, --extract and --dtype."""

import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptcompat
from ckptcompat import IncompatibleError, UsageError

from fixtures import models
from tests.support import samples
from tests.support.helpers import (
    MAIN,
    assert_computes_as_recorded,
    assert_same,
    cli,
    fixture,
    grades,
    migrated,
    saved,
)
from tests.support.samples import named
from tests.support.strategies import DTYPES, tensors, trees_of

OLD_DTYPES = [dtype for dtype in DTYPES[1:10] if dtype is not torch.bfloat16]


def downgraded(value, to):
    report = ckptcompat.migrate(io.BytesIO(saved(value)), "new.pth", to=to, overwrite=True)
    return torch.load("new.pth", weights_only=False), report


@given(tree=trees_of(tensors(OLD_DTYPES)), to=st.sampled_from(["0.4.1", "1.0", "1.5"]))
def test_random_trees_come_back_from_the_legacy_stream(tree, to):
    assert_same(downgraded(tree, to)[0], tree)
    assert Path("new.pth").read_bytes().startswith(b"\x80")  # `is_zipfile` also looks inside its values.
    ckptcompat.migrate("new.pth", "again.pth", to=to, overwrite=True)
    assert Path("again.pth").read_bytes() == Path("new.pth").read_bytes()


def test_the_legacy_stream_carries_the_origin_and_suits_python2():
    first = ckptcompat.migrate(fixture(MAIN), "new.pth", to="1.5")
    assert ckptcompat.inspect("new.pth").origin.evidence == first.origin.evidence
    with Path("new.pth").open("rb") as file:
        assert max(opcode.proto for _ in range(5) for opcode, _, _ in pickletools.genops(file)) == 2
    ckptcompat.migrate(fixture(MAIN), "zip.pth", to="1.6")
    assert zipfile.is_zipfile("zip.pth")


@pytest.mark.parametrize(
    ("value", "to", "cause"),
    [
        (torch.ones(1, dtype=torch.bool), "1.0", "bool needs"),
        (torch.ones(1, dtype=torch.complex64), "1.4", "complex64 needs"),
        (torch.ones(1).to(torch.float8_e4m3fn), "1.13", "float8_e4m3fn needs"),
        (samples.special_tensors()["csc"], "1.13", "sparse_csc needs"),
        (samples.special_tensors()["per_tensor"], "1.1", "per_tensor_affine needs"),
        (samples.special_tensors()["coo"], "1.5", "sparse_coo needs"),
        (torch.device("mps"), "1.4", "beyond cpu and cuda needs"),
        (torch.bfloat16, "1.0", "bfloat16 needs"),
        (torch.float8_e5m2, "1.13", "float8_e5m2 needs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_an_old_release_cannot_load_is_refused_by_name(value, to, cause):
    with pytest.raises(IncompatibleError, match=rf"{cause} [\d.]+: inner\.odd"):
        downgraded({"inner": {"odd": value}}, to)
    assert not Path("new.pth").exists()


def test_shapes_that_the_oldest_release_lacks_are_named():
    state = {"weights": {"a.w": torch.ones(2)}, "history": [torch.tensor(0.5), torch.ones(0, 3)]}
    report = ckptcompat.migrate(state, "new.pth", to="0.3.1")
    assert named(report, "write/format") == {"history.0", "history.1"}
    assert [tensor.shape for tensor in ckptcompat.inspect("new.pth").tensors] == [(2,), (1,), (0,)]


def test_extract_keeps_the_weights_and_names_the_rest():
    assert cli("migrate", fixture(MAIN), "--extract", "-o", "weights.pth").exit_code == 0
    model = models.vocoder()
    model.load_state_dict(torch.load("weights.pth", weights_only=True))
    assert_computes_as_recorded(model, MAIN)
    whole, _ = migrated(fixture(MAIN))
    assert named(migrated(fixture(MAIN), extract=True)[1], "write/extract") == whole.keys() - {"state_dict"}


def test_extract_never_guesses_between_state_dicts():
    state = {"nets": {"g": {"a.w": torch.ones(1)}, "d": {"a.w": torch.zeros(1)}}, "epoch": 1}
    with pytest.raises(ckptcompat.CheckpointError, match="select="):
        migrated(state, extract=True)
    result, report = migrated(state, extract=True, select="nets.d")
    assert_same(result, state["nets"]["d"])
    assert named(report, "write/extract") == {"epoch", "nets.g"}


def test_extract_leaves_the_rest_of_a_shared_storage_behind():
    flat = torch.arange(1000.0)
    weights = {"a.w": flat[4:10].view(2, 3).t(), "b.w": flat[4:10].view(2, 3).t()}
    result, _ = migrated({"model": weights, "rest": [flat]}, extract=True)
    assert_same(result, weights)
    assert result["a.w"].untyped_storage().nbytes() == 24
    assert result["a.w"].data_ptr() == result["b.w"].data_ptr()


@given(tensor=tensors(), dtype=st.sampled_from(DTYPES[6:10]))
def test_dtype_casts_floating_point_tensors_as_torch_does(tensor, dtype):
    tensor = tensor.detach()
    result, _ = migrated({"w": tensor}, dtype=dtype)
    assert_same(result["w"], tensor.to(dtype) if tensor.is_floating_point() else tensor)


def test_dtype_keeps_ties_training_state_and_the_scales_of_8_bit_layers():
    model, optimizer, _ = samples.trained()
    weights = model.state_dict() | {"tied.weight": model[0].weight.detach()}
    weights |= {"f8.weight": torch.ones(1).to(torch.float8_e4m3fn), "f8.weight_scale": torch.tensor(1e-9)}
    result, report = migrated({"model": weights, "optimizer": optimizer.state_dict()}, dtype="fp16")
    assert_same(result["optimizer"], optimizer.state_dict())
    cast = {key for key, value in result["model"].items() if value.dtype is torch.float16}
    assert weights.keys() - cast == {"1.num_batches_tracked", "f8.weight", "f8.weight_scale"}
    assert named(report, "write/dtype") == {f"model.{key}" for key in cast}
    assert result["model"]["tied.weight"].data_ptr() == result["model"]["0.weight"].data_ptr()
    assert ("write/dtype", "lossy") in grades(report)
    assert grades(migrated(weights, dtype="float64")[1]) == {("write/dtype", "exact")}


@pytest.mark.parametrize("output", ["new.pth", "new.safetensors"])
def test_dtype_refuses_an_overflow_but_not_an_infinity(output):
    mask = torch.tensor([-torch.inf, torch.nan, 65504.0])
    torch.save({"mask": mask, "big": torch.tensor([1.0, -70000.0])}, "old.pth")
    result = cli("migrate", "old.pth", "--dtype", "float16", "-o", output)
    assert result.exit_code == 1
    assert "big holds a value of magnitude 70000" in result.stderr
    assert [path.name for path in Path().iterdir()] == ["old.pth"]
    assert_same(migrated({"mask": mask}, dtype="float16")[0]["mask"], mask.half())


def test_dtype_must_be_a_floating_point_type():
    with pytest.raises(UsageError, match="float16, bfloat16"):
        migrated(fixture(MAIN), dtype="int8")
