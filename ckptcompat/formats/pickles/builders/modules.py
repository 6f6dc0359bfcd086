"""Turns a pickled `nn.Module` into what its `state_dict()` would have given."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.recorded import RecordedModel
from ckptcompat.core.reports import Layer
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.formats.pickles.builders.recorded_layers import LayerRecord, recorded_layers
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import Call, Global, dict_record, fields_of, is_named_dict, pairs_of
from ckptcompat.formats.pickles.storages import is_size

_REGISTRIES = frozenset({"_parameters", "_buffers", "_modules"})


def is_module(reader: ReadContext, record: Any) -> bool:
    fields = _fields(record)
    reader.spend(len(fields) // 2)
    if not fields.keys() >= _REGISTRIES:
        return False
    reader.spend(sum(len(pairs_of(fields[name])) for name in _REGISTRIES) // 2)
    if not all(is_named_dict(fields[name]) for name in _REGISTRIES):
        return False
    return all(isinstance(child, Call | Global | None) for child in fields_of(fields["_modules"]).values())


def _fields(record: Any) -> dict[str, Any]:
    match record:
        case Call(Global("torch._dynamo.eval_frame.OptimizedModule"), (compiled, *_)):
            return fields_of(as_module(record.callee, {}, {"_orig_mod": compiled}).state)
        case Call(Global("torch.fx.graph_module.reduce_graph_module"), (attributes, *_)):
            return fields_of(attributes)
        case Call(state=(Call() as attributes, Call() as slots)):
            return fields_of(attributes) | fields_of(slots)
    return fields_of(record.state) if isinstance(record, Call) else {}


def state_of(module: Call) -> Call:
    """The record of a module's fields, however it pickled them."""
    return dict_record(_fields(module))


def as_module(
    cls: Any, entries: dict[str, Any], children: dict[str, Call], others: dict[str, Any] | None = None
) -> Call:
    """The record of a module that a container describes in its own way."""
    registries = {"_parameters": entries, "_buffers": {}, "_modules": children}
    fields = (others or {}) | {name: dict_record(members) for name, members in registries.items()}
    return Call(cls, is_instance=True, state=dict_record(fields))


def build_state_dict(reader: ReadContext, call: Call, path: TreePath) -> OrderedDict[str, Any]:
    reader.note(conversions.MODULE, f"kept only the state dict of {call.name}", path)
    versions: OrderedDict[str, Any] = OrderedDict()
    layers: dict[str, LayerRecord] = {}
    state = OrderedDict(reader.convert_pairs(_entries(reader, call, path, "", (), versions, layers), path))
    described = cache(partial(recorded_layers, reader, layers, state))
    reader.recorded[id(state)] = RecordedModel(state, described, reader, call)
    if versions:
        vars(state)["_metadata"] = versions
    return state


def _entries(
    reader: ReadContext,
    module: Call,
    path: TreePath,
    prefix: str,
    parents: tuple[Call, ...],
    versions: dict[str, Any],
    layers: dict[str, LayerRecord],
) -> Iterator[tuple[str, Any]]:
    if len(parents) > limits.NESTING:
        raise limits.too_deep()
    fields = _fields(module)
    if module.entries or module.items:  # It is a dict or a list too.
        fields["__items__"] = module.entries + module.items
    entries = fields_of(fields.pop("_parameters")) | fields_of(fields.pop("_buffers"))
    children = fields_of(fields.pop("_modules"))
    if ".quantized." in module.name:
        entries |= _quantized_entries(fields)
        # Versions belong to the classes, so a pickle lacks them. These layers need theirs: without one
        # a Linear does not load, and a dynamic layer computes otherwise.
        if is_size(version := fields.get("version", 3 if _is_quantized_linear(module) else None)):
            versions[prefix.removesuffix(".")] = {"version": version}
    reader.spend(sum(1 + (len(prefix) + len(name)) // 64 for name in (*fields, *entries, *children)))
    reader.layers.append(Layer(dotted((*path, prefix)).rstrip("."), module.name))

    transient = reader.convert(fields.get("_non_persistent_buffers_set"), path)
    for name, record in entries.items():
        if isinstance(transient, set) and name in transient:
            fields[name] = record
        elif record is not None:
            yield prefix + name, record
    saved = [name for name in entries if not (isinstance(transient, set) and name in transient)]
    layers[prefix.removesuffix(".")] = LayerRecord(module, fields, saved, list(children))
    reader.set_aside += [
        ((*path, prefix + name), record)
        for name, record in fields.items()
        if not isinstance(record, str | int | float | None)
    ]
    for name, child in children.items():
        if is_module(reader, child):
            if child is module or child in parents:
                reader.note(
                    conversions.LEFT_OUT, "left out a layer that holds itself", (*path, prefix + name)
                )
            else:
                yield from _entries(
                    reader, child, path, f"{prefix}{name}.", (*parents, module), versions, layers
                )
        elif convolution := _quantized_convolution(child):
            yield from ((f"{prefix}{name}.{leaf}", record) for leaf, record in convolution.items())
        elif child is not None:  # It pickles itself in a way of its own, so all of that is kept.
            yield prefix + name, child


def _is_quantized_linear(module: Call) -> bool:
    return module.name.startswith("torch.") and module.name.rpartition(".")[2].startswith("Linear")


def _quantized_entries(fields: dict[str, Any]) -> dict[str, Any]:
    """What a quantized layer adds to the state dict from its plain attributes."""
    match fields:
        case {"scale": float(scale), "zero_point": int(zero_point)}:
            return {"scale": _number("Float", scale), "zero_point": _number("Long", zero_point)}
        case {"dtype": dtype, "_packed_params": Call(state=((weight, bias), _))}:
            return {"dtype": dtype, "_packed_params": (weight, bias)}
        case {"dtype": dtype, "_packed_weight": Call(state=((_, [weight], *_), _))}:
            return {"dtype": dtype, "_packed_weight": weight}
    return {name: fields[name] for name in ("_packed_params", "_packed_weight", "param") if name in fields}


def _quantized_convolution(layer: Any) -> dict[str, Any]:
    match layer:
        case Call(state=(*_, weight, bias, float(scale), int(zero), bool())) if ".quantized." in layer.name:
            return {"weight": weight, "bias": bias} | _quantized_entries({"scale": scale, "zero_point": zero})
    return {}


def _number(storage_name: str, value: float) -> Call:
    storage = Call(Global(f"torch.{storage_name}Storage"), ([value],))
    return Call(Global("torch._utils._rebuild_tensor_v2"), (storage, 0, (), (), False, dict_record({})))
