"""The changes that reading and writing make, so that the result loads safely.

They are reported like the changes of rules, but cannot be turned off.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import count, dotted
from ckptcompat.core.tree import TreePath


class Conversion(NamedTuple):
    id: str
    grade: Grade
    title: str

    def change(self, message: str, *keys: str, is_exact: bool = False, hint: str = "") -> Change:
        """A line of the report. `is_exact` is for a case in which a lossy step loses nothing."""
        return Change(self.id, Grade.EXACT if is_exact else self.grade, message, keys=keys, hint=hint)


# In the order in which reports list them.
ALL: list[Conversion] = []


def _step(id: str, grade: Grade, title: str) -> Conversion:
    ALL.append(conversion := Conversion(id, grade, title))
    return conversion


CONTAINER = _step("read/container", Grade.EXACT, "Old containers and pickle protocols are renewed")
DEVICE = _step("read/device", Grade.EXACT, "Tensors saved on a GPU are read to the CPU")
TENSOR = _step("read/tensor", Grade.EXACT, "Variables and bare storages become tensors")
PLAIN = _step(
    "read/plain-value", Grade.LOSSY, "Namespaces, NumPy values, deques and paths become plain values"
)
# For a NumPy scalar that behaves as Python's own does.
PLAIN_ALIKE = PLAIN._replace(grade=Grade.EXACT)
JOIN = _step("read/join", Grade.EXACT, "What the ranks of a training run saved is joined")
RANKS = _step("read/ranks", Grade.ASSUMED, "What the files of the ranks cannot prove is taken on trust")
PIECE = _step("read/piece", Grade.UNDECIDED, "One rank's share, or a rounded copy, is named as such")
STEPS = _step("read/steps", Grade.UNDECIDED, "Files of one folder that show different steps are named")
INDEX = _step("read/index", Grade.ASSUMED, "A complete set of shards is read in place of a stale index's")
TEXT = _step("read/python2-text", Grade.ASSUMED, "Python 2 strings that are not UTF-8 are read as Latin-1")
TIE = _step("read/tie", Grade.ASSUMED, "Keys that safetensors' save_model left out are restored")
OPTIMIZER = _step("read/optimizer", Grade.LOSSY, "A pickled optimizer or scheduler becomes its state dict")
MODULE = _step("read/module", Grade.LOSSY, "A pickled module becomes its state dict")
OBJECT = _step("read/object", Grade.LOSSY, "Other objects become dicts of their fields")
CODE = _step("read/code", Grade.LOSSY, "Functions, classes and calls become their names; none is run")
LEFT_OUT = _step("read/left-out", Grade.LOSSY, "What has no plain form is left out, and named")
ADAPTER = _step("write/adapter", Grade.EXACT, "A LoRA adapter is merged into its base, as asked")
FORMAT = _step("write/format", Grade.LOSSY, "What the output's format cannot hold is left out, and named")
EXTRACT = _step("write/extract", Grade.LOSSY, "Extracting, and safetensors, keep one state dict only")
DTYPE = _step(
    "write/dtype", Grade.LOSSY, "Floating-point weights are cast as asked, and an overflow is refused"
)

# After these a value has another type than it had in the file.
RETYPING = frozenset(step.id for step in (PLAIN, OPTIMIZER, MODULE, OBJECT, CODE))

# Beyond so many places for one message, a `*` stands for the keys of each large list or dict.
_MOST_PLACES = 10_000


class ConversionLog:
    """Gathers conversions, so that each message is reported once with all its places."""

    def __init__(self) -> None:
        self._places: dict[tuple[Conversion, str], dict[TreePath, None]] = {}

    def note(self, conversion: Conversion, message: str, path: TreePath = ()) -> None:
        places = self._places.setdefault((conversion, message[:300]), {})
        if path:
            places[path] = None

    def note_trailing(self, nbytes: int) -> None:
        if nbytes:
            self.note(LEFT_OUT, f"left out {count(nbytes, 'byte')} after the checkpoint's end")

    def changes(self) -> list[Change]:
        order = [step.id for step in ALL]
        noted = sorted(self._places.items(), key=lambda item: order.index(item[0][0].id))
        return [_change(kind, message, places) for (kind, message), places in noted]


def _change(conversion: Conversion, message: str, places: Collection[TreePath]) -> Change:
    if len(places) > _MOST_PLACES:
        message += f", in {count(len(places), 'place')}"
        places = _folded(places, 1000, 0)
    if len(places) > _MOST_PLACES:
        # The first key stays, since it tells the weights from what is beside them.
        places = _folded(places, 10, 1)
    return conversion.change(message, *dict.fromkeys(map(dotted, places)))


def _folded(paths: Collection[TreePath], width: int, start: int) -> Collection[TreePath]:
    """The paths with `*` where they take more than `width` keys of one container, from level `start` on."""
    level = start
    while branches := {path[: level + 1] for path in paths if len(path) > level}:
        widths = Counter(branch[:-1] for branch in branches)
        if wide := {parent for parent, keys in widths.items() if keys > width}:
            paths = dict.fromkeys(
                (*path[:level], "*", *path[level + 1 :]) if path[:level] in wide and path[level:] else path
                for path in paths
            )
        level += 1
    return paths
