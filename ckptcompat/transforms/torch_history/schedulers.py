"""Verbs for the plain values of optimizers and schedulers."""

from collections import Counter
from types import FunctionType, MethodType
from typing import Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.optimizer_kinds import KINDS, LATE_OPTIONS
from ckptcompat.tensors.lazy import filled, is_plain, numbers
from ckptcompat.transforms.base import Expectation, OfKey, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern

_MOST_COUNTED = 1_000_000
_OPTIM = "torch.optim."
# What any scheduler may have from its base class, and any group from its optimizer or a scheduler.
_COMMON_FIELDS = {
    *("base_lrs", "last_epoch", "verbose", "_step_count", "_last_lr", "_get_lr_called_within_step"),
    *("_is_initial", "params", "param_names", "lr", "weight_decay", "initial_lr", "max_lr", "min_lr"),
    *("max_momentum", "base_momentum", "swa_lr", *LATE_OPTIONS),
}


class ExpectClass(Expectation, verb="expect-class"):
    """One of these classes of `torch.optim` wrote it. The live one tells, or else its fields."""

    names: tuple[str, ...]
    # The fields or options that it always had, and those that it had in some releases.
    has: tuple[str, ...] = ()
    may_have: tuple[str, ...] = ()
    # A subclass with more fields most likely needs the change too, so it is assumed rather than asked.
    is_inherited: bool = False

    def apply(self, edit: Edit) -> bool:
        fields, kept = edit.view.fields, edit.view.kept
        kinds = [kind for kind in KINDS if kind.name in self.names]
        known = {*_COMMON_FIELDS, *self.has, *self.may_have}
        if kinds and not self.has:  # The table of optimizers knows their options.
            kinds = [
                x for x in kinds if x.options <= fields and (not kept or kept & (x.moments | x.factored))
            ]
            if not kinds:
                return False
            known.update(*(kind.options for kind in kinds))
        if not fields >= {*self.has}:
            return False
        unusual = (set() if x.flat_marker else kept - x.moments - x.scalars - x.factored for x in kinds)
        others = sorted(map(str, (fields - known) | min(unusual, key=len, default=set())))
        self._weigh(edit, f"{', '.join(others[:3])} suggests a class of the author's own" if others else "")
        return True

    def _weigh(self, edit: Edit, sign: str) -> None:
        live = edit.view.live
        named = [name for name in live if name.startswith(_OPTIM) and leaf_of(name) in self.names]
        if live and live[0] in named:
            edit.is_torchs = True
            return
        # Another class of torch's says nothing: this state is not the one that it will load.
        if live and not live[0].startswith(_OPTIM):
            if named:
                edit.assume(f"the subclass {leaf_of(live[0])} may have kept the old form")
            else:  # It may still be a wrapper around torch's.
                edit.is_torchs = False
                edit.undecided_because = f"{leaf_of(live[0])} is a class of the author's own"
        if sign and self.is_inherited and edit.is_torchs is None:
            edit.assume(sign)
        else:
            edit.foreign_because = sign


class ToCounter(OfKey, verb="to-counter"):
    """Turns a list of numbers into a Counter."""

    summary = "turned {key} from a list into a Counter"

    def apply(self, edit: Edit) -> bool:
        listed = _listed_numbers(edit.get(self.key))
        if listed is not None:
            edit.put(self.key, Counter(listed))
        return listed is not None

    def inverse(self) -> Transform:
        return ToList(self.key)


class ToList(OfKey, verb="to-list"):
    """Turns a Counter of numbers into a list."""

    summary = "turned {key} from a Counter into a list"

    def apply(self, edit: Edit) -> bool:
        counter = edit.get(self.key)
        if not isinstance(counter, Counter) or _listed_numbers([*counter]) is None:
            return False
        is_counted = all(isinstance(n, int) and n >= 0 for n in counter.values())
        if not is_counted or counter.total() > _MOST_COUNTED:
            return False
        edit.put(self.key, sorted(counter.elements()))
        return True

    def inverse(self) -> Transform:
        return ToCounter(self.key)


def _listed_numbers(value: Any) -> list[Any] | None:
    # A NumPy array, before reading turned it into a tensor.
    if is_plain(value) and len(value.shape) == 1 and value.numel <= _MOST_COUNTED:
        value = numbers(value)
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        return list(value)
    return None


