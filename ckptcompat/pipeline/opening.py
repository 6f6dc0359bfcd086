"""The steps that every entry point shares: read, date and plan."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeVar

from ckptcompat.core import conversions, limits, originals, selection
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UsageError, errors_name_file
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.reports import Change, MigrationReport
from ckptcompat.core.text import describe_exception, is_remote, is_within
from ckptcompat.core.training_spec import TrainingSpec
from ckptcompat.core.tree import Select, StoredTensor, Tensor, tensors_in
from ckptcompat.engine.plan import Plan, plan
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files.inputs import InputFiles, errors_name_addresses, source_name
from ckptcompat.formats import registry
from ckptcompat.formats.candidate import MemberChoice
from ckptcompat.formats.cluster.deepspeed import pieces
from ckptcompat.formats.output.write import Progress
from ckptcompat.formats.reading import read_checkpoint
from ckptcompat.pipeline import placeholders

Source = str | os.PathLike[str] | IO[bytes] | Mapping[Any, Any]
Given = TypeVar("Given")

# What a Path makes of an address.
_MANGLED = tuple(f"{scheme}:{os.sep}" for scheme in ("hf", "http", "https"))


class OpenCheckpoint:
    """A checkpoint that has been read, with the files that hold its data."""

    def __init__(
        self, source: Source, checkpoint: Checkpoint, files: InputFiles, kept: originals.Originals | None
    ) -> None:
        self.source, self.originals = source, kept
        self.name, self.checkpoint, self.files = source_name(source), checkpoint, files
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.container = registry.BY_ID[checkpoint.container]
        self._tensors = list(tensors_in(checkpoint.root))  # Before any rule changes them.
        self._pieces = pieces.notes(checkpoint.root, Path(self.name).name, f"{checkpoint.saved_as}.pt")

    def selecting(self, select: Select | None) -> AbstractContextManager[Select | None]:
        """What is left of `select` for the tree, once it has chosen the member of an archive."""
        if select in ("", ()) and self.checkpoint.weights_at:  # As for the file of weights alone.
            select = self.checkpoint.weights_at
        return selection.inside(self.checkpoint.members, select)

    def plan(
        self,
        settings: PlanSettings,
        model: ModelSpec | None,
        select: Select | None,
        *,
        strict: bool = True,
        weights_only: bool = False,
        live: TrainingSpec | None = None,
    ) -> Plan:
        """Apply the rules to the tree, in place. Call it once."""
        live = live or TrainingSpec()
        # Some rules read values in order to decide.
        with _torch_defaults(), self.selecting(select) as select:
            return plan(
                self.checkpoint, settings, model, select, strict=strict, weights_only=weights_only, live=live
            )

    def report(self, plan: Plan, new_container: str | None = None) -> MigrationReport:
        """Report what reading and `plan` changed. `new_container` is the id of the output's container."""
        container, changes = self.checkpoint.container, self.checkpoint.conversions
        selected = plan.selected.name if plan.selected else None
        if plan.weights_only and selected:
            changes = list(_within(changes, selected))
        changes = [*changes, *self._pieces, *placeholders.notes(plan)]
        if new_container and (unread := self.checkpoint.unread):
            message = "took only the weights of this folder, and left out the rest"
            hint = "load_state_dict resumes training from the folder itself."
            changes.append(conversions.LEFT_OUT.change(message, *unread, hint=hint))
        new_container = new_container or (container if self.container.is_current else "zip")
        if container not in (new_container, "mapping"):
            message = f"replaced the {self.container.label} with the {registry.label_of(new_container)}"
            changes = [conversions.CONTAINER.change(message), *changes]
        return MigrationReport(
            source=self.name,
            container=container,
            tensors=len(self._tensors),
            tensor_bytes=_total_bytes(self._tensors),
            origin=plan.origin,
            to=str(plan.to),
            changes=(*changes, *plan.changes),
            selected=selected,
            missing_keys=(*plan.fit.missing, *plan.fit.waived) if plan.fit else (),
        )


def is_address(source: object) -> bool:
    if is_remote(source):
        return True
    is_path = isinstance(source, str | os.PathLike)
    return is_path and str(source).startswith(_MANGLED) and not os.path.lexists(str(source))


def fetched(
    source: Given, progress: Progress | None = None, *, is_adapter: bool = False, warns: bool = True
) -> Given | str:
    """The `LocalCopy` of an address, and anything else as it is.

    A call that opens its source more than once does this first, so that all it reads is of one version.
    Without `warns`, it has to report the copy's `doubt` itself.
    """
    if not is_address(source):
        return source
    from ckptcompat.pipeline.downloads.copies import local_copy

    return local_copy(str(source), progress, is_adapter, warns)


@contextmanager
def open_source(
    source: Source,
    select: MemberChoice = None,
    *,
    as_file: bool = False,
    for_live: bool = False,
    with_training: bool = False,
) -> Iterator[OpenCheckpoint]:
    """Read a checkpoint, whose name then goes into errors. An address is fetched first.

    `select` chooses among the checkpoints of an archive: give `plan` the same.
    `as_file` reads a mapping as if it were saved. `for_live` remembers what each plain value was in the file.
    `with_training` also reads what lies beside the weights in a Trainer or Accelerate folder.
    """
    source = fetched(source)
    with errors_name_addresses(source), errors_name_file(source_name(source)), InputFiles() as files:
        try:
            with originals.remembered() if for_live else nullcontext() as kept:
                checkpoint = _read(source, files, select, as_file, with_training)
            yield OpenCheckpoint(source, checkpoint, files, kept)
        except RecursionError:  # Shared references can nest deeper than the pickle that holds them.
            raise limits.too_deep() from None


def rewound(source: Source) -> Source:
    """For a stream that is read several times, each time from its start."""
    if hasattr(source, "seek"):
        source.seek(0)
    return source


def _read(
    source: Source, files: InputFiles, select: MemberChoice, as_file: bool, with_training: bool
) -> Checkpoint:
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 - it never raises.
        from ckptcompat.formats import training_folders

        return training_folders.read(Path(source), files, select, with_training)
    if not isinstance(source, Mapping):
        return read_checkpoint(source, files, select)
    if as_file:
        return _through_a_file(source, files)
    from ckptcompat.tensors.bridge import borrow

    return borrow(source)


def _torch_defaults() -> AbstractContextManager[None]:
    if sys.modules.get("torch") is None:  # Then nobody has set anything.
        return nullcontext()
    from ckptcompat.tensors.ambient import torch_defaults

    return torch_defaults()


def _through_a_file(mapping: Mapping[Any, Any], files: InputFiles) -> Checkpoint:
    """Save a mapping and read it back, which turns the caller's objects into plain values as a file's are."""
    import torch

    try:
        file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        torch.save(mapping if isinstance(mapping, dict) else dict(mapping), file)
    except Exception as error:
        cause = f"torch cannot save it: {describe_exception(error)}"
        raise UsageError(cause, "Take that value out of the mapping.") from error
    file.seek(0)
    return replace(read_checkpoint(file, files), container="mapping", evidence=[])


def _total_bytes(tensors: list[Tensor]) -> int:
    storages = {part.storage for tensor in tensors for part in tensor.parts}
    others = {t.identity: t.nbytes for t in tensors if type(t) is not StoredTensor and t.layout == "dense"}
    return sum(storage.nbytes for storage in storages) + sum(others.values())


def _within(changes: list[Change], path: str) -> Iterator[Change]:
    for change in changes:
        keys = tuple(key for key in change.keys if is_within(key, [path]))
        if keys or not change.keys:
            yield replace(change, keys=keys)
