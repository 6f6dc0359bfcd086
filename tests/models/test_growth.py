"""Work grows with the size of the file. It is counted here, and timed in `benchmarks/growth.py`."""

import gc
import io
import tracemalloc
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError, UsageError
from ckptcompat.core import held_spans
from ckptcompat.engine.fitting.search import Fitter

from tests.support.helpers import assert_same, quietly, rezipped, saved

COUNT = 48
SHAPES = {
    "flat": lambda x: x,
    "columns": lambda x: x.view(-1, COUNT).t(),
    "transposes": lambda x: x.view(COUNT, 64, -1).transpose(1, 2),
    "channels last": lambda x: x.view(COUNT, 8, 4, 4, -1).permute(0, 1, 4, 2, 3),
}


class Counted(io.BytesIO):
    count = 0

    def read(self, *length):
        self.count += len(data := super().read(*length))
        return data


def views(shape):
    """Views of one storage, in the opposite order to that of their bytes."""
    parts = SHAPES[shape](torch.randn(COUNT, 4096)).unbind()
    return {f"w{index}": part for index, part in enumerate(reversed(parts))}


def holder(state, dtype):
    return nn.ParameterDict({key: torch.zeros_like(value, dtype=dtype) for key, value in state.items()})


def into(dtype):
    def work(file, state):
        quietly(ckptcompat.load_state_dict, model := holder(state, dtype), file)
        return model.state_dict()

    return work


def written(name, **options):
    def work(file, _):
        ckptcompat.migrate(file, name, **options)
        return torch.load(name) if name.endswith(".pth") else load_file(name)

    return work


def compared(file, state):
    assert ckptcompat.diff(file, {key: value.double() for key, value in state.items()}).equal == 0
    return state


WORK = {
    "load": into(torch.float32),
    "load half": into(torch.float16),
    "fit": lambda file, state: ckptcompat.load(file, model=holder(state, torch.float16)),
    "cast": written("new.pth", dtype="float16"),
    "extract": written("new.pth", extract=True),
    "safetensors": written("new.safetensors"),
    "cast safetensors": written("new.safetensors", dtype="float16"),
    "diff": compared,
}
EACH_CASE = [(shape, zipfile.ZIP_STORED) for shape in SHAPES] + [("flat", zipfile.ZIP_DEFLATED)]


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
@pytest.mark.parametrize(("shape", "compression"), EACH_CASE)
def test_views_do_not_each_read_their_whole_storage(shape, compression, work):
    state = views(shape)
    data = rezipped(saved(state), compression=compression)
    result = work(file := Counted(data), state)
    assert len(data) / 2 < file.count < 8 * len(data)
    assert result.keys() == state.keys()
    assert all(value.equal(state[key].to(value.dtype)) for key, value in result.items())


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
@pytest.mark.parametrize("shape", SHAPES)
def test_damage_behind_views_is_found(shape, work):
    state = views(shape)
    data = bytearray(saved(state))
    data[len(data) // 2] ^= 1
    with pytest.raises(UnreadableError, match="CRC"):
        work(io.BytesIO(data), state)


def test_the_bytes_behind_columns_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(held_spans, "_MOST_BYTES", 0)
    matrices = [torch.zeros(1 << 14, 16) for _ in range(24)]
    torch.save({f"w{i}.{j}": x[:, j] for i, x in enumerate(matrices) for j in (0, 1)}, "old.pth")
    ckptcompat.diff("old.pth", "old.pth")
    tracemalloc.start()
    try:
        assert ckptcompat.diff("old.pth", "old.pth").is_same
        gc.collect()
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * matrices[0].nbytes
    assert left < matrices[0].nbytes


@pytest.fixture
def attempts(monkeypatch):
    tried, attempt = [], Fitter._attempt
    monkeypatch.setattr(Fitter, "_attempt", lambda self, at: tried.append(at) or attempt(self, at))
    return tried


ENTRIES = {
    "alike": lambda step: {"step": step, "loss": torch.ones(())},
    "growing": lambda step: {"scores": torch.ones(step)},
    "numbered": lambda step: {f"loss_{step}": torch.ones(())},
    "with a name of the model's": lambda step: {"weight": torch.ones(step), "loss": torch.ones(())},
}


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["bare", "wrapped"])
def test_a_history_is_not_fitted_entry_by_entry(attempts, entry, wrap):
    old, new = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    ckptcompat.load_state_dict(wrap(new), {"history": list(map(entry, range(100))), "net": old.state_dict()})
    assert_same(new.state_dict(), old.state_dict())
    assert len(attempts) < 20


def test_nor_is_it_when_the_weights_fit_only_in_part(attempts):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    source = {"history": list(map(ENTRIES["growing"], range(100))), "net": model[:3].state_dict()}
    assert ckptcompat.load_state_dict(model, source, strict=False).missing_keys == ["3.weight", "3.bias"]
    assert len(attempts) < 20


def test_a_tensor_with_many_names_is_checked_once():
    layer = nn.Linear(256, 256)
    model = nn.Sequential(*[layer] * 30)
    file = Counted(data := saved(model.state_dict()))
    quietly(ckptcompat.load_state_dict, model.half(), file)
    assert file.count < 4 * len(data)


def test_the_one_of_many_that_an_option_makes_fit_is_found():
    model = nn.Linear(1, 1, bias=False)
    history = [{f"w{step}": torch.full((1, 1), float(step))} for step in range(30)]
    ckptcompat.load_state_dict(model, {"history": history}, rename={"w25": "weight"})
    assert model.weight == 25


def test_a_long_history_hides_no_rival_and_counts_in_a_refusal():
    model = nn.Linear(1, 1)
    history = [{"loss": torch.ones(())} for _ in range(30)]
    with pytest.raises(UsageError, match="several"):
        ckptcompat.load_state_dict(model, {"a": model.state_dict(), "log": history, "b": model.state_dict()})
    with pytest.raises(IncompatibleError, match="its 30 state dicts"):
        ckptcompat.load_state_dict(model, {"log": history})
