"""`migrate_all`: many files or whole folders, of which one that fails does not stop the rest."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from ckptcompat.api.migrate import check_destination, fetched_source, migrate_one
from ckptcompat.api.signatures import check_arguments, check_callbacks
from ckptcompat.core.errors import CheckpointError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import MigrateOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.reports import MigrationReport, Record
from ckptcompat.core.tree import Select
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files.inputs import source_name
from ckptcompat.formats import file_names
from ckptcompat.formats.discovery import checkpoints_below, is_one_checkpoint
from ckptcompat.pipeline.opening import fetched, is_address, open_source
from ckptcompat.pipeline.output import name_in_folder, output_for

# A path, or the local copy of an address.
Input = Path | str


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


# Not `@public`, because `**options` is part of the released signature.
def migrate_all(
    sources: PathName | Iterable[PathName],
    destination: PathName | None = None,
    *,
    to: str = "2.x",
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> BatchReport:
    """Migrate each of the files in `sources`, and every checkpoint below each of the folders.

    The outputs keep their names and subfolders under the folder `destination`; without one, each is written
    beside its input, or for an address into the working folder. `options` are those of `migrate`. `progress`
    is given the checkpoints done and in all.
    """
    check_arguments("migrate_all", inspect.signature(MigrateOptions), (), options)
    check_callbacks({"progress": progress})
    checked = MigrateOptions(to=to, **options)
    check_destination(checked, destination)
    if checked.adapter:
        cause = f"{spell('adapter')} is merged into the one checkpoint that it was trained on"
        raise UsageError(cause, "Give that one alone to `migrate`.")
    settings = PlanSettings.parse(checked.to, checked, checked.form)
    if destination is not None:
        file_names.check_output_folder(destination)
    folder = None if destination is None else Path(destination)
    given = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not given or not all(isinstance(source, str | os.PathLike) for source in given):
        raise UsageError("sources= takes one path or more", "For a stream or a mapping, use `migrate`.")
    checked = replace(checked, reference=fetched(checked.reference))
    inputs: dict[Input, Path] = {}
    migrations, refusals = [], []
    for place in dict.fromkeys(given):
        if not is_address(place):
            inputs.update(_inputs(Path(place), folder))
            continue
        try:
            inputs[fetched_source(os.fspath(place), checked)] = Path()
        except CheckpointError as error:
            refusals.append(_refusal(error.file or source_name(place), error))
    outputs = dict.fromkeys(inputs) if checked.in_place else _outputs(inputs, folder, checked)

    for done, (source, output) in enumerate(outputs.items(), 1):
        try:
            migrations.append(migrate_one(source, output, checked, settings))
        except CheckpointError as error:
            refusals.append(_refusal(source_name(source), error))
        if progress:
            progress(done, len(outputs))
    return BatchReport(tuple(migrations), tuple(refusals))


def _refusal(name: str, error: CheckpointError) -> Refusal:
    cause = error.cause if error.file in (None, name) else f"{error.file}: {error.cause}"
    return Refusal(name, type(error).__name__, cause, error.next_step, error.exit_code)


def default_output(source: Input, to: Version, select: Select | None, format: str | None = None) -> Path:
    """Where `migrate` would write. The suffix depends on what the file really is."""
    with open_source(source, select) as opened:
        path = output_for(opened, None, MigrateOptions(to=str(to), format=format)).path
    assert path is not None
    return path


def _inputs(source: Path, destination: Path | None) -> Iterator[tuple[Path, Path]]:
    """Each checkpoint, and its subfolder in the destination."""
    if not os.path.isdir(source) or is_one_checkpoint(source):  # noqa: PTH112
        yield source, Path()
    elif found := checkpoints_below(source, skip=destination):
        yield from ((path, path.parent.relative_to(source)) for path in found)
    else:
        raise UsageError("there is no checkpoint below this folder", "Check the path.", file=str(source))


def _outputs(
    inputs: dict[Input, Path], folder: Path | None, options: MigrateOptions
) -> dict[Input, Path | None]:
    """The output of each input. None for a file that cannot be read, of which `migrate` will say why."""
    outputs: dict[Input, Path | None] = dict.fromkeys(inputs)
    for source, subfolder in inputs.items():
        with suppress(CheckpointError):
            beside = default_output(source, options.to, options.select, options.format)
            outputs[source] = folder / subfolder / name_in_folder(beside) if folder else beside
    if not folder:  # What an earlier run wrote is no input.
        earlier = set(outputs.values())
        outputs = {source: output for source, output in outputs.items() if source not in earlier}

    originals = {os.path.realpath(source): source for source in outputs}
    claimed: dict[str, Input] = {}
    for source, output in outputs.items():
        if output is None:
            continue
        if original := originals.get(os.path.realpath(output)):
            raise UsageError(
                f"an output would replace the input {source_name(original)}",
                f"Name another folder with {spell('destination')}.",
            )
        # Some file systems ignore case.
        if (other := claimed.setdefault(os.path.realpath(output).casefold(), source)) != source:
            raise UsageError(
                f"{source_name(other)} and {source_name(source)} would both become {output}",
                "Name a folder that holds both, so that its subfolders are kept, or migrate them one by one.",
            )
    return outputs
