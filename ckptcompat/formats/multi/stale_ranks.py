"""Finds the file of a distributed checkpoint that another save left, by the steps that it holds.

torch spreads an optimizer's step counters over the files of the ranks, and records nothing else about time.
"""

import re
from collections import Counter
from contextlib import suppress
from pathlib import PurePath

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.reports import Layout
from ckptcompat.core.tree import StoredTensor
from ckptcompat.formats import ranks
from ckptcompat.formats.multi.assembly import Chunk
from ckptcompat.formats.multi.dcp_files import rank_of
from ckptcompat.tensors.lazy import numbers

_COUNTER = re.compile(r"(.*?\.)?state\..*\.step")
# With fewer, parameters that skip steps could fill a file by chance.
_FEWEST_COUNTERS = 3


class Steps:
    def __init__(self) -> None:
        # By optimizer, and then by file.
        self._counters: dict[str, dict[str, list[StoredTensor]]] = {}
        # Ranks that share a tensor step together, unlike the stages of a pipeline.
        self._together: set[frozenset[str]] = set()

    def add(self, key: str, tensor: StoredTensor, chunks: list[Chunk]) -> None:
        if len(files := frozenset(chunk.stored.file for chunk in chunks)) > 1:
            self._together.add(files)
        elif tensor.numel == 1 and tensor.dtype.struct_code and (found := _COUNTER.fullmatch(key)):
            self._counters.setdefault(found[1], {}).setdefault(chunks[0].stored.file, []).append(tensor)

    def refuse_stale(self, layout: Layout) -> None:
        if not self._together:  # Each counter costs a read.
            return
        for by_file in self._counters.values():
            shown = {file: step for file, own in by_file.items() if (step := _one_step(own)) is not None}
            for files in self._together:
                if len(votes := Counter(shown[file] for file in files if file in shown)) > 1:
                    usual = max(votes, key=lambda step: (votes[step], step))
                    odd = sorted(file for file in files if shown.get(file, usual) != usual)
                    stale = {rank_of(PurePath(file).name) or 0 for file in odd}
                    raise ranks.stranger(layout, stale, f"its step is {shown[odd[0]]:g}, and not {usual:g}")


def _one_step(counters: list[StoredTensor]) -> float | None:
    with suppress(CheckpointError):  # Damage matters only to those who load the optimizer.
        if len(counters) >= _FEWEST_COUNTERS and len(steps := {numbers(x)[0] for x in counters}) == 1:
            return float(steps.pop())
    return None
