"""Finds, by size alone, the homes that left-over tensors may have where nothing else has paired them."""

import math
from collections.abc import Iterator

from ckptcompat.core.keys import layer_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.text import pattern_of, summarize_keys
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.advice import hints, shapes
from ckptcompat.engine.fitting.advice.cause import Cause
from ckptcompat.engine.fitting.fit import Fit

_MOST_RENAMES = 4

Shapes = dict[str, Shape]
# Keys of the file, and keys of the model.
Group = tuple[list[str], list[str]]


def causes(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    values = {key: draft.entries[key] for key in (*fit.unexpected, *fit.mismatched)}
    saved = {key: x.shape for key, x in values.items() if isinstance(x, Tensor) and _may_be_weight(x)}
    wanted = {key: model.entries[key] for key in (*fit.missing, *fit.waived, *fit.mismatched)}
    built = {key: x.shape for key, x in wanted.items() if x.is_parameter and x.shape is not None}

    def with_siblings(groups: list[Group]) -> set[str]:
        """The rest of a layer goes where its weight goes."""
        keys = {key for group in groups for side in group for key in side}
        layers = set(map(layer_of, keys)) - {""}
        return keys | {key for key in (*values, *fit.missing) if layer_of(key) in layers}

    def rest(side: Shapes, taken: set[str]) -> Shapes:
        return {key: shape for key, shape in side.items() if key not in taken and key not in fit.mismatched}

    # Where only shapes differ, as in a model of another width, sizes agree by chance.
    groups = [x for x in _of_one_size(saved, built) if not fit.mismatched.keys() >= {*x[0], *x[1]}]
    taken = {key for group in groups for side in group for key in side}
    groups += _resized(rest(saved, taken), rest(built, taken), model)
    if taken := with_siblings(groups):
        yield Cause(taken, f"{_named(groups)} {_renaming(groups, fit)}")
    if regrouped := _regrouped(rest(saved, taken), rest(built, taken)):
        step = "If they were fused, split or stacked, write a rule with `split` or `concatenate`."
        yield Cause(with_siblings(regrouped), f"{_named(regrouped)} {step}")
        taken |= with_siblings(regrouped)
    # A file may hold an embedding once, for all the layers that shared it.
    tables = {model.entries[key].shape: key for key in fit.matched if shapes.is_table(key, model)}
    twins = {key: tables[x] for key, x in rest(built, taken).items() if x in tables and key in fit.missing}
    if twins := {key: table for key, table in twins.items() if pattern_of(key) != pattern_of(table)}:
        named = f"{summarize_keys(twins, 3)} may have been tied to {summarize_keys({*twins.values()}, 3)}."
        yield Cause(twins, f"{named} If so, tie them in the model, or write a rule with the verb `tie`.")


def _may_be_weight(value: Tensor) -> bool:
    return value.dtype.is_floating or value.dtype.is_complex or value.dtype.name == "int8"


def _by_size(side: Shapes) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for key, shape in side.items():
        found.setdefault(math.prod(shape), []).append(key)
    return found


def _of_one_size(saved: Shapes, built: Shapes) -> list[Group]:
    homes = _by_size(built)
    return [(keys, homes[size]) for size, keys in _by_size(saved).items() if size in homes]


def _resized(saved: Shapes, built: Shapes, model: ModelSpec) -> list[Group]:
    """An embedding, or a head with a row for each token, may have been resized as well as renamed."""
    tables = {x.shape for key, x in model.entries.items() if shapes.is_table(key, model)}
    return [
        (alike, [key])
        for key, shape in built.items()
        if shape in tables and (alike := [x for x in saved if saved[x][1:] == shape[1:]])
    ]


def _regrouped(saved: Shapes, built: Shapes) -> list[Group]:
    """Matrices on one side that hold as many values as several on the other."""
    old, new = (_by_size({k: x for k, x in side.items() if len(x) > 1 and all(x)}) for side in (saved, built))
    totals = [sum(size * len(keys) for size, keys in side.items()) for side in (old, new)]
    return [
        (old[a], new[b])
        for a in old
        for b in new
        if totals[0] == totals[1]
        or (a % b == 0 and a <= b * len(new[b]))
        or (b % a == 0 and b <= a * len(old[a]))
    ]


def _sides(groups: list[Group]) -> Iterator[list[str]]:
    return (list(dict.fromkeys(key for keys in side for key in keys)) for side in zip(*groups, strict=True))


def _named(groups: list[Group]) -> str:
    saved, built = _sides(groups)
    return f"{summarize_keys(saved, 3)} may belong in {summarize_keys(built, 3)}, going by size."


def _renaming(groups: list[Group], fit: Fit) -> str:
    saved, built = _sides(groups)
    if not fit.mismatched.keys().isdisjoint([*saved, *built]):
        return f"If a layer was added or removed, move those after it with {spell('rename')}."
    is_plain = all(hints.is_literal(key) and "=" not in key for key in (*saved, *built))
    is_clear = all(len(side) == 1 for group in groups for side in group) and len(saved) == len(groups)
    if is_plain and is_clear and len(groups) <= _MOST_RENAMES:
        return f"If so, add {spell(rename=[f'{old}={new}' for old, new in zip(saved, built, strict=True)])}."
    return f"If so, pair them with {spell('rename')}."
