"""Holds a model to its reference, and says where and why it departs from it."""

from itertools import combinations

from packaging.version import Version

from ckptcompat.core.options import spell
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.closeness import Comparison
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import raised
from ckptcompat.verification.reference.comparison import ReferenceComparer, ReferenceRun
from ckptcompat.verification.reference.known_changes import KNOWN_CHANGES, ChangesMet
from ckptcompat.verification.reference.layers import label
from ckptcompat.verification.report_builder import ReportBuilder

# Every combination of them is run.
_MOST_CHANGES = 4
_SHOWN = 3
# Relative to the largest value.
_PLAIN_ERROR = 1e-2
# An output that is truly zero, as the mean after a LayerNorm, may be this far off.
_ROUNDING = 1e-7


def check(tested: ModelUnderTest, report: ReportBuilder, _: object) -> None:
    """Compare the outputs, the gradients and each layer with the recorded ones."""
    assert tested.reference is not None
    run, recorded = ReferenceComparer(tested).run(), list(tested.reference.outputs)
    report.layers = run.layers
    if lost := tested.reference.lost:
        message = f"the reference was recorded without the pickled model's {summarize_keys(lost)}"
        fix = "Unless they are caches, give the model tensors of these names and shapes. Then record again."
        report.warn("lost-attribute", lost, message, fix=fix)
    if run.error:
        tested.note_error(run.error)
        report.add(
            "reference", raised("a pass on the reference's input", run.error, "model-error", "backward")
        )
    elif recorded == ["output"] and len(run.unrecorded) > 1:
        message = f"the reference holds one output and the model gives {len(run.unrecorded)}"
        fix = f"Name the recorded array after its place, such as {run.unrecorded[0]}."
        report.undecided("reference", "several-outputs", run.unrecorded, message, fix=fix)
    elif not run.matches:
        _report_mismatch(tested, run, report)
    else:
        _warn_if_weak(tested, run, recorded, report)
        unrecorded = f"; not recorded: {summarize_keys(run.unrecorded)}" if run.unrecorded else ""
        report.passed("reference", _summary(run.comparisons) + unrecorded)


def _warn_if_weak(
    tested: ModelUnderTest, run: ReferenceRun, recorded: list[str], report: ReportBuilder
) -> None:
    """Warn of a match that shows little: the output is tiny, or so saturated that it hides the layers."""
    outputs, call = {name: run.comparisons[name] for name in recorded}, tested.call
    # A tolerance that the user chose, or that half precision needs, is meant to hide as much.
    plain = max(_PLAIN_ERROR, 10 * max(comparison.rtol for comparison in outputs.values()))
    tiny = [name for name, c in outputs.items() if c.relative_error > plain and c.error > _ROUNDING]
    apart = [row.name for row in run.layers if not row.matches and row.relative_error > plain]
    if all(comparison.is_vacuous for comparison in outputs.values()):
        message = "the recorded output is so small that zeros would match it"
        report.warn("weak-reference", recorded, message, fix=f"Lower {spell('atol')}.")
    elif call.atol is not None:
        return
    elif tiny:
        worst = max(outputs[name].relative_error for name in tiny)
        message = f"{summarize_keys(tiny)} differs by {worst:.0%}, and matches only because it is so small"
        report.warn("weak-reference", tiny, message, fix=f"Lower {spell('atol')}.")
    elif apart:
        message = f"the output matches, although layers plainly differ, first {label(apart[0])}"
        fix = "Unless you changed that layer, record scores before softmax or argmax, or another input."
        report.warn("weak-reference", dict.fromkeys(filter(None, apart)), message, fix=fix)


def explain_error(tested: ModelUnderTest) -> str:
    """The fix for a model that raises on its reference's input, if a known change is the cause."""
    causes, is_whole = _causes(tested, ReferenceComparer(tested).run())
    return " ".join(f"Since PyTorch {c.release}, {c.summary}. {c.fix}" for c in causes) if is_whole else ""


def _report_mismatch(tested: ModelUnderTest, run: ReferenceRun, report: ReportBuilder) -> None:
    differing = {name: comparison for name, comparison in run.comparisons.items() if not comparison.matches}
    first, (causes, is_whole) = run.first, _causes(tested, run)
    sentences, names = [f"against the reference, {_summary(differing)}"], [first.layer if first else ""]
    if first:
        sentences.append(f"The first difference is {first.description}")
    elif run.layers:
        sentences.append("The output of every layer matches")
    for change, (layer, _) in causes.items():
        where = f"{change.name}, in {label(layer)}"
        sentences.append(f"Since PyTorch {change.release}, {change.summary} ({where})")
        names += layer, change.name
    if causes:
        effect = "the model matches" if is_whole else "that difference goes, but a later one stays"
        sentences.append(f"With the old behaviour {effect}")
        fix = " ".join(change.fix for change in causes)
    elif run.layers:
        fix = "No known change of PyTorch explains it. Compare the code and the weights with the original's."
    else:
        fix = "No known change of PyTorch explains it. With `ckptcompat record` the layer is named."
    names = [*dict.fromkeys(filter(None, names)), *differing]
    location = next((line for _, line in causes.values()), None)
    report.failed("reference", "reference-mismatch", names, ". ".join(sentences), location=location, fix=fix)


def _summary(comparisons: dict[str, Comparison]) -> str:
    ranked = sorted(comparisons, key=lambda name: (not name.startswith("output"), -comparisons[name].error))
    shown = "; ".join(f"{name} {comparisons[name].summary}" for name in ranked[:_SHOWN])
    return shown + (f"; and {len(ranked) - _SHOWN} more" if ranked[_SHOWN:] else "")


def _causes(tested: ModelUnderTest, failed: ReferenceRun) -> tuple[ChangesMet, bool]:
    """The fewest known changes that explain the mismatch, and whether they explain all of it."""
    recorded = tested.reference and tested.reference.release
    possible = [change for change in KNOWN_CHANGES if not recorded or recorded < Version(change.release)]
    met = list(ReferenceComparer(tested, possible).run().met)[:_MOST_CHANGES] if possible else []
    partial: ChangesMet = {}
    reached = failed.first.position if failed.first else None
    for size in range(1, len(met) + 1):
        for changes in combinations(met, size):
            run = ReferenceComparer(tested, changes).run()
            if run.matches:
                return run.met, True
            if reached is not None and run.first and run.first.position > reached:
                partial, reached = run.met, run.first.position
    return partial, False
