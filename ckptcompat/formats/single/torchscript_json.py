"""The TorchScript layout of 1.0 to 1.2, in which `model.json` lists the modules and the tensors."""

from typing import Any

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.conversions import ConversionLog
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.reports import Evidence
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.pickles.builders.modules import as_module
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import ParsedPickle
from ckptcompat.formats.pickles.records import Call, Global, PersistentId
from ckptcompat.formats.single.torch_zip import ZipFolder

_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64"}
_EVIDENCE = Evidence("the TorchScript archive has a model.json", "1.0", "1.3")


def read(records: ZipFolder, log: ConversionLog) -> Checkpoint:
    text = records.read("model.json", limits.JSON_BYTES)
    attributes = records.parse("attributes.pkl").root if "attributes.pkl" in records else ()
    with as_corruption("its model.json"):
        model = parse_json(text)
        tensors = [_tensor(entry, records) for entry in model.get("tensors", ())]
        root = _module(model["mainModule"], tensors, attributes, 0)
    saved = ParsedPickle(root, 2, False, set(), [], len(text))
    reader = Interpreter(saved, lambda stored: records.storage(stored, subfolder=""), log)
    reader.set_aside += [((f"CONSTANTS.c{index}",), tensor) for index, tensor in enumerate(tensors)]
    return reader.checkpoint("torchscript", [_EVIDENCE])


def _tensor(entry: dict[str, Any], records: ZipFolder) -> Call:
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


def _module(entry: dict[str, Any], tensors: list[Call], attributes: Any, depth: int) -> Call:
    if depth > limits.NESTING:
        raise limits.too_deep()
    entries = {str(item["name"]): tensors[int(item["tensorId"])] for item in entry.get("parameters", ())}
    for item in entry.get("attributes", ()):  # From 1.1, buffers are among these.
        if item["type"] == "Tensor" and int(item["id"]) >= 0:
            reference = attributes[int(item["id"])]
            entries[str(item["name"])] = tensors[reference.args[0] if reference.args else reference.state]
    children = {
        str(child["name"]): _module(child, tensors, attributes, depth + 1)
        for child in entry.get("submodules", ())
    }
    return as_module(Global("torch.jit.ScriptModule"), entries, children)
