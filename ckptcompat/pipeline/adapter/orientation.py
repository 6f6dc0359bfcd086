"""Tells which weights are stored as [inputs, outputs], like those of GPT-2's Conv1D.

PEFT goes by each layer's class, but saves one `fan_in_fan_out` for all: that of the last layer it adapted.
A shape settles it unless the weight is square.
"""

from collections.abc import Mapping
from typing import Any

from ckptcompat.core.keys import join, layer_of, layers_above, leaf_of
from ckptcompat.core.model_spec import ModelLayer
from ckptcompat.core.options import spell
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.pipeline.adapter.reading import LoraLayer, mismatch


def orientations(
    layers: Mapping[str, LoraLayer], weights: Mapping[str, Any], classes: Mapping[str, ModelLayer], flag: bool
) -> tuple[dict[str, bool], list[str]]:
    """Whether each weight is transposed, and the keys for which that is assumed."""
    found: dict[str, bool] = {}
    for key, lora in layers.items():
        fitting, names = _fitting(key, lora, weights[key].shape), classes.get(key, ModelLayer()).classes
        if len(fitting) == 1:
            found[key] = fitting[0]
        elif names & {"Conv1D", "torch.Linear", "torch.MultiheadAttention"}:
            found[key] = "Conv1D" in names
    linear = {
        key: way
        for key, way in found.items()
        if len(layers[key].a.shape) == 2 and not layers[key].is_embedding
    }
    shown: dict[str, set[bool]] = {}
    for key, way in (_shown_by_biases(weights) | linear).items():
        for layer in layers_above(key):
            shown.setdefault(layer, set()).add(way)

    assumed, open_ = [], []
    for key in layers.keys() - found.keys():
        near = next((shown[layer] for layer in layers_above(key) if layer in shown), {flag})
        if shown.get("", {False}) == {flag}:
            found[key] = flag
        elif near == {flag} or (len(near) == 1 and flag in linear.values()):
            found[key] = next(iter(near))
            assumed.append(key)
        else:
            open_.append(key)
    if open_:
        cause = (
            "the base mixes both layouts of fan_in_fan_out, and nothing shows that of these square weights"
        )
        raise mismatch(cause, sorted(open_), f"{spell('model')} decides it.")
    return found, sorted(assumed)


def _fitting(key: str, lora: LoraLayer, shape: Shape) -> list[bool]:
    """The orientations in which the update has the weight's shape."""
    made = lora.b.shape[0], *lora.a.shape[1:]
    ways = [True] if lora.is_embedding else [False, True]
    fitting = [way for way in ways if shape == (made[::-1] if way else made) and (len(made) == 2 or not way)]
    if not fitting:
        made = made[::-1] if lora.is_embedding else made
        cause = f"the update is {list(made)}, but the base has {list(shape)} in"
        raise mismatch(cause, [key], "Check that this is the base that it was trained on, and not quantized.")
    return fitting


def _shown_by_biases(weights: Mapping[str, Any]) -> dict[str, bool]:
    """A bias is as long as its layer's output."""
    shown = {}
    for key, weight in weights.items():
        bias = weights.get(join(layer_of(key), "bias")) if leaf_of(key) == "weight" else None
        if isinstance(weight, Tensor) and isinstance(bias, Tensor) and len(bias.shape) == 1:
            match weight.shape:
                case rows, columns if rows != columns and bias.numel in (rows, columns):
                    shown[key] = bias.numel == columns
    return shown
