"""Turns the records of one pickle into live values. Each is made once, so what was shared or cyclic stays so."""

import enum
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ckptcompat.core import conversions, limits
from ckptcompat.core.conversions import Conversion
from ckptcompat.core.errors import CheckpointError, IncompatibleError, UsageError, damaged
from ckptcompat.core.reports import Change, Origin
from ckptcompat.core.text import describe_exception, dotted
from ckptcompat.core.tree import Tensor, TorchValue, TreePath
from ckptcompat.engine import steps
from ckptcompat.engine.provenance import Provenance
from ckptcompat.formats.pickles.builders import configs, modules, optimizers, python, tensors, torch_objects
from ckptcompat.formats.pickles.context import MALFORMED, ReadContext
from ckptcompat.formats.pickles.records import (
    Call,
    Global,
    PersistentId,
    fields_of,
    full_name,
    label,
    name_of,
    pairs_of,
)
from ckptcompat.models import layers, standard_values
from ckptcompat.models.rebuilding import disarming, instances, known, stand_ins, training
from ckptcompat.models.rebuilding.stand_ins import Absent, StandIn
from ckptcompat.models.rebuilding.trust import Trusted
from ckptcompat.tensors.bridge import Materializer

_ATOMS = frozenset({type(None), bool, int, float, bytes, bytearray})
_PLAIN_KEYS = frozenset({str, bytes, bool, type(None), torch.Tensor, nn.Parameter})
# What reading gives as it is, or as a `TorchValue`.
_AS_READ = {
    "builtins.bytes",
    "builtins.bytearray",
    "_codecs.encode",
    "builtins.complex",
    *torch_objects.BUILDERS,
}
_DICTS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict, "collections.Counter": Counter}
_UNFIT = *MALFORMED, ArithmeticError, RuntimeError
_SAVED_STAND_IN = f"{stand_ins.__name__}.{stand_ins.blank.__name__}"
_NO_FUNCTIONS = "No function comes from a file: put your own in its place."


class Settings(NamedTuple):
    trusted: Trusted
    # How the user trusts a class, for messages.
    option: str
    provenance: Provenance
    # For the `str` of Python 2.
    encoding: str
    errors: str


