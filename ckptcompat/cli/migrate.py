"""The command `migrate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.batch import names_many
from ckptcompat.cli import batch_views, verify_views, views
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
from ckptcompat.cli.verify import (
    Atol,
    BatchDim,
    Inputs,
    Loss,
    ModelArgs,
    Reference,
    Rtol,
    Timeout,
    parse_model_args,
)
from ckptcompat.verification.request import DEFAULT_TIMEOUT


def migrate(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SRC...", help="A checkpoint, several, or a folder of them."),
    ],
    to: Annotated[
        str, typer.Option(metavar="RELEASE", help="A release (1.13, 2.0.1) or a series (2.x).")
    ] = "2.x",
    destination: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="By default old.migrated.pth; x.safetensors picks that format. For many, a folder.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")] = False,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Replace the input, and keep it as old.pth.bak.")
    ] = False,
    model: Annotated[str | None, typer.Option(metavar="SPEC", help=MODEL_HELP)] = None,
    model_args: ModelArgs = None,
    select: Select = None,
    apply: Apply = None,
    skip_rules: SkipRule = None,
    rules: Rules = None,
    rename: Renames = None,
    drop: Drop = None,
    allow_missing: AllowMissing = None,
    form: Annotated[
        str | None,
        typer.Option(
            metavar="FORM", help="Without a model, make weight norm and its kin hook, parametrized or plain."
        ),
    ] = None,
    propose: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="If keys are left over, write a rule file that may pair them."),
    ] = None,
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
    batch_dim: BatchDim = 0,
    loss: Loss = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    rtol: Rtol = None,
    atol: Atol = None,
    as_json: Json = False,
) -> None:
    """Rewrite a checkpoint for a PyTorch release and, if given, a model."""
    output = Output("migrate", as_json)
    options: dict[str, Any] = {
        "to": to,
        "model": model,
        "select": select,
        "overwrite": force,
        "in_place": in_place,
        "dry_run": dry_run or check,
        "extract": extract,
        "dtype": dtype,
        "max_shard_size": max_shard_size,
        "apply": apply or (),
        "skip_rules": skip_rules or (),
        "rules": rules or (),
        "rename": rename or (),
        "drop": drop or (),
        "allow_missing": allow_missing or (),
        "form": form,
        "verify": verify,
        "inputs": inputs or None,
        "reference": reference,
        "batch_dim": batch_dim,
        "loss": loss,
        "timeout": timeout,
        "rtol": rtol,
        "atol": atol,
    }
    if verify:
        from ckptcompat.verification.processes.launching import share_torch

        share_torch()
    with output.working("Migrating") as progress, _saving_proposal(propose):
        options |= {"model_args": parse_model_args(model_args), "progress": progress}
        is_batch = names_many(sources, destination)
        if is_batch and propose:
            raise ckptcompat.UsageError("--propose is for a single checkpoint", "Name one of them.")
        report = (
            ckptcompat.migrate_all(sources, destination, **options)
            if is_batch
            else ckptcompat.migrate(sources[0], destination, **options)
        )
    exit_code = int(check and report.needs_migration)
    if isinstance(report, ckptcompat.BatchReport):
        output.finish(report, batch_views.batch(report), report.exit_code or exit_code)
    checks = list(verify_views.checks(report.verification)) if report.verification else []
    output.finish(report, views.migration(report, checks), exit_code)


@contextmanager
def _saving_proposal(path: str | None) -> Iterator[None]:
    try:
        yield
    except ckptcompat.IncompatibleError as error:
        if path and error.proposal:
            try:
                with Path(path).open("x", encoding="utf-8") as file:
                    file.write(error.proposal)
                outcome = f"Wrote that guess to {path}. Check it, and then add --rules {path}."
            except OSError as problem:
                outcome = f"Could not write that guess to {path}: {problem.strerror}. Name a new file."
            error.next_step = "\n".join([*error.next_step.splitlines()[:-1], outcome])
        raise
