"""The settings that a checkpoint keeps beside its weights, cut down to what a person can read."""

import json
import math
import re
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from ckptcompat.core import secrets
from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.text import count, shortened
from ckptcompat.core.tree import StoredTensor, Tensor, TorchValue, key_name

# Where the annotations of a safetensors file are listed, as in its header.
ANNOTATIONS = "__metadata__"
_MOST_SETTINGS = 1000
_MOST_VISITS = 20 * _MOST_SETTINGS
_DEEPEST = 8
_LONGEST_LIST = 16
_LONGEST_TEXT = 200
# A dict that is larger than this, and whose values are all alike, is a vocabulary or a history.
_LARGEST_UNIFORM = 50
# Reading one value checks the whole storage.
_LARGEST_STORAGE = 1 << 16
_BULK = re.compile(r"(^|_)(rng|rngs|random_?states?|vocab|vocabulary|stoi|itos|freqs)($|_)", re.IGNORECASE)
_MOMENTS = "exp_avg", "exp_avg_sq", "square_avg", "momentum_buffer"
_PLAIN = str | bytes | int | float | complex | TorchValue | None


def summarize_settings(root: Any, parts: CheckpointParts, annotations: Mapping[str, str]) -> dict[str, Any]:
    """JSON values by dotted name, in the file's order. What is not given in full is described in `<...>`."""
    training = (*parts.optimizers, *parts.schedulers, *parts.inner_schedulers, *parts.scalers, *parts.shadows)
    skipped = {id(node) for _, node in training}
    if isinstance(root, dict) and "pytorch-lightning_version" in root and isinstance(root.get("loops"), dict):
        skipped.add(id(root["loops"]))
    weights = {id(node) for _, node in parts.state_dicts if not _is_metrics(node)}

    found: dict[tuple[int, ...], tuple[str, Any]] = {}
    notes = {name: parsed(text) for name, text in annotations.items()}
    # Level by level, so that a large config cannot push the epoch out.
    pending = deque[tuple[tuple[int, ...], str, Any]]([((0,), "", root), ((1,), ANNOTATIONS, notes)])
    visits, first_names = 0, dict[int, str]()
    while pending and len(found) < _MOST_SETTINGS and visits < _MOST_VISITS:
        place, prefix, node = pending.popleft()
        if id(node) in skipped or not _is_opened(node, is_weights=id(node) in weights or not prefix):
            continue
        for index, (key, value) in enumerate(islice(_members(node, id(node) in weights), _MOST_SETTINGS)):
            visits += 1
            name = f"{prefix}.{key}" if prefix else key
            if id(value) in skipped or _is_moments(value):
                continue
            if secrets.is_secret(key, value):
                found[*place, index] = name, secrets.HIDDEN
            elif _BULK.search(key):
                if not isinstance(value, Tensor):
                    found[*place, index] = name, _described(value)
            elif id(value) in weights or (len(place) < _DEEPEST and _is_opened(value)):
                if (first := first_names.setdefault(id(value), name)) == name:
                    pending.append(((*place, index), name, value))
                elif id(value) not in weights:
                    found[*place, index] = name, f"<as {first}>"
            elif not isinstance(value, Tensor) or value.numel == 1:
                found[*place, index] = name, _shown(value)
    kept = sorted(islice(found.items(), _MOST_SETTINGS), key=lambda item: item[0])
    settings: dict[str, Any] = {}
    for _, (name, value) in kept:
        # The paths ("a.b",) and ("a", "b") are spelled alike.
        settings[f"{name}#{len(settings)}" if name in settings else name] = value
    if len(kept) < len(found) or (pending and max(len(found) - _MOST_SETTINGS, visits - _MOST_VISITS) >= 0):
        settings["..."] = "<more settings, which are left out>"
    return settings


def parsed(text: str) -> Any:
    """An annotation is always text, and often that of a JSON object."""
    with suppress(RecursionError, ValueError):
        if text.lstrip()[:1] in ("{", "["):
            return json.loads(text)
    return text