class Rebuilder:
    def __init__(self, reader: ReadContext, materializer: Materializer, settings: Settings) -> None:
        self._reader, self._tensors, self._settings = reader, materializer, settings
        # The record is kept beside its value so that its id cannot be used again.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._depths: dict[int, int] = {}
        self._notes: dict[Change, dict[str, None]] = {}
        self._class_named = functools.cache(self._find_class)
        self._bytes = set(map(id, reader.saved.python2_ascii if settings.encoding == "bytes" else ()))
        # The ids of the caller's classes that the file has named as values.
        self._callers: set[int] = set()
        self._contested: set[str] = set()
        self._objects: list[tuple[Any, TreePath]] = []

    def root(self) -> Any:
        value = self.value(self._reader.saved.root, ())
        # Again, since a container in a cycle is filled after the object that holds it.
        for made, path in self._objects:
            self._disarmed(type(made), getattr(made, "__dict__", {}), path)
        return value

    def changes(self) -> list[Change]:
        return [replace(change, keys=tuple(filter(None, keys))) for change, keys in self._notes.items()]

    def value(self, record: Any, path: TreePath) -> Any:
        kind = type(record)
        if kind in _ATOMS or (kind is str and id(record) not in self._bytes):
            return record
        if done := self._done.get(id(record)):
            return done[1]
        try:
            value = self._build(record, path)
        except MALFORMED as error:
            if isinstance(error, CheckpointError):
                raise
            raise damaged(f"the value at {dotted(path) or 'its root'} is malformed") from error
        # A cycle through its parts may have made it meanwhile.
        return self._done.setdefault(id(record), (record, value))[1]

    def _keep(self, record: Any, value: Any) -> Any:
        """Remember a value before its parts are made, since they may refer to it."""
        self._done[id(record)] = record, value
        return value

    def _note(self, step: Conversion, message: str, path: TreePath, hint: str = "") -> None:
        self._report([replace(step.change(message), hint=hint)], path)

    def _report(self, changes: Iterable[Change], path: TreePath) -> None:
        for change in changes:
            places = self._notes.setdefault(replace(change, keys=(), path=""), {})
            places |= dict.fromkeys([dotted((*path, key)) for key in change.keys] or [dotted(path)])

    def _build(self, record: Any, path: TreePath) -> Any:
        match record:
            case Call():
                return self._call(record, path)
            case list():
                (items := self._keep(record, [])).extend(self._items(record, path))
                return items
            case tuple():
                return self._bounded(tuple(self._items(record, path)))
            case str():
                return self._text(record, path)
            case PersistentId(_, Call() as target):
                return self.value(target, path)
            case Global() | PersistentId(("module", *_)):
                return self._named(name_of(record), path)
        return self._storage(record, path)

    # Python's own values.

    def _items(self, records: Iterable[Any], path: TreePath) -> list[Any]:
        return [self.value(record, (*path, index)) for index, record in enumerate(records)]

    def _pairs(self, pairs: list[tuple[Any, Any]], path: TreePath) -> list[tuple[Any, Any]]:
        self._reader.spend(len(pairs) // 4)
        keys = self._keys([key for key, _ in pairs], path)
        return [
            (key, self.value(item, (*path, label(key)))) for key, (_, item) in zip(keys, pairs, strict=True)
        ]

    def _keys(self, records: list[Any], path: TreePath) -> list[Any]:
        """Values that are about to be hashed, which a crafted file could make take for ever."""
        keys, hashes = [self.value(record, path) for record in records], Counter[int]()
        for key in keys:
            if type(key) in _PLAIN_KEYS:
                continue
            parts = [key]
            for part in parts:
                parts += part if isinstance(part, tuple) else ()
                if len(parts) > limits.KEY_PARTS:
                    raise limits.exceeded("parts in a key", limits.KEY_PARTS)
            hashes[code := hash(key)] += 1
            if hashes[code] > limits.COLLIDING_KEYS:
                raise limits.exceeded("keys with one hash", limits.COLLIDING_KEYS)
        return keys

    def _bounded(self, value: tuple[Any, ...]) -> tuple[Any, ...]:
        """Python crashes on hashing a very deep tuple, and shared references nest without recursion."""
        depth = 1 + max((self._depths.get(id(x), 1) for x in value if isinstance(x, tuple)), default=0)
        if depth > 10 * limits.NESTING:
            raise limits.too_deep()
        if depth > 1:
            self._depths[id(value)] = depth
        return value

    def _text(self, text: str, path: TreePath) -> str | bytes:
        data, (*_, encoding, errors) = text.encode("latin-1"), self._settings
        try:
            return data if encoding == "bytes" else data.decode(encoding, errors)
        except UnicodeDecodeError:
            self._note(
                conversions.TEXT, f"read a Python 2 string as Latin-1, since it is not {encoding}", path
            )
            return data.decode("latin-1")
        except LookupError as error:
            raise UsageError(
                str(error), "Give one that Python knows, such as 'latin1', or 'bytes'."
            ) from None

    def _container(self, call: Call, path: TreePath) -> Any:
        """One of Python's own containers, or None. They are filled here, where their keys are bounded."""
        name, value = call.name, None
        if name in _DICTS or name == "collections.defaultdict":
            if name in _DICTS:
                value, arguments = self._keep(call, _DICTS[name]()), call.args
            else:
                value, arguments = self._keep(call, defaultdict()), call.args[1:]
                value.default_factory = self.value(call.args[0], path) if call.args else None
            for key, item in self._pairs(python.entries_of(call, arguments), path):
                value[key] = item
            if call.state is not None:
                vars(value).update(self._fields(type(value), call.state, path))
        elif name == "builtins.frozenset":
            value = frozenset(self._keys(python.members_of(call), path))
        elif name == "builtins.set":
            (value := self._keep(call, set())).update(self._keys(python.members_of(call), path))
        elif name == "collections.deque":
            value = self._keep(call, deque((), *call.args[1:2]))
            value.extend(self._items(python.members_of(call), path))
        return value

    # Names.

    def _find_class(self, name: str) -> type | None:
        if own := _own_class(name):
            return own
        cls = self._settings.trusted(name)
        return None if cls is None or self._is_contested(name, cls) else cls

    def _is_contested(self, name: str, cls: type) -> bool:
        """Whether only its bare name leads to the class, and another class in the file has that name too."""
        bare, trusted = name.rpartition(".")[2], self._settings.trusted
        if name == f"{cls.__module__}.{cls.__qualname__}":
            return False
        rivals = (x for x in self._reader.saved.names if x != name and x.endswith(f".{bare}"))
        with suppress(UsageError):
            if any(not _own_class(x) and trusted(x) is cls for x in rivals) and trusted(f"?.{bare}") is cls:
                self._contested.add(name)
        return name in self._contested

    def _named(self, name: str, path: TreePath) -> Any:
        if name in torch_objects.CONSTANTS:
            return self._tensors.tree(TorchValue(name))
        if (found := known.FUNCTIONS.get(name) or known.TYPES.get(name)) is not None:
            return found
        if (cls := self._class_named(name)) is None:
            return self._stand_in(StandIn, name, path)
        if not _own_class(name):
            self._callers.add(id(cls))
        return cls

    def _member(self, owner: Any, name: str, path: TreePath) -> Any:
        """What `getattr` would give, which is how pickle refers to methods and to classes within classes."""
        if isinstance(owner, Call) and owner.name != "builtins.getattr":
            holder = self.value(owner, path)
            is_curve = isinstance(holder, training.SCHEDULERS) and name in known.SCHEDULER_METHODS
            if is_curve and hasattr(holder, name):
                return getattr(holder, name)
            return self._stand_in(StandIn, f"{owner.name}.{name[:100]}", path, _NO_FUNCTIONS)
        cls = self._class_named(outer := full_name(owner))
        if cls and issubclass(cls, enum.Enum) and name in cls.__members__:
            return cls[name]
        return self._named(f"{outer}.{name[:100]}", path)

    def _partial(self, call: Call, path: TreePath) -> Any:
        """With arguments of the file's choice, only torch's own functions and layers are harmless."""
        function, args, keywords, _ = call.state or (call.args[0], call.args[1:], None, None)
        if (name := full_name(function)) not in known.FUNCTIONS and not layers.layer_class(name):
            return self._unknown(call, path)
        function, args, keywords = (self.value(part, path) for part in (function, args, keywords))
        if any(map(callable, [*args, *(keywords or {}).values()])):
            return self._unknown(call, path)
        return functools.partial(function, *args, **keywords or {})

    # Tensors.

    def _tensor(self, call: Call, path: TreePath) -> Any:
        lazy = self._reader.convert(call, path)
        if isinstance(lazy, tuple) and all(isinstance(part, Tensor) for part in lazy):
            is_jagged = tensors.JAGGED in (call.name, name_of(call.args[0]))
            layout = torch.jagged if is_jagged else torch.strided
            with suppress(RuntimeError):  # Not every jagged one can be made from its members.
                return torch.nested.nested_tensor([*self._tensors.tree(lazy)], layout=layout)
        if not isinstance(lazy, Tensor):
            return self._unknown(call, path)
        value, state = self._tensors.tensor(lazy), None
        if "._rebuild_from_type" in call.name:
            _, kind, _, state = call.args
            cls = self._class_named(name := name_of(kind))
            if cls and issubclass(cls, torch.Tensor):
                value = torch.Tensor._make_subclass(cls, value.detach(), value.requires_grad)
            elif name not in ("torch.Tensor", "torch.nn.parameter.Parameter"):
                self._note(steps.STAND_IN, f"gave a plain tensor for a {name}", path, self._advice)
        elif call.name.endswith("_with_state"):
            state = call.args[3]
        if state is not None:
            vars(self._keep(call, value)).update(self._fields(type(value), state, path))
        return value

    def _storage(self, record: Any, path: TreePath) -> Any:
        lazy = self._reader.convert(record, path)
        tensor = self._tensors.tensor(lazy)
        start = lazy.offset * lazy.dtype.itemsize
        data = tensor.untyped_storage()
        data = data if lazy.nbytes == data.nbytes() else data[start : start + lazy.nbytes]
        return torch.TypedStorage(wrap_storage=data, dtype=tensor.dtype, _internal=True)

    # Objects.

    def _call(self, call: Call, path: TreePath) -> Any:
        if tensors.is_tensor(call):
            return self._tensor(call, path)
        name = call.name
        if (value := self._container(call, path)) is not None:
            return value
        match name, call.args:
            case "builtins.getattr", (owner, str(member)):
                return self._member(owner, member, path)
            case _ if name == _SAVED_STAND_IN:
                return self._saved_again(call, path)
            case "functools.partial", _:
                return self._partial(call, path)
        if name in tensors.BUILDERS:
            return self._storage(call, path)
        if cls := self._class_named(full_name(call.callee)):
            if instances.may_make(cls, call):
                return self._instance(cls, call, path)
            return self._unknown(
                call, path, "Pickle would not have saved an instance so, and it was not called."
            )
        if build := standard_values.BUILDERS.get(name):
            plain = lambda: self._tensors.tree(self._reader.convert(call, path))  # noqa: E731
            try:
                return build(standard_values.Saved(call, plain, lambda part: self.value(part, path), None))
            except (CheckpointError, RecursionError):
                raise
            except _UNFIT:
                return self._unknown(call, path)
        if name in _AS_READ or name.startswith("torch.jit._pickle."):
            if not isinstance(value := self._reader.convert(call, path), dict):
                return self._tensors.tree(value)
        return self._unknown(call, path)

    def _saved_again(self, call: Call, path: TreePath) -> Any:
        """A stand-in that a program has saved, which is read as what it stood for."""
        _, name, _ = call.args
        if call.state is None and not (call.items or call.entries):
            return self._named(name[:300], path)
        call.callee, call.args, call.is_instance = Global(name[:300]), (), True
        has_arguments = "__args__" in fields_of(call.state)
        return self._unknown(call, path) if has_arguments else self._call(call, path)

    def _fields(self, cls: type, state: Any, path: TreePath, is_torchs: bool = False) -> dict[Any, Any]:
        pairs = python.attributes_of(state)
        self._reader.spend(len(pairs) // 4)
        # Names are text whatever the encoding.
        records = training.current_fields(cls, {str(k): item for k, item in pairs if isinstance(k, str)})
        if issubclass(cls, nn.Module):
            records.pop("_backend", None)  # The registry of functions in 0.x.
        fields = {
            name: self.value(item, path if name == "_modules" else (*path, label(name)))
            for name, item in records.items()
        }
        return self._disarmed(cls, fields, path, is_torchs)

    def _disarmed(
        self, cls: type, fields: dict[Any, Any], path: TreePath, is_torchs: bool = False
    ) -> dict[Any, Any]:
        for field, holder, key in [*disarming.triggers(cls, fields, self._callers, is_torchs)]:
            name = holder[key].__name__ if isinstance(holder[key], type) else f"the file's {field}"
            holder[key] = self._stand_in(StandIn, name, (*path, field), _NO_FUNCTIONS)
        return fields

    def _instance(self, cls: type, call: Call, path: TreePath) -> Any:
        args, kwargs = self.value(call.args, path), self.value(call.kwargs, path) or {}
        if done := self._done.get(id(call)):
            return done[1]
        with _restoring(call.name, path):
            value = self._keep(call, instances.make(cls, call, args, kwargs))
        if isinstance(value, enum.Enum):  # It belongs to the whole program, so the file must not change it.
            return value
        if isinstance(value, tuple):
            self._bounded(value)
        self._objects.append((value, path))
        items = self._items(call.items, path)
        entries = self._pairs(list(zip(call.entries[::2], call.entries[1::2], strict=True)), path)
        with _restoring(call.name, path):
            instances.add(value, items, entries)
        if call.state is not None:
            self._fill(value, call, path)
        return value

    def _fill(self, value: Any, call: Call, path: TreePath) -> None:
        cls, has_fields = type(value), bool(fields_of(call.state))
        if has_fields and (restore := _restorer(value)):
            fields = self._fields(cls, call.state, path)
            with _restoring(call.name, path):
                self._report(restore(value, fields, self._settings.provenance.age), path)
        else:
            state = self.value(call.state, path)
            for part in state if type(state) is tuple else [state]:
                if isinstance(part, dict) and call.state is not call:
                    self._disarmed(cls, part, path)
            with _restoring(call.name, path):
                instances.set_state(value, state)

    # Stand-ins.

    @property
    def _advice(self) -> str:
        return f"If you trust its code, pass the class with {self._settings.option}."

    def _stand_in(self, kind: type, name: str, path: TreePath, advice: str = "") -> Any:
        value = stand_ins.blank(kind, *self._absent(name, advice))
        self._announce(value, path)
        return value

    def _absent(self, name: str, advice: str = "") -> Absent:
        is_function = name.rpartition(".")[2].lstrip("_")[:1].islower()
        if name in self._contested:
            advice = (
                f"The file has two classes of that name. Give {self._settings.option} the full name of each."
            )
        return Absent(name, advice or (_NO_FUNCTIONS if is_function else self._advice))

    def _announce(self, value: stand_ins.Inert, path: TreePath) -> None:
        name, advice = value.__absent__
        self._note(steps.STAND_IN, f"gave a stand-in for {name}", path, advice)

    def _unknown(self, call: Call, path: TreePath, advice: str = "") -> Any:
        absent = self._absent(name := full_name(call.callee), advice)
        if configs.wraps_its_values(name):
            self._note(steps.STAND_IN, f"gave a stand-in for {name}", path, absent.next_step)
            return stand_ins.of_config(self._tensors.tree(self._reader.convert(call, path)), absent, {})
        is_module = modules.is_module(self._reader, call)
        if is_module or optimizers.is_optimizer(call):
            shape = stand_ins.ModuleStandIn if is_module else stand_ins.OptimizerStandIn
            self._objects.append((value := self._keep(call, self._stand_in(shape, name, path, advice)), path))
            self._fill(value, Call(call.callee, state=modules.state_of(call)) if is_module else call, path)
            return value
        kind = stand_ins.DictStandIn if call.entries else stand_ins.ListStandIn if call.items else StandIn
        value = self._keep(call, stand_ins.blank(kind, *absent))
        is_torchs = name.startswith("torch.")
        fields = self._fields(kind, None if call.state is call else call.state, path, is_torchs)
        if is_torchs and not advice:
            with _restoring(name, path):
                if (hook := layers.hook(name, fields)) is not None:
                    return self._keep(call, hook)
        self._announce(value, path)
        if call.entries:
            dict.update(value, self._pairs(pairs_of(call), path))
            # Such classes save each entry a second time, as an attribute.
            fields = {key: field for key, field in fields.items() if key not in value}
        elif call.items:
            list.extend(value, self._items(call.items, path))
        extras = {"__args__": call.args, "__kwargs__": call.kwargs, "__items__": call.entries and call.items}
        vars(value).update(fields, **{key: self.value(part, path) for key, part in extras.items() if part})
        return value


class ScriptRebuilder(Rebuilder):
    """For TorchScript, whose modules are nothing without the code in the archive."""

    def _find_class(self, name: str) -> None:
        return None

    def _absent(self, name: str, advice: str = "") -> Absent:
        return Absent("a TorchScript module", "If you trust the file, run it with torch.jit.load.")

    def _fields(self, cls: type, state: Any, path: TreePath, is_torchs: bool = False) -> dict[Any, Any]:
        fields = super()._fields(cls, state, path, is_torchs)
        if cls is stand_ins.ModuleStandIn:
            # Reading lists them together, since early archives do not tell them apart.
            entries, fields["_parameters"] = fields["_parameters"], {}
            for name, entry in entries.items():
                if not isinstance(entry, torch.Tensor):
                    fields[name] = entry
                else:
                    fields["_parameters" if entry.requires_grad else "_buffers"][name] = entry
        return fields


def _restorer(value: object) -> Callable[[Any, dict[str, Any], Origin], list[Change]] | None:
    if isinstance(value, nn.Module):
        return layers.restore
    if isinstance(value, Optimizer):
        return training.restore_optimizer
    return training.restore_scheduler if isinstance(value, training.SCHEDULERS) else None


def _own_class(name: str) -> type | None:
    return layers.layer_class(name) or known.training_class(name) or known.PLAIN_CLASSES.get(name)


@contextmanager
def _restoring(name: str, path: TreePath) -> Iterator[None]:
    """Around the code of a class, which may raise anything on fields that it does not expect."""
    place = f"the {name} at {dotted(path) or 'its root'}"
    try:
        yield
    except (CheckpointError, RecursionError, MemoryError):
        raise
    except Exception as error:
        next_step = "Check that the class is the one that was saved. ckptcompat.load gives the weights alone."
        raise IncompatibleError(
            f"{place} cannot be restored: {describe_exception(error)}", next_step
        ) from error
