"""Splits the items of one size into ever smaller groups, until each holds one item of either side.

A trait splits a group only if as many items have it on both sides. Traits that contradict each other split
nothing, so what cannot be told apart stays together. No pair of items is ever scored, which keeps it linear.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, pairwise
from typing import NamedTuple

from ckptcompat.core.keys import is_below, leaf_of
from ckptcompat.engine.fitting.proposal import words
from ckptcompat.engine.fitting.proposal.items import Item

# Published architectures need a dozen or two.
_MOST_ROUNDS = 60
Traits = Callable[[Item], Iterable[Hashable]]


class Group(NamedTuple):
    """Items of the file and of the model, any of which may belong together."""

    old: tuple[Item, ...]
    new: tuple[Item, ...]

    @property
    def is_pair(self) -> bool:
        return len(self.old) == len(self.new) == 1


Way = Callable[[Group], list[Group]]


class Company(NamedTuple):
    """A layer or a word is known by the groups of the items that it holds, whatever it is called."""

    places: Traits


class Refined(NamedTuple):
    pairs: list[Group]
    # Those in which nothing tells the items apart, and those in which two things do, differently.
    open: list[Group]
    contested: list[Group]
    # The file's items in decoders that only their numbers pair.
    counted: set[Item]


def grouped(group: Group, label: Callable[[Item], Hashable]) -> list[Group]:
    sides: dict[Hashable, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate(group):
        for item in items:
            sides[label(item)][side].append(item)
    return [Group(tuple(old), tuple(new)) for old, new in sides.values()]


def refine(groups: list[Group], fitting: list[Group], positions: Mapping[Item, int]) -> Refined:
    """The pairs in `fitting` are known, and show the way. A file that lost its order has no `positions`."""
    refinement = _Refinement(groups, fitting)
    named, numbered = refinement.run(by_numbers=False), refinement.run(by_numbers=True)
    pairs = [group for group in numbered if group.is_pair]
    reversed_, torn = set(_out_of_order(pairs)), set(_torn(pairs))
    doubted = [g for g in named if torn.intersection(g.old) or (not g.is_pair and reversed_ & {*g.old})]
    against, counted = _by_numbers_alone(pairs, {g.old[0] for g in named if g.is_pair}, positions)
    contested = [group for group in named if against.intersection(group.old)]
    reopened = {item for group in (*doubted, *contested) for item in group.old}
    kept = [group for group in numbered if group.old[0] not in reopened]
    still_open = [*(g for g in kept if not g.is_pair), *(g for g in doubted if against.isdisjoint(g.old))]
    return Refined([g for g in kept if g.is_pair], still_open, contested + refinement.contested, counted)


class _Refinement:
    def __init__(self, groups: list[Group], fitting: list[Group]) -> None:
        self.groups, self.fitting = [group for group in groups if all(group)], fitting
        self.contested: list[Group] = []
        # The groups that a way has been tried on. They only shrink, so an item and the sizes name one.
        self._tried: set[tuple[Way, Item, int, int]] = set()
        self._by_names: tuple[Way | Company, ...] = (
            _by_role,
            partial(_by_traits, lambda item: [item.role or item.name.rpartition(".")[2]]),
            Company(lambda item: [item.unit]),
            _by_words,
            partial(_if_all_agree, lambda item: item.layer.rpartition(".")[2].lstrip("0123456789")),
            self._by_shape,
            Company(lambda item: item.places),
            _by_abbreviations,
        )
        self._by_numbers: tuple[Way, ...] = (
            partial(_if_all_agree, _named_numbers),
            _by_rank,
            partial(_if_all_agree, lambda item: item.numbers[:1]),
            _by_shared_numbers,
        )

    def run(self, by_numbers: bool) -> list[Group]:
        """Try the ways to split, the most trusted first. After each success they start again."""
        ways = self._by_names + self._by_numbers if by_numbers else self._by_names
        for number in range(_MOST_ROUNDS):
            untried = self._by_numbers if by_numbers and not number else ways
            if all(group.is_pair for group in self.groups) or not any(map(self._split, untried)):
                break
        self.groups = [x for x in self.groups if not (x.is_pair and _is_absurd(*x.old, *x.new))]
        return self.groups

    def _split(self, way: Way | Company) -> bool:
        split, outcomes = self._by_company(way.places) if isinstance(way, Company) else way, []
        for group in self.groups:
            trial = split, group.old[0], len(group.old), len(group.new)
            outcomes.append([group] if group.is_pair or trial in self._tried else split(group))
            if split is way and not group.is_pair:
                self._tried.add(trial)
        self.groups = [group for outcome in outcomes for group in outcome if all(group)]
        return any(len(outcome) > 1 for outcome in outcomes)

    def _by_shape(self, group: Group) -> list[Group]:
        """Matrices of `[8, 20]` and `[20, 8]` fit as well crosswise, if one side is meant for `x @ W`."""
        found = _by_traits(lambda item: [item.shape], group)
        if not (found[1:] and _fits_transposed(group)):
            return found
        if not _are_stored_alike(group):
            return [group]
        for way in (_by_abbreviations, _by_rank):
            if any(_fits_transposed(x) and _shapes(x.old) != _shapes(x.new) for x in way(group)):
                self.contested.append(group)
                return []
        return found

    def _by_company(self, places: Traits) -> Way:
        company: dict[Item, list[int]] = {}
        everything = [*self.groups, *self.fitting]
        for side in (0, 1):
            sums: dict[Hashable, int] = defaultdict(int)
            for number, group in enumerate(everything):
                mark = hash((number, number)) ** 3 % (2**89 - 1)  # Sums of these do not meet by chance.
                for item in group[side]:
                    for place in places(item):
                        sums[place] += mark
            unpaired = (item for group in self.groups if not group.is_pair for item in group[side])
            company |= {item: [sums[place] for place in places(item)] for item in unpaired}
        return partial(_by_traits, company.__getitem__)


@lru_cache(maxsize=4096)
def _names(template: str) -> frozenset[str]:
    segments = template.split(".")
    whole = (f"{bare}." for segment in segments if (bare := segment.replace("#", "").lower()))
    return frozenset([*whole, *(word for segment in segments for word in words.words(segment))])


@lru_cache(maxsize=4096)
def _abbreviations(template: str) -> frozenset[str]:
    return frozenset(short for segment in template.split(".") for short in words.abbreviations(segment))


def _by_abbreviations(group: Group) -> list[Group]:
    return _by_traits(lambda item: _abbreviations(item.template), group)


def _shapes(items: Iterable[Item], step: int = 1) -> Counter[Hashable]:
    return Counter((item.shape or ())[::step] for item in items)


def _fits_transposed(group: Group) -> bool:
    return all(item.is_oblong for item in group.old) and _shapes(group.old, -1) == _shapes(group.new)


def _are_stored_alike(group: Group) -> bool:
    """Not if one side has bare parameters, each with a name of its own, or another framework's kernels."""
    old, new = ({leaf_of(item.name).lower() for item in side} for side in group)
    return old == new or (len(old) == len(new) == 1 and {"kernel", "w"}.isdisjoint(old | new))


