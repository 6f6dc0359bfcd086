"""What each output format cannot hold. A tensor is refused, and anything else is left out by name."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.tree import (
    QuantizedTensor,
    SparseTensor,
    StoredTensor,
    Tensor,
    TorchValue,
    TreePath,
    tensors_in,
    walk,
)
from ckptcompat.formats.pickles.writer import Dialect
from ckptcompat.formats.single import safetensors

# The first release that is known to load each kind of value as it is written here.
_FIRST_RELEASE = {
    "bool": "1.1",
    "bfloat16": "1.2",
    "qint8": "1.2",
    "quint8": "1.2",
    "qint32": "1.2",
    "complex64": "1.7",
    "complex128": "1.7",
    "quint4x2": "1.8",
    "quint2x4": "1.11",
    "float8_e8m0fnu": "2.7",
    "float4_e2m1fn_x2": "2.8",
    "untyped": "2.3",
    "per_tensor_affine": "1.3",
    "per_channel_affine": "1.6",
    "per_channel_affine_float_qparams": "1.7",
    # 1.4 and 1.5 check the indices of a legacy stream before they have read them.
    "sparse_coo": "1.6",
    "sparse_csr": "1.11",
    "sparse_csc": "2.0",
    "sparse_bsr": "2.0",
    "sparse_bsc": "2.0",
    "meta": "1.10",
    "conj": "2.0",
    "neg": "2.0",
    "torch.device": "0.4",
    "a device beyond cpu and cuda": "1.13",
    "torch dtype": "0.4",
    "torch.serialization._get_layout": "1.4",
}


def check_release(root: Any, dialect: Dialect) -> None:
    lacking = {kind for kind, release in _FIRST_RELEASE.items() if not dialect.has(release)}
    problems: dict[str, list[str]] = {}
    for path, value in _torch_things(root) if lacking else ():
        for kind, name in _kinds(value):
            if kind in lacking:
                problems.setdefault(f"{name} needs {_FIRST_RELEASE[kind]}", []).append(dotted(path))
    _refuse(
        f"PyTorch {dialect.release}",
        problems,
        f"Raise {spell('to')}, or leave those out with {spell(extract=True)} or {spell('dtype')}.",
    )


def lost_shapes(root: Any, dialect: Dialect) -> list[Change]:
    """Before 0.4 there were no scalars, and an empty tensor had no shape."""
    log = conversions.ConversionLog()
    for path, value in () if dialect.has("0.4") else _torch_things(root):
        if isinstance(value, Tensor) and not value.numel and value.shape != (0,):
            log.note(conversions.FORMAT, "left out the shape of an empty tensor", path)
        elif isinstance(value, Tensor) and not value.shape:
            log.note(conversions.FORMAT, "gave a scalar the shape [1]", path)
    return log.changes()


def _torch_things(root: Any) -> Iterator[tuple[TreePath, Tensor | TorchValue]]:
    for path, node in walk([root]):
        if isinstance(node, Tensor):
            yield path[1:], node
        else:
            items = node.items() if isinstance(node, dict) else enumerate(node)
            yield from (((*path, key)[1:], item) for key, item in items if isinstance(item, TorchValue))


def _kinds(value: Tensor | TorchValue) -> Iterator[tuple[str, str]]:
    """Its keys in the table above, each with the name that a message gives it."""
    if isinstance(value, TorchValue):
        kinds = [value.name.removeprefix("torch.") if value.args is None else value.name]
        if value.args is None:
            kinds.append("torch dtype")
        elif value.name == "torch.device" and not value.args[0].startswith(("cpu", "cuda")):
            kinds.append("a device beyond cpu and cuda")
    else:
        kinds = [value.dtype.name, value.layout]
        if isinstance(value, SparseTensor | QuantizedTensor):
            kinds.append(value.form if isinstance(value, SparseTensor) else value.scheme)
        kinds += value.pending if isinstance(value, StoredTensor) else ()
    yield from ((kind, kind) for kind in kinds)
    if kinds[0] in DTYPES and DTYPES[kinds[0]].storage_name is None and kinds[0] not in _FIRST_RELEASE:
        yield "untyped", kinds[0]


def for_safetensors(weights: dict[str, Any]) -> tuple[OrderedDict[str, StoredTensor], list[Change]]:
    kept: OrderedDict[str, StoredTensor] = OrderedDict()
    problems: dict[str, list[str]] = {}
    others = []
    for key, value in weights.items():
        if problem := _safetensors_problem(key, value):
            problems.setdefault(problem, []).append(key)
        elif isinstance(value, StoredTensor):
            kept[key] = value
        else:
            others.append(key)
    _refuse("safetensors", problems, "Name an output that ends in .pth instead.")

    metadata = getattr(weights, "_metadata", None)
    if safetensors.is_json_metadata(metadata):
        vars(kept)["_metadata"] = metadata
    elif metadata is not None:
        others.append("_metadata")
    return kept, [*_lost_in_safetensors(kept, others)]


def _lost_in_safetensors(kept: dict[str, StoredTensor], others: list[str]) -> Iterator[Change]:
    if others:
        yield conversions.FORMAT.change("left out what safetensors cannot hold", *others)
    stored = safetensors.without_ties(kept)[0]
    users = Counter(tensor.storage for tensor in stored.values() if tensor.numel)
    traits = {
        "gave each view of a shared storage its own copy": [
            k for k, t in stored.items() if users[t.storage] > 1
        ],
        "stored Parameters as plain tensors": [
            k for k, t in kept.items() if t.is_parameter or t.requires_grad
        ],
    }
    for message, keys in traits.items():
        if keys:  # No value changes.
            yield replace(conversions.FORMAT.change(message, *keys), grade=Grade.EXACT)


def _safetensors_problem(key: str, value: Any) -> str:
    if not isinstance(value, Tensor):
        return "tensors inside another value" if any(tensors_in(value)) else ""
    if not isinstance(value, StoredTensor):
        return f"{value.layout} tensors"
    is_packed = value.dtype.name == "float4_e2m1fn_x2"
    if value.dtype.name not in safetensors.CODES or (is_packed and not value.shape):
        return value.dtype.name
    is_valid = key != safetensors.ANNOTATIONS_KEY and key.encode(errors="replace").decode() == key
    return "" if is_valid else "such a key"


def _refuse(holder: str, problems: dict[str, list[str]], next_step: str) -> None:
    findings = [
        Finding("cannot-hold", tuple(keys), f"{what}: {summarize_keys(keys)}")
        for what, keys in problems.items()
    ]
    if findings:
        cause = "\n  ".join([f"{holder} cannot hold all of it:", *(finding.message for finding in findings)])
        raise IncompatibleError(cause, next_step, findings)
