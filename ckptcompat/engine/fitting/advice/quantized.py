"""Recognises a quantized file that is given to a floating-point model."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import join, layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting import scales
from ckptcompat.engine.fitting.advice import hints
from ckptcompat.engine.fitting.advice.cause import Cause
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.transforms.general.dequantizing import as_scale, is_packed, is_quantized, scale_layout

_ORIGINAL = "Use the checkpoint from before it was quantized, or"
_SAVE = "and save that model's state dict"
# Formats that only their own library can unpack: a key that shows one, its name, and how to get floats.
_PACKED = (
    (
        r"SCB|weight\.(absmax|quant_map|quant_state\..*)",
        "bitsandbytes",
        f"call `from_pretrained(FOLDER).dequantize()` in transformers, {_SAVE}",
    ),
    (
        r"qzeros|qweight",
        "GPTQ or AWQ",
        "load it with transformers' `from_pretrained`, which keeps it quantized",
    ),
    (
        r"weight_(packed|zero_point|g_idx)",
        "compressed-tensors (LLM Compressor)",
        f"give transformers' `from_pretrained` a `CompressedTensorsConfig(dequantize=True)`, {_SAVE}",
    ),
)
# What a quantized layer keeps for its activations, which a floating-point layer does not round.
_FOR_ACTIVATIONS = re.compile(r"(input|output|act|activation)_(scale|zero_point|offset)|scale_input")
_OFFSET = re.compile(r"offset|zero|shift|(^|_)(zps?|min)$")
_PACK = "._packed_params._packed_params"
_USUAL_BLOCK = 128, 128


def causes(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    for sign, library, step in _PACKED:
        is_sign = re.compile(rf"(^|\.)({sign})$").search
        if (keys := list(filter(is_sign, fit.unexpected))) and not any(map(is_sign, model.entries)):
            named = f"The file is quantized by {library}, and the model is not: {summarize_keys(keys, 2)}."
            yield Cause(keys, f"{named} {_ORIGINAL} {step}.", is_final=True)
            return
    yield from _of_torch(draft, fit, model)
    if any(map(scales.is_scale, fit.missing)):  # The model may only call them otherwise.
        return
    found = _present_scales(draft)
    if found := {key: names for key, names in found.items() if not any(x in model.entries for x in names)}:
        yield _scaled(found, draft, model)
    elif keys := scales.unscaled(draft, fit):
        yield Cause(keys, _parted(keys), is_final=True)


def _present_scales(draft: DictDraft) -> dict[str, list[str]]:
    """The file's 8-bit weights that still have their scales, under the names that both have by now."""
    lineages = ((key, draft.lineage(key)) for key in draft.entries)
    now = {lineage.origins[0]: key for key, lineage in lineages if lineage.is_direct}
    found = scales.scales_in(draft.node, scales.EIGHT_BITS)
    return {
        now[key]: [now[x] for x in names]
        for key, names in found.items()
        if all(x in now for x in (key, *names)) and draft.entries[now[key]].dtype == draft.node[key].dtype
    }


def _parted(keys: list[str]) -> str:
    return (
        f"The file has scales for {summarize_keys(keys, 2)}. Do not leave them out with {spell('drop')} or a "
        "rule, or cast the weights. A rule with the verb `dequantize` applies them, and must come first."
    )


