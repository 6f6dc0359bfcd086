"""`rules`: what each id in a report means."""

from dataclasses import dataclass, field, replace
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core import conversions
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.groups import OwnRules
from ckptcompat.core.reports import Grade, Record
from ckptcompat.core.text import suggest
from ckptcompat.engine import steps
from ckptcompat.engine.rules.loading import EXAMPLE_TEST_KEYS, load_rules
from ckptcompat.engine.rules.rule import Rule

_ASKED = (
    "A state dict that does not fit such a model is converted as the library's own loader converts it. "
    "What that leaves out, resamples or makes up is graded as lossy."
)


@dataclass(frozen=True)
class RuleInfo(Record):
    """A rule or a built-in step, as its manual describes it."""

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


class RulesCall(OwnRules, kw_only=False):
    id: str | None = None


@public(RulesCall)
def rules(call: RulesCall) -> tuple[RuleInfo, ...]:
    """List every rule and built-in step, or only the one with this `id`."""
    known = {id: _info(cases) for id, cases in load_rules(call.rules).by_id().items()}
    known |= {step.id: RuleInfo(step.id, step.title, step.grade) for step in (*conversions.ALL, *steps.ALL)}
    for library, step in steps.LIBRARIES.items():
        facts: dict[str, Any] = {
            "explanation": _ASKED,
            "source": f"the installed {library}",
            "library": library,
        }
        known[step.id] = replace(known[step.id], optional=True, **facts)
    if call.id is not None and call.id not in known:
        raise UsageError(f"there is no rule {call.id!r}", suggest(call.id, known))
    return tuple(known.values()) if call.id is None else (known[call.id],)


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
        example={name: dict(table) for name, table in rule.example.items() if name not in EXAMPLE_TEST_KEYS},
        library=rule.library or "torch",
    )
