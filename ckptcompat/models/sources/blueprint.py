"""What a checkpoint says about how its model is built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptcompat.core.reports import Change
from ckptcompat.core.tree import Select
from ckptcompat.pipeline.opening import OpenCheckpoint, Source, open_source, rewound

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Saved:
    """The checkpoint that a model is built for."""

    source: Source
    select: Select | None = None
    # The classes that a pickled model may use, as the option gives them.
    classes: Any = ()
    # If the caller has it open and has not planned yet. A stream may not be read twice.
    already: OpenCheckpoint | None = None

    @contextmanager
    def opened(self) -> Iterator[OpenCheckpoint]:
        if self.already:
            yield self.already
            return
        with open_source(rewound(self.source), self.select) as opened:
            yield opened


class Recipe(NamedTuple):
    """A SPEC and its arguments as plain values, which is all that another interpreter can be given."""

    spec: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Blueprint:
    # What reports call the model, such as `transformers.BertModel`.
    name: str
    # Makes a new model at each call. The caller loads the weights.
    build: Callable[[], nn.Module]
    # Continues "built ...", as in "from config.json".
    basis: str
    # What was assumed.
    changes: tuple[Change, ...] = ()
    recipe: Recipe | None = None
    # The ids of the load's changes that do not hold for this model.
    disproves: tuple[str, ...] = ()

    def holding(self, changes: Iterable[Change]) -> tuple[Change, ...]:
        return tuple(change for change in changes if change.rule not in self.disproves)
