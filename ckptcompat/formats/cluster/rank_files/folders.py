"""Decides which files of a folder are those of ranks, and whether they are its one checkpoint."""

from pathlib import Path

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import CheckpointError, JoinError
from ckptcompat.core.parts import find_parts
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.rank_files import architectures, contents, names
from ckptcompat.formats.cluster.rank_files.names import RankSet
from ckptcompat.formats.multi import huggingface


def read(folder: Candidate) -> Checkpoint | None:
    if huggingface.only_index(folder.names):
        return None
    architectures.refuse(folder)
    if len(sets := _sets_of_ranks(folder)) != 1 or (beside := _side_files(folder, sets[0])) is None:
        return None
    from ckptcompat.formats.cluster.rank_files.joining import join

    checkpoint = join(folder, sets[0])
    if beside := _take_state(checkpoint, folder, beside):
        checkpoint.conversions.append(
            conversions.LEFT_OUT.change("left out files that are no rank's", *beside)
        )
    return checkpoint


def _take_state(whole: Checkpoint, folder: Candidate, beside: list[str]) -> list[str]:
    """Add the scheduler and the scaler that one rank saved for all. Returns the other files."""
    holders: dict[str, list[str]] = {"scheduler": [], "scaler": []}
    for name in beside:
        parts = find_parts(root := contents.read(folder, name).root)
        for entry, found in (("scheduler", parts.schedulers), ("scaler", parts.scalers)):
            holders[entry] += [name for _, node in found if node is root]
    # Of several, nothing says which is this step's.
    taken = {x[0]: entry for entry, x in holders.items() if len(x) == 1 and entry not in whole.root}
    for name, entry in taken.items():
        whole.root[entry] = (file := contents.read(folder, name, keeps_records=True)).root
        whole.include(file, entry)
    return [name for name in beside if name not in taken]


def claims(folder: Candidate) -> dict[str, Path]:
    """For each name that is part of a checkpoint of ranks, the path by which that is read or refused.

    That is the folder, or else the first file of a set that has others beside it.
    """
    if found := architectures.found_in(folder):
        return dict.fromkeys(found[1], folder.folder) if len(found[1]) > 1 else {}
    sets = _sets_of_ranks(folder)
    is_alone = len(sets) == 1 and not huggingface.standard_file(folder.names)
    if is_alone and (beside := _side_files(folder, sets[0])) is not None:
        return {name.partition("/")[0]: folder.folder for name in (*sets[0].names, *beside)}
    claimed: dict[str, Path] = {}
    for each in sets:
        # Naming a file without shares would read that file alone.
        if _has_shares(folder, each.names[0]):
            claimed |= {name: folder.folder / each.names[0] for name in each.names if "/" not in name}
    return claimed


def _sets_of_ranks(folder: Candidate) -> list[RankSet]:
    return [each for each in names.sets_in(folder) if len(each.names) > 1 and _is_of_ranks(folder, each)]


def _is_of_ranks(folder: Candidate, files: RankSet) -> bool:
    ranks = files.ranks
    is_counted = len(ranks) > 1 and (0 in ranks or max(ranks) == len(ranks))
    is_named = files.says_rank and (bool(files.world_size) or is_counted)
    try:
        root = contents.read(folder, files.names[0]).root
    except CheckpointError as error:  # Joining will name the file.
        return is_named or isinstance(error, JoinError)
    is_training = is_named and bool(contents.weights_in(root) or find_parts(root).optimizers)
    return is_training or bool(contents.shares_in(root))


def _has_shares(folder: Candidate, name: str) -> bool:
    try:
        return bool(contents.shares_in(contents.read(folder, name).root))
    except CheckpointError:
        return False


def _side_files(folder: Candidate, files: RankSet) -> list[str] | None:
    """The other files, such as random states. None if one may be a checkpoint in its own right."""
    members = set(files.names)
    others = [name for name in names.listed(folder) if name not in members]
    try:
        has_rival = any(contents.weights_in(contents.read(folder, name).root) for name in others)
    except CheckpointError:
        return None
    return None if has_rival else others
