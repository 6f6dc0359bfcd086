"""Reads what `ds_to_universal` wrote: a folder for each parameter, with its master and its moments."""

import math
from typing import Any

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import JoinError, damaged
from ckptcompat.core.reports import Layout
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import Shape, StoredTensor
from ckptcompat.files.inputs import names_in, path_inside
from ckptcompat.formats import ranks
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.deepspeed import optimizer, rounding
from ckptcompat.formats.cluster.deepspeed.model_file import stored_shapes
from ckptcompat.formats.cluster.deepspeed.partitioned import frozen_parameters
from ckptcompat.formats.cluster.deepspeed.shares import (
    optimizer_of,
    read_model_file,
    read_model_files,
    step_of,
)
from ckptcompat.formats.cluster.deepspeed.tags import Tag

_MOMENTS = "exp_avg", "exp_avg_sq"
_COMMON = "zero/optimizer_state.pt"


def join(candidate: Candidate, tag: Tag) -> Checkpoint:
    def read(name: str) -> Any:
        names.update((file := ranks.read_file(candidate, tag.folder, name)).names)
        return file.root

    names: set[str] = set()
    by_rank = tag.files_of("model")
    model = read_model_file(candidate, tag, *list(by_rank.values())[:1])
    layout = Layout("DeepSpeed universal", int(model.saved["dp_world_size"]))
    fragments: list[dict[str, StoredTensor]] = []
    if by_rank and (0 not in by_rank or model.saved.get("frozen_param_shapes")):
        model, fragments = read_model_files(candidate, tag, layout)
    shapes = stored_shapes(model, model.saved.get("param_shapes"))
    counters, groups = optimizer_of(read(_COMMON), len(shapes))
    # A tied name and a frozen parameter have folders too, but filled from the rounded weights.
    folders = {model.key_of(name): name for table in model.saved["param_shapes"] for name in table}
    masters: dict[str, StoredTensor] = {}
    states: optimizer.States = {}
    for index, table in enumerate(shapes):
        for key, shape in table.items():
            folder = f"zero/{folders[key]}"
            masters[key] = _tensor(read(f"{folder}/fp32.pt"), key, shape)
            present = names_in(path) if (path := path_inside(tag.folder, folder)) else []
            if groups and any(f"{moment}.pt" in present for moment in _MOMENTS):
                step = read(f"{folder}/step.pt") if "step.pt" in present else counters[index].get("step")
                states[key] = {} if step_of(step) is None else {"step": step}
                states[key] |= {name: _tensor(read(f"{folder}/{name}.pt"), key, shape) for name in _MOMENTS}

    found = rounding.compare(masters, model.weights)
    if found.rejects(list(found.sampled)) or (found.differing and model.option("round_robin_gradients")):
        raise JoinError(
            f"its masters are not the weights in its model file: {summarize_keys(found.differing)}",
            "ds_to_universal mixes them up under round_robin_gradients. Name the checkpoint that it read.",
            layout,
        )
    weights, notes = model.whole_weights(masters | frozen_parameters(model, fragments), bool(by_rank))
    state = None
    if len(states) < len(masters) or not groups:
        lacking = summarize_keys(key for key in masters if key not in states)
        notes.append(optimizer.left_out(f"it has no moments of {lacking}"))
    else:
        state = optimizer.by_parameter(
            model, groups, shapes, states, 1 if by_rank else layout.world_size or 1
        )
    message = f"gathered the fp32 masters of the universal checkpoint {tag.folder.name}"
    whole = model.joined(layout, message, weights, state, [*found.notes(), *notes])
    whole.names |= names
    return whole


def _tensor(root: Any, key: str, shape: Shape) -> StoredTensor:
    tensor = root["param"] if isinstance(root, dict) else root
    if isinstance(tensor, StoredTensor) and tensor.shape == (math.prod(shape),):  # From stage 3.
        tensor = tensor.reshaped(shape)
    if not (isinstance(tensor, StoredTensor) and tensor.shape == shape):
        raise damaged(f"a file of {key} does not have the shape that the model file gives it")
    tensor.storage.owner = key
    return tensor
