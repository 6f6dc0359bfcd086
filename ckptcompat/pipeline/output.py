"""Where `migrate` writes, and in which format."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from packaging.version import Version

from ckptcompat.core import conversions
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import MigrateOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.core.text import dotted, is_remote
from ckptcompat.files import atomic
from ckptcompat.files.inputs import LocalCopy
from ckptcompat.files.zip.piecewise import checked_at_the_end
from ckptcompat.formats import file_names
from ckptcompat.formats.output import shard_sets, support, write
from ckptcompat.formats.pickles.writer import Dialect
from ckptcompat.pipeline.opening import OpenCheckpoint

_OLDEST = Version("0.3.0")
_OLDEST_FOR_FOLDERS = "2.6"
# Not `.ckpt`, which Lightning gives to distributed checkpoints too.
_SUFFIXES_OF_FILES = ".safetensors", ".pth", ".pt", ".th", ".bin"


def output_for(opened: OpenCheckpoint, destination: PathName | None, options: MigrateOptions) -> "Output":
    if not options.format:
        return Output(opened, destination, options)
    return FolderOutput(opened, destination, options)


class Output:
    """The file that one migration writes: its path and format, and how it takes its place."""

    def __init__(self, opened: OpenCheckpoint, destination: PathName | None, options: MigrateOptions) -> None:
        self.opened, self.options, self.dialect = opened, options, Dialect(options.to)
        if options.in_place:
            destination = _replaceable(opened)
        if options.to < _OLDEST:
            cause = f"{spell(to=str(options.to))}: the oldest release that files are written for is 0.3"
            raise UsageError(cause, f"Raise {spell('to')}.")
        self.is_safetensors = opened.container.is_safetensors and not self.dialect.is_legacy
        # None for a stream or mapping without a destination, which only a dry run allows.
        self.path = self._path_for(destination)
        if self.path:
            self.is_safetensors = self.path.suffix.lower() == ".safetensors"
        if options.max_shard_size is not None and not self.is_safetensors:
            next_step = f"Name such an output: {spell(destination='model.safetensors')}."
            raise UsageError(f"{spell('max_shard_size')} is for safetensors", next_step)
        # Where the input went, once it has been replaced.
        self.backup: Path | None = None

    def _path_for(self, destination: PathName | None) -> Path | None:
        default = partial(_default_path, self.opened, self.is_safetensors)
        if destination is None:
            return default()
        path = Path(destination)
        if self.options.in_place:
            return path
        if file_names.names_folder(destination):
            if beside := default():
                return path / name_in_folder(beside)
        elif file_names.seems_packed(path.name):
            # An output may keep the suffix that the input's author chose, as of checkpoint.tar.
            is_inherited = (beside := default()) is not None and beside.suffix == path.suffix
            if is_inherited or file_names.fits_torch_save(path.name, is_zip=not self.dialect.is_legacy):
                return path
        file_names.check_output_file(destination)
        return path

    def adapt(self, root: Any) -> tuple[Any, list[Change]]:
        """The tree as this format can hold it, and what that costs."""
        if self.is_safetensors:
            return support.for_safetensors(root)
        support.check_release(root, self.dialect)
        changes = [] if self.dialect.has("0.4") else support.lost_shapes(root)
        return root, changes + self._lost_annotations()

    def _lost_annotations(self) -> list[Change]:
        lost = [key for key in self.opened.checkpoint.annotations if key != "format"]
        return [conversions.FORMAT.change("left out the safetensors metadata", *lost)] if lost else []

    def container_for(self, root: Any) -> str:
        """The id of the container that `root` would be written in."""
        if self.is_safetensors:
            is_sharded = len(write.shards_of(root, self.options.max_shard_size)) > 1
            return "sharded-safetensors" if is_sharded else "safetensors"
        return "legacy" if self.dialect.is_legacy else "zip"

    def check(self) -> None:
        """Refuse before the work what would be refused after it."""
        if self.path is None:
            raise UsageError("there is no path to name the output after", "Give a destination.")
        if not self.options.in_place:
            self._check_paths([self.path, *self._superseded()])

    @contextmanager
    def written(self, root: Any, origin_record: bytes, progress: write.Progress | None) -> Iterator[Path]:
        """Yield the finished output under a temporary folder. It takes its place if the block succeeds."""
        assert self.path is not None
        with atomic.staging(self.path) as folder:
            staged = [folder / self.path.name]
            with checked_at_the_end():
                if self.is_safetensors:
                    annotations = self.opened.checkpoint.annotations
                    staged = write.write_safetensors(
                        staged[0], root, annotations, origin_record, self.options.max_shard_size, progress
                    )
                else:
                    write.write_pickled(staged[0], root, self.dialect, origin_record, progress)
            yield staged[-1]
            self.opened.files.check_unchanged()
            if self.options.in_place:
                self.opened.files.release()
                shutil.copymode(self.path, staged[0])
                self.backup = atomic.back_up(self.path, folder.with_name("backup"))
                atomic.publish(staged, self.path.parent, overwrite=True, superseded=[])
                return
            with atomic.exclusively(self.path) if self.is_safetensors else nullcontext():
                superseded = self._superseded()
                self._check_paths([*(self.path.with_name(file.name) for file in staged), *superseded])
                shard_sets.publish(staged, self.path.parent, self.options.overwrite, superseded)

    def result(self, staged: Path) -> Path:
        """What to open, once `staged` has taken its place."""
        assert self.path is not None
        return self.path.with_name(staged.name) if self.is_safetensors else self.path

    def _superseded(self) -> list[Path]:
        return shard_sets.earlier_files(self.path) if self.path and self.is_safetensors else []

    def _check_paths(self, paths: list[Path]) -> None:
        self._spare_inputs(paths)
        for path in paths:
            atomic.check_destination(path, self.options.overwrite)

    def _spare_inputs(self, paths: list[Path]) -> None:
        inputs = self.opened.source, self.options.reference, self.options.adapter
        if any(isinstance(given, LocalCopy) or is_remote(given) for given in inputs):
            from ckptcompat.pipeline.downloads.cache import spare_cache

            for path in paths:
                spare_cache(path)
        if any(map(self.opened.files.includes, paths)):
            next_step = f"Name another output with {spell('destination')}"
            if not (self.options.adapter or self.options.format):
                next_step += f", or ask for {spell(in_place=True)}, which keeps a backup"
            raise UsageError("the output would replace the input", f"{next_step}.")


class FolderOutput(Output):
    """A distributed checkpoint. Its modules are imported late, since few runs write one."""

    def __init__(self, opened: OpenCheckpoint, destination: PathName | None, options: MigrateOptions) -> None:
        super().__init__(opened, destination, options)
        self.is_safetensors = False
        if not self.dialect.has(_OLDEST_FOR_FOLDERS):
            cause = f"{spell(format=options.format)} is written for PyTorch {_OLDEST_FOR_FOLDERS} and later"
            raise UsageError(cause, f"Raise {spell('to')}.")

    def _path_for(self, destination: PathName | None) -> Path | None:
        if destination is None:
            beside = _default_path(self.opened, is_safetensors=True)
            return beside and beside.with_suffix(".dcp")
        file_names.check_output_folder(destination)
        path = Path(destination)
        if path.suffix.lower() in _SUFFIXES_OF_FILES:
            cause = f"the name says {path.suffix}, but {spell(format=self.options.format)} writes a folder"
            next_step = f"Give a name without that ending, or leave out {spell('format')}."
            raise UsageError(cause, next_step, file=str(path))
        return path

    def adapt(self, root: Any) -> tuple[Any, list[Change]]:
        from ckptcompat.formats.output.dcp.flattening import flatten

        support.check_release(root, self.dialect)
        flat, changes = flatten(root)
        written = {dotted(path) for path, _ in find_parts(root).optimizers}
        if reshaped := [path for path in self.opened.checkpoint.unflattened if path in written]:
            message = "wrote this flattened optimizer as an ordinary one"
            hint = (
                "Load it without flatten_optimizer_state_dict. A program that always flattens, "
                "as torchtitan does, can take only the other entries."
            )
            changes.append(conversions.FORMAT.change(message, *reshaped, hint=hint))
        return flat, changes + self._lost_annotations()

    def container_for(self, root: Any) -> str:
        return "distributed"

    def _check_paths(self, paths: list[Path]) -> None:
        from ckptcompat.formats.output.dcp import folder

        for path in paths:
            self._spare_inputs(folder.earlier_files(path))
            folder.check_destination(path, self.options.overwrite)

    @contextmanager
    def written(self, root: Any, origin_record: bytes, progress: write.Progress | None) -> Iterator[Path]:
        """The format has no place for the record of origin."""
        from ckptcompat.formats.output.dcp import folder, writer

        path = self.path
        assert path is not None
        with folder.staging(path) as staged:
            with checked_at_the_end():
                writer.write(staged, folder.free_data_name(path), root, self.dialect, progress)
            yield staged
            self.opened.files.check_unchanged()
            folder.publish(staged, path, lambda: self._check_paths([path]))


def _replaceable(opened: OpenCheckpoint) -> Path:
    """The input's path, if one new file can take its place without losing anything around it."""
    is_plain = not (opened.checkpoint.is_packed or opened.container.is_multi_file)
    if not (opened.path and opened.path.is_file() and is_plain):
        cause = f"{spell('in_place')} replaces one plain file, which this is not"
        raise UsageError(cause, f"Name an output with {spell('destination')}.")
    if opened.container.is_program:
        cause = f"{spell('in_place')} would leave only the weights of this {opened.container.label}"
        raise UsageError(cause, f"Name an output with {spell('destination')}.")
    return opened.path


def name_in_folder(beside: Path) -> str:
    """The name of an output in a folder of its own, given its default path beside the input."""
    return "".join(beside.name.rsplit(".migrated", 1))


def _default_path(opened: OpenCheckpoint, is_safetensors: bool) -> Path | None:
    if (given := opened.path) is None:
        return None
    suffix = ".safetensors" if is_safetensors else ".pth"
    if isinstance(copy := opened.source, LocalCopy):  # In the working folder, and never in the cache.
        if copy.folder_name:
            return Path(f"{copy.folder_name}.migrated{suffix}")
        given = Path(given.name)
    elif given.is_dir():
        given = given if given.name not in ("", "..") else given.resolve()
        return given.parent / f"{given.name}.migrated{suffix}"
    bare = Path(file_names.without_format(given.name) or "checkpoint")
    if bare.name != given.name and bare.suffix not in (".pt", ".pth", ".ckpt", ".bin"):
        return given.with_name(f"{bare.name}.migrated{suffix}")
    return given.with_name(f"{bare.stem}.migrated{suffix if is_safetensors else bare.suffix}")
