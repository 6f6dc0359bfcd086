"""What a layer takes, to judge by its type and its weights."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.guessing.sketch import ROWS, STEPS, Length, Shape, floats, integers

# By the number of dimensions. Five halvings leave BatchNorm more than one pixel of such an image.
_EXTENTS = {1: (64,), 2: (64, 64), 3: (16, 32, 32)}
_SIDES = "img_size", "image_size", "input_size", "input_shape", "input_resolution", "resolution", "imsize"
_CONVOLUTION = re.compile(r"conv_?(transpose)?([123])d", re.IGNORECASE)
_NORM = re.compile(r"(?:Batch|Instance)Norm([123])d")
_TOKENS = [integers(ROWS, STEPS), integers(ROWS)]
# For a layer that is yet to learn its width.
_ANY_WIDTH = 3


def taken_by(layer: nn.Module) -> list[Shape]:
    """The shapes that it may be given, the likeliest first. None for a layer that does not tell."""
    if isinstance(layer, nn.RNNBase):
        return [_sequence(layer.input_size, layer.batch_first)]
    if isinstance(layer, nn.MultiheadAttention):
        return [_sequence(layer.embed_dim, layer.batch_first)]
    if isinstance(layer, nn.RNNCellBase):
        return _vectors(layer.input_size)
    if isinstance(layer, nn.Bilinear):
        return [floats(ROWS, layer.in1_features), floats(ROWS, layer.in2_features)]
    if isinstance(layer, nn.LayerNorm):
        return [floats(ROWS, *layer.normalized_shape), floats(ROWS, STEPS, *layer.normalized_shape)]
    # By name, since compiled and quantized layers are no instances of the plain ones.
    names = " ".join([getattr(layer, "original_name", ""), *(kind.__name__ for kind in type(layer).__mro__)])
    weight = getattr(layer, "weight", None)
    known = list(weight.shape) if isinstance(weight, torch.Tensor) and not is_lazy(weight) else []
    if hasattr(layer, "num_embeddings") or (known and "Embedding" in names):
        return _TOKENS
    if (found := _CONVOLUTION.search(names)) and (len(known) > 2 or hasattr(layer, "in_channels")):
        channels = getattr(layer, "in_channels", None) or (
            known[0 if found[1] else 1] if known else _ANY_WIDTH
        )
        return _grids(channels, int(found[2]), is_transposed=bool(found[1]))
    if found := _NORM.search(names):
        width, rank = getattr(layer, "num_features", None) or _ANY_WIDTH, int(found[1])
        return [floats(ROWS, width)] * (rank == 1) + _grids(width, rank)
    if "Linear" in names and (len(known) == 2 or hasattr(layer, "in_features")):
        return _vectors(getattr(layer, "in_features", None) or (known[1] if known else _ANY_WIDTH))
    if isinstance(weight := getattr(layer, "weight_ih_l0", None), torch.Tensor):
        return [_sequence(weight.shape[1], getattr(layer, "batch_first", False))]
    return []


def taken_by_call(name: str, weight: list[int]) -> list[Shape]:
    """The same for one of torch's functions, by the shape of its second argument."""
    if (found := _CONVOLUTION.fullmatch(name)) and len(weight) > 2:
        return _grids(weight[0 if found[1] else 1], int(found[2]), is_transposed=bool(found[1]))
    if name.startswith("embedding") or name == "one_hot":
        return _TOKENS
    if name in ("linear", "matmul", "mm") and len(weight) == 2:
        return _vectors(weight[name == "linear"])
    return []


def entry_shapes(model: nn.Module) -> list[Shape]:
    """What the model may take, by its layers in the order in which they were made."""
    found = [shape for layer in model.modules() for shape in taken_by(layer)]
    if not found:
        for weight in (p for p in model.parameters() if not is_lazy(p) and p.dim() and p.numel()):
            lengths = list(weight.shape)
            found += taken_by_call(f"conv{weight.dim() - 2}d", lengths) or _vectors(lengths[0])
            found += _vectors(lengths[-1])
    found = list(dict.fromkeys(found))[:6]
    if sides := next(stated_sides(model), None):
        sized = [floats(*x.lengths[:2], *sides) for x in found if len(x.lengths) == 4]
        found = sized[:1] + found if found and len(found[0].lengths) == 4 else found + sized[:1]
    usual = [
        floats(ROWS, 8),
        *_grids(3, 2)[:1],
        floats(ROWS, STEPS, 8),
        *_TOKENS,
        floats(ROWS),
        floats(ROWS, 1),
    ]
    return list(dict.fromkeys(found + usual))


def stated_sides(model: nn.Module) -> Iterator[tuple[int, int]]:
    """The heights and widths that the model or its layers keep as attributes."""
    for layer in model.modules():
        if not isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            yield from filter(None, (as_sides(vars(layer).get(name)) for name in _SIDES))


def as_sides(value: Any) -> tuple[int, int] | None:
    sides = tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)
    is_sound = len(sides) == 2 and all(type(side) is int and 3 < side <= 2048 for side in sides)
    return (sides[0], sides[1]) if is_sound else None


def states_of(model: nn.Module) -> Iterator[Any]:
    """What the model's recurrent layers take as their hidden state."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            depth = layer.num_layers * (1 + layer.bidirectional)
            last, cell = (
                floats(depth, ROWS, n) for n in (layer.proj_size or layer.hidden_size, layer.hidden_size)
            )
            yield from [(last, cell), last] if isinstance(layer, nn.LSTM) else [last]
        elif isinstance(layer, nn.RNNCellBase):
            last = floats(ROWS, layer.hidden_size)
            yield from [(last, last), last] if isinstance(layer, nn.LSTMCell) else [last]


def _sequence(width: int, is_batch_first: bool) -> Shape:
    order: tuple[Length, Length] = (ROWS, STEPS) if is_batch_first else (STEPS, ROWS)
    return floats(*order, width)


def _vectors(width: int) -> list[Shape]:
    return [floats(ROWS, width), floats(ROWS, STEPS, width)]


def _grids(channels: int, rank: int, *, is_transposed: bool = False) -> list[Shape]:
    if is_transposed:  # A generator starts from a point, or from a small grid.
        return [floats(ROWS, channels, *[side] * rank) for side in (1, 4)] + [floats(ROWS, channels)]
    extent = _EXTENTS[rank]
    # The model may add the channel itself, move it to its place, or fold frames into the batch.
    others = [floats(ROWS, *extent)] * (channels == 1) + [floats(ROWS, *extent, channels)]
    return [floats(ROWS, channels, *extent), *others, floats(ROWS, 4, channels, *extent)]
