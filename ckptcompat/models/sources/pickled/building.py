"""Rebuilds a pickled model as `torch_load` does, and nothing else of its file."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from ckptcompat.core import conversions
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.parts import DictAt, find_parts
from ckptcompat.core.reports import Change
from ckptcompat.core.text import dotted
from ckptcompat.engine import steps
from ckptcompat.engine.provenance import Provenance
from ckptcompat.formats.pickles.builders import modules
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import Call, fields_of
from ckptcompat.models import layers
from ckptcompat.models.rebuilding.naming import Names
from ckptcompat.models.rebuilding.objects import ObjectRebuilder
from ckptcompat.models.rebuilding.trust import Trusted
from ckptcompat.models.rebuilding.values import TextCodec
from ckptcompat.models.sources.blueprint import Blueprint, Saved
from ckptcompat.models.sources.named_classes import callers_classes, spec_for
from ckptcompat.models.sources.pickled.choosing import chosen
from ckptcompat.models.sources.pickled.libraries import LibraryClasses, check_kernels, renew_kernel_slots
from ckptcompat.models.sources.pickled.needs import Need, needed
from ckptcompat.pipeline.opening import OpenCheckpoint
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import Materializer

# The wrappers that compute what their one child does.
_WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
}
_MOST_NAMED = 20


class _Rebuilt(NamedTuple):
    model: nn.Module
    changes: list[Change]


def blueprint(saved: Saved, opened: OpenCheckpoint, found: DictAt) -> Blueprint:
    callers, libraries = callers_classes(saved.classes), LibraryClasses()

    def trusted(name: str) -> type | None:
        return callers(name) or libraries(name)

    def build() -> nn.Module:
        if unused:
            return unused.pop()
        # A copy would fail on weight norm, and would keep a second model in memory.
        with saved.opened() as again:
            if not (same := chosen(again, saved.select)):
                raise UsageError("it has changed, and holds no pickled model now", "Try again.")
            return _rebuilt(again, same, trusted, libraries).model

    model, changes = _rebuilt(opened, found, trusted, libraries)
    unused = [model]
    for library, version in libraries.versions.items():
        message = f"took the classes of {library} {version}".rstrip()
        hint = "They may compute otherwise than those that saved the model. A reference shows that."
        changes.insert(0, steps.LIBRARY_CLASSES.change(message, hint=hint))
    kind, place = type(model), dotted(found[0])
    is_torchs = getattr(nn, kind.__name__, None) is kind
    name = f"torch.nn.{kind.__name__}" if is_torchs else _unwrapped(*_record(opened, found)).name
    basis = f"from the model pickled in {place or 'the file'}"
    return Blueprint(name, build, basis, tuple(changes), disproves=(conversions.MODULE.id,))


def _record(opened: OpenCheckpoint, found: DictAt) -> tuple[ReadContext, Call]:
    recorded = opened.checkpoint.recorded[id(found[1])]
    return recorded.reader, recorded.record


def _unwrapped(reader: ReadContext, record: Call) -> Call:
    seen = set[Call]()
    while record.name in _WRAPPERS and record not in seen:
        seen.add(record)
        child = fields_of(fields_of(modules.state_of(record))["_modules"]).get(_WRAPPERS[record.name])
        record = child if isinstance(child, Call) and modules.is_module(reader, child) else record
    return record


def _rebuilt(opened: OpenCheckpoint, found: DictAt, trusted: Trusted, libraries: LibraryClasses) -> _Rebuilt:
    reader, record = _record(opened, found)
    names = Names(trusted, reader.saved.names, spell("classes"))
    age = Provenance.of(opened.checkpoint, find_parts(opened.checkpoint.root)).age
    rebuilder = ObjectRebuilder(reader, Materializer(), TextCodec("utf-8", "strict"), names, age)
    with torch_defaults():
        model = rebuilder.part(_unwrapped(reader, record), ())
    opened.files.check_unchanged()
    if not isinstance(model, nn.Module):
        cause = f"the pickled model comes back as a {type(model).__name__}, not a torch.nn.Module"
        raise UsageError(cause, f"Give {spell('classes')} the class that was saved.")
    check_kernels(rebuilder.made)
    renew_kernel_slots(model)
    if absent := needed(model):
        raise _refusal(absent, names, libraries.troubles)
    return _Rebuilt(model, [replace(change, path=dotted(found[0])) for change in rebuilder.changes()])


def _refusal(absent: list[Need], names: Names, troubles: dict[str, str]) -> UsageError:
    listed = ", ".join(each.name for each in absent[:_MOST_NAMED])
    listed += f" and {len(absent) - _MOST_NAMED:,} more" if absent[_MOST_NAMED:] else ""
    cause = f"the pickled model needs {listed}"
    build_it = f"Name the code that builds the model, as in {spell(model='models/net.py:Net')}."
    for each in absent:
        if refusal := layers.refusal(each.name):
            return UsageError(refusal.cause, build_it)
        if trouble := troubles.get(library := each.name.partition(".")[0]):
            return UsageError(f"{cause}, and importing {library} raised {trouble}", f"Install {library}.")
    if contested := [each.name for each in absent if each.name in names.contested]:
        return UsageError(cause, names.absent(contested[0]).next_step)
    # A function, or a class in a place where trusting it does not help.
    if others := [each.name for each in absent if not _could_be_trusted(each, names)]:
        return UsageError(f"{cause}. A file cannot supply {others[0]}", build_it)
    specs = [spec_for(each.name) for each in absent[:_MOST_NAMED]]
    file = ", where FILE.py defines the class" if any(x.startswith("FILE.py:") for x in specs) else ""
    return UsageError(cause, f"If you trust that code, add {spell(classes=specs)}{file}.")


def _could_be_trusted(need: Need, names: Names) -> bool:
    *_, bare = parts = need.name.split(".")
    is_name = all(part.isidentifier() for part in parts) and parts[0] not in ("torch", "__torch__")
    return (
        is_name and (need.is_instance or not bare.lstrip("_")[:1].islower()) and not names.class_of(need.name)
    )
