"""How well a rewritten state dict fits a model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ckptcompat.core.model_spec import ExpectedEntry, ModelSpec
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.core.tree import Tensor
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import PlanSettings


@dataclass(frozen=True)
class Fit:
    """A state dict's keys, sorted by how they stand to a model's."""

    matched: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    # For each key, how it differs.
    mismatched: dict[str, str]
    # Missing too, but an option, the model's library or its own code allows that.
    waived: list[str]
    # How many of the model's entries get their values from the file.
    filled: int
    # The file's entries that only the model's own hooks can take, and the model's keys that they fill.
    for_hooks: dict[str, Any] = field(default_factory=dict)
    by_hooks: frozenset[str] = frozenset()

    @classmethod
    def of(cls, draft: DictDraft, model: ModelSpec, settings: PlanSettings) -> Fit:
        entries = draft.entries
        matched = {key: value for key, value in entries.items() if model.takes(key, value)}
        odd = (key for key in entries if key in model.entries and key not in matched)
        mismatched = {key: _difference(key, entries[key], model.entries[key]) for key in odd}
        absent = [key for key in model.entries if key not in entries]
        allow = steps.ALLOW_MISSING.id
        waived = {k: None for k in absent if settings.mark_used(allow, [k], draft) or k in draft.excused}
        return cls(
            matched=matched,
            missing=[key for key in absent if key not in waived],
            unexpected=[key for key in entries if key not in model.entries],
            mismatched=mismatched,
            waived=list(waived),
            filled=sum(map(draft.is_from_file, matched)),
        )

    def through_hooks(self, draft: DictDraft, model: ModelSpec) -> Fit:
        """The fit once the model's own loading code has had its say about its own layers."""
        in_question = *self.missing, *self.waived, *self.unexpected, *self.mismatched
        if not (model.dry_load and any(map(model.is_hooked, in_question))):
            return self
        # A wrong shape elsewhere would make torch raise, and hide what the hooks do.
        offered = {k: v for k, v in draft.entries.items() if k in self.matched or model.is_hooked(k)}
        result = model.dry_load(offered, draft.metadata)
        if result is None:
            return self
        taken = {k: v for k, v in offered.items() if k not in self.matched and k not in result.unexpected}
        by_hooks = frozenset(k for k in result.filled if k not in self.matched and model.is_hooked(k))
        excused = dict.fromkeys(k for k in self.missing if model.is_hooked(k) and k not in result.missing)
        return replace(
            self,
            missing=[key for key in self.missing if key not in excused],
            unexpected=[key for key in self.unexpected if key not in taken],
            mismatched={key: how for key, how in self.mismatched.items() if key not in by_hooks},
            waived=[key for key in (*self.waived, *excused) if key not in by_hooks],
            filled=self.filled + (len(by_hooks) if taken else 0),
            for_hooks=taken,
            by_hooks=by_hooks,
        )

    @property
    def is_exact(self) -> bool:
        """Whether all keys fit. Loading nothing is no success, unless there is nothing to load."""
        is_empty = not self.filled and bool(self.matched or self.waived)
        return not (self.missing or self.unexpected or self.mismatched or is_empty)

    @property
    def is_loadable(self) -> bool:
        """Whether `strict=False` accepts it."""
        return self.is_exact or (bool(self.filled) and not self.mismatched)

    @property
    def overlap(self) -> int:
        """How many of the model's entries the file has, whatever their shapes."""
        return self.filled + len(self.mismatched)

    def findings(self) -> list[Finding]:
        shapes = "; ".join(list(self.mismatched.values())[:3])
        if len(self.mismatched) > 3:
            shapes += f"; and {len(self.mismatched) - 3:,} more"
        missing = self.missing if self.filled else [*self.missing, *self.waived]
        problems = (
            ("missing-keys", missing, "the file lacks {}", summarize_keys(missing)),
            ("unexpected-keys", self.unexpected, "the model lacks {}", summarize_keys(self.unexpected)),
            ("shape-mismatch", list(self.mismatched), "the shape differs for {}", shapes),
        )
        return [
            Finding(kind, tuple(keys), f"{headline.format(count(len(keys), 'key'))}: {detail}")
            for kind, keys, headline, detail in problems
            if keys
        ]


def _difference(key: str, value: Any, expected: ExpectedEntry) -> str:
    if expected.opaque:
        kind = expected.opaque.__name__
        return f"{key} is a {kind}, which cannot be rebuilt without running the file's code"
    found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
    if getattr(value, "is_nested", False):
        found = "a nested tensor"
    return f"{key} is {found} in the file and {list(expected.shape or ())} in the model"
