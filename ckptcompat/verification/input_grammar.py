"""The grammar of an input that is given as text. It imports no torch, so a manifest is checked by it too."""

import re
from typing import Literal

# Its groups are the lengths, the dtype and the two bounds. Their values are checked when torch is at hand.
SHAPE = re.compile(r"([1-9]\d*(?:x[1-9]\d*)*)(?::([a-z][\w.]*))?(?::([-\d.]+)\.\.([-\d.]+))?", re.IGNORECASE)
_KEYWORD = re.compile(r"([A-Za-z_]\w*)=(.+)")
_FUNCTION = re.compile(r"(.+\.py|[A-Za-z_][\w.]+):[A-Za-z_][\w.]*")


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