def _by_role(group: Group) -> list[Group]:
    roles = {item: item.role for side in group for item in side}
    is_usual = all(roles.values()) and len(group.old) != len(group.new)
    return grouped(group, roles.__getitem__) if is_usual else [group]


def _by_words(group: Group) -> list[Group]:
    """A word tells nothing if it may also be short for another, as `enc` is in `EncDec` and for `encoder`."""
    surplus = Counter(item.template for item in group.old)
    surplus.subtract(item.template for item in group.new)
    balance = Counter[str]()
    for template, number in surplus.items():
        for word in _names(template) | _abbreviations(template):
            balance[word] += number
    uneven = {word for word, number in balance.items() if number}
    telling = {template: _names(template) - uneven for template in surplus}
    return _by_traits(lambda item: telling[item.template], group)


def _by_traits(traits: Traits, group: Group) -> list[Group]:
    held = {item: frozenset(traits(item)) for side in group for item in side}
    old, new = (Counter(chain.from_iterable(map(held.__getitem__, side))) for side in group)
    telling = {trait for trait, number in old.items() if number == new[trait]}
    if all(old[trait] == len(group.old) == len(group.new) for trait in telling):
        return [group]
    found = [x for x in grouped(group, lambda item: held[item] & telling) if len(x.old) == len(x.new)]
    placed = {item for x in found for side in x for item in side}
    rest = Group(*(tuple(item for item in side if item not in placed) for side in group))
    return [*found, rest] if any(rest) else found


def _if_all_agree(label: Callable[[Item], Hashable], group: Group) -> list[Group]:
    """For numbers: a few that agree show nothing, since counting may start elsewhere."""
    found = grouped(group, label)
    return found if all(len(x.old) == len(x.new) for x in found) else [group]


def _named_numbers(item: Item) -> Hashable:
    """Each number with the word before it, in whichever order they are nested."""
    pieces = words.NUMBER.split(item.name)
    stems = [piece.strip("._").rpartition(".")[2] for piece in pieces[:-1:2]]
    return frozenset(zip(stems, item.numbers, strict=True)) if len({*stems, ""}) > len(stems) else item


