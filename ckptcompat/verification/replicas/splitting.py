"""Faults of where the batch lies, found by running parts of it on one device.

`scatter` splits every input, and `gather` joins every output, along one and the same dimension.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel.scatter_gather import scatter_kwargs

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.arguments import ModelInput, Tensors
from ckptcompat.verification.closeness import beyond_tolerance
from ckptcompat.verification.passes import MODEL_ERRORS, forward
from ckptcompat.verification.replicas import gathering
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult


def misplaced_batch(runs: ReplicaRuns, whole: RunResult) -> Finding | None:
    """A finding if the input, a part of it, or an output does not have the batch where it is taken to be."""
    if whole.error:
        return None
    chunks = _chunks(runs)
    parts = _outputs(runs, chunks) if chunks else None
    if not (parts and _give_the_whole(runs, parts, whole)):
        found = (
            _other_dimension(runs, whole) or _listed_rows(runs, parts) or _shared_input(runs, whole, parts)
        )
        if found:
            return found
    return _unbatched_output(runs, whole, chunks, parts) if parts else None


def _chunks(runs: ReplicaRuns) -> list[ModelInput]:
    """What `scatter` gives the replicas, or nothing if it raises."""
    targets = [runs.devices.indices[0]] * len(runs.devices.indices)
    try:
        args, kwargs = scatter_kwargs(runs.arguments.args, runs.arguments.kwargs, targets, runs.dim)
    except MODEL_ERRORS:
        return []
    return list(map(ModelInput, args, kwargs))


def _outputs(runs: ReplicaRuns, parts: list[ModelInput]) -> list[Tensors] | None:
    """The outputs for each part on one device, or None if one raises."""
    try:
        return [forward(runs.fresh(False), part, "none", runs.devices.first).outputs for part in parts]
    except MODEL_ERRORS:
        return None


def _splits(runs: ReplicaRuns, whole: RunResult, dim: int) -> bool:
    """Whether halving the inputs that are as long as the first in `dim` gives the outputs of the whole."""
    rows = runs.arguments.rows(dim)
    if rows < 2:
        return False
    halves = [runs.arguments.take(list(half), dim) for half in (range(rows // 2), range(rows // 2, rows))]
    parts = _outputs(runs, halves)
    return parts is not None and _give_the_whole(runs, parts, whole)


def _give_the_whole(runs: ReplicaRuns, parts: list[Tensors], whole: RunResult) -> bool:
    with runs.devices.paused():
        batched = {name: output for name, output in whole.outputs.items() if output.numel() > 1}
        return bool(batched) and all(
            any(not beyond_tolerance({name: joined}, {name: output}) for joined in _joinings(parts, name))
            for name, output in batched.items()
        )


def _joinings(parts: list[Tensors], name: str) -> Iterator[torch.Tensor]:
    if all(name in part for part in parts):
        tensors = [part[name] for part in parts]
        for dim in range(min(tensor.dim() for tensor in tensors)):
            if len({(tensor.shape[:dim], tensor.shape[dim + 1 :]) for tensor in tensors}) == 1:
                yield torch.cat(tensors, dim)


def _other_dimension(runs: ReplicaRuns, whole: RunResult) -> Finding | None:
    other = next((dim for dim in (0, 1) if dim != runs.dim and _splits(runs, whole, dim)), None)
    if other is None or _splits(runs, whole, runs.dim):
        return None
    layers = [
        name or type(layer).__name__
        for name, layer in whole.model.named_modules()
        if getattr(layer, "batch_first", None) is (other == 0)
    ]
    message = (
        f"splitting dimension {runs.dim} changes the result and splitting dimension {other} does not, "
        f"so the batch lies in dimension {other}" + (f" (see {summarize_keys(layers)})" if layers else "")
    )
    fix = f"Use DataParallel(model, dim={other}) and {spell(batch_dim=other)}, or change batch_first."
    return Finding("wrong-batch-dimension", tuple(layers or ["input"]), message, fix=fix)


def _listed_rows(runs: ReplicaRuns, parts: list[Tensors] | None) -> Finding | None:
    """A finding if the model takes a part of a list, as of images, but no part of the tensors in it."""
    lists = [name for name, value in runs.arguments.by_name.items() if isinstance(value, list) and value[1:]]
    if parts or not lists:
        return None

    def shortened(name: str, value: Any) -> Any:
        return value[:-1] if name in lists else value

    if not _outputs(runs, [runs.arguments.map_values(shortened)]):
        return None
    message = (
        f"{summarize_keys(lists)} is a list, which scatter does not split: it cuts each tensor in it along "
        f"dimension {runs.dim}, and the model raises on those pieces"
    )
    fix = "Stack the list into one tensor, padded if need be; or use DistributedDataParallel."
    return Finding("input-not-batched", tuple(lists), message, fix=fix)


def _shared_input(runs: ReplicaRuns, whole: RunResult, parts: list[Tensors] | None) -> Finding | None:
    """A finding if the batch does split once the inputs of another length, such as a mask, are left whole."""
    rows, dim = runs.arguments.rows(runs.dim), runs.dim
    names = [name for name, t in runs.arguments.tensors.items() if t.shape[dim : dim + 1] != (rows,)]
    if not names or not _splits(runs, whole, dim):
        return None
    message = f"{summarize_keys(names)} is the same for all rows, but scatter splits every tensor it is given"
    fix = f"Repeat it for each row along dimension {dim}, or keep it in a buffer of the model."
    return Finding("input-not-batched", tuple(names), message, fix=fix)


def _unbatched_output(
    runs: ReplicaRuns, whole: RunResult, chunks: list[ModelInput], parts: list[Tensors]
) -> Finding | None:
    """The outputs whose shapes in the chunks do not add up to that of the whole, if for one cause."""
    rows = [runs.arguments.rows(runs.dim), *(chunk.rows(runs.dim) for chunk in chunks)]
    lacking = [name for name in whole.outputs if not any(name in part for part in parts)]
    if (path := _list_of_rows(lacking, rows[0])) is not None:
        message = (
            f"{path} has an item for each row, and gather pairs the replicas' items rather than chain them"
        )
        return Finding("output-keys-differ", (path,), message, fix=gathering.STACK_ROWS)
    found = [
        finding
        for name, output in whole.outputs.items()
        if output.numel() > 1 and all(name in part for part in parts)
        if (
            finding := _misshapen(name, [output.shape, *(part[name].shape for part in parts)], rows, runs.dim)
        )
    ]
    if not found:
        return None
    first, *alike = (finding for finding in found if finding.fix == found[0].fix)
    others = tuple(name for finding in alike for name in finding.names)
    also = f"; so it is with {summarize_keys(others)}" if others else ""
    return replace(first, names=first.names + others, message=first.message + also)


def _list_of_rows(lacking: list[str], rows: int) -> str | None:
    """The path of the list whose last row's item is among the outputs that no chunk gives."""
    for name in lacking:
        steps = name.split(".")
        if str(rows - 1) in steps:
            return ".".join(steps[: steps.index(str(rows - 1))])
    return None


