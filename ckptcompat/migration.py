"""`migrate`: from one file to another. Without a model it never imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from packaging.version import Version

from ckptcompat import verification
from ckptcompat.engine import releases
from ckptcompat.engine.options import Options
from ckptcompat.engine.selection import Select
from ckptcompat.errors import UsageError, VerificationError
from ckptcompat.formats import Progress, atomic, write_checkpoint
from ckptcompat.pipeline import Source, open_source
from ckptcompat.reports import MigrationReport

if TYPE_CHECKING:
    from torch import nn

_FIRST_ZIP_RELEASE = Version("1.6")


def migrate(
    source: Source,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: str = "2.x",
    model: nn.Module | str | Callable[[], nn.Module] | None = None,
    select: Select | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    apply: Iterable[str] = (),
    skip_rules: Iterable[str] = (),
    verify: bool = False,
    inputs: Any = None,
    reference: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Progress | None = None,
) -> MigrationReport:
    """Write `source` as a file that default `torch.load` accepts, fit for the release `to` and for `model`.

    `old.pth` becomes `old.migrated.pth` unless `destination` is given. The output appears whole or not
    at all. With `verify`, `model` must be a factory, and the written file has to pass `ckptcompat.verify`
    with `inputs` or `reference` before it takes its name. `progress` gets the bytes done and in all.
    """
    options = Options.parse(_writable_release(to), apply, skip_rules)
    _check_verify_arguments(verify, dry_run, model, inputs, reference)
    with open_source(source, for_writing=True) as opened:
        output = None if dry_run else _destination(source, destination, overwrite)
        instance = None if model is None else _instance(model)
        plan, report = opened.plan(options, instance, select)
        if instance is not None and plan.fit:
            from ckptcompat.live.tensors import Materializer
            from ckptcompat.live.values import check_values

            check_values(plan.fit.matched, instance, lambda tensor: Materializer().tensor(tensor), "")
        del instance  # Verifying builds its own.
        if output is None:
            return report

        with atomic.staged(output, overwrite) as temporary:
            write_checkpoint(temporary, plan.root, plan.provenance.encode(), progress)
            if verify and model is not None and plan.selected:
                result = verification.verify(
                    model,
                    temporary,
                    select=plan.selected.path,
                    inputs=inputs,
                    reference=reference,
                    skip_rules=options.skipped,
                    rtol=rtol,
                    atol=atol,
                )
                report = replace(report, verification=replace(result, migration=None))
                if result.exit_code:
                    outcome = "failed verification" if result.exit_code == 1 else "could not be verified"
                    reasons = "; ".join(finding.message for finding in result.findings)
                    raise VerificationError(
                        f"it {outcome}: {reasons}", "Nothing was written.", report.verification
                    )
        return replace(report, destination=str(output))


def _writable_release(to: str) -> Version:
    release = releases.resolve(to)
    if release < _FIRST_ZIP_RELEASE:
        raise UsageError(
            f"--to {to}: PyTorch before 1.6 needs the legacy container, which ckptcompat does not write",
            "Give 1.6 or later. Or pass the result of ckptcompat.load(to=...) to "
            "torch.save(_use_new_zipfile_serialization=False).",
        )
    return release


def _check_verify_arguments(verify: bool, dry_run: bool, model: Any, inputs: Any, reference: Any) -> None:
    if not verify:
        if inputs is not None or reference is not None:
            raise UsageError("--input and --reference are only used by --verify", "Add --verify.")
    elif model is None:
        raise UsageError("--verify needs a model to run", "Add --model.")
    elif dry_run:
        raise UsageError("--verify checks the written file", "To write nothing, use `ckptcompat verify`.")


def _instance(model: nn.Module | str | Callable[[], nn.Module]) -> nn.Module:
    from torch import nn

    from ckptcompat.live.models import build

    return model if isinstance(model, nn.Module) else build(model)


def _destination(source: Source, destination: str | os.PathLike[str] | None, overwrite: bool) -> Path:
    if destination is not None:
        path = Path(destination)
    elif isinstance(source, str | os.PathLike):
        given = Path(source)
        path = given.with_name(f"{given.stem}.migrated{given.suffix}")
    else:
        raise UsageError("there is no path to name the output after", "Give a destination.")
    if path.suffix.lower() == ".safetensors":
        raise UsageError("ckptcompat does not write safetensors", "Name an output that ends in .pth or .pt.")
    if _is_same_file(source, path):
        raise UsageError("the output would replace the input", "Name another output with -o.")
    atomic.check_destination(path, overwrite)
    return path


def _is_same_file(source: Source, path: Path) -> bool:
    with suppress(AttributeError, OSError):
        is_path = isinstance(source, str | os.PathLike)
        stat = Path(cast("str", source)).stat() if is_path else os.fstat(cast("IO[bytes]", source).fileno())
        return os.path.samestat(stat, path.stat())
    return False
