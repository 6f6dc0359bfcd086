"""Recognises weights that have a home in another shape: resized, permuted, fused or split."""

import math
import re
from collections.abc import Hashable, Iterator

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.advice import hints
from ckptcompat.engine.fitting.advice.cause import Cause
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.tensors.lazy import is_real
from ckptcompat.transforms.general.resizing import axis_of_rows

_HEAD = re.compile(r".*(head|classifier|logits|score|predictions)|cls|fc")
_POSITIONS = re.compile(r"pos(ition(al)?)?_?(emb|bias)|rel_pos")
_FUSED = re.compile(r"qkv|query_key_value|(^|[._])(in_proj|c_attn|w_pack|kv|gate_up)([._]|$)", re.IGNORECASE)
_PART = re.compile(r"(^|[._])(w?[qkv]|query|key|value|gate|up)([._]|$)", re.IGNORECASE)


def _differing(draft: DictDraft, fit: Fit, model: ModelSpec) -> dict[str, tuple[Shape, Shape]]:
    """The shapes in the file and in the model."""
    pairs = ((key, draft.entries[key], model.entries[key].shape) for key in fit.mismatched)
    return {key: (v.shape, shape) for key, v, shape in pairs if isinstance(v, Tensor) and shape is not None}


def positions(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    """Tables of positions other than a text's. Their rows run over a grid, so the first are not the same."""
    keys = [
        key
        for key, (saved, built) in _differing(draft, fit, model).items()
        if _POSITIONS.search(key)
        and axis_of_rows(saved, built) is not None
        and len(saved) > 1
        and saved[-1] == built[-1]
        and (not is_table(key, model) or re.search("vision|visual|image", key) or _has_patches(key, model))
    ]
    if keys:
        named = f"These tables of positions are for another size of input: {summarize_keys(keys, 2)}."
        step = "Build the model for the size that was trained, load it, and then interpolate them."
        yield Cause(keys, f"{named} {step}")


def _has_patches(key: str, model: ModelSpec) -> bool:
    """Whether the layer beside this table cuts an image or a video into patches."""
    beside = (layer for path, layer in model.layers.items() if layer_of(path) == layer_of(layer_of(key)))
    return any(layer.classes & {"Conv2d", "Conv3d"} for layer in beside)


def is_table(key: str, model: ModelSpec) -> bool:
    return bool(model.layer(layer_of(key)).classes & {"Embedding", "EmbeddingBag"})


def resized(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    by_rows: dict[tuple[int, int], list[str]] = {}
    widths: set[tuple[int, int]] = set()
    spare = {getattr(draft.entries[key], "shape", None) for key in fit.unexpected}
    unfilled = {model.entries[key].shape for key in fit.missing}
    differences = _differing(draft, fit, model)
    # A matrix that fits elsewhere as it is has more likely moved.
    moved = {layer_of(k) for k, (a, b) in differences.items() if len(a) > 1 and (a in unfilled or b in spare)}
    for key, (saved, built) in differences.items():
        if layer_of(key) in moved and not is_table(key, model):
            continue
        if (axis := axis_of_rows(saved, built)) is not None and is_real(draft.entries[key]):
            by_rows.setdefault((saved[axis], built[axis]), []).append(key)
        if axis != 0:
            widths.update(zip(saved, built, strict=False))
    last = next((layer_of(key) for key, x in reversed(list(model.entries.items())) if x.is_parameter), None)
    for (old, new), differing in by_rows.items():
        keys = [key for key in differing if key.endswith(("weight", "bias"))]
        has_table = any(is_table(key, model) for key in keys)
        is_head = bool(fit.matched) and any(
            x == last or _HEAD.fullmatch(leaf_of(x)) for x in map(layer_of, keys)
        )
        # A size that another layer takes in is a hidden width. A norm's factors do not go row by row.
        if not (has_table or (is_head and (old, new) not in widths and keys == differing)):
            continue
        kind = "embedding" if has_table else "head"
        advice = f"The {kind} was resized from {old} to {new} rows: {summarize_keys(keys, 3)}."
        if new > old and not all(model.entries[key].value for key in keys):
            advice += (
                " To keep the rows in common, build the model on a real device, which fills the new ones."
            )
            cases = []
        elif cases := hints.cases(_resizing(keys, draft, model), draft, "Keeps the rows in common."):
            meaning = "tokens" if has_table else "classes"
            advice += f" If the first {min(old, new)} are the same {meaning}, the proposed rule keeps them."
        yield Cause(keys, advice, cases, head=() if has_table else keys)


def _resizing(keys: list[str], draft: DictDraft, model: ModelSpec) -> list[list[hints.Step]]:
    """Tied keys are resized once, so that they stay one tensor."""
    places: dict[Hashable, list[hints.Step]] = {}
    first: dict[Hashable, str] = {}
    for key in filter(draft.is_from_file, keys):
        tie = draft.entries[key].identity, model.entries[key].tie
        if first.setdefault(tie, key) == key:
            places[tie] = [("resize", {"key": key})]
        else:
            places[tie] += [("drop", {"key": key}), ("tie", {"key": key, "to": first[tie]})]
    return list(places.values())


def rearranged(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    """The matcher writes the rules for these, where it can tell which."""
    shapes = {k: x for k, x in _differing(draft, fit, model).items() if math.prod(x[0]) == math.prod(x[1])}
    permuted = {key: None for key, (saved, built) in shapes.items() if sorted(saved) == sorted(built)}
    if permuted:
        named = f"The axes are in another order, transposed or permuted: {summarize_keys(permuted, 3)}."
        yield Cause(permuted, f"{named} A rule with the verb `transpose` reorders them.")
    if reshaped := [key for key in shapes if key not in permuted]:
        named = f"These have the right number of values, along other axes: {summarize_keys(reshaped, 3)}."
        yield Cause(reshaped, f"{named} A rule with the verb `reshape` regroups them.")
    sides = (
        ("file", fit.unexpected, "model", fit.missing, "split"),
        ("model", fit.missing, "file", fit.unexpected, "concatenate"),
    )
    for one, ones, other, others, verb in sides:
        fused = list(filter(_FUSED.search, ones))
        parts = [key for key in others if _PART.search(key) and not _FUSED.search(key)]
        if fused and len(parts) > 1:
            named = f"The {one} has fused projections, {summarize_keys(fused, 2)}, where the {other} has"
            step = f"A rule with the verb `{verb}` converts them."
            yield Cause([*fused, *parts], f"{named} separate ones, {summarize_keys(parts, 3)}. {step}")
