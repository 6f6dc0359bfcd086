"""What each output format cannot hold. A tensor is refused, and anything else is left out by name."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

from ckptcompat.core.conversions import FORMAT, ConversionLog
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Finding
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

# The kinds of value that each release is the first known to load, as they are written here.
_NEW_IN = {
    "0.4": ["torch.device", "torch dtype"],
    "1.1": ["bool"],
    "1.2": ["bfloat16", "qint8", "quint8", "qint32"],
    "1.3": ["per_tensor_affine"],
    "1.4": ["torch.serialization._get_layout"],
    # 1.4 and 1.5 check the sparse indices of a legacy stream before they have read them.
    "1.6": ["per_channel_affine", "sparse_coo"],
    "1.7": ["complex64", "complex128", "per_channel_affine_float_qparams"],
    "1.8": ["quint4x2"],
    "1.10": ["meta"],
    "1.11": ["quint2x4", "sparse_csr"],
    "1.13": ["a device beyond cpu and cuda"],
    "2.0": ["sparse_csc", "sparse_bsr", "sparse_bsc", "conj", "neg"],
    "2.3": ["untyped"],
    "2.6": [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)],
    "2.7": ["float8_e8m0fnu"],
    "2.8": ["float4_e2m1fn_x2"],
    "2.14": ["bcomplex32"],
}
_FIRST_RELEASE = {kind: release for release, kinds in _NEW_IN.items() for kind in kinds}


def check_release(root: Any, dialect: Dialect) -> None:
    """Refuse a tree that holds what the dialect's release cannot load."""
    lacking = {kind for kind, release in _FIRST_RELEASE.items() if not dialect.has(release)}
    if not lacking:
        return
    problems: dict[str, list[str]] = {}
    for path, value in _torch_values(root):
        for kind, name in _kinds(value):
            if kind in lacking:
                problems.setdefault(f"{name} needs {_FIRST_RELEASE[kind]}", []).append(dotted(path))
    next_step = f"Raise {spell('to')}, or leave those out with {spell(extract=True)} or {spell('dtype')}."
    refuse(f"PyTorch {dialect.release}", problems, next_step)


def lost_shapes(root: Any) -> list[Change]:
    """The shapes that change for a release before 0.4, which had no scalars and no empty shapes."""
    log = ConversionLog()
    for path, value in _torch_values(root):
        if isinstance(value, Tensor) and not value.numel and value.shape != (0,):
            log.note(FORMAT, "left out the shape of an empty tensor", path)
        elif isinstance(value, Tensor) and not value.shape:
            log.note(FORMAT, "gave a scalar the shape [1]", path)
    return log.changes()


def _torch_values(root: Any) -> Iterator[tuple[TreePath, Tensor | TorchValue]]:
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
        elif isinstance(value, StoredTensor):
            kinds += value.pending
    yield from ((kind, kind) for kind in kinds)
    if kinds[0] in DTYPES and DTYPES[kinds[0]].storage_name is None and kinds[0] not in _FIRST_RELEASE:
        yield "untyped", kinds[0]


def for_safetensors(weights: dict[str, Any]) -> tuple[OrderedDict[str, StoredTensor], list[Change]]:
    """The state dict as safetensors can hold it, and what that changes."""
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
    refuse("safetensors", problems, "Name an output that ends in .pth instead.")

    metadata = getattr(weights, "_metadata", None)
    if safetensors.is_json_metadata(metadata):
        vars(kept)["_metadata"] = metadata
    elif metadata is not None:
        others.append("_metadata")
    return kept, [*_lost_in_safetensors(kept, others)]


def _lost_in_safetensors(kept: dict[str, StoredTensor], others: list[str]) -> Iterator[Change]:
    if others:
        yield FORMAT.change("left out what safetensors cannot hold", *others)
    stored = safetensors.without_ties(kept)[0]
    users = Counter(tensor.storage for tensor in stored.values() if tensor.numel)
    if views := [key for key, tensor in stored.items() if users[tensor.storage] > 1]:
        yield FORMAT.change("gave each view of a shared storage its own copy", *views, is_exact=True)
    if parameters := [key for key, tensor in kept.items() if tensor.is_parameter or tensor.requires_grad]:
        yield FORMAT.change("stored Parameters as plain tensors", *parameters, is_exact=True)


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


def refuse(holder: str, problems: dict[str, list[str]], next_step: str) -> None:
    findings = [
        Finding("cannot-hold", tuple(keys), f"{what}: {summarize_keys(keys)}")
        for what, keys in problems.items()
    ]
    if findings:
        cause = "\n  ".join([f"{holder} cannot hold all of it:", *(finding.message for finding in findings)])
        raise IncompatibleError(cause, next_step, findings)
