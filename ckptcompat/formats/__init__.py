"""Containers: bytes to the lazy tree and back. Nothing here imports torch or knows of rules."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckptcompat.errors import UnreadableError, WriteError
from ckptcompat.formats import foreign, legacy, torch_zip
from ckptcompat.formats.checkpoint import Checkpoint
from ckptcompat.formats.pickles.writer import Pickled, dump
from ckptcompat.formats.source import FileSource, open_source

# Called with the bytes done so far and the bytes in all.
Progress = Callable[[int, int], None]


@contextmanager
def open_checkpoint(source: FileSource) -> Iterator[Checkpoint]:
    """Recognise a file by its content and read its index. No tensor data is read."""
    with open_source(source) as opened:
        head = opened.read_at(0, min(opened.size, 1024))
        if torch_zip.recognises(head):
            yield torch_zip.read(opened)
        elif legacy.recognises(head):
            yield legacy.read(opened)
        else:
            raise foreign.refusal(head)


def write_checkpoint(path: Path, root: Any, origin_record: bytes, progress: Progress | None = None) -> None:
    """Stream a tree into a new file, sync it, and read it back."""
    pickled = dump(root)
    done, total = 0, 2 * sum(storage.nbytes for storage in pickled.storages)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    with path.open("xb") as file:
        torch_zip.write(file, pickled, origin_record, advance)
        file.flush()
        os.fsync(file.fileno())
    _read_back(path, pickled, advance)


def _read_back(path: Path, pickled: Pickled, advance: Callable[[int], None]) -> None:
    next_step = "Nothing was kept. Check the disk and try again."
    try:
        with open_checkpoint(path) as written:
            again = dump(written.root)
            for storage in again.storages:
                for chunk in storage.chunks():
                    advance(len(chunk))
    except UnreadableError as error:
        raise WriteError(f"the output does not read back: {error.cause}", next_step) from error
    if again.data != pickled.data:
        raise WriteError("the output does not read back as it was written", next_step)
