"""Verbs about whole layers: their versions, their place in the model, and what the model knows of them."""

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.keys import join
from ckptcompat.tensors.lazy import filled
from ckptcompat.transforms.base import Expectation, OfKey, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.general.guards import CONSTANTS
from ckptcompat.transforms.patterns import Pattern


class ExpectLayer(Expectation, verb="expect-layer"):
    """The layer should be of one of these classes. The model tells, or else what the layer holds."""

    layer: Pattern
    classes: tuple[str, ...]
    # All the entries that it ever held itself.
    holds: tuple[str, ...] = ()
    # What torch calls it. This stands in for its version, if `_metadata` is gone.
    named: str = ""

    def apply(self, edit: Edit) -> bool:
        layer = edit.key(self.layer)
        if edit.model and layer in edit.model.layers:
            edit.is_torchs = not edit.model.layers[layer].classes.isdisjoint(self.classes)
            if not edit.is_torchs:
                edit.assume("the model's layer is of a class of the author's own")
        elif self.holds and (others := sorted(edit.view.leaves(layer) - {*self.holds})):
            edit.foreign_because = f"{', '.join(others[:3])} suggests a layer of the author's own"
        elif self.named not in layer and layer not in edit.view.metadata:
            edit.foreign_because = f"nothing marks it as torch's, which is called {self.named}"
        return True


class SetVersion(Transform, verb="set-version"):
    """Sets a layer's version in `_metadata`. torch's loader acts on it."""

    layer: Pattern
    version: int
    to: int
    # torch misreads the layer without it, so a state dict that has no `_metadata` is given one.
    needed: bool = False

    def apply(self, edit: Edit) -> bool:
        layer = edit.key(self.layer)
        saved = edit.metadata_of(layer, "version")
        saved = saved if isinstance(saved, int) else self.version
        if saved < self.version:
            edit.foreign_because = f"torch's layer has version {self.version} in _metadata, not {saved}"
        # A subclass may count further, and would convert its values again if it were told of an older one.
        version = max(saved, self.to) if self.to > self.version else self.to
        edit.set_metadata(layer, "version", version, is_needed=self.needed)
        return True

    def inverse(self) -> Transform:
        return SetVersion(self.layer, self.to, self.version, self.needed)


class RestoreVersion(Transform, verb="restore-version"):
    """Gives a layer whose version was lost that of the model's layer, or else `to`."""

    layer: Pattern
    to: int
    summary = "restored the layer's version in _metadata"

    def apply(self, edit: Edit) -> bool:
        layer = edit.key(self.layer)
        if edit.metadata_of(layer, "version") is not None or edit.is_torchs is False:
            return False
        version = edit.model.layer(layer).version if edit.model else None
        edit.set_metadata(layer, "version", max(version or 0, self.to), is_needed=True)
        return True


class FromModel(Transform, verb="from-model"):
    """Adds a tensor with the value that the model was built with."""

    key: Pattern
    # The constant that it should be. Any other value may be one that the file ought to have brought.
    holds: str = ""
    summary = "added {key} with the model's own value"

    def apply(self, edit: Edit) -> bool:
        expected = edit.expected(self.key)
        if self.key in edit or not (expected and expected.value) or expected.is_parameter:
            return False
        edit.put(self.key, value := expected.value())
        if self.holds:
            edit.assume(f"that is not the usual {self.holds}", unless=lambda: CONSTANTS[self.holds](value))
        return True


class DropNormStatistics(OfKey, verb="drop-norm-statistics"):
    """Drops `key`, the running mean, and the other statistics beside it."""

    layer: Pattern
    summary = "dropped the running statistics"

    def apply(self, edit: Edit) -> bool:
        keys = [join(edit.key(self.layer), name) for name in ("running_var", "num_batches_tracked")]
        if keys[0] not in edit:
            return False
        # An earlier migration without a model may have added the counter.
        for key in (edit.key(self.key), *filter(edit.__contains__, keys)):
            edit.remove(key)
        return True

    def inverse(self) -> Transform:
        return _AddNormStatistics(self.key, self.layer)


class _AddNormStatistics(Transform):
    key: Pattern
    layer: Pattern
    summary = "added running statistics of 0 and 1, which that release expects but does not use"

    def apply(self, edit: Edit) -> bool:
        mean, layer = edit.key(self.key), edit.key(self.layer)
        length = edit.model.layer(layer).num_features if edit.model else None
        # A model that keeps statistics uses them, so they must never be made up for it.
        if not length or mean in edit or edit.expected(mean):
            return False
        edit.put(mean, filled(DTYPES["float32"], (length,), 0))
        edit.put(join(layer, "running_var"), filled(DTYPES["float32"], (length,), 1))
        return True


class Declaration(Transform):
    """Concerns all the keys at once, so the engine carries it out. It is a rule's only transform."""

    def apply(self, edit: Edit) -> bool:
        return False

    def inverse(self) -> Transform:
        return self


class Unwrap(Declaration, verb="unwrap"):
    """A key segment is a wrapper's. Wrappers stack in any order, so the engine takes them together."""

    segment: str
    # The wrapper keeps the segment out of its keys, though not out of `_metadata`.
    hidden: bool = False


class Reroot(Declaration, verb="reroot"):
    """The model may be a part of what was saved, or the other way round. See `engine.weights.prefixes`."""
