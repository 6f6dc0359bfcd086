"""The steps that every entry point shares: read, date and plan."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING, Any

from ckptcompat.engine.options import Options
from ckptcompat.engine.plan import Plan, Planner
from ckptcompat.engine.selection import Select
from ckptcompat.errors import UsageError, concerning
from ckptcompat.formats import open_checkpoint
from ckptcompat.formats.checkpoint import Checkpoint
from ckptcompat.reports import Change, MigrationReport
from ckptcompat.text import describe_exception
from ckptcompat.tree import StoredTensor, Tensor, tensors_in

if TYPE_CHECKING:
    from torch import nn

Source = str | os.PathLike[str] | IO[bytes] | Mapping[Any, Any]


@dataclass
class Opened:
    name: str
    checkpoint: Checkpoint

    def plan(
        self,
        options: Options,
        model: nn.Module | None,
        select: Select | None,
        *,
        strict: bool = True,
        weights_only: bool = False,
    ) -> tuple[Plan, MigrationReport]:
        target = None
        if model is not None:
            from ckptcompat.live.models import describe

            target = describe(model)
        checkpoint = self.checkpoint
        tensors = list(tensors_in(checkpoint.root))
        planner = Planner(checkpoint.root, checkpoint.evidence, checkpoint.origin_record, options)
        plan = planner.plan(target, select, strict, weights_only)
        selected = plan.selected.name if plan.selected else None
        conversions = checkpoint.conversions
        if weights_only and selected:
            conversions = list(_within(conversions, selected))
        return plan, MigrationReport(
            source=self.name,
            container=checkpoint.container,
            tensors=len(tensors),
            tensor_bytes=_total_bytes(tensors),
            origin=plan.origin,
            to=str(options.to),
            changes=(*conversions, *plan.changes),
            selected=selected,
        )


@contextmanager
def open_source(source: Source, *, for_writing: bool = False) -> Iterator[Opened]:
    """Errors raised while it is open name the source."""
    name = _name_of(source)
    with concerning(name):
        if not isinstance(source, Mapping):
            with open_checkpoint(source) as checkpoint:
                yield Opened(name, checkpoint)
        elif for_writing:
            with _through_a_file(source) as checkpoint:
                yield Opened(name, checkpoint)
        else:
            from ckptcompat.live.tensors import borrow

            yield Opened(name, borrow(source))


@contextmanager
def _through_a_file(mapping: Mapping[Any, Any]) -> Iterator[Checkpoint]:
    """Reading what torch saves turns the caller's objects into plain values just as a file's are."""
    import torch

    with tempfile.TemporaryFile() as file:
        try:
            torch.save(mapping if isinstance(mapping, dict) else dict(mapping), file)
        except Exception as error:
            cause = f"torch cannot save it: {describe_exception(error)}"
            raise UsageError(cause, "Take that value out of the mapping.") from error
        file.seek(0)
        with open_checkpoint(file) as checkpoint:
            yield replace(checkpoint, container="mapping", evidence=[])


def _name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = None if isinstance(source, Mapping) else getattr(source, "name", None)
    return name if isinstance(name, str) else f"<{type(source).__name__}>"


def _total_bytes(tensors: list[Tensor]) -> int:
    storages = {tensor.storage for tensor in tensors if isinstance(tensor, StoredTensor)}
    others = {t.identity: t.numel * t.dtype.itemsize for t in tensors if not isinstance(t, StoredTensor)}
    return sum(storage.nbytes for storage in storages) + sum(others.values())


def _within(conversions: list[Change], path: str) -> Iterator[Change]:
    for change in conversions:
        keys = tuple(key for key in change.keys if f"{key}.".startswith(f"{path}."))
        if keys or not change.keys:
            yield replace(change, keys=keys)
