"""Joins the shares of ZeRO's stages 1 to 3."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import JoinError
from ckptcompat.core.optimizer_kinds import SCALAR_STATE
from ckptcompat.core.reports import Change, Layout
from ckptcompat.core.text import count
from ckptcompat.core.tree import StoredTensor
from ckptcompat.formats import ranks
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.deepspeed import optimizer
from ckptcompat.formats.cluster.deepspeed.flat_buffers import (
    DoesNotFit,
    cut_end_to_end,
    cut_interleaved,
    share_of,
)
from ckptcompat.formats.cluster.deepspeed.model_file import ModelFile, Shapes, stored_shapes
from ckptcompat.formats.cluster.deepspeed.shares import Shares, read_model_file, read_model_files, step_of
from ckptcompat.formats.cluster.deepspeed.tags import MODEL_FILE, Tag
from ckptcompat.formats.pickles.storages import is_size

# Cuts the parameters of one flat buffer out of what each rank has of it.
_Cutter = Callable[[list[StoredTensor]], dict[str, StoredTensor]]
# Under stage 3 each of them costs a read on every rank.
_MOST_WITNESSES = 8


def join(candidate: Candidate, tag: Tag) -> Checkpoint:
    shares = Shares(candidate, tag)
    layout, world_size = shares.layout, len(shares.by_rank)
    if shares.stage == 3:
        model, fragments = read_model_files(candidate, tag, layout)
    else:
        model, fragments = read_model_file(candidate, tag), []
    # Up to 0.5.10 the optimizer file had the list.
    shapes = _per_buffer(
        stored_shapes(model, model.saved.get("param_shapes") or shares.first.get("param_shapes")), shares
    )
    cutters = _cutters(shapes, shares)
    masters: dict[str, StoredTensor] = {}
    try:
        for index, cut in enumerate(cutters):
            masters |= cut([share.masters[index] for share in shares.by_rank])
        frozen = frozen_parameters(model, fragments)
    except DoesNotFit as misfit:
        raise _misfit(layout, misfit, tag) from None
    doubts = _compare(masters, model, shares)
    weights, notes = model.whole_weights(masters | frozen, is_partitioned=shares.stage == 3)

    state = None
    if isinstance(states := _states(cutters, shares), str):
        notes.append(optimizer.left_out(states))
    else:
        shuffled_over = 1 if shares.stage == 3 else world_size
        state = optimizer.by_parameter(model, shares.by_rank[0].groups, shapes, states, shuffled_over)
    message = f"joined the fp32 masters that {count(world_size, 'rank')} saved in {tag.folder.name}"
    whole = model.joined(layout, f"{message} under ZeRO stage {shares.stage}", weights, state, doubts + notes)
    if (saved := shares.first["optimizer_state_dict"]).get("dynamic_loss_scale"):
        whole.root.setdefault("loss_scaler", saved.get("loss_scaler"))
    whole.names |= shares.names
    return whole


def frozen_parameters(model: ModelFile, fragments: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    frozen: dict[str, StoredTensor] = {}
    for name, shape in model.shapes(model.saved.get("frozen_param_shapes") if fragments else None).items():
        frozen |= cut_interleaved([own[name] for own in fragments], {name: shape})
    return frozen


def _per_buffer(shapes: list[Shapes], shares: Shares) -> list[Shapes]:
    """Up to 0.4.5 one list served all buffers, which shows their contents only if they make one group."""
    first = shares.by_rank[0]
    if len(shapes) == len(first.masters):
        return shapes
    if not (len(shapes) == len(first.groups) == 1 and shares.stage == 3):
        raise JoinError(
            f"it lists parameters for {len(shapes)} of its {len(first.masters)} flat buffers",
            "If its files are of one save, resume it under the DeepSpeed that wrote it, and save again.",
            shares.layout,
        )
    split: list[Shapes] = [{} for _ in first.masters]
    index = filled = 0
    for name, shape in shapes[0].items():
        if filled >= first.masters[index].numel and index + 1 < len(split):
            index, filled = index + 1, 0
        split[index][name] = shape
        filled += share_of(shape, len(shares.by_rank))
    return split


def _cutters(shapes: list[Shapes], shares: Shares) -> list[_Cutter]:
    if shares.stage == 3:
        return [partial(cut_interleaved, shapes=table) for table in shapes]
    gaps = shares.first["optimizer_state_dict"].get("param_alignment_paddings") or [()] * len(shapes)
    if not all(is_size(gap) for own in gaps for gap in own):
        raise ValueError
    return [partial(cut_end_to_end, shapes=table, gaps=own) for table, own in zip(shapes, gaps, strict=True)]


def _misfit(layout: Layout, misfit: DoesNotFit, tag: Tag) -> JoinError:
    if "offloaded_tensors" in tag.names:
        return JoinError(
            "its masters were offloaded to NVMe, in files that only the engine can place",
            "Resume it under DeepSpeed, and call the engine's save_16bit_model.",
            layout,
        )
    if misfit.ranks:
        return ranks.stranger(layout, misfit.ranks, "its share has another size or type")
    cause = "its optimizer files do not hold the parameters that its model file lists"
    return JoinError(cause, ranks.MIXED_SAVES, layout)


def _compare(masters: dict[str, StoredTensor], model: ModelFile, shares: Shares) -> list[Change]:
    if not any(getattr(model.weights.get(name), "numel", 0) > 1 for name in masters):
        return []  # Stage 3 released them all, so NumPy need not be imported.
    from ckptcompat.formats.cluster.deepspeed import rounding

    if shares.stage == 3:  # Small parameters stay whole.
        kept = (
            name for name, master in masters.items() if rounding.is_witness(model.weights.get(name), master)
        )
        largest = sorted(kept, key=lambda name: -masters[name].numel)[:_MOST_WITNESSES]
        masters = {name: masters[name] for name in largest}
    found = rounding.compare(masters, model.weights)
    storages = [[flat.storage for flat in share.masters] for share in shares.by_rank]
    if len(odd := [rank for rank, own in enumerate(storages) if found.rejects(own)]) == len(storages):
        name = MODEL_FILE if shares.stage < 3 else "its model file"
        raise JoinError(
            f"its fp32 masters are not the weights in {name}: it mixes saves, or those were edited",
            "Copy the folder again." + f" Or name {name}, to take its weights." * (shares.stage < 3),
            shares.layout,
        )
    if odd:
        raise ranks.stranger(shares.layout, odd, "its masters do not round to the weights in the model file")
    return list(found.notes())


def _states(cutters: list[_Cutter], shares: Shares) -> optimizer.States | str:
    """The state of each parameter, or why it cannot be had."""
    first = shares.by_rank[0]
    if not first.groups or any(len(share.states) != len(cutters) for share in shares.by_rank):
        return "its groups are not those of the masters"
    if any(group.get("use_muon") for group in first.groups):
        return "Muon's momentum does not lie as the masters do"
    states: optimizer.States = {}
    for index, cut in enumerate(cutters):
        own = [share.states[index] for share in shares.by_rank]
        if len(own[0]) > optimizer.MOST_ENTRIES or any(state.keys() != own[0].keys() for state in own):
            return "the ranks keep different entries"
        counters, moments = {}, {}
        for key in own[0]:
            values = [state[key] for state in own]
            if _is_one_number(key, values):
                counters[key] = values[0]
            elif (parts := _moments(cut, values)) is not None:
                moments[key] = parts
            else:
                return f"{str(key)[:50]} has no value for each element, as in an 8-bit or factored optimizer"
        for name in next(iter(moments.values()), ()):
            states[name] = counters | {key: parts[name] for key, parts in moments.items()}
    return states


def _is_one_number(key: Any, values: list[Any]) -> bool:
    is_single = all(not getattr(value, "shape", ()) or key in SCALAR_STATE for value in values)
    numbers = [step_of(value) for value in values] if is_single else []
    is_number = all(
        number is not None or value is None for number, value in zip(numbers, values, strict=False)
    )
    return (
        is_single
        and is_number
        and not isinstance(numbers[0], list)
        and numbers.count(numbers[0]) == len(numbers)
    )


def _moments(cut: _Cutter, values: list[Any]) -> dict[str, StoredTensor] | None:
    if all(isinstance(x, StoredTensor) and x.dtype.is_floating and len(x.shape) == 1 for x in values):
        try:
            return cut(values)
        except DoesNotFit:
            pass
    return None
