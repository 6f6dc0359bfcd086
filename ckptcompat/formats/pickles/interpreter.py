"""Turns the inert records of a pickle into the lazy tree."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.reports import EmbeddedSource, Evidence
from ckptcompat.core.tree import TorchValue, TreePath
from ckptcompat.formats import fingerprints
from ckptcompat.formats.pickles import lost_tensors
from ckptcompat.formats.pickles.builders import (
    modules,
    numpy,
    optimizers,
    python,
    special_tensors,
    tensors,
    torch_objects,
)
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import Call, Global, NoPlainForm, PersistentId, Python2Text, name_of

_FAMILIES = python, numpy, tensors, torch_objects, special_tensors
_BUILDERS = {name: build for family in _FAMILIES for name, build in family.BUILDERS.items()}


def _build_other(reader: ReadContext, call: Call, path: TreePath) -> Any:
    from ckptcompat.formats.pickles.builders import configs, enums  # Plain weights need neither.

    for build in (enums.build, configs.build):
        if (value := build(reader, call, path)) is not None:
            return value
    return python.build_object(reader, call, path)


class Interpreter(ReadContext):
    """Hands each record to the builder for its kind."""

    def checkpoint(self, container: str, evidence: Iterable[Evidence] = ()) -> Checkpoint:
        """Convert the whole pickle. `evidence` is what the container has shown of its release."""
        if (readers := _kept.get()) is not None:
            readers.append(self)
        root = self.convert(self.saved.root, ())
        for path, record, message in self.named_if_unused:
            if id(record) not in self._done:
                self.note(conversions.LEFT_OUT, message, path)
        if self.keep_if_unreferenced or self.set_aside:
            lost_tensors.account_for(self, root, set(self._done))
        dated = [*evidence, *fingerprints.of_pickle(self.saved.names, self.saved.is_python2)]
        # A module's class is saved as ("module", class, file, source).
        sources = [
            EmbeddedSource(name_of(reference), reference.value[3])
            for reference in self.saved.persistent_ids
            if isinstance(reference.value, tuple)
            and len(reference.value) == 4
            and [*map(type, reference.value)] == [str, Global, str, str]
        ]
        checkpoint = Checkpoint(root, container, dated, self.log.changes(), has_nested=self.has_nested)
        checkpoint.recorded = self.recorded
        return replace(checkpoint, names=self.saved.names, layers=self.layers, sources=sources)

    def _build(self, record: Any, path: TreePath) -> Any:
        match record:
            case Call():
                if build := _BUILDERS.get(record.name):
                    try:
                        return build(self, record, path)
                    except NoPlainForm as oddity:
                        if tensors.is_tensor(record):
                            return tensors.build_parts(self, record, path, str(oddity))
                        return python.build_object(self, record, path)
                if tensors.is_share(record.name):
                    return tensors.build_share(self, record, path)
                if modules.is_module(self, record):
                    return modules.build_state_dict(self, record, path)
                return (optimizers.builder_for(record) or _build_other)(self, record, path)
            case list():
                return self.convert_items(record, path)
            case tuple():
                return tuple(self.convert_items(record, path))
            case Python2Text():
                return self._decode(record, path)
            case Global(name) if name in torch_objects.CONSTANTS:
                return TorchValue(name)
            case Global(name) if torch_objects.is_like_a_dtype(name):
                self.note(conversions.CODE, "replaced an unknown dtype with its name", path)
                return name_of(record)
            case Global() | PersistentId(("module", *_)):
                self.note(conversions.CODE, "replaced a class or function with its name", path)
                return name_of(record)
            case PersistentId(_, Call() as tensor):
                return self.convert(tensor, path)
            case PersistentId():
                return tensors.build_bare_storage(self, record, path)
            case int():
                self.note(conversions.PLAIN, "wrote a huge integer as hexadecimal text", path)
                return hex(record)
            case bytearray():
                self.notice(record)
        return record

    def _is_flat(self, record: Any) -> bool:
        if isinstance(record, list | tuple):
            return not any(isinstance(item, Call | list | tuple) for item in record)
        return (
            not isinstance(record, Call) or tensors.is_tensor(record) or record.name in torch_objects.BUILDERS
        )

    def _decode(self, text: Python2Text, path: TreePath) -> str:
        data = text.encode("latin-1")
        try:
            return data.decode("utf-8")
        except UnicodeDecodeError:
            self.note(conversions.TEXT, "read a Python 2 string as Latin-1, since it is not UTF-8", path)
            return data.decode("latin-1")


_kept: ContextVar[list[Interpreter] | None] = ContextVar("kept", default=None)


@contextmanager
def kept() -> Iterator[list[Interpreter]]:
    """Gather the reader of each pickle that is read meanwhile, whose records are otherwise dropped."""
    token = _kept.set(readers := list[Interpreter]())
    try:
        yield readers
    finally:
        _kept.reset(token)
