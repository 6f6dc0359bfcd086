"""The refusal of a state dict that does not fit, or the warning if it is loaded all the same."""

from dataclasses import replace

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.reports import Finding, Grade
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit


def mismatch_error(closest: DictDraft, fit: Fit, tried: int) -> IncompatibleError:
    """The refusal for the closest of the state dicts that were tried."""
    # Not at the start of a plain `migrate`.
    from ckptcompat.engine.fitting.advice.next_steps import advise
    from ckptcompat.engine.fitting.advice.summary import summary

    name, model = closest.name, closest.model
    assert model is not None
    if tried > 1:
        headline = f"none of its {tried} state dicts fits the model. The closest is {name!r}"
    else:
        headline = f"{repr(name) if name else 'it'} does not fit the model"
    findings = fit.findings()
    headline = f"{headline}: {summary(closest, fit, model)}".rstrip()
    cause = "\n  ".join([headline, *(finding.message for finding in findings)])

    advice, rule_file = advise(closest, fit, model)
    if questions := [change for change in closest.changes if not change.applied]:
        findings += [Finding("undecided-change", change.keys, str(change)) for change in questions]
        findings[-1] = replace(findings[-1], fix="\n".join(advice))  # The part that no finding says.
    return IncompatibleError(cause, "\n".join([*map(str, questions), *advice]), findings, rule_file)


def flag_left_out(draft: DictDraft, fit: Fit) -> None:
    """`strict=False` often silences an error at the price of weights that the model should have."""
    from ckptcompat.engine.fitting.advice.next_steps import likely_loss

    if hint := likely_loss(draft, fit):
        message = "these are not loaded, and some of them seem to belong in the model"
        draft.report(steps.LEFT_OUT.id, Grade.UNDECIDED, message, fit.unexpected, hint)
