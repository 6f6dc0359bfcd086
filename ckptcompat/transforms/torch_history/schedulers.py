"""Verbs for the plain values of optimizers and schedulers."""

from collections import Counter
from typing import Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.tensors.lazy import filled, is_plain, numbers
from ckptcompat.transforms.base import OfKey, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern

_MOST_COUNTED = 1_000_000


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

    to: Pattern
    # The word for each function's name.
    words: dict[str, str]
    summary = "took out the function {key}, which the scheduler makes itself"

    def apply(self, edit: Edit) -> bool:
        if self.key not in edit:
            return False
        word = self.words.get(_function_name(edit.get(self.key)))
        edit.remove(self.key, is_consumed=word is not None)
        if word is not None and self.to not in edit:
            edit.put(self.to, word)
        return True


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
