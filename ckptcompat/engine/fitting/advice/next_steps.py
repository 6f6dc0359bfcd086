"""Puts causes, the matcher's proposal and waivers together. Nothing with a likely home is given up."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.advice import counterparts, extras, hints, quantized, shapes
from ckptcompat.engine.fitting.advice.cause import Cause
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.proposal import propose
from ckptcompat.engine.fitting.scales import EIGHT_BITS, scales_in

_CHECK = "Check that the model is built with the arguments that the checkpoint was trained with."
# Each sees only the keys that those before it left unexplained.
_RECOGNISERS = (
    extras.adapters,
    quantized.causes,
    extras.averages,
    extras.shadows,
    extras.tables,
    shapes.positions,
    shapes.resized,
)


def advise(draft: DictDraft, fit: Fit, model: ModelSpec) -> tuple[list[str], str | None]:
    """The next steps, one to a line, and the text of a rule file if they propose one."""
    causes: list[Cause] = []
    # Once they are dequantized, a library may find their place.
    are_waiting = scales_in({key: draft.entries[key] for key in fit.unexpected}, EIGHT_BITS)
    for recognise in _RECOGNISERS:
        for cause in list(recognise(draft, fit, model)):
            if cause.is_final:
                return [cause.advice], None
            causes.append(cause)
            fit = _without(fit, cause.keys)
    proposal = propose(draft, fit)
    causes += shapes.rearranged(draft, _without(fit, proposal.exchanged), model)
    fit = _without(fit, {*proposal.homed, *(key for cause in causes for key in cause.keys)})
    steps = []
    if all(change.applied for change in draft.changes):  # Otherwise the answer to a question comes first.
        causes += counterparts.causes(draft, fit, model)
        homed = {*proposal.homed, *(key for cause in causes for key in cause.keys)}
        is_alone = not (causes or proposal.advice)
        waivers = () if are_waiting else _waivers(draft, _without(fit, homed), model, causes, is_alone)
        steps = [*[_CHECK] * is_alone, *waivers]

    # A front end goes on to say where the proposed rule is, so the sentences about it come last.
    named = [cause.advice for cause in causes if not cause.cases]
    mended = [cause.advice for cause in causes if cause.cases]
    cases = [case for cause in causes for case in cause.cases]
    return [*named, *steps, *mended, *proposal.advice], hints.rule_file(proposal.rule_file, cases)


def likely_loss(draft: DictDraft, fit: Fit) -> str:
    """Why left-over keys should not be given up, or nothing."""
    assert draft.model
    causes = (cause for recognise in _RECOGNISERS for cause in recognise(draft, fit, draft.model))
    if final := next((cause for cause in causes if cause.is_final), None):
        return final.advice
    if fit.missing and (proposal := propose(draft, fit)).rule_file:
        return f"{proposal.advice[0]} Without {spell(strict=False)}, the refusal has the rules."
    return ""


def _without(fit: Fit, keys: Collection[str]) -> Fit:
    keys = set(keys)
    return replace(
        fit,
        missing=[key for key in fit.missing if key not in keys],
        unexpected=[key for key in fit.unexpected if key not in keys],
        mismatched={key: how for key, how in fit.mismatched.items() if key not in keys},
    )


def _waivers(
    draft: DictDraft, fit: Fit, model: ModelSpec, causes: list[Cause], is_alone: bool
) -> Iterator[str]:
    """`fit` has only the keys that have no home."""
    if not fit.filled:
        return
    if options := _giving_up(draft, fit, model):
        yield (
            f"If that difference is meant, {options} loads the rest."
            if is_alone
            else f"For the keys that have no counterpart, add {options} if that is meant."
        )
    head = [key for cause in causes for key in cause.head]
    if head and (options := _giving_up(draft, fit, model, head)):
        yield f"If an untrained head is meant, {options} loads the rest."


def _giving_up(draft: DictDraft, fit: Fit, model: ModelSpec, more: Collection[str] = ()) -> str:
    both = [*fit.mismatched, *more]
    dropped = hints.to_drop([*fit.unexpected, *both], draft)
    missing = hints.covering([*fit.missing, *both], model.entries)
    if dropped is None or missing is None or not (dropped or missing):
        return ""
    return spell(**{name: keys for name, keys in (("drop", dropped), ("allow_missing", missing)) if keys})
