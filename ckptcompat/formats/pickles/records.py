"""Inert stand-ins for everything that a pickle would import, call or look up."""

import re
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    """A name that an ordinary unpickler would import."""

    name: str

    @classmethod
    def parse(cls, module: str, name: str) -> "Global":
        """Spell it as Python 3 and NumPy 2 do, whichever version wrote it."""
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        if module.startswith("numpy.core"):
            module = module.replace("numpy.core", "numpy._core", 1)
        return cls(f"{module}.{name}")


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """An object that an ordinary unpickler would build, and all that it would then put into it.

    Dicts and sets are Calls too, so that parsing never hashes anything from the file.
    """

    callee: Any
    args: tuple[Any, ...] = ()
    # True when the callee is known to be a class, which was instantiated rather than called.
    is_instance: bool = False
    kwargs: Any = None
    state: Any = None
    items: list[Any] = field(default_factory=list)
    # Keys and values in turn.
    entries: list[Any] = field(default_factory=list)
    # True when its one argument is its value as a built-in base class, as protocols 0 and 1 have it.
    is_from_base: bool = False

    @property
    def name(self) -> str:
        return name_of(self.callee)


@dataclass(eq=False, slots=True, repr=False)
class PersistentId:
    """A reference to something outside the pickle: for torch, a storage or a module's class."""

    value: Any
    # The record that it stands for, where the container lists tensors apart from the pickle.
    target: Any = None


class Python2Text(str):
    """A Python 2 `str` beyond ASCII, held as Latin-1. Only its use tells whether it is text or bytes."""

    __slots__ = ()


class NoPlainForm(ValueError):
    """A record may be sound, but the tree has no value of its kind. The text says what sets it apart."""


DICT = Global("builtins.dict")
DICT_NAMES = "builtins.dict", "collections.OrderedDict", "collections.defaultdict"
SET = Global("builtins.set")
FROZENSET = Global("builtins.frozenset")
# The longest integer that torch's safe loader reads.
INTEGER_BITS = 2039
# How bytes start that hold a pickle, or what `torch.save` wrote.
NESTED_STARTS = b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK\x03\x04"
_DILL_TYPE = re.compile(r"(?s)dill\.(.*\.)?_create_type")


def label(key: Any, index: int = 0) -> Any:
    """How a key appears in a path."""
    if isinstance(key, str):
        return key[:300]
    if isinstance(key, int) and key.bit_length() < INTEGER_BITS:
        return key
    return f"<key {index}>"


def name_of(callee: Any) -> str:
    """The dotted name of a class or function, however the pickle refers to it."""
    match callee:
        case Global(name) | PersistentId(("module", Global(name), *_)):
            return name[:300]
        case Call(Global(maker), (_, str(name), *_)) if _DILL_TYPE.fullmatch(maker):
            return f"<dill>.{name[:300]}"
    return "<unnamed>"


def full_name(record: Any) -> str:
    """Like `name_of`, also for a method or a class within a class, which pickle reaches by `getattr`."""
    match record:
        case Call(Global("builtins.getattr"), (owner, str(name))):
            return f"{full_name(owner)}.{name[:100]}"
    return name_of(record)


def pairs_of(mapping: Any) -> list[tuple[Any, Any]]:
    """The entries of a dict or OrderedDict record; none for anything else."""
    if not isinstance(mapping, Call):
        return []
    pairs = list(zip(mapping.entries[::2], mapping.entries[1::2], strict=True))
    match mapping.args:
        case ([*listed],) if mapping.name in ("collections.OrderedDict", "builtins.dict"):
            # Python 2 passes the entries to the constructor.
            return [(key, value) for key, value in listed] + pairs
    return pairs


def is_named_dict(record: Any) -> bool:
    """Whether it is a dict of some kind, of which `fields_of` gives every entry."""
    is_dict = isinstance(record, Call) and (record.name in DICT_NAMES or bool(record.entries))
    return is_dict and all(isinstance(key, str) for key, _ in pairs_of(record))


def dict_record(entries: dict[str, Any]) -> Call:
    return Call(DICT, entries=[part for entry in entries.items() for part in entry])


def fields_of(mapping: Any) -> dict[str, Any]:
    """The entries of a dict record that have text for a key."""
    return {key: value for key, value in pairs_of(mapping) if isinstance(key, str)}


def bytes_of(value: Any) -> bytes:
    """The bytes that a value stands for, in any of the ways that pickle has spelled them."""
    match value:
        case bytes() | bytearray():
            return bytes(value)
        case str(text) | Call(
            Global("_codecs.encode" | "builtins.bytearray"), (str(text), "latin1" | "latin-1")
        ):
            return text.encode("latin-1")
        case Call(Global("builtins.bytes" | "builtins.bytearray"), ()):
            return b""
        case Call(Global("builtins.bytearray"), (inner,)):
            return bytes_of(inner)
        case Call(Global("builtins.bytes"), (list(numbers),)):
            return bytes(numbers)
    raise ValueError("expected bytes")
