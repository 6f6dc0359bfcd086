"""Asks transformers: its conversion mapping, the prefix of its base model, its ignore lists and its ties."""

import copy
import re
from collections.abc import Iterable, Mapping, Set
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ckptcompat.core.owners import Answer, Ignored, Made
from ckptcompat.models.libraries.tracing import traced
from ckptcompat.models.libraries.twins import twin
from ckptcompat.tensors.lazy import is_plain

# An attribute that marks a model whose class the checkpoint's config chose, and not the user.
FROM_CONFIG = "_ckptcompat_from_config"


def convert(model: Any, entries: Mapping[str, Any], expected: Set[str]) -> Answer:
    from transformers import core_model_loading as loading

    renamings, converters = _mapping(model)
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys(expected, True)

    def rename(key: str, renamings: list[Any], converters: list[Any]) -> Any:
        return loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)

    made: dict[str, Made] = {}
    # For the first key that a converter makes: the file's keys, each with the pattern that it matched.
    groups: dict[str, dict[str, str]] = {}
    for key in sorted(entries, key=loading.dot_natural_key):  # The order in which experts are stacked.
        new, pattern = rename(key, renamings, converters)
        if new not in expected and key in expected:
            new, pattern = rename(key, [], [])
        if pattern is None:
            _put(made, new, Made(entries[key], (key,)))
        elif new in expected and not _needs_its_scale(entries[key]):
            groups.setdefault(new, {})[key] = pattern
        else:
            _put(made, rename(key, renamings, [])[0], Made(entries[key], (key,)))
    for first, patterns in groups.items():
        if _has_gap(patterns):
            continue
        conversion = partial(_run, by_pattern[next(iter(patterns.values()))], model, first, patterns)
        try:
            results = traced(conversion, {key: entries[key] for key in patterns})
        except (RuntimeError, ValueError, IndexError):  # Their shapes do not go together.
            continue
        if made.keys().isdisjoint(results):
            made |= results
    # A converter leaves nothing out. Whatever found no place is left over, for the refusal to name.
    used = {source for entry in made.values() for source in entry.sources}
    return Answer(made | {key: Made(value, (key,)) for key, value in entries.items() if key not in used})


def renamed(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Today's name for each key, as far as that takes no converter."""
    from transformers import core_model_loading as loading

    renamings, ordered = _mapping(model)[0], sorted(keys, key=loading.dot_natural_key)
    return {key: loading.rename_source_key(key, renamings, [])[0] for key in ordered}


def ignored(model: Any, missing: Set[str], unexpected: Set[str]) -> Ignored:
    left = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(left)
    spare = {key for key in unexpected if FROM_CONFIG in vars(model) and _is_of_another_head(model, key)}
    return Ignored(missing - left.missing_keys, (unexpected - left.unexpected_keys) | spare)


def _is_of_another_head(model: Any, key: str) -> bool:
    """Whether it would hang right on a model or on its head, as a pooler or a pretraining head does.

    `from_pretrained` passes over any key. But one more block, or one more bias, shows a wrong config.
    """
    layer, names = model, key.split(".")
    for depth, name in enumerate(names):
        if (child := layer._modules.get(name)) is None:
            is_in_head = depth == 1 and model.base_model is not model and not name.isdigit()
            return hasattr(layer, "base_model_prefix") or (is_in_head and len(names) > 2)
        layer = child
    return False


def ties(model: Any) -> Mapping[str, str]:
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def _mapping(model: Any) -> tuple[list[Any], list[Any]]:
    """Its renamings, and its converters."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    mapping = get_model_conversion_mapping(_as_the_librarys(model))
    renamings = [step for step in mapping if isinstance(step, WeightRenaming)]
    return renamings, [step for step in mapping if isinstance(step, WeightConverter)]


def _put(made: dict[str, Made], key: str, entry: Made) -> None:
    """Of two keys that would get one name, the one that has it already keeps it."""
    if key not in made or entry.sources == (key,):
        made[key] = entry


def _needs_its_scale(value: Any) -> bool:
    """Whether it is quantized. Stacking such a weight would part it from the scale beside it."""
    return not is_plain(value) or (value.dtype.is_floating and value.dtype.itemsize == 1)


def _has_gap(patterns: dict[str, str]) -> bool:
    """Whether experts skip a number. transformers would stack them all the same, in the wrong places."""
    numbers: dict[str, list[list[int]]] = {}
    for key, pattern in patterns.items():
        numbers.setdefault(pattern, []).append(list(map(int, re.findall(r"\d{1,9}", key))))
    columns = (column for rows in numbers.values() for column in zip(*rows, strict=False))
    return any(len(set(column)) > 1 and column != tuple(range(len(column))) for column in columns)


def _run(
    converter: Any, model: Any, first: str, patterns: dict[str, str], tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern in patterns.items():
        converter.add_tensor(first, key, pattern, partial(tensors.get, key))
    results = converter.convert(first, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _as_the_librarys(module: nn.Module) -> nn.Module:
    """A shallow copy in which an author's subclass is its base class. transformers knows only its own."""
    from transformers import PreTrainedModel, conversion_mapping

    kind = type(module)
    registered = getattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", ())
    if isinstance(module, PreTrainedModel) and kind.__name__ not in registered:
        bases = (cls for cls in kind.__mro__ if cls.__module__.startswith("transformers.models."))
        kind = next((cls for cls in bases if issubclass(cls, PreTrainedModel)), kind)
    return twin(module, kind, _as_the_librarys)
