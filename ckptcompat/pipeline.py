"""The steps that every entry point shares: read, date and plan."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any

from ckptcompat.engine.dating import PICKLED_OPTIMIZER
from ckptcompat.engine.options import Options
from ckptcompat.engine.plan import Plan, Planner
from ckptcompat.engine.selection import Select
from ckptcompat.errors import UsageError, concerning
from ckptcompat.formats import conversions, limits, read_checkpoint
from ckptcompat.formats.checkpoint import CONTAINERS, Checkpoint
from ckptcompat.formats.files import Files
from ckptcompat.reports import Change, MigrationReport
from ckptcompat.text import describe_exception
from ckptcompat.tree import StoredTensor, Tensor, tensors_in

if TYPE_CHECKING:
    from torch import nn

Source = str | os.PathLike[str] | IO[bytes] | Mapping[Any, Any]


# What default `torch.load` or the safetensors library opens as it is.
_CURRENT = frozenset({"zip", "safetensors", "sharded-safetensors", "sharded", "mapping"})


class Opened:
    def __init__(self, name: str, checkpoint: Checkpoint, files: Files) -> None:
        self.name, self.checkpoint, self.files = name, checkpoint, files
        self._tensors = list(tensors_in(checkpoint.root))  # Before any rule changes them.

    def planner(self, options: Options) -> Planner:
        checkpoint = self.checkpoint
        is_pickled = any(change.rule == conversions.OPTIMIZER.id for change in checkpoint.conversions)
        evidence = checkpoint.evidence + [PICKLED_OPTIMIZER] * is_pickled
        return Planner(checkpoint.root, evidence, checkpoint.origin_record, options)

    def plan(
        self,
        options: Options,
        model: nn.Module | None,
        select: Select | None,
        *,
        strict: bool = True,
        weights_only: bool = False,
    ) -> Plan:
        target = None
        if model is not None:
            from ckptcompat.live.models import describe

            target = describe(model)
        return self.planner(options).plan(target, select, strict, weights_only)

    def report(self, plan: Plan, new_container: str | None = None) -> MigrationReport:
        container, changes = self.checkpoint.container, self.checkpoint.conversions
        selected = plan.selected.name if plan.selected else None
        if plan.weights_only and selected:
            changes = list(_within(changes, selected))
        new_container = new_container or (container if container in _CURRENT else "zip")
        if container not in (new_container, "mapping"):
            message = f"replaced the {CONTAINERS[container]} with the {CONTAINERS[new_container]}"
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


@contextmanager
def open_source(source: Source, *, as_file: bool = False) -> Iterator[Opened]:
    """Errors raised while it is open name the source. `as_file` reads a mapping as if it had been saved."""
    name = _name_of(source)
    with concerning(name), Files() as files:
        try:
            if not isinstance(source, Mapping):
                checkpoint = read_checkpoint(source, files)
            elif as_file:
                checkpoint = _through_a_file(source, files)
            else:
                from ckptcompat.live.tensors import borrow

                checkpoint = borrow(source)
            yield Opened(name, checkpoint, files)
        except RecursionError:  # Shared references can nest deeper than the pickle that holds them.
            raise limits.too_deep() from None


def _through_a_file(mapping: Mapping[Any, Any], files: Files) -> Checkpoint:
    """Reading what torch saves turns the caller's objects into plain values just as a file's are."""
    import tempfile

    import torch

    try:
        file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        torch.save(mapping if isinstance(mapping, dict) else dict(mapping), file)
    except Exception as error:
        cause = f"torch cannot save it: {describe_exception(error)}"
        raise UsageError(cause, "Take that value out of the mapping.") from error
    file.seek(0)
    return replace(read_checkpoint(file, files), container="mapping", evidence=[])


def _name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = None if isinstance(source, Mapping) else getattr(source, "name", None)
    return name if isinstance(name, str) else f"<{type(source).__name__}>"


def _total_bytes(tensors: list[Tensor]) -> int:
    storages = {part.storage for tensor in tensors for part in tensor.parts}
    others = {t.identity: t.nbytes for t in tensors if type(t) is not StoredTensor and t.layout == "dense"}
    return sum(storage.nbytes for storage in storages) + sum(others.values())


def _within(changes: list[Change], path: str) -> Iterator[Change]:
    for change in changes:
        keys = tuple(key for key in change.keys if f"{key}.".startswith(f"{path}."))
        if keys or not change.keys:
            yield replace(change, keys=keys)
