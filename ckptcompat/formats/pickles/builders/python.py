"""Containers and objects of Python itself, and objects of classes that are unknown here."""

from collections import Counter, OrderedDict
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.tree import TreePath
from ckptcompat.formats.pickles.context import Builder, ReadContext
from ckptcompat.formats.pickles.records import DICT, Call, fields_of, name_of, pairs_of

_NAMESPACES = "argparse.Namespace", "types.SimpleNamespace"


def _dict(reader: ReadContext, call: Call, path: TreePath) -> dict[Any, Any]:
    return reader.convert_pairs(pairs_of(call), path)


def _ordered_dict(reader: ReadContext, call: Call, path: TreePath) -> OrderedDict[Any, Any]:
    ordered = OrderedDict(_dict(reader, call, path))
    for name, value in fields_of(call.state).items():
        if name == "_metadata":
            vars(ordered)[name] = reader.convert(value, (*path, name))
        else:
            reader.note(conversions.LEFT_OUT, "left out an attribute of an OrderedDict", (*path, name))
            reader.set_aside.append(((*path, name), value))
    return ordered


def _counter(reader: ReadContext, call: Call, path: TreePath) -> Counter[Any]:
    listed = [pair for argument in call.args for pair in pairs_of(argument)]
    return Counter(reader.convert_pairs(listed + pairs_of(call), path))


def _default_dict(reader: ReadContext, call: Call, path: TreePath) -> dict[Any, Any]:
    reader.note(conversions.PLAIN, "turned a defaultdict into a dict", path)
    reader.set_aside.append(((*path, "default_factory"), call.args))
    return _dict(reader, call, path)


def _members(call: Call) -> list[Any]:
    match call.args:
        case ([*listed], *_):
            return listed + call.items
    return call.items


def _set(reader: ReadContext, call: Call, path: TreePath) -> set[Any]:
    if call.name.endswith("frozenset"):
        reader.note(conversions.PLAIN, "turned a frozenset into a set", path)
    reader.spend(len(members := _members(call)))
    hashes: Counter[int] = Counter()
    return {reader.convert_key(member, path, index, hashes) for index, member in enumerate(members)}


def _list(reader: ReadContext, call: Call, path: TreePath) -> list[Any]:
    reader.note(conversions.PLAIN, f"turned a {call.name.rpartition('.')[2]} into a list", path)
    return reader.convert_items(_members(call), path)


def _range(reader: ReadContext, call: Call, path: TreePath) -> list[int]:
    numbers = range(*call.args)
    reader.spend(len(numbers))
    reader.note(conversions.PLAIN, "turned a range into a list", path)
    return reader.convert_items(numbers, path)


def _bytes(reader: ReadContext, call: Call, path: TreePath) -> bytes | bytearray:
    if call.name == "builtins.bytes":
        reader.note(conversions.CONTAINER, "spelled empty bytes as the safe loader needs them", path)
    data = reader.bytes_of(call)
    return bytearray(data) if call.name.endswith("bytearray") else data


def _complex(reader: ReadContext, call: Call, path: TreePath) -> complex:
    return complex(*call.args)


def _path(reader: ReadContext, call: Call, path: TreePath) -> str:
    reader.note(conversions.PLAIN, "turned a path into a string", path)
    flavour = PureWindowsPath if "Windows" in call.name else PurePosixPath
    parts = reader.convert_items(call.args, path)
    reader.spend(sum(map(len, parts)))
    return str(flavour(*parts))


def _code(reader: ReadContext, call: Call, path: TreePath) -> str:
    """Replace a class or function, which dill saves whole as bytecode, with its name."""
    reader.note(conversions.CODE, "replaced a class or function with its name", path)
    reader.set_aside.append((path, [call.args, call.state]))
    match call.args:
        case (_, _, str(name), *_) if call.name.endswith("function"):
            return f"<dill>.{name[:300]}"
    return name_of(call)


def _first_argument(reader: ReadContext, call: Call, path: TreePath) -> Any:
    return reader.convert(call.args[0], path)


def _attributes(state: Any) -> list[tuple[Any, Any]]:
    match state:
        case None:
            return []
        case Call() if state.callee == DICT or state.name == "collections.OrderedDict":
            return pairs_of(state)
        case (None | Call() as fields, Call() as slots) if slots.callee == DICT:
            return _attributes(fields) + pairs_of(slots)
    return [("__state__", state)]


def build_object(reader: ReadContext, call: Call, path: TreePath) -> Any:
    """Keep all the data of an object whose class is not at hand, or of a call that is not made."""
    attributes, entries = _attributes(call.state), pairs_of(call)
    has_arguments = bool(call.args or call.kwargs)
    is_call = not (call.is_instance or attributes or entries or call.items)
    if isinstance(call.callee, Call):  # A bound method or a partial can hold tensors.
        reader.set_aside.append((path, call.callee))
    if call.name in _NAMESPACES:
        reader.note(conversions.PLAIN, f"turned {call.name} into a dict", path)
    elif is_call:
        reader.note(conversions.CODE, f"replaced a call of {call.name} with its name and arguments", path)
        attributes = [("__call__", call.name)]
    elif call.items and not (attributes or entries or has_arguments):
        reader.note(conversions.OBJECT, f"turned {call.name} into a list", path)
        return reader.convert_items(call.items, path)
    else:
        reader.note(conversions.OBJECT, f"turned {call.name} into a dict of its fields", path)

    if entries and not (has_arguments or call.items) and [name for name, _ in attributes] == ["_metadata"]:
        return _ordered_dict(reader, call, path)
    extras = ("__args__", call.args), ("__kwargs__", call.kwargs), ("__items__", call.items)
    converted = reader.convert_pairs(entries, path)
    for name, value in reader.convert_pairs(attributes + [pair for pair in extras if pair[1]], path).items():
        # Dicts with attribute access, such as EasyDict, save each entry a second time as an attribute.
        kept = converted.setdefault(name, value)
        if kept is not value and not (isinstance(value, int | float | str) and kept == value):
            converted[f"__dict__.{name}"] = value
    return converted


BUILDERS: dict[str, Builder] = {
    "builtins.dict": _dict,
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": _counter,
    "collections.defaultdict": _default_dict,
    "builtins.set": _set,
    "builtins.frozenset": _set,
    "collections.deque": _list,
    "builtins.range": _range,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": _bytes,
    "builtins.complex": _complex,
    **{
        f"dill.{module}._create_{kind}": _code
        for module in ("dill", "_dill")
        for kind in ("type", "function")
    },
    # TorchScript tags its containers with their types.
    "torch.jit._pickle.restore_type_tag": _first_argument,
    **{
        f"torch.jit._pickle.build_{kind}list": _first_argument for kind in ("int", "tensor", "double", "bool")
    },
    **{
        f"{module}.{pure}{flavour}Path": _path
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for flavour in ("", "Posix", "Windows")
    },
}
