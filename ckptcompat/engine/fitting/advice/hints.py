"""Spells sets of keys as a few patterns, each of which is tried against all the keys before it is shown."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from ckptcompat.core.keys import layers_above, layers_holding
from ckptcompat.core.text import pattern_of
from ckptcompat.engine.draft import DictDraft
from ckptcompat.transforms.patterns import Pattern

_MOST_PATTERNS = 16
# What a pattern cannot say literally, or an option would strip. A `*` has to stand for it.
_UNSPELLABLE = re.compile(r"(?:[*{}\x00-\x1f\x7f-\x9f]|^\s|\s$)+|(?<![^.])(?![^.])")
_FIRST_CASE = re.compile(r"^(?=(?:#.*\n)*\[\[cases\]\])", re.MULTILINE)
_NUMBER = re.compile(r"\d+")

# A verb with its arguments. A text, alone or in a list, is a key.
Step = tuple[str, dict[str, str | bool | Sequence[str] | Sequence[int]]]


def is_literal(key: str) -> bool:
    """Whether the key, as a pattern, stands for itself."""
    return not _UNSPELLABLE.search(key)


def covering(keys: Collection[str], everything: Iterable[str]) -> list[str] | None:
    """A few patterns that cover these keys and no other. None if there are none."""
    others = set(everything).difference(keys)
    needed, left, chosen = layers_holding(others), list(keys), list[str]()
    while left:
        outermost = [left[0], *(x for x in layers_above(left[0]) if x and x not in needed)][-1]
        harmless = (
            p for p in _generalized(outermost, left[0]) if not _covered(p, others) and p.covers(left[0])
        )
        best = max(harmless, key=lambda pattern: len(_covered(pattern, left)), default=None)
        if best is None or len(chosen) == _MOST_PATTERNS:
            return None
        chosen.append(best.text)
        left = [key for key in left if not best.covers(key)]
    return chosen


def _generalized(layer: str, key: str) -> Iterator[Pattern]:
    """Patterns for a key, or for a layer that holds it. Of those that cover as much, the first is best."""
    text = _UNSPELLABLE.sub("*", layer)
    paths = (pattern_of(_UNSPELLABLE.sub("*", path)).split(".") for path in (key, layer))
    ends = (".".join(["**", *path[-length:]]) for path in paths for length in (1, 2, 3) if length < len(path))
    starts = [f"{text[: found.end()]}*" for found in re.finditer("_", text)][:3]
    return map(Pattern, dict.fromkeys([text, *ends, pattern_of(text), *starts]))


def _covered(pattern: Pattern, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if pattern.literal in key and pattern.covers(key)]


def to_drop(keys: Iterable[str], draft: DictDraft) -> list[str] | None:
    """The patterns with which `drop` removes exactly these entries. It tries the file's spelling first."""
    origins = {key: found for key in keys if (found := draft.lineage(key).origins)}  # No restored tie.
    saved = dict.fromkeys(origin for found in origins.values() for origin in found)
    if (shown := covering(origins, draft.entries)) is not None:
        for pattern in map(Pattern, shown):
            meant = {origin for key in _covered(pattern, origins) for origin in origins[key]}
            if set(_covered(pattern, draft.node)) not in (meant, set()):
                break
        else:
            return shown
    kept = (origin for key in draft.entries if key not in origins for origin in draft.lineage(key).origins)
    return covering(saved, draft.node) if saved.keys().isdisjoint(kept) else None


def cases(places: Iterable[Sequence[Step]], draft: DictDraft, comment: str) -> list[str]:
    """A case for the steps at each place, shared by places that differ only in their numbers.

    Empty if a key cannot be spelled.
    """
    groups: dict[str, list[Sequence[Step]]] = {}
    for steps in places:
        keys = list(_keys(steps))
        if not all(map(is_literal, keys)):
            return []
        is_regular = len({tuple(_NUMBER.findall(key)) for key in keys}) == 1
        groups.setdefault(_case(steps, comment, is_general=is_regular), []).append(steps)
    everything = {*draft.entries, *draft.node}
    written = []
    for general, members in groups.items():
        if len(members) > 1 and _matches_only({next(_keys(steps)) for steps in members}, everything):
            written.append(general)
        else:
            written += [_case(steps, comment, is_general=False) for steps in members]
    return written


def _matches_only(anchors: set[str], everything: Iterable[str]) -> bool:
    """Whether their common pattern matches no other key, and captures just their numbers."""
    pattern = Pattern(_captured(min(anchors)))
    found = {k: x for k in everything if pattern.literal in k and (x := pattern.match(k)) is not None}
    return found.keys() == anchors and all([*found[k].values()] == _NUMBER.findall(k) for k in anchors)


def _keys(steps: Sequence[Step]) -> Iterator[str]:
    for _, arguments in steps:
        for value in arguments.values():
            yield from (x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str))


def _captured(key: str) -> str:
    first, *rest = _NUMBER.split(key)
    return first + "".join(f"{{n{number}}}{text}" for number, text in enumerate(rest, 1))


def _case(steps: Sequence[Step], comment: str, *, is_general: bool) -> str:
    def toml(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(toml, value))}]"
        return json.dumps(
            _captured(value) if is_general and isinstance(value, str) else value, ensure_ascii=False
        )

    tables = (
        ", ".join([f'verb = "{verb}"', *(f"{name} = {toml(value)}" for name, value in arguments.items())])
        for verb, arguments in steps
    )
    return "\n".join([f"[[cases]]  # {comment}", "transforms = [", *(f"    {{ {x} }}," for x in tables), "]"])


def rule_file(proposed: str | None, own: Sequence[str]) -> str | None:
    """The matcher's rule file with further cases. They go first, since they spell keys as they are now."""
    if not own:
        return proposed
    empty = "# Check each case against the model's code, and delete the wrong ones.\nformat = 1\n"
    top, *rest = _FIRST_CASE.split(proposed or empty, maxsplit=1)
    return "\n\n".join(part.strip() for part in (top, *own, *rest)) + "\n"
