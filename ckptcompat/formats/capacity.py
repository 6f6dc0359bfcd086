"""What each output format cannot hold. A tensor is refused, and anything else is left out by name."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ckptcompat.errors import IncompatibleError
from ckptcompat.formats import conversions, safetensors_file
from ckptcompat.formats.pickles.writer import Dialect
from ckptcompat.reports import Change, Finding
from ckptcompat.text import dotted, summarize_keys
from ckptcompat.tree import QuantizedTensor, SparseTensor, StoredTensor, Tensor, TorchValue, tensors_in, walk

# The first release that loads each kind of tensor as it is written here.
_FIRST_RELEASE = {
    "bool": "1.2",
    "bfloat16": "1.3",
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
    "sparse_coo": "1.4",
    "sparse_csr": "1.11",
    "sparse_csc": "2.0",
    "sparse_bsr": "2.0",
    "sparse_bsc": "2.0",
    "meta": "1.10",
    "conj": "2.0",
    "neg": "2.0",
    "torch.device": "0.4",
    "torch dtype": "0.4",
    "torch.serialization._get_layout": "1.4",
}


def check_release(root: Any, dialect: Dialect) -> None:
    lacking = {kind for kind, release in _FIRST_RELEASE.items() if not dialect.has(release)}
    problems: dict[str, list[str]] = {}
    for path, node in walk(root) if lacking else ():
        values = [node] if isinstance(node, Tensor) else node.values() if isinstance(node, dict) else node
        for value in values:
            if value is node or isinstance(value, TorchValue):
                for kind in lacking.intersection(_kinds(value)):
                    name = value.dtype.name if isinstance(value, Tensor) and kind == "untyped" else kind
                    label = f"{name} needs {_FIRST_RELEASE[kind]}"
                    problems.setdefault(label, []).append(dotted(path))
    _refuse(
        f"PyTorch {dialect.release}", problems, "Raise --to, or leave those out with --extract or --dtype."
    )


def _kinds(value: Tensor | TorchValue) -> Iterator[str]:
    if isinstance(value, TorchValue):
        yield "torch dtype" if value.args is None else value.name
        return
    yield from (value.dtype.name, value.layout)
    if value.dtype.storage_name is None:
        yield "untyped"
    if isinstance(value, SparseTensor | QuantizedTensor):
        yield value.form if isinstance(value, SparseTensor) else value.scheme
    if isinstance(value, StoredTensor):
        yield from value.pending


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
    if safetensors_file.is_json_metadata(metadata):
        vars(kept)["_metadata"] = metadata
    elif metadata is not None:
        others.append("_metadata")
    lost = conversions.FORMAT.change("left out what safetensors cannot hold", *others)
    return kept, [lost] if others else []


def _safetensors_problem(key: str, value: Any) -> str:
    if not isinstance(value, Tensor):
        return "tensors inside another value" if any(tensors_in(value)) else ""
    if not isinstance(value, StoredTensor):
        return f"{value.layout} tensors"
    is_packed = value.dtype.name == "float4_e2m1fn_x2"
    if value.dtype.name not in safetensors_file.CODES or (is_packed and not value.shape):
        return value.dtype.name
    is_valid = key != safetensors_file.ANNOTATIONS_KEY and key.encode(errors="replace").decode() == key
    return "" if is_valid else "such a key"


def _refuse(holder: str, problems: dict[str, list[str]], next_step: str) -> None:
    findings = [
        Finding("cannot-hold", tuple(keys), f"{what}: {summarize_keys(keys)}")
        for what, keys in problems.items()
    ]
    if findings:
        cause = "\n  ".join([f"{holder} cannot hold all of it:", *(finding.message for finding in findings)])
        raise IncompatibleError(cause, next_step, findings)
