"""What the planner knows of a model, and how well a state dict fits it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptcompat.reports import Finding
from ckptcompat.text import count, summarize_keys
from ckptcompat.tree import Shape, Tensor


@dataclass(frozen=True)
class Slot:
    """One entry of the model's state dict."""

    is_tensor: bool
    # None where the model takes any shape: lazy layers and extra state.
    shape: Shape | None = None
    is_parameter: bool = False
    # Equal for tied entries.
    tie: Hashable = None


@dataclass(frozen=True)
class Target:
    slots: Mapping[str, Slot]
    # For each layer's path, the names of its class and of that class's bases.
    layers: Mapping[str, frozenset[str]]

    def takes(self, key: str, value: Any) -> bool:
        slot = self.slots[key]
        return not slot.is_tensor or (isinstance(value, Tensor) and slot.shape in (None, value.shape))


@dataclass(frozen=True)
class Fit:
    matched: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    # For each key, how it differs.
    mismatched: dict[str, str]

    @classmethod
    def of(cls, entries: Mapping[str, Any], target: Target) -> "Fit":
        shared = {key: value for key, value in entries.items() if key in target.slots}
        mismatched = {
            key: _difference(key, value, target.slots[key])
            for key, value in shared.items()
            if not target.takes(key, value)
        }
        return cls(
            matched={key: value for key, value in shared.items() if key not in mismatched},
            missing=[key for key in target.slots if key not in entries],
            unexpected=[key for key in entries if key not in target.slots],
            mismatched=mismatched,
        )

    @property
    def is_exact(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    @property
    def is_loadable(self) -> bool:
        """Whether `strict=False` accepts it. Loading nothing is never a success."""
        return self.is_exact or (bool(self.matched) and not self.mismatched)

    def findings(self) -> list[Finding]:
        shapes = "; ".join(list(self.mismatched.values())[:3])
        if len(self.mismatched) > 3:
            shapes += f"; and {len(self.mismatched) - 3:,} more"
        problems = (
            ("missing-keys", self.missing, "the file lacks {}", summarize_keys(self.missing)),
            ("unexpected-keys", self.unexpected, "the model lacks {}", summarize_keys(self.unexpected)),
            ("shape-mismatch", list(self.mismatched), "the shape differs for {}", shapes),
        )
        return [
            Finding(kind, tuple(keys), f"{headline.format(count(len(keys), 'key'))}: {detail}")
            for kind, keys, headline, detail in problems
            if keys
        ]


def _difference(key: str, value: Any, slot: Slot) -> str:
    found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
    return f"{key} is {found} in the file and {list(slot.shape or ())} in the model"
