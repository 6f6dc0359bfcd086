"""Writes pairs as the cases of a rule file, with as few patterns as touch exactly the keys meant."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, takewhile
from typing import NamedTuple

from ckptcompat.core.keys import join, leaf_of
from ckptcompat.core.tree import Shape
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.proposal import words
from ckptcompat.engine.fitting.proposal.axes import Axes, Pair
from ckptcompat.engine.fitting.proposal.items import COUNTER
from ckptcompat.transforms.patterns import ESCAPES, Pattern

REST = ".{**rest}"
_CAPTURES = "ijklmn"
# For more moves than this, two ways to write them are not compared.
_MANY = 5000
# Until they are written, control characters stand in for those of a key that patterns give a meaning.
_STAND_INS = dict(zip(ESCAPES, "\x01\x02\x03", strict=True))
_HIDDEN = str.maketrans(_STAND_INS)
_ESCAPED = str.maketrans({_STAND_INS[character]: escape for character, escape in ESCAPES.items()})


class Move(NamedTuple):
    """Keys, or patterns of keys, and what they become. Several on a side are the parts of the other."""

    old: tuple[str, ...]
    new: tuple[str, ...]
    axes: Axes = ()
    sizes: tuple[int, ...] = ()
    remark: str = ""
    shape: Shape | None = None
    # For a tensor that stays fused: its equal parts in their new order.
    order: tuple[int, ...] = ()

    @property
    def keeps_values(self) -> bool:
        return not (self.axes or self.order) and self.shape is None


def spelled_out(pattern: str) -> str:
    return pattern.translate(_ESCAPED)


def _hidden(keys: Iterable[object]) -> tuple[str, ...]:
    return tuple(key.translate(_HIDDEN) for key in keys if isinstance(key, str))


def cases(pairs: Iterable[Pair], draft: DictDraft) -> list[list[Move]]:
    """The moves of each case, in an order in which no key is in another's way."""
    moves = [move for pair in pairs if pair.changes for move in moves_of(pair)]
    moves = [move._replace(old=_hidden(move.old), new=_hidden(move.new)) for move in moves]
    entries = draft.model.entries if draft.model else {}
    known = {key.translate(_HIDDEN): entry.shape for key, entry in entries.items()}
    return _fewest(moves, set(_hidden(draft.entries)), set(_hidden(draft.node)), known)


def _fewest(
    moves: list[Move], present: set[str], saved: set[str], known: dict[str, Shape | None]
) -> list[list[Move]]:
    """Blocks that are numbered anew need a case each. After that, patterns serve them all."""
    steps = {key: to for move in moves for key in move.old if (to := _renumbered(key, move.new[0])) != key}
    between = present.difference(steps).union(steps.values())
    # A rule is not applied if it takes a key from a place that fits it to one that does not.
    alike = (to in known and known[to] == known[key] for key, to in steps.items() if key in known)
    is_safe = len(between) == len(present) and all(alike)
    if not (steps and is_safe and (present <= saved or present.isdisjoint(saved))):
        return _written(moves, present, saved)
    remarks = {key: move.remark for move in moves for key in move.old}
    rest = [move._replace(old=tuple(steps.get(key, key) for key in move.old)) for move in moves]
    staged = _written([Move((key,), (to,), remark=remarks[key]) for key, to in steps.items()], present, saved)
    staged += _fewest(rest, between, between if present <= saved else saved, known)
    return staged if len(moves) > _MANY else min(_written(moves, present, saved), staged, key=len)


def _renumbered(old: str, new: str) -> str:
    """The old key in the new one's block, if that has another number."""
    keys = old.split("."), new.split(".")
    numbered = (
        [(i, n) for i, segment in enumerate(key[:-1], 1) for n in words.numbers(segment)] for key in keys
    )
    for (end, number), (new_end, new_number) in zip(*numbered, strict=False):
        if number != new_number:
            return ".".join(keys[1][:new_end] + keys[0][end:])
    return old


