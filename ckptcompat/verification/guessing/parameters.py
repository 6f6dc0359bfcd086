"""What `forward` asks for, and what the name and the annotation of each parameter suggest."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ckptcompat.verification.guessing.layers import entry_shapes, states_of
from ckptcompat.verification.guessing.sketch import (
    ROWS,
    STEPS,
    Argument,
    Length,
    Shape,
    Sketch,
    floats,
    integers,
)

_MASK_LENGTHS: list[tuple[Length, ...]] = [
    (ROWS, STEPS),
    (ROWS, 1, STEPS),
    (ROWS, 1, 1, STEPS),
    (ROWS, STEPS, STEPS),
    (ROWS, STEPS, 1),
    (STEPS, ROWS),
    (STEPS, STEPS),
]
_UNIT = 0, 1
# A mask hides nothing, and no sequence is padded. None comes first where most models take it, since it is
# the one value whose meaning is sure.
_BY_NAME: dict[str, list[Any]] = {
    r".*pad.*mask.*": [None, Shape((ROWS, STEPS), "bool", (0, 0))],
    r"(.*_)?masks?(_.*)?": [
        None,
        *(Shape(lengths, "bool", (1, 1)) for lengths in _MASK_LENGTHS),
        *(Shape(lengths, "", (1, 1)) for lengths in (*_MASK_LENGTHS, (ROWS, 1))),
    ],
    r"(.*_)?([a-z]?lens?|lengths?)": [integers(ROWS, bounds=(STEPS, STEPS)), 12],
    r"(.*_)?(adj|adjacency|laplacian|support)(_.*|s)?": [
        floats(ROWS, ROWS, bounds=_UNIT),
        floats(ROWS, STEPS, STEPS, bounds=_UNIT),
    ],
    r"edge_index|edges": [integers(2, STEPS, bounds=(0, 4))],
    r"offsets?": [None, integers(ROWS, bounds=(0, 0))],
    r"t|ts|times?|time_?steps?": [integers(ROWS), floats(ROWS, bounds=_UNIT), floats(ROWS, 1, bounds=_UNIT)],
    r"sigmas?|noise_level": [floats(ROWS, bounds=(0.1, 0.9)), floats(ROWS, 1, bounds=(0.1, 0.9))],
    r"(.*_)?(labels?|class|classes)": [integers(ROWS)],
    r"(.*_)?(ratio|rate|prob|alpha|beta|lambda|lambd|temperature|tau|scale|eps|epsilon)": [1.0],
    r"(is|use|return|with|do|output)_.*|train|training|deterministic|reverse|test|inference": [False],
    r"(n|num|max)_.*|k|depth|step|steps|epoch|iters?|stage": [1],
    r"batch_?size|bsz?": [5],
}
_STATE = re.compile(r"(.*_)?(hidden|hid|h|hx|hc|h_?0|c_?0|cx|cell|states?|hxs|mems|cache|past)(_.*|s)?")
_IMAGE = re.compile(r".*(img|image|pixel|frame).*")
_FLOATS = re.compile(r"z|(.*_)?(noise|latents?|feats?|features|embeds?|memory)")
_TOKENS = re.compile(r"(.*_)?(ids?|idx|tokens?|words?|text|captions?)")
_BY_TYPE: dict[str, list[Any]] = {"bool": [False], "int": [1], "float": [1.0]}
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: str = ""
    is_required: bool = True
    is_keyword: bool = False
    defaults_to_none: bool = False


class Signature:
    """The parameters of a model, and the values that are worth trying for each."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.entries = model, entry_shapes(model)
        self.parameters = {parameter.name: parameter for parameter in parameters_of(model)}

    @cached_property
    def first_sketch(self) -> Sketch:
        """The required arguments, or the first one if all are optional."""
        listed = list(self.parameters.values())
        chosen = [parameter for parameter in listed if parameter.is_required] or listed[:1]
        return Sketch(tuple(Argument(x.name, self.values(x.name)[0], x.is_keyword) for x in chosen))

    def widened(self, sketch: Sketch) -> Iterator[Sketch]:
        """With one more of the arguments that default to None, which a model may need all the same."""
        given = sketch.names
        lacking = [x.name for x in self.parameters.values() if x.defaults_to_none and x.name not in given]
        for name in lacking[:4]:
            value = next(value for value in self.values(name) if value is not None)
            yield Sketch((*sketch.arguments, Argument(name, value, True)), sketch.rows, sketch.steps)

    def values(self, name: str) -> list[Any]:
        """The likeliest first."""
        parameter = self.parameters.get(name, Parameter(name))
        annotation, entries = parameter.annotation.lower(), list(self.entries)
        is_first, name = name == next(iter(self.parameters), None), name.lower()
        if _IMAGE.fullmatch(name):
            entries.sort(key=lambda shape: len(shape.lengths) < 4)
        elif _FLOATS.fullmatch(name) or "floattensor" in annotation:
            entries.sort(key=lambda shape: bool(shape.dtype))
        elif _TOKENS.fullmatch(name) or "longtensor" in annotation:
            entries.sort(key=lambda shape: not shape.dtype)
        groups = [kind([shape] * count) for shape in entries[:2] for kind, count in ((tuple, 2), (list, 1))]
        states = list(states_of(self.model))[:4]
        groups += [(entries[0], state) for state in states]
        named = [] if is_first else self._by_name(name, states)
        if annotation in _BY_TYPE:
            return [x for x in named if type(x).__name__ == annotation] + _BY_TYPE[annotation]
        if re.match(r"(typing\.)?(list|tuple|sequence)\[.*tensor", annotation) and not named:
            # Detectors go through a list of images, which one tensor serves as.
            return entries + groups if _IMAGE.fullmatch(name) else groups + entries
        optional = [None] * bool(not is_first and re.search(r"optional|none", annotation))
        return [*optional, *named, *entries, *groups, *[None, 1, 1.0] * (not is_first)]

    def _by_name(self, name: str, states: list[Any]) -> list[Any]:
        for pattern, values in _BY_NAME.items():
            if re.fullmatch(pattern, name):
                return values
        return [None, *states] if _STATE.fullmatch(name) else []


def parameters_of(model: nn.Module) -> list[Parameter]:
    """Those of `forward`, or those of the model inside if it only passes them on."""
    found: list[Parameter] = []
    if isinstance(model, torch.jit.ScriptModule):
        with suppress(AttributeError, RuntimeError):
            schema: Any = model.forward.schema  # type: ignore[attr-defined]
            return [Parameter(x.name, str(x.type), not x.has_default_value()) for x in schema.arguments[1:]]
    with suppress(AttributeError, TypeError, ValueError):
        listed = inspect.signature(model.forward).parameters.values()
        found = [_described(parameter) for parameter in listed if parameter.kind not in _VARIADIC]
        if found or not listed:
            return found
    inner = wrapped_by(model)
    return parameters_of(inner) if inner else [Parameter("input")]


def wrapped_by(model: nn.Module) -> nn.Module | None:
    children = list(model.children())
    return children[0] if len(children) == 1 and not isinstance(children[0], nn.ModuleList) else None


def _described(parameter: inspect.Parameter) -> Parameter:
    annotation = "" if parameter.annotation is parameter.empty else parameter.annotation
    return Parameter(
        parameter.name,
        annotation.__name__ if type(annotation) is type else str(annotation),
        parameter.default is parameter.empty,
        parameter.kind is parameter.KEYWORD_ONLY,
        parameter.default is None,
    )