def _by_rank(group: Group) -> list[Group]:
    """Numbered layers keep their order, though they are counted from 1, with gaps, or across stages."""
    families = [[x.old for x in grouped(Group(side, ()), lambda item: item.template)] for side in group]
    rows = [sorted(family, key=lambda item: item.numbers) for side in families for family in side]
    if len(group.old) != len(group.new) or len({len(row) for row in rows}) > 1:
        return [group]
    if len({outline for row in rows if (outline := _outline(row))}) > 1:
        return [group]
    ranks = {item: rank for row in rows for rank, item in enumerate(row)}
    return grouped(group, ranks.__getitem__)


def _outline(row: list[Item]) -> tuple[int, ...]:
    """How many items each outer number has, if numbers are nested. It changes if they swap places."""
    varying = [column for column in zip(*(item.numbers for item in row), strict=True) if len({*column}) > 1]
    return tuple(Counter(varying[0]).values()) if len(varying) > 1 else ()


def _by_shared_numbers(group: Group) -> list[Group]:
    """One side has more layers than the other, and both count them alike."""
    fewer, more = sorted((sorted(item.numbers for item in side) for side in group), key=len)
    is_one_family = all(len({item.template for item in side}) == 1 for side in group)
    return (
        grouped(group, lambda item: item.numbers)
        if is_one_family and more[: len(fewer)] == fewer
        else [group]
    )


def _is_absurd(old: Item, new: Item) -> bool:
    """Whether the last two of a size say by their names that they are different things."""
    roles, parts = ({meaning(item.name) for item in (old, new)} for meaning in (words.role, words.parts))
    if old.is_plain and not new.is_plain and new.role == "weight" != old.role:
        return True  # It may be one piece of an author's own weight norm.
    is_fused = bool(old.parts or new.parts)
    return (len(roles) > 1 and all(roles)) or (len(parts) > 1 and (all(parts) or is_fused))


def _stacks(pairs: list[Group]) -> Iterator[list[tuple[Item, Item]]]:
    """The pairs that differ only in their numbers, in the order of the file's, unless names confirm those."""
    families: dict[tuple[str, str], list[tuple[Item, Item]]] = defaultdict(list)
    for (old,), (new,) in pairs:
        families[old.template, new.template].append((old, new))
    for family in families.values():
        family.sort(key=lambda pair: pair[0].numbers)
        if any(_named_numbers(old) != _named_numbers(new) for old, new in family):
            yield family


def _by_numbers_alone(
    pairs: list[Group], named: set[Item], positions: Mapping[Item, int]
) -> tuple[set[Item], set[Item]]:
    """Of the items that only numbers pair: those that are not to be proposed, and those to warn of.

    Decoders are counted in the order of their calls, or by the level of the encoder that they mirror.
    """
    against, counted = set[Item](), set[Item]()
    for family in _stacks(pairs):
        unnamed = [old for old, _ in family if old not in named]
        has_order = family[0][0] in positions
        is_renumbered = any(old.numbers != new.numbers for old, new in family)
        built = [positions[new] for _, new in sorted(family, key=lambda two: positions.get(two[0], 0))]
        if built != sorted(built) and (has_order or is_renumbered):
            against.update(unnamed)
        elif len(unnamed) == len(family) and _is_renamed_decoder(family):
            (against if is_renumbered and not has_order else counted).update(unnamed)
    return against, counted


def _is_renamed_decoder(family: list[tuple[Item, Item]]) -> bool:
    old, new = (
        {words.decoder_stage(item.name) for item in side} - {None} for side in zip(*family, strict=True)
    )
    return max(len(old), len(new)) > 1 and {x[0] for x in old if x} != {x[0] for x in new if x}


def _out_of_order(pairs: list[Group]) -> Iterator[Item]:
    """The items of a stack that shapes show to be counted in another order, as some decoders are."""
    for family in _stacks(pairs):
        if any(first.numbers > second.numbers for (_, first), (_, second) in pairwise(family)):
            yield from (old for old, _ in family)


def _torn(pairs: list[Group]) -> Iterator[Item]:
    """The items of a layer whose weight and bias would part."""
    for side in (0, 1):
        layers: dict[str, list[Group]] = defaultdict(list)
        for pair in pairs:
            if all(item.role for item in (*pair.old, *pair.new)):
                layers[pair[side][0].layer].append(pair)
        for members in layers.values():
            outer, *others = sorted({pair[1 - side][0].layer for pair in members})
            if not all(is_below(other, outer) for other in others):
                yield from (pair.old[0] for pair in members)
