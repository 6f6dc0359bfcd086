"""Reads the tensors of a TorchScript archive. Its code is only searched as text, never compiled."""

import re
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.reports import EmbeddedSource, Layer
from ckptcompat.core.tree import Storage
from ckptcompat.files.zip.reader import ZipArchive
from ckptcompat.formats.indexes import as_corruption
from ckptcompat.formats.pickles.builders.modules import as_module
from ckptcompat.formats.pickles.builders.tensors import is_tensor
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.records import DICT, Call, fields_of
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.formats.single import torch_zip, torchscript_json

_COPY = re.compile(r"___torch_mangle_\d+\.")
_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n(?:  __parameters__ = \[(.*)\]\n)?(?:  __buffers__ = \[(.*)\]\n)?", re.M
)


def read(archive: ZipArchive, folder: str) -> Checkpoint:
    code = {
        name.removeprefix(f"{folder}code/"): archive.read(name, limits.JSON_BYTES).decode(errors="replace")
        for name in archive.members
        if name.startswith(f"{folder}code/") and name.endswith(".py")
    }
    log = conversions.ConversionLog()
    records = torch_zip.ZipFolder(archive, folder, log)
    if "model.json" in records:
        checkpoint = torchscript_json.read(records, log)
    else:
        checkpoint = _read_pickled(records, code, log)
    for name in sorted(records):
        if name.startswith("extra/"):
            checkpoint.conversions.append(conversions.LEFT_OUT.change("left out an extra file", name))
    # Compiling a class a second time only numbers its name.
    checkpoint.names = {_COPY.sub("", name) for name in checkpoint.names}
    checkpoint.layers = [Layer(layer.path, _COPY.sub("", layer.type)) for layer in checkpoint.layers]
    checkpoint.sources = [EmbeddedSource(name, text) for name, text in code.items()]
    return checkpoint


def _read_pickled(
    records: torch_zip.ZipFolder, code: dict[str, str], log: conversions.ConversionLog
) -> Checkpoint:
    saved, constants = records.parse("data.pkl"), records.parse("constants.pkl")
    saved.names |= constants.names
    for reference in constants.persistent_ids:
        match reference.value:
            case ("storage", cls, str(key), *rest):  # Both pickles number their storages from 0.
                reference.value = ("storage", cls, f"constants/{key}", *rest)

    def storage_for(stored: StorageId) -> Storage:
        return records.storage(stored, "" if stored.key.startswith("constants/") else "data/")

    reader = Interpreter(saved, storage_for, log)
    modules = _Modules(_registered_names(code), reader)
    listed = constants.root if isinstance(constants.root, tuple) else ()
    named_constants = {f"CONSTANTS.c{index}": record for index, record in enumerate(listed)}
    with as_corruption("its module"):
        root = modules.convert(saved.root, 0)
        if not modules.has_weights:  # Freezing turns every weight into a constant.
            root = modules.convert(saved.root, 0, {k: v for k, v in named_constants.items() if is_tensor(v)})
    reader.set_aside += [((name,), record) for name, record in named_constants.items()]
    saved.root = root
    return reader.checkpoint("torchscript", records.evidence())


def _registered_names(code: dict[str, str]) -> dict[str, list[str] | None]:
    """Each module class's parameters and buffers. Before 1.6 buffers are not marked, which gives None."""
    return {
        f"{file.removesuffix('.py').replace('/', '.')}.{found[1]}": (
            None if found[3] is None else re.findall(r'"([^"]*)"', f"{found[2]}{found[3]}")
        )
        for file, text in code.items()
        for found in _CLASS.finditer(text)
    }


def _saves_itself(record: Call) -> bool:
    """With a `__getstate__`, as packed weights do."""
    return not (record.state is None or (isinstance(record.state, Call) and record.state.callee == DICT))


class _Modules:
    """Gives scripted modules the form of pickled ones."""

    def __init__(self, registered: dict[str, list[str] | None], reader: Interpreter) -> None:
        self.registered, self.reader = registered, reader
        self.has_weights = False

    def convert(self, module: Call, depth: int, constants: dict[str, Any] | None = None) -> Call:
        if depth > limits.NESTING:
            raise limits.too_deep()
        fields = fields_of(module.state)
        self.reader.spend(1 + len(fields))
        names = self.registered.get(module.name)
        entries = {name: fields.pop(name, None) for name in names or ()}
        entries |= constants or {}
        if _saves_itself(module):
            entries["__state__"] = module.state
        children = {}
        for name, record in fields.items():
            if names is None and is_tensor(record):
                entries[name] = record
            elif not (isinstance(record, Call) and record.name.startswith("__torch__.")):
                continue
            elif _saves_itself(record):
                entries[name] = record.state
            elif record.name in self.registered:
                children[name] = self.convert(record, depth + 1)
        self.has_weights |= any(record is not None for record in entries.values())
        others = {
            name: record for name, record in fields.items() if name not in entries and name not in children
        }
        return as_module(module.callee, entries, children, others)
