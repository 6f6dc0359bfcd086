"""What the user asked of the planner."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import Version

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.text import suggest
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rules.loading import load_rules
from ckptcompat.engine.rules.rule import Rule
from ckptcompat.engine.rules.rule_set import RuleSet
from ckptcompat.transforms.patterns import Pattern

_PATTERN_FORM = "Write a key or a layer, such as encoder.*.norm."


@dataclass(frozen=True, eq=False)
class KeyOption:
    """One use of an option that names keys. It is flagged if it finds none."""

    # The id under which it is reported.
    id: str
    spelling: str
    where: Pattern
    # For a rename.
    to: Pattern | None = None


class PlanSettings(NamedTuple):
    """The options that steer a plan, with their rule files and patterns read and checked."""

    to: Version
    rules: RuleSet
    key_options: tuple[KeyOption, ...] = ()
    form: str | None = None
    # The steps that ask a library, less those that are turned off.
    libraries: frozenset[str] = steps.LIBRARY_IDS
    # Lets a live load add what a pickled model holds outside its state dict, once the keys are the model's.
    complete: Callable[[DictDraft, PlanSettings], None] | None = None

    @classmethod
    def parse(cls, to: Version, options: RuleOptions | None = None, form: str | None = None) -> PlanSettings:
        options = options or RuleOptions()
        rules = load_rules(options.rules)
        by_id, skipped = rules.by_id(), options.skip_rules
        decisions = [_decision(text) for text in options.apply]
        for option, names, known in (
            ("skip_rules", skipped, [*by_id, *sorted(steps.LIBRARY_IDS)]),
            ("apply", [decision.id for decision in decisions], [*by_id]),
        ):
            for name in names:
                if name not in known:
                    raise UsageError(f"there is no rule {name!r}", suggest(name, known), option=option)
        for decision in decisions:
            _check_decision(by_id[decision.id], to, options)
        _check_form(form, to)
        key_options = (
            *decisions,
            *(_key_option(steps.DROP.id, "drop", text) for text in options.drop),
            *(_rename(text) for text in options.rename),
            *(_key_option(steps.ALLOW_MISSING.id, "allow_missing", text) for text in options.allow_missing),
        )
        libraries = steps.LIBRARY_IDS.difference(skipped)
        return cls(to, rules.without(lambda rule: rule.id in skipped), key_options, form, libraries)

    def options_for(self, id: str) -> list[KeyOption]:
        """The options that ask for a rule or a step."""
        return [option for option in self.key_options if option.id == id]

    def mark_used(self, id: str, keys: Collection[str], draft: DictDraft) -> bool:
        """Record in `draft` the options for `id` that name one of the keys. Return whether there are any."""
        naming = [option for option in self.options_for(id) if any(map(option.where.covers, keys))]
        draft.used.update(naming)
        return bool(naming)


def _pattern(text: str, option: str, given: str) -> Pattern:
    try:
        return Pattern(text.strip().removesuffix("."))
    except ValueError as error:
        raise UsageError(f"{spell(**{option: [given]})}: {error}", _PATTERN_FORM, option=option) from None


def _key_option(id: str, option: str, text: str) -> KeyOption:
    if not text.strip(". "):
        raise UsageError(f"{spell(option)} is empty", _PATTERN_FORM, option=option)
    return KeyOption(id, spell(**{option: [text]}), _pattern(text, option, text))


def _decision(text: str) -> KeyOption:
    name, _, where = text.partition(":")
    return KeyOption(name, spell(apply=[text]), _pattern(where, "apply", text))


def _rename(text: str) -> KeyOption:
    spelling = spell(rename=[text])
    if text.count("=") != 1:
        next_step = "Write it as backbone=encoder, or as model= to remove a prefix."
        raise UsageError(f"{spelling} is not OLD=NEW", next_step, option="rename")
    old, new = (_pattern(side, "rename", text) for side in text.split("="))
    if unbound := [new.captures[name] for name in new.captures if name not in old.captures]:
        cause = f"{spelling}: nothing on the left gives {unbound[0]}"
        raise UsageError(cause, "Use the same wildcards on both sides.", option="rename")
    return KeyOption(steps.RENAME.id, spelling, old, new)


def _check_decision(cases: list[Rule], to: Version, options: RuleOptions) -> None:
    rule = cases[0]
    if rule.is_advice:
        next_step = f"`ckptcompat rules {rule.id}` says what to do."
        raise UsageError(f"{rule.id} is advice, and changes nothing", next_step, option="apply")
    if rule.id in options.skip_rules:
        cause = f"{rule.id} is both applied and skipped"
        raise UsageError(cause, "Leave one of the two out.", option="apply")
    if not any(case.holds_in(to) for case in cases):
        raise UsageError(f"{rule.id} needs PyTorch {rule.release}, not {to}", f"Raise {spell('to')}.")


def _check_form(form: str | None, to: Version) -> None:
    if form == "parametrized" and to < Version("2.1"):
        alone = spell(apply=["spectral-norm-parametrization"])
        next_step = f"Raise {spell('to')}, or convert spectral norm alone with {alone}."
        raise UsageError(f"weight norm has no parametrized form in PyTorch {to}", next_step)
