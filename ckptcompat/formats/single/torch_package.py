"""Reads the pickles of a `torch.package` file. The source in it is only listed, never imported.

A resource is the record `PACKAGE/RESOURCE`. All share the storages `.data/KEY.storage`. A scripted module is
pickled apart, in `.data/ts_code/NUMBER/`.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from ckptcompat.core import conversions, tally
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.reports import EmbeddedSource, Evidence
from ckptcompat.core.tree import Storage
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import ParsedPickle
from ckptcompat.formats.pickles.records import NESTED_STARTS, Call, Global, PersistentId, dict_record
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.formats.single import torchscript
from ckptcompat.formats.single.torch_zip import ZipFolder, read_inner

_MARK = ".data/extern_modules"
_SCRIPTS = ".data/ts_code/"
_PACKAGED = Evidence("it is a torch.package file", "1.8")
_SETTINGS = "version", "byteorder"


def read(candidate: Candidate) -> Checkpoint | None:
    archive = candidate.zip_archive
    marked = [name for name in archive.named if name.partition("/")[2] == _MARK]
    if not marked:
        return None
    if len(marked) > 1:
        raise UnreadableError("this zip holds several unpacked torch.package files", "Name one of them.")
    # Resources and code are found by their names, so a damaged name would hide one.
    for record in archive.members.values():
        record.check_header()
    records = ZipFolder(archive, marked[0].removesuffix(_MARK), candidate.outer_size)
    resources = [
        name
        for name in records
        if not (name.startswith(".data/") or name.endswith((".py", "/")) or name in _SETTINGS)
    ]
    heads = {name: archive.record(records.folder + name).head() for name in resources}
    pickles = [name for name in resources if heads[name].startswith(NESTED_STARTS[:-1])]
    zips = [name for name in resources if heads[name].startswith(b"PK") and b"/data.pkl" in heads[name][:300]]
    if not (names := [*pickles, *zips]):
        next_step = "Use the checkpoint that it was made from."
        raise UnreadableError("this torch.package file holds no pickle, and so no weights", next_step)

    tally.current().is_shared = True
    checkpoint = _Pickles(records).read(pickles, is_alone=len(names) == 1)
    for name in zips:  # What `torch.save` wrote, added with `save_binary`.
        checkpoint.include(inner := read_inner(candidate, records, name), name if len(names) > 1 else "")
        checkpoint.root = checkpoint.root | {name: inner.root} if len(names) > 1 else inner.root
    if others := sorted(set(resources) - set(names)):
        for name in others:
            archive.record(records.folder + name).check()  # It may be a pickle with a damaged start.
        checkpoint.conversions.append(conversions.LEFT_OUT.change("left out an extra file", *others))
    checkpoint.sources += [
        EmbeddedSource(name.removeprefix(f"{_SCRIPTS}code/"), text)
        for name, text in torchscript.code_in(records, "").items()
    ]
    return torchscript.unmangled(checkpoint)


class _Pickles:
    """Reads the pickles of a package as one, so that they share their storages and the limits."""

    def __init__(self, records: ZipFolder) -> None:
        self._records = records
        self._saved = ParsedPickle(None, 3, False, set(), [], 0)
        self._scripts = cache(self._parse_script)

    def read(self, names: list[str], is_alone: bool) -> Checkpoint:
        roots = {name: self._parse(name) for name in names}
        self._saved.root = roots[names[0]] if names and is_alone else dict_record(roots)
        reduced = [x for x in self._saved.persistent_ids if _reduction(x)]
        for reference in reduced:  # The reader's budget goes by the bytes of all pickles.
            match _reduction(reference):
                case Global("torch.jit._script.unpackage_script_module"), (number,):
                    self._scripts(_number(number))
        reader = Interpreter(self._saved, self._storage, self._records.log)
        calls: dict[int, Call] = {}
        for reference in reduced:
            if id(reference.value) not in calls:
                calls[id(reference.value)] = call = self._call(reference, reader)
                reader.set_aside.append(((call.name,), call))
            reference.target = calls[id(reference.value)]
        if reduced:
            _resolve([self._saved.root, *calls.values()], reader.spend)
        return reader.checkpoint("package", [_PACKAGED])

    def _parse(self, name: str) -> Any:
        saved = self._records.parse(name)
        for reference in saved.persistent_ids:
            match reference.value:
                case ("storage", cls, int(key), *rest) if key.bit_length() <= 64:
                    reference.value = ("storage", cls, str(key), *rest)
        self._saved.names |= saved.names
        self._saved.persistent_ids += saved.persistent_ids
        self._saved.nbytes += saved.nbytes
        return saved.root

    def _parse_script(self, number: str) -> tuple[Any, Any]:
        return self._parse(f"{_SCRIPTS}{number}/data.pkl"), self._parse(f"{_SCRIPTS}{number}/constants.pkl")

    def _storage(self, stored: StorageId) -> Storage:
        # A scripted module gives the whole name.
        key = f"{stored.key.removesuffix('.storage')}.storage"
        return self._records.storage(stored._replace(key=key), ".data/")

    @cached_property
    def _registered(self) -> torchscript.Registered:
        return torchscript.registered_names(torchscript.code_in(self._records, f"{_SCRIPTS}code/"))

    def _call(self, reference: PersistentId, reader: Interpreter) -> Call:
        """The record that a plain pickle would have for an object that packages itself."""
        match _reduction(reference):
            case Global("torch.jit._script.unpackage_script_module"), (number,):
                return torchscript.as_pickled(*self._scripts(_number(number)), self._registered, reader)
            case Global("torch.fx.graph_module.reduce_package_graph_module"), args:
                return Call(Global("torch.fx.graph_module.reduce_graph_module"), args)
            case function, args:
                return Call(function, args)
        raise AssertionError


def _reduction(reference: PersistentId) -> tuple[Any, tuple[Any, ...]] | None:
    """The function and the arguments that `__reduce_package__` gave."""
    match reference.value:
        case ("reduce_package", *_, function, tuple(args)):
            return function, args
    return None


def _number(value: Any) -> str:
    if not isinstance(value, str):
        raise damaged("a reference to a scripted module is malformed")
    return value[:20]


def _resolve(pending: list[Any], spend: Callable[[int], None]) -> None:
    """Put each object in the place of the references to it, where a module looks for its layers."""
    seen: set[int] = set()
    while pending:
        record = pending.pop()
        if not isinstance(record, Call | list | tuple) or id(record) in seen:
            continue
        seen.add(id(record))
        if isinstance(record, Call):
            pending += record.args, record.state, record.items, record.entries
            continue
        spend(len(record) // 8)
        if isinstance(record, list):
            record[:] = [x.target or x if isinstance(x, PersistentId) else x for x in record]
        pending += record
