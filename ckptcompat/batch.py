"""`migrate_all`: many files or whole folders, of which one that fails does not stop the rest."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from packaging.version import Version

from ckptcompat.discovery import checkpoints_below, is_one_checkpoint
from ckptcompat.engine import releases
from ckptcompat.engine.options import Choices, Options
from ckptcompat.errors import CheckpointError, UsageError, WriteError
from ckptcompat.migration import migrate
from ckptcompat.output import Output
from ckptcompat.pipeline import open_source
from ckptcompat.reports import MigrationReport, Record

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Refusal(Record):
    """The error that `migrate` raised for one checkpoint."""

    source: str
    type: str
    cause: str
    next_step: str
    exit_code: int


@dataclass(frozen=True)
class BatchReport(Record):
    migrations: tuple[MigrationReport, ...]
    refusals: tuple[Refusal, ...]

    _derived = ("needs_migration",)

    @property
    def needs_migration(self) -> bool:
        return any(report.needs_migration for report in self.migrations)

    @property
    def exit_code(self) -> int:
        return max((refusal.exit_code for refusal in self.refusals), default=0)


def migrate_all(
    sources: PathName | Iterable[PathName],
    destination: PathName | None = None,
    *,
    to: str = "2.x",
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> BatchReport:
    """Migrate each of the files, and every checkpoint below each of the folders.

    The outputs keep their names and subfolders under the folder `destination`; without one, each is written
    beside its input. `options` are those of `migrate`. `progress` gets the checkpoints done and in all.
    """
    release = releases.resolve(to)
    Options.parse(
        release, Choices.of(*(options.get(field.name, ()) for field in fields(Choices))), options.get("form")
    )
    folder = None if destination is None else Path(destination)
    given = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not given or not all(isinstance(source, str | os.PathLike) for source in given):
        raise UsageError("sources= takes one path or more", "For a stream or a mapping, use `migrate`.")
    inputs = dict(_inputs(map(Path, given), folder))
    if options.get("in_place") and folder:
        raise UsageError("--in-place names the outputs already", "Leave out -o.")
    outputs = dict.fromkeys(inputs) if options.get("in_place") else _outputs(inputs, folder, release)

    migrations, refusals = [], []
    for done, (source, output) in enumerate(outputs.items(), 1):
        try:
            if folder and output and not options.get("dry_run"):
                make_folder(output.parent)
            migrations.append(migrate(source, output, to=to, **options))
        except CheckpointError as error:
            cause = error.cause if error.file in (None, str(source)) else f"{error.file}: {error.cause}"
            refusals.append(
                Refusal(str(source), type(error).__name__, cause, error.next_step, error.exit_code)
            )
        if progress:
            progress(done, len(outputs))
    return BatchReport(tuple(migrations), tuple(refusals))


def names_many(sources: list[str], destination: str | None) -> bool:
    """Whether a command line asks for `migrate_all`."""
    folder = Path(sources[0])
    if len(sources) > 1 or not os.path.isdir(folder) or is_one_checkpoint(folder):  # noqa: PTH112
        return len(sources) > 1
    wants_folder = destination is not None and (
        destination.endswith(("/", os.sep)) or Path(destination).is_dir()
    )
    found = checkpoints_below(folder)
    return len(found) > 1 or any(wants_folder or path.parent != folder or path.is_dir() for path in found)


def default_output(source: Path, to: Version) -> Path:
    """Where `migrate` would write. The suffix depends on what the file really is."""
    with open_source(source) as opened:
        path = Output.choose(source, opened, None, to, None).path
    assert path is not None
    return path


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"cannot make this folder: {error.strerror or error}"
        raise WriteError(cause, "Check the path and its permissions.", file=str(folder)) from error


def _inputs(sources: Iterable[Path], destination: Path | None) -> Iterator[tuple[Path, Path]]:
    """Each checkpoint, and its subfolder in the destination."""
    for source in sources:
        if not os.path.isdir(source) or is_one_checkpoint(source):  # noqa: PTH112
            yield source, Path()
        elif found := checkpoints_below(source, skip=destination):
            yield from ((path, path.parent.relative_to(source)) for path in found)
        else:
            raise UsageError("there is no checkpoint below this folder", "Check the path.", file=str(source))


def _outputs(inputs: dict[Path, Path], folder: Path | None, to: Version) -> dict[Path, Path | None]:
    """None for a file that cannot be read, of which `migrate` will say why."""
    outputs: dict[Path, Path | None] = dict.fromkeys(inputs)
    for source, subfolder in inputs.items():
        with suppress(CheckpointError):
            beside = default_output(source, to)
            name = "".join(beside.name.rsplit(".migrated", 1))
            outputs[source] = folder / subfolder / name if folder else beside
    if not folder:  # What an earlier run wrote is no input.
        earlier = set(outputs.values())
        outputs = {source: output for source, output in outputs.items() if source not in earlier}

    originals = {os.path.realpath(source): source for source in outputs}
    claimed: dict[str, Path] = {}
    for source, output in outputs.items():
        if output is None:
            continue
        if original := originals.get(os.path.realpath(output)):
            raise UsageError(f"an output would replace the input {original}", "Name another folder with -o.")
        # Some file systems ignore case.
        if (other := claimed.setdefault(os.path.realpath(output).casefold(), source)) != source:
            raise UsageError(
                f"{other} and {source} would both become {output}",
                "Name a folder that holds both, so that its subfolders are kept, or migrate them one by one.",
            )
    return outputs
