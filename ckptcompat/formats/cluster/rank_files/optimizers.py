"""Optimizers whose state bears no mark of being a share.

Each rank may hold all of it. Under FSDP1 it holds a slice of each flattened moment. Under
ZeroRedundancyOptimizer it holds some parameters' moments, and which is not saved.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

from ckptcompat.core import conversions, flat
from ckptcompat.core.optimizer_kinds import SCALAR_STATE
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Layout
from ckptcompat.core.runs import Run
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Shape, StoredTensor, Tensor, TreePath, leaves
from ckptcompat.formats import ranks
from ckptcompat.formats.cluster.rank_files import likeness

Optimizer = dict[Any, Any]
_CONSOLIDATE = (
    "To resume, load it with the program that wrote it, and save the result of FSDP.optim_state_dict, "
    "or call ZeroRedundancyOptimizer.consolidate_state_dict before saving."
)


class Sharding(NamedTuple):
    """What the weights show."""

    layout: Layout
    # The shapes of each state dict's parameters. None if they are flat.
    shapes: list[list[Shape]] | None
    # Those of the tensors that each rank has whole.
    unsharded: set[Shape]
    is_sharded: bool
    # Which slice each rank holds, if that is all that sets ranks apart. Under HSDP some hold the same.
    slices: dict[int, int] | None
    # Whether each file proves which rank wrote it.
    is_proved: bool
    # Whether the weights show which layers had flat parameters, though they are saved by name.
    shows_units: bool


def join(path: TreePath, by_rank: dict[int, Optimizer], sharding: Sharding) -> tuple[bool, list[Change]]:
    """Make the first rank's optimizer the whole. Returns whether that could be done, and what to report."""
    first, where = by_rank[0], dotted(path)
    outlines = {rank: _outline(optimizer) for rank, optimizer in by_rank.items()}
    is_alike = all(outline == outlines[0] for outline in outlines.values())
    if is_alike or sharding.is_sharded:
        _require_one_step(where, by_rank, sharding.layout)
    has_slices = {len(shape) for outline in outlines.values() for shape in outline.values()} == {1}
    may_be_whole = not (has_slices and sharding.is_sharded) or sharding.unsharded >= {*outlines[0].values()}
    if is_alike and may_be_whole and all(_same(first["state"], x["state"]) for x in by_rank.values()):
        return True, []
    has_one_list = all(_params(optimizer) == _params(first) for optimizer in by_rank.values())
    # ZeroRedundancyOptimizer's ranks have a state for all that they list.
    has_gaps = any(outline.keys() != outlines[0].keys() for outline in outlines.values())
    if has_slices and has_one_list and sharding.slices and (sharding.is_sharded or has_gaps):
        states = _concatenated(where, _by_slice(where, by_rank, sharding), sharding.layout)
        whole = {**first, "state": states}
        # Every rank has as much of a flat parameter as any other, since it is padded.
        may_stay_flat = sharding.shapes is None or (is_alike and sharding.shows_units)
        key = dotted((*path, "state"))
        if states and (changes := _shaped(whole, key, sharding.shapes or [], may_stay_flat)) is not None:
            first["state"] = states
            if not (sharding.is_sharded and sharding.is_proved):
                message = "joined the slices of the moments in the order of the files' names, on trust"
                changes.append(conversions.RANKS.change(message, where))
            return True, changes
    message = "left out the optimizer: each rank holds a share of it, and the files do not show whose moments"
    step = conversions.LEFT_OUT
    return False, [Change(step.id, step.grade, f"{message} those are", keys=(where,), hint=_CONSOLIDATE)]


def _moments(state: Any) -> dict[Any, Tensor]:
    entries = state.items() if isinstance(state, dict) else ()
    return {k: v for k, v in entries if isinstance(v, Tensor) and v.shape and k not in SCALAR_STATE}


def _outline(optimizer: Optimizer) -> dict[Any, Shape]:
    states = optimizer["state"].items()
    return {(param, name): t.shape for param, state in states for name, t in _moments(state).items()}


def _params(optimizer: Optimizer) -> list[list[Any]]:
    return [[x for x in group["params"] if isinstance(x, int | str)] for group in optimizer["param_groups"]]


def _same(one: Any, other: Any) -> bool:
    one, other = leaves(one), leaves(other)
    return one.keys() == other.keys() and all(likeness.same(value, other[key]) for key, value in one.items())


