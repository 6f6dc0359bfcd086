"""The command `verify`."""

import ast
from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli import verify_views
from ckptcompat.cli.options import (
    MODEL_HELP,
    AllowMissing,
    Apply,
    Drop,
    Json,
    Renames,
    Rules,
    Select,
    SkipRule,
)
from ckptcompat.cli.output import Output
from ckptcompat.errors import UsageError
from ckptcompat.verification.request import DEFAULT_TIMEOUT

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="INPUT",
        help="An argument, such as 5x3x8x8 or mask=5x12:int64:0..1; or a file or file.py:function.",
    ),
]
Reference = Annotated[
    str | None, typer.Option(metavar="FILE.npz", help="An input, and what the original computed from it.")
]
Rtol = Annotated[
    float | None, typer.Option(help="Relative tolerance against the reference; by default per dtype.")
]
Atol = Annotated[
    float | None, typer.Option(help="Absolute tolerance against the reference; by default per dtype.")
]
Devices = Annotated[
    str, typer.Option(metavar="D", help="Where replicas run: auto, cpu (none), sim:N, or cuda:0,cuda:1.")
]
ModelArgs = Annotated[
    list[str] | None, typer.Option("--model-arg", metavar="NAME=VALUE", help="An argument for the factory.")
]
BatchDim = Annotated[int, typer.Option(metavar="N", help="The dimension that is split among replicas.")]
Loss = Annotated[
    str | None, typer.Option(metavar="SPEC", help="A function of the output; by default a random projection.")
]
Ddp = Annotated[
    int | None, typer.Option(metavar="N", help="Also train in N DistributedDataParallel processes.")
]
RequireGpus = Annotated[
    int, typer.Option(metavar="N", help="Exit 4 unless there are N real GPUs.", show_default=False)
]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="How long the model may take in all.")]


def parse_model_args(texts: list[str] | None) -> dict[str, Any]:
    """A value is a Python literal, or else text."""
    values: dict[str, Any] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (equals and name.isidentifier()):
            raise UsageError(f"--model-arg {text!r} names no argument", "Write it as num_classes=10.")
        try:
            values[name] = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
        except (SyntaxError, TypeError, ValueError):
            values[name] = value
    return values


def verify(
    model: Annotated[str, typer.Option(metavar="SPEC", help=MODEL_HELP)],
    source: Annotated[
        str | None,
        typer.Argument(metavar="[SRC]", help="The checkpoint; without it, the freshly built model."),
    ] = None,
    select: Select = None,
    inputs: Inputs = None,
    reference: Reference = None,
    rtol: Rtol = None,
    atol: Atol = None,
    devices: Devices = "auto",
    ddp: Ddp = None,
    require_gpus: RequireGpus = 0,
    model_args: ModelArgs = None,
    batch_dim: BatchDim = 0,
    loss: Loss = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    apply: Apply = None,
    skip_rules: SkipRule = None,
    rules: Rules = None,
    rename: Renames = None,
    drop: Drop = None,
    allow_missing: AllowMissing = None,
    as_json: Json = False,
) -> None:
    """Load a checkpoint into a model, migrating it in memory, and run it alone and on replicas."""
    output = Output("verify", as_json)
    with output.working("Verifying"):
        report = ckptcompat.verify(
            model,
            source,
            select=select,
            inputs=inputs or None,
            reference=reference,
            devices=devices,
            model_args=parse_model_args(model_args),
            batch_dim=batch_dim,
            loss=loss,
            ddp=ddp,
            require_gpus=require_gpus,
            timeout=timeout,
            rtol=rtol,
            atol=atol,
            apply=apply or (),
            skip_rules=skip_rules or (),
            rules=rules or (),
            rename=rename or (),
            drop=drop or (),
            allow_missing=allow_missing or (),
        )
    output.finish(report, verify_views.verification(report), report.exit_code)
