"""A pickled or scripted model, optimizer or scheduler becomes what its `state_dict()` gives."""

import functools
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ckptcompat
from ckptcompat import UnreadableError

from tests.support import samples
from tests.support.helpers import FIXTURES, assert_same, jit, migrated, saved, zipped
from tests.support.samples import archived, named, network, scripted

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


def assert_weights(actual, expected):
    assert_same(*({key: value.detach() for key, value in state.items()} for state in (actual, expected)))


def test_a_compiled_module_becomes_its_state_dict():
    # How torch.compile's wrapper pickles itself. Importing the compiler would take seconds.
    model = network()
    inner = pickle.dumps(model, 2)[2:-1]
    compiled = b"ctorch._dynamo.eval_frame\nOptimizedModule\n" + inner + b"N\x86R"
    result, report = migrated(b"\x80\x02" + compiled + b".")
    assert_weights(result, model.state_dict())
    assert "compile-prefix" in {change.rule for change in report.changes}


def test_a_module_that_fx_traced_becomes_its_state_dict():
    traced = torch.fx.symbolic_trace(network())
    assert_weights(migrated(saved(nn.Sequential(traced)))[0], nn.Sequential(traced).state_dict())


def test_shared_layers_and_a_layer_that_holds_its_parent():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, layer, nn.LSTM(2, 2), nn.ParameterList([torch.ones(1)]))
    expected = model.state_dict()
    model[2].owner = model
    result, report = migrated(saved(model))
    assert_weights(result, expected)
    assert result["0.weight"].data_ptr() == result["1.weight"].data_ptr()
    assert named(report, "read/left-out") == {"2.owner"}


def test_tensors_in_odd_corners_of_a_module_are_named():
    model = nn.Linear(1, 1)
    model.bound = functools.partial(torch.add, other=torch.ones(1))
    model.by_tensor = {torch.ones(2): "a key"}
    model.storage = torch.ones(3).untyped_storage()
    model.alias = [model.weight.detach()]
    lost = named(migrated(saved(model))[1], "read/left-out")
    assert {name.partition(".")[0] for name in lost} == {"bound", "by_tensor", "storage"}


def test_a_quantized_model_loads_into_its_own_kind():
    def build():
        layers = torch.ao.nn.quantized
        return nn.Sequential(layers.Conv2d(1, 2, 1), layers.Linear(2, 2))

    model = build()
    for layer in model:
        weight = torch.quantize_per_tensor(torch.randn(layer.weight().shape), 0.05, 0, torch.qint8)
        layer.set_weight_bias(weight, torch.randn(2))
        layer.scale, layer.zero_point = 0.25, 30
    x = torch.quantize_per_tensor(torch.rand(1, 1, 2, 2), 0.01, 0, torch.quint8)
    for value, dtype in ((model, None), (model.state_dict(), None), (model.state_dict(), "float16")):
        fresh = build()
        fresh.load_state_dict(migrated(saved(value), dtype=dtype)[0])
        assert_same(fresh(x).dequantize(), model(x).dequantize())


def test_a_dynamically_quantized_model_loads_into_its_own_kind():
    def build():
        model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 2))
        tools = torch.ao.quantization
        kinds = {
            nn.Embedding: tools.float_qparams_weight_only_qconfig,
            nn.Linear: tools.default_dynamic_qconfig,
        }
        return tools.quantize_dynamic(model, kinds)

    model, fresh = build(), build()
    fresh.load_state_dict(migrated(saved(model))[0])
    assert_same(fresh(torch.arange(4)), model(torch.arange(4)))


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop])
def test_a_pickled_optimizer_and_scheduler_become_their_state_dicts(optimizer_class):
    model, optimizer, scheduler = samples.trained(optimizer_class)
    result, _ = migrated(saved({"scheduler": scheduler, "optimizer": optimizer, "model": model}))
    assert_same(result["optimizer"], optimizer.state_dict())
    assert_same(result["scheduler"], scheduler.state_dict())


def test_the_numbers_that_reading_gives_a_pickled_optimizer_do_not_date_the_file():
    _, optimizer, _ = samples.trained()

    def evidence(value):
        origin = ckptcompat.inspect(io.BytesIO(saved({"optimizer": value}))).origin
        return " ".join(item.seen for item in origin.evidence)

    assert "numbers its parameters" in evidence(optimizer.state_dict())
    assert "numbers its parameters" not in evidence(optimizer)


def test_weights_that_only_the_optimizer_holds_are_kept():
    model, _, scheduler = samples.trained()
    result, _ = migrated(saved(scheduler))
    assert_same(result["__optimizer__"]["__parameters__"], list(model.parameters()))


