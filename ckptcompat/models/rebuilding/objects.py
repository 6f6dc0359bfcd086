"""Turns the records of objects, classes and functions into live ones, or into stand-ins."""

import enum
import functools
from collections import ChainMap, UserDict, UserList
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ckptcompat.core.errors import CheckpointError, IncompatibleError, damaged
from ckptcompat.core.reports import Change, Origin
from ckptcompat.core.text import describe_exception, dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.engine import steps
from ckptcompat.formats.pickles.builders import configs, modules, optimizers, python, tensors, torch_objects
from ckptcompat.formats.pickles.context import MALFORMED, ReadContext
from ckptcompat.formats.pickles.records import (
    DICT,
    DICT_NAMES,
    Call,
    Global,
    fields_of,
    full_name,
    label,
    pairs_of,
)
from ckptcompat.models import layers, standard_values
from ckptcompat.models.rebuilding import disarming, instances, known, stand_ins, training
from ckptcompat.models.rebuilding.naming import NO_FUNCTIONS, Names
from ckptcompat.models.rebuilding.stand_ins import Absent, DictStandIn, ListStandIn, ModuleStandIn, StandIn
from ckptcompat.models.rebuilding.values import TextCodec, ValueRebuilder
from ckptcompat.tensors.bridge import Materializer

# What reading gives as it is, or as a `TorchValue`.
_AS_READ = {f"builtins.{name}" for name in ("bytes", "bytearray", "complex")}
_AS_READ |= {"_codecs.encode", *torch_objects.BUILDERS}
_UNFIT = *MALFORMED, ArithmeticError, RuntimeError
# Their methods call those of their fields.
_WRAPPERS = ChainMap, UserDict, UserList, UUID
_SAVED_STAND_IN = f"{stand_ins.__name__}.{stand_ins.blank.__name__}"


