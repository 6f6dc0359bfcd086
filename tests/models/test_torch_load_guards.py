"""Crafted files that try to have a class called, to reach raw memory, or to get past the limits."""

import collections
import copyreg
import decimal
import fractions
import functools
import io
import uuid
from argparse import Namespace
from collections import OrderedDict, defaultdict
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

from ckptcompat import CheckpointError
from ckptcompat.models.rebuilding.stand_ins import StandIn

from tests.models.test_torch_load_objects import Calls, Settings, loose, with_fields
from tests.support.helpers import saved


class Counted:
    calls = 0

    def __init__(self, *_):
        Counted.calls += 1


class Graph(torch.fx.GraphModule):
    __init__ = Counted.__init__


class Keyed:
    def __getnewargs_ex__(self):
        return (), {}


def with_state(cls, state):
    return Reduced(copyreg._reconstructor, (cls, object, None), state)


class Reduced:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def with_keywords():
    """NEWOBJ_EX, with a Namespace for the dict of keywords."""
    return b"\x80\x04cm\nKeyed\n)cargparse\nNamespace\n)\x81}\x8c\x04keyscm\nCounted\nsb\x92."


AT_LOAD = {
    "fields": lambda: with_state(Namespace, Namespace(keys=Counted)),
    "slots": lambda: with_state(Settings, (None, Namespace(items=Counted))),
    "keywords": with_keywords,
    "uuid": lambda: with_state(uuid.UUID, defaultdict(Counted)),
    "graph": lambda: Calls(Graph),
}


@pytest.mark.parametrize("name", AT_LOAD)
def test_loading_constructs_no_trusted_class(name, monkeypatch):
    monkeypatch.setattr(Counted, "calls", 0)
    with suppress(CheckpointError):
        loose(AT_LOAD[name](), [Counted, Graph, Keyed, Settings])
    assert Counted.calls == 0


def test_a_wrapper_does_not_construct_a_trusted_class_when_it_is_read():
    wrapper = loose(with_state(collections.ChainMap, {"maps": [defaultdict(Counted)]}), [Counted])
    with pytest.raises(CheckpointError, match="Counted"):
        wrapper["any"]


@pytest.mark.parametrize("form", [lambda x: [*x.items()], lambda x: defaultdict(None, x)])
def test_a_layer_takes_its_fields_only_as_a_dict(form):
    with pytest.raises(CheckpointError, match="fields"):
        loose(with_state(nn.ReLU, form(vars(nn.ReLU()) | {"_compiled_call_impl": torch.neg})))


@pytest.mark.parametrize("name", ["__array_interface__", "__deepcopy__"])
@pytest.mark.parametrize("registry", ["_modules", "_buffers", "_parameters"])
def test_a_cycle_cannot_give_a_layer_a_special_member_afterwards(registry, name):
    members = OrderedDict()
    members["layer"], members[name] = with_state(nn.ReLU, vars(nn.ReLU()) | {registry: members}), torch.neg
    assert type(getattr(loose([members])[0]["layer"], name)) is StandIn


@pytest.mark.parametrize("cls", [torch.Tensor, torch.FloatTensor, Namespace, nn.ParameterDict])
def test_torch_gets_no_class_that_takes_an_address_or_sets_attributes(cls):
    layer, outside = loose(with_fields(nn.ReLU(), held=Namespace(kind=cls))), loose({"kind": cls})
    assert type(layer.held.kind) is StandIn
    assert outside["kind"] is cls


def test_nor_does_a_partial():
    with pytest.raises(CheckpointError, match="ParameterDict"):
        loose(functools.partial(nn.ParameterDict, {"a": 1}))()


@pytest.mark.parametrize("field", ["forward", "_apply", "__reduce_ex__"])
def test_a_field_does_not_replace_a_method(field):
    layer = nn.ReLU()
    assert type(vars(loose(with_state(nn.ReLU, vars(layer) | {field: torch.neg})))[field]) is StandIn


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_indices_cannot_be_changed_after_their_check(layout):
    sparse = torch.eye(2).to_sparse(layout=layout)
    indices = torch.Tensor._indices if layout is torch.sparse_coo else torch.Tensor.col_indices
    loaded, counter = loose([sparse, indices(sparse)])
    counter.zero_()
    assert torch.equal(indices(loaded), indices(sparse))


def generator(kind, seeds=None, **changes):
    function, arguments, _ = (bits := kind(0)).__reduce__()
    state = bits.state | changes
    return Reduced(function, arguments, (state, seeds))


def seeds(entropy=1, size=4, key=()):
    function, arguments, _ = np.random.SeedSequence(1).__reduce__()
    return Reduced(function, arguments, (entropy, 0, None, size, key))


UNFIT = {
    "position": lambda: generator(np.random.MT19937, state={"key": np.ones(624, "u4"), "pos": 625}),
    "buffer": lambda: generator(np.random.Philox, buffer_pos=-1),
    "pool": lambda: generator(np.random.PCG64, seeds(size=2000)),
    "exponent": lambda: Calls(fractions.Fraction, "1e9999"),
    "decimal": lambda: Calls(fractions.Fraction, decimal.Decimal("1e9999")),
}


@pytest.mark.parametrize("name", UNFIT)
def test_a_standard_value_that_would_read_outside_itself_or_never_end_is_not_built(name):
    assert type(loose(UNFIT[name]())) is StandIn


def test_the_sound_forms_of_those_are_built():
    assert loose(generator(np.random.PCG64, seeds([1, 2], 8, (3,)))).seed_seq.pool_size == 8
    assert loose(Calls(fractions.Fraction, "-1/3")) == fractions.Fraction(-1, 3)


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: collections.deque([x]), slice])
def test_shared_references_do_not_nest_without_end(wrap):
    chain = [None]
    for _ in range(1500):
        chain.append(wrap(chain[-1]))
    with pytest.raises(CheckpointError, match="limit"):
        loose(chain)


@pytest.mark.parametrize("wrap", [slice, lambda x: with_state(uuid.UUID, {"int": x})])
def test_the_parts_of_a_key_are_counted_inside_other_values(wrap):
    doubled = functools.reduce(lambda x, _: (x, x), range(12), 0)
    with pytest.raises(CheckpointError, match="limit"):
        loose(Calls(set, [wrap(doubled)]))


def test_fields_that_many_objects_share_count_against_the_limit():
    fields = {f"f{number}": 0 for number in range(4000)}
    with pytest.raises(CheckpointError, match="limit"):
        loose(with_fields(nn.ReLU(), held=[with_state(Namespace, fields) for _ in range(3000)]))


def test_stock_torch_reads_a_saved_stand_in_as_a_stand_in(monkeypatch):
    monkeypatch.setattr(Counted, "calls", 0)
    again = saved(loose([Calls(Counted, 1), with_state(Settings, {"__absent__": 1, "run": Counted})]))
    call, settings = torch.load(io.BytesIO(again), weights_only=False)
    assert (type(call), call.__args__[0], type(settings.run), Counted.calls) == (StandIn, 1, StandIn, 0)
