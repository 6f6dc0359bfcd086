"""What a verification looks like as text."""

from collections.abc import Iterator, Sequence

from ckptcompat.cli.lines import Line
from ckptcompat.cli.views.migrate_views import COLOURS, INDENT, change_list, file_summary, graded
from ckptcompat.core.options import spell
from ckptcompat.core.reports import (
    REPLICATION_CHECKS,
    Finding,
    LayerComparison,
    RecordingReport,
    VerificationReport,
)
from ckptcompat.core.text import count, shortened, summarize_keys

# The rows shown before the first layer that differs, and from it on.
_LAYERS_BEFORE, _LAYERS_AFTER = 4, 8


def verification(report: VerificationReport) -> Iterator[Line]:
    if migrated := report.migration:
        yield from file_summary(migrated)
        yield Line()
        if migrated.changes:
            yield from change_list("Migrated in memory; the file is unchanged", migrated.changes)
        else:
            yield Line("The weights load without migration.")
        yield Line()
    yield from checks(report)


def checks(report: VerificationReport) -> Iterator[Line]:
    yield Line(f"Checks with {report.model}", "bold")
    for check in report.checks:
        yield graded(check.status, f"{check.name}: {check.detail}")
    yield from _worked_out(report.inputs, report.batch_dim)
    yield from _layers(report.layers)
    yield from _findings("Findings", [x for x in report.findings if x.check not in REPLICATION_CHECKS])
    yield from _findings(
        "Findings in the model's code under replication",
        [finding for finding in report.findings if finding.check in REPLICATION_CHECKS],
    )
    yield Line()
    is_compared = any(check.name == "reference" and check.status != "not run" for check in report.checks)
    proviso = "" if is_compared or report.checkpoint_verdict in (None, "fail") else " (without a reference)"
    answers = {
        f"Is the checkpoint right for this model?{proviso}": report.checkpoint_verdict,
        "Does the model's code survive replication?": report.replication_verdict,
    }
    yield from (graded(answer or "not run", question) for question, answer in answers.items())
    yield Line(f"Verdict: {report.verdict}", f"bold {COLOURS[report.verdict]}")


def _worked_out(inputs: Sequence[str], batch_dim: int | None = None) -> Iterator[Line]:
    if inputs:
        options = spell(inputs=list(inputs), **({"batch_dim": batch_dim} if batch_dim else {}))
        yield from (
            Line(),
            Line("No input was given, so this one was worked out", "bold"),
            Line(label=f"  {options}"),
        )


def _findings(heading: str, findings: Sequence[Finding]) -> Iterator[Line]:
    if findings:
        yield from (Line(), Line(heading, "bold"))
    for finding in findings:
        yield graded(finding.severity, f"{finding.kind}: {finding.message}")
        if finding.location:
            yield Line(f"at {finding.location}", "cyan", INDENT)
        yield from (Line(step, "dim", INDENT) for step in finding.fix.splitlines())


def _layers(layers: Sequence[LayerComparison]) -> Iterator[Line]:
    first = next((index for index, layer in enumerate(layers) if not layer.matches), None)
    if first is None:
        return
    start, end = max(first - _LAYERS_BEFORE, 0), first + _LAYERS_AFTER
    names = [shortened(f"{layer.name or 'the model'} ({layer.type})") for layer in layers[start:end]]
    yield Line()
    yield Line("Error by layer (largest, and relative to the largest value)", "bold")
    if start:
        yield Line(f"{count(start, 'earlier layer')} within tolerance", "dim", INDENT)
    for name, layer in zip(names, layers[start:end], strict=True):
        word, colour = ("matches", "green") if layer.matches else ("differs", "red")
        row = f"{name:<{max(map(len, names))}}  {layer.error:7.1e}  {layer.relative_error:7.1e}"
        yield Line(row, label=f"  {word}".ljust(len(INDENT)), label_style=colour)
    if layers[end:]:
        yield Line(f"{len(layers) - end:,} more, which --json lists", "dim", INDENT)


def recording(report: RecordingReport) -> Iterator[Line]:
    weights = f"{report.selected} in {report.source}" if report.selected else report.source
    yield Line(f"{report.model} with {weights or 'the weights that it is built with'}", "bold")
    yield Line(f"ran under PyTorch {report.torch} and Python {report.python}", label="  ")
    yield from (Line(text, label="  ") for text in filter(None, [report.built]))
    yield from (Line(doubt, "yellow", "  ") for doubt in report.doubts)
    gradients = count(report.parameter_gradients, "parameter gradient")
    yield Line(
        f"{summarize_keys(report.arrays)}; {count(report.layers, 'layer output')}; {gradients}", label="  "
    )
    if lost := summarize_keys(report.lost_attributes):
        yield Line(f"without the pickled model's {lost}, which the model has no place for", "yellow", "  ")
    if rules := ", ".join(report.migrated):
        yield Line(f"after {rules}, so this reference cannot show those changes to be right", "yellow", "  ")
    elif report.source:
        yield Line("with the weights as they were saved: no rule or option changed them", label="  ")
    yield from _worked_out(report.inputs)
    yield Line()
    yield Line(f"Wrote {report.destination}. Pass it to verify as --reference.", "bold green")
