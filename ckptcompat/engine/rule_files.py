"""Reads and checks the TOML files that define rules."""

import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from ckptcompat.dtypes import DTYPES
from ckptcompat.engine.rules import Action, Age, Rule, Scope
from ckptcompat.engine.tables import Parser, Table, list_of, of_type, one_of
from ckptcompat.errors import UsageError, concerning
from ckptcompat.reports import Grade
from ckptcompat.transforms import VERBS
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.patterns import Pattern

FORMAT = 1

_RULE_KEYS = (
    *("format", "id", "title", "release", "also_in", "grade", "reverse_grade", "explanation", "source"),
    *("question", "without_model", "match", "transforms", "example"),
)
_text = of_type(str)
_grade = one_of({grade.value: grade for grade in Grade})
_action = one_of({action.value: action for action in Action})


@cache
def builtin_rules() -> tuple[Rule, ...]:
    """The rules that ship with the package, oldest release first."""
    package = Path(__file__).parent.parent
    folder = package / "builtin_rules"  # Where the wheel puts the repository's `rules/`.
    paths = list((folder if folder.is_dir() else package.parent / "rules").rglob("*.toml"))
    if not paths:
        raise UsageError("the built-in rules are missing", "Install ckptcompat again.", file=str(folder))
    rules = map(read_rule, paths)
    return tuple(sorted(rules, key=lambda rule: (not rule.wrapper, rule.release or Version("0"), rule.id)))


def read_rule(path: Path) -> Rule:
    with concerning(str(path)):
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read this rule file: {error}") from None
        if values.get("format", FORMAT) != FORMAT:
            raise UsageError(f"rule format {values['format']!r} is unknown", "Upgrade ckptcompat.")
        rule = _rule(Table(values, "the rule", _RULE_KEYS))
        _check_consistency(rule)
        return rule


def _rule(table: Table) -> Rule:
    match = Table(table.values.get("match", {}), "[match]", ("in", "keys", "layers"))
    example = Table(table.values.get("example", {}), "[example]", ("before", "after"))
    transforms: tuple[dict[str, Any], ...] = table.get("transforms", list_of(of_type(dict)), ())
    title, grade = table.require("title", _text), table.require("grade", _grade)
    return Rule(
        id=table.require("id", _text),
        title=title,
        release=table.get("release", _release, None),
        also_in=table.get("also_in", list_of(_release), ()),
        grade=grade,
        reverse_grade=table.get("reverse_grade", _grade, grade),
        explanation=table.get("explanation", _text, "").strip(),
        source=table.get("source", _text, ""),
        question=table.get("question", _text, f"cannot tell whether this applies: {title}"),
        without_model=_actions_by_age(table),
        scope=match.get("in", one_of({scope.value: scope for scope in Scope}), Scope.WEIGHTS),
        keys=match.get("keys", list_of(_pattern), ()),
        layers=match.get("layers", _layers, {}),
        transforms=tuple(_transform(values, number) for number, values in enumerate(transforms, 1)),
        example={name: example.require(name, of_type(dict)) for name in example.values},
    )


def _actions_by_age(table: Table) -> Mapping[Age, Action]:
    if isinstance(values := table.values.get("without_model"), dict):
        by_age = Table(values, "[without_model]", Age)
        return {age: by_age.require(age.value, _action) for age in Age}
    return dict.fromkeys(Age, table.get("without_model", _action, Action.APPLY))


def _release(value: Any) -> Version:
    return Version(_text(value))


def _pattern(value: Any) -> Pattern:
    pattern = Pattern(_text(value))
    if pattern.has_wildcard:
        raise ValueError(f"name the wildcards of {value!r}, as in {{name}} or {{**layer}}")
    return pattern


def _layers(value: Any) -> dict[Pattern, tuple[str, ...]]:
    return {_pattern(layer): list_of(_text)(classes) for layer, classes in of_type(dict)(value).items()}


def _length(value: Any) -> int:
    if of_type(int)(value) < 0:
        raise ValueError(f"{value} is negative")
    return int(value)


# By the annotation of a transform's field.
_ARGUMENTS: dict[str, Parser[Any]] = {
    "Pattern": _pattern,
    "Shape": list_of(_length),
    "DType": one_of(DTYPES),
    "bool": of_type(bool),
    "int": of_type(int),
    "str": _text,
    "tuple[str, ...]": list_of(_text),
}


def _transform(values: dict[str, Any], number: int) -> Transform:
    place = f"transform {number}"
    verb = Table(values, place, values).require("verb", one_of(VERBS))
    assert is_dataclass(verb)
    table = Table(values, place, ("verb", *(field.name for field in fields(verb))))
    given = [field for field in fields(verb) if field.name in values or field.default is MISSING]
    arguments = {field.name: table.require(field.name, _ARGUMENTS[str(field.type)]) for field in given}
    try:
        return verb(**arguments)
    except ValueError as error:
        raise UsageError(f"{place} is wrong: {error}") from None


def _check_consistency(rule: Rule) -> None:
    if rule.wrapper:
        if len(rule.transforms) > 1:
            raise UsageError(
                "'unwrap' must be a rule's only transform", "Put the others in a rule of their own."
            )
        return
    if (rule.grade is Grade.UNDECIDED) == bool(rule.transforms):
        raise UsageError("a rule has either transforms or the grade 'undecided', which makes it advice")
    arguments = [value for step in rule.transforms for value in vars(step).values()]
    patterns = [*rule.keys, *rule.layers, *(value for value in arguments if isinstance(value, Pattern))]
    for forward in (True, False) if rule.is_reversible else (True,):
        anchor = rule.anchor(forward)
        if anchor is None:
            raise UsageError("the rule names no key that must exist", "List one under [match] keys.")
        for pattern in patterns:
            if unbound := pattern.captures - anchor.captures:
                raise UsageError(
                    f"{pattern.text!r} uses {{{min(unbound)}}}, which {anchor.text!r} does not capture"
                )
