"""Gives names and shapes to what FSDP saved flat, by the model and by the live optimizer."""

import math
from collections.abc import Container, Hashable
from dataclasses import replace
from itertools import count
from typing import Any

from ckptcompat.core import conversions, flat
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Finding
from ckptcompat.core.runs import JoinedStorage, Run
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import OptimizerSpec
from ckptcompat.core.tree import Shape, StoredTensor, Tensor
from ckptcompat.engine.flat_units import BareModel, Member, Unit, padded


def unflatten(
    checkpoint: Checkpoint,
    state_dicts: list[DictAt],
    optimizers: list[DictAt],
    spec: ModelSpec | None,
    live: OptimizerSpec | None,
    wrappers: Container[str],
) -> None:
    """Change these parts of the checkpoint in place, and bring its conversions up to date."""
    model = BareModel(spec, wrappers) if spec else None
    units: list[Unit] = []
    for path, node in state_dicts:
        named = (key for key in node if leaf_of(key) == flat.FLAT_KEY)
        if keys := [key for key in named if flat.is_saved_flat(node[key])]:
            if not model:
                cause = "FSDP saved its parameters flat, without their names and shapes"
                raise _refusal(cause, f"Give the model that was trained, with {spell('model')}.", keys)
            units = _cut_up(node, keys, model)
            message = "cut FSDP's flat parameters up in the model's order, which the files cannot confirm"
            checkpoint.conversions.append(conversions.RANKS.change(message, dotted(path)))
        elif model and not units:
            units = _units_shown(node, model)
    for path, node in optimizers:
        if not (model and any(flat.length_of(x) for states in flat.states_by_group(node) for x in states)):
            continue
        trained = [_trained(weights, model) for _, weights in state_dicts]
        # Live positions are the saved ones only while the model has the order and the shapes that it had.
        own = {x.tie: x.shape for x in model.entries.values() if x.is_parameter and not x.is_frozen}
        if _cut_up_moments(node, units, list(model.entries)) or (
            live and [*own.values()] in trained and _shape_as_live(node, live, model.spec)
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


def _cut_up(node: dict[str, Any], keys: list[str], model: BareModel) -> list[Unit]:
    """Replace the flat parameters of a state dict, and return their units."""
    by_layer = {model.bare(layer_of(key)): key for key in keys}
    replaced = set(by_layer.values())
    rest = {key: value for key, value in node.items() if key not in replaced}
    saved = {model.bare(key): key for key in rest}
    units = []
    values: dict[str, Any] = {}
    for layer, plain in model.units(by_layer, ignored=saved).items():
        whole = node[key := by_layer[layer]]
        if not (unit := plain.aligned(whole.numel, whole.storage.ranks)):
            cause = f"FSDP's {key} has {whole.numel:,} elements, and the model has {plain.length:,} there"
            raise _refusal(cause, "Give the model that was trained, with the same sizes and ties.", [key])
        units.append(unit)
        for member in unit.members:
            values |= dict.fromkeys(member.keys, member.cut_from(whole))
    values |= {bare: rest.pop(key) for bare, key in saved.items() if bare in model.entries}
    node.clear()
    node.update({key: values[key] for key in model.entries if key in values} | rest)
    return units


def _units_shown(weights: dict[str, Any], model: BareModel) -> list[Unit]:
    """The units behind weights that are saved by name, if those are the model's, in its order."""
    if not (wrapped := flat.wrapped_layers(weights)):
        return []
    own = {key: entry.shape for key, entry in model.entries.items() if entry.is_parameter}
    saved = [(model.bare(key), getattr(value, "shape", None)) for key, value in weights.items()]
    if [pair for pair in saved if pair[0] in own] != [*own.items()]:
        return []
    return [unit for unit in model.units(wrapped).values() if unit.members]


def _cut_up_moments(optimizer: dict[Any, Any], units: list[Unit], order: list[str]) -> bool:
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


def _owners(groups: list[list[dict[Any, Any]]], units: list[Unit]) -> list[list[Unit]] | None:
    storages = (v.storage for x in groups for state in x for v in state.values() if flat.is_saved_flat(v))
    ranks = next(storage.ranks for storage in storages if isinstance(storage, flat.FlatStorage))
    lengths = [[*map(flat.length_of, states)] for states in groups]
    trained = [unit for unit in units if not unit.is_frozen]

    def fits(own: list[Unit], saved: list[int | None]) -> bool:
        pairs = zip(own, saved, strict=False)
        return len(own) == len(saved) and all(n in (None, padded(unit.length, ranks)) for unit, n in pairs)

    if len(groups) == 1:
        return next(([listed] for listed in (units, trained) if fits(listed, lengths[0])), None)
    # Which group has which unit is not saved, so no two groups may have units of one length.
    owners = [[unit for unit in trained if padded(unit.length, ranks) in each] for each in map(set, lengths)]
    is_apart = sum(len(set(each)) for each in lengths) == len({x for each in lengths for x in each})
    return owners if is_apart and all(map(fits, owners, lengths)) else None


def _for(member: Member, value: Any) -> Any:
    if flat.is_saved_flat(value):
        return member.cut_from(value)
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


def _trained(weights: dict[str, Any], model: BareModel) -> list[Shape]:
    """The shapes of the saved tensors, without those that the model does not train, or has once already."""
    shapes: dict[Hashable, Shape] = {}
    for key, value in weights.items():
        entry = model.entries.get(model.bare(key))
        if isinstance(value, Tensor) and not (entry and (entry.is_frozen or not entry.is_parameter)):
            shapes.setdefault(entry.tie if entry else value.identity, value.shape)
    return list(shapes.values())
