"""An input can be None, a number, a tuple or a list."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import UsageError
from ckptcompat.core.options.groups import ModelOptions
from ckptcompat.verification.inputs import RandomTensor, drawn, index_limits, read_inputs
from ckptcompat.verification.reference_file import Reference

from tests.support.verifying import check, verified

FIVE, PAIR = RandomTensor((5,)), RandomTensor((2, 3))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("None", None), ("True", True), ("false", False), ("0", 0), ("+5", 5), ("-1", -1)],
        *[("0.5", 0.5), ("1e-3", 0.001), ("-2.", -2.0), ("5", FIVE), ("()", ()), ("(5,)", (FIVE,))],
        *[("(2x3, None)", (PAIR, None)), ("[+1,+2]", [1, 2]), ("(2x3,[5,(0.5,)])", (PAIR, [FIVE, (0.5,)]))],
    ],
)
def test_a_value_is_read_by_position_and_by_keyword(text, value):
    given = read_inputs([text, f"name={text}"])
    assert repr((given.args, given.kwargs)) == repr(((value,), {"name": value}))


@pytest.mark.parametrize("text", ["none", "05", "(2x3", "(2x3]", "(,)", "((5x3)", "[a]", "(" * 99 + ")" * 99])
def test_a_mistake_teaches_the_spelling(text):
    with pytest.raises(UsageError, match=r"\+5 \(a plain 5 is a shape\)"):
        read_inputs([text])


def test_lengths_in_brackets_are_not_taken_for_tensors():
    with pytest.raises(UsageError, match=r"Write 5x3x8 for a shape, or \(\+5,\+3,\+8\) for integers"):
        read_inputs(["(5, 3, 8)"])


def test_text_in_a_mapping_stays_text():
    assert read_inputs({"mode": "None", "state": "(2x3,2x3)"}).kwargs == {
        "mode": "None",
        "state": (PAIR, PAIR),
    }


def test_a_manifest_may_hold_bare_values():
    listed = ModelOptions.declared()["inputs"].from_toml(["2x3", 5, 0.5, True, "None"])
    assert repr(read_inputs(listed).args) == repr((PAIR, 5, 0.5, True, None))


@pytest.mark.parametrize(
    ("text", "cause"), [("(2x3,absent.npy)", "absent.npy"), ("(2x3,nil)", "not a shape")]
)
def test_a_manifest_is_checked_inside_brackets(text, cause):
    torch.save({"weight": torch.ones(1)}, "net.pth")
    Path("m.py").write_text("def net(): ...")
    Path("zoo.toml").write_text(
        f'[[model]]\ncheckpoint = "net.pth"\nfactory = "m.py:net"\ninputs = ["{text}"]'
    )
    with pytest.raises(UsageError, match=cause):
        ckptcompat.check_zoo("zoo.toml")


class Nested(nn.Embedding):
    def __init__(self):
        super().__init__(9, 3)

    def forward(self, pair, nothing, *, times):
        assert (type(pair), nothing, type(times)) == (tuple, None, int)
        return super().forward(pair[0]) * pair[1][0] * times


def test_tensors_inside_brackets_are_drawn_and_range_over_their_embedding():
    np.save("scale.npy", np.full(3, 2.0, "float32"))
    given = read_inputs(["(5:int64,[scale.npy])", "None", "times=+3"])
    assert index_limits(given, Nested) == {"input.0.0": 8}
    words, (scale,) = drawn(given, Nested()).args[0]
    assert (words.shape, scale.tolist()) == ((5,), [2, 2, 2])


@pytest.mark.slow
def test_a_reference_keeps_the_values():
    ckptcompat.record(Nested, None, "r.npz", inputs=["(5:int64,[5x3])", "None", "times=+3"])
    arguments = Reference.read("r.npz").arguments
    assert (arguments.args[1], arguments.kwargs, type(arguments.args[0][1])) == (None, {"times": 3}, list)
    assert check(verified(Nested, reference="r.npz"), "reference").status == "passed"
