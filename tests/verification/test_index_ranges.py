"""Each random integer input ranges over the embedding that it feeds."""

import pytest
import torch
from torch import nn

from ckptcompat.verification.inputs import index_limits, read_inputs, within


class Positions(nn.Embedding):
    """As in OPT, it takes the mask."""

    def forward(self, mask):
        return super().forward(mask.cumsum(1))


class Tables(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.words, self.kinds, self.single = nn.Embedding(1000, 2), nn.Embedding(3, 2), nn.Embedding(1, 2)
        self.places, self.bag, self.body = Positions(20, 2), nn.EmbeddingBag(50, 2), body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda m, ids: m.words(ids) + m.kinds(torch.zeros_like(ids)), {"ids": 999}),
        (
            lambda m, kinds, mask, ids: (m.words(ids) + m.kinds(kinds)) * mask[..., None],
            {"kinds": 2, "mask": 1, "ids": 999},
        ),
        (lambda m, kinds, ids: m.single(kinds) + m.words(ids), {"kinds": 0, "ids": 999}),
        (lambda m, ids, seen: m.words(ids) + m.places(seen), {"ids": 999, "seen": 1}),
        (lambda m, ids: m.words(ids) + m.places(ids != 1), {"ids": 999}),
        (lambda m, mask, ids: m.words(ids * mask), {"mask": 1, "ids": 999}),
        (lambda m, ids: m.words(ids.T[1:] + 10), {"ids": 989}),
        (lambda m, ids: m.words(ids).sum(1) + m.bag(ids), {"ids": 49}),
        (lambda m, ids: m.words.weight[ids], {"ids": 999}),
        (lambda m, ids: nn.functional.embedding(ids, m.bag.weight), {"ids": 49}),
        (lambda m, ids: m.words(ids) * torch.ones(300, 1)[ids], {"ids": 249}),
    ],
)
def test_the_range_is_that_of_the_table(body, expected):
    given = read_inputs([f"{name}=4x6:int64" for name in expected])
    given = within(given, index_limits(given, lambda: Tables(body)))
    assert {name: value.bounds for name, value in given.kwargs.items()} == {
        name: (0, highest) for name, highest in expected.items()
    }


def test_no_model_is_built_for_inputs_that_have_a_range():
    given = read_inputs(["4x6:int64:3..9", "4x6:bool", "4x6"])
    assert index_limits(given, pytest.fail) == {}
