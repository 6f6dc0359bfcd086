"""The public calls: `check_zoo`, `list_zoo` and `init_zoo`."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY
from pathlib import Path

from ckptcompat.api.signatures import public
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.groups import OverwriteOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.files import atomic
from ckptcompat.formats import file_names
from ckptcompat.zoo import outputs
from ckptcompat.zoo.manifest.reading import read_zoo
from ckptcompat.zoo.options import ModelChoice, ZooOptions
from ckptcompat.zoo.results import ModelResult, ZooReport
from ckptcompat.zoo.running.probing import obstacles_to_auto
from ckptcompat.zoo.running.run import run_zoo


class CheckZooCall(ZooOptions, kw_only=False):
    source: PathName
    _: KW_ONLY
    on_result: Callable[[ModelResult, int], object] | None = None


class ListZooCall(ModelChoice, kw_only=False):
    source: PathName


class InitZooCall(OverwriteOptions, kw_only=False):
    folder: PathName
    manifest: PathName


@public(CheckZooCall)
def check_zoo(call: CheckZooCall) -> ZooReport:
    """Check the models that the manifest `source` lists, or the checkpoints below that folder.

    `devices`, `require_gpus`, `timeout` and `memory` replace the manifest's values. `on_result` is given
    each result as it comes, and the total.

    `record` pins each model that passes and has no reference, in a folder beside the manifest that later runs
    read. Only with `overwrite` does it replace a pin.

    A model that fails, hangs or crashes is a row of the report. Exceptions are for mistakes in the manifest
    or the arguments, which are raised before any work starts, and for reports that cannot be written.
    """
    return run_zoo(_path(call.source), call, call.on_result)


@public(ListZooCall)
def list_zoo(call: ListZooCall) -> list[str]:
    """Name the models that `check_zoo` would check. It raises the same errors, and runs nothing."""
    options = ZooOptions(**call.values_of(ModelChoice))
    return [entry.name for entry in read_zoo(_path(call.source), options).chosen]


@public(InitZooCall)
def init_zoo(call: InitZooCall) -> list[str]:
    """Write a `manifest` of the checkpoints below `folder`, with their hashes, and return their names.

    Those that say what their model is get `factory = "auto"`. Of the others only the file is checked.
    """
    folder, manifest = _path(call.folder), _path(call.manifest)
    file_names.check_output_file(call.manifest)
    if not folder.is_dir():
        next_step = "A new manifest lists the checkpoints below one."
        raise UsageError("this is not a folder", next_step, file=str(folder))
    entries = read_zoo(folder, ZooOptions()).chosen
    outputs.check_reports([manifest], folder, entries)
    outputs.check_new_manifest(manifest, call.overwrite)
    with atomic.as_write_error(manifest):  # Looking for the models needs temporary files.
        obstacles = obstacles_to_auto(entries)
    outputs.write_starting_manifest(manifest, entries, obstacles)
    return [entry.name for entry in entries]


def _path(value: object) -> Path:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise UsageError(f"expected a path, not {value!r}", "Give a string or a Path.")
    return Path(value)
