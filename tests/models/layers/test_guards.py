"""The set of layers is closed, and what is not rebuilt is refused by name."""

import sys

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat.core.errors import IncompatibleError, UnreadableError
from ckptcompat.core.reports import Origin
from ckptcompat.models.layers import hook, layer_class, restore


class Trusted(nn.Module):
    pass


def restored(layer, **fields):
    restore(made := type(layer).__new__(type(layer)), vars(layer) | fields, Origin(None, None, ()))
    return made


@pytest.mark.parametrize(
    "name",
    [
        *(
            "os.system",
            "this.s",
            "torch.load",
            "torch.nn.modules.linear.torch",
            "torch.nn.parameter.Parameter",
        ),
        *(
            "torch.fx.graph_module.GraphModule",
            "torch.jit._script.ScriptModule",
            "torch.quantization.stubs.nn",
        ),
        *("torch.nn.modules.linear.Linear.forward", "torch.nn.modules.linear.LazyLinear", "mine.Linear"),
    ],
)
def test_the_set_of_classes_is_closed(name):
    before = set(sys.modules)
    assert layer_class(name) is None
    assert hook(name, {}) is None
    assert set(sys.modules) == before


def test_an_author_s_own_values_stay():
    model = restored(Trusted(), type="large", cuda=True, norm_layer=nn.BatchNorm2d, apply=torch.relu)
    assert (model.type, model.cuda, model.norm_layer, model.apply) == (
        "large",
        True,
        nn.BatchNorm2d,
        torch.relu,
    )


def test_a_compiled_call_does_not_replace_forward():
    assert restored(nn.ReLU(), _compiled_call_impl=torch.neg)(torch.ones(1)).item() == 1


def test_a_hook_takes_only_its_own_fields():
    name = "torch.nn.utils.weight_norm.WeightNorm"
    assert vars(hook(name, {"name": "w", "dim": 0, "compute_weight": Trusted})) == {"name": "w", "dim": 0}
    with pytest.raises(UnreadableError, match="'dim'"):
        hook(name, {"name": "w", "dim": "0"})


@pytest.mark.parametrize(
    ("layer", "fields"),
    [
        (nn.ReLU(), {"_modules": None}),
        (nn.ReLU(), {"_parameters": {1: None}}),
        (nn.Upsample(2), {"scale_factor": [None]}),
        (nn.GRU(1, 1), {"_all_weights": [[None]], "num_layers": 10**12}),
    ],
)
def test_malformed_fields_are_a_clear_error(layer, fields):
    with pytest.raises(UnreadableError, match="corrupt"):
        restored(layer, **fields)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("build", "kind"),
    [(lambda: nn.LazyLinear(2), "lazy"), (lambda: torch.ao.nn.quantized.Linear(2, 2), "quantized")],
)
def test_a_layer_that_is_not_rebuilt_is_refused_by_name(build, kind):
    torch.save(layer := build(), "layer.pth")
    for classes in ([], [type(layer)]):
        with pytest.raises(IncompatibleError, match=f"{type(layer).__name__} is a {kind} layer"):
            ckptcompat.torch_load("layer.pth", classes=classes)(torch.ones(1, 2))


def test_a_graph_module_is_refused_even_if_trusted():
    with pytest.raises(IncompatibleError, match="GraphModule"):
        restored(torch.fx.symbolic_trace(nn.ReLU()))


class Packed(nn.Module):
    def __getstate__(self):
        return {"width": 3}

    def __setstate__(self, state):
        super().__init__()
        self.fc = nn.Linear(state["width"], 1)


def test_a_trusted_class_reads_the_state_that_it_chose():
    torch.save(Packed(), "packed.pth")
    assert ckptcompat.torch_load("packed.pth", classes=[Packed]).fc.in_features == 3
