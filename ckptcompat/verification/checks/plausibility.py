"""Remarks on finite weights that no training gives. Dead channels and zeroed layers are sound, and pass."""

from collections.abc import Iterator

import torch
from torch import nn

from ckptcompat.core.keys import join
from ckptcompat.core.text import summarize_keys
from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.report_builder import ReportBuilder

# Far above any trained weight. Bytes that are misread, or were never set, soon exceed it.
_HUGE = 1e12
# An embedding with fewer rows may well be one of types or positions that starts at zero.
_LEAST_ROWS = 64
_MOST_ZERO_ROWS = 0.9


def check(model: nn.Module, report: ReportBuilder) -> None:
    found: dict[str, list[str]] = {}
    with torch.no_grad():
        for name, fault in (*_statistics(model), *_magnitudes(model), *_vocabulary(model)):
            found.setdefault(fault, []).append(name)
    for fault, names in found.items():
        fix = (
            "Training hardly gives that. Check how the file was written, and compare it with an earlier one."
        )
        report.warn("implausible-weight", names, f"{fault}: {summarize_keys(names)}", fix=fix)


def _statistics(model: nn.Module) -> Iterator[tuple[str, str]]:
    for path, layer in model.named_modules():
        buffers = {name: value for name, value in layer.named_buffers(recurse=False) if _has_values(value)}
        mean, variance, batches = map(buffers.get, ("running_mean", "running_var", "num_batches_tracked"))
        if mean is None or variance is None:
            continue
        is_trained = batches is not None and bool((batches > 0).all()) and getattr(layer, "momentum", 1) != 0
        if not variance.any():
            yield join(path, "running_var"), "the variance is zero in every channel"
        elif is_trained and not mean.any() and bool((variance == 1).all()):
            yield join(path, "running_var"), "the statistics are as built, although batches were counted"
        if batches is not None and bool((batches < 0).any()):
            yield join(path, "num_batches_tracked"), "the count of batches is negative"


def _magnitudes(model: nn.Module) -> Iterator[tuple[str, str]]:
    matrices, are_all_zero = [], True
    for name, parameter in model.named_parameters():
        if not (_has_values(parameter) and parameter.is_floating_point() and parameter.element_size() > 1):
            continue
        lowest, highest = map(float, parameter.aminmax())
        if max(-lowest, highest) > _HUGE:
            sizes = parameter.abs()
            # A mask repeats one value.
            if len(sizes[(sizes > _HUGE) & sizes.isfinite()].unique()) > 1:
                yield name, f"there are values beyond {_HUGE:.0e}"
        if parameter.dim() > 1:
            matrices.append(name)
            are_all_zero &= lowest == highest == 0
    if are_all_zero and len(matrices) > 1:
        yield from ((name, "every matrix of the model is zero") for name in matrices)


def _vocabulary(model: nn.Module) -> Iterator[tuple[str, str]]:
    tables = {
        join(path, "weight"): layer.weight
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and _has_values(layer.weight)
    }
    # Only the largest, since the others may be biases or positions that start at zero.
    if name := max(tables, key=lambda name: tables[name].numel(), default=None):
        table = tables[name]
        is_vocabulary = table.dim() == 2 and len(table) >= _LEAST_ROWS and table.shape[1] > 1
        if is_vocabulary and int(table.any(1).sum()) < (1 - _MOST_ZERO_ROWS) * len(table):
            yield name, "nearly every row of the largest embedding is zero"


def _has_values(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not (is_lazy(tensor) or tensor.is_meta) and tensor.numel() > 0