def _require_one_step(where: str, by_rank: dict[int, Optimizer], layout: Layout) -> None:
    steps = {rank: likeness.last_step(optimizer) for rank, optimizer in by_rank.items()}
    rates = {
        rank: tuple(rate for group in optimizer["param_groups"] if isinstance(rate := group.get("lr"), float))
        for rank, optimizer in by_rank.items()
    }
    for what, values in (("step", steps), ("learning rate", rates)):
        known = {rank: repr(value) for rank, value in values.items() if value is not None}
        for usual, _ in Counter(known.values()).most_common(1):
            if odd := [rank for rank, value in known.items() if value != usual]:
                raise ranks.stranger(layout, odd, f"its {where} is at another {what}")


def _by_slice(where: str, by_rank: dict[int, Optimizer], sharding: Sharding) -> dict[int, dict[Any, Any]]:
    """The states of one rank for each slice, in the order of the slices."""
    assert sharding.slices is not None
    holders: dict[int, int] = {}
    for rank, index in sharding.slices.items():
        holder = holders.setdefault(index, rank)
        if holder != rank and not _same(by_rank[holder]["state"], by_rank[rank]["state"]):
            raise ranks.stranger(sharding.layout, [rank], f"its {where} is not as its replica has it")
    return {rank: by_rank[rank]["state"] for _, rank in sorted(holders.items())}


def _concatenated(where: str, by_rank: dict[int, dict[Any, Any]], layout: Layout) -> dict[Any, Any]:
    """Each parameter's state, with flat moments. Empty if a state is not made of slices."""
    held: dict[Any, list[tuple[int, int, dict[Any, Any]]]] = {}
    for index, (rank, states) in enumerate(by_rank.items()):
        for param, state in states.items():
            if any(tensor.numel for tensor in _moments(state).values()):
                held.setdefault(param, []).append((index, rank, state))
    joined = {}
    for param in sorted(held) if all(isinstance(param, int) for param in held) else held:
        (start, _, first), *others = held[param]
        names = _moments(first).keys()
        rest = {name: value for name, value in first.items() if name not in names}
        for expected, (index, rank, state) in enumerate(others, start + 1):
            if index != expected:
                raise ranks.stranger(layout, [rank], f"its slice of {where} does not follow the last one")
            if likeness.step_of(state) != likeness.step_of(first):
                raise ranks.stranger(layout, [rank], f"its {where} is at another step")
            if _moments(state).keys() != names or not _same(
                rest, {k: state[k] for k in state.keys() - names}
            ):
                return {}
        joined[param] = whole = dict(first)
        for name in names:
            slices = [state[name] for *_, state in held[param]]
            if not all(_is_slice(each, first[name]) for each in slices):
                return {}
            runs = [Run(x.storage, x.offset * x.dtype.itemsize, x.nbytes) for x in slices]
            storage = flat.FlatStorage(runs, len(by_rank), f"{where}.state.{param}.{name}")
            whole[name] = StoredTensor(first[name].dtype, (sum(x.numel for x in slices),), storage, 0, (1,))
        if len({whole[name].numel for name in names}) > 1:  # A factored or quantized state.
            return {}
    return joined


def _is_slice(tensor: Tensor, first: Tensor) -> bool:
    is_dense = isinstance(tensor, StoredTensor) and tensor.is_contiguous and not tensor.pending
    return is_dense and tensor.dtype == first.dtype


def _shaped(
    optimizer: Optimizer, key: str, models: list[list[Shape]], may_stay_flat: bool
) -> list[Change] | None:
    """Shape the moments as the weights allow. None if their lengths are not those of parameters."""
    lengths = Counter(flat.length_of(state) for state in optimizer["state"].values())
    fitting = [x for x in models if lengths <= Counter(map(math.prod, x))]
    if not (fitting or may_stay_flat):
        return None
    for shapes in fitting:
        by_length: dict[int | None, set[Shape]] = {}
        for shape in shapes:
            by_length.setdefault(math.prod(shape), set()).add(shape)
        if all(len(by_length[length]) == 1 for length in lengths):
            for state in optimizer["state"].values():
                flat.give_shape(state, min(by_length[flat.length_of(state)]))
            return []
        if flat.shape_by_order(optimizer, shapes):
            return [flat.doubt_of_order(key)]
    message = "FSDP saved the moments flat, and the files of the ranks do not show their shapes"
    hint = f"Give {spell('model')}, or load it with ckptcompat.load_state_dict(..., optimizer=)."
    return [Change(conversions.PIECE.id, conversions.PIECE.grade, message, keys=(key,), hint=hint)]
