"""Decides in which order the old model had its parameters, which is how an optimizer numbered them.

The file's keys show that order, unless they changed places after the optimizer was built: scripts sort
them, and `prune.remove` puts a weight behind its bias. So where the file and the model disagree, the
optimizer's own entries and `_metadata` decide which of the two to believe.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.engine.optimizers.parameters import OldParameter, ParameterMap, sorted_among
from ckptcompat.engine.steps import LIBRARY_IDS

Order = list[OldParameter]


class OldOrder(NamedTuple):
    parameters: Order
    # The file's order of layers was taken, but the model's fits as well.
    is_doubted: bool = False
    # The model's order was taken for these, but the file's, within their layers, fits as well.
    swapped: tuple[OldParameter, ...] = ()
    # The model's order of layers was taken for want of a better.
    is_unknown: bool = False
    # The keys show that somebody sorted them.
    were_sorted: bool = False


def old_order(parameters: ParameterMap, tests: list[Callable[[Order], bool]]) -> OldOrder:
    """Each of `tests` says whether the optimizer fits an order. The first that accepts any decides."""
    order, draft = _likeliest(parameters, tests), parameters.draft
    is_converted = any(change.applied and change.rule in LIBRARY_IDS for change in draft.changes)
    # The model's order stood in for the file's, but a library that renames layers may reorder them too.
    if is_converted and order.parameters != parameters.before and not _is_in_saved_order(draft.node):
        return OldOrder(order.parameters, is_unknown=True)
    return order


def _likeliest(parameters: ParameterMap, tests: list[Callable[[Order], bool]]) -> OldOrder:
    filed, node = parameters.before, parameters.draft.node
    if not parameters.draft.model:
        return OldOrder(filed)
    place = {old: index for index, new in reversed([*enumerate(parameters.after)]) for old in new.origins}
    # A rule that renames a tensor may also move it, so that move is no sign of shuffled keys.
    unrenamed = {p: place[p] for p in place if p.new_key and leaf_of(p.new_key) == leaf_of(p.old_key)}
    modelled = sorted_among(filed, place.get)
    if modelled == filed:
        return OldOrder(filed)
    # With the model's order within each layer, and then with its order of layers too.
    mended = sorted_among(filed, unrenamed.get, _layer)
    is_vouched = _is_in_saved_order(node)
    unshuffled = mended if is_vouched else sorted_among(filed, unrenamed.get)
    if not is_vouched and unshuffled != filed and [*node] == sorted(node):
        # No model has a bias before its weight, or layer 10 before 2. Without such signs it may be chance.
        # Pruning moves a weight too, so that sign counts only if the optimizer does not fit the file's order.
        has_swaps = mended != filed and not (unshuffled != mended and any(fits(filed) for fits in tests))
        were_sorted = has_swaps or [*node] != sorted(node, key=_by_number)
        is_known = were_sorted and any(fits(modelled) for fits in tests)
        return OldOrder(modelled, is_unknown=not is_known, were_sorted=were_sorted)
    for fits in tests:
        is_unshuffled = unshuffled != mended and fits(unshuffled)
        if fits(mended):
            swapped = tuple(a for a, b in zip(filed, mended, strict=True) if a is not b)
            return OldOrder(mended, is_unshuffled, swapped if swapped and fits(filed) else ())
        if fits(filed):
            return OldOrder(filed, is_unshuffled)
        if is_unshuffled:
            return OldOrder(unshuffled)
        if fits(older := sorted_among(filed, place.get, _layer)):  # It was built before the pruning, say.
            return OldOrder(older)
    return OldOrder(unshuffled, is_unknown=unshuffled != mended)


def _layer(parameter: OldParameter) -> str:
    return layer_of(parameter.old_key)


def _is_in_saved_order(node: dict[str, Any]) -> bool:
    """Whether `_metadata`, which lists the layers in the old model's order, vouches for that of the keys."""
    metadata = getattr(node, "_metadata", None)
    positions = {layer: index for index, layer in enumerate(metadata)} if isinstance(metadata, dict) else {}
    order = [positions.get(layer_of(key), -1) for key in node]
    return -1 not in order and order == sorted(order)


def _by_number(key: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), key)
