"""The changes that reading and writing make, so that the result loads safely.

They are reported like the changes of rules, but cannot be turned off.
"""

from dataclasses import dataclass

from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import count, dotted
from ckptcompat.core.tree import TreePath


@dataclass(frozen=True)
class Conversion:
    id: str
    grade: Grade
    title: str

    def change(self, message: str, *keys: str) -> Change:
        return Change(self.id, self.grade, message, keys=keys)


CONTAINER = Conversion("read/container", Grade.EXACT, "Old containers and pickle protocols are renewed")
DEVICE = Conversion("read/device", Grade.EXACT, "Tensors saved on a GPU are read to the CPU")
TENSOR = Conversion("read/tensor", Grade.EXACT, "Variables and bare storages become tensors")
PLAIN = Conversion("read/plain-value", Grade.EXACT, "Namespaces, NumPy values and paths become plain values")
TEXT = Conversion(
    "read/python2-text", Grade.ASSUMED, "Python 2 strings that are not UTF-8 are read as Latin-1"
)
TIE = Conversion("read/tie", Grade.ASSUMED, "Keys that safetensors' save_model left out are restored")
OPTIMIZER = Conversion(
    "read/optimizer", Grade.EXACT, "A pickled optimizer or scheduler becomes its state dict"
)
MODULE = Conversion("read/module", Grade.LOSSY, "A pickled module becomes its state dict")
OBJECT = Conversion("read/object", Grade.LOSSY, "Other objects become dicts of their fields")
CODE = Conversion("read/code", Grade.LOSSY, "Functions, classes and calls become their names; none is run")
LEFT_OUT = Conversion("read/left-out", Grade.LOSSY, "What has no plain form is left out, and named")
FORMAT = Conversion(
    "write/format", Grade.LOSSY, "What the output's format cannot hold is left out, and named"
)
EXTRACT = Conversion("write/extract", Grade.LOSSY, "Extracting, and safetensors, keep one state dict only")
DTYPE = Conversion(
    "write/dtype", Grade.LOSSY, "Floating-point weights are cast as asked, and an overflow is refused"
)

ALL = (
    CONTAINER,
    DEVICE,
    TENSOR,
    PLAIN,
    TEXT,
    TIE,
    OPTIMIZER,
    MODULE,
    OBJECT,
    CODE,
    LEFT_OUT,
    FORMAT,
    EXTRACT,
    DTYPE,
)


class ConversionLog:
    def __init__(self) -> None:
        self._places: dict[tuple[Conversion, str], dict[str, None]] = {}

    def note(self, conversion: Conversion, message: str, path: TreePath = ()) -> None:
        places = self._places.setdefault((conversion, message[:300]), {})
        if path:
            places[dotted(path)] = None

    def note_trailing(self, nbytes: int) -> None:
        if nbytes:
            self.note(LEFT_OUT, f"left out {count(nbytes, 'byte')} after the checkpoint's end")

    def changes(self) -> list[Change]:
        noted = sorted(self._places.items(), key=lambda item: ALL.index(item[0][0]))
        return [Change(kind.id, kind.grade, message, keys=tuple(places)) for (kind, message), places in noted]
