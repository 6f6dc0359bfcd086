"""Random tensors and trees."""

import collections

import torch
from hypothesis import strategies as st
from torch import nn

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


@st.composite
def tensors(draw, dtypes=DTYPES):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    tensor = (torch.randn(shape) * 50).to(draw(st.sampled_from(dtypes)))
    if shape and draw(st.booleans()):
        tensor = tensor.transpose(0, -1)[draw(st.integers(0, 1)) :: draw(st.integers(1, 2))]
    if tensor.is_floating_point() and draw(st.booleans()):
        return nn.Parameter(tensor, requires_grad=draw(st.booleans()))
    return tensor


def trees_of(leaves):
    keys = st.text("abc é", max_size=4) | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
    numbers = st.none() | st.booleans() | st.integers() | st.floats()
    return st.recursive(
        numbers | st.text() | st.binary() | st.sets(st.integers()) | leaves,
        lambda inner: (
            st.lists(inner, max_size=4)
            | st.lists(inner, max_size=4).map(tuple)
            | st.dictionaries(keys, inner, max_size=4)
            | st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict)
        ),
        max_leaves=12,
    )


trees = trees_of(tensors())
