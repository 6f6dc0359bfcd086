"""Puts causes, the matcher's proposal and waivers together. Nothing with a likely home is given up."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from ckptcompat.core.keys import layer_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.advice import extras, hints, quantized, shapes
from ckptcompat.engine.fitting.advice.cause import Cause
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.proposal import propose
from ckptcompat.engine.fitting.scales import scales_in

_CHECK = "Check that the model is built with the arguments that the checkpoint was trained with."
_MOST_RENAMES = 4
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
    are_waiting = scales_in({key: draft.entries[key] for key in fit.unexpected})
    for recognise in _RECOGNISERS:
        for cause in list(recognise(draft, fit, model)):
            if cause.is_final:
                return [cause.advice], None
            causes.append(cause)
            fit = _without(fit, cause.keys)
    proposal = propose(draft, fit)
    causes += shapes.rearranged(draft, fit, model)
    fit = _without(fit, {*proposal.homed, *(key for cause in causes for key in cause.keys)})
    steps = []
    if all(change.applied for change in draft.changes):  # Otherwise the answer to a question comes first.
        causes += _counterparts(draft, fit, model)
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


def _counterparts(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    """Left-over tensors and unfilled parameters of one size, which nothing else has paired.

    An embedding may have been resized as well as renamed, so there an equal width will do.
    """
    by_size: dict[int, tuple[list[str], list[str]]] = {}
    for key in fit.unexpected:
        if isinstance(value := draft.entries[key], Tensor) and (
            value.dtype.is_floating or value.dtype.is_complex
        ):
            by_size.setdefault(value.numel, ([], []))[0].append(key)
    for key in (*fit.missing, *fit.waived):
        if (expected := model.entries[key]).is_parameter and expected.shape is not None:
            by_size.setdefault(math.prod(expected.shape), ([], []))[1].append(key)
    groups = [sides for sides in by_size.values() if all(sides)]
    spare = [key for saved, built in by_size.values() if not built for key in saved]
    for key in (key for saved, built in by_size.values() if not saved for key in built):
        if shapes.is_table(key, model):
            width = (model.entries[key].shape or ())[1:]
            if alike := [x for x in spare if draft.entries[x].shape[1:] == width]:
                groups.append((alike, [key]))
    if not groups:
        return
    saved, built = ([key for sides in groups for key in sides[side]] for side in (0, 1))
    named = f"{summarize_keys(saved, 3)} may belong in {summarize_keys(built, 3)}, going by size."
    is_plain = all(hints.is_literal(key) and "=" not in key for key in (*saved, *built))
    if is_plain and len(saved) == len(set(saved)) == len(built) == len(groups) <= _MOST_RENAMES:
        step = f"If so, add {spell(rename=[f'{old}={new}' for old, new in zip(saved, built, strict=True)])}."
    else:
        step = f"If so, pair them with {spell('rename')}."
    # The rest of a layer goes where its weight goes.
    layers = {layer_of(key) for key in (*saved, *built)} - {""}
    siblings = (key for key in (*fit.unexpected, *fit.missing) if layer_of(key) in layers)
    yield Cause({*saved, *built, *siblings}, f"{named} {step}")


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
