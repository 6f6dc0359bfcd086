"""Layouts whose files do not say how a tensor was cut. Only code that knows the architecture joins them."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptcompat.core.errors import JoinError
from ckptcompat.core.reports import Layout
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.rank_files import names

_TRACKER = "latest_checkpointed_iteration.txt"
_ITERATION = re.compile(r"iter_[0-9]+|release")


class Architecture(NamedTuple):
    name: str
    # The name of one rank's file or folder. Its group has the digits that number the rank.
    pattern: re.Pattern[str]
    tool: str

    def members(self, listed: Iterable[str]) -> list[str]:
        """The names that are its ranks'. Empty if there is only a first, which may well be whole."""
        found = [match for name in listed if (match := self.pattern.fullmatch(name))]
        return [match[0] for match in found] if any(match[1].strip("0_") for match in found) else []

    def refusal(self, members: list[str]) -> JoinError:
        cause = f"it is cut up by {self.name}, and only code that knows the architecture can join that"
        return JoinError(cause, self.tool, Layout(self.name, len(members) if len(members) > 1 else None))


LLAMA = Architecture(
    "Llama's tensor parallelism",
    re.compile(r"consolidated\.([0-9]{2})\.pth?"),
    "Join it with convert_llama_weights_to_hf.py from the source of transformers, and name its output.",
)
MEGATRON = Architecture(
    "Megatron-LM's tensor, pipeline or expert parallelism",
    re.compile(r"mp_rank_([0-9]{2,}(?:_[0-9]{3,}){0,2})"),
    "Join it with Megatron-LM's tools/checkpoint/convert.py, with a target tensor and pipeline parallel "
    "size of 1, and name its output.",
)
UNMARKED_TOOL = (
    "If the model was cut up, only the program that wrote it knows how: load it there and save it whole, or "
    "use its converter. Otherwise copy the folder again, or name the one file that you want."
)


def found_in(folder: Candidate) -> tuple[Architecture, list[str]] | None:
    """The layout whose ranks lie directly in a folder, and their names."""
    for architecture, listed in ((LLAMA, folder.names), (MEGATRON, _subfolders(folder))):
        if members := architecture.members(listed):
            return architecture, members
    return None


def refuse(folder: Candidate) -> None:
    """Refuse such a folder, and one that holds Megatron-LM's iterations."""
    if (found := found_in(folder)) and (len(found[1]) > 1 or found[0] is MEGATRON):
        raise found[0].refusal(found[1])
    for name in filter(
        _ITERATION.fullmatch, reversed(_subfolders(folder)) if _TRACKER in folder.names else ()
    ):
        if members := MEGATRON.members(_names_in(folder.folder / name)):
            raise MEGATRON.refusal(members)


def of_file(path: Path) -> Architecture | None:
    """The layout of which this file is one rank's."""
    for architecture, member in ((LLAMA, path), (MEGATRON, path.absolute().parent)):
        if architecture.pattern.fullmatch(member.name) and architecture.members(_names_in(member.parent)):
            return architecture
    return None


def _subfolders(folder: Candidate) -> Sequence[str]:
    """Empty if a checkpoint lies beside them, since that is then what the folder stands for."""
    return () if any(names.listed(folder)) else folder.folders


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)  # noqa: PTH208 - only the names are wanted.
    return []
