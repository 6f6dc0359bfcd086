"""Reads the tensors of a TorchScript archive. Its code is only searched as text, never compiled.

Up to 1.2, `model.json` lists the modules and the tensors. Later they are pickled, as in the zip container.
"""

import re
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.reports import EmbeddedSource, Layer
from ckptcompat.core.tree import Storage
from ckptcompat.files.zip.reader import ZipArchive
from ckptcompat.formats import fingerprints
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.pickles.builders.modules import as_module
from ckptcompat.formats.pickles.builders.tensors import is_tensor
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import ParsedPickle
from ckptcompat.formats.pickles.records import DICT, Call, Global, PersistentId, fields_of
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.formats.single.torch_zip import ZipFolder

Registered = dict[str, list[str] | None]

_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64"}
_COPY = re.compile(r"(___torch_mangle_\d+|<torch_package_\d+>|\b_torch_package_\d+_?)\.")
_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n(?:  __parameters__ = \[(.*)\]\n)?(?:  __buffers__ = \[(.*)\]\n)?", re.M
)


def read(candidate: Candidate) -> Checkpoint | None:
    archive = candidate.zip_archive
    if not (folder := _folder_in(archive)):
        return None
    # Code is found by its name, so a damaged name would hide a class, and with it that layer's weights.
    for record in archive.members.values():
        record.check_header()
    records = ZipFolder(archive, folder, candidate.outer_size)
    code = code_in(records, "code/")
    checkpoint = _read_json(records) if "model.json" in records else _read_pickled(records, code)
    for name in sorted(records):
        if name.startswith("extra/"):
            checkpoint.conversions.append(conversions.LEFT_OUT.change("left out an extra file", name))
    checkpoint.sources = [EmbeddedSource(name, text) for name, text in code.items()]
    return unmangled(checkpoint)


def code_in(records: ZipFolder, folder: str) -> dict[str, str]:
    """The text of the Python files below a folder."""
    return {
        name.removeprefix(folder): records.read(name, limits.JSON_BYTES).decode(errors="replace")
        for name in records
        if name.startswith(folder) and name.endswith(".py")
    }


def unmangled(checkpoint: Checkpoint) -> Checkpoint:
    """Compiling a class a second time, or importing it from a package, only numbers its name."""
    checkpoint.names = {_COPY.sub("", name) for name in checkpoint.names}
    checkpoint.layers = [Layer(layer.path, _COPY.sub("", layer.type)) for layer in checkpoint.layers]
    return checkpoint


def _folder_in(archive: ZipArchive) -> str | None:
    layouts = ("constants.pkl", "data.pkl"), ("model.json", "version")
    for name in archive.named:
        if name.endswith(("/constants.pkl", "/model.json")):
            folder = name.partition("/")[0] + "/"
            if any(all(folder + record in archive.members for record in layout) for layout in layouts):
                return folder
    return None


def _read_pickled(records: ZipFolder, code: dict[str, str]) -> Checkpoint:
    saved, constants = records.parse("data.pkl"), records.parse("constants.pkl")
    saved.names |= constants.names
    for reference in constants.persistent_ids:
        match reference.value:
            case ("storage", cls, str(key), *rest):  # Both pickles number their storages from 0.
                reference.value = ("storage", cls, f"constants/{key}", *rest)

    def storage_for(stored: StorageId) -> Storage:
        return records.storage(stored, "" if stored.key.startswith("constants/") else "data/")

    reader = Interpreter(saved, storage_for, records.log)
    saved.root = as_pickled(saved.root, constants.root, registered_names(code), reader)
    return reader.checkpoint("torchscript", records.evidence())


def as_pickled(module: Any, constants: Any, registered: Registered, reader: Interpreter) -> Call:
    """The record of a pickled module with the weights of a scripted one."""
    modules = _Modules(registered, reader)
    listed = constants if isinstance(constants, tuple) else ()
    named_constants = {f"CONSTANTS.c{index}": record for index, record in enumerate(listed)}
    with as_corruption("its module"):
        root = modules.convert(module, 0)
        if not modules.has_weights:  # Freezing turns every weight into a constant.
            root = modules.convert(module, 0, {k: v for k, v in named_constants.items() if is_tensor(v)})
    reader.set_aside += [((name,), record) for name, record in named_constants.items()]
    return root


def registered_names(code: dict[str, str]) -> Registered:
    """Each module class's parameters and buffers. Before 1.6 buffers are not marked, which gives None."""
    return {
        f"{file.removesuffix('.py').replace('/', '.')}.{found[1]}": (
            None if found[3] is None else re.findall(r'"([^"]*)"', f"{found[2]}{found[3]}")
        )
        for file, text in code.items()
        for found in _CLASS.finditer(text)
    }


def _saves_itself(record: Call) -> bool:
    """Whether it has a `__getstate__`, as packed weights do."""
    return not (record.state is None or (isinstance(record.state, Call) and record.state.callee == DICT))


class _Modules:
    """Gives scripted modules the form of pickled ones."""

    def __init__(self, registered: Registered, reader: Interpreter) -> None:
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


def _read_json(records: ZipFolder) -> Checkpoint:
    text = records.read("model.json", limits.JSON_BYTES)
    attributes = records.parse("attributes.pkl").root if "attributes.pkl" in records else ()
    with as_corruption("its model.json"):
        model = parse_json(text)
        tensors = [_json_tensor(entry, records) for entry in model.get("tensors", ())]
        root = _json_module(model["mainModule"], tensors, attributes, 0)
    saved = ParsedPickle(root, 2, False, set(), [], len(text))
    reader = Interpreter(saved, lambda stored: records.storage(stored, subfolder=""), records.log)
    reader.set_aside += [((f"CONSTANTS.c{index}",), tensor) for index, tensor in enumerate(tensors)]
    return reader.checkpoint("torchscript", [fingerprints.MODEL_JSON])


def _json_tensor(entry: dict[str, Any], records: ZipFolder) -> Call:
    dtype, key = DTYPES[_DTYPES.get(entry["dataType"], entry["dataType"].lower())], entry["data"]["key"]
    length = records.size(key) // dtype.itemsize
    storage = PersistentId(
        ("storage", Global(f"torch.{dtype.storage_name}Storage"), key, entry.get("device", "cpu"), length)
    )
    shape, stride = ([int(number) for number in entry.get(name, ())] for name in ("dims", "strides"))
    layout = storage, int(entry.get("offset", 0)), shape, stride
    if entry.get("isQuantized"):
        scheme = Global("torch.per_tensor_affine"), float(entry["scale"]), int(entry.get("zeroPoint", 0))
        return Call(Global("torch._utils._rebuild_qtensor"), (*layout, scheme, False, None))
    return Call(Global("torch._utils._rebuild_tensor_v2"), (*layout, False, None))


def _json_module(entry: dict[str, Any], tensors: list[Call], attributes: Any, depth: int) -> Call:
    if depth > limits.NESTING:
        raise limits.too_deep()
    entries = {str(item["name"]): tensors[int(item["tensorId"])] for item in entry.get("parameters", ())}
    for item in entry.get("attributes", ()):  # From 1.1, buffers are among these.
        if item["type"] == "Tensor" and int(item["id"]) >= 0:
            reference = attributes[int(item["id"])]
            entries[str(item["name"])] = tensors[reference.args[0] if reference.args else reference.state]
    children = {
        str(child["name"]): _json_module(child, tensors, attributes, depth + 1)
        for child in entry.get("submodules", ())
    }
    return as_module(Global("torch.jit.ScriptModule"), entries, children)
