"""Carries out what the libraries that own parts of the model say about one state dict."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ckptcompat.core.keys import join, layers_above, leaf_of, without_segments
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.owners import Answer, How, Made, NoAnswerError, Owner, is_sorted
from ckptcompat.core.reports import Grade
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.transforms.edit import Edit

_RENAMED = Grade.EXACT, "renamed or reshaped, as {} does on loading"
_REARRANGED = Grade.EXACT, "stacked, split or reordered, as {} does on loading"
_RESIZED = Grade.LOSSY, "cut or repeated to another size, as {} does on loading"
_COMPUTED = Grade.LOSSY, "resampled or computed anew, as {} does on loading"
_MADE_UP = Grade.LOSSY, "the file lacks these, and {} makes them up on loading"
_IGNORED = Grade.LOSSY, "left out, since {} ignores these on loading"
_TIED = Grade.ASSUMED, "restored keys that {} ties to others"
_EXCUSED = Grade.ASSUMED, "these keep the model's values, since {} lets a file lack them"


def convert(draft: DictDraft, model: ModelSpec, settings: PlanSettings) -> None:
    """Apply each owner's conversion, where it makes more keys fit."""
    _ask_each(draft, model, settings, _Part.convert)


def convert_left_over(draft: DictDraft, model: ModelSpec, settings: PlanSettings) -> None:
    """Ask again about the keys that have no place yet. Only transformers can be shown a part of a file."""
    settings = settings._replace(libraries=settings.libraries & {steps.LIBRARIES["transformers"].id})
    _ask_each(draft, model, settings, _Part.convert_left_over)


def excuse(draft: DictDraft, model: ModelSpec, settings: PlanSettings) -> None:
    """Settle the keys that are still missing or left over, as each owner's loader does."""
    _ask_each(draft, model, settings, _Part.excuse)


def _ask_each(
    draft: DictDraft, model: ModelSpec, settings: PlanSettings, ask: Callable[["_Part"], None]
) -> None:
    owners = [owner for owner in model.owners if steps.LIBRARIES[owner.library].id in settings.libraries]
    paths = {owner.path for owner in owners}
    expected, entries, found = _by_layer(model.entries, paths), None, {}
    for owner in owners:
        if entries is not draft.entries:
            entries, found = draft.entries, _by_layer(draft.entries, paths)
        part = _Part(draft, model, settings, owner, found[owner.path], expected[owner.path])
        try:
            ask(part)
        except NoAnswerError as error:
            if not any(change.rule == part.id and not change.applied for change in draft.changes):
                draft.report(part.id, Grade.UNDECIDED, f"{error}, so its conversions are left out", ())


def _by_layer(keys: Iterable[Any], layers: set[str]) -> dict[str, list[str]]:
    below: dict[str, list[str]] = {layer: [] for layer in layers}
    for key in keys:
        for layer in layers.intersection(layers_above(key) if isinstance(key, str) else ()):
            below[layer].append(key)
    return below


