"""Turns a pickled optimizer or scheduler into what its `state_dict()` would have given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckptcompat.formats import conversions
from ckptcompat.formats.pickles.python_values import Builder
from ckptcompat.formats.pickles.records import Call, fields_of, pairs_of
from ckptcompat.formats.pickles.torch_values import is_tensor
from ckptcompat.tree import TreePath

if TYPE_CHECKING:
    from ckptcompat.formats.pickles.interpreter import Interpreter


def builder_for(call: Call) -> Builder | None:
    match fields_of(call.state):
        case {"state": Call(), "param_groups": [*groups]} if groups and all(map(_is_group, groups)):
            return _optimizer
        case {"optimizer": Call(), "last_epoch": _}:
            return _scheduler
    return None


def _is_group(group: Any) -> bool:
    parameters = fields_of(group).get("params")
    return isinstance(parameters, list) and all(map(is_tensor, parameters))


def _identity(record: Any) -> int:
    return id(getattr(record, "target", None) or record)


def _optimizer(reader: Interpreter, call: Call, path: TreePath) -> dict[str, Any]:
    reader.note(conversions.OPTIMIZER, f"turned a pickled {call.name} into its state dict", path)
    fields = fields_of(call.state)
    groups = [fields_of(group) for group in fields.pop("param_groups")]
    parameters = [parameter for group in groups for parameter in group["params"]]
    reader.spend(len(parameters))
    numbers = {_identity(parameter): number for number, parameter in enumerate(parameters)}
    # Up to 0.1.6 the state is keyed by memory address, and stays so.
    state = [(numbers.get(_identity(key), key), value) for key, value in pairs_of(fields.pop("state"))]
    result = {
        "state": reader.convert_pairs(state, (*path, "state")),
        "param_groups": [
            reader.convert_pairs(
                (
                    group | {"params": [numbers[_identity(parameter)] for parameter in group["params"]]}
                ).items(),
                (*path, "param_groups", index),
            )
            for index, group in enumerate(groups)
        ],
    }
    fields.pop("defaults", None)  # Every group repeats them.
    result |= reader.convert_pairs(fields.items(), path)
    reader.spares.append(((*path, "__parameters__"), result, parameters))
    return result


def _scheduler(reader: Interpreter, call: Call, path: TreePath) -> dict[str, Any]:
    reader.note(conversions.OPTIMIZER, f"turned a pickled {call.name} into its state dict", path)
    fields = fields_of(call.state)
    optimizer = fields.pop("optimizer")
    result = reader.convert_pairs(fields.items(), path)
    reader.spares.append(((*path, "__optimizer__"), result, optimizer))
    return result
