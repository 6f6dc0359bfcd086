"""A file that is named alone, and may be one rank's."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import CheckpointError, JoinError
from ckptcompat.core.optimizer_kinds import moments
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.core.tree import Tensor
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.rank_files import architectures, contents, likeness, names
from ckptcompat.formats.flat_shards import ShareError

OpenFolder = Callable[[Path], Candidate]


def _locate(path: Path) -> tuple[Path, str]:
    """The folder that would hold the other ranks, and the file's name below it."""
    parent = path.absolute().parent
    if names.says_rank(parent.name) and not names.RANK.search(path.name):
        return parent.parent, f"{parent.name}/{path.name}"
    return path.parent, path.name


def joined(path: Path, open_folder: OpenFolder, refusal: ShareError) -> Checkpoint:
    from ckptcompat.formats.cluster.rank_files.joining import join

    place, name = _locate(path)
    folder = open_folder(place)
    if not (files := next((each for each in names.sets_in(folder) if name in each.names), None)):
        raise refusal
    try:
        return join(folder, files)
    except JoinError as error:
        if len(files.ranks) == 1 and error.layout and error.layout.missing_ranks:
            error.cause = f"{refusal.cause}: {error.cause}"
        raise


def flags(path: Path, root: Any, open_folder: OpenFolder) -> list[Change]:
    """Plain tensors bear no mark of being a share. So the name decides, and another rank's file."""
    if architecture := architectures.of_file(path):
        message = f"this is only one rank's share of a model that is cut up by {architecture.name}"
        return [_piece(message, architecture.tool)]
    place, name = _locate(path)
    says_rank = names.says_rank(name)
    if not (says_rank or _has_slices(root)) or not (own := _trained(root)):
        return []
    if (other := _neighbour(open_folder, place, name)) is not None:
        theirs = _trained(other)
        is_alike = own.keys() == theirs.keys() and all(likeness.same(own[key], theirs[key]) for key in own)
        is_piece = not is_alike and (says_rank or likeness.last_step(other) == likeness.last_step(root))
        reason = "another rank's file holds other values"
    else:
        is_piece = says_rank and ((names.world_size_in(name) or 1) > 1 or _lacks_moments(root))
        reason = "its name says so, and no other rank's file is there to compare"
    message = f"this may be only one rank's share of the training state: {reason}"
    return [_piece(message, "Name the folder with the files of all ranks.")] if is_piece else []


def _piece(message: str, hint: str) -> Change:
    return Change(conversions.PIECE.id, conversions.PIECE.grade, message, hint=hint)


def _neighbour(open_folder: OpenFolder, place: Path, name: str) -> Any:
    """What another rank's file of the same kind holds, if there is one."""
    number = names.RANK if names.RANK.search(name) else re.compile(r"[0-9]+(?=[^0-9]*$)")
    with suppress(CheckpointError):
        folder, pattern = open_folder(place), number.sub("#", name)
        kin = [other for other in names.listed(folder) if number.sub("#", other) == pattern]
        # Ranks count from 0, unlike the ranks of matrices.
        is_counted = any(int(digits) < 2 for other in kin for digits in number.findall(other))
        if is_counted and (others := [other for other in kin if other != name]):
            return contents.read(folder, others[-1]).root
    return None


def _states(root: Any) -> list[dict[Any, Tensor]]:
    states = (state for _, node in find_parts(root).optimizers for state in node["state"].values())
    return [moments(state) for state in states if isinstance(state, dict)]


def _trained(root: Any) -> dict[Any, Tensor]:
    """The weights and moments, which ranks that each hold everything have alike."""
    found: dict[Any, Tensor] = {}
    for path, node in contents.weights_in(root):
        found |= {(path, k): v for k, v in contents.floats_in(node).items() if not likeness.is_statistic(k)}
    return found | {(at, name): v for at, state in enumerate(_states(root)) for name, v in state.items()}


def _has_slices(root: Any) -> bool:
    """Whether all its moments are vectors, as FSDP's are."""
    return {len(tensor.shape) for state in _states(root) for tensor in state.values()} == {1}


def _lacks_moments(root: Any) -> bool:
    """Whether it has an optimizer that the weights beside it do not show to be whole."""
    if not (states := _states(root)):
        return False
    weights = [contents.floats_in(node) for _, node in contents.weights_in(root)[:1]]
    sizes = {v.identity: v.numel for node in weights for k, v in node.items() if not likeness.is_statistic(k)}
    return sum(max((t.numel for t in state.values()), default=0) for state in states) != sum(sizes.values())
