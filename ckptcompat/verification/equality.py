"""Holds a model to its reference, and says where and why it departs from it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import combinations

import torch
from packaging.version import Version

from ckptcompat.recording.tracing import Trace, bare_names, cosine_weights
from ckptcompat.text import count, describe_exception, summarize_keys
from ckptcompat.verification import locations
from ckptcompat.verification.closeness import Comparison, compare, distant
from ckptcompat.verification.known_changes import KNOWN_CHANGES, KnownChange, OldBehaviour
from ckptcompat.verification.layers import Layers, compare_layers, label
from ckptcompat.verification.log import Log
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, weighted_sum
from ckptcompat.verification.reference import Reference, events_from, samples_from
from ckptcompat.verification.subject import Subject

_MOST_CHANGES = 4


@dataclass
class _Trial:
    """One run on the reference's input."""

    comparisons: dict[str, Comparison] = field(default_factory=dict)
    # Outputs that the reference does not hold.
    unrecorded: list[str] = field(default_factory=list)
    layers: Layers = field(default_factory=Layers)
    error: BaseException | None = None
    met: dict[KnownChange, tuple[str, str | None]] = field(default_factory=dict)

    @property
    def matches(self) -> bool:
        return not self.error and all(comparison.matches for comparison in self.comparisons.values())


def check(subject: Subject, log: Log) -> None:
    assert subject.reference is not None
    trial = _try(subject, ())
    log.layers = trial.layers.comparisons
    if trial.error:
        message = f"a pass on the reference's input raised {describe_exception(trial.error)}"
        log.failed(
            "reference", "model-error", ["backward"], message, location=locations.of_error(trial.error)
        )
    elif list(subject.reference.outputs) == ["output"] and len(trial.unrecorded) > 1:
        message = f"the reference holds one output and the model gives {len(trial.unrecorded)}"
        fix = f"Name the recorded array after its place, such as {trial.unrecorded[0]}."
        log.undecided("reference", "several-outputs", trial.unrecorded, message, fix=fix)
    elif not trial.matches:
        _report_mismatch(subject, trial, log)
    else:
        if all(trial.comparisons[name].is_vacuous for name in subject.reference.outputs):
            message = "the recorded output is so small that zeros would match it"
            log.warn("weak-reference", subject.reference.outputs, message, fix="Lower --atol.")
        detail = _summary(trial.comparisons)
        detail += f"; not recorded: {summarize_keys(trial.unrecorded)}" if trial.unrecorded else ""
        log.passed("reference", detail)


def explain_error(subject: Subject) -> str:
    """The fix for a model that raises on its reference's input, if a known change is the cause."""
    causes, is_whole = _causes(subject, _try(subject, ()))
    return " ".join(f"Since PyTorch {c.release}, {c.summary}. {c.fix}" for c in causes) if is_whole else ""


def _report_mismatch(subject: Subject, trial: _Trial, log: Log) -> None:
    differing = {name: comparison for name, comparison in trial.comparisons.items() if not comparison.matches}
    sentences, names = [f"against the reference, {_summary(differing)}"], list(differing)
    if first := trial.layers.first:
        sentences.append(f"The first difference is {first.description}")
        names = [first.layer, *names] if first.layer else names
    elif trial.layers.comparisons:
        sentences.append("The output of every layer matches")
    causes, is_whole = _causes(subject, trial)
    for change, (layer, _) in causes.items():
        sentences.append(
            f"Since PyTorch {change.release}, {change.summary} ({change.name}, in {label(layer)})"
        )
        names += [name for name in (layer, change.name) if name]
    if causes:
        effect = "the model matches" if is_whole else "that difference goes, but a later one stays"
        sentences.append(f"With the old behaviour {effect}")
    has_layers = bool(subject.reference and subject.reference.events)
    fix = " ".join(change.fix for change in causes) or (
        "No known change of PyTorch explains it. "
        + (
            "Compare that code and its weights with the original's."
            if has_layers
            else "A reference from `ckptcompat record` would name the layer."
        )
    )
    location = next((line for _, line in causes.values()), None)
    log.failed(
        "reference",
        "reference-mismatch",
        dict.fromkeys(names),
        ". ".join(sentences),
        location=location,
        fix=fix,
    )


def _summary(comparisons: dict[str, Comparison]) -> str:
    worst_first = sorted(
        comparisons, key=lambda name: (not name.startswith("output"), -comparisons[name].error)
    )
    shown = "; ".join(f"{name} {comparisons[name].summary}" for name in worst_first[:3])
    return shown + (f"; and {len(worst_first) - 3} more" if len(worst_first) > 3 else "")


