"""Which way round a tensor goes. Where its own shape does not tell, its siblings may."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from itertools import permutations

from ckptcompat.core.keys import layers_above, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.tree import Shape
from ckptcompat.engine.fitting.proposal.items import Item

# The old axes in their new order. Empty leaves them as they are.
Axes = tuple[int, ...]
_MOST_AXES = 6


class Shown(Enum):
    """What shows the order of a pair's axes."""

    BY_SHAPE = auto()
    BY_SIBLINGS = auto()
    BY_NOTHING = auto()
    # Some siblings are transposed and some are not, or only one side may be meant for `x @ W`.
    BOTH_WAYS = auto()


@dataclass(eq=False)
class Pair:
    old: Item
    new: Item
    axes: Axes = ()
    shown: Shown = Shown.BY_SHAPE
    # Why it is less sure than the others, for whoever reads the rule file.
    remark: str = ""
    # The parts of a fused tensor in their new order. Empty leaves them as they are.
    order: tuple[int, ...] = ()

    @property
    def new_shape(self) -> Shape | None:
        """The model's shape, if that has more or fewer axes of length 1."""
        old, new = self.old.shape, self.new.shape
        return new if old is not None and new is not None and len(old) != len(new) else None

    @property
    def in_order(self) -> tuple[Item, Item]:
        """Both items, with the parts of the first that has any in `order`."""
        old, new = self.old, self.new
        if self.order and old.parts:
            return replace(old, parts=[old.parts[index] for index in self.order]), new
        if self.order and new.parts:
            return old, replace(new, parts=[new.parts[index] for index in self.order])
        return old, new

    @property
    def changes(self) -> bool:
        old, new = ([part.name for part in item.parts or [item]] for item in (self.old, self.new))
        return bool(self.axes or self.order) or self.new_shape is not None or old != new

    @property
    def ways(self) -> tuple[Axes, ...]:
        """The orders of axes that the shapes allow, the plainest first."""
        old, new = self.old, self.new
        if old.shape is None or new.shape is None:
            return ((),)
        if not old.parts:
            found = _ways(old.shape, new.shape)
            return (
                found
                if old.is_plain and not (new.parts and self.new_shape)
                else ((),) * (old.shape == new.shape)
            )
        if old.shape != new.shape or (new.parts and _shapes(old) != _shapes(new)):
            return ()
        # Parts are turned one by one, so all must allow it.
        each = [_ways(shape, shape) for shape in _shapes(old)]
        return tuple(way for way in each[0] if all(way in others for others in each))


def _shapes(item: Item) -> list[Shape]:
    return [part.shape or () for part in item.parts]


@lru_cache(maxsize=1024)
def _ways(old: Shape, new: Shape) -> tuple[Axes, ...]:
    if len(old) != len(new) or len(old) > _MOST_AXES:  # Only axes of length 1 may come and go.
        return ((),) if [n for n in old if n != 1] == [n for n in new if n != 1] else ()
    same = tuple(range(len(old)))
    fitting = (way for way in permutations(same) if tuple(old[axis] for axis in way) == new)
    return tuple(() if way == same else way for way in fitting)


def orient(pairs: list[Pair], model: ModelSpec) -> None:
    """Give each pair the order of axes that its nearest siblings allow."""
    allowed: dict[Hashable, set[Axes]] = {}
    ways = {pair: pair.ways for pair in pairs}
    circles = {pair: list(_circles(pair, model)) for pair in pairs if len(pair.old.shape or ()) > 1}
    for pair, own in circles.items():
        if len(pair.old.shape or ()) == len(pair.new.shape or ()) and not _is_square(pair, ways[pair]):
            for circle in own:
                allowed[circle] = allowed.get(circle, {*ways[pair]}) & {*ways[pair]}
    for pair, own in circles.items():
        pair.axes = ways[pair][0]
        if len(ways[pair]) == 1:
            continue
        telling = (allowed[x] for x in own if x in allowed and not allowed[x].issuperset(ways[pair]))
        nearest = next(telling, None)
        if nearest is None and _is_square(pair, ways[pair]) and _is_weight(pair.old) != _is_weight(pair.new):
            pair.shown = Shown.BOTH_WAYS
        elif nearest is None:
            pair.shown = Shown.BY_NOTHING if pair.axes or len(ways[pair][-1]) == 2 else Shown.BY_SHAPE
        elif agreed := [way for way in ways[pair] if way in nearest]:
            pair.axes, pair.shown = agreed[0], Shown.BY_SIBLINGS
        else:
            pair.shown = Shown.BOTH_WAYS


def _is_weight(item: Item) -> bool:
    """Whether it has the name that torch gives. A `kernel` or a bare `W` mostly lies the other way."""
    return "weight" in leaf_of(item.name)


def _is_square(pair: Pair, ways: tuple[Axes, ...]) -> bool:
    return len(pair.old.shape or ()) == len(ways) == 2


def _circles(pair: Pair, model: ModelSpec) -> Iterator[Hashable]:
    """Its siblings in widening circles: tensors of its rank and name, in layers of its class."""
    layer = (pair.new.parts or [pair.new])[0].layer
    kind = len(pair.old.shape or ()), leaf_of(pair.old.template), model.layer(layer).classes
    # A key that keeps its name says less about one that does not.
    for is_renamed in (True, None) if pair.old.name != pair.new.name else (None,):
        yield from ((kind, is_renamed, above) for above in layers_above(pair.new.template))
