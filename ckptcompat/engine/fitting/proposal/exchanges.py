"""Layers that may have taken each other's names, as `w2` and `w3` of a gated MLP do between libraries."""

from collections import Counter
from collections.abc import Iterable

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.engine.fitting.proposal.groups import Group, grouped
from ckptcompat.engine.fitting.proposal.items import Item


def exchanges(left_over: Group, fitting: list[Group]) -> list[Group]:
    """Neighbours with a key of the right name and the wrong shape, which would all fit under other names."""
    # A bias that fits shows that its layer is the one that its name says.
    anchored = {old.layer for (old,), (new,) in fitting if old.shape == new.shape}
    misfits = {old: new for (old,), (new,) in fitting if old.layer not in anchored}
    if not misfits:
        return []
    found, loose = [], Group((*misfits, *left_over.old), (*misfits.values(), *left_over.new))
    for near in grouped(loose, lambda item: layer_of(item.layer)):
        sizes = {item.likeness for x in near.old if x in misfits for item in (x, misfits[x])}
        group = Group(*(tuple(item for item in side if item.likeness in sizes) for side in near))
        if sizes and _kinds(group.old) == _kinds(group.new):
            found.append(group)
    return found


def _kinds(items: Iterable[Item]) -> Counter[object]:
    return Counter((leaf_of(item.name), item.shape) for item in items)


def not_just_transposed(groups: list[Group], fitting: list[Group], model: ModelSpec) -> list[Group]:
    """All but those that would fit transposed, in a file whose other matrices do not speak against that."""
    members = {item for group in groups for item in group.old}
    turned: dict[object, bool] = {}
    for (old,), (new,) in fitting:
        if old.is_oblong and old.likeness == new.likeness and old not in members:
            kind = model.layer(new.layer).classes
            turned[kind] = turned.get(kind, False) or old.shape != new.shape
    return [
        group
        for group in groups
        if not all(item.is_oblong and turned.get(model.layer(item.layer).classes, True) for item in group.new)
    ]