def _is_moments(node: Any) -> bool:
    """Whether it is an optimizer's state for one parameter, which some frameworks keep apart."""
    return isinstance(node, dict) and any(isinstance(node.get(name), Tensor) for name in _MOMENTS)


def _is_metrics(node: dict[str, Any]) -> bool:
    """Whether it only looks like a state dict, as {"loss": tensor(0.3)} does."""
    if hasattr(node, "_metadata") or len(node) > _LARGEST_UNIFORM:
        return False
    names = [key for key, value in node.items() if isinstance(value, Tensor)]
    return all(node[key].numel == 1 and key.rpartition(".")[2] not in ("weight", "bias") for key in names)


def _members(node: Any, is_weights: bool) -> Iterator[tuple[str, Any]]:
    for index, (key, value) in enumerate(node.items() if isinstance(node, dict) else enumerate(node)):
        name = key_name(key, index)
        # People put an epoch among the weights. What has a dot is a layer's.
        if not (is_weights and (isinstance(value, Tensor) or "." in name or name.startswith("_"))):
            yield shortened(name, _LONGEST_TEXT), value


def _is_opened(node: Any, is_weights: bool = False) -> bool:
    """Whether its members are listed one by one."""
    if isinstance(node, list | tuple):
        return len(node) <= _LONGEST_LIST and not _is_flat(node)
    if not isinstance(node, dict):
        return False
    if is_weights and any(isinstance(value, dict | Tensor) for value in node.values()):
        return True
    is_uniform = len(node) > _LARGEST_UNIFORM and len(set(map(type, node.values()))) == 1
    return 0 < len(node) <= _MOST_SETTINGS and not is_uniform


def _is_flat(items: Any, depth: int = 2) -> bool:
    """Whether it is a short list of plain values, or of such lists."""
    if not (depth and isinstance(items, list | tuple) and len(items) <= _LONGEST_LIST):
        return False
    return all(isinstance(x, _PLAIN) or _is_number(x) or _is_flat(x, depth - 1) for x in items)


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel == 1


def _shown(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return str(value)  # JSON has no such number.
        case None | bool() | float():
            return value
        case int():
            return int(value) if value.bit_length() <= 128 else "<a huge number>"
        case str():
            return shortened(secrets.masked(value[: 10 * _LONGEST_TEXT]), _LONGEST_TEXT)
        case complex():
            return str(value)
        case TorchValue(name, arguments):
            return _shown(
                f"{name}{list(arguments)}".replace("[", "(").replace("]", ")") if arguments else name
            )
        case Tensor():
            return _shown(_number(value))
        case list() | tuple() if _is_flat(value):
            return [*map(_shown, secrets.masked_arguments(value))]
    return _described(value)


def _described(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return f"<{count(len(value), 'byte')}>"
    if isinstance(value, dict):
        return f"<{count(len(value), 'key')}>" if value else {}
    if isinstance(value, list | tuple | set | frozenset):
        return f"<{count(len(value), 'item')}>" if value else []
    return _shown(value) if isinstance(value, _PLAIN) else f"<{type(value).__name__}>"


def _number(tensor: Tensor) -> Any:
    """The value of a tensor of one element, without torch or NumPy."""
    dtype = tensor.dtype
    code = "f" if dtype.name == "bfloat16" else dtype.struct_code
    if type(tensor) is StoredTensor and code and len(code) == 1 and not tensor.pending:
        with suppress(UnreadableError, struct.error):  # Damage is for the check of the data to report.
            if tensor.storage.nbytes <= _LARGEST_STORAGE:
                data = b"".join(tensor.storage.part(tensor.offset * dtype.itemsize, dtype.itemsize))
                (number,) = struct.unpack(f"<{code}", data.rjust(struct.calcsize(f"<{code}"), b"\0"))
                # Without the digits that widening adds.
                return float(f"{number:.7g}") if code in "ef" else number
    return f"<a {dtype.name} tensor>"
