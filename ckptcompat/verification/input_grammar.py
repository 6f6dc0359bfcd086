"""The grammar of an input that is given as text. It imports no torch, so a manifest is checked by it too."""

import re
from collections.abc import Callable
from typing import Any, Literal

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell

# Its groups are the lengths, the dtype and the two bounds. Their values are checked when torch is at hand.
SHAPE = re.compile(r"([1-9]\d*(?:x[1-9]\d*)*)(?::([a-z][\w.]*))?(?::([-\d.]+)\.\.([-\d.]+))?", re.IGNORECASE)
_KEYWORD = re.compile(r"([A-Za-z_]\w*)=(.+)")
_FUNCTION = re.compile(r"(.+\.py|[A-Za-z_][\w.]+):[A-Za-z_][\w.]*")
_CONSTANTS = {"None": None, "True": True, "False": False, "true": True, "false": False}
# Without a sign, 5 is a shape.
_INTEGER = re.compile(r"0|[+-]\d{1,30}")
_FLOAT = re.compile(r"[+-]?((\d+\.\d*|\.\d+)(e[+-]?\d+)?|\d+e[+-]?\d+)", re.IGNORECASE)
_BRACKETS = {"(": ")", "[": "]"}
_DEEPEST = 20
_FORMS = (
    "Write it as 5x3x8x8, 5x12:int64, 5x12:int64:0..99 or mask=5x12:bool; "
    "a value as None, True, 0.5 or +5 (a plain 5 is a shape); "
    "a tuple as (2x5x8,2x5x8) and a list as [5x3,+1]; "
    "or name an .npy, .npz or .pt file, or a function as file.py:name."
)


def split_keyword(text: str) -> tuple[str | None, str]:
    """The name and the value in `mask=5x12`. A positional input has no name."""
    named = _KEYWORD.fullmatch(text)
    return (named[1], named[2]) if named else (None, text)


def form_of(value: str) -> Literal["arguments file", "function", "array file", "shape"] | None:
    if value.endswith((".npz", ".pt", ".pth", ".safetensors")):
        return "arguments file"
    if _FUNCTION.fullmatch(value):
        return "function"
    if value.endswith(".npy"):
        return "array file"
    return "shape" if SHAPE.fullmatch(value) else None


def not_an_input(text: str) -> UsageError:
    return UsageError(f"{spell(inputs=[text])} is not a shape", _FORMS)


def parse_value(text: str, tensor: Callable[[str], Any], depth: int = 0) -> Any:
    """One argument. `tensor` reads each shape and each name of an array file in it."""
    bare = text.strip()
    if bare in _CONSTANTS:
        return _CONSTANTS[bare]
    if _INTEGER.fullmatch(bare):
        return int(bare)
    if _FLOAT.fullmatch(bare):
        return float(bare)
    if bare and _BRACKETS.get(bare[0]) == bare[-1] and depth < _DEEPEST:
        items = [parse_value(item, tensor, depth + 1) for item in _items(bare)]
        if len(items) > 1 and all(form_of(item) == "shape" and item.isdecimal() for item in _items(bare)):
            lengths = _items(bare)
            numbers = f"{bare[0]}{','.join(f'+{length}' for length in lengths)}{bare[-1]}"
            next_step = (
                f"Write {'x'.join(lengths)} for a shape, or {numbers} for integers. "
                f"For tensors of one dimension, give a dtype, as in {lengths[0]}:float32."
            )
            raise UsageError(f"{spell(inputs=[text])} can be read in several ways", next_step)
        return tuple(items) if bare[0] == "(" else items
    if text.endswith(".npy") or SHAPE.fullmatch(bare):
        return tensor(text)
    raise not_an_input(text)


def _items(text: str) -> list[str]:
    """What stands between the commas of the outermost brackets."""
    items, depth = [""], 0
    for character in text[1:-1]:
        depth += (character in _BRACKETS) - (character in _BRACKETS.values())
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    items = [item.strip() for item in items]
    if depth or not all(items[:-1]):
        raise not_an_input(text)
    return items if items[-1] else items[:-1]
