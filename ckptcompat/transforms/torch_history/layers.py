"""Verbs about whole layers: their versions, their place in the model, and what the model knows of them."""

from __future__ import annotations

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.keys import join
from ckptcompat.tensors.lazy import filled
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


class SetVersion(Transform):
    """Sets a layer's version in `_metadata`. torch's loader acts on it."""

    layer: Pattern
    version: int
    to: int
    # torch misreads the layer without it, so a state dict that has no `_metadata` is given one.
    needed: bool = False

    def apply(self, edit: Edit) -> bool:
        edit.note(edit.key(self.layer), "version", self.to, is_needed=self.needed)
        return True

    def inverse(self) -> SetVersion:
        return SetVersion(self.layer, self.to, self.version, self.needed)


class RestoreVersion(Transform):
    """Gives a layer whose version was lost that of the model's layer, or else `to`."""

    layer: Pattern
    to: int

    def apply(self, edit: Edit) -> bool:
        layer = edit.key(self.layer)
        if edit.noted(layer, "version") is not None:
            return False
        version = edit.target.layer(layer).version if edit.target else None
        edit.note(layer, "version", max(version or 0, self.to), is_needed=True)
        return True

    def describe(self, bindings: Bindings) -> str:
        return "restored the layer's version in _metadata"


class FromModel(Transform):
    """Adds a tensor with the value that the model was built with."""

    key: Pattern

    def apply(self, edit: Edit) -> bool:
        slot = edit.target.slots.get(edit.key(self.key)) if edit.target else None
        if self.key in edit or not (slot and slot.value) or slot.is_parameter:
            return False
        edit.put(self.key, slot.value())
        return True

    def describe(self, bindings: Bindings) -> str:
        return f"added {self.key.label(bindings)} with the model's own value"


class DropNormStatistics(Transform):
    # The running mean. The other statistics lie beside it.
    key: Pattern
    layer: Pattern

    def apply(self, edit: Edit) -> bool:
        keys = [join(edit.key(self.layer), name) for name in ("running_var", "num_batches_tracked")]
        if keys[0] not in edit:
            return False
        # An earlier migration without a model may have added the counter.
        for key in (edit.key(self.key), *filter(edit.__contains__, keys)):
            edit.remove(key)
        return True

    def inverse(self) -> Transform:
        return _AddNormStatistics(self)

    def describe(self, bindings: Bindings) -> str:
        return "dropped the running statistics"

    @property
    def subject(self) -> Pattern:
        return self.key


class _AddNormStatistics(Transform):
    dropped_by: DropNormStatistics

    def apply(self, edit: Edit) -> bool:
        mean, layer = edit.key(self.dropped_by.key), edit.key(self.dropped_by.layer)
        length = edit.target.layer(layer).num_features if edit.target else None
        # A model that keeps statistics uses them, so they must never be made up for it.
        if not (edit.target and length) or mean in edit or mean in edit.target.slots:
            return False
        edit.put(mean, filled(DTYPES["float32"], (length,), 0))
        edit.put(join(layer, "running_var"), filled(DTYPES["float32"], (length,), 1))
        return True

    def inverse(self) -> Transform:
        return self.dropped_by

    def describe(self, bindings: Bindings) -> str:
        return "added running statistics of 0 and 1, which that release expects but does not use"


class Declaration(Transform):
    """Concerns all the keys at once, so the engine carries it out. It is a rule's only transform."""

    def apply(self, edit: Edit) -> bool:
        return False

    def inverse(self) -> Transform:
        return self


class Unwrap(Declaration):
    """A key segment is a wrapper's. Wrappers stack in any order, so `engine.wrappers` takes them together."""

    segment: str
    # The wrapper keeps the segment out of its keys, though not out of `_metadata`.
    hidden: bool = False


class Reroot(Declaration):
    """The model may be a part of what was saved, or the other way round. See `engine.prefixes`."""
