"""Rebuilds the values of Python, NumPy and torch that reading made plain.

The table is closed. A file chooses a row and its data, and never names a function that is then called.
"""

import argparse
import datetime
import decimal
import fractions
import io
import os
import pathlib
import random
import re
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptcompat.core.model_spec import LAZY_NAMES
from ckptcompat.formats.pickles.builders.numpy import ARRAY_NAMES, SCALAR_NAME, code_of
from ckptcompat.formats.pickles.builders.python import PATH_NAMES
from ckptcompat.formats.pickles.records import Call, name_of


class Saved(NamedTuple):
    record: Call
    # What reading made of it, with its parts already as they were.
    plain: Callable[[], Any]
    # A part of the record, as it was.
    part: Callable[[Any], Any]
    # What the live object holds in this place.
    live: Any


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


_FACTORIES = {
    _name(k): k for k in (int, float, bool, str, list, dict, set, tuple, Counter, OrderedDict, deque)
}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _default_dict(saved: Saved) -> defaultdict[Any, Any]:
    if not saved.record.args or saved.record.args[0] is None:
        return defaultdict(None, saved.plain())
    return defaultdict(
        _FACTORIES.get(name_of(saved.record.args[0])) or saved.live.default_factory, saved.plain()
    )


def _dtype(record: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>][biufcUSO]\d{1,4}", code := code_of(record)):
        raise TypeError
    return np.dtype(code).newbyteorder("=") if np.dtype(code).isnative else np.dtype(code)


def _array(saved: Saved) -> Any:
    if saved.record.state:
        *_, shape, record, _, data = saved.record.state
    else:  # Protocol 5.
        data, record, shape, *_ = saved.record.args
    dtype, values = _dtype(record), saved.plain()
    if isinstance(values, torch.Tensor):
        array = values.numpy().astype(dtype)
        return np.asmatrix(array) if name_of(saved.record.args[0]) == "numpy.matrix" else array
    if isinstance(values, dict):
        raise TypeError
    return (np.fromiter(saved.part(data), object) if dtype.hasobject else np.array(values, dtype)).reshape(
        shape
    )


def _scalar(saved: Saved) -> Any:
    if isinstance(value := saved.plain(), dict):
        raise TypeError
    return _dtype(saved.record.args[0]).type(value)


def _path(saved: Saved) -> pathlib.PurePath:
    kind = saved.record.name.rpartition(".")[2]
    if "Pure" not in kind and ("Windows" in kind) == (os.name == "nt"):
        return pathlib.Path(saved.plain())
    return (pathlib.PureWindowsPath if "Windows" in kind else pathlib.PurePosixPath)(saved.plain())


def _from_arguments(kind: type) -> Callable[[Saved], Any]:
    return lambda saved: kind(*saved.part(saved.record.args))


def _from_state(kind: type) -> Callable[[Saved], Any]:
    def build(saved: Saved) -> Any:
        value = kind(*saved.part(saved.record.args))
        value.__setstate__(saved.part(saved.record.state))
        return value

    return build


def _bit_generator(saved: Saved) -> Any:
    # NumPy 2 moved the state into the bit generator, and put the seed sequence, for `spawn`, beside it.
    state = saved.record.state if saved.record.state is not None else saved.record.args[0].state
    state, seeds = state if isinstance(state, tuple) else (state, None)
    if seeds is not None:
        entropy, children, _, size, key = saved.part(seeds.state[:5])
        seeds = np.random.SeedSequence(entropy, spawn_key=key, pool_size=size, n_children_spawned=children)
    state = saved.part(state)
    generator = _BIT_GENERATORS[state["bit_generator"]](seeds)
    generator.state = state
    return generator


def _random_state(saved: Saved) -> np.random.RandomState:
    value = np.random.RandomState(_bit_generator(saved))
    value.set_state(saved.part(saved.record.state))
    return value


_OF_ARGUMENTS = range, slice, decimal.Decimal, fractions.Fraction
_OF_TIME = datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone

BUILDERS: dict[str, Callable[[Saved], Any]] = {
    "collections.deque": lambda saved: deque(saved.plain(), *saved.record.args[1:2]),
    "collections.defaultdict": _default_dict,
    "builtins.frozenset": lambda saved: frozenset(saved.plain()),
    "argparse.Namespace": lambda saved: argparse.Namespace(**saved.plain()),
    "types.SimpleNamespace": lambda saved: types.SimpleNamespace(**saved.plain()),
    "torch.torch_version.TorchVersion": lambda saved: torch.torch_version.TorchVersion(saved.plain()),
    **{_name(kind): _from_arguments(kind) for kind in (*_OF_ARGUMENTS, *_OF_TIME)},
    **{_name(kind): _from_state(kind) for kind in (io.BytesIO, random.Random, torch.Generator)},
    **dict.fromkeys(LAZY_NAMES, lambda _: torch.nn.UninitializedParameter()),
    **dict.fromkeys(PATH_NAMES, _path),
    **dict.fromkeys(ARRAY_NAMES, _array),
    SCALAR_NAME: _scalar,
    "numpy.dtype": lambda saved: _dtype(saved.record),
    "numpy.random._pickle.__randomstate_ctor": _random_state,
    "numpy.random._pickle.__generator_ctor": lambda saved: np.random.Generator(_bit_generator(saved)),
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
}


def like(live: Any, plain: Any) -> Any:
    """A plain value in the type of the live one. None unless reading makes such values of that type."""
    match live, plain:
        case deque(), list() if live.maxlen is None or len(plain) <= live.maxlen:
            return deque(plain, live.maxlen)
        case defaultdict(), dict():
            return defaultdict(live.default_factory, plain)
        case argparse.Namespace() | types.SimpleNamespace(), dict():
            return type(live)(**plain)
        case np.ndarray(), torch.Tensor():
            return plain.detach().cpu().numpy()
        case (pathlib.PurePath(), str()) | (frozenset(), set()):
            return type(live)(plain)
    return None
