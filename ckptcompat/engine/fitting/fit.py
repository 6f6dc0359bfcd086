"""How well a rewritten state dict fits a model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ckptcompat.core.model_spec import ExpectedEntry, ModelSpec
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import ALLOW_MISSING, PlanSettings


@dataclass(frozen=True)
class Fit:
    matched: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    # For each key, how it differs.
    mismatched: dict[str, str]
    # Missing too, but an option or the model's own code allows that.
    waived: list[str]
    # How many of the model's entries get their values from the file.
    filled: int
    # The file's entries that only the model's own hooks can take, and the model's keys that they fill.
    for_hooks: dict[str, Any] = field(default_factory=dict)
    by_hooks: frozenset[str] = frozenset()

    @classmethod
    def of(cls, section: DictDraft, target: ModelSpec, options: PlanSettings) -> Fit:
        entries = section.entries
        shared = {key: value for key, value in entries.items() if key in target.slots}
        mismatched = {
            key: _difference(key, value, target.slots[key])
            for key, value in shared.items()
            if not target.takes(key, value)
        }
        matched = {key: value for key, value in shared.items() if key not in mismatched}
        absent = [key for key in target.slots if key not in entries]
        waived = dict.fromkeys(key for key in absent if options.covers(ALLOW_MISSING, [key], section))
        return cls(
            matched=matched,
            missing=[key for key in absent if key not in waived],
            unexpected=[key for key in entries if key not in target.slots],
            mismatched=mismatched,
            waived=list(waived),
            filled=sum(map(section.is_from_file, matched)),
        )

    def through_hooks(self, section: DictDraft, target: ModelSpec) -> Fit:
        """The fit once the model's own loading code has had its say about its own layers."""
        in_question = *self.missing, *self.waived, *self.unexpected, *self.mismatched
        if not (target.dry_load and any(map(target.is_hooked, in_question))):
            return self
        # A wrong shape elsewhere would make torch raise, and hide what the hooks do.
        offered = {k: v for k, v in section.entries.items() if k in self.matched or target.is_hooked(k)}
        outcome = target.dry_load(offered, section.metadata)
        if outcome is None:
            return self
        taken = {k: v for k, v in offered.items() if k not in self.matched and k not in outcome.unexpected}
        by_hooks = frozenset(k for k in outcome.filled if k not in self.matched and target.is_hooked(k))
        excused = dict.fromkeys(k for k in self.missing if target.is_hooked(k) and k not in outcome.missing)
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
        """Loading nothing is never a success, unless there is nothing to load."""
        is_empty = not self.filled and bool(self.matched or self.waived)
        return not (self.missing or self.unexpected or self.mismatched or is_empty)

    @property
    def is_loadable(self) -> bool:
        """Whether `strict=False` accepts it."""
        return self.is_exact or (bool(self.filled) and not self.mismatched)

    @property
    def overlap(self) -> int:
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


def _difference(key: str, value: Any, slot: ExpectedEntry) -> str:
    if slot.opaque:
        return f"{key} is a {slot.opaque.__name__}, which cannot be rebuilt without running the file's code"
    found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
    return f"{key} is {found} in the file and {list(slot.shape or ())} in the model"
