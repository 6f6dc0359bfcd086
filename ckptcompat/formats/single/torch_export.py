"""Reads the weights of a `torch.export` archive. Its graph is never parsed.

Up to 2.7 the state dict is a file of `torch.save` in a plain zip. In 2.8 each program has such a file in a
PT2 archive. From 2.9 each storage is a record, and a JSON file for each program lists the tensors.
"""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ckptcompat.core import conversions, limits, tally
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Evidence
from ckptcompat.core.selection import below
from ckptcompat.core.storage import span_of
from ckptcompat.core.tree import StoredTensor
from ckptcompat.formats.candidate import Candidate, Everything
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import ParsedPickle
from ckptcompat.formats.pickles.records import Call, Global, PersistentId, dict_record
from ckptcompat.formats.pickles.storages import checked_shape, is_size
from ckptcompat.formats.single.torch_zip import ZipFolder, read_inner

# What `select` calls the tensors that a program holds outside its state dict.
_CONSTANTS = "constants"
_EXPORTED = Evidence("it is a torch.export archive", "2.1")
_PROGRAM = re.compile(r"models/(.+)\.json")
_COMPILED = re.compile(r"data/aotinductor/(.+)/weights_config\.json")
# The numbers of torch's schema.
_DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    **dict(enumerate(("complex32", "complex64", "complex128", "bool", "bfloat16"), 9)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), 28)),
    **dict(enumerate(("float8_e8m0fnu", "uint32", "uint64"), 33)),
}
_STRIDED = 7

# Each reads one dict of tensors.
_Readers = dict[str, Callable[[], Checkpoint]]


def read(candidate: Candidate) -> Checkpoint | None:
    archive = candidate.zip_archive
    marks = "archive_format", "serialized_exported_program.json"
    marked = [name for name in archive.named if (name.partition("/")[2] or name) in marks]
    if not marked:
        return None
    # Programs are found by their names, so a damaged name would hide one.
    for name in archive.named:
        archive.members[name].check_header()
    folder = marked[0].removesuffix(marked[0].rpartition("/")[2])
    records = ZipFolder(archive, folder, candidate.outer_size)
    if len(marked) > 1:
        raise UnreadableError("this zip holds several unpacked torch.export archives", "Name one of them.")
    tally.current().is_shared = True
    weights, constants = _Archive(candidate, records).programs()
    if not weights:
        raise damaged("it lists no program")

    select = candidate.select.select if isinstance(candidate.select, Everything) else candidate.select
    if select and constants and _CONSTANTS not in weights and below(select, _CONSTANTS) is not None:
        return replace(_together(constants), members=(_CONSTANTS,))
    whole = _together(weights)
    whole.conversions += _left_out(constants, records)
    return whole


def _together(readers: _Readers) -> Checkpoint:
    """The one program's tensors, or else those of each under its name."""
    whole = Checkpoint({}, "export", [_EXPORTED])
    for name, read_one in readers.items():
        part = read_one()
        whole.include(part, name if len(readers) > 1 else "")
        whole.root[name] = part.root
    whole.conversions = [replace(x, keys=tuple(filter(None, x.keys))) for x in whole.conversions]
    return whole if len(readers) > 1 else replace(whole, root=next(iter(whole.root.values())))


def _left_out(constants: _Readers, records: ZipFolder) -> list[Change]:
    changes = [conversions.MODULE.change("kept only the weights of an exported program")]
    keys = [
        f"{name}.{key}" if len(constants) > 1 else str(key)
        for name, read_one in constants.items()
        for key in read_one().root
    ]
    if keys:
        message = "left out the constants and non-persistent buffers, which are in no state dict"
        change = conversions.LEFT_OUT.change(message, *keys)
        changes.append(replace(change, hint=f"{spell(select=_CONSTANTS)} reads them instead."))
    if extra := sorted(name for name in records if name.startswith(("extra/", "extra_files/"))):
        changes.append(conversions.LEFT_OUT.change("left out an extra file", *extra))
    return changes


