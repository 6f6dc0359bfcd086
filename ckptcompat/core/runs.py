"""A storage that is runs of other storages, end to end."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.core.tree import Storage


class Run(NamedTuple):
    """A range of bytes."""

    storage: Storage
    start: int
    length: int


class JoinedStorage(Storage):
    """The runs are listed anew for each read, since ranks times tensors can be millions."""

    def __init__(self, nbytes: int, runs: Callable[[], Iterable[Run]], owner: str = "") -> None:
        self.nbytes, self.runs, self.owner = nbytes, runs, owner

    def chunks(self) -> Iterator[bytes]:
        return self.part(0, self.nbytes)

    def part(self, start: int, length: int) -> Iterator[bytes]:
        # Many ranks make short runs, and whoever reads pays for each chunk.
        pieces, held = [], 0
        for run in RunIndex(self.runs()).within(start, length):
            for piece in run.storage.part(run.start, run.length):
                pieces.append(piece)
                if (held := held + len(piece)) >= CHUNK_BYTES // 16:
                    yield b"".join(pieces)
                    pieces, held = [], 0
        if held:
            yield b"".join(pieces)

    def sources(self) -> Iterable[Storage]:
        return dict.fromkeys(source for run in self.runs() for source in run.storage.sources())

    def check(self) -> None:
        for source in self.sources():
            source.check()


class RunIndex:
    """Finds a range among runs that lie end to end."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = list(runs)
        self._starts = [0, *accumulate(run.length for run in self._runs)]
        self.nbytes = self._starts[-1]

    def within(self, start: int, length: int) -> Iterator[Run]:
        index, end = bisect_right(self._starts, start) - 1, min(start + length, self.nbytes)
        while start < end:
            run, stop = self._runs[index], min(end, self._starts[index + 1])
            if stop > start:
                yield Run(run.storage, run.start + start - self._starts[index], stop - start)
            index, start = index + 1, stop
