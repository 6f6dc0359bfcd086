"""`diff`: how two checkpoints differ as they are stored. No rule is applied to either."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core.errors import UsageError, errors_name_file
from ckptcompat.core.options.groups import SelectOptions
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Record
from ckptcompat.core.selection import inside, locate
from ckptcompat.core.storage import CHUNK_BYTES, dense_chunks, rechunk
from ckptcompat.core.text import shortened
from ckptcompat.core.tree import QuantizedTensor, Select, SparseTensor, Tensor, TorchValue, leaves
from ckptcompat.engine.rules.loading import builtin_rules
from ckptcompat.formats.output.write import Progress
from ckptcompat.pipeline.opening import OpenCheckpoint, Source, fetched, open_source


@dataclass(frozen=True)
class Rename(Record):
    old: str
    new: str


@dataclass(frozen=True)
class Difference(Record):
    """An entry of both checkpoints that is not the same. `name` is its name in the second."""

    name: str
    # Some of "shape", "dtype", "layout" and "values".
    kinds: tuple[str, ...]
    # A tensor's dtype and shape, or any other value itself.
    old: str
    new: str
    # None if the shapes differ or it is no tensor. Infinite where only one side has NaN or an infinity.
    largest_difference: float | None = None


@dataclass(frozen=True)
class DiffReport(Record):
    first: str
    second: str
    added: tuple[str, ...]
    removed: tuple[str, ...]
    renamed: tuple[Rename, ...]
    changed: tuple[Difference, ...]
    # How many entries are equal, renamed or not.
    equal: int

    _derived = ("is_same",)

    @property
    def is_same(self) -> bool:
        return not (self.added or self.removed or self.renamed or self.changed)


@dataclass
class _Side:
    name: str
    entries: dict[str, Any]

    def read(self, chunks_of: Callable[[Tensor], Iterator[Any]], tensor: Tensor) -> Iterator[Any]:
        with errors_name_file(self.name):
            yield from chunks_of(tensor)


class DiffCall(SelectOptions, kw_only=False):
    first: Source
    second: Source
    _: KW_ONLY
    progress: Progress | None = None


@public(DiffCall)
def diff(call: DiffCall) -> DiffReport:
    """Compare two checkpoints of any formats, a block at a time.

    `select` picks one state dict in each. One of the two may instead be bare weights.
    """
    with (
        open_source(fetched(call.first, call.progress), call.select, as_file=True) as one,
        open_source(fetched(call.second, call.progress), call.select, as_file=True) as other,
    ):
        old, new = _sides([one, other], call.select)
        renamed = _find_renames(old, new)
        pairs = {n: renamed.get(n, n) for n in old.entries if n in renamed or n in new.entries}
        done, total = 0, sum(_size(old.entries[name]) for name in pairs)
        changed = []
        for old_name, new_name in pairs.items():
            if difference := _compare(old, old.entries[old_name], new, new_name):
                changed.append(difference)
            done += _size(old.entries[old_name])
            if call.progress:
                call.progress(done, total)
    paired = set(pairs.values())
    return DiffReport(
        first=old.name,
        second=new.name,
        added=tuple(name for name in new.entries if name not in paired),
        removed=tuple(name for name in old.entries if name not in pairs),
        renamed=tuple(Rename(name, renamed[name]) for name in old.entries if name in renamed),
        changed=tuple(changed),
        equal=len(pairs) - len(changed),
    )


def _sides(both: list[OpenCheckpoint], select: Select | None) -> list[_Side]:
    sides, refusals = [], []
    # A file that is compared with a member of an archive stands for that member.
    members = both[0].checkpoint.members or both[1].checkpoint.members
    for opened in both:
        root = opened.checkpoint.root
        with errors_name_file(opened.name), inside(opened.checkpoint.members or members, select) as place:
            if place is not None:
                contents = find_parts(root)
                try:
                    root = locate(root, place, contents)[1]
                except UsageError as error:
                    refusals.append(error)
                    is_bare = any(node is root for _, node in contents.state_dicts)
                    if len(refusals) == len(both) or not is_bare:
                        raise
            sides.append(_Side(opened.name, leaves(root)))
    return sides


def _size(value: Any) -> int:
    return value.nbytes if isinstance(value, Tensor) else 0


def _find_renames(old: _Side, new: _Side) -> dict[str, str]:
    """Pair up entries that only one side has. A pair must be the only one that a criterion allows."""
    wrappers = builtin_rules().wrappers
    gone = {name: value for name, value in old.entries.items() if name not in new.entries}
    come = {name: value for name, value in new.entries.items() if name not in old.entries}
    renamed: dict[str, str] = {}

    def pair_by(criterion: Callable[[_Side, str], Hashable]) -> None:
        groups: dict[Hashable, tuple[list[str], list[str]]] = {}
        for index, (side, names) in enumerate(((old, gone), (new, come))):
            for name in names:
                groups.setdefault(criterion(side, name), ([], []))[index].append(name)
        for key, (old_names, new_names) in groups.items():
            if key is not None and len(old_names) == len(new_names) == 1:
                renamed[old_names[0]] = new_names[0]
                del gone[old_names[0]], come[new_names[0]]

    pair_by(lambda _, name: tuple(part for part in name.split(".") if part not in wrappers))
    kinds = [{(t.dtype, t.numel) for t in names.values() if isinstance(t, Tensor)} for names in (gone, come)]
    digests = {
        (id(side), name): _digest(side, tensor)
        for side, names in ((old, gone), (new, come))
        for name, tensor in names.items()
        if isinstance(tensor, Tensor) and all((tensor.dtype, tensor.numel) in kind for kind in kinds)
    }

    def contents_and_end(depth: int, side: _Side, name: str) -> Hashable:
        digest = digests.get((id(side), name))
        return digest and (digest, *name.split(".")[::-1][:depth])

    # Where several tensors are equal, as fresh biases are, ever more of the name's end has to agree too.
    for depth in range(min(max((name.count(".") + 2 for name in gone), default=0), 20)):
        pair_by(partial(contents_and_end, depth))
    return renamed


def _digest(side: _Side, tensor: Tensor) -> Hashable:
    digest = hashlib.blake2b()
    for chunk in side.read(_stored_bytes, tensor):
        digest.update(chunk)
    return tensor.dtype, tensor.numel, digest.digest()


def _stored_bytes(tensor: Tensor) -> Iterator[bytes]:
    if isinstance(tensor, QuantizedTensor):
        numbers = [p for p in (tensor.scale, tensor.zero_point, tensor.axis) if not isinstance(p, Tensor)]
        yield repr(numbers).encode()
    for part in tensor.parts:
        yield from rechunk(dense_chunks(part), CHUNK_BYTES)


def _compare(old: _Side, before: Any, new: _Side, name: str) -> Difference | None:
    after = new.entries[name]
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        is_nan = all(isinstance(value, float) and math.isnan(value) for value in (before, after))
        is_equal = is_nan or (before == after and isinstance(before, bool) == isinstance(after, bool))
        return None if is_equal else Difference(name, ("values",), _summary(before), _summary(after))

    facets = (
        ("shape", before.shape, after.shape),
        ("dtype", before.dtype, after.dtype),
        ("layout", _form(before), _form(after)),
    )
    kinds = [kind for kind, one, other in facets if one != other]
    largest = None
    if before.shape == after.shape or before.numel == after.numel == 1:
        # Equal bytes need no arithmetic, and so no torch.
        streams = old.read(_stored_bytes, before), new.read(_stored_bytes, after)
        is_same = set(kinds) <= {"shape"} and all(one == other for one, other in zip_longest(*streams))
        largest = 0.0 if is_same else _largest_difference(old, before, new, after)
    if largest:
        kinds.append("values")
    return Difference(name, tuple(kinds), _summary(before), _summary(after), largest) if kinds else None


def _largest_difference(old: _Side, before: Tensor, new: _Side, after: Tensor) -> float:
    from ckptcompat.tensors.blocks import blocks, largest_difference, paired_blocks

    pairs: Iterator[tuple[Any, Any]]
    if isinstance(before, SparseTensor) and isinstance(after, SparseTensor) and _are_alike(before, after):
        pairs = paired_blocks(before, after)
    else:
        pairs = zip_longest(old.read(blocks, before), new.read(blocks, after))
    gaps = (math.inf if a is None or b is None else largest_difference(a, b) for a, b in pairs)
    return max(gaps, default=0.0)


def _are_alike(one: SparseTensor, other: SparseTensor) -> bool:
    return (one.shape, one.form, one.values.shape[1:]) == (other.shape, other.form, other.values.shape[1:])


def _form(tensor: Tensor) -> str:
    return tensor.form if isinstance(tensor, SparseTensor) else tensor.layout


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        form = "" if value.layout == "dense" else f"{_form(value)} "
        return f"{form}{value.dtype.name} {list(value.shape)}"
    if isinstance(value, TorchValue):
        return value.name + ("" if value.args is None else shortened(repr(value.args)))
    return shortened(repr(value))