def _written(moves: list[Move], present: set[str], saved: set[str]) -> list[list[Move]]:
    moves = [move for move in moves if move.old != move.new or not move.keeps_values]
    moves.sort(key=lambda move: words.natural(move.old[0]))
    writer, spellings, found = _Writer(moves, present, saved), _with_captures(moves), []
    # Numbers that go down make way in one attempt, the others in the next.
    for attempt in (moves, moves[::-1], moves):
        for move in attempt:
            if move.old[0] in writer.pending:
                options = (*_wider(spellings[move]), spellings[move], *_wider(move), move)
                if pattern := next(filter(writer.carry_out, options), None):
                    found.append([pattern])
    if circle := list(writer.pending.values()):  # They take each other's names, so all step aside first.
        aside = {move: tuple(f"{key}~" for key in move.old) for move in circle}
        found.append([*(Move(x.old, aside[x]) for x in circle), *(x._replace(old=aside[x]) for x in circle)])
    return found


def moves_of(pair: Pair) -> Iterator[Move]:
    (old, new), axes, remark = pair.in_order, pair.axes, pair.remark
    if old.parts and new.parts:
        for one, other in zip(old.parts, new.parts, strict=True):
            yield Move((one.name,), (other.name,), axes, (), remark)
    elif parts := old.parts or new.parts:
        before, after = (tuple(part.name for part in item.parts or [item]) for item in (old, new))
        yield Move(before, after, axes, tuple(part.shape[0] for part in parts if part.shape), remark)
    else:
        for key in old.keys:  # Each keeps its form, which the built-in rules then bring to the model's.
            own = key[len(old.layer) :].removeprefix(".")
            start = "parametrizations." if own.startswith("parametrizations.") else ""
            end = own.removeprefix(start + leaf_of(old.name))
            own = own if own == COUNTER != leaf_of(old.name) else start + leaf_of(new.name) + end
            yield Move((key,), (join(new.layer, own),), axes, (), remark, pair.new_shape, pair.order)


def _with_captures(moves: list[Move]) -> dict[Move, Move]:
    """Each move with a capture for every number that all moves of its kind hand on."""
    families: dict[tuple[str, ...], list[Move]] = defaultdict(list)
    for move in moves:
        families[tuple(map(words.template, move.old + move.new))].append(move)
    spelled = {}
    for family in families.values():
        rows = [[words.NUMBER.split(key) for key in move.old + move.new] for move in family]
        columns = [list(zip(*(row[index] for row in rows), strict=True)) for index in range(len(rows[0]))]
        handed_on = [x for x in columns[0][1::2] if len({*x}) > 1 and all(x in key[1::2] for key in columns)]
        names = dict(zip(dict.fromkeys(handed_on), _CAPTURES, strict=False))
        captures = [[names.get(column) for column in key] for key in columns]
        for move, row in zip(family, rows, strict=True):
            keys = tuple(
                "".join(f"{{{name}}}" if name else piece for name, piece in zip(own, pieces, strict=True))
                for own, pieces in zip(captures, row, strict=True)
            )
            spelled[move] = move._replace(old=keys[: len(move.old)], new=keys[len(move.old) :])
    return spelled


def _wider(move: Move) -> Iterator[Move]:
    """The move of all that lies below a layer, the outermost first."""
    if not move.keeps_values:
        return
    keys = [key.split(".") for key in move.old + move.new]
    shared = len(list(takewhile(lambda ends: len({*ends}) == 1, zip(*map(reversed, keys), strict=False))))
    for length in range(shared, 0, -1):
        heads = tuple((".".join(key[:-length]) + REST).removeprefix(".") for key in keys)
        yield move._replace(old=heads[: len(move.old)], new=heads[len(move.old) :])


