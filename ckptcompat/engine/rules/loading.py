"""Finds, reads and checks the TOML files that define rules."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import tomli
from packaging.version import Version

from ckptcompat.core.errors import UsageError, errors_name_file
from ckptcompat.core.options.groups import FORMS
from ckptcompat.core.reports import Grade
from ckptcompat.core.toml import Table, list_of, of_type, one_of, read_toml
from ckptcompat.engine.rules.rule import Action, Age, Policy, Rule, Scope
from ckptcompat.engine.rules.rule_set import RuleSet
from ckptcompat.engine.rules.verb_tables import pattern, read_transform
from ckptcompat.transforms.patterns import Pattern
from ckptcompat.transforms.torch_history.layers import Declaration

FORMAT = 1

_CASE_KEYS = (
    *("release", "also_in", "old_form_since", "grade", "reverse_grade", "question", "without_model"),
    *("with_model", "eager", "for_downgrades", "forms", "match", "transforms", "example"),
)
# Only the tests of a rule read its `near_misses`.
_FILE_KEYS = "format", "id", "title", "library", "explanation", "source", "near_misses", "cases", *_CASE_KEYS
# The tables of an example that only the tests of a rule read.
EXAMPLE_TEST_KEYS = "setup", "undone"
_EXAMPLE_KEYS = "before", "after", "metadata", *EXAMPLE_TEST_KEYS
_text = of_type(str)
_flag = of_type(bool)
_grade = one_of({grade.value: grade for grade in Grade})
_scope = one_of({scope.value: scope for scope in Scope})
_action = one_of({action.value: action for action in Action})


@cache
def builtin_rules() -> RuleSet:
    """The rules that ship with the package, in the order in which they are tried."""
    package = Path(__file__).parents[2]
    folder = package / "builtin_rules"  # Where the wheel puts the repository's `rules/`.
    paths = list((folder if folder.is_dir() else package.parent / "rules").rglob("*.toml"))
    if not paths:
        raise UsageError("the built-in rules are missing", "Install ckptcompat again.", file=str(folder))
    rules = (rule for path in paths for rule in read_rules(path, Policy.WHERE_NEEDED))
    return RuleSet(sorted(rules, key=_rank))


def _rank(rule: Rule) -> tuple[Any, ...]:
    """Wrappers first, then torch's changes as they came, then those of no release, then libraries."""
    return not rule.declaration, rule.library or "", not rule.release, rule.release or 0, rule.id


def load_rules(names: tuple[str, ...]) -> RuleSet:
    """The built-in rules, followed by the user's from these files and folders."""
    rules = list(builtin_rules())
    files = {rule.id: "a built-in rule" for rule in rules}
    for given in map(Path, dict.fromkeys(names)):
        paths = sorted(given.glob("[!.]*.toml")) if os.path.isdir(given) else [given]  # noqa: PTH112 - it never raises.
        if not paths:
            raise UsageError("this folder holds no rule file", "Their names end in .toml.", file=str(given))
        for path in paths:
            cases = read_rules(path, Policy.WHEREVER_IT_MATCHES)
            if other := files.get(cases[0].id):
                cause = f"the id {cases[0].id!r} is that of {other}"
                raise UsageError(cause, "Give it another id.", file=str(path))
            files[cases[0].id] = str(path)
            rules += cases
    return RuleSet(rules)


def read_rules(path: Path, policy: Policy) -> list[Rule]:
    """The cases of one rule file."""
    with errors_name_file(str(path)):
        values = read_toml(path, "rule file")
        if values.get("format", FORMAT) != FORMAT:
            raise UsageError(f"rule format {values['format']!r} is unknown", "Upgrade ckptcompat.")
        return _rules(values, path.stem, policy)


def with_rule_text(rules: RuleSet, text: str, default_id: str) -> RuleSet:
    """The rules, followed by those of a rule file that ckptcompat itself wrote."""
    return RuleSet([*rules, *_rules(tomli.loads(text), default_id, Policy.WHEREVER_IT_MATCHES)])


def _rules(values: dict[str, Any], default_id: str, policy: Policy) -> list[Rule]:
    return [_checked(_rule(table, policy), table.place) for table in _cases(values, default_id)]


