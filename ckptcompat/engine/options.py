"""What the user asked of the planner."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from packaging.version import Version

from ckptcompat.engine.rule_files import builtin_rules, users_rules
from ckptcompat.engine.rules import FORMS, Rule
from ckptcompat.engine.section import Section
from ckptcompat.engine.tables import suggest
from ckptcompat.errors import UsageError
from ckptcompat.lean import lean_dataclass
from ckptcompat.transforms.patterns import Pattern

Names = str | Iterable[str]
RuleFiles = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Renames = Names | Mapping[str, str]

DROP, RENAME, ALLOW_MISSING = "option/drop", "option/rename", "option/allow-missing"


@lean_dataclass(frozen=True)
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


@lean_dataclass(frozen=True, eq=False)
class Request:
    """One use of an option that names keys. It is flagged if it finds none."""

    # The id under which it is reported.
    id: str
    spelling: str
    where: Pattern
    # For a rename.
    to: Pattern | None = None


@lean_dataclass(frozen=True)
class Options:
    to: Version
    rules: tuple[Rule, ...]
    # The user's, apart from those that declare a wrapper.
    own_rules: tuple[Rule, ...] = ()
    requests: tuple[Request, ...] = ()
    form: str | None = None

    @classmethod
    def parse(cls, to: Version, choices: Choices | None = None, form: str | None = None) -> Options:
        choices = choices or Choices()
        own = list(users_rules(choices.rules))
        by_id: dict[str, list[Rule]] = {}
        for rule in (*builtin_rules(), *own):
            by_id.setdefault(rule.id, []).append(rule)
        decisions = [_decision(text) for text in choices.apply]
        for name in (*choices.skip_rules, *(decision.id for decision in decisions)):
            if name not in by_id:
                raise UsageError(f"there is no rule {name!r}", suggest(name, by_id))
        for decision in decisions:
            _check_decision(by_id[decision.id], to, choices)
        _check_form(form, to)
        requests = (
            *decisions,
            *(_request(DROP, "--drop", text) for text in choices.drop),
            *(_rename(text) for text in choices.rename),
            *(_request(ALLOW_MISSING, "--allow-missing", text) for text in choices.allow_missing),
        )
        rules = [*builtin_rules(), *(rule for rule in own if rule.declaration)]
        own = [rule for rule in own if not rule.declaration]
        active = (tuple(rule for rule in some if rule.id not in choices.skip_rules) for some in (rules, own))
        return cls(to, next(active), next(active), requests, form)

    def asking(self, id: str) -> list[Request]:
        return [request for request in self.requests if request.id == id]

    def covers(self, id: str, keys: list[str], section: Section) -> bool:
        """Whether an option names one of the keys, which counts as having found something."""
        met = [request for request in self.asking(id) if any(map(request.where.covers, keys))]
        section.requests_met.update(met)
        return bool(met)


def _pattern(text: str, spelling: str) -> Pattern:
    try:
        return Pattern(text.strip().removesuffix("."))
    except ValueError as error:
        raise UsageError(f"{spelling}: {error}", "Write a key or a layer, such as encoder.*.norm.") from None


def _request(id: str, option: str, text: str) -> Request:
    if not text.strip(". "):
        raise UsageError(f"{option} is empty", "Write a key or a layer, such as encoder.*.norm.")
    return Request(id, f"{option} {text}", _pattern(text, f"{option} {text}"))


def _decision(text: str) -> Request:
    name, _, where = text.partition(":")
    return Request(name, f"--apply {text}", _pattern(where, f"--apply {text}"))


def _rename(text: str) -> Request:
    spelling = f"--rename {text}"
    if text.count("=") != 1:
        raise UsageError(
            f"{spelling} is not OLD=NEW", "Write it as backbone=encoder, or as model= to remove a prefix."
        )
    old, new = (_pattern(side, spelling) for side in text.split("="))
    if unbound := [new.captures[name] for name in new.captures if name not in old.captures]:
        raise UsageError(
            f"{spelling}: nothing on the left gives {unbound[0]}", "Use the same wildcards on both sides."
        )
    return Request(RENAME, spelling, old, new)


def _check_decision(cases: list[Rule], to: Version, choices: Choices) -> None:
    rule = cases[0]
    if rule.is_advice:
        raise UsageError(
            f"{rule.id} is advice, and changes nothing", f"`ckptcompat rules {rule.id}` says what to do."
        )
    if rule.id in choices.skip_rules:
        raise UsageError(f"{rule.id} is both applied and skipped", "Leave one of the two out.")
    if not any(case.holds_in(to) for case in cases):
        raise UsageError(f"{rule.id} needs PyTorch {rule.release}, not {to}", "Raise --to.")


def _check_form(form: str | None, to: Version) -> None:
    if form is not None and form not in FORMS:
        raise UsageError(f"--form {form!r} is unknown", suggest(str(form), FORMS))
    if form == "parametrized" and to < Version("2.1"):
        raise UsageError(
            f"weight norm has no parametrized form in PyTorch {to}",
            "Raise --to, or convert spectral norm alone with --apply spectral-norm-parametrization.",
        )
