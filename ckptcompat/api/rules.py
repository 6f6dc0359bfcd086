"""`rules`: what each id in a report means."""

from dataclasses import dataclass, field
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core import conversions
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.groups import OwnRules
from ckptcompat.core.reports import Grade, Record
from ckptcompat.core.text import suggest
from ckptcompat.engine.rules.loading import builtin_rules, users_rules
from ckptcompat.engine.rules.rule import Rule
from ckptcompat.engine.settings import ALLOW_MISSING, DROP, RENAME


@dataclass(frozen=True)
class RuleInfo(Record):
    id: str
    title: str
    grade: Grade
    # The release of `library` that brought the change, if one did.
    release: str | None = None
    reversible: bool = False
    # False for the steps of reading and loading, which `apply` and `skip_rules` do not reach.
    optional: bool = False
    explanation: str = ""
    source: str = ""
    example: dict[str, Any] = field(default_factory=dict)
    library: str = "torch"


_STEPS = (
    *(RuleInfo(step.id, step.title, step.grade) for step in conversions.ALL),
    RuleInfo(DROP, "Keys are left out, as asked", Grade.LOSSY),
    RuleInfo(RENAME, "Keys and layers get other names, as asked", Grade.EXACT),
    RuleInfo(
        ALLOW_MISSING, "A pattern of keys that may be missing is flagged if it matches none", Grade.UNDECIDED
    ),
    RuleInfo("fit/tie", "A key that the model ties to another gets that one's tensor", Grade.EXACT),
    RuleInfo("optimizer/order", "Optimizer state follows parameters that change places", Grade.ASSUMED),
    RuleInfo("optimizer/reset", "Optimizer state that cannot follow its parameter is named", Grade.LOSSY),
    RuleInfo(
        "optimizer/class", "A state that could be Adam's or AdamW's goes into the class given", Grade.ASSUMED
    ),
    RuleInfo(
        "optimizer/rate", "A scheduler that is resumed without its optimizer is flagged", Grade.UNDECIDED
    ),
    RuleInfo("optimizer/scaler", "The empty state of a disabled GradScaler is skipped", Grade.ASSUMED),
    RuleInfo("load/cast", "Loading casts to the model's dtype, and refuses an overflow", Grade.LOSSY),
    RuleInfo("load/meta", "Meta tensors that the file cannot fill are named", Grade.UNDECIDED),
)


class RulesCall(OwnRules, kw_only=False):
    id: str | None = None


@public(RulesCall)
def rules(call: RulesCall) -> tuple[RuleInfo, ...]:
    """List every rule and built-in step, or only the one with this `id`."""
    id = call.id
    cases: dict[str, list[Rule]] = {}
    for rule in (*builtin_rules(), *users_rules(call.rules)):
        cases.setdefault(rule.id, []).append(rule)
    known = {info.id: info for info in (*map(_info, cases.values()), *_STEPS)}
    if id is not None and id not in known:
        raise UsageError(f"there is no rule {id!r}", suggest(id, known))
    return tuple(known.values()) if id is None else (known[id],)


def _info(cases: list[Rule]) -> RuleInfo:
    rule = cases[0]
    return RuleInfo(
        id=rule.id,
        title=rule.title,
        grade=rule.grade,
        release=str(rule.release) if rule.release else None,
        reversible=any(case.inverses for case in cases),
        optional=True,
        explanation=rule.explanation,
        source=rule.source,
        example={name: dict(entries) for name, entries in rule.example.items()},
        library=rule.library or "torch",
    )
