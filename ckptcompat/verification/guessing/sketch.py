"""An input that is being worked out. All that it can hold can be given as text."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

# The size of the batch, and the length of a sequence. Each is the same in all arguments.
ROWS: Final = "rows"
STEPS: Final = "steps"
Length = int | Literal["rows", "steps"]
# They split unevenly among two replicas and leave BatchNorm two in each. Few other lengths are 5.
USUAL_ROWS = 5
USUAL_STEPS = 12


@dataclass(frozen=True)
class Shape:
    """A random tensor. Without a dtype it has the model's."""

    lengths: tuple[Length, ...]
    dtype: str = ""
    bounds: tuple[float | Length, float | Length] | None = None


def floats(*lengths: Length, bounds: tuple[float, float] | None = None) -> Shape:
    return Shape(lengths, "", bounds)


def integers(*lengths: Length, bounds: tuple[Length, Length] | None = None) -> Shape:
    return Shape(lengths, "int64", bounds)


@dataclass(frozen=True)
class Argument:
    name: str
    # A shape, None, a number, or a tuple or list of those.
    value: Any
    is_keyword: bool = False


@dataclass(frozen=True)
class Sketch:
    arguments: tuple[Argument, ...]
    rows: int = USUAL_ROWS
    steps: int = USUAL_STEPS

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(f"{x.name}=" * x.is_keyword + self._text(x.value) for x in self.arguments)

    @property
    def names(self) -> list[str]:
        return [argument.name for argument in self.arguments]

    @property
    def shapes(self) -> list[Shape]:
        return [shape for argument in self.arguments for shape in shapes_in(argument.value)]

    @property
    def size(self) -> int:
        return sum(math.prod(self.lengths(shape)) for shape in self.shapes)

    @property
    def batch_dim(self) -> int | None:
        """The one dimension in which every tensor has its rows."""
        places = {tuple(d for d, x in enumerate(shape.lengths) if x == ROWS) for shape in self.shapes}
        return place[0] if len(places) == 1 and len(place := places.pop()) == 1 else None

    def lengths(self, shape: Shape) -> list[int]:
        return [int(self._number(length)) for length in shape.lengths]

    def with_value(self, places: Collection[int], value: Any) -> Sketch:
        return self._changed(places, lambda _: value)

    def with_shapes(self, places: Collection[int], edit: Callable[[Shape], Shape]) -> Sketch:
        """A copy in which each shape of the arguments at these places is edited."""

        def edited(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(edited, value))
            return edit(value) if isinstance(value, Shape) else value

        return self._changed(places, edited)

    def _changed(self, places: Collection[int], change: Callable[[Any], Any]) -> Sketch:
        changed = (
            replace(x, value=change(x.value)) if at in places else x for at, x in enumerate(self.arguments)
        )
        return replace(self, arguments=tuple(changed))

    def _number(self, value: float | Length) -> float:
        return {ROWS: self.rows, STEPS: self.steps}[value] if isinstance(value, str) else value

    def _text(self, value: Any) -> str:
        if isinstance(value, Shape):
            bounds = "..".join(str(self._number(bound)) for bound in value.bounds or ())
            return ":".join(filter(None, ["x".join(map(str, self.lengths(value))), value.dtype, bounds]))
        if isinstance(value, list | tuple):
            # In brackets, bare lengths could be taken for integers.
            items = [f"{text}:-1..1" if text.isdecimal() else text for text in map(self._text, value)]
            return f"[{','.join(items)}]" if isinstance(value, list) else f"({','.join(items)})"
        return f"{value:+}" if type(value) is int else repr(value)


def shapes_in(value: Any) -> Iterator[Shape]:
    if isinstance(value, Shape):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from shapes_in(item)


def transposed(shape: Shape) -> Shape:
    """Exchange the rows and the steps, whichever comes first."""
    first, rest = shape.lengths[:2], shape.lengths[2:]
    return replace(shape, lengths=first[::-1] + rest) if ROWS in first else shape
