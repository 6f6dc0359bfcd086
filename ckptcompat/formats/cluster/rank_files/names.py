"""Sorts the names in a folder into the sets that ranks may have saved together."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptcompat.formats.candidate import Candidate

# A LoRA's rank is that of a matrix.
RANK = re.compile(r"(?i)(?<!lora)(?<!lora[_-])(?<!low)(?<!low[_-])rank[_=.-]?([0-9]{1,9})(?![0-9])")
_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,9})(?:[_-]?of[_-]?[0-9]+)?[^0-9]*$")
_WORLD_SIZE = re.compile(r"(?i)(?:world[_-]?size[_=-]?|[0-9][_-]?of[_-]?)([0-9]{1,9})")
_SUFFIX = re.compile(r"(?i)(\.(pth?|th|ckpt|bin|tar|safetensors))+$")
# DeepSpeed's and Megatron-LM's.
_NOT_OURS = re.compile(r"mp_rank_[0-9]|^\.")
# By the entry of the joined checkpoint that such a file gives.
_ROLES = {
    "model": "pytorch_model_fsdp|pytorch_model|model|weights",
    "optimizer": "optimizer|optim|opt",
    "scheduler": "lr_scheduler|scheduler|sched",
    "ema": "ema",
    "extra_state": "extra",
}
_ROLE = re.compile(
    "(?i)(?<![a-z])(?:" + "|".join(f"(?P<{role}>{words})" for role, words in _ROLES.items()) + ")"
    "(?:_state(?:_dict|s)?)?(?:_0(?=_rank))?(?![a-z])"  # Accelerate numbers its models and optimizers.
)


class RankName(NamedTuple):
    # The name around its number, which is the same for all ranks.
    pattern: tuple[str, str]
    number: int
    # Whether the name calls that number a rank. Otherwise it may as well count epochs.
    says_rank: bool


@dataclass
class RankSet:
    says_rank: bool
    # As the names give it.
    world_size: int | None
    # By role, which is empty for a file that has everything; then by rank.
    files: dict[str, dict[int, str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The weights' files first."""
        return [files[rank] for files in self.files.values() for rank in sorted(files)]

    @property
    def ranks(self) -> set[int]:
        return {rank for files in self.files.values() for rank in files}


def stem_of(name: str) -> str:
    return _SUFFIX.sub("", name)


def parse(stem: str) -> RankName | None:
    said = list(RANK.finditer(stem))
    if not (found := said[-1] if said else _NUMBER.search(stem)):
        return None
    return RankName((stem[: found.start(1)], stem[found.end(1) :]), int(found[1]), bool(said))


def says_rank(name: str) -> bool:
    return bool(RANK.search(name)) and not _NOT_OURS.search(name)


def world_size_in(name: str) -> int | None:
    return int(found[1]) if (found := _WORLD_SIZE.search(name)) else None


def listed(folder: Candidate) -> Iterator[str]:
    """The files that are named as checkpoints are, with those in a subfolder for each rank."""
    names = list(folder.names)
    for inner in filter(says_rank, folder.folders):
        with suppress(OSError), os.scandir(folder.folder / inner) as entries:
            names += sorted(f"{inner}/{entry.name}" for entry in entries if entry.is_file())
    return (name for name in names if _SUFFIX.search(name) and not _NOT_OURS.search(name))


def sets_in(folder: Candidate) -> list[RankSet]:
    """Files whose names differ in their number and in what they say they hold are one set."""
    families: dict[tuple[tuple[str, str], str, bool], dict[int, str]] = {}
    for name in listed(folder):
        if parsed := parse(stem := stem_of(name)):
            files = families.setdefault((parsed.pattern, name[len(stem) :], parsed.says_rank), {})
            if files.setdefault(parsed.number, name) != name:  # As 1 and 01 are: two sets, or a stray.
                families[(stem, ""), name[len(stem) :], parsed.says_rank] = {parsed.number: name}
    sets: dict[object, RankSet] = {}
    for key, files in families.items():
        text = "#".join(key[0])
        found = list(_ROLE.finditer(text))
        role = next((x.lastgroup for x in found if x.lastgroup != "model"), "model" if found else "") or ""
        identity: object = tuple(re.findall(r"[^\W_]+|#", _ROLE.sub("", text)))
        if identity in sets and role in sets[identity].files:
            identity = key
        world_size = world_size_in(next(iter(files.values())))
        sets.setdefault(identity, RankSet(key[2], world_size)).files[role] = files
    for each in sets.values():
        each.files = {role: each.files[role] for role in ("", *_ROLES) if role in each.files}
    return list(sets.values())
