"""Refuses one rank's share of a flattened model, which would otherwise pass for the whole."""

import re
from typing import Any

from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.flat import is_saved_flat
from ckptcompat.core.tree import containers

_ZERO_KEYS = frozenset({"fp32_flat_groups", "single_partition_of_fp32_groups", "fp32_groups_flat_partition"})
_FSDP_KEY = re.compile(r"(^|\.)(_flat_param|flat_param_\d+|_fsdp_wrapped_module\.flat_param)$")


class ShareError(UnreadableError):
    """A file holds one rank's share. With those of the other ranks it may still be joined."""


def fsdp_refusal() -> ShareError:
    return ShareError(
        "this is one rank's shard from FSDP, which lacks the layout of the whole model",
        "Copy the files of all ranks into one folder as rank_0.pt, rank_1.pt and so on, and name that. "
        "Or save a full state dict, or save with torch.distributed.checkpoint.",
    )


def refuse_if_partial(root: Any) -> None:
    """Raise if a tree that was read is one rank's share of a flattened model."""
    for path, node in containers(root):
        if isinstance(node, dict) and len(path) < 3:
            _refuse_zero(node)
            flat = (key for key in node if isinstance(key, str) and "flat_param" in key)
            if any(_FSDP_KEY.search(key) and not is_saved_flat(node[key]) for key in flat):
                raise fsdp_refusal()


def _refuse_zero(node: dict[Any, Any]) -> None:
    match node:
        case {"param_shapes": _, "module": dict(weights)}:
            is_share = any(getattr(tensor, "shape", None) == (0,) for tensor in weights.values())
        case _:
            is_share = not _ZERO_KEYS.isdisjoint(node)
    if is_share:
        raise UnreadableError(
            "this is one rank's share of a DeepSpeed ZeRO checkpoint",
            "Name the folder that holds the files of all ranks.",
        )
