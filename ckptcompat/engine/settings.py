"""What the user asked of the planner."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import Version

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.text import suggest
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rules.loading import builtin_rules, users_rules
from ckptcompat.engine.rules.rule import Rule
from ckptcompat.transforms.patterns import Pattern

DROP, RENAME, ALLOW_MISSING = "option/drop", "option/rename", "option/allow-missing"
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


@dataclass(frozen=True)
class PlanSettings:
    to: Version
    rules: tuple[Rule, ...]
    # The user's, apart from those that declare a wrapper.
    own_rules: tuple[Rule, ...] = ()
    requests: tuple[KeyOption, ...] = ()
    form: str | None = None

    @classmethod
    def parse(cls, to: Version, choices: RuleOptions | None = None, form: str | None = None) -> PlanSettings:
        choices = choices or RuleOptions()
        own = list(users_rules(choices.rules))
        by_id: dict[str, list[Rule]] = {}
        for rule in (*builtin_rules(), *own):
            by_id.setdefault(rule.id, []).append(rule)
        decisions = [_decision(text) for text in choices.apply]
        for name in (*choices.skip_rules, *(decision.id for decision in decisions)):
            if name not in by_id:
                option = "skip_rules" if name in choices.skip_rules else "apply"
                raise UsageError(f"there is no rule {name!r}", suggest(name, by_id), option=option)
        for decision in decisions:
            _check_decision(by_id[decision.id], to, choices)
        _check_form(form, to)
        requests = (
            *decisions,
            *(_request(DROP, "drop", text) for text in choices.drop),
            *(_rename(text) for text in choices.rename),
            *(_request(ALLOW_MISSING, "allow_missing", text) for text in choices.allow_missing),
        )
        rules = [*builtin_rules(), *(rule for rule in own if rule.declaration)]
        own = [rule for rule in own if not rule.declaration]
        active = (tuple(rule for rule in some if rule.id not in choices.skip_rules) for some in (rules, own))
        return cls(to, next(active), next(active), requests, form)

    def asking(self, id: str) -> list[KeyOption]:
        return [request for request in self.requests if request.id == id]

    def covers(self, id: str, keys: list[str], section: DictDraft) -> bool:
        """Whether an option names one of the keys, which counts as having found something."""
        met = [request for request in self.asking(id) if any(map(request.where.covers, keys))]
        section.requests_met.update(met)
        return bool(met)


def _pattern(text: str, option: str, given: str) -> Pattern:
    try:
        return Pattern(text.strip().removesuffix("."))
    except ValueError as error:
        raise UsageError(f"{spell(**{option: [given]})}: {error}", _PATTERN_FORM, option=option) from None


def _request(id: str, option: str, text: str) -> KeyOption:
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
    return KeyOption(RENAME, spelling, old, new)


def _check_decision(cases: list[Rule], to: Version, choices: RuleOptions) -> None:
    rule = cases[0]
    if rule.is_advice:
        next_step = f"`ckptcompat rules {rule.id}` says what to do."
        raise UsageError(f"{rule.id} is advice, and changes nothing", next_step, option="apply")
    if rule.id in choices.skip_rules:
        raise UsageError(
            f"{rule.id} is both applied and skipped", "Leave one of the two out.", option="apply"
        )
    if not any(case.holds_in(to) for case in cases):
        raise UsageError(f"{rule.id} needs PyTorch {rule.release}, not {to}", f"Raise {spell('to')}.")


def _check_form(form: str | None, to: Version) -> None:
    if form == "parametrized" and to < Version("2.1"):
        raise UsageError(
            f"weight norm has no parametrized form in PyTorch {to}",
            f"Raise {spell('to')}, or convert spectral norm alone with "
            f"{spell(apply=['spectral-norm-parametrization'])}.",
        )
