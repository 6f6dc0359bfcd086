"""Checks every model of a zoo, each in a process of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from ckptcompat.engine.options import Names
from ckptcompat.errors import UsageError
from ckptcompat.zoo.results import ModelResult, ZooReport

PathName = str | os.PathLike[str]


def check_zoo(
    source: PathName,
    *,
    only: Names = (),
    shard: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    devices: str | None = None,
    require_gpus: int | None = None,
    timeout: float | None = None,
    memory: int | str | None = None,
    fail_on_migration: bool = False,
    output: PathName | None = None,
    overwrite: bool = False,
    baseline: PathName | None = None,
    update_baseline: bool = False,
    cache: bool = True,
    cache_dir: PathName | None = None,
    offline: bool = False,
    junit: PathName | None = None,
    markdown: PathName | None = None,
    html: PathName | None = None,
    on_result: Callable[[ModelResult, int], object] | None = None,
) -> ZooReport:
    """Check the models that a manifest lists, or the checkpoints below a folder.

    `only` holds parts of names or globs, and `shard` is `"I/N"`. `devices`, `require_gpus`, `timeout` and
    `memory` replace the manifest's values. `on_result` gets each result as it comes, and the total.

    A model that fails, hangs or crashes is a row of the report. Exceptions are for mistakes in the manifest
    or the arguments, which are raised before any work starts, and for reports that cannot be written.
    """
    from ckptcompat.zoo.manifest import read_zoo
    from ckptcompat.zoo.run import Run
    from ckptcompat.zoo.tasks import Policy

    folder = None if output is None else _path(output)
    overrides = {"devices": devices, "require_gpus": require_gpus, "timeout": timeout, "memory": memory}
    zoo = read_zoo(_path(source), _patterns(only), shard, overrides, folder)
    reports = {"junit": junit, "markdown": markdown, "html": html}
    return Run(
        _path(source),
        zoo,
        Policy(
            len(zoo.chosen), None if cache_dir is None else str(_path(cache_dir).absolute()), cache, offline
        ),
        jobs=jobs,
        scheduler=scheduler,
        fail_on_migration=fail_on_migration,
        output=folder,
        overwrite=overwrite,
        baseline=None if baseline is None else _path(baseline),
        update_baseline=update_baseline,
        reports={form: _path(path) for form, path in reports.items() if path is not None},
        on_result=on_result,
    )()


def list_zoo(source: PathName, *, only: Names = (), shard: str | None = None) -> list[str]:
    """The names of the models that `check_zoo` would check. It raises the same errors, and runs nothing."""
    from ckptcompat.zoo.manifest import read_zoo

    return [entry.name for entry in read_zoo(_path(source), _patterns(only), shard).chosen]


def init_zoo(folder: PathName, manifest: PathName, *, overwrite: bool = False) -> list[str]:
    """Write a manifest of the checkpoints below a folder, with their hashes, and return their names."""
    from ckptcompat.zoo import outputs
    from ckptcompat.zoo.manifest import read_zoo

    if not _path(folder).is_dir():
        raise UsageError("this is not a folder", "--init lists the checkpoints below one.", file=str(folder))
    entries = read_zoo(_path(folder)).chosen
    outputs.check_reports([_path(manifest)], _path(folder), entries)
    outputs.write_starting_manifest(_path(manifest), entries, overwrite)
    return [entry.name for entry in entries]


def _path(value: object) -> Path:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise UsageError(f"expected a path, not {value!r}", "Give a string or a Path.")
    return Path(value)


def _patterns(only: Names) -> list[str]:
    return [only] if isinstance(only, str) else list(map(str, only or ()))
