"""Holds a model to its reference, and says where and why it departs from it."""

from itertools import combinations

from packaging.version import Version

from ckptcompat.core.options import spell
from ckptcompat.core.text import summarize_keys
from ckptcompat.engine import steps
from ckptcompat.models.describe import state_of
from ckptcompat.models.sources.saved_arguments import parameters_of
from ckptcompat.pipeline.opening import open_source
from ckptcompat.verification.closeness import Comparison
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import raised
from ckptcompat.verification.reference import coverage
from ckptcompat.verification.reference.comparison import ReferenceComparer, ReferenceRun
from ckptcompat.verification.reference.known_changes import KNOWN_CHANGES, ChangesMet
from ckptcompat.verification.reference.layers import label
from ckptcompat.verification.reference.rounding import Allowance, rounded_weights
from ckptcompat.verification.report_builder import ReportBuilder

# Every combination of them is run.
_MOST_CHANGES = 4
_SHOWN = 3
# Relative to the largest value.
_PLAIN_ERROR = 1e-2
# An output that is truly zero, as the mean after a LayerNorm, may be this far off.
_ROUNDING = 1e-7
# Where the rounding of a file may move an output by this much of its largest value, a fault could hide.
_WIDE_ALLOWANCE = 0.1


def check(tested: ModelUnderTest, report: ReportBuilder, _: object) -> None:
    """Compare the outputs, the gradients and each layer with the recorded ones."""
    assert tested.reference is not None
    run, recorded = ReferenceComparer(tested).run(), list(tested.reference.outputs)
    allowance = None if run.matches or run.error else _rounding_allowance(tested, report)
    if allowance:
        allowed = ReferenceComparer(tested, allowance=allowance).run()
        if allowed.matches and (tested.call.rtol, tested.call.atol) != (None, None):
            _report_rounding(run, allowance, report)
            return
        run = allowed
    report.layers = run.layers
    if rules := tested.reference.migrated:
        message = f"recorded after {', '.join(rules)}, the reference cannot show those changes to be right"
        fix = "To check them too, record with code that loads the file as it is, or whose factory loads it."
        report.warn("migrated-reference", rules, message, fix=fix)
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
        _report_mismatch(tested, run, allowance, report)
    else:
        _warn_if_weak(tested, run, recorded, report)
        _warn_of_absent_arguments(tested, report)
        if allowance:
            _warn_if_coarse(run, recorded, allowance, report)
        unrecorded = f"; not recorded: {summarize_keys(run.unrecorded)}" if run.unrecorded else ""
        covered = _coverage(ReferenceComparer(tested, allowance=allowance), run, report)
        report.passed("reference", _summary(run.comparisons) + unrecorded + covered)


def _rounding_allowance(tested: ModelUnderTest, report: ReportBuilder) -> Allowance | None:
    """None unless the file is less precise than both the model and the weights that were recorded."""
    assert tested.reference is not None
    changes = report.migration.changes if report.migration else ()
    if not (casts := [change.keys for change in changes if change.rule == steps.CAST.id]):
        return None
    state = state_of(tested.fresh())
    with tested.devices.paused(), open_source(tested.source, tested.call.select) as opened:
        weights = rounded_weights(state, casts, opened.checkpoint, tested.reference.rounded)
    del state
    return ReferenceComparer(tested).measure_rounding(weights) if weights else None


def _report_rounding(run: ReferenceRun, allowance: Allowance, report: ReportBuilder) -> None:
    """The user's own tolerance is a requirement, which rounding does not excuse."""
    differing = {name: comparison for name, comparison in run.comparisons.items() if not comparison.matches}
    message = f"against the reference, {_summary(differing)}. Rounding to {allowance.dtypes} explains that"
    fix = f"Use a file of full precision, or leave out {spell('rtol')} and {spell('atol')}."
    report.failed("reference", "reference-mismatch", differing, message, fix=fix)


