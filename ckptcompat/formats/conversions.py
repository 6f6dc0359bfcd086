"""The changes that reading makes, so that torch's safe loader accepts the result.

They are reported like the changes of rules, but cannot be turned off.
"""

from dataclasses import dataclass

from ckptcompat.reports import Change, Grade
from ckptcompat.text import dotted
from ckptcompat.tree import TreePath


@dataclass(frozen=True)
class Conversion:
    id: str
    grade: Grade
    title: str


CONTAINER = Conversion("read/container", Grade.EXACT, "Old containers and pickle protocols are renewed")
DEVICE = Conversion("read/device", Grade.EXACT, "Tensors saved on a GPU are read to the CPU")
TENSOR = Conversion("read/tensor", Grade.EXACT, "Variables and bare storages become tensors")
PLAIN = Conversion("read/plain-value", Grade.EXACT, "Namespaces, NumPy values and paths become plain values")
TEXT = Conversion(
    "read/python2-text", Grade.ASSUMED, "Python 2 strings that are not UTF-8 are read as Latin-1"
)
MODULE = Conversion("read/module", Grade.LOSSY, "A pickled module becomes its state dict")
OBJECT = Conversion("read/object", Grade.LOSSY, "Other objects become dicts of their fields")
CODE = Conversion("read/code", Grade.LOSSY, "Functions, classes and calls become their names; none is run")
LEFT_OUT = Conversion("read/left-out", Grade.LOSSY, "What has no plain form is left out, and named")

ALL = CONTAINER, DEVICE, TENSOR, PLAIN, TEXT, MODULE, OBJECT, CODE, LEFT_OUT


class ConversionLog:
    def __init__(self) -> None:
        self._places: dict[tuple[Conversion, str], dict[str, None]] = {}

    def note(self, conversion: Conversion, message: str, path: TreePath = ()) -> None:
        places = self._places.setdefault((conversion, message), {})
        if path:
            places[dotted(path)] = None

    def changes(self) -> list[Change]:
        noted = sorted(self._places.items(), key=lambda item: ALL.index(item[0][0]))
        return [Change(kind.id, kind.grade, message, keys=tuple(places)) for (kind, message), places in noted]