class _Archive:
    def __init__(self, candidate: Candidate, records: ZipFolder) -> None:
        self._records = records
        self._inner = cache(partial(read_inner, candidate, records))

    def programs(self) -> tuple[_Readers, _Readers]:
        """What reads the state dict of each program, and what reads its constants."""
        records, weights, constants = self._records, _Readers(), _Readers()
        if "archive_format" not in records:
            suffix = ".json" if "serialized_state_dict.json" in records else ".pt"
            weights["model"] = partial(self._saved, f"serialized_state_dict{suffix}")
            if f"serialized_constants{suffix}" in records:
                constants["model"] = partial(self._saved, f"serialized_constants{suffix}")
            return weights, constants
        for name in (found[1] for found in map(_PROGRAM.fullmatch, records) if found):
            weights[name] = partial(self._payload, "weights", name)
            constants[name] = partial(self._payload, "constants", name)
        for found in map(_COMPILED.fullmatch, records):
            if found:
                weights.setdefault(found[1], partial(self._compiled, found[0]))
        return weights, constants

    def _saved(self, name: str) -> Checkpoint:
        if not self._records.size(name):  # As torch saves no constants.
            return Checkpoint(OrderedDict(), "export")
        if not isinstance((saved := self._inner(name)).root, dict):
            raise damaged(f"its {name} holds no dict")
        return saved

    def _json(self, name: str) -> Any:
        return parse_json(self._records.read(name, limits.JSON_BYTES))

    def _payload(self, kind: str, program: str) -> Checkpoint:
        folder = f"data/{kind}/"
        if f"{folder}{program}.pt" in self._records:
            return self._saved(f"{folder}{program}.pt")
        name = f"{folder}{program}_{kind}_config.json"
        with as_corruption(f"its {name}"):
            entries = self._json(name)["config"]
            raw = {key: self._record(key, x, folder) for key, x in entries.items() if not x["use_pickle"]}
            saved = ParsedPickle(dict_record(raw), 2, False, set(), [], self._records.size(name))
            self._records.log = log = conversions.ConversionLog()
            part = Interpreter(saved, partial(self._records.storage, subfolder=""), log).checkpoint("export")
            tensors, part.root = part.root, OrderedDict()
            for key, entry in entries.items():
                if key in tensors:
                    part.root[key] = tensors[key]
                elif entry["tensor_meta"] is None:  # An object of a custom operator.
                    part.root[key] = None
                    part.conversions.append(conversions.LEFT_OUT.change("replaced an object with None", key))
                else:
                    part.include(inner := self._inner(folder + entry["path_name"]), key)
                    part.root[key] = inner.root
        return part

    def _record(self, key: str, entry: dict[str, Any], folder: str) -> Call:
        """A tensor as a pickle would describe it."""
        meta, name = entry["tensor_meta"], folder + entry["path_name"]
        if meta["layout"] != _STRIDED or meta["dtype"] not in _DTYPES:
            raise UnreadableError(f"{key} has a type or layout that ckptcompat does not know", "Upgrade it.")
        shape, stride = ([size["as_int"] for size in meta[field]] for field in ("sizes", "strides"))
        dtype, device = Global(f"torch.{_DTYPES[meta['dtype']]}"), meta["device"]
        location = str(device["type"]) + ("" if device.get("index") is None else f":{device['index']}")
        nbytes, hooks = self._records.size(name), dict_record({})
        if all(shape) and not nbytes:  # It was a fake or meta tensor, for which torch would give zeros.
            tensor = Call(
                Global("torch._utils._rebuild_meta_tensor_no_storage"), (dtype, shape, stride, False)
            )
        else:
            storage = PersistentId(("storage", Global("torch.UntypedStorage"), name, location, nbytes))
            layout = storage, meta["storage_offset"]["as_int"], shape, stride
            tensor = Call(Global("torch._utils._rebuild_tensor_v3"), (*layout, False, hooks, dtype))
        if not entry["is_param"]:
            return tensor
        return Call(Global("torch._utils._rebuild_parameter"), (tensor, meta["requires_grad"] is True, hooks))

    def _compiled(self, name: str) -> Checkpoint:
        """The weights that AOTInductor keeps beside its code, as views of files of `torch.save`."""
        message = "read the weights as AOTInductor compiled them, which may have dropped or folded some"
        part = Checkpoint(OrderedDict(), "export", conversions=[conversions.MODULE.change(message)])
        with as_corruption(f"its {name}"):
            for key, (file, shape, stride, offset) in self._json(name).items():
                part.include(inner := self._inner(f"data/weights/{file}"), key)
                base, shape, stride = inner.root, checked_shape(shape), checked_shape(stride)
                if not (isinstance(base, StoredTensor) and is_size(offset)):
                    raise ValueError
                if span_of(offset, shape, stride)[1] * base.dtype.itemsize > base.storage.nbytes:
                    raise damaged(f"the tensor {key} reaches outside its storage")
                part.root[key] = replace(base, shape=shape, stride=stride, offset=offset)
        return part
