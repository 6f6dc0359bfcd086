"""Reads and writes safetensors: an 8-byte length, a JSON header, and the tensors' dense bytes.

The library is not used to move the data. Its reader takes only a path and gives no offsets. Its writer needs
every tensor in memory at once, and orders the metadata at random. It does check each file that
is written here.
"""

import json
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import IO, Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import UnreadableError, damaged, truncated
from ckptcompat.core.storage import dense_chunks
from ckptcompat.core.text import count
from ckptcompat.core.tree import Storage, StoredTensor, contiguous_stride
from ckptcompat.files.byte_source import ByteSource, FileStorage
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.pickles.records import NoPlainForm
from ckptcompat.formats.pickles.storages import check_extent, checked_sizes, is_size
from ckptcompat.formats.single import shard_marks

ANNOTATIONS_KEY = "__metadata__"
# The annotation that holds what the format has no place for.
OWN_KEY = "ckptcompat"
FORMAT = 1

CODES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}
_DTYPES = {code: DTYPES[name] for name, code in CODES.items()}
_LENGTH_BYTES = 8


def recognises(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def confidence(clues: Clues) -> Confidence:
    return Confidence.LIKELY if recognises(clues.head) else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint:
    stored = read_stored(candidate.source)
    shard_marks.refuse_later_rank(stored)
    is_from_torch = shard_marks.OFFSETS_KEY in stored.annotations and OWN_KEY not in stored.annotations
    if is_from_torch and not shard_marks.WHOLE_NAME.fullmatch(candidate.file_name):
        stored.conversions.append(shard_marks.first_rank_doubt())
    return restored(stored)


def read_stored(source: ByteSource) -> Checkpoint:
    """Read only the tensors that this file stores, which in a shard is all that can be known."""
    length = int.from_bytes(source.read_at(0, _LENGTH_BYTES), "little")
    if length > limits.JSON_BYTES:
        raise limits.exceeded("bytes in its header", limits.JSON_BYTES)
    text = source.read_at(_LENGTH_BYTES, length)
    data = source.window(_LENGTH_BYTES + length, source.size - _LENGTH_BYTES - length)
    log = conversions.ConversionLog()
    with as_corruption("its header"):
        header = parse_json(text)
        annotations = header.pop(ANNOTATIONS_KEY, None) or {}
        "".join([*header, *annotations, *annotations.values()]).encode()  # All must be valid text.
        end = 0
        for start, stop in sorted(tuple(entry["data_offsets"]) for entry in header.values()):
            if start != end or not (is_size(start) and is_size(stop - start)):
                raise damaged("its tensors overlap or leave a gap")
            end = stop
        if end > data.size:
            raise truncated(f"it lacks the last {count(end - data.size, 'byte')} of its tensor data")
        tensors = OrderedDict((name, _entry(name, entry, data, log)) for name, entry in header.items())
    log.note_trailing(data.size - end)
    return Checkpoint(tensors, "safetensors", conversions=log.changes(), annotations=annotations)


def _entry(name: str, entry: dict[str, Any], data: ByteSource, log: conversions.ConversionLog) -> Any:
    """A tensor, or else its dtype, shape and bytes in a tuple, which no model takes for a weight."""
    code, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
    storage = FileStorage(data.window(start, stop - start))
    storage.owner = name
    try:
        return _tensor(code, shape, storage)
    except NoPlainForm as oddity:
        if not (isinstance(code, str) and isinstance(shape, list) and all(map(is_size, shape))):
            raise
        log.note(conversions.OBJECT, f"turned a tensor with {oddity} into a tuple of its parts", (name,))
        return code, tuple(shape), StoredTensor(DTYPES["uint8"], (storage.nbytes,), storage, 0, (1,))


def _tensor(code: str, lengths: Any, storage: Storage) -> StoredTensor:
    if not (dtype := _DTYPES.get(code)):
        raise NoPlainForm(f"the unknown type {code}")
    shape = checked_sizes(lengths)
    # safetensors counts the values of F4, and torch the bytes that hold two.
    if math.prod(shape) * dtype.itemsize != storage.nbytes * (2 if code == "F4" else 1):
        raise damaged(f"the data of {storage.owner} has another length than its shape needs")
    check_extent(shape)
    if code == "F4":
        if shape[-1] % 2:
            raise NoPlainForm("rows that end inside a byte")
        shape = (*shape[:-1], shape[-1] // 2)
    return StoredTensor(dtype, shape, storage, 0, contiguous_stride(shape))


def restored(checkpoint: Checkpoint) -> Checkpoint:
    """Bring back the tied keys, `_metadata` and origin that the annotations describe."""
    tensors, annotations = checkpoint.root, checkpoint.annotations
    if OWN_KEY in annotations:
        with as_corruption("its ckptcompat annotation"):
            own = parse_json(annotations.pop(OWN_KEY).encode())
            if own["format"] != FORMAT:
                raise UnreadableError("a newer ckptcompat wrote it", "Upgrade ckptcompat.")
            if own["keys"] is not None:
                # Another tool may have added or removed tensors, and kept the annotation.
                ties = {tied: tensors[kept] for tied, kept in own["ties"].items() if kept in tensors}
                entries = ties | tensors
                in_order = {key: entries[key] for key in own["keys"] if key in entries}
                checkpoint.root = tensors = OrderedDict(in_order | entries)
            if own["_metadata"] is not None:
                if not is_json_metadata(own["_metadata"]):
                    raise ValueError
                vars(tensors)["_metadata"] = OrderedDict(own["_metadata"])
            checkpoint.origin_record = json.dumps(own["origin"], indent=1).encode()
            for tied in own["ties"]:
                annotations.pop(tied, None)
    log = conversions.ConversionLog()
    for tied, kept in list(annotations.items()):
        # The convention of `safetensors.torch.save_model`.
        if kept in tensors and tied not in tensors and tied != "format" and ("." in tied or "." in kept):
            tensors[tied] = tensors[annotations.pop(tied)]
            log.note(conversions.TIE, "restored a key that was stored under another name", (tied,))
    checkpoint.conversions += log.changes()
    return checkpoint


def is_json_metadata(value: Any, depth: int = 0) -> bool:
    """Whether `_metadata` is only tables of small values, which JSON gives back unchanged."""
    if isinstance(value, dict):
        return depth < 4 and all(
            isinstance(k, str) and is_json_metadata(v, depth + 1) for k, v in value.items()
        )
    return depth > 0 and (value is None or isinstance(value, str) or is_size(value))


def without_ties(tensors: Mapping[str, StoredTensor]) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors to store, and for each other key the one that it is tied to."""
    first: dict[Hashable, str] = {}
    kept = {key: first.setdefault(t.identity if t.numel else key, key) for key, t in tensors.items()}
    ties = {key: stored for key, stored in kept.items() if key != stored}
    return {key: tensor for key, tensor in tensors.items() if key not in ties}, ties


def own_annotation(keys: list[str], ties: dict[str, str], metadata: Any, origin_record: bytes) -> str:
    """The text under `OWN_KEY`, from which `restored` rebuilds the state dict."""
    own = {
        "format": FORMAT,
        "origin": json.loads(origin_record),
        "ties": ties,
        "keys": keys if ties else None,
        "_metadata": metadata,
    }
    return json.dumps(own, separators=(",", ":"))


def write(
    file: IO[bytes],
    tensors: Mapping[str, StoredTensor],
    annotations: dict[str, str],
    advance: Callable[[int], None],
) -> None:
    # Widest elements first, so that every tensor is aligned without padding, which the format forbids.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, Any] = {ANNOTATIONS_KEY: dict(sorted(annotations.items())), **dict.fromkeys(tensors)}
    position = 0
    for name in order:
        tensor = tensors[name]
        code, shape = CODES[tensor.dtype.name], tensor.shape
        shape = (*shape[:-1], 2 * shape[-1]) if code == "F4" else shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [position, position + tensor.nbytes]}
        position += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in order:
        for chunk in dense_chunks(tensors[name]):
            file.write(chunk)
            advance(len(chunk))
