"""Turns a pickled `nn.Module` into what its `state_dict()` would have given."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ckptcompat.formats import conversions, limits
from ckptcompat.formats.pickles.records import Call, fields_of
from ckptcompat.tree import TreePath

if TYPE_CHECKING:
    from ckptcompat.formats.pickles.interpreter import Interpreter

_REGISTRIES = frozenset({"_parameters", "_buffers", "_modules"})


def is_module(record: Any) -> bool:
    return isinstance(record, Call) and fields_of(record.state).keys() >= _REGISTRIES


def build_state_dict(reader: Interpreter, call: Call, path: TreePath) -> OrderedDict[str, Any]:
    reader.note(conversions.MODULE, f"kept only the state dict of a pickled {call.name}", path)
    return OrderedDict(reader.convert_pairs(_entries(reader, call, path, "", ()), path))


def _entries(
    reader: Interpreter, module: Call, path: TreePath, prefix: str, parents: tuple[Call, ...]
) -> Iterator[tuple[str, Any]]:
    if len(parents) > limits.NESTING:
        raise limits.exceeded("levels of nesting", limits.NESTING)
    fields = fields_of(module.state)
    tensors = fields_of(fields["_parameters"]) | fields_of(fields["_buffers"])
    reader.generate(1 + len(tensors))
    transient = reader.convert(fields.get("_non_persistent_buffers_set"), path)
    for name, record in tensors.items():
        if isinstance(transient, set) and name in transient:
            reader.set_aside.append(((*path, prefix + name), record))
        elif record is not None:
            yield prefix + name, record

    reader.set_aside += [
        ((*path, prefix + name), record)
        for name, record in fields.items()
        if name not in _REGISTRIES and isinstance(record, Call | list | tuple)
    ]
    for name, child in fields_of(fields["_modules"]).items():
        if is_module(child) and child is not module and child not in parents:
            yield from _entries(reader, child, path, f"{prefix}{name}.", (*parents, module))
        elif child is not None:
            reader.note(
                conversions.LEFT_OUT,
                "left out a layer that was not saved as a module",
                (*path, prefix + name),
            )
            reader.set_aside.append(((*path, prefix + name), child))
