"""The command `record`."""

from collections.abc import Iterator
from typing import Annotated

import typer

import ckptcompat
from ckptcompat.cli.lines import Line
from ckptcompat.cli.options import Json, Select
from ckptcompat.cli.output import Output
from ckptcompat.cli.verify import Inputs, ModelArgs, Timeout, parse_model_args
from ckptcompat.model_reports import RecordingReport
from ckptcompat.text import count, summarize_keys
from ckptcompat.verification.request import DEFAULT_TIMEOUT


def record(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The original checkpoint.")],
    model: Annotated[
        str,
        typer.Option(metavar="SPEC", help="The original model: package.module:factory or file.py:factory."),
    ],
    destination: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.npz", help="The reference to write.")
    ],
    python: Annotated[
        str | None,
        typer.Option(
            metavar="OLD_PYTHON", help="An interpreter that has the old torch; by default this one."
        ),
    ] = None,
    inputs: Inputs = None,
    select: Select = None,
    model_args: ModelArgs = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Run a model under its old PyTorch, and store what each layer computes, for verify --reference."""
    output = Output("record", as_json)
    with output.working("Recording"):
        report = ckptcompat.record(
            model,
            source,
            destination,
            inputs=inputs or None,
            python=python,
            select=select,
            model_args=parse_model_args(model_args),
            overwrite=force,
            timeout=timeout,
        )
    output.finish(report, _view(report), 0)


def _view(report: RecordingReport) -> Iterator[Line]:
    weights = f"{report.selected} in {report.source}" if report.selected else report.source
    yield Line(f"{report.model} with {weights}", "bold")
    yield Line(f"ran under PyTorch {report.torch} and Python {report.python}", label="  ")
    gradients = count(report.parameter_gradients, "parameter gradient")
    yield Line(
        f"{summarize_keys(report.arrays)}; {count(report.layers, 'layer output')}; {gradients}", label="  "
    )
    yield Line()
    yield Line(f"Wrote {report.destination}. Pass it to verify as --reference.", "bold green")
