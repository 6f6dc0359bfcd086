"""Tells the attributes that forward keeps for later from those that it only works with."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import nn

from ckptcompat.verification.arguments import children
from ckptcompat.workers import locations


@dataclass
class Use:
    """What one call did with an attribute or a buffer."""

    layer: nn.Module
    key: str
    # What it held before the call.
    old: Any = None
    is_old_read: bool = False
    # All that it held when it was last read.
    last_read: Iterable[Any] = ()
    assigned_at: str | None = None

    @property
    def value(self) -> Any:
        own = object.__getattribute__(self.layer, "__dict__")
        return own[self.key] if self.key in own else own["_buffers"].get(self.key)

    @property
    def is_scratch(self) -> bool:
        """Whether the call needed nothing from an earlier one, and itself used all that it left."""
        was_read = set(map(id, self.last_read))
        return not self.is_old_read and all(id(part) in was_read for part in _parts(self.value))


@contextmanager
def watching_uses(model: nn.Module, names: Iterable[str]) -> Iterator[dict[str, Use]]:
    """Gives what the block does with these attributes of the model."""
    layers, uses = dict(model.named_modules(remove_duplicate=False)), {}
    by_place: dict[tuple[int, str], Use] = {}
    for name in names:
        path, _, key = name.rpartition(".")
        use = uses[name] = by_place.setdefault((id(layers[path]), key), Use(layers[path], key))
        use.old = use.value
    assign = nn.Module.__setattr__

    def getting(layer: nn.Module, key: str) -> Any:
        if use := by_place.get((id(layer), key)):
            use.is_old_read |= use.assigned_at is None and use.value is use.old
            use.last_read = list(_parts(use.value))
        return object.__getattribute__(layer, key)

    def setting(layer: nn.Module, key: str, value: Any) -> None:
        if not (use := by_place.get((id(layer), key))):
            assign(layer, key, value)
            return
        before = use.is_old_read, use.last_read
        assign(layer, key, value)  # For a buffer, it looks at the old value.
        use.is_old_read, use.last_read = before
        use.assigned_at = locations.of_caller()

    with (
        patch.object(nn.Module, "__getattribute__", getting),
        patch.object(nn.Module, "__setattr__", setting),
    ):
        yield uses


def _parts(value: Any) -> Iterator[Any]:
    yield value
    for _, item in children(value):
        yield from _parts(item)
