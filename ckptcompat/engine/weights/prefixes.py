"""Finds where a model lies inside a larger state dict, or a state dict inside a larger model."""

from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

from ckptcompat.core.keys import is_below, join, layer_of, layers_above, without_segments
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Grade
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import PlanSettings

_MOST_TRIED = 8


class PrefixChange(NamedTuple):
    """A prefix to add to all keys, or to remove from those that have it."""

    prefix: str
    is_removal: bool

    @property
    def option(self) -> str:
        """The option that asks for it."""
        return spell(rename=[f"{self.prefix}=" if self.is_removal else f"={self.prefix}"])

    def carry_out(self, draft: DictDraft, settings: PlanSettings) -> None:
        rule = settings.rules.reroot
        assert rule is not None
        keys = [key for key in draft.entries if not self.is_removal or is_below(key, self.prefix)]
        draft.move_layers(self._new_path)
        message = f"{'removed' if self.is_removal else 'added'} the prefix '{self.prefix}.'"
        if settings.mark_used(rule.id, keys, draft):
            draft.report(rule.id, Grade.EXACT, message, keys)
        else:
            hint = f"{self.option} confirms it; {spell(skip_rules=[rule.id])} turns it off."
            draft.report(rule.id, rule.grade, message, keys, hint)

    def _new_path(self, layer: str) -> str:
        if not self.is_removal:
            return join(self.prefix, layer)
        return layer[len(self.prefix) + 1 :] if is_below(f"{layer}.", self.prefix) else layer


def candidates(file_keys: list[str], model_keys: list[str], settings: PlanSettings) -> list[PrefixChange]:
    """The changes under which the most names agree, best first. Only trying them shows whether they fit."""
    wrappers = settings.rules.wrappers
    scores: Counter[PrefixChange] = Counter()
    for is_removal, larger, smaller in ((True, file_keys, model_keys), (False, model_keys, file_keys)):
        inner = {without_segments(path, wrappers) for path in _paths(smaller)}
        has_children = any(layer_of(without_segments(key, wrappers)) for key in smaller)
        for prefix, score in _prefix_scores(_paths(larger), inner, wrappers).items():
            # One lone layer is alike in too many places, unless it is all that there is.
            if has_children or all(is_below(key, prefix) for key in larger):
                scores[PrefixChange(prefix, is_removal)] = score
    best = scores.most_common(_MOST_TRIED)
    return [change for change, score in best if 2 * score >= best[0][1]]


def around_owners(file_keys: list[str], model: ModelSpec) -> list[PrefixChange]:
    """The changes to try where names show nothing, because a library has yet to convert them."""
    shared = (x for key in file_keys[:1] for x in layers_above(key) if all(is_below(k, x) for k in file_keys))
    removals = [PrefixChange(prefix, is_removal=True) for prefix in shared if prefix]
    additions = [PrefixChange(owner.path, is_removal=False) for owner in model.owners if owner.path]
    return [*removals[:_MOST_TRIED], *additions[:_MOST_TRIED]]


def _paths(keys: Iterable[str]) -> dict[str, None]:
    return {path: None for key in keys for path in (key, *layers_above(key)) if path}


def _prefix_scores(paths: Iterable[str], inner: Container[str], wrappers: Container[str]) -> Counter[str]:
    scores: Counter[str] = Counter()
    for path in paths:
        segments = path.split(".")[:100]
        for depth in range(1, len(segments)):
            rest = ".".join(segment for segment in segments[depth:] if segment not in wrappers)
            if rest and rest in inner and segments[depth - 1] not in wrappers:
                scores[".".join(segments[:depth])] += 1
    return scores
