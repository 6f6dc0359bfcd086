"""The things that are paired. Several keys are one item if they stand for one tensor."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from ckptcompat.core.keys import join, layer_of, layers_above, leaf_of
from ckptcompat.core.tree import Shape
from ckptcompat.engine.fitting.proposal import words

COUNTER = "num_batches_tracked"
_PARAMETRIZED = re.compile(r"(?:(.*)\.)?parametrizations\.([^.]+)\.(original\d*|\d+\..+)")
_HOOKED = re.compile(r"(?:(.*)\.)?([^.]+)_(g|v|u|orig|mask)")
# The key that has the shape of the tensor that a reparametrization stands for.
_WHOLE = "original1", "original", "orig", "v"

# A shape, if it is fixed, and whether the values are floating-point.
Entry = tuple[Shape | None, bool]


@dataclass(eq=False)
class Item:
    # The key that a plain tensor would have.
    name: str
    shape: Shape | None
    is_floating: bool
    # The keys that go wherever it goes.
    keys: list[str]
    # The items that together make it, joined along their first axis.
    parts: list["Item"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.layer, self.template = layer_of(self.name), words.template(self.name)
        self.role, self.unit = words.role(self.name), words.unit(self.name)

    @cached_property
    def likeness(self) -> Hashable:
        """Equal for items that a change of axes could turn into each other."""
        if self.shape is None:
            return leaf_of(self.name)
        return self.is_floating, *sorted(length for length in self.shape if length != 1)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return words.numbers(self.name)

    @cached_property
    def places(self) -> tuple[str, ...]:
        """The layers above it, the kinds of those layers, and its segments."""
        return *layers_above(self.name), *_kinds(self.template)

    @property
    def is_oblong(self) -> bool:
        return self.shape is not None and len(self.shape) == len({*self.shape} - {1}) == 2

    @property
    def is_plain(self) -> bool:
        """Whether its keys hold the tensor itself, and no reparametrization of it."""
        return bool(self.parts) or self.keys == [self.name]


@lru_cache(maxsize=4096)
def _kinds(template: str) -> frozenset[str]:
    segments = (f"..{segment}" for segment in template.split(".") if segment != "#")
    return frozenset([*(f".{layer}" for layer in layers_above(template)), *segments])  # No key starts so.


def is_part_of_a_form(key: str) -> bool:
    return bool(_PARAMETRIZED.fullmatch(key) or _HOOKED.fullmatch(key))


def items_of(entries: Mapping[str, Entry]) -> list[Item]:
    """Put the keys of a weight norm and its like together, and BatchNorm's counter with its mean."""
    forms: dict[str, dict[str, str]] = {}
    for key in entries:
        if found := _PARAMETRIZED.fullmatch(key) or _HOOKED.fullmatch(key):
            forms.setdefault(join(found[1] or "", found[2]), {})[found[3]] = key
    owners: dict[str, tuple[str, str]] = {}
    for name, keys in forms.items():
        whole = next((keys[end] for end in _WHOLE if end in keys and (end != "v" or "g" in keys)), None)
        if whole:
            owners |= dict.fromkeys([*keys.values(), name], (name, whole))
    items: dict[str, Item] = {}
    for key in entries:
        name, whole = owners.get(key, (key, key))
        if leaf_of(key) == COUNTER and (mean := join(layer_of(key), "running_mean")) in entries:
            name = whole = mean
        items.setdefault(name, Item(name, *entries[whole], [])).keys.append(key)
    return list(items.values())


def with_fusions(old: list[Item], new: list[Item]) -> tuple[list[Item], list[Item]]:
    """Join q, k and v and their like into one item, where the other side has a fused tensor to spare."""
    fused: dict[tuple[str, ...], set[Hashable]] = {}
    for item in (*old, *new):
        if len(parts := _parts(item)) == len(set(parts)) > 1 and item.is_plain:
            fused.setdefault(parts, set()).add(item.likeness)
    for parts in sorted(fused, key=len, reverse=True):
        old, new = _both_joined(old, new, parts, fused[parts])
    return old, new


def with_unnamed_fusions(old: list[Item], new: list[Item]) -> tuple[list[Item], list[Item]]:
    """Also join them where only its size suggests that the spare tensor is fused."""
    for parts in (("q", "k", "v"), ("k", "v"), ("q", "k"), ("gate", "up")):
        old, new = _both_joined(old, new, parts, {item.likeness for item in (*old, *new)})
    return old, new


def _both_joined(
    old: list[Item], new: list[Item], parts: tuple[str, ...], sizes: set[Hashable]
) -> tuple[list[Item], list[Item]]:
    saved, built = (Counter(item.likeness for item in side) for side in (old, new))
    return _joined(old, parts, sizes & {*built - saved}), _joined(new, parts, sizes & {*saved - built})


def _joined(items: list[Item], parts: tuple[str, ...], wanted: set[Hashable]) -> list[Item]:
    groups: dict[str, dict[str, Item]] = {}
    for item in items:
        if item.shape and item.is_plain and len(own := _parts(item)) == 1 and own[0] in parts:
            groups.setdefault(_fused_name(item.name, own[0], parts), {})[own[0]] = item
    wholes: dict[Item, Item] = {}
    for name, group in groups.items():
        members = [group[part] for part in parts if part in group]
        shapes = [member.shape for member in members if member.shape]
        if len(members) == len(parts) and len({shape[1:] for shape in shapes}) == 1:
            shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
            whole = Item(name, shape, members[0].is_floating, keys_of(members), members)
            if whole.likeness in wanted:
                wholes |= dict.fromkeys(members, whole)
    return list(dict.fromkeys(wholes.get(item, item) for item in items))


def _parts(item: Item) -> tuple[str, ...]:
    return words.parts(item.name) or words.numbered_parts(item.name)


def _fused_name(name: str, part: str, parts: tuple[str, ...]) -> str:
    segments = name.split(".")
    if part.isdecimal():
        return ".".join([*segments[:-2], segments[-2].replace(part, "".join(parts)), segments[-1]])
    index = -1 if part in words.words(segments[-1]) else -2
    spelled = ("_".join(parts) if word == part else word for word in words.words(segments[index]))
    segments[index] = "_".join([*spelled, *words.NUMBER.findall(segments[index])])
    return ".".join(segments)


def keys_of(items: Iterable[Item]) -> list[str]:
    return [key for item in items for key in item.keys]
