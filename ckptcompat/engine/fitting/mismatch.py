"""Says in a few words why a state dict does not fit, and what would make it."""

import re
from collections.abc import Iterable

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import layer_of, layers_above, layers_holding
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.proposal import propose

_MOST_PATTERNS = 4
_BLOCK = re.compile(r"(.+)\.\d+")
_CHECK = "Check that the model is built with the arguments that the checkpoint was trained with."


def mismatch_error(closest: DictDraft, fit: Fit, tried: int) -> IncompatibleError:
    """The refusal for the closest of the state dicts that were tried."""
    name, model = closest.name, closest.model
    assert model is not None
    if tried > 1:
        headline = f"none of its {tried} state dicts fits the model. The closest is {name!r}"
    else:
        headline = f"{repr(name) if name else 'it'} does not fit the model"
    findings = fit.findings()
    summary = _summary(closest, fit, model)
    cause = "\n  ".join([f"{headline}: {summary}".rstrip(), *(finding.message for finding in findings)])

    questions = [change for change in closest.changes if not change.applied]
    findings += [Finding("undecided-change", change.keys, str(change)) for change in questions]
    steps = [str(change) for change in questions]
    proposal = propose(closest, fit)
    steps = [*steps, *proposal.advice] or [_CHECK, *_waivers(closest, fit, model)]
    return IncompatibleError(cause, "\n".join(steps), findings, proposal.rule_file)


def _summary(closest: DictDraft, fit: Fit, model: ModelSpec) -> str:
    if not fit.overlap:
        return "none of its tensors would be loaded"
    if fit.mismatched:
        return "" if fit.missing or fit.unexpected else _sizes(closest, fit, model)
    return _depths(fit, closest.entries, model)


def _sizes(closest: DictDraft, fit: Fit, model: ModelSpec) -> str:
    differences: set[tuple[int, int]] = set()
    axes = set()
    for key in fit.mismatched:
        value, shape = closest.entries[key], model.entries[key].shape or ()
        if not isinstance(value, Tensor) or len(value.shape) != len(shape):
            return ""
        for axis, lengths in enumerate(zip(value.shape, shape, strict=True)):
            if lengths[0] != lengths[1]:
                differences.add(lengths)
                axes.add(axis)
    if len(differences) != 1:
        return ""
    ((saved, built),) = differences
    layers = {layer_of(key).partition(".parametrizations.")[0] for key in fit.mismatched}
    last = next((key for key, entry in reversed(list(model.entries.items())) if entry.is_parameter), "")
    if axes == {0} and any("Embedding" in model.layer(layer).classes for layer in layers):
        return f"only the number of embeddings differs: {saved} against {built}"
    if axes == {0} and len(layers) == 1 and last in fit.mismatched and fit.matched:
        return f"only the classifier differs: {saved} against {built} classes"
    return f"only one size differs: {saved} in the file against {built} in the model"


def _depths(fit: Fit, entries: Iterable[str], model: ModelSpec) -> str:
    """Say so if one side merely has more of the same numbered blocks."""
    if fit.missing and fit.unexpected:
        return ""
    odd = fit.missing or fit.unexpected
    stacks = (found[1] for key in odd[:1] for x in layers_above(key) if (found := _BLOCK.fullmatch(x)))
    for stack in stacks:
        saved, built = (_indices(stack, keys) for keys in (entries, model.entries))
        extra = saved ^ built
        if saved and built and all(_indices(stack, [key]) & extra for key in odd):
            return f"only the depth differs: {len(saved)} against {len(built)} of {stack}.*"
    return ""


def _indices(stack: str, keys: Iterable[str]) -> set[str]:
    return {key[len(stack) + 1 :].partition(".")[0] for key in keys if key.startswith(f"{stack}.")}


def _waivers(closest: DictDraft, fit: Fit, model: ModelSpec) -> list[str]:
    dropped = _covering([*fit.unexpected, *fit.mismatched], closest.entries)
    missing = _covering([*fit.missing, *fit.mismatched], model.entries)
    if not fit.filled or max(len(dropped), len(missing)) > _MOST_PATTERNS:
        return []
    waivers = {name: keys for name, keys in (("drop", dropped), ("allow_missing", missing)) if keys}
    return [f"If that difference is meant, {spell(**waivers)} loads the rest."]


def _covering(keys: list[str], everything: Iterable[str]) -> list[str]:
    """The fewest layers and keys that cover exactly these keys."""
    needed = layers_holding(set(everything).difference(keys))
    outermost = ([key, *(x for x in layers_above(key) if x and x not in needed)][-1] for key in keys)
    return list(dict.fromkeys(outermost))
