"""Asks diffusers: the keys that it mends on loading, and those that it ignores."""

import re
from collections.abc import Mapping, Set
from typing import Any

import torch

from ckptcompat.core.owners import Answer, Ignored
from ckptcompat.models.libraries.whole import converted


def convert(model: Any, entries: Mapping[str, Any], expected: Set[str]) -> Answer:
    def mend(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        model._fix_state_dict_keys_on_load(state)
        return state

    return Answer(converted(mend, entries, may_drop=False))


def ignored(model: Any, missing: Set[str], unexpected: Set[str]) -> Ignored:
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return Ignored(unexpected={key for key in unexpected if any(re.search(p, key) for p in patterns)})
