"""Gives names and shapes to what FSDP saved flat, by the model and by the live optimizer.

A flat parameter holds the parameters of one wrapped layer, its unit, end to end in the model's order. Units
inside it have their own.
"""

import math
from collections.abc import Container, Hashable
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from ckptcompat.core import conversions, flat
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import layer_of, layers_above, leaf_of, without_segments
from ckptcompat.core.model_spec import ExpectedEntry, ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Finding
from ckptcompat.core.runs import JoinedStorage, Run
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import OptimizerSpec
from ckptcompat.core.tree import Shape, StoredTensor, Tensor, contiguous_stride

# With `use_orig_params`, each parameter starts at a multiple of 16 bytes, in the type that is computed in.
_ALIGNMENTS = 2, 4, 8


class _Member(NamedTuple):
    # Several if it is tied.
    keys: list[str]
    shape: Shape
    start: int


class _Unit(NamedTuple):
    members: list[_Member]
    # With the padding that its moments keep.
    length: int
    is_frozen: bool


def unflatten(
    checkpoint: Checkpoint,
    state_dicts: list[DictAt],
    optimizers: list[DictAt],
    model: ModelSpec | None,
    live: OptimizerSpec | None,
    wrappers: Container[str],
) -> None:
    """Change these parts of the checkpoint in place, and bring its conversions up to date."""
    entries = {without_segments(key, wrappers): x for key, x in model.entries.items()} if model else {}
    units: list[_Unit] = []
    for path, node in state_dicts:
        if keys := [
            key for key, v in node.items() if leaf_of(key) == flat.FLAT_KEY and flat.is_saved_flat(v)
        ]:
            if not model:
                cause = "FSDP saved its parameters flat, without their names and shapes"
                raise _refusal(cause, f"Give the model that was trained, with {spell('model')}.", keys)
            layers = [without_segments(layer, wrappers) for layer in model.layers]
            units = _cut_up(node, keys, entries, layers, wrappers)
            message = "cut FSDP's flat parameters up in the model's order, which the files cannot confirm"
            checkpoint.conversions.append(conversions.RANKS.change(message, dotted(path)))
    for path, node in optimizers:
        if not (model and any(flat.length_of(x) for states in flat.states_by_group(node) for x in states)):
            continue
        trained = [_trained(weights, entries, wrappers) for _, weights in state_dicts]
        # Live positions are the saved ones only while the model has the order and the shapes that it had.
        own = {x.tie: x.shape for x in entries.values() if x.is_parameter and not x.is_frozen}
        if _cut_up_moments(node, units, list(entries)) or (
            live and [*own.values()] in trained and _shape_as_live(node, live, model)
        ):
            _settle(checkpoint, dotted((*path, "state")), is_certain=True)
        elif any(flat.shape_by_order(node, shapes) for shapes in trained):
            _settle(checkpoint, dotted((*path, "state")), is_certain=False)


def _settle(checkpoint: Checkpoint, key: str, *, is_certain: bool) -> None:
    """Replace the reader's doubt about the shapes of the moments at `key`, if it had one."""
    others = [change for change in checkpoint.conversions if change.keys != (key,)]
    if len(others) < len(checkpoint.conversions):
        checkpoint.conversions[:] = others if is_certain else [*others, flat.doubt_of_order(key)]


def _refusal(cause: str, next_step: str, keys: list[str]) -> IncompatibleError:
    return IncompatibleError(cause, next_step, [Finding("flat-parameters", tuple(keys), cause)])


def _cut_up(
    node: dict[str, Any],
    keys: list[str],
    entries: dict[str, ExpectedEntry],
    layers: list[str],
    wrappers: Container[str],
) -> list[_Unit]:
    """Replace the flat parameters of a state dict. The units come in the order of `parameters()`."""
    by_layer = {without_segments(layer_of(key), wrappers): key for key in keys}
    rest = {key: value for key, value in node.items() if key not in by_layer.values()}
    saved = {without_segments(key, wrappers): key for key in rest}
    tied: dict[str, dict[Hashable, list[str]]] = {key: {} for key in keys}
    for key, entry in entries.items():
        unit = next((by_layer[layer] for layer in layers_above(key) if layer in by_layer), None)
        if unit and entry.is_parameter and key not in saved:
            tied[unit].setdefault(entry.tie, []).append(key)
    units: dict[str, _Unit] = {}
    values: dict[str, Any] = {}
    for key in keys:
        whole: StoredTensor = node[key]
        assert isinstance(whole.storage, flat.FlatStorage)
        ranks = whole.storage.ranks
        members = _members(key, [*tied[key].values()], entries, whole.numel, ranks)
        is_frozen = all(entries[member.keys[0]].is_frozen for member in members)
        units[key] = _Unit(members, _padded(whole.numel, ranks), is_frozen)
        for member in members:
            values |= dict.fromkeys(member.keys, _piece(whole, member))
    values |= {bare: rest.pop(key) for bare, key in saved.items() if bare in entries}
    node.clear()
    node.update({key: values[key] for key in entries if key in values} | rest)
    place = {layer: index for index, layer in reversed(list(enumerate(layers)))}
    return [units[by_layer[layer]] for layer in sorted(by_layer, key=lambda layer: place.get(layer, 0))]