def _of_torch(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    if any("_packed_params" in key or (x.dtype and x.dtype.is_quantized) for key, x in model.entries.items()):
        return
    entries = draft.entries
    keys = [
        key
        for key in entries
        if is_quantized(entries[key]) or re.search("_packed_params|_all_weight_values", key)
    ]
    if not keys:
        return
    named = f"The file is quantized by torch, and the model is not: {summarize_keys(keys, 2)}."
    places: list[list[hints.Step]] = []
    made = set()
    for key in keys:
        layer = f".{key}".removesuffix(_PACK)[1:]
        if layer != key and is_packed(entries[key]):
            made.update(to := [join(layer, "weight"), join(layer, "bias")])
            places.append([("dequantize", {"key": key, "to": to})])
        elif key in model.entries:
            made.add(key)
            places.append([("dequantize", {"key": key})])
    spare = [
        k for k in fit.unexpected if leaf_of(k) in ("scale", "zero_point", "dtype") or entries[k] is None
    ]
    places += [[("drop", {"key": key})] for key in spare]
    cases = hints.cases(places, draft, "Quantized by torch.")
    # Fused or recurrent layers leave keys that no rule fills.
    if cases and made.issuperset(fit.missing) and {*keys, *spare}.issuperset(fit.unexpected):
        yield Cause({*keys, *spare, *made}, f"{named} The proposed rule dequantizes its weights.", cases)
    else:
        step = "quantize the model as that one was, with `torch.ao.quantization`, before you load it"
        yield Cause(keys, f"{named} {_ORIGINAL} {step}.", is_final=True)


def _scaled(found: dict[str, list[str]], draft: DictDraft, model: ModelSpec | None) -> Cause:
    entries, expected = draft.entries, model.entries if model else {}
    keys = [scale for names in found.values() for scale in names]  # The weights may yet need another name.
    named = f"These weights are quantized, and are wrong without their scales: {summarize_keys(found, 2)}."
    pairs = {
        key: (entries[key], as_scale(entries[scale]))
        for key, (scale, *more) in found.items()
        if not more
        and isinstance(entries[scale], Tensor | float)
        and scales.is_scale_of(*(draft.lineage(x).origins[0] for x in (key, scale)))
    }
    block = _block(list(pairs.values()))
    places: list[list[hints.Step]] = []
    for key, (weight, scale) in pairs.items():
        step: hints.Step = "dequantize", {"key": key, "scale": found[key][0]}
        if block and len(scale.shape) > 1 and scale_layout(weight, scale, block):
            step[1]["block"] = block
            places.append([step])
        elif _is_even(weight, scale):
            places.append([step])
    layers = set(map(layer_of, found))
    beside = [key for key in entries if key not in expected and layer_of(key) in layers]
    spare = [key for key in beside if _FOR_ACTIVATIONS.fullmatch(leaf_of(key))]
    offsets = [key for key in beside if _OFFSET.search(leaf_of(key)) and key not in spare]
    keys += offsets
    is_known = len(places) == len(found) and not offsets  # With one, a product alone would be wrong.
    places += [[("drop", {"key": key})] for key in spare]
    if is_known and (
        cases := hints.cases(places, draft, "Check that the quantizer multiplies by its scale.")
    ):
        return Cause(
            [*keys, *spare],
            f"{named} The proposed rule multiplies each by its scale, as most quantizers mean it.",
            cases,
        )
    unknown = f"The file does not show how these apply: {summarize_keys(keys, 2)}."
    other = "have its library dequantize it, or write a rule with the verb `dequantize`, `scale` and `block`"
    return Cause(keys, f"{named} {unknown} {_ORIGINAL} {other}.", is_final=True)


def _block(pairs: list[tuple[Any, Any]]) -> Shape | None:
    """The usual block, if it explains every grid of scales."""
    grids = [(weight, scale) for weight, scale in pairs if sum(n > 1 for n in scale.shape) > 1]
    grids = grids or [(weight, scale) for weight, scale in pairs if len(scale.shape) > 1 and scale.numel > 1]
    return _USUAL_BLOCK if grids and all(scale_layout(*pair, _USUAL_BLOCK) for pair in grids) else None


def _is_even(weight: Any, scale: Any) -> bool:
    """Whether the scales can only share the weight evenly. 4 of them for 200 values may be blocks of 64."""
    if not (layout := scale_layout(weight, scale)):
        return False
    usual = (1 << (size - 1).bit_length() for size in layout[1])
    axes = zip(*layout, usual, weight.shape, strict=True)
    return all(n == 1 or size == power or -(-length // power) != n for n, size, power, length in axes)


def require_scales(root: Any, draft: DictDraft, fit: Fit | None) -> None:
    """Refuse entries that have lost their scales, although all else is in order."""
    cases: Sequence[str] = ()
    if keys := scales.unscaled(draft, fit):
        advice, found = _parted(keys), _present_scales(draft)
        if all(key in found for key in keys):
            _, advice, cases, *_ = _scaled({key: found[key] for key in keys}, draft, draft.model)
    elif fit and (keys := scales.scaled_elsewhere(draft, fit, reduce(getitem, draft.path[:-1], root))):
        advice = (
            "Their scales are in a table beside the state dict. Read the file with `ckptcompat.load`, "
            "put each scale next to its weight as `weight_scale`, and load that state dict."
        )
    else:
        return
    cause = f"these 8-bit weights would be used without their scales: {summarize_keys(keys)}"
    findings = [Finding("unscaled-weight", tuple(keys), cause)]
    raise IncompatibleError(cause, advice, findings, hints.rule_file(None, cases))
