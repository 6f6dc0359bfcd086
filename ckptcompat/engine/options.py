"""What the user asked of the planner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging.version import Version

from ckptcompat.engine.rule_files import builtin_rules
from ckptcompat.engine.rules import Rule
from ckptcompat.engine.tables import suggest
from ckptcompat.errors import UsageError
from ckptcompat.transforms.patterns import Pattern


@dataclass
class Decision:
    """One `--apply RULE[:PATTERN]`."""

    rule: Rule
    where: Pattern
    was_used: bool = False


@dataclass(frozen=True)
class Options:
    to: Version
    rules: tuple[Rule, ...]
    decisions: list[Decision] = field(default_factory=list)

    @classmethod
    def parse(cls, to: Version, apply: Iterable[str] = (), skip_rules: Iterable[str] = ()) -> Options:
        skipped = [find_rule(name) for name in _listed(skip_rules)]
        decisions = [_decision(text) for text in _listed(apply)]
        for rule in (decision.rule for decision in decisions):
            if rule in skipped:
                raise UsageError(f"{rule.id} is both applied and skipped", "Leave one of the two out.")
            if not rule.holds_in(to):
                raise UsageError(f"{rule.id} needs PyTorch {rule.release}, not {to}", "Raise --to.")
        return cls(to, tuple(rule for rule in builtin_rules() if rule not in skipped), decisions)

    @property
    def skipped(self) -> list[str]:
        return [rule.id for rule in builtin_rules() if rule not in self.rules]

    def forces(self, rule: Rule, keys: list[str]) -> bool:
        deciding = [d for d in self.decisions if d.rule is rule and any(map(d.where.covers, keys))]
        for decision in deciding:
            decision.was_used = True
        return bool(deciding)

    def mentions(self, rule: Rule) -> bool:
        return any(decision.rule is rule for decision in self.decisions)


def find_rule(name: str) -> Rule:
    by_id = {rule.id: rule for rule in builtin_rules()}
    if name not in by_id:
        raise UsageError(f"there is no rule {name!r}", suggest(name, by_id))
    return by_id[name]


def _listed(names: Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _decision(text: str) -> Decision:
    name, _, where = text.partition(":")
    rule = find_rule(name)
    if not rule.transforms:
        raise UsageError(
            f"{name} is advice, and changes nothing", f"`ckptcompat rules {name}` says what to do."
        )
    try:
        return Decision(rule, Pattern(where or "**"))
    except ValueError as error:
        raise UsageError(
            f"--apply {text}: {error}", "Write a layer's path, such as encoder.*.norm."
        ) from None