def _members(
    key: str, parameters: list[list[str]], entries: dict[str, ExpectedEntry], length: int, ranks: int
) -> list[_Member]:
    shapes = [entries[keys[0]].shape or () for keys in parameters]

    def laid_out(alignment: int) -> tuple[tuple[int, ...], int]:
        starts, end = [], 0
        for shape in shapes:
            starts.append(start := _padded(end, alignment))
            end = start + math.prod(shape)
        return tuple(starts), end

    starts, total = laid_out(1)
    if total != length:
        fitting = {starts for starts, end in map(laid_out, _ALIGNMENTS) if _padded(end, ranks) == length}
        if len(fitting) != 1:
            cause = f"FSDP's {key} has {length:,} elements, and the model's parameters there have {total:,}"
            next_step = "Give the model that was trained, with the same sizes and tied weights."
            raise _refusal(cause, next_step, [key])
        starts = fitting.pop()
    return [*map(_Member, parameters, shapes, starts)]


def _padded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _piece(whole: StoredTensor, member: _Member) -> StoredTensor:
    """In a storage of its own, so that no output holds the padding or ties the members together."""
    size = whole.dtype.itemsize
    run = Run(whole.storage, member.start * size, math.prod(member.shape) * size)
    storage = JoinedStorage(run.length, lambda: [run], member.keys[0])
    return StoredTensor(whole.dtype, member.shape, storage, 0, contiguous_stride(member.shape))


def _cut_up_moments(optimizer: dict[Any, Any], units: list[_Unit], order: list[str]) -> bool:
    """Give each parameter its own state, if the optimizer's entries can only be for certain units."""
    groups = flat.states_by_group(optimizer)
    if (owners := _owners(groups, units)) is None:
        return False
    place, numbers = {key: index for index, key in enumerate(order)}, count()
    optimizer["state"].clear()
    for group, states, own in zip(optimizer["param_groups"], groups, owners, strict=True):
        pairs = [(member, state) for unit, state in zip(own, states, strict=True) for member in unit.members]
        pairs.sort(key=lambda pair: place[pair[0].keys[0]])
        group["params"] = [next(numbers) for _ in pairs]
        group["param_names"] = [member.keys[0] for member, _ in pairs]
        for number, (member, state) in zip(group["params"], pairs, strict=True):
            if state:
                optimizer["state"][number] = {name: _for(member, value) for name, value in state.items()}
    return True


def _owners(groups: list[list[dict[Any, Any]]], units: list[_Unit]) -> list[list[_Unit]] | None:
    if len(groups) == 1:
        for listed in (units, [unit for unit in units if not unit.is_frozen]):
            pairs = zip(groups[0], listed, strict=False)
            if len(listed) == len(groups[0]) and all(flat.length_of(s) in (None, u.length) for s, u in pairs):
                return [listed]
        return None
    # Which group has which unit is not saved, so no two groups may have units of one length.
    lengths = [[*map(flat.length_of, states)] for states in groups]
    owners = [[unit for unit in units if not unit.is_frozen and unit.length in each] for each in lengths]
    is_apart = sum(len(set(each)) for each in lengths) == len({x for each in lengths for x in each})
    return owners if is_apart and [[unit.length for unit in own] for own in owners] == lengths else None


def _for(member: _Member, value: Any) -> Any:
    if flat.is_saved_flat(value):
        return _piece(value, member)
    if isinstance(value, StoredTensor):  # A counter is stepped in place, so none may be shared.
        run = Run(value.storage, 0, value.storage.nbytes)
        return replace(value, storage=JoinedStorage(run.length, lambda: [run], value.storage.owner))
    return value


def _shape_as_live(optimizer: dict[Any, Any], live: OptimizerSpec, model: ModelSpec) -> bool:
    groups = flat.states_by_group(optimizer)
    if [*map(len, groups)] != [*map(len, live.groups)]:
        return False
    shapes = [model.entries[key].shape if key in model.entries else None for x in live.groups for key in x]
    states = (state for states in groups for state in states)
    pairs = [
        (state, shape or ()) for state, shape in zip(states, shapes, strict=True) if flat.length_of(state)
    ]
    if any(flat.length_of(state) != math.prod(shape) for state, shape in pairs):
        return False
    for state, shape in pairs:
        flat.give_shape(state, shape)
    return True


def _trained(
    weights: dict[str, Any], entries: dict[str, ExpectedEntry], wrappers: Container[str]
) -> list[Shape]:
    """The shapes of the saved tensors, without those that the model does not train, or has once already."""
    shapes: dict[Hashable, Shape] = {}
    for key, value in weights.items():
        entry = entries.get(without_segments(key, wrappers))
        if isinstance(value, Tensor) and not (entry and (entry.is_frozen or not entry.is_parameter)):
            shapes.setdefault(entry.tie if entry else value.identity, value.shape)
    return list(shapes.values())
