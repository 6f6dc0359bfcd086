"""Decides in which order the old model had its parameters, which is how an optimizer numbered them.

The file's keys show that order, unless they changed places after the optimizer was built: scripts sort
them, and `prune.remove` puts a weight behind its bias. So where the file and the model disagree, the
optimizer's own entries and `_metadata` decide which of the two to believe.
"""

import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.engine.optimizers.parameters import OldParameter, ParameterMap, sorted_among

Order = list[OldParameter]


class OldOrder(NamedTuple):
    parameters: Order
    # The file's order was taken, but the model's fits as well.
    is_doubted: bool = False
    # The model's order was taken for these, but the file's, within their layers, fits as well.
    swapped: tuple[OldParameter, ...] = ()


def old_order(parameters: ParameterMap, tests: list[Callable[[Order], bool]]) -> OldOrder:
    """Each of `tests` says whether the optimizer fits an order. The first that accepts any decides."""
    filed = parameters.before
    if not filed or not parameters.draft.model:
        return OldOrder(filed)
    place = {old: index for index, new in reversed([*enumerate(parameters.after)]) for old in new.origins}
    is_vouched = _is_in_saved_order(parameters.draft.node)

    def scope(parameter: OldParameter) -> Hashable:
        return layer_of(parameter.old_key) if is_vouched else None

    # A rule that renames a tensor may also move it, so that move is no sign of shuffled keys.
    same_name = {p: place[p] for p in place if p.new_key and leaf_of(p.new_key) == leaf_of(p.old_key)}
    unshuffled, as_modelled = (sorted_among(filed, ranks.get, scope) for ranks in (same_name, place))
    if as_modelled == filed:
        return OldOrder(filed)
    if unshuffled != filed and _were_sorted(parameters.draft.node, filed, same_name):
        return OldOrder(as_modelled)
    for fits in tests:
        is_filed, is_unshuffled = fits(filed), unshuffled != filed and fits(unshuffled)
        if is_filed and is_unshuffled:
            pairs = [(a, b) for a, b in zip(filed, unshuffled, strict=True) if a is not b]
            if all(layer_of(a.old_key) == layer_of(b.old_key) for a, b in pairs):
                return OldOrder(unshuffled, swapped=tuple(a for a, _ in pairs))
            return OldOrder(filed, is_doubted=True)
        if is_filed or is_unshuffled:
            return OldOrder(filed if is_filed else unshuffled)
        if fits(as_modelled):  # The optimizer is older than the pruning or the norm that the file has.
            return OldOrder(as_modelled)
    return OldOrder(unshuffled)  # The author listed them in an order of their own.


def _is_in_saved_order(node: dict[str, Any]) -> bool:
    """Whether `_metadata`, which lists the layers in the old model's order, vouches for that of the keys."""
    metadata = getattr(node, "_metadata", None)
    positions = {layer: index for index, layer in enumerate(metadata)} if isinstance(metadata, dict) else {}
    order = [positions.get(layer_of(key), -1) for key in node]
    return -1 not in order and order == sorted(order)


def _were_sorted(node: dict[str, Any], filed: Order, place: dict[OldParameter, int]) -> bool:
    """Whether the keys are sorted in a way that no model is: a bias before its weight, layer 10 before 2."""
    keys = list(node)
    if keys != sorted(keys):
        return False
    by_number = sorted(keys, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(20), key))
    return keys != by_number or filed != sorted_among(filed, place.get, lambda p: layer_of(p.old_key))
