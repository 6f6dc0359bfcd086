"""What `torch.distributed.checkpoint` notes in a safetensors header: where each tensor lies in the whole.

It notes the same for whole tensors, and never their whole shape. So the first rank's file looks whole.
"""

import re

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import JoinError
from ckptcompat.core.reports import Change, Layout
from ckptcompat.core.tree import Shape
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.pickles.storages import checked_sizes

OFFSETS_KEY = "DCP_SHARDING_INFO"
KEYS = OFFSETS_KEY, "DCP_VERSION"
LAYOUT = "safetensors shards of torch.distributed.checkpoint"
# What torch calls a file that it means to be whole.
WHOLE_NAME = re.compile(r"model-\d+-of-\d+\.safetensors")
_OVERWRITTEN = "Without save_distributed=True the ranks overwrote each other's files: save again with it."


def offsets_of(stored: Checkpoint) -> dict[str, Shape]:
    """Where each of a file's tensors starts."""
    with as_corruption("its list of chunks"):
        listed = _listed(stored)
        return {key: listed[key] for key in stored.root}


def refuse_later_rank(stored: Checkpoint) -> None:
    """Raise if a file that is read by itself holds a piece from the middle of a tensor."""
    if OFFSETS_KEY not in stored.annotations:
        return
    with as_corruption("its list of chunks"):
        listed = _listed(stored)
    for key, offsets in listed.items():
        if any(offsets):
            raise JoinError(
                f"this is one rank's shard: it holds only the part of {key} from {list(offsets)} on",
                "Put the files of all ranks into one folder, under the names that torch gave them "
                f"(shard-00001-model-...), and name that folder. {_OVERWRITTEN}",
                Layout(LAYOUT),
            )


def refuse_overwritten(whole: Checkpoint, total_size: object) -> None:
    """Raise if the files of torch's own index hold less than the `total_size` that its ranks wrote."""
    held = sum(getattr(tensor, "nbytes", 0) for tensor in whole.root.values())
    if isinstance(total_size, int) and held < total_size:
        cause = f"it holds one rank's shard: {held:,} of the {total_size:,} bytes that its index counts"
        raise JoinError(cause, _OVERWRITTEN, Layout(LAYOUT))


def first_rank_doubt() -> Change:
    return conversions.PIECE.change(
        "this may be only the first rank's shard, which torch marks as it marks whole tensors. "
        "If several ranks saved it, name the folder with all their shard-* files. A model's shapes decide it"
    )


def _listed(stored: Checkpoint) -> dict[str, Shape]:
    entries = parse_json(stored.annotations[OFFSETS_KEY].encode())
    return {key: checked_sizes(entry["saved_offsets"]) for key, entry in entries.items()}
