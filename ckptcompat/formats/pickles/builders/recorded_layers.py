"""Finds the plain tensors and the settings among the fields of a pickled model's layers."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from ckptcompat.core import conversions, limits
from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.recorded import Function, PlainValue, RecordedLayer, Steps
from ckptcompat.core.tree import Tensor, tensors_in
from ckptcompat.formats.pickles.builders.numpy import ARRAY_NAMES, SCALAR_NAME
from ckptcompat.formats.pickles.builders.python import members_of
from ckptcompat.formats.pickles.builders.tensors import is_tensor
from ckptcompat.formats.pickles.context import MALFORMED, ReadContext
from ckptcompat.formats.pickles.records import (
    Call,
    Global,
    PersistentId,
    fields_of,
    full_name,
    is_named_dict,
    pairs_of,
)

# What a weight is made from: by weight norm, by torch's and the common copied spectral norm, and by pruning.
_SOURCES = ("_g", "_v"), ("_orig", "_u"), ("_bar", "_u"), ("_orig", "_mask")
_RNN_COPIES = "_flat_weights", "_flat_weight_refs", "_all_weights"
_REGISTRIES = "_parameters", "_buffers", "_modules"
_MOST_SETTINGS = 64
# A helper may be shared within an attribute, but a web of them must not take exponential time.
_MOST_VISITS = 16
_NO_SETTING = object()


class LayerRecord(NamedTuple):
    module: Call
    # Without the registries, and with the buffers that are not persistent.
    fields: dict[str, Any]
    entries: list[str]
    children: list[str]


def recorded_layers(
    reader: ReadContext, records: dict[str, LayerRecord], state: dict[str, Any]
) -> dict[str, RecordedLayer]:
    search = _Search(reader, {id(record.module) for record in records.values()}, state)
    log, reader.log = reader.log, conversions.ConversionLog()  # None of this changes the tree.
    try:
        return {path: search.layer(record) for path, record in records.items()}
    finally:
        reader.log = log


class _Search:
    def __init__(self, reader: ReadContext, registered: set[int], state: dict[str, Any]) -> None:
        self._reader, self._registered = reader, registered
        self._saved = {tensor.identity for tensor in tensors_in(state)}
        self._visits: Counter[int] = Counter()

    def layer(self, record: LayerRecord) -> RecordedLayer:
        layer = RecordedLayer(record.module.name, record.children)
        if layer.type.startswith("torch.") and ".quantized." in layer.type:
            return layer  # Its state dict has what it computes with.
        entries = set(record.entries)
        for name, value in record.fields.items():
            if name in _RNN_COPIES or any(all(name + end in entries for end in ends) for ends in _SOURCES):
                layer.derived.append(name)
            elif name not in entries:
                self._visits.clear()
                with suppress(UnreadableError, *MALFORMED):  # The weights do not depend on it.
                    if self._visit(layer, (name,), value, ()):
                        continue
                layer.unsearched.append(name)
        return layer

    def _visit(self, layer: RecordedLayer, steps: Steps, record: Any, above: tuple[int, ...]) -> bool:
        """Return whether all of it was searched."""
        if (setting := self._setting(record, 2)) is not _NO_SETTING:
            layer.settings[steps] = setting
            return True
        is_array = isinstance(record, Call) and record.name in ARRAY_NAMES
        if is_array or is_tensor(record):
            if isinstance(tensor := self._reader.convert(record, ()), Tensor):
                layer.tensors[steps] = PlainValue(tensor, is_array, tensor.identity in self._saved)
            return is_array or isinstance(tensor, Tensor)
        if id(record) in self._registered or id(record) in above or _is_machinery(record):
            return True
        if isinstance(record, Call) and record.name.startswith("torch.nn.modules."):
            layer.settings[steps] = Function(leaf_of(record.name))  # It was never registered.
        if isinstance(record, Call) and record.name == "functools.partial" and record.args:
            layer.settings[steps] = Function(leaf_of(full_name(record.args[0])))
        members = list(_members(record))
        if str(steps[-1]).endswith("_hooks"):  # Their ids would lead to other hooks in another process.
            members = [(f"<hook {index}>", hook) for index, (_, hook) in enumerate(members)]
        if len(members) > _MOST_SETTINGS:  # Such as a vocabulary.
            held = [pair for pair in members if not isinstance(pair[1], str | int | float | None)]
        else:
            held = members
        if not self._reader.affords(len(members) + len(steps)) or len(steps) > limits.NESTING:
            return False
        self._visits[id(record)] += 1
        if self._visits[id(record)] > _MOST_VISITS:
            return not held
        found = [self._visit(layer, (*steps, key), member, (*above, id(record))) for key, member in held]
        return all(found)

    def _setting(self, record: Any, depth: int) -> Any:
        match record:
            case int() if record.bit_length() > 64:
                return _NO_SETTING
            case None | int() | float() | str():
                return record
            case Global(name) | Call(Global("builtins.getattr"), (Global(), str(name))):
                return Function(leaf_of(name))
            case Call(Global(name)) if name == SCALAR_NAME:
                number = self._reader.convert(record, ())
                return number if isinstance(number, int | float) else _NO_SETTING
            case Call(Global("builtins.slice" | "builtins.range"), bounds):
                return self._setting(bounds, depth)
            case Call(Global("builtins.set" | "builtins.frozenset")):
                members = self._setting(members_of(record), depth)
                return members if members is _NO_SETTING else tuple(sorted(members, key=repr))
            case [*items] | Call(Global("torch.Size"), ([*items],)) if depth:
                values = []
                for item in items:
                    if (
                        not self._reader.affords(1)
                        or (value := self._setting(item, depth - 1)) is _NO_SETTING
                    ):
                        return _NO_SETTING
                    values.append(value)
                return tuple(values)
        return _NO_SETTING


def _is_machinery(record: Any) -> bool:
    """Whether it is a pruning method or an optimizer, on whose tensors no output depends."""
    if not isinstance(record, Call):
        return False
    return (
        record.name.startswith("torch.nn.utils.prune.")
        or {"param_groups", "state"} <= fields_of(record.state).keys()
    )


def _members(record: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(record, list | tuple):
        yield from enumerate(record)
    if not isinstance(record, Call):
        return
    if record.name == "functools.partial" and isinstance(record.state, tuple):
        yield from zip(("args", "keywords", "<fields>"), record.state[1:], strict=False)
        return
    has_slots = isinstance(record.state, tuple) and len(record.state) == 2 and is_named_dict(record.state[1])
    states = record.state if has_slots else [record.state]
    fields = {name: value for state in states for name, value in fields_of(state).items()}
    if fields.keys() >= {*_REGISTRIES}:  # A layer that its holder never registered.
        for registry in _REGISTRIES:
            fields |= fields_of(fields.pop(registry, None))
    pairs = pairs_of(record)
    for index, (key, value) in enumerate(pairs):
        is_plain = isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64)
        yield key if is_plain else f"<key {index}>", value
    yield from fields.items()
    yield from enumerate(record.items or (() if pairs else record.args))
    if not fields and isinstance(record.state, Call | PersistentId | list | tuple):
        yield "__state__", record.state
