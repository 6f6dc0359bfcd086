"""Compares two graphs of live values: types, contents, and what is shared within each."""

import collections
import inspect

import numpy as np
import torch

_HELD = list, dict, collections.deque, set, torch.Tensor, np.ndarray


def assert_alike(found, expected):
    _compare(found, expected, {}, "root")


def _compare(found, expected, partners, place):
    assert type(found) is type(expected), place
    if isinstance(expected, type) or inspect.isroutine(expected):
        assert getattr(found, "__func__", found) is getattr(expected, "__func__", expected), place
        return
    has_fields = type(getattr(expected, "__dict__", None)) is dict
    if isinstance(expected, _HELD) or has_fields:
        is_new = id(expected) not in partners
        _pair(partners, id(expected), ("found", id(found)), place)
        if not is_new:
            return
        partners["alive", id(expected)] = found, expected
    parts = []
    if isinstance(expected, torch.Tensor):
        _tensors(found, expected, partners, place)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), place
        assert (found.flags.f_contiguous, repr(found)) == (expected.flags.f_contiguous, repr(expected)), place
        assert isinstance(expected, np.generic) or found.flags.writeable, place
    elif isinstance(expected, dict):
        extra = [getattr(x, "default_factory", None) for x in (found, expected)]
        parts = [*zip(found.items(), expected.items(), strict=True), extra]
    elif isinstance(expected, list | tuple | collections.deque):
        parts = zip(found, expected, strict=True)
    elif not has_fields:
        assert found == expected or repr(found) == repr(expected), place
    for index, pair in enumerate(parts):
        _compare(*pair, partners, f"{place}[{index}]")
    if has_fields:
        assert vars(found).keys() >= vars(expected).keys(), place
        for name, field in vars(expected).items():
            _compare(vars(found)[name], field, partners, f"{place}.{name}")


def _pair(partners, one, other, place):
    assert (partners.setdefault(one, other), partners.setdefault(other, one)) == (other, one), place


def _tensors(found, expected, partners, place):
    if torch.nn.parameter.is_lazy(expected):
        return
    for name in ("dtype", "shape", "device", "layout", "requires_grad"):
        assert getattr(found, name) == getattr(expected, name), place
    if expected.is_meta or not expected.numel():
        return
    if expected.layout is torch.strided:
        assert (found.stride(), found.storage_offset()) == (expected.stride(), expected.storage_offset()), (
            place
        )
        _pair(partners, *(("storage", x.untyped_storage().data_ptr()) for x in (expected, found)), place)
    values = (x.dequantize() if x.is_quantized else x.detach().to_dense() for x in (found, expected))
    torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)