class ToTensor(OfKey, verb="to-tensor"):
    """Turns a number into a float32 scalar."""

    integer: bool = False
    summary = "turned {key} from a number into a tensor"

    def apply(self, edit: Edit) -> bool:
        number = edit.get(self.key)
        if type(number) not in (int, float) or abs(number) > 1e38:
            return False
        edit.put(self.key, filled(DTYPES["float32"], (), number))
        return True

    def inverse(self) -> Transform:
        return _ToNumber(self.key, self.integer)


class _ToNumber(OfKey):
    integer: bool
    summary = "turned {key} from a tensor into a number"

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(self.key)
        if not (is_plain(tensor) and tensor.shape == () and not tensor.dtype.is_complex):
            return False
        number = float(numbers(tensor)[0])
        edit.put(self.key, int(number) if self.integer and number.is_integer() else number)
        return True


class NameFunction(OfKey, verb="name-function"):
    """Replaces a saved function with the word that stands for it. One of the author's own is dropped."""

    to: Pattern | None = None
    # The word for each function's name.
    words: dict[str, str] | None = None
    summary = "took out the function {key}, which the scheduler makes itself"

    def apply(self, edit: Edit) -> bool:
        value = edit.get(self.key)
        # An object has become a dict. A word or a number is an author's own setting.
        if not (_is_function(value) or isinstance(value, dict)):
            return False
        word = (self.words or {}).get(_function_name(value))
        if self.to and word and self.to not in edit:
            edit.put(self.to, word)
        edit.remove(self.key, is_consumed=bool(self.to and word) and edit.get(self.to or "") == word)
        return True


class ForgetFunction(OfKey, verb="forget-function"):
    """Puts None in the place of a saved function, which leaves the scheduler the one that it was given."""

    summary = "took out the function {key}"

    def apply(self, edit: Edit) -> bool:
        value = edit.get(self.key)
        if not _is_function(value):
            return False
        # Of an object that is still in memory torch keeps the attributes, which reading does for a file.
        attributes = {} if isinstance(value, FunctionType | MethodType) else getattr(value, "__dict__", {})
        edit.put(self.key, dict(attributes) or None)
        edit.loss = "so the scheduler must be built with the same one"
        return True


def _is_function(value: Any) -> bool:
    """Whether it is one, or what reading leaves of one: a dotted name, or the call that made a method."""
    if isinstance(value, str):
        return "." in value and all(part.isidentifier() or part[:1] == "<" for part in value.split("."))
    return callable(value) or (isinstance(value, dict) and "__call__" in value)


def _function_name(value: Any) -> str:
    match value:
        case {"__args__": (_, str(name))} | str(name):  # As reading leaves a method, or a function.
            return name.rpartition(".")[2]
    return str(getattr(value, "__name__", ""))


_PHASES = "_schedule_phases"


class OneCyclePhases(Transform, verb="one-cycle-phases"):
    """Lists the two phases of a OneCycleLR, or with `listed` false, gives their lengths."""

    listed: bool = True

    def apply(self, edit: Edit) -> bool:
        return self._list(edit) if self.listed else self._measure(edit)

    def inverse(self) -> Transform:
        return OneCyclePhases(not self.listed)

    def describe(self, bindings: Bindings) -> str:
        forms = "step_size_up and step_size_down", _PHASES
        return "turned {} into {}".format(*(forms if self.listed else forms[::-1]))

    def _list(self, edit: Edit) -> bool:
        up, down = edit.get("step_size_up"), edit.get("step_size_down")
        if not (isinstance(up, int | float) and isinstance(down, int | float)):
            return False
        rates, momenta = ("initial_lr", "max_lr", "min_lr"), ("max_momentum", "base_momentum", "max_momentum")
        phases = [
            {
                "end_step": end,
                "start_lr": rates[index],
                "end_lr": rates[index + 1],
                "start_momentum": momenta[index],
                "end_momentum": momenta[index + 1],
            }
            for index, end in enumerate((up, up + down))
        ]
        edit.remove("step_size_down", is_consumed=True)
        edit.move("step_size_up", _PHASES)
        edit.put(_PHASES, phases)
        return True

    def _measure(self, edit: Edit) -> bool:
        match edit.get(_PHASES):
            case [{"end_step": int() | float() as up}, *between, {"end_step": int() | float() as end}]:
                edit.move(_PHASES, "step_size_up")
                edit.put("step_size_up", up)
                edit.put("step_size_down", end - up)
                edit.loss = "which cannot hold a third phase" if between else ""
                return True
        return False
