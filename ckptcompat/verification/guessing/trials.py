"""Runs a model on sketches, within a budget of passes and values. No clock decides, so a guess repeats."""

import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ckptcompat.core.text import describe_exception
from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.arguments import tensors_in
from ckptcompat.verification.guessing.sketch import Sketch
from ckptcompat.verification.guessing.watching import Clue, TooLarge, Watcher, mark
from ckptcompat.verification.inputs import drawn, read_inputs
from ckptcompat.verification.out_of_memory import memory_error
from ckptcompat.verification.passes import MODEL_ERRORS, forward, non_finite, reseed
from ckptcompat.workers import locations

_MOST_PASSES = 500
_MOST_VALUES = 2**32
_LARGEST_INPUT = 2**24
# What torch says of a product and of a view in compiled code, where no call can be watched.
_PRODUCT = re.compile(r"multiplied \(\d+x(\d+) and (\d+)x\d+\)")
_VIEW = re.compile(r"shape '\[-1, (\d+)\]' is invalid for input of size (\d+)")


@dataclass(frozen=True)
class Trial:
    sketch: Sketch
    # How many different calls came back.
    progress: int = 0
    # Why it is not the answer. None if it is.
    clue: Clue | None = None
    # What it raised, and where. The exception is not kept, since its frames hold the pass's tensors.
    error: str = ""
    location: str | None = None
    is_too_large: bool = False
    # A layer that misread its input before the error, and so may be its cause.
    misreading: Clue | None = None

    @property
    def ran(self) -> bool:
        return not self.error


class Trials:
    """`build` gives a model that may be used up. `is_fatal` sees each error, and may end the search."""

    def __init__(
        self, build: Callable[[], nn.Module], device: str, is_fatal: Callable[[BaseException], bool]
    ) -> None:
        self.model, self._build, self._device, self._is_fatal = build(), build, device, is_fatal
        self._is_lazy = any(map(is_lazy, self.model.parameters()))
        self.made: dict[tuple[tuple[str, ...], bool], Trial] = {}
        self.fatal: Trial | None = None
        self._values = 0

    @property
    def are_spent(self) -> bool:
        return bool(self.fatal) or len(self.made) >= _MOST_PASSES or self._values > _MOST_VALUES

    def has_tried(self, sketch: Sketch) -> bool:
        return (sketch.texts, False) in self.made

    def run(self, sketch: Sketch, *, training: bool = False) -> Trial:
        if (key := (sketch.texts, training)) not in self.made:
            self.made[key] = self._run(sketch, training)
        return self.made[key]

    def _run(self, sketch: Sketch, training: bool) -> Trial:
        too_large = Trial(sketch, 0, Clue("error"), "a stop, for the memory that it would take", None, True)
        if sketch.size > _LARGEST_INPUT:
            return too_large
        # A lazy layer keeps the first width that it sees.
        model, watcher = self._build() if self._is_lazy else self.model, Watcher(sketch.rows)
        try:
            with warnings.catch_warnings(action="ignore"), _unchanged(model):
                model.train(training)
                reseed(1)
                arguments = drawn(read_inputs(sketch.texts), model)
                for place, value in enumerate(arguments.by_name.values()):
                    for _, tensor in tensors_in(value, ""):
                        mark(tensor, frozenset([place]))
                with watcher.watching(model):
                    outputs = forward(model, arguments, "none", self._device).outputs
        except TooLarge:
            return replace(too_large, progress=len(watcher.reached))
        except MODEL_ERRORS as error:
            clue, described = watcher.clue(error), _last_line(error)
            clue = replace(clue, mismatch=clue.mismatch or _stated_mismatch(described, sketch.rows))
            misreading = next((x for x in watcher.misreadings if x.kind != "folded"), None)
            line, is_too_large = locations.of_error(error), bool(memory_error(error))
            trial = Trial(sketch, len(watcher.reached), clue, described, line, is_too_large, misreading)
            if self._is_fatal(error) or (
                isinstance(error, NotImplementedError) and not watcher.reached and not clue.wanted
            ):
                self.fatal = trial
            return trial
        finally:
            self._values += watcher.values + watcher.weights // 8
        return Trial(sketch, len(watcher.reached), _doubt(watcher, outputs))


def _doubt(watcher: Watcher, outputs: dict[str, torch.Tensor]) -> Clue | None:
    """Why a pass that came to its end may still have had the wrong input."""
    has_rows = any(not x.is_nested and watcher.rows in x.shape[:2] for x in outputs.values())
    for clue in watcher.misreadings:
        if clue.kind != "folded" or not has_rows:
            return clue
    return Clue("non-finite") if non_finite(outputs) else None


def _stated_mismatch(error: str, rows: int) -> tuple[int, int] | None:
    if found := _PRODUCT.search(error):
        return int(found[1]), int(found[2])
    return (int(found[2]) // rows, int(found[1])) if (found := _VIEW.search(error)) else None


def _last_line(error: BaseException) -> str:
    """TorchScript puts a traceback before the cause."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines and "TorchScript" in lines[0] else describe_exception(error)


@contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """Take back what a pass leaves in the layers: a hidden state, a mask of its own size, or hooks."""
    tables: list[Any] = [vars(layer) for layer in model.modules()]
    tables += [x for table in tables for x in table.values() if type(x) in (dict, OrderedDict, list)]
    before = [(table, table.copy()) for table in tables]
    try:
        yield
    finally:
        for table, items in before:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(items)
