"""Lays each rank's tree over the first one's: keeps the shares, and notes where the rest differs."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from ckptcompat.core import limits, tiles
from ckptcompat.core.errors import JoinError, damaged
from ckptcompat.core.flat import FLAT_KEY, FlatStorage
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.parts import find_parts, is_optimizer
from ckptcompat.core.reports import Layout
from ckptcompat.core.runs import Run
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Shape, StoredTensor, TreePath
from ckptcompat.formats.cluster.rank_files import contents, likeness
from ckptcompat.formats.pickles.shares import Share

# Stands for what a rank does not have, or has in another form.
ABSENT = object()


@dataclass
class Dissent:
    """The ranks that hold something else than the first does, at one place."""

    first: Any
    # What the first of these holds, and whether they all do.
    other: Any
    is_united: bool = True
    ranks: list[int] = field(default_factory=list)

    def outvoted(self, world_size: int) -> list[int]:
        """The ranks to blame."""
        if self.is_united and 2 * len(self.ranks) > world_size:
            return sorted(set(range(world_size)) - set(self.ranks))
        return self.ranks


@dataclass(frozen=True, slots=True)
class _Held:
    """Opens a tile. It is a fraction of a closure's size, and there is one for each piece."""

    tensor: StoredTensor

    def __call__(self) -> StoredTensor:
        return self.tensor


class Gathering:
    def __init__(self, root: Any) -> None:
        self.root = root
        self.dissents: dict[TreePath, Dissent] = {}
        # Optimizers without shares, as each rank has them. What they are shows only once all are there.
        self.optimizers: dict[TreePath, dict[int, dict[Any, Any]]] = {
            path: {} for path, node in find_parts(root).optimizers if not contents.shares_in(node)
        }
        self._boxes: dict[Share, dict[Shape, StoredTensor]] = {}
        self._shapes: dict[Shape, Shape] = {}
        self._met: set[tuple[int, int]] = set()
        # By the first box: all the boxes of a tensor that has been joined, and that tensor.
        self._whole: dict[Hashable, tuple[list[StoredTensor], StoredTensor]] = {}
        self._filled: dict[int, tuple[Any, Any]] = {}

    def add(self, rank: int, root: Any) -> None:
        """Call it for each rank in turn, the first too."""
        self._meet(self.root, root, (), rank)
        self._met.clear()

    def compare(self, first: Any, other: Any, path: TreePath, rank: int) -> None:
        if not likeness.same(first, other):
            self._dissent(first, other, path, rank)

    def _dissent(self, first: Any, other: Any, path: TreePath, rank: int) -> None:
        dissent = self.dissents.setdefault(path, Dissent(first, other))
        is_flat = not isinstance(other, dict | list | tuple)
        dissent.is_united = dissent.is_united and is_flat and likeness.same(dissent.other, other)
        dissent.ranks.append(rank)

    def _meet(self, first: Any, other: Any, path: TreePath, rank: int) -> None:
        if isinstance(first, Share):
            self._meet_share(first, other, path, rank)
        elif not isinstance(first, dict | list | tuple):
            if first is not other:
                self.compare(first, other, path, rank)
        elif (pair := (id(first), id(other))) not in self._met:
            self._met.add(pair)
            self._meet_container(first, other, path, rank)

    def _meet_container(self, first: Any, other: Any, path: TreePath, rank: int) -> None:
        if isinstance(first, dict) and isinstance(other, dict):
            if path in self.optimizers and is_optimizer(other) and not contents.shares_in(other):
                self.optimizers[path][rank] = other
                return
            for key, value in first.items():
                self._meet(value, other.get(key, ABSENT), (*path, key), rank)
            for key in (key for key in other if key not in first):
                self._dissent(ABSENT, other[key], (*path, key), rank)
        elif isinstance(first, dict) or not isinstance(other, list | tuple) or len(first) != len(other):
            self._dissent(first, other, path, rank)
        else:
            for index, pair in enumerate(zip(first, other, strict=True)):
                self._meet(*pair, (*path, index), rank)

    def _meet_share(self, first: Share, other: Any, path: TreePath, rank: int) -> None:
        if not (isinstance(other, Share) and _outline(first) == _outline(other)):
            self._dissent(first, other, path, rank)
            return
        boxes, intern = self._boxes.setdefault(first, {}), self._shapes.setdefault
        for offsets, tensor in other.boxes:
            if (held := boxes.get(offsets)) is not None:  # A replica, as under HSDP.
                self.compare(held, tensor, (*path, offsets), rank)
                continue
            tensor.storage.owner = f"{dotted(path)} on rank {rank}"
            shape, stride = intern(tensor.shape, tensor.shape), intern(tensor.stride, tensor.stride)
            boxes[intern(offsets, offsets)] = replace(tensor, shape=shape, stride=stride)

    def fill(self, layout: Layout) -> Any:
        """Put the whole tensors in the place of the first rank's shares."""
        return self._fill(self.root, (), layout)

    def _fill(self, node: Any, path: TreePath, layout: Layout) -> Any:
        if not isinstance(node, Share | dict | list | tuple | set):
            return node
        if id(node) in self._filled:
            return self._filled[id(node)][1]
        result: Any = node
        if isinstance(node, Share):
            result = self._joined(node, path, layout)
        elif isinstance(node, dict | set) and contents.shares_in(list(node)):
            raise damaged(f"{dotted(path) or 'its root'} has a rank's share of a tensor for a key")
        elif isinstance(node, dict):
            for key, value in node.items():
                node[key] = self._fill(value, (*path, key), layout)
        elif isinstance(node, list):
            node[:] = [self._fill(item, (*path, index), layout) for index, item in enumerate(node)]
        elif isinstance(node, tuple):
            items = tuple(self._fill(item, (*path, index), layout) for index, item in enumerate(node))
            result = node if all(a is b for a, b in zip(items, node, strict=True)) else items
        self._filled[id(node)] = node, result
        return result

    def _joined(self, share: Share, path: TreePath, layout: Layout) -> StoredTensor:
        boxes, name = self._boxes.pop(share, {}), dotted(path)
        # Tensors are tied if every rank has them in the same memory.
        held = list(boxes.values())
        first = share.shape, held[0].identity if held else id(share)
        if (earlier := self._whole.get(first)) and [t.identity for t in earlier[0]] == [
            t.identity for t in held
        ]:
            return earlier[1]
        pieces = [tiles.Tile(offsets, tensor.shape, _Held(tensor)) for offsets, tensor in boxes.items()]
        if not tiles.covers(share.shape, pieces):
            raise JoinError(
                f"the shares that its ranks hold of {name} do not cover it exactly once",
                "A rank's file is missing or doubled. Copy the files of every node into this folder again.",
                layout,
            )
        limits.check_expansion(sum(tensor.storage.nbytes for tensor in boxes.values()), share.nbytes, name)
        whole = tiles.tiled(share.dtype, share.shape, pieces, name)
        if path and leaf_of(str(path[-1])) == FLAT_KEY and len(share.shape) == 1:
            ranks = share.place.cuts[0][1] if share.place.cuts else 1
            whole = replace(whole, storage=FlatStorage([Run(whole.storage, 0, whole.nbytes)], ranks, name))
        self._whole[first] = held, whole
        return whole


def _outline(share: Share) -> Hashable:
    return share.kind, share.dtype, share.shape, tuple(count for _, count in share.place.cuts)