def _causes(subject: Subject, failed: _Trial) -> tuple[dict[KnownChange, tuple[str, str | None]], bool]:
    """The fewest known changes that explain the mismatch, and whether they explain all of it."""
    recorded = subject.reference and subject.reference.release
    possible = [change for change in KNOWN_CHANGES if not recorded or recorded < Version(change.release)]
    met = list(_try(subject, possible).met)[:_MOST_CHANGES] if possible else []
    partial: dict[KnownChange, tuple[str, str | None]] = {}
    reached = failed.layers.first.position if failed.layers.first else None
    for size in range(1, len(met) + 1):
        for changes in combinations(met, size):
            trial = _try(subject, changes)
            if trial.matches:
                return trial.met, True
            if reached is not None and trial.layers.first and trial.layers.first.position > reached:
                partial, reached = trial.met, trial.layers.first.position
    return partial, False


def _try(subject: Subject, changes: Sequence[KnownChange]) -> _Trial:
    reference, request, trial = subject.reference, subject.request, _Trial()
    assert reference is not None
    model = subject.fresh()
    trace = Trace(model, is_sampling=bool(reference.events))
    old = OldBehaviour(changes, trace.open_layers)
    try:
        with old if changes else nullcontext():
            result = subject.forward(model, subject.arguments(model))
        events = events_from(trace.events, trace.arrays)
        trial.layers = compare_layers(events, reference.events, request.rtol, request.atol)
        outputs = _paired(result.outputs, reference)
        trial.unrecorded = [
            name for name, t in result.outputs.items() if not any(t is o for o in outputs.values())
        ]
        for name, recorded in reference.outputs.items():
            missing = Comparison(False, "is not among the model's outputs")
            trial.comparisons[name] = (
                compare(outputs[name], recorded, request.rtol, request.atol) if name in outputs else missing
            )
        if reference.input_grads:
            total = weighted_sum(outputs, lambda *_: torch.ones(()))
            gradients = result.backward(total, [model], keep=True)
            for name, recorded in reference.input_grads.items():
                actual = gradients.get(name, torch.zeros(recorded.shape))
                trial.comparisons[name.replace("input", "input_grad", 1)] = compare(
                    actual, recorded, request.rtol, request.atol
                )
        if reference.parameter_grads and trial.matches:
            trial.comparisons |= _parameter_gradients(subject, model, result, outputs, trace)
    except MODEL_ERRORS as error:
        trial.error = error
    trial.met = old.met
    return trial


def _paired(outputs: dict[str, torch.Tensor], reference: Reference) -> dict[str, torch.Tensor]:
    """By name; or by order, if a tuple has since become a dict."""
    if len(outputs) == len(reference.outputs) and not outputs.keys() & reference.outputs.keys():
        return dict(zip(reference.outputs, outputs.values(), strict=True))
    return {name: outputs[name] for name in reference.outputs if name in outputs}


def _parameter_gradients(
    subject: Subject, model: torch.nn.Module, result: Pass, outputs: dict[str, torch.Tensor], trace: Trace
) -> dict[str, Comparison]:
    """Of the parameters that still have their name and size, and still train."""
    assert subject.reference is not None
    result.backward(weighted_sum(outputs, lambda _, shape: torch.tensor(cosine_weights(shape))), [model])
    gradients = [
        (
            f"{path}.{name}".lstrip("."),
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad,
        )
        for path, layer in bare_names(model)
        for name, parameter in layer.named_parameters(recurse=False)
        if parameter.requires_grad
    ]
    actual = {
        name: s.values for name, s in samples_from(trace.sample(gradients, "input"), trace.arrays).items()
    }
    recorded = {
        name: sample.values
        for name, sample in subject.reference.parameter_grads.items()
        if name in actual and sample.values.shape == actual[name].shape
    }
    # Whoever widens the tolerance has judged the outputs, so rounding in the gradients must not fail them.
    far = distant(actual, recorded, are_gradients=True)
    far = {
        n: d
        for n, d in far.items()
        if not compare(actual[n], recorded[n], subject.request.rtol, subject.request.atol).matches
    }
    if far:
        summary = f"differs by up to {max(far.values()):.0%} for {summarize_keys(far)}"
        return {"parameter_grad": Comparison(False, summary)}
    return (
        {"parameter_grad": Comparison(True, f"matches for {count(len(recorded), 'parameter')}", error=0.0)}
        if recorded
        else {}
    )