class _Writer:
    """Tries each pattern on the keys as the cases before it leave them."""

    def __init__(self, moves: list[Move], present: set[str], saved: set[str]) -> None:
        self.pending = {move.old[0]: move for move in moves}
        self.present = set(present)
        # Rules are tried on the file's own spelling first, and only once.
        self.saved = saved
        self.gone = self.saved - self.present
        self.names = sorted(self.present.union(self.saved, *(move.new for move in moves)))
        self.refused: set[Move] = set()

    def carry_out(self, pattern: Move) -> bool:
        """Carry it out if it makes pending moves, and nothing else."""
        if pattern in self.refused:
            return False
        moves = self._made_by(pattern)
        if not moves or len({move.old[0] in self.saved for move in moves}) > 1:
            self.refused.add(pattern)
            return False
        vacated = {key for move in moves for key in move.old}
        if any(key in self.present and key not in vacated for move in moves for key in move.new):
            if len(moves) > 1 and any("{" in key.removesuffix(REST) for key in pattern.old):
                self.refused.add(pattern)  # Asking again for each of its keys would take quadratic time.
            return False
        self.present -= vacated
        for move in moves:
            self.present.update(move.new)
            del self.pending[move.old[0]]
        return True

    def _made_by(self, pattern: Move) -> list[Move]:
        if "{" not in pattern.old[0]:
            return [pattern] if self.pending.get(pattern.old[0]) == pattern else []
        heads = [key.removesuffix(REST) for key in pattern.old + pattern.new]
        is_literal = "{" not in "".join(heads)  # Most are, and compiling each would take long.
        patterns = [] if is_literal else [Pattern(text) for text in pattern.old + pattern.new]
        if any(not other.captures.keys() <= patterns[0].captures.keys() for other in patterns):
            return []
        moves = []
        for key in self._possible(heads[0]):
            if key not in self.present and key not in self.gone:
                continue
            if is_literal:
                keys = tuple(head + key[len(heads[0]) :] for head in heads)
            elif (found := patterns[0].match(key)) is not None:
                keys = tuple(x.fill(found) for x in patterns)
            else:
                continue
            moves.append(pattern._replace(old=keys[: len(pattern.old)], new=keys[len(pattern.old) :]))
            if self.pending.get(key) != moves[-1]:
                return []
        return moves

    def _possible(self, head: str) -> Iterable[str]:
        """A few keys, among which are all that lie below the pattern."""
        if "{" in head:
            plain = (place for place in enumerate(head.split(".")) if "{" not in place[1])
            return min((self._by_segment.get(place, []) for place in plain), key=len, default=self.names)
        start, own, below, end = (bisect_left(self.names, head + x) for x in ("", "\0", ".", "/"))
        return (self.names[index] for index in chain(range(start, own), range(below, end)))

    @cached_property
    def _by_segment(self) -> dict[tuple[int, str], list[str]]:
        found = defaultdict(list)
        for key in self.names:
            for place in enumerate(key.split(".")):
                found[place].append(key)
        return found


def rule_file(
    found: list[list[Move]], heading: str, remarks: Iterable[str] = (), is_proved: bool = False
) -> str:
    """If `is_proved`, the cases without a remark are exact."""
    lines = [*(f"# {line}" for line in (heading, *remarks)), "format = 1", 'grade = "assumed"']
    for case in found:
        remark = next((f"  # {move.remark}" for move in case if move.remark), "")
        grade = ['grade = "exact"'] if is_proved and not remark else []
        transforms = (f"    {{ {transform} }}," for move in case for transform in _transforms(move))
        lines += ["", f"[[cases]]{remark}", *grade, "transforms = [", *transforms, "]"]
    return "\n".join(lines) + "\n"


def _transforms(move: Move) -> Iterator[str]:
    def spelled(verb: str, **fields: object) -> str:
        items = ({"verb": verb} | fields).items()
        return ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in items)

    old, new = ([*map(spelled_out, side)] for side in move[:2])
    if move.axes:
        axes = {} if move.axes == (1, 0) else {"axes": move.axes}
        yield from (spelled("transpose", key=key, **axes) for key in old)
    if move.shape is not None:
        yield spelled("reshape", key=old[0], to=move.shape)
    if move.order:
        parts = [f"{old[0]}~{index}" for index in range(len(move.order))]
        yield spelled("split", key=old[0], to=parts)
        yield spelled("concatenate", keys=[parts[index] for index in move.order], to=new[0])
    elif len(old) < len(new):
        yield spelled("split", key=old[0], to=new, sizes=move.sizes)
    elif len(old) > len(new):
        yield spelled("concatenate", keys=old, to=new[0], sizes=move.sizes)
    elif old != new:
        yield from (spelled("rename", key=one, to=other) for one, other in zip(old, new, strict=True))
