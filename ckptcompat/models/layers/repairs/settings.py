"""Upsampling, padding, dropout and losses."""

from torch import nn
from torch.nn._reduction import legacy_get_string

from ckptcompat.core.reports import Grade
from ckptcompat.models.layers.pickled import Outcome, PickledLayer


def upsample_mode(layer: PickledLayer) -> Outcome | None:
    """The `mode` that the class stood for."""
    if "mode" in layer or not issubclass(layer.cls, nn.UpsamplingBilinear2d | nn.UpsamplingNearest2d):
        return None
    if layer.get("size") == (None, None):
        layer.fields["size"] = None
    return Outcome(
        layer.add(mode="bilinear" if issubclass(layer.cls, nn.UpsamplingBilinear2d) else "nearest")
    )


def align_corners(layer: PickledLayer) -> Outcome:
    """`align_corners=True` for the linear modes, which is not today's default."""
    is_linear = layer.get("mode") in ("linear", "bilinear", "trilinear")
    return Outcome(layer.add(align_corners=is_linear or None, name=layer.cls.__name__))


def scale_factor(layer: PickledLayer) -> Outcome:
    """`recompute_scale_factor=True` for a fractional scale before 1.6, and otherwise `None`."""
    scale = layer.get("scale_factor") or 1
    is_fractional = any(factor % 1 for factor in (scale if isinstance(scale, list | tuple) else [scale]))
    recomputes = is_fractional and layer.predates("1.6")
    keys = layer.add(recompute_scale_factor=recomputes or None)
    if recomputes and not layer.file_allows("1.5") and layer.file_allows("1.6"):
        message = "an Upsample from before 1.6 was saved again later; it rounds its scale as it first did"
        return Outcome(keys, Grade.ASSUMED, message, "Set it to None for the later behaviour.")
    return Outcome(keys)


def padding_mode(layer: PickledLayer) -> Outcome | None:
    """Circular `padding=p` adds p in total, and nothing if p is 1. Any other mode pads with zeros.
    A layer from 1.5.0 keeps that release's swapped axes."""
    name, padding, mode = "_reversed_padding_repeated_twice", layer.get("padding"), layer.get("padding_mode")
    if name in layer or not isinstance(padding, list | tuple):
        return None
    if "_padding_repeated_twice" in layer:
        return Outcome(layer.add(**{name: layer.get("_padding_repeated_twice")}))
    sides = [(size, size) for size in padding]
    if mode == "circular":  # With nothing on the right, the slice for the left was empty too.
        sides = [((size + 1) // 2, size // 2) if size > 1 else (0, 0) for size in padding]
    keys = layer.add(**{name: tuple(size for pair in reversed(sides) for size in pair)})
    if mode in ("zeros", "circular"):
        return Outcome(keys)
    if layer.has_own_forward:
        message = f"torch padded with zeros whatever the padding_mode, but {layer.cls.__name__} may not have"
        return Outcome(
            ("padding_mode",), Grade.UNDECIDED, message, "Set it to 'zeros' if torch did the padding."
        )
    layer.fields["padding_mode"] = "zeros"
    return Outcome((*keys, "padding_mode"))


def reduction(layer: PickledLayer) -> Outcome | None:
    """The `reduction` that `size_average` and `reduce` meant. `'elementwise_mean'` becomes `'mean'`."""
    if "reduction" not in layer:
        meant = legacy_get_string(layer.get("size_average"), layer.get("reduce"), emit_warning=False)
        is_old = layer.predates("1.0") or "size_average" in layer
        return Outcome(layer.add(reduction=meant)) if is_old else None
    if layer.get("reduction") != "elementwise_mean" or layer.has_own_forward:
        return None
    layer.fields["reduction"] = "mean"
    return Outcome(("reduction",))


def multi_label_loss(layer: PickledLayer) -> Outcome | None:
    """Undecided unless it takes the mean: it gave one term for each class, and now gives their mean."""
    if not layer.predates("1.0") or layer.get("reduction") == "mean":
        return None
    message = "MultiLabelSoftMarginLoss now averages over the classes before it reduces, and did not then"
    return Outcome(("reduction",), Grade.UNDECIDED, message, "BCEWithLogitsLoss computes what it did.")


def dropout_2d(layer: PickledLayer) -> Outcome | None:
    """Undecided if 1.11 may have written it, the one release that took a 3-D input for a single sample."""
    if layer.predates("1.8") or not layer.predates("1.12") or not layer.file_allows("1.11"):
        return None
    message = (
        "if torch 1.11 wrote it, this Dropout2d dropped whole slices of axis 0 of a 3-D input in training"
    )
    return Outcome(("p",), Grade.UNDECIDED, message, "If so, give it a batch axis. 4-D inputs are as before.")


def dropout_3d(layer: PickledLayer) -> Outcome | None:
    """Undecided: in training it took a 4-D input for a batch, and now takes it for a single sample."""
    if not layer.predates("1.12"):
        return None
    message = "before torch 1.11 Dropout3d took a 4-D input for a batch, and now drops whole samples of one"
    hint = "If it is trained on 4-D inputs, replace it with Dropout2d. 5-D inputs are as before."
    return Outcome(("p",), Grade.UNDECIDED, message, hint)
