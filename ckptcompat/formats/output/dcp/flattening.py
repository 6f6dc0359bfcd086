"""Flattens a tree as torch does before it saves or loads, so that both sides spell each key alike."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from ckptcompat.core.conversions import FORMAT, ConversionLog
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import StoredTensor, Tensor, TreePath, key_name, leaves, walk
from ckptcompat.formats.output.support import refuse

_HARMLESS = FORMAT._replace(grade=Grade.EXACT)


class Entry(NamedTuple):
    path: TreePath
    # A dense tensor, or a value that is pickled whole.
    value: Any


def flatten(root: Any) -> tuple[dict[str, Entry], list[Change]]:
    """The entries by their dotted keys, and what the format loses."""
    leaves(root)  # Refuses a tree whose shared nodes would expand without bound.
    flattener = _Flattener()
    if isinstance(root, dict):
        flattener.visit((), root)
    else:
        flattener.problem("anything but a dict at the top", ())
    for path, node in walk(root):
        if isinstance(node, Tensor) and not isinstance(node, StoredTensor):
            flattener.problem(f"{node.layout} tensors", path)
    refuse("a distributed checkpoint", flattener.problems, "Write a .pth file instead.")
    return flattener.entries, flattener.log.changes()


class _Flattener:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.problems: dict[str, list[str]] = {}
        self.log = ConversionLog()
        self._tensors: set[Hashable] = set()

    def problem(self, what: str, path: TreePath) -> None:
        self.problems.setdefault(what, []).append(dotted(path))

    def visit(self, path: TreePath, node: Any) -> None:
        if isinstance(node, dict):
            self._dict(path, node)
        elif isinstance(node, list) and _is_opened(node):
            for index, item in enumerate(node):
                self.visit((*path, index), item)
        elif (key := dotted(path)) in self.entries:
            self.problem("two entries of one dotted name", path)
        else:
            self.entries[key] = Entry(path, node)
            if isinstance(node, Tensor):
                self._tensor(path, node)

    def _dict(self, path: TreePath, node: dict[Any, Any]) -> None:
        if path and not node:
            self.log.note(FORMAT, "left out an empty dict", path)
        if getattr(node, "_metadata", None):
            self.log.note(FORMAT, "left out the versions of the layers", (*path, "_metadata"))
        if not all(isinstance(key, str) for key in node):
            self.log.note(FORMAT, "turned keys into text", path)
        names = [key_name(key, index) for index, key in enumerate(node)]
        if len(set(names)) < len(names):
            self.problem("two keys that are the same as text", path)
            return
        for name, item in zip(names, node.values(), strict=True):
            self.visit((*path, name), item)

    def _tensor(self, path: TreePath, tensor: Tensor) -> None:
        # Not the one step counter that the parameters of an optimizer may share.
        if tensor.identity in self._tensors and tensor.shape and tensor.numel:
            self.log.note(FORMAT, "left out the ties of these, which load as equal copies", path)
        self._tensors.add(tensor.identity)
        if tensor.is_parameter or tensor.requires_grad:
            self.log.note(_HARMLESS, "stored Parameters as plain tensors", path)


def _is_opened(items: list[Any]) -> bool:
    """Whether torch gives each item a key of its own. It never does in a tuple."""
    return any(isinstance(x, dict | Tensor) or (isinstance(x, list) and _is_opened(x)) for x in items)