def halving(epoch):
    return 0.5**epoch


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, epoch):
        return self.rate**epoch


@pytest.mark.parametrize(
    "build",
    [
        lambda o: lr_scheduler.LambdaLR(o, halving),
        lambda o: lr_scheduler.LambdaLR(o, Decay(0.9)),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, scale_fn=halving),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [3]),
    ],
    ids=["function", "callable", "cyclic", "one cycle", "sequential"],
)
def test_a_pickled_scheduler_resumes(build):
    def rates(scheduler, steps):
        return [scheduler.step() or scheduler.optimizer.param_groups[0]["lr"] for _ in range(steps)]

    model = nn.Linear(1, 1)
    old, new = (build(torch.optim.SGD(model.parameters(), 0.1, 0.9)) for _ in range(2))
    rates(old, 2)
    result, _ = migrated(saved({"model": model, "optimizer": old.optimizer, "scheduler": old}))
    new.optimizer.load_state_dict(result["optimizer"])
    new.load_state_dict(result["scheduler"])
    assert rates(new, 4) == rates(old, 4)


class Shifted(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.shift = inner, torch.full((1,), 7.0)

    def forward(self, x):
        return self.inner(x) + self.shift


class SavesItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.full((1,), 9.0)

    def forward(self, x):
        return x + self.table

    @torch.jit.export
    def __getstate__(self):
        return [self.table]

    @torch.jit.export
    def __setstate__(self, state: list[torch.Tensor]):
        self.table, self.training = state[0], False


def test_torchscript_gives_the_state_dict_and_names_other_tensors():
    model = Shifted(samples.trained()[0]).eval()
    result, report = migrated(scripted(model))
    assert_weights(result, model.state_dict())
    assert (report.container, named(report, "read/left-out")) == ("torchscript", {"shift"})

    result, report = migrated(scripted(jit().trace(model, torch.ones(2, 2))))
    assert_weights(result, model.state_dict())
    assert named(report, "read/left-out") == {"CONSTANTS.c0"}


def test_torchscript_without_weights_loses_no_tensor_in_silence():
    assert named(migrated(scripted(Shifted(nn.Identity())))[1], "read/left-out") == {"shift"}
    assert_same(dict(migrated(scripted(SavesItself()))[0]), {"__state__": [torch.full((1,), 9.0)]})
    assert_same(dict(migrated(scripted(nn.Sequential(SavesItself())))[0]), {"0": [torch.full((1,), 9.0)]})


def test_frozen_torchscript_gives_its_constants():
    layer = nn.Linear(2, 3).eval()
    result, _ = migrated(scripted(jit().freeze(torch.jit.script(layer))))
    assert_weights(result, {"CONSTANTS.c0": layer.weight, "CONSTANTS.c1": layer.bias})


@pytest.mark.parametrize("release", ["1.0.0", "1.2.0", "1.4.0", "2.13.0"])
def test_torchscript_that_a_real_release_wrote(release):
    result, report = migrated(FIXTURES / "torchscript" / f"{release}.pt")
    # The values in fixtures/write_torchscript.py.
    expected = {
        "scale": torch.tensor([2.0, 3.0]),
        "steps": torch.tensor([7]),
        "layer.weight": torch.arange(6.0).view(3, 2),
        "layer.shift": torch.tensor([0.5, -1.5]),
    }
    assert_weights(dict(sorted(result.items())), dict(sorted(expected.items())))
    assert report.container == "torchscript"


def test_the_first_torchscript_layout():
    result, _ = migrated(archived(samples.early_torchscript()))
    assert_same(dict(result), {"layer.weight": torch.tensor([[2.0], [3.0]]), "layer.mean": torch.tensor(7)})


def test_an_archive_of_a_program_does_not_pass_for_its_sample_input():
    exported = {"m/archive_format": b"pt2", "m/data/sample_inputs/model.pt": saved(torch.ones(1))}
    with pytest.raises(UnreadableError, match=r"torch\.export"):
        migrated(archived(exported))
    with torch.package.PackageExporter("package.pt") as exporter:
        exporter.save_pickle("model", "data.pkl", {"w": torch.ones(1)})
    assert migrated("package.pt")[1].container == "package"


def test_a_device_of_a_vendors_plug_in_becomes_its_name():
    index = b"\x80\x02ctorch\ndevice\nX\x03\0\0\0npuK\1\x86R."
    assert migrated(zipped(index))[0] == ckptcompat.load(io.BytesIO(zipped(index))) == "npu:1"