def _cases(values: dict[str, Any], default_id: str) -> list[Table]:
    """The table of each case, with the keys that the file gives to them all."""
    whole = Table(values, "the rule", _FILE_KEYS)
    shared = {"id": default_id} | {name: value for name, value in values.items() if name != "cases"}
    cases: tuple[dict[str, Any], ...] = whole.get("cases", list_of(of_type(dict)), ())
    if cases and "transforms" in values:
        raise UsageError("it has both transforms and cases", "Move the transforms into a case.")
    return [
        Table(shared | Table(case, f"case {number}", _CASE_KEYS).values, f"case {number}", _FILE_KEYS)
        for number, case in enumerate(cases, 1)
    ] or [Table(shared, "the rule", _FILE_KEYS)]


def _rule(table: Table, policy: Policy) -> Rule:
    of_case = "" if table.place == "the rule" else f" of {table.place}"
    match = Table(table.values.get("match", {}), f"[match]{of_case}", ("in", "keys", "without", "layers"))
    example = Table(table.values.get("example", {}), f"[example]{of_case}", _EXAMPLE_KEYS)
    tables: tuple[dict[str, Any], ...] = table.get("transforms", list_of(of_type(dict)), ())
    rule_id, grade = table.require("id", _text), table.get("grade", _grade, Grade.EXACT)
    title = table.get("title", _text, rule_id)
    transforms = tuple(read_transform(t, f"transform {n}{of_case}") for n, t in enumerate(tables, 1))
    return Rule(
        id=rule_id,
        title=title,
        policy=Policy.WHERE_NEEDED if any(isinstance(t, Declaration) for t in transforms) else policy,
        release=table.get("release", _release, None),
        library=table.get("library", _text, None),
        also_in=table.get("also_in", list_of(_release), ()),
        old_form_since=table.get("old_form_since", _release, None),
        grade=grade,
        reverse_grade=table.get("reverse_grade", _grade, grade),
        explanation=table.get("explanation", _text, "").strip(),
        source=table.get("source", _text, ""),
        question=table.get("question", _text, f"cannot tell whether this applies: {title}"),
        without_model=_actions_by_age(table, "without_model"),
        with_model=_actions_by_age(table, "with_model"),
        is_eager=table.get("eager", _flag, False),
        is_for_downgrades=table.get("for_downgrades", _flag, False),
        forms=table.get("forms", list_of(one_of({form: form for form in FORMS})), ()),
        scope=match.get("in", _scope, Scope.WEIGHTS),
        keys=match.get("keys", list_of(pattern), ()),
        without=match.get("without", list_of(pattern), ()),
        layers=match.get("layers", _layers, {}),
        transforms=transforms,
        example={name: example.require(name, of_type(dict)) for name in example.values},
    )


def _actions_by_age(table: Table, name: str) -> Mapping[Age, Action]:
    if isinstance(values := table.values.get(name), dict):
        by_age = Table(values, f"[{name}]", list(Age))
        return {age: by_age.require(age.value, _action) for age in Age}
    return dict.fromkeys(Age, table.get(name, _action, Action.APPLY))


def _release(value: Any) -> Version:
    return Version(_text(value))


def _layers(value: Any) -> dict[Pattern, tuple[str, ...]]:
    return {pattern(layer): list_of(_text)(classes) for layer, classes in of_type(dict)(value).items()}


def _checked(rule: Rule, place: str) -> Rule:
    if rule.declaration:
        if len(rule.transforms) > 1:
            cause = f"{place} has 'unwrap' or 'reroot' among other transforms"
            raise UsageError(cause, "Give it a case of its own.")
        return rule
    if (rule.grade is Grade.UNDECIDED) != rule.is_advice:
        next_step = 'Add [[transforms]], or make it advice with grade = "undecided".'
        raise UsageError(f"{place} must either change something or be advice", next_step)
    if len(rule.forms) not in (0, 2):
        raise UsageError(f"'forms' in {place} must name two", "Give the form before and the form after.")
    arguments = [value for step in rule.transforms for value in vars(step).values()]
    arguments += [item for value in arguments if isinstance(value, tuple) for item in value]
    patterns = [*rule.keys, *rule.without, *rule.layers, *(x for x in arguments if isinstance(x, Pattern))]
    anchor = rule.anchor(forward=True) or next(iter(rule.layers), None)
    if anchor is None:
        raise UsageError(f"{place} names no key that must exist", "List one under [match] keys.")
    for used in patterns:
        for name, spelling in used.captures.items():
            if name not in anchor.captures:
                cause = f"{used.text!r} in {place} uses {spelling}, which {anchor.text!r} does not capture"
                raise UsageError(cause, "Give both the same wildcards. Independent changes go in [[cases]].")
    return rule
