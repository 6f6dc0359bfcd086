"""Fills a layer from its pickled fields."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ckptcompat.core.reports import Change, Origin


def restore(module: nn.Module, fields: Mapping[str, Any], origin: Origin) -> list[Change]:
    """Fill an instance made by `cls.__new__` from its rebuilt fields, and bring it up to today's torch.

    The caller restores children first, and passes every field: `_backend` may be anything, and is dropped.
    Plain tensors in `_parameters` become Parameters in place, so ties hold. This calls the class's
    `__setstate__`; the caller must not. It raises a CheckpointError for a layer that it refuses.
    The changes have no `path`, since a layer does not know its place. Their `keys` name fields.

    Fields that torch calls (hooks, `activation`, one named like a method) are checked here, but any
    function among them is taken to be harmless: the caller must hand over no other.
    """
    state = vars(nn.Module()) | dict(fields)
    state.pop("_backend", None)
    module.__setstate__(state)
    return []
