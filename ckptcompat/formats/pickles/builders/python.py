"""Containers and objects of Python itself, and objects of classes that are unknown here."""

from collections import Counter, OrderedDict
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.tree import TreePath
from ckptcompat.formats.pickles.context import MALFORMED, Builder, ReadContext
from ckptcompat.formats.pickles.records import (
    DICT,
    DICT_NAMES,
    INTEGER_BITS,
    Call,
    NoPlainForm,
    fields_of,
    name_of,
    pairs_of,
)

_NAMESPACES = "argparse.Namespace", "types.SimpleNamespace"
PATH_NAMES = [
    f"{module}.{pure}{flavour}Path"
    for module in ("pathlib", "pathlib._local")
    for pure in ("", "Pure")
    for flavour in ("", "Posix", "Windows")
]


def or_object(build: Builder) -> Builder:
    """For a value that holds no weights. Anyone's `__reduce__` may call its class, with any arguments."""

    def build_or_keep(reader: ReadContext, call: Call, path: TreePath) -> Any:
        try:
            return build(reader, call, path)
        except MALFORMED:
            return build_object(reader, call, path)

    return build_or_keep


def entries_of(call: Call, arguments: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """The entries of a dict, with those among the `arguments` of its constructor."""
    match arguments:
        case ():
            return pairs_of(call)
        case (Call() as initial,) if initial.name in DICT_NAMES and not initial.args:
            return pairs_of(initial) + pairs_of(call)
        case (list() | tuple(),) if call.name in ("builtins.dict", "collections.OrderedDict"):
            return pairs_of(call)
    raise NoPlainForm


def _dict(reader: ReadContext, call: Call, path: TreePath) -> dict[Any, Any]:
    return reader.convert_pairs(entries_of(call, call.args), path)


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
    return Counter(_dict(reader, call, path))


def _default_dict(reader: ReadContext, call: Call, path: TreePath) -> dict[Any, Any]:
    pairs = entries_of(call, call.args[1:])
    reader.note(conversions.PLAIN, "turned a defaultdict into a dict", path)
    reader.set_aside.append(((*path, "default_factory"), call.args[:1]))
    return reader.convert_pairs(pairs, path)


def members_of(call: Call) -> list[Any]:
    match call.args:
        case ([*listed], *_):
            return listed + call.items
        case ():
            return call.items
    raise NoPlainForm


def _set(reader: ReadContext, call: Call, path: TreePath) -> set[Any]:
    reader.spend(len(members := members_of(call)))
    if call.name.endswith("frozenset"):
        reader.note(conversions.PLAIN, "turned a frozenset into a set", path)
    hashes: dict[int, int] = {}
    keys = [reader.convert_key(member, path, index, hashes) for index, member in enumerate(members)]
    converted = {key for key, member in zip(keys, members, strict=True) if key is member}
    for index, (key, member) in enumerate(zip(keys, members, strict=True)):
        if key is not member:
            converted.add(reader.distinct_key(key, index, converted, path) if key in converted else key)
    return converted


def _list(reader: ReadContext, call: Call, path: TreePath) -> list[Any]:
    members = members_of(call)
    reader.note(conversions.PLAIN, f"turned a {call.name.rpartition('.')[2]} into a list", path)
    return reader.convert_items(members, path)


def _range(reader: ReadContext, call: Call, path: TreePath) -> list[int]:
    numbers = range(*call.args)
    bits = max(numbers.start.bit_length(), numbers.stop.bit_length())
    if bits >= INTEGER_BITS or not reader.affords(len(numbers) * (1 + bits // 64)):
        raise NoPlainForm
    reader.note(conversions.PLAIN, "turned a range into a list", path)
    return list(numbers)


def _bytes(reader: ReadContext, call: Call, path: TreePath) -> bytes | bytearray:
    reader.notice(data := reader.bytes_of(call))
    if call.name == "builtins.bytes":
        reader.note(conversions.CONTAINER, "spelled empty bytes as the safe loader needs them", path)
    return bytearray(data) if call.name.endswith("bytearray") else data


def _complex(reader: ReadContext, call: Call, path: TreePath) -> complex:
    return complex(*call.args)


def _path(reader: ReadContext, call: Call, path: TreePath) -> str:
    flavour = PureWindowsPath if "Windows" in call.name else PurePosixPath
    parts = reader.convert_items(call.args, path)
    reader.spend(sum(map(len, parts)))
    text = str(flavour(*parts))
    reader.note(conversions.PLAIN, "turned a path into a string", path)
    return text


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


def attributes_of(state: Any) -> list[tuple[Any, Any]]:
    match state:
        case None:
            return []
        case Call() if state.callee == DICT or state.name == "collections.OrderedDict":
            return pairs_of(state)
        case (None | Call() as fields, Call() as slots) if slots.callee == DICT:
            attributes = attributes_of(fields)
            if fields_of(slots).keys().isdisjoint(name for name, _ in attributes if isinstance(name, str)):
                return attributes + pairs_of(slots)
    return [("__state__", state)]


def build_object(reader: ReadContext, call: Call, path: TreePath) -> Any:
    """Keep all the data of an object whose class is not at hand, or of a call that is not made."""
    attributes, entries = attributes_of(call.state), pairs_of(call)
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
    fields = reader.convert_pairs(attributes, path)
    unnamed = reader.convert_pairs([pair for pair in extras if pair[1]], path)
    for name, value in (*fields.items(), *unnamed.items()):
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
    "builtins.range": or_object(_range),
    **dict.fromkeys(("builtins.bytes", "builtins.bytearray", "_codecs.encode"), or_object(_bytes)),
    "builtins.complex": or_object(_complex),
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
    **dict.fromkeys(PATH_NAMES, or_object(_path)),
}
