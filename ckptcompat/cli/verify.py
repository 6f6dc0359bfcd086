"""The command `verify`."""

from typing import Annotated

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

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="SHAPE", help="A random input, such as 5x3x8x8 or 5x12:int64; one per argument."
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
    devices: Annotated[
        str, typer.Option(metavar="D", help="auto or cpu; both run on the CPU alone.")
    ] = "auto",
    apply: Apply = None,
    skip_rules: SkipRule = None,
    rules: Rules = None,
    rename: Renames = None,
    drop: Drop = None,
    allow_missing: AllowMissing = None,
    as_json: Json = False,
) -> None:
    """Load a checkpoint into a model, migrating it in memory, and run it forward and backward."""
    output = Output("verify", as_json)
    with output.working("Verifying"):
        report = ckptcompat.verify(
            model,
            source,
            select=select,
            inputs=inputs or None,
            reference=reference,
            devices=devices,
            rtol=rtol,
            atol=atol,
            apply=apply or (),
            skip_rules=skip_rules or (),
            rules=rules or (),
            rename=rename or (),
            drop=drop or (),
            allow_missing=allow_missing or (),
        )
    output.finish(report.to_dict(), verify_views.verification(report), report.exit_code)
