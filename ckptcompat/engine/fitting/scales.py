"""Finds the scales of 8-bit weights, and refuses a plan that parts the two."""

import re
from collections.abc import Mapping
from typing import Any

from ckptcompat.core.keys import leaf_of
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit

SMALL_FLOATS = "float8", "float4"
# Without these words, a weight and its scale have one name, in every library's spelling.
_FILLER = re.compile(
    r"scal(e|es|ing)|factor|inv|inverse|global|block|fp8|dequant|quantizer|q?(w|weights?|data)|"
)
_SECOND = re.compile(r"(?<=scale)_?2$")


def is_scale(key: str) -> bool:
    return "scal" in leaf_of(key).lower()


def scales_in(entries: Mapping[Any, Any], dtypes: tuple[str, ...] = SMALL_FLOATS) -> dict[str, list[str]]:
    """The weights of these dtypes that have scales beside them, with those scales."""
    tensors = {key: v for key, v in entries.items() if isinstance(key, str) and isinstance(v, Tensor)}
    weights = [key for key, v in tensors.items() if v.dtype.name.startswith(dtypes) and not is_scale(key)]
    by_stem: dict[tuple[str, ...], list[str]] = {}
    for key in filter(is_scale, tensors if weights else ()):
        by_stem.setdefault(_stem(key), []).append(key)
    return {key: scales for key in weights if (scales := by_stem.get(_stem(key)))}


def _stem(key: str) -> tuple[str, ...]:
    return tuple(
        word for word in re.split("[._]", _SECOND.sub("", key.lower())) if not _FILLER.fullmatch(word)
    )


def unscaled(draft: DictDraft, fit: Fit | None) -> list[str]:
    """The entries that would be used without a scale that the file has for them."""
    if not (scales := scales_in(draft.node)):
        return []
    origins = {
        key: draft.lineage(key).origins for key in (fit.matched | fit.for_hooks if fit else draft.entries)
    }
    used = {origin for found in origins.values() for origin in found}
    return [
        key for key, found in origins.items() if any(not used.issuperset(scales.get(x, ())) for x in found)
    ]