def _warn_of_absent_arguments(tested: ModelUnderTest, report: ReportBuilder) -> None:
    """A guess gives None for a mask if the model lets it, and then no code that uses the mask has run."""
    assert tested.reference is not None
    given = tested.reference.arguments
    if not (tested.reference.guess and any(value is None for value in given.by_name.values())):
        return
    parameters = [parameter.name for parameter in parameters_of(tested.build_blank().forward)]
    named = dict(zip(parameters, given.args, strict=False)) | given.kwargs
    if names := [name for name, value in named.items() if value is None]:
        message = (
            f"its input was worked out, and is None for {', '.join(names)}, so their use is not compared"
        )
        report.warn("weak-reference", names, message, fix=f"Record again with {spell('inputs')}.")


def _warn_if_coarse(
    run: ReferenceRun, recorded: list[str], allowance: Allowance, report: ReportBuilder
) -> None:
    if wide := {name: rtol for name in recorded if (rtol := run.comparisons[name].rtol) > _WIDE_ALLOWANCE}:
        message = (
            f"rounding to {allowance.dtypes} may move {summarize_keys(wide)} by {max(wide.values()):.0%}, "
            "so a fault of that size could hide"
        )
        report.warn("weak-reference", wide, message, fix="Also verify the file from before it was rounded.")


def _coverage(comparer: ReferenceComparer, run: ReferenceRun, report: ReportBuilder) -> str:
    """Warn of parameters that took no part, and return what the check's detail adds about them."""
    detail = ""
    if names := coverage.uncovered(run.unreached, set(run.idle), comparer.still_matches) + run.experts:
        detail = f"; not covered: {summarize_keys(names)}"
        message = (
            f"{summarize_keys(names)} took no part in the reference, which matches with other values too"
        )
        fix = "If they matter to you, also record an input or an output that uses them."
        if comparer.tested.call.source is not None:  # Otherwise there is no file to be in doubt about.
            report.warn("not-covered", names, message, fix=fix)
    largest = sorted(run.rows.items(), key=lambda item: -item[1][1])[:_SHOWN]
    rows = ", ".join(f"{read:,} of {size:,} rows of {name}" for name, (read, size) in largest)
    return detail + (f"; the input reads {rows}" if rows else "")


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
        size = next(row.relative_error for row in run.layers if row.name == apart[0])
        message = (
            f"the output matches, although layers plainly differ, first {label(apart[0])} by {size:.0%}. "
            "Its weights may be wrong"
        )
        fix = "Unless you changed that layer, record scores before softmax or argmax, or another input."
        report.warn("weak-reference", dict.fromkeys(filter(None, apart)), message, fix=fix)


def explain_error(tested: ModelUnderTest) -> str:
    """The fix for a model that raises on its reference's input, if a known change is the cause."""
    causes, is_whole = _causes(tested, ReferenceComparer(tested).run(), None)
    return " ".join(f"Since PyTorch {c.release}, {c.summary}. {c.fix}" for c in causes) if is_whole else ""


def _report_mismatch(
    tested: ModelUnderTest, run: ReferenceRun, allowance: Allowance | None, report: ReportBuilder
) -> None:
    differing = {name: comparison for name, comparison in run.comparisons.items() if not comparison.matches}
    first, (causes, is_whole) = run.first, _causes(tested, run, allowance)
    sentences, names = [f"against the reference, {_summary(differing)}"], [first.layer if first else ""]
    if allowance:
        sentences.append(f"That is more than rounding to {allowance.dtypes} explains")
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


def _causes(
    tested: ModelUnderTest, failed: ReferenceRun, allowance: Allowance | None
) -> tuple[ChangesMet, bool]:
    """The fewest known changes that explain the mismatch, and whether they explain all of it."""
    recorded = tested.reference and tested.reference.release
    possible = [change for change in KNOWN_CHANGES if not recorded or recorded < Version(change.release)]
    met = list(ReferenceComparer(tested, possible).run().met)[:_MOST_CHANGES] if possible else []
    partial: ChangesMet = {}
    reached = failed.first.position if failed.first else None
    for size in range(1, len(met) + 1):
        for changes in combinations(met, size):
            run = ReferenceComparer(tested, changes, allowance).run()
            if run.matches:
                return run.met, True
            if reached is not None and run.first and run.first.position > reached:
                partial, reached = run.met, run.first.position
    return partial, False
