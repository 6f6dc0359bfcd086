"""Asks diffusers: the keys that it mends on loading, its converters of single files, and what it ignores."""

import re
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ckptcompat.core.owners import Answer, Ignored
from ckptcompat.models.libraries.whole import converted


def convert(model: Any, entries: Mapping[str, Any], expected: Set[str]) -> Answer:
    made = converted(partial(_as_from_pretrained, model), entries, may_drop=False)
    if not expected <= made.keys():
        # A converter takes its own layout for granted, and fails on another in any way.
        with suppress(LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            original = converted(partial(_as_from_single_file, model), entries, may_drop=True)
            made = max(made, original, key=lambda each: len(each.keys() & expected))
    return Answer(made)


def ignored(model: Any, missing: Set[str], unexpected: Set[str]) -> Ignored:
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return Ignored(unexpected={key for key in unexpected if any(re.search(p, key) for p in patterns)})


def _as_from_pretrained(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    model._fix_state_dict_keys_on_load(state)
    return state


def _as_from_single_file(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as table

    names = [cls.__name__ for cls in type(model).__mro__ if cls.__name__ in table]
    made = table[names[0]]["checkpoint_mapping_fn"](config=dict(model.config), checkpoint=state)
    return {key: value for key, value in made.items() if value is not None}