class _Part:
    """The keys below one owner. A *name* is a key as the library knows it: relative, and without wrappers."""

    def __init__(
        self,
        draft: DictDraft,
        model: ModelSpec,
        settings: PlanSettings,
        owner: Owner,
        found: list[str],
        expected: list[str],
    ) -> None:
        self.draft, self.model, self.settings, self.owner = draft, model, settings, owner
        self.id = steps.LIBRARIES[owner.library].id
        # From each name to its key, in the file and in the model.
        self.found, self.expected = self._names(found), self._names(expected)

    def _names(self, keys: list[str]) -> dict[str, str]:
        start = len(self.owner.path) + bool(self.owner.path)
        wrappers = self.settings.rules.sure_wrappers
        names = {without_segments(key[start:], wrappers): key for key in keys}
        return names if len(names) == len(keys) else {key[start:]: key for key in keys}

    def _key(self, name: str) -> str:
        return self.expected.get(name) or self.found.get(name) or join(self.owner.path, name)

    def _score(self, entries: Mapping[str, Any]) -> tuple[int, int, int]:
        """How many entries fit, how many have at least a name of the model's, and how few have none."""
        named = [name for name in entries if name in self.expected]
        fitting = sum(self.model.takes(self.expected[name], entries[name]) for name in named)
        return fitting, len(named), len(named) - len(entries)

    def convert(self) -> None:
        entries = {name: self.draft.entries[key] for name, key in self.found.items()}
        before = self._score(entries)
        if before[0] == len(entries):
            return
        answer = self.owner.convert(entries, self.expected.keys())
        after = self._score({name: made.value for name, made in answer.entries.items()})
        # Where no more keys find a place, the file has today's layout, and no value may be converted again.
        is_same = all(made.value is entries.get(name) for name, made in answer.entries.items())
        if after[:2] > before[:2] or (after[0] and after > before and is_same):
            self._carry_out(answer, entries)

    def convert_left_over(self) -> None:
        self.found = {name: key for name, key in self.found.items() if name not in self.expected}
        entries = {name: self._value(name) for name in self.found}
        answer = self.owner.convert(entries, self.expected.keys()) if entries else Answer({})
        placed = {name: made for name, made in answer.entries.items() if name in self.expected}
        if placed and not any(self.expected[name] in self.draft.entries for name in placed):
            self.found = {source: self.found[source] for made in placed.values() for source in made.sources}
            self._carry_out(answer._replace(entries=placed), entries)

    def _carry_out(self, answer: Answer, entries: Mapping[str, Any]) -> None:
        view, edits, resized = self.draft.view(), [], _resized(answer.entries.values(), entries)
        uses = Counter(source for made in answer.entries.values() for source in made.sources)
        # `save_pretrained` sorts its keys and writes the old layout, but the optimizer beside it has today's.
        may_be_todays = is_sorted(entries)
        for name, made in answer.entries.items():
            key, sources = self._key(name), [self.found[source] for source in made.sources]
            is_same = sources == [key] and made.value is entries[name]
            if is_same and uses[name] == 1:
                continue
            edits.append(edit := Edit(view, {}))
            if not sources:
                edit.remove(key)
                edit.put(key, made.value)
                kind = _MADE_UP
            elif made.how is How.KEPT:
                edit.move(sources[0], key)
                edit.put(key, made.value)
                kind = _RENAMED
            else:
                looks_alike = [entries[source].shape for source in made.sources] == [made.value.shape]
                repeat = None if may_be_todays and looks_alike else made.repeat
                edit.derive(sources, {key: made.value}, {key: repeat} if repeat else None)
                kind = (
                    _COMPUTED
                    if made.how is How.COMPUTED
                    else _RESIZED
                    if made.sources in resized
                    else _REARRANGED
                )
            if not is_same:
                self._report(kind, sources or [key], answer.doubt)
        self.draft.accept(
            [*edits, self._without([key for name, key in self.found.items() if not uses[name]])]
        )

    def excuse(self) -> None:
        missing, unexpected = self.expected.keys() - self.found, self.found.keys() - self.expected
        if len(missing) == len(self.expected) or not (missing or unexpected):
            return
        missing -= self._restore_ties(missing)
        ignored = self.owner.ignored(missing, unexpected)
        # The lists are loose patterns. They must not hide a key that is only misnamed.
        held = {name: (leaf_of(name), getattr(self._value(name), "shape", None)) for name in unexpected}
        wanted = {name: (leaf_of(name), self.model.entries[self.expected[name]].shape) for name in missing}
        homes = {wanted[name] for name in missing - ignored.missing}
        strays = {held[name] for name in unexpected - ignored.unexpected}
        # Nor one in which a rule found other values than the usual.
        doubted = {key for change in self.draft.changes if not change.applied for key in change.keys}
        dropped = (key for n, key in self.found.items() if n in ignored.unexpected and held[n] not in homes)
        if keys := [key for key in dropped if key not in doubted]:
            self.draft.accept([self._without(keys)])
        excused = (k for n, k in self.expected.items() if n in ignored.missing and wanted[n] not in strays)
        allow = steps.ALLOW_MISSING.id
        if keys := [key for key in excused if not self.settings.mark_used(allow, [key], self.draft)]:
            self.draft.excused.update(keys)
            self._report(_EXCUSED, keys)

    def _value(self, name: str) -> Any:
        return self.draft.entries[self.found[name]]

    def _restore_ties(self, missing: Collection[str]) -> set[str]:
        """Fill the keys that the library would tie, though this model does not. Return their names."""
        pairs = self.owner.ties().items()
        twins = {a: b for pair in pairs for a, b in (pair, pair[::-1]) if a in missing and b in self.found}
        edit = Edit(self.draft.view(), {})
        for name, twin in twins.items():
            edit.put(self.expected[name], self._value(twin))
        if twins:
            self.draft.accept([edit])
            self._report(_TIED, edit.keys)
        return set(twins)

    def _without(self, keys: list[str]) -> Edit:
        edit = Edit(self.draft.view(), {})
        for key in keys:
            edit.remove(key)
        if keys:
            self._report(_IGNORED, keys)
        return edit

    def _report(self, kind: tuple[Grade, str], keys: Iterable[str], doubt: str = "") -> None:
        grade, message = kind[0], kind[1].format(self.owner.library)
        if doubt and grade is Grade.EXACT:
            grade, message = Grade.ASSUMED, f"{message}; {doubt}"
        hint = "" if grade is Grade.EXACT else f"{spell(skip_rules=[self.id])} turns this off."
        self.draft.report(self.id, grade, message, keys, hint)


def _resized(results: Iterable[Made], entries: Mapping[str, Any]) -> set[tuple[str, ...]]:
    """The sources that have more or fewer elements than all that is made from them."""
    kept: Counter[tuple[str, ...]] = Counter()
    for made in results:
        kept[made.sources] += getattr(made.value, "numel", 0)
    return {names for names, n in kept.items() if n != sum(getattr(entries[x], "numel", 0) for x in names)}
