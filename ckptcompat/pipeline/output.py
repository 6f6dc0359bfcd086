"""Where `migrate` writes, and in which format."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from ckptcompat.core import conversions
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change
from ckptcompat.files import atomic
from ckptcompat.formats import file_names
from ckptcompat.formats.output import shard_sets, support, write
from ckptcompat.formats.pickles.writer import Dialect
from ckptcompat.pipeline.opening import OpenCheckpoint, Source

_OLDEST = Version("0.3.0")


@dataclass
class Output:
    # None for a stream or mapping without a destination, which only a dry run allows.
    path: Path | None
    container: str
    dialect: Dialect
    max_shard_bytes: int | None
    opened: OpenCheckpoint
    in_place: bool = False
    # Where the input went, once it has been replaced.
    backup: Path | None = None

    @classmethod
    def replacing(cls, source: Source, opened: OpenCheckpoint, to: Version) -> Output:
        is_file = isinstance(source, str | os.PathLike) and Path(source).is_file()
        if not is_file or opened.checkpoint.is_packed or opened.container.is_multi_file:
            raise UsageError(
                f"{spell('in_place')} replaces one plain file, which this is not",
                f"Name an output with {spell('destination')}.",
            )
        return replace(cls.choose(source, opened, source, to, None), in_place=True)

    @classmethod
    def choose(
        cls,
        source: Source,
        opened: OpenCheckpoint,
        destination: Any,
        to: Version,
        max_shard_size: int | None,
    ) -> Output:
        if to < _OLDEST:
            raise UsageError(
                f"{spell(to=str(to))}: the oldest release that files are written for is 0.3",
                f"Raise {spell('to')}.",
            )
        dialect = Dialect(to)
        stays_safetensors = opened.container.is_safetensors and not dialect.is_legacy
        path = Path(destination) if destination is not None else _default_path(source, stays_safetensors)
        if path.suffix.lower() == ".safetensors" if path else stays_safetensors:
            return cls(path, "safetensors", dialect, max_shard_size, opened)
        if max_shard_size is not None:
            raise UsageError(
                f"{spell('max_shard_size')} is for safetensors",
                f"Name such an output: {spell(destination='model.safetensors')}.",
            )
        return cls(path, "legacy" if dialect.is_legacy else "zip", dialect, None, opened)

    def adapt(self, root: Any) -> tuple[Any, list[Change]]:
        """The tree as this format can hold it, and what that costs."""
        if self.container == "safetensors":
            return support.for_safetensors(root)
        support.check_release(root, self.dialect)
        changes = support.lost_shapes(root, self.dialect)
        if lost := [key for key in self.opened.checkpoint.annotations if key != "format"]:
            changes.append(conversions.FORMAT.change("left out the safetensors metadata", *lost))
        return root, changes

    def new_container(self, root: Any) -> str:
        is_sharded = self.container == "safetensors" and len(write.shards_of(root, self.max_shard_bytes)) > 1
        return "sharded-safetensors" if is_sharded else self.container

    def check(self, overwrite: bool) -> None:
        """Refuse before the work what would be refused after it."""
        if self.path is None:
            raise UsageError("there is no path to name the output after", "Give a destination.")
        if not self.in_place:
            self._check_paths([self.path, *self._superseded()], overwrite)

    @contextmanager
    def written(
        self, root: Any, origin_record: bytes, overwrite: bool, progress: write.Progress | None
    ) -> Iterator[Path]:
        """Yield the finished output under a temporary folder. It takes its place if the block succeeds."""
        assert self.path is not None
        with atomic.staging(self.path) as folder:
            staged = [folder / self.path.name]
            if self.container == "safetensors":
                annotations = self.opened.checkpoint.annotations
                staged = write.write_safetensors(
                    staged[0], root, annotations, origin_record, self.max_shard_bytes, progress
                )
            else:
                write.write_pickled(staged[0], root, self.dialect, origin_record, progress)
            yield staged[-1]
            self.opened.files.check_unchanged()
            if self.in_place:
                self.opened.files.release()
                shutil.copymode(self.path, staged[0])
                self.backup = atomic.back_up(self.path, folder.with_name("backup"))
                atomic.publish(staged, self.path.parent, overwrite=True, superseded=[])
                return
            with atomic.exclusively(self.path) if self.container == "safetensors" else nullcontext():
                superseded = self._superseded()
                self._check_paths(
                    [*(self.path.with_name(file.name) for file in staged), *superseded], overwrite
                )
                shard_sets.publish(staged, self.path.parent, overwrite, superseded)

    def _superseded(self) -> list[Path]:
        return shard_sets.earlier_files(self.path) if self.path and self.container == "safetensors" else []

    def _check_paths(self, paths: list[Path], overwrite: bool) -> None:
        for path in paths:
            if self.opened.files.includes(path):
                raise UsageError(
                    "the output would replace the input",
                    f"Name another output with {spell('destination')}, or ask for {spell(in_place=True)}, "
                    "which keeps a backup.",
                )
        for path in paths:
            atomic.check_destination(path, overwrite)


def _default_path(source: Source, is_safetensors: bool) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    given = Path(source)
    suffix = ".safetensors" if is_safetensors else ".pth"
    if given.is_dir():
        given = given if given.name not in ("", "..") else given.resolve()
        return given.parent / f"{given.name}.migrated{suffix}"
    bare = Path(file_names.without_format(given.name) or "checkpoint")
    if bare.name != given.name and bare.suffix not in (".pt", ".pth", ".ckpt", ".bin"):
        return given.with_name(f"{bare.name}.migrated{suffix}")
    return given.with_name(f"{bare.stem}.migrated{suffix if is_safetensors else bare.suffix}")
