"""Finds the scales of 8-bit weights, and the weights that a plan parts from theirs."""

import re
from collections.abc import Mapping
from typing import Any

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit

SMALL_FLOATS = "float8", "float4"
EIGHT_BITS = *SMALL_FLOATS, "int8"
# Without these words, a weight and its scale have one name, in the usual spellings.
_FILLER = re.compile(
    r"(w|weight)?scal(e|es|er|ing)|factor|inv|inverse|global|block|fp8|int8|dequant|quantizer|q?(w|weights?|data)|"
)
_SECOND = re.compile(r"(?<=scale)_?2$")
_SIGN = re.compile(r"scal|a(bs)?max|weight_sf?$", re.IGNORECASE)
_NOT_OF_WEIGHTS = re.compile(r"in(put)?|out(put)?|act(ivations?)?|k|v|kv|bias|grad")


def is_scale(key: str) -> bool:
    return bool(_SIGN.search(leaf_of(key)))


def is_scale_of(weight: str, key: str) -> bool:
    """Whether the name says so. Another scale in the weight's layer may be a bound, or a divisor."""
    return _stem(weight) == _stem(key)


def scales_in(entries: Mapping[Any, Any], dtypes: tuple[str, ...] = SMALL_FLOATS) -> dict[str, list[str]]:
    """The weights of these dtypes that have scales beside them, with all that may be theirs."""
    weights = _weights(entries, dtypes)
    by_stem: dict[tuple[str, ...], list[str]] = {}
    for key in weights:
        by_stem.setdefault(_stem(key), []).append(key)
    found: dict[str, list[str]] = {key: [] for key in weights}
    for key, value in entries.items() if weights else ():
        is_number = isinstance(key, str) and isinstance(value, Tensor | float | list)
        if is_number and key not in found and _SIGN.search(key):
            for weight in by_stem.get(_stem(key)) or _weights_around(key, found):
                found[weight].append(key)
    return {key: scales for key, scales in found.items() if scales}


def _weights(entries: Mapping[Any, Any], dtypes: tuple[str, ...]) -> list[str]:
    small = (k for k, v in entries.items() if isinstance(v, Tensor) and v.dtype.name.startswith(dtypes))
    return [key for key in small if isinstance(key, str) and not is_scale(key)]


def _weights_around(key: str, weights: Mapping[str, Any]) -> list[str]:
    """The weight of the layer that holds this scale, itself or in a child such as a quantizer."""
    for layer in (layer_of(key), layer_of(layer_of(key))) if is_scale(key) else ():
        if (weight := f"{layer}.weight".removeprefix(".")) in weights:
            return [] if any(map(_NOT_OF_WEIGHTS.fullmatch, _stem(key[len(layer) :]))) else [weight]
    return []


def _stem(key: str) -> tuple[str, ...]:
    words = re.split("[._]", _SECOND.sub("", key.lower()))
    return tuple(word for word in words if not _FILLER.fullmatch(word))


def unscaled(draft: DictDraft, fit: Fit | None) -> list[str]:
    """The entries that would be used without a scale that their state dict has for them."""
    if not (scales := scales_in(draft.node)):
        return []
    entries = fit.matched | fit.for_hooks if fit else draft.entries
    origins = {key: draft.lineage(key).origins for key in entries}
    used = {origin for found in origins.values() for origin in found}
    # Once it is wider, nothing would show a later load that the scale beside it is still due.
    widened = set() if fit else entries.keys() - _weights(entries, SMALL_FLOATS)

    def is_parted(key: str, weight: str) -> bool:
        is_bare = key in widened and set(origins[key]).isdisjoint(scales[weight])
        named = [scale for scale in scales[weight] if is_scale_of(weight, scale)]
        return is_bare or used.isdisjoint(scales[weight]) or not used.issuperset(named)

    return [key for key in entries if any(is_parted(key, x) for x in origins[key] if x in scales)]


def scaled_elsewhere(draft: DictDraft, fit: Fit, holder: Any) -> list[str]:
    """The entries that the model would cast, although a table beside their state dict has their scales."""
    tables = holder.items() if isinstance(holder, dict) else ()
    stems = {
        _stem(str(key))
        for name, table in tables
        if isinstance(table, dict) and table is not draft.node and re.search("scal(?!er)", str(name).lower())
        for key in table
    }
    assert draft.model
    return [
        key
        for key in _weights(fit.matched, SMALL_FLOATS)
        if draft.model.entries[key].dtype != fit.matched[key].dtype
        and any(_stem(origin) in stems for origin in draft.lineage(key).origins)
    ]
