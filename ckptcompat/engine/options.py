"""What the user asked of the planner."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from packaging.version import Version

from ckptcompat.engine.rule_files import builtin_rules
from ckptcompat.engine.rules import Rule
from ckptcompat.engine.tables import suggest
from ckptcompat.errors import UsageError
from ckptcompat.transforms.patterns import Pattern

Names = str | Iterable[str]
RuleFiles = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Renames = Names | Mapping[str, str]


@dataclass(frozen=True)
class Choices:
    """The arguments that every entry point takes, as plain text that another process can be given."""

    apply: tuple[str, ...] = ()
    skip_rules: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    rename: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    allow_missing: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        apply: Names,
        skip_rules: Names,
        rules: RuleFiles,
        rename: Renames,
        drop: Names,
        allow_missing: Names,
    ) -> Choices:
        if isinstance(rename, Mapping):
            rename = [f"{old}={new}" for old, new in rename.items()]
        given = apply, skip_rules, rules, rename, drop, allow_missing
        return cls(*(_texts(field.name, value) for field, value in zip(fields(cls), given, strict=True)))


def _texts(argument: str, value: object) -> tuple[str, ...]:
    items: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if value is not None and not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError(f"{argument}= cannot take {value!r}", "Give a string, or a list of strings.")
    return () if value is None else tuple(map(os.fspath, items))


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
    def parse(cls, to: Version, choices: Choices = Choices()) -> Options:
        skipped = [find_rule(name) for name in choices.skip_rules]
        decisions = [_decision(text) for text in choices.apply]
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
