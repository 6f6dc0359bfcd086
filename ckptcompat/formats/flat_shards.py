"""Refuses one rank's share of a flattened model, which would otherwise pass for the whole."""

import re
from typing import Any

from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.flat import is_saved_flat
from ckptcompat.core.tree import containers
from ckptcompat.formats.cluster.deepspeed import pieces

_FSDP_KEY = re.compile(r"(^|\.)(_flat_param|flat_param_\d+|_fsdp_wrapped_module\.flat_param)$")


class ShareError(UnreadableError):
    """A file holds one rank's share. With those of the other ranks it may still be joined."""


def fsdp_refusal() -> ShareError:
    return ShareError(
        "this is one rank's shard from FSDP, which lacks the layout of the whole model",
        "Put the files of all ranks in one folder, each with its rank in its name, and name that folder. "
        "Or save a full state dict, or save with torch.distributed.checkpoint.",
    )


def refuse_if_partial(root: Any) -> None:
    """Raise if a tree that was read is one rank's share of a flattened model."""
    for path, node in containers(root):
        if isinstance(node, dict) and len(path) < 3:
            pieces.refuse_share(node)
            flat = (key for key in node if isinstance(key, str) and "flat_param" in key)
            if any(_FSDP_KEY.search(key) and not is_saved_flat(node[key]) for key in flat):
                raise fsdp_refusal()
