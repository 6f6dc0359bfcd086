"""Asks timm: the filter through which it passes a model's pretrained weights."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ckptcompat.core.owners import Answer, How, Made, NoAnswerError, is_sorted
from ckptcompat.core.tree import Tensor
from ckptcompat.models.libraries.whole import converted
from ckptcompat.tensors.bridge import BorrowedTensor
from ckptcompat.tensors.lazy import values


def convert(model: nn.Module, entries: Mapping[str, Any], expected: Set[str]) -> Answer:
    filter_fn = _filter_of_variant(model) or _filter_of_class(model) or (lambda state: state)
    arguments = [model] if len(inspect.signature(filter_fn).parameters) > 1 else []

    def ask(keys: list[str]) -> dict[str, Made]:
        ordered = {key: entries[key] for key in keys}
        return converted(lambda state: filter_fn(state, *arguments), ordered, may_drop=True)

    keys = list(entries)
    made = ask(keys)
    try:
        goes_by_order = _sources(ask(keys[::-1])) != _sources(made)
    except Exception:
        goes_by_order = True
    if goes_by_order and is_sorted(entries):
        raise NoAnswerError("timm pairs these keys by their order, which a sorted file has lost")
    made |= {key: Made(made[key].value, made[key].sources, How.COMPUTED) for key in _resampled(made, entries)}
    return Answer(made, "timm pairs these keys by their order in the file" if goes_by_order else "")


def _resampled(made: dict[str, Made], entries: Mapping[str, Any]) -> Iterator[str]:
    """The keys for which a filter only picks elements, but leaves some out. It may take others twice."""
    groups: dict[tuple[str, ...], dict[str, Callable[..., Tensor]]] = {}
    for key, entry in made.items():
        if entry.repeat:
            groups.setdefault(entry.sources, {})[key] = entry.repeat
    for sources, repeats in groups.items():
        sizes = [entries[key].numel for key in sources]
        parts = zip(torch.arange(sum(sizes)).split(sizes), sources, strict=True)
        numbered = [BorrowedTensor.of(part.view(entries[key].shape)) for part, key in parts]
        is_taken = torch.zeros(sum(sizes), dtype=torch.bool)
        for repeat in repeats.values():
            is_taken[values(repeat(*numbered))] = True
        if not is_taken.all():
            yield from repeats


def _sources(made: dict[str, Made]) -> dict[str, set[str]]:
    return {key: set(entry.sources) for key, entry in made.items()}


def _filter_of_variant(model: nn.Module) -> Callable[..., Any] | None:
    """The filter that the model's registered function names. DeiT's is not ViT's, though the class is."""
    registry = sys.modules["timm.models"]
    name = getattr(model, "pretrained_cfg", {}).get("architecture")
    if not name or not registry.is_model(name):
        return None
    entry_point = registry.model_entrypoint(name)
    # A copy of its module, in which building a model only gives back the options. timm itself stays as it is.
    names = dict(entry_point.__globals__)
    for key, value in entry_point.__globals__.items():
        if isinstance(value, FunctionType) and value.__globals__ is entry_point.__globals__:
            names[key] = FunctionType(value.__code__, names, key, value.__defaults__, value.__closure__)
            names[key].__kwdefaults__ = value.__kwdefaults__
    filters = []

    def build(*_: Any, pretrained_filter_fn: Any = None, **__: Any) -> None:
        filters.append(pretrained_filter_fn)
        raise StopIteration

    names["build_model_with_cfg"] = build
    with suppress(StopIteration), torch.device("meta"):
        names.get(entry_point.__name__, entry_point)(pretrained=False)
    return filters[0] if filters else None


def _filter_of_class(model: nn.Module) -> Callable[..., Any] | None:
    homes = (
        sys.modules[c.__module__] for c in type(model).__mro__ if c.__module__.startswith("timm.models.")
    )
    return next(filter(None, (getattr(home, "checkpoint_filter_fn", None) for home in homes)), None)
