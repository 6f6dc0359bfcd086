"""`rules`: what each id in a report means."""

from dataclasses import dataclass, field
from typing import Any

from ckptcompat.engine.rule_files import builtin_rules
from ckptcompat.engine.rules import Rule
from ckptcompat.engine.tables import suggest
from ckptcompat.errors import UsageError
from ckptcompat.formats import conversions
from ckptcompat.reports import Grade, Record


@dataclass(frozen=True)
class RuleInfo(Record):
    id: str
    title: str
    grade: Grade
    # The PyTorch release that brought the change, if one did.
    release: str | None = None
    reversible: bool = False
    # False for the steps of reading and loading, which --apply and --skip-rule do not reach.
    optional: bool = False
    explanation: str = ""
    source: str = ""
    example: dict[str, Any] = field(default_factory=dict)


_STEPS = (
    *(RuleInfo(step.id, step.title, step.grade) for step in conversions.ALL),
    RuleInfo("optimizer/order", "Optimizer state follows parameters that change places", Grade.ASSUMED),
    RuleInfo(
        "optimizer/class", "A state that could be Adam's or AdamW's goes into the class given", Grade.ASSUMED
    ),
    RuleInfo("load/cast", "Loading casts to the model's dtype, and refuses an overflow", Grade.LOSSY),
)


def rules(id: str | None = None) -> tuple[RuleInfo, ...]:
    """Every rule and built-in step, or only the one with this id."""
    known = {info.id: info for info in (*map(_info, builtin_rules()), *_STEPS)}
    if id is not None and id not in known:
        raise UsageError(f"there is no rule {id!r}", suggest(id, known))
    return tuple(known.values()) if id is None else (known[id],)


def _info(rule: Rule) -> RuleInfo:
    release = str(rule.release) if rule.release else None
    example = {name: dict(entries) for name, entries in rule.example.items()}
    return RuleInfo(
        rule.id,
        rule.title,
        rule.grade,
        release,
        rule.is_reversible,
        True,
        rule.explanation,
        rule.source,
        example,
    )