def _misshapen(name: str, shapes: list[torch.Size], rows: list[int], dim: int) -> Finding | None:
    """`shapes` and `rows` are those of the whole batch, and then of each chunk."""
    if len({len(shape) for shape in shapes}) > 1:
        return gathering.unjoinable(name, shapes, dim)
    sizes = list(zip(*shapes, strict=True))
    growing = [d for d, (size, *parts) in enumerate(sizes) if size == sum(parts)]
    varying = [d for d, size in enumerate(sizes) if len(set(size)) > 1]
    if growing == varying == [dim]:
        return None
    seen = f"{list(shapes[0])} for {rows[0]} rows and {list(shapes[1])} for {rows[1]}"
    if dim in growing and len(growing) > 1:
        message = f"{name} pairs each row with every other ({seen}), and a replica has only some of the rows"
        fix = "Return what each row gives, such as its embedding, and pair the rows outside DataParallel."
        return Finding("output-not-gatherable", (name,), message, fix=fix)
    if len(growing) == 1 and growing == varying:
        message = (
            f"{name} is gathered along dimension {dim}, but has its batch in dimension {growing[0]} ({seen})"
        )
        fix = f"Return it with .transpose({dim}, {growing[0]}), and turn it back outside DataParallel."
        return Finding("output-not-batched", (name,), message, fix=fix)
    if not varying:
        message = f"{name} has no batch dimension ({seen}), so it comes back once for each replica"
        fix = f"Leave it out of the output, or expand it to the rows along dimension {dim}."
        return Finding("output-not-batched", (name,), message, fix=fix)
    return None if varying == [dim] else gathering.unjoinable(name, shapes, dim)
