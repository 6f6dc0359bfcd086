from typing import Annotated

import typer

import ckptcompat
from ckptcompat.cli import content_views, views
from ckptcompat.cli.output import Output

app = typer.Typer(
    help="Open old PyTorch checkpoints without running their code, migrate them, and verify the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODEL_HELP = "The target model: package.module:factory or path/to/file.py:factory."

Select = Annotated[
    str | None, typer.Option(metavar="KEY", help="The dotted path of the state dict, if several fit.")
]
Apply = Annotated[
    list[str] | None, typer.Option(metavar="RULE[:LAYER]", help="Apply a rule that would be left undecided.")
]
SkipRule = Annotated[list[str] | None, typer.Option("--skip-rule", metavar="RULE", help="Turn a rule off.")]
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
All = Annotated[bool, typer.Option("--all", help="List every entry, without grouping.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"ckptcompat {ckptcompat.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def migrate(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The checkpoint. It is never changed.")],
    to: Annotated[
        str, typer.Option(metavar="RELEASE", help="A release (1.13, 2.0.1) or a series (2.x).")
    ] = "2.x",
    destination: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="By default old.migrated.pth; x.safetensors picks that format.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")] = False,
    model: Annotated[str | None, typer.Option(metavar="SPEC", help=_MODEL_HELP)] = None,
    select: Select = None,
    apply: Apply = None,
    skip_rules: SkipRule = None,
    extract: Annotated[bool, typer.Option("--extract", help="Write only the selected weights.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Cast the weights: float16, bfloat16, float32 or float64."),
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Split a .safetensors output into shards, such as 5GB.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the changes and write nothing.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit 1 if it needs migrating.")
    ] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Keep the output only if it verifies.")] = False,
    inputs: Inputs = None,
    reference: Reference = None,
    rtol: Rtol = None,
    atol: Atol = None,
    as_json: Json = False,
) -> None:
    """Rewrite a checkpoint for a PyTorch release and, if given, a model."""
    output = Output("migrate", as_json)
    with output.working("Migrating") as progress:
        report = ckptcompat.migrate(
            source,
            destination,
            to=to,
            model=model,
            select=select,
            overwrite=force,
            dry_run=dry_run or check,
            extract=extract,
            dtype=dtype,
            max_shard_size=max_shard_size,
            apply=apply or (),
            skip_rules=skip_rules or (),
            verify=verify,
            inputs=inputs or None,
            reference=reference,
            rtol=rtol,
            atol=atol,
            progress=progress,
        )
    output.finish(report.to_dict(), views.migration(report), int(check and report.needs_migration))


@app.command()
def verify(
    model: Annotated[str, typer.Option(metavar="SPEC", help=_MODEL_HELP)],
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
        )
    output.finish(report.to_dict(), views.verification(report), report.exit_code)


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The checkpoint: a file or a folder.")],
    check_data: Annotated[
        bool, typer.Option("--check-data", help="Read every tensor, for CRCs and NaN.")
    ] = False,
    show_all: All = False,
    show_source: Annotated[bool, typer.Option("--source", help="Print the embedded source code.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint holds, what code it names, and what migrate would do."""
    output = Output("inspect", as_json)
    with output.working("Reading") as progress:
        report = ckptcompat.inspect(source, check_data=check_data, progress=progress)
    output.finish(report.to_dict(), content_views.inspection(report, show_all, show_source), report.exit_code)


@app.command()
def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    select: Annotated[str | None, typer.Option(metavar="KEY", help="Compare only this state dict.")] = None,
    show_all: All = False,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints key by key. Exits with 1 if they differ."""
    output = Output("diff", as_json)
    with output.working("Comparing") as progress:
        report = ckptcompat.diff(first, second, select=select, progress=progress)
    output.finish(report.to_dict(), content_views.difference(report, show_all), int(not report.is_same))


@app.command()
def rules(
    rule_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The rule to explain.")] = None,
    as_json: Json = False,
) -> None:
    """List the rules, or explain one."""
    output = Output("rules", as_json)
    with output.working("Reading the rules"):
        found = ckptcompat.rules(rule_id)
    lines = views.rule_list(found) if rule_id is None else views.rule(found[0])
    output.finish({"rules": [info.to_dict() for info in found]}, lines, 0)
