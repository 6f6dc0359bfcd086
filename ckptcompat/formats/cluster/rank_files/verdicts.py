"""Judges where ranks differ: a sign of a mixed folder or of a model that was cut up, or each rank's own."""

import re
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.errors import JoinError
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Layout
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.tree import Tensor, TreePath
from ckptcompat.formats import ranks
from ckptcompat.formats.cluster.rank_files import architectures, contents, likeness
from ckptcompat.formats.cluster.rank_files.gathering import ABSENT, Dissent, Gathering
from ckptcompat.formats.pickles.shares import Share

_COUNTER = re.compile(r"(?i)((global|completed|current|num|train)_?)?(step|epoch|iter|iteration|update)s?")
_SCHEDULER_COUNTERS = "last_epoch", "_step_count"
_PARAMETER = re.compile(r"(.*_)?(weight|bias)(_[a-z]+[0-9]*){0,3}")

_BUFFERS = conversions.RANKS, "kept rank 0's buffers, which differ between ranks, as DDP would"
_OWN = conversions.LEFT_OUT, "kept only rank 0's copy of values that each rank has its own of"
_PIECES = conversions.PIECE, "kept rank 0's of tensors that differ between ranks, which may be only its share"


def judge(gathering: Gathering, layout: Layout, world_size: int) -> list[Change]:
    """Raise unless every difference is one that a sound checkpoint has. Ask before its shares are filled."""
    root, log = gathering.root, conversions.ConversionLog()
    weights = dict(contents.weights_in(root))
    optimizers = [path for path, _ in find_parts(root).optimizers]
    is_sharded = bool(contents.shares_in(root))
    foreign: dict[TreePath, Dissent] = {}
    unmarked: dict[TreePath, Dissent] = {}
    for path, dissent in gathering.dissents.items():
        first, holder = dissent.first, weights.get(path[:-1])
        if _is_counter(path, dissent, is_sharded):
            raise ranks.stranger(layout, dissent.outvoted(world_size), f"{dotted(path)} shows another step")
        if holder is not None and _is_weight(path[-1], dissent, holder):
            unmarked[path] = dissent
        elif (
            any(path[: len(at)] == at for at in optimizers)
            or (path and isinstance(path[-1], tuple))  # The box of a replica.
            or path in weights
            or contents.shares_in([first, dissent.other])
        ):
            foreign[path] = dissent
        elif holder is not None:
            log.note(*_BUFFERS, path)
        else:
            is_piece = any(t.numel > 1 for t in contents.floats_in({0: first, 1: dissent.other}).values())
            log.note(*(_PIECES if is_piece else _OWN), path[:2])  # A random state has hundreds of parts.
    if unmarked:
        raise _unmarked(unmarked, layout, world_size)
    for path, dissent in foreign.items():
        if path and isinstance(path[-1], tuple):
            raise ranks.stranger(layout, dissent.ranks, f"{dotted(path[:-1])} is not as its replica has it")
        raise ranks.stranger(
            layout, dissent.outvoted(world_size), f"{dotted(path)} is not as the others have it"
        )
    return log.changes()


def _is_counter(path: TreePath, dissent: Dissent, is_sharded: bool) -> bool:
    key = path[-1] if path else None
    if not isinstance(key, str) or dissent.first is ABSENT or dissent.other is ABSENT:
        return False
    # Sharded ranks run each layer together. Without shares the weights themselves are compared.
    if key in _SCHEDULER_COUNTERS or (is_sharded and leaf_of(key) == "num_batches_tracked"):
        return True
    return len(path) == 1 and bool(_COUNTER.fullmatch(key))


def _is_weight(key: Any, dissent: Dissent, holder: dict[Any, Any]) -> bool:
    """No file says what is a buffer. A small vector that is not named as a parameter is taken for one."""
    first, other = dissent.first, dissent.other
    if isinstance(first, Share) and isinstance(other, Share):  # Of another model, or another mesh.
        return False
    if not (isinstance(first, Tensor) and isinstance(other, Tensor)):
        return isinstance(first, Tensor) or isinstance(other, Tensor)
    if first.shape != other.shape or first.is_parameter or contents.shares_in([first, other]):
        return True
    if likeness.is_statistic(key):
        return False
    if _PARAMETER.fullmatch(leaf_of(key)):
        return True
    total = sum(tensor.numel for tensor in contents.floats_in(holder).values())
    return first.dtype.is_floating and (len(first.shape) > 1 or 2 * first.numel > total)


def _unmarked(dissents: dict[TreePath, Dissent], layout: Layout, world_size: int) -> JoinError:
    keys = summarize_keys(str(path[-1]) for path in dissents)
    blamed = {rank for dissent in dissents.values() for rank in dissent.outvoted(world_size)}
    if 2 * len(blamed) < world_size:
        return ranks.stranger(layout, blamed, f"it differs in {keys}")
    has_own_keys = any(ABSENT is x.first or ABSENT is x.other for x in dissents.values())
    kind = "pipeline or expert parallelism" if has_own_keys else "tensor parallelism"
    differing = ranks.spell_ranks({rank for dissent in dissents.values() for rank in dissent.ranks})
    return JoinError(
        f"rank 0 and {differing} differ in {keys}, and nothing marks how those would fit together. "
        f"It is either {kind}, which needs the architecture, or a mix of different saves",
        architectures.UNMARKED_TOOL,
        Layout(f"unmarked {kind}", layout.world_size),
    )