class ObjectRebuilder(ValueRebuilder):
    def __init__(
        self, reader: ReadContext, materializer: Materializer, codec: TextCodec, names: Names, origin: Origin
    ) -> None:
        super().__init__(reader, materializer, codec)
        self._names, self._origin = names, origin
        self._made: list[tuple[Any, TreePath]] = []

    def part(self, record: Any, place: TreePath) -> Any:
        value = super().part(record, place)
        # Again, since an entry may have become an attribute, and a cycle fills a dict after its holder.
        for made, path in self._made:
            if isinstance(fields := getattr(made, "__dict__", None), dict):
                self._disarmed(type(made), fields, path)
        return value

    @property
    def made(self) -> list[object]:
        """The instances so far."""
        return [value for value, _ in self._made]

    def _build(self, record: Any, path: TreePath) -> Any:
        value = super()._build(record, path)
        is_unsafe = id(value) in self._names.callers or id(value) in known.UNSAFE_TO_CALL
        if is_unsafe and id(record) in self._within_reach:
            # torch calls attributes of whatever it is given, so no depth is safe.
            next_step = "torch could call a class in that place. Put it there yourself, if the code needs it."
            return self._stand_in(StandIn, Absent(f"the class {value.__name__}", next_step), path)
        return value

    @functools.cached_property
    def _within_reach(self) -> set[int]:
        """The records that the code of torch, NumPy or Python's library gets to see."""
        return disarming.records_within(self._reader.saved.root, self._goes_to_a_library)

    def _goes_to_a_library(self, call: Call) -> bool:
        if cls := self._names.class_of(name := full_name(call.callee)):
            is_wrapper = issubclass(cls, _WRAPPERS)
            is_torchs = any(base.__module__.startswith("torch") for base in cls.__mro__)
            # Whatever stands in the place of a dict is asked for its `keys()`.
            has_dicts = self._has_fields(call.state) and self._has_fields(call.kwargs)
            return is_wrapper or is_torchs or not has_dicts
        if name in (*DICT_NAMES, "collections.Counter"):
            return call.state is not None  # The `_metadata` of a state dict.
        is_known = (
            name.startswith(("torch.", "functools.", _SAVED_STAND_IN)) or name in standard_values.BUILDERS
        )
        return (
            is_known
            or tensors.is_tensor(call)
            or modules.is_module(self._reader, call)
            or optimizers.is_optimizer(call)
        )

    def _has_fields(self, state: Any) -> bool:
        """Whether it is absent or a plain dict, and no state of a class's own making."""
        self._reader.spend(len(pairs := python.attributes_of(state)) // 8)
        return not (len(pairs) == 1 and pairs[0][0] == "__state__")

    def _object(self, call: Call, path: TreePath) -> Any:
        match call.name, call.args:
            case "builtins.getattr" | "dill._dill._get_attr", (owner, str(member)):
                return self._member(owner, member, path)
            case "torch.backends.cudnn.rnn.Unserializable", _:  # A handle that an old RNN saved as nothing.
                return None
            case "builtins.type", (None,):
                return type(None)
            case "functools.partial", _:
                return self._partial(call, path)
            case name, (_, str(saved), _) if name == _SAVED_STAND_IN:
                return self._saved_again(call, saved[:300], path)
            case name, (tagged, *_) if name.startswith("torch.jit._pickle."):
                return self._value(tagged, path)
        if cls := self._names.class_of(name := full_name(call.callee)):
            if instances.may_make(cls, call):
                return self._instance(cls, call, path)
            return self._unknown(call, path, Absent(name, "No pickle of an instance calls the class so."))
        if name in standard_values.BUILDERS:
            return self._standard(call, path)
        if name in _AS_READ and not isinstance(value := self._reader.convert(call, path), dict):
            return self._tensors.tree(value)
        return self._unknown(call, path)

    def _standard(self, call: Call, path: TreePath) -> Any:
        saved = standard_values.Saved(
            call, lambda: self._as_read(call, path), lambda part: self._value(part, path), None
        )
        try:
            value = standard_values.BUILDERS[call.name](saved)
        except (CheckpointError, RecursionError):
            raise
        except _UNFIT:
            return self._unknown(call, path, Absent(call.name, "This form of it cannot be rebuilt."))
        if isinstance(value, np.ndarray):
            self._reader.spend(value.nbytes // 8)
            if call.state and value.dtype.byteorder in "<>":  # NumPy unpickles into the machine's order.
                value = value.astype(value.dtype.newbyteorder("="))
        self._made.append((value, path))
        return value

    def _as_read(self, call: Call, path: TreePath) -> Any:
        return self._tensors.tree(self._reader.convert(call, path))

    # Classes and functions as values.

    def _named(self, name: str, path: TreePath) -> Any:
        found = known.FUNCTIONS.get(name) or known.TYPES.get(name) or self._names.class_of(name)
        return self._stand_in(StandIn, self._names.absent(name), path) if found is None else found

    def _member(self, owner: Any, name: str, path: TreePath) -> Any:
        """What `getattr` would give, which is how pickle refers to methods and to classes within classes."""
        if isinstance(owner, Call) and owner.name != "builtins.getattr":
            holder = self._value(owner, path)
            is_curve = isinstance(holder, training.SCHEDULERS) and name in known.SCHEDULER_METHODS
            if is_curve and hasattr(holder, name):
                return getattr(holder, name)
            return self._stand_in(StandIn, Absent(f"{owner.name}.{name[:100]}", NO_FUNCTIONS), path)
        cls = self._names.class_of(outer := full_name(owner))
        if cls and issubclass(cls, enum.Enum) and name in cls.__members__:
            return cls[name]
        return self._named(f"{outer}.{name[:100]}", path)

    def _partial(self, call: Call, path: TreePath) -> Any:
        """With arguments of the file's choice, only torch's own functions and layers are harmless."""
        function, args, keywords, _ = call.state or (call.args[0], call.args[1:], None, None)
        if (name := full_name(function)) in known.FUNCTIONS or layers.layer_class(name):
            function, args, keywords = (self._value(part, path) for part in (function, args, keywords))
            if not any(map(callable, [*args, *(keywords or {}).values()])):
                return functools.partial(function, *args, **keywords or {})
        return self._unknown(call, path, Absent(f"a partial of {name}", NO_FUNCTIONS))

    # Instances.

    def _as_subclass(self, value: torch.Tensor, name: str, path: TreePath) -> torch.Tensor:
        if (cls := self._names.class_of(name)) and issubclass(cls, torch.Tensor):
            return torch.Tensor._make_subclass(cls, value.detach(), value.requires_grad)
        change = steps.STAND_IN.change(f"gave a plain tensor for a {name}")
        self._report([replace(change, hint=self._names.absent(name).next_step)], path)
        return value

    def _set_attributes(self, value: Any, state: Any, path: TreePath) -> None:
        vars(value).update(self._fields(type(value), state, path))

    def _fields(self, cls: type, state: Any, path: TreePath) -> dict[str, Any]:
        self._reader.spend(len(pairs := python.attributes_of(state)) // 4)
        # Names are text whatever the encoding.
        records = training.current_fields(cls, {str(k): item for k, item in pairs if isinstance(k, str)})
        if issubclass(cls, nn.Module):
            records.pop("_backend", None)  # The registry of functions in 0.x.
            # People freeze a part so. A stand-in there would make `eval()` raise on the whole model.
            if isinstance(records.get("train"), Call | Global):
                del records["train"]
                self._report([steps.STAND_IN.change("left out a function that replaced train()")], path)
        fields = {
            name: self._value(item, path if name == "_modules" else (*path, label(name)))
            for name, item in records.items()
        }
        return self._disarmed(cls, fields, path)

    def _disarmed(self, cls: type, fields: dict[Any, Any], path: TreePath) -> dict[Any, Any]:
        for field, holder, key in [*disarming.triggers(cls, fields)]:
            name = holder[key].__name__ if isinstance(holder[key], type) else f"the file's {field}"
            holder[key] = self._stand_in(StandIn, Absent(name, NO_FUNCTIONS), (*path, field))
        return fields

    def _instance(self, cls: type, call: Call, path: TreePath) -> Any:
        if issubclass(cls, nn.Module):
            layers.check_class(cls)
        args, kwargs = self._value(call.args, path), self._value(call.kwargs, path) or {}
        if done := self._done.get(id(call)):
            return done[1]
        with _restoring(call.name, path):
            value = self._keep(call, instances.make(cls, call, args, kwargs))
        if isinstance(value, enum.Enum):  # It belongs to the whole program, so the file must not change it.
            return value
        self._made.append((value, path))
        if call.items or call.entries:
            items = self._items(call.items, path)
            entries = self._pairs([*zip(call.entries[::2], call.entries[1::2], strict=True)], path)
            with _restoring(call.name, path):
                instances.add(value, items, entries)
        if call.state is not None:
            self._fill(value, call.name, call.state, path)
        return value

    def _fill(self, value: Any, name: str, record: Any, path: TreePath) -> None:
        restore, cls = _restorer(value), type(value)
        if self._has_fields(record) and restore and python.attributes_of(record):
            fields = self._fields(cls, record, path)
            with _restoring(name, path):
                self._report(restore(value, fields, self._origin), path)
            return
        if isinstance(value, nn.Module) and cls.__setstate__.__module__.startswith("torch."):
            raise damaged(f"a pickled {cls.__name__} lacks the fields of a module")
        state = self._value(record, path)
        for part in state if type(state) is tuple else [state]:
            if isinstance(part, dict) and part is not value:
                self._disarmed(cls, part, path)
        with _restoring(name, path):
            instances.set_state(value, state)

    # Stand-ins.

    def _stand_in(self, kind: type, absent: Absent, path: TreePath) -> Any:
        self._announce(absent, path)
        return stand_ins.blank(kind, *absent)

    def _announce(self, absent: Absent, path: TreePath) -> None:
        change = steps.STAND_IN.change(f"gave a stand-in for {absent.name}")
        self._report([replace(change, hint=absent.next_step)], path)

    def _saved_again(self, call: Call, name: str, path: TreePath) -> Any:
        """A stand-in that a program has saved, which is read as what it stood for."""
        if call.state is None and not (call.items or call.entries):
            return self._named(name, path)
        call.callee, call.args, call.is_instance = Global(name), (), True
        return self._unknown(call, path) if "__args__" in fields_of(call.state) else self._object(call, path)

    def _unknown(self, call: Call, path: TreePath, absent: Absent | None = None) -> Any:
        absent = absent or self._names.absent(full_name(call.callee))
        if configs.wraps_its_values(call.name) and not call.entries:
            return self._config(call, absent, path)
        if modules.is_module(self._reader, call):
            kind: type = ModuleStandIn
        elif optimizers.is_optimizer(call):
            kind = stand_ins.OptimizerStandIn
        else:
            return self._other(call, absent, path)
        self._made.append((value := self._keep(call, self._stand_in(kind, absent, path)), path))
        self._fill(value, call.name, modules.state_of(call) if kind is ModuleStandIn else call.state, path)
        return value

    def _config(self, call: Call, absent: Absent, path: TreePath) -> Any:
        is_omegaconf = configs.is_omegaconf(call.name)

        def leaf(value: Any) -> Any:
            if not (is_omegaconf and configs.is_unresolved(value)):
                return value
            unresolved = Absent(f"the OmegaConf value {value[:100]}", absent.next_step)
            return self._stand_in(stand_ins.Interpolation, unresolved, path)

        self._announce(absent, path)
        return stand_ins.of_config(self._as_read(call, path), absent, leaf, {})

    def _other(self, call: Call, absent: Absent, path: TreePath) -> Any:
        entries, args = pairs_of(call), call.args
        match args:
            case (Call() as initial,) if initial.callee == DICT and not (entries or call.items):
                entries, args = pairs_of(initial), ()
        is_tuple = call.is_instance and len(args) > 1 and call.state is None and call.kwargs is None
        plain = stand_ins.TupleStandIn if is_tuple else StandIn
        kind = DictStandIn if entries else ListStandIn if call.items else plain
        value = self._keep(call, stand_ins.blank(kind, *absent))
        fields = self._fields(kind, None if call.state is call else call.state, path)
        if call.name.startswith("torch."):
            with _restoring(call.name, path):
                if (hook := layers.hook(call.name, fields)) is not None:
                    return self._keep(call, hook)
        self._announce(absent, path)
        if entries:
            dict.update(value, self._pairs(entries, path))
            # Such classes save each entry a second time, as an attribute.
            fields = {key: field for key, field in fields.items() if key not in value}
        elif call.items:
            list.extend(value, self._items(call.items, path))
        extras = {"__args__": args, "__kwargs__": call.kwargs, "__items__": entries and call.items}
        vars(value).update(fields, **{key: self._value(part, path) for key, part in extras.items() if part})
        return value


class ScriptRebuilder(ObjectRebuilder):
    def changes(self) -> list[Change]:
        # An archive never had the fields that the history of pickled layers adds.
        return [change for change in super().changes() if not change.rule.startswith("layer/")]

    def _fields(self, cls: type, state: Any, path: TreePath) -> dict[str, Any]:
        fields = super()._fields(cls, state, path)
        if cls is ModuleStandIn:
            # Reading lists parameters, buffers and packed weights together, as early archives do.
            entries, fields["_parameters"] = fields["_parameters"], {}
            for name, entry in entries.items():
                if isinstance(entry, torch.Tensor):
                    fields["_parameters" if entry.requires_grad else "_buffers"][name] = entry
                else:
                    fields[name] = entry
        return fields


def _restorer(value: object) -> Callable[[Any, dict[str, Any], Origin], list[Change]] | None:
    if isinstance(value, nn.Module):
        return layers.restore
    if isinstance(value, Optimizer):
        return training.restore_optimizer
    return training.restore_scheduler if isinstance(value, training.SCHEDULERS) else None


@contextmanager
def _restoring(name: str, path: TreePath) -> Iterator[None]:
    """Around the code of a class, which may raise anything on fields that it does not expect."""
    try:
        yield
    except (CheckpointError, RecursionError, MemoryError):
        raise
    except Exception as error:
        cause = f"the {name} at {dotted(path) or 'its root'} cannot be restored: {describe_exception(error)}"
        next_step = "Check that the class is the one that was saved. ckptcompat.load gives the weights alone."
        raise IncompatibleError(cause, next_step) from error
