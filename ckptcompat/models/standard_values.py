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

from ckptcompat.core import limits
from ckptcompat.core.model_spec import LAZY_NAMES
from ckptcompat.formats.pickles.builders.numpy import ARRAY_NAMES, SCALAR_NAME, code_of
from ckptcompat.formats.pickles.builders.python import PATH_NAMES
from ckptcompat.formats.pickles.records import Call, bytes_of, fields_of, name_of
from ckptcompat.formats.pickles.storages import checked_shape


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
_ARRAY_CLASSES = {
    **dict.fromkeys(("numpy.ndarray", "numpy.memmap"), np.ndarray),
    **dict.fromkeys(("numpy.recarray", "numpy.rec.recarray"), np.recarray),
    "numpy.matrix": np.matrix,
}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
# NumPy's is 4 words, and mixing takes the square of it.
_LARGEST_POOL = 256


def _default_dict(saved: Saved) -> defaultdict[Any, Any]:
    if not saved.record.args or saved.record.args[0] is None:
        return defaultdict(None, saved.plain())
    return defaultdict(
        _FACTORIES.get(name_of(saved.record.args[0])) or saved.live.default_factory, saved.plain()
    )


def _dtype(record: Any) -> np.dtype[Any]:
    """Through NumPy's constructor, since `__setstate__` would take the file's word for what is a pointer."""
    if name_of(record.callee) != "numpy.dtype":
        raise TypeError
    code, (_, _, inner, names, fields, size, _, _, *more) = code_of(record), record.state
    if inner is not None:
        return np.dtype((_dtype(inner[0]), checked_shape(inner[1])))
    if names is not None:
        layout = [*map(fields_of(fields).__getitem__, names)]
        formats, offsets = [_dtype(field[0]) for field in layout], [field[1] for field in layout]
        titles = [field[2] if field[2:] and isinstance(field[2], str) else None for field in layout]
        return np.dtype(
            {"names": [*names], "formats": formats, "offsets": offsets, "titles": titles, "itemsize": size}
        )
    if code[1:] in ("M8", "m8"):
        unit, steps, *_ = more[0][1]
        code += f"[{int(steps)}{bytes_of(unit).decode()}]".replace("[1generic]", "")
    if not re.fullmatch(r"[<>]([biufcUSOV]\d{1,8}|[Mm]8(\[\w+])?)", code):
        raise TypeError
    return np.dtype(code).newbyteorder("=") if np.dtype(code).isnative else np.dtype(code)


def _array(saved: Saved) -> Any:
    order: Any
    cls, axes = "numpy.ndarray", None
    if saved.record.state:
        *_, shape, record, is_fortran, data = saved.record.state
        cls, order = name_of(saved.record.args[0]), "F" if is_fortran else "C"
    else:  # Protocol 5.
        data, record, shape, order, *rest = saved.record.args
        order, axes = ("C", rest[0]) if order == "K" else (order, None)
    dtype, shape = _dtype(record), checked_shape(shape)
    if dtype.hasobject:  # They are listed in row order, whatever the array's own.
        limits.check_expansion(len(data), len(data) * dtype.itemsize, "an array")
        array = np.fromiter(saved.part(data), dtype).reshape(shape)
        array = np.asfortranarray(array) if order == "F" else array
    else:
        array = np.frombuffer(bytes_of(data), dtype).reshape(shape, order=order).copy("K")
    return (array if axes is None else array.transpose(axes)).view(_ARRAY_CLASSES[cls])


def _scalar(saved: Saved) -> Any:
    dtype, data = _dtype(saved.record.args[0]), bytes_of(saved.record.args[1])
    (value,) = np.frombuffer(data, dtype).copy() if dtype.itemsize else [dtype.type()]
    return value


def _moment(kind: type) -> Callable[[Saved], Any]:
    """A date or time is saved as bytes, which Python 2 did not tell from text."""
    return lambda saved: kind(bytes_of(saved.record.args[0]), *saved.part(saved.record.args[1:]))


def _lazy(saved: Saved) -> Any:
    kind: Any = getattr(torch.nn, saved.record.name.rpartition(".")[2])
    return kind(*map(bool, saved.record.args[:1]))


def _path(saved: Saved) -> pathlib.PurePath:
    kind = saved.record.name.rpartition(".")[2]
    if "Pure" not in kind and ("Windows" in kind) == (os.name == "nt"):
        return pathlib.Path(saved.plain())
    return (pathlib.PureWindowsPath if "Windows" in kind else pathlib.PurePosixPath)(saved.plain())


def _from_arguments(kind: type) -> Callable[[Saved], Any]:
    return lambda saved: kind(*saved.part(saved.record.args))


def _fraction(saved: Saved) -> fractions.Fraction:
    """Not from a number with an exponent, whose power would be worked out."""
    parts = saved.part(saved.record.args)
    if not all(isinstance(x, int) or re.fullmatch(r"-?\d+(/\d+)?", x) for x in parts):
        raise ValueError
    return fractions.Fraction(*parts)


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
        if size > _LARGEST_POOL:
            raise ValueError
        seeds = np.random.SeedSequence(entropy, spawn_key=key, pool_size=size, n_children_spawned=children)
    state = saved.part(state)
    generator = _BIT_GENERATORS[state["bit_generator"]](seeds)
    generator.state = state
    # NumPy takes these for indices into its own arrays, unchecked.
    taken = generator.state
    if not (0 <= taken["state"].get("pos", 0) <= 624 and 0 <= taken.get("buffer_pos", 0) <= 4):
        raise ValueError
    return generator


def _random_state(saved: Saved) -> np.random.RandomState:
    value = np.random.RandomState(_bit_generator(saved))
    value.set_state(saved.part(saved.record.state))
    return value


_OF_ARGUMENTS = range, slice, decimal.Decimal, datetime.timedelta, datetime.timezone

BUILDERS: dict[str, Callable[[Saved], Any]] = {
    "collections.deque": lambda saved: deque(saved.plain(), *saved.record.args[1:2]),
    "collections.defaultdict": _default_dict,
    "builtins.frozenset": lambda saved: frozenset(saved.plain()),
    "argparse.Namespace": lambda saved: argparse.Namespace(**saved.plain()),
    "types.SimpleNamespace": lambda saved: types.SimpleNamespace(**saved.plain()),
    "torch.torch_version.TorchVersion": lambda saved: torch.torch_version.TorchVersion(saved.plain()),
    **{_name(kind): _from_arguments(kind) for kind in _OF_ARGUMENTS},
    **{_name(kind): _moment(kind) for kind in (datetime.datetime, datetime.date, datetime.time)},
    **{_name(kind): _from_state(kind) for kind in (io.BytesIO, random.Random, torch.Generator)},
    "fractions.Fraction": _fraction,
    **dict.fromkeys(LAZY_NAMES, _lazy),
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
