"""Recognises what DeepSpeed leaves that would pass for a model: a share, a rounded copy, placeholders."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.keys import join, layer_of, leaf_of
from ckptcompat.core.reports import Change
from ckptcompat.core.tree import Tensor
from ckptcompat.formats.cluster.deepspeed import model_parallelism

_CONVERTER = "Join the parts with the trainer's converter."
_WEIGHT = re.compile(r"(in_proj_)?weight(_v|_[ih]h.*)?")


def notes(root: Any, *names: str) -> list[Change]:
    """What a model file by itself lacks. `names` are those that it has, or was saved under."""
    match root:
        case {"module": None, "mp_world_size": _}:
            return [_part_of("pipeline")]
        case {"module": dict(), "mp_world_size": _, "num_experts": _}:
            return [_part_of("expert")]
        case {"module": dict(), "mp_world_size": int(size)} if size > 1:
            message = f"this is the share of one of {size} model-parallel ranks, not the whole model"
            return [conversions.PIECE.change(message, hint=_CONVERTER)]
        case _ if kind := model_parallelism([name for name in names if name.endswith("_states.pt")]):
            return [_part_of(kind)]
        case {"module": dict(weights), "param_shapes": [_, *_]} if is_rounded(weights):
            return [
                rounded_copy("Name the folder with the optimizer files of all ranks, to take the masters.")
            ]
        case {"module": dict(weights), "optimizer": {"fp32_groups_flat": _} | {"fp32_groups": _}}:
            return [rounded_copy("The masters are in the entry optimizer, unnamed.")] * is_rounded(weights)
    return []


def _part_of(kind: str) -> Change:
    message = f"this is only one part of a model that was saved under {kind} parallelism"
    return conversions.PIECE.change(message, hint=_CONVERTER)


def is_rounded(weights: Mapping[Any, Any]) -> bool:
    return any(
        isinstance(v, Tensor) and v.dtype.is_floating and v.dtype.itemsize < 4 for v in weights.values()
    )


def rounded_copy(hint: str) -> Change:
    return conversions.PIECE.change("these weights are a rounded copy of DeepSpeed's fp32 masters", hint=hint)


def placeholders(weights: Mapping[Any, Any]) -> Iterator[str]:
    """The weights of shape [0]. Biases, observers and dummies have that shape on purpose."""
    for key, value in weights.items():
        if _is_empty(value) and _WEIGHT.fullmatch(leaf_of(str(key))):
            # A norm that was pruned to nothing has empty statistics too.
            statistics = weights.get(join(layer_of(key), "running_mean"))
            if value.dtype.is_floating and not _is_empty(statistics):
                yield key


def _is_empty(value: Any) -> bool:
    """For ours or torch's, whose nested tensors have no shape."""
    return not getattr(value, "is_nested", False) and getattr(value, "shape", None) == (0,)
