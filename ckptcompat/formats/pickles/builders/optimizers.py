"""Turns a pickled optimizer or scheduler into what its `state_dict()` would have given."""

from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.tree import TreePath
from ckptcompat.formats.pickles.builders.tensors import is_tensor
from ckptcompat.formats.pickles.context import Builder, ReadContext
from ckptcompat.formats.pickles.records import DICT_NAMES, Call, fields_of, is_named_dict, pairs_of

_FUNCTIONS = "lr_lambdas", "_scale_fn_custom", "_scale_fn_ref", "scale_fn", "anneal_func"


def builder_for(call: Call) -> Builder | None:
    """The builder for an object that has the fields of an optimizer or a scheduler."""
    if call.entries or call.items:
        return None
    match fields := fields_of(call.state):
        case {"state": Call() as state, "param_groups": [*groups]} if groups and all(map(_is_group, groups)):
            return _optimizer if state.name in DICT_NAMES or state.entries else None
        # A trainer has these two as well, and its optimizer is not to be dropped.
        case {"optimizer": Call(), "last_epoch": _} if fields.keys() & {"base_lrs", "min_lrs", "_schedulers"}:
            return _scheduler if isinstance(fields.get("lr_lambdas"), list | tuple | None) else None
    return None


def is_optimizer(call: Call) -> bool:
    return builder_for(call) is _optimizer


def _is_group(group: Any) -> bool:
    parameters = fields_of(group).get("params")
    return is_named_dict(group) and isinstance(parameters, list) and all(map(is_tensor, parameters))


def _identity(record: Any) -> int:
    return id(getattr(record, "target", None) or record)


def _optimizer(reader: ReadContext, call: Call, path: TreePath) -> dict[str, Any]:
    reader.note(conversions.OPTIMIZER, f"turned a pickled {call.name} into its state dict", path)
    fields = fields_of(call.state)
    groups = [fields_of(group) for group in fields.pop("param_groups")]
    parameters = [parameter for group in groups for parameter in group["params"]]
    reader.spend(len(parameters))
    numbers = {_identity(parameter): number for number, parameter in enumerate(parameters)}
    for group in groups:
        group["params"] = [numbers[_identity(parameter)] for parameter in group.pop("params")]
    # Up to 0.1.6 the state is keyed by memory address, and stays so.
    state = [(numbers.get(_identity(key), key), value) for key, value in pairs_of(fields.pop("state"))]
    result = {
        "state": reader.convert_pairs(state, (*path, "state")),
        "param_groups": [
            reader.convert_pairs(group.items(), (*path, "param_groups", index))
            for index, group in enumerate(groups)
        ],
    }
    defaults = fields_of(fields.get("defaults"))
    if is_named_dict(fields.get("defaults")) and (not defaults or defaults.keys() & groups[0].keys()):
        del fields["defaults"]  # Every group repeats them.
    result |= reader.convert_pairs(fields.items(), path)
    reader.keep_if_unreferenced.append(((*path, "__parameters__"), result, parameters))
    return result


def _attributes_of(function: Any) -> Any:
    """What `state_dict()` keeps: the attributes of a callable object, and None for a plain function."""
    is_object = isinstance(function, Call) and function.is_instance and pairs_of(function.state)
    return function.state if is_object else None


def _scheduler(reader: ReadContext, call: Call, path: TreePath) -> dict[str, Any]:
    reader.note(conversions.OPTIMIZER, f"turned a pickled {call.name} into its state dict", path)
    fields = fields_of(call.state)
    optimizer = fields.pop("optimizer")
    for name in _FUNCTIONS:
        if isinstance(functions := fields.get(name), str | int | float | None):
            continue
        reader.note(conversions.CODE, "left out the functions of a scheduler", (*path, name))
        reader.set_aside.append(((*path, name), functions))
        if name == "lr_lambdas":
            reader.spend(len(functions))
            fields[name] = [_attributes_of(function) for function in functions]
        elif name == "_scale_fn_custom":
            fields[name] = _attributes_of(functions)
        else:  # `load_state_dict` would put its name in the place of the new scheduler's own function.
            del fields[name]
    result = reader.convert_pairs(fields.items(), path)
    reader.keep_if_unreferenced.append(((*path, "__optimizer__"), result, optimizer))
    return result
