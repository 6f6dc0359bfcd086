"""The files that a run writes: reports, the migrated zoo and manifests. Each is checked before the work."""

import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from ckptcompat.core.errors import UsageError, WriteError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.text import is_remote, printable
from ckptcompat.files import atomic
from ckptcompat.formats import file_names
from ckptcompat.models.sources.factory import AUTO, Spec
from ckptcompat.zoo.cache.fingerprints import fingerprint_of
from ckptcompat.zoo.manifest import reading
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.keys import SHARED
from ckptcompat.zoo.pins.pinning import held_to
from ckptcompat.zoo.reporting.levels import MODEL_NOT_WRITTEN
from ckptcompat.zoo.results import ModelResult

MIGRATED_MANIFEST = "zoo.toml"

_COMMENT_WIDTH = 100
_STARTING_ADVICE = """\
# `ckptcompat zoo` checks these models, and can pin what they compute.
# What several of them share can go in a table [defaults].
"""
_FILE_ONLY_ADVICE = "# If it has no model to run, add pin = false.\n"


def check_reports(paths: Sequence[Path], source: Path, entries: Sequence[Entry]) -> None:
    """Refuse report paths that would replace an input or cannot be written."""
    taken = {os.path.realpath(path) for path in (source, *_inputs(entries))}
    for path in paths:
        if os.path.realpath(path) in taken:
            cause = "this would replace an input, or another report"
            raise UsageError(cause, "Name another file.", file=str(path))
        taken.add(os.path.realpath(path))
    for path in paths:
        with atomic.as_write_error(path):
            if path.is_dir():
                raise WriteError("this is a folder", "Name a file to write.", file=str(path))
            _require_writable(path)


def _require_writable(path: Path) -> None:
    """It makes no folder, which a run that is refused later would leave behind."""
    if not os.access(path if path.exists() else atomic.nearest_folder(path.parent), os.W_OK):
        raise WriteError("cannot write here", "Check the path and its permissions.", file=str(path))


def write(path: Path, text: str) -> None:
    """Write a baseline or a manifest atomically. A link to it stays a link."""
    atomic.write_text(path.resolve(), text, overwrite=True)


def write_report(path: Path, text: str) -> None:
    """Write straight into the file, which may be a pipe or belong to a CI runner."""
    with atomic.making_folder(path.parent), atomic.as_write_error(path):
        path.write_bytes(text.encode(errors="backslashreplace"))


def plan_migrated(folder: Path, source: Path, entries: Sequence[Entry], overwrite: bool) -> dict[str, Path]:
    """By model, the path of its migrated file less the suffix."""
    root = folder.resolve()
    if inside := [path for path in (source, *_inputs(entries)) if path.resolve().is_relative_to(root)]:
        cause = f"the output folder holds {inside[0]}, which is an input"
        raise UsageError(cause, "Name another folder.", file=str(folder))
    stems = {entry.name: _stem(entry.name) for entry in entries}
    claimed: dict[str, str] = {}
    for name in stems:
        # Such as a.pt and a.pth, which differ only in what `_stem` cuts off.
        while claimed.setdefault(stems[name].casefold(), name) != name:
            stems[name] += "_"
    with atomic.as_write_error(folder):
        _require_writable(atomic.nearest_folder(folder))
        is_taken = folder.exists() and any(folder.iterdir())
    if is_taken and not overwrite:
        next_step = f"Replace its files with {spell(overwrite=True)}, or name another folder."
        raise WriteError("the output folder is not empty", next_step, file=str(folder))
    return {name: root / stem for name, stem in stems.items()}


def write_migrated_manifest(folder: Path, entries: Sequence[Entry], results: Sequence[ModelResult]) -> None:
    root, tables = folder.resolve(), []
    for entry, result in zip(entries, results, strict=True):
        if result.destination:
            table = _file_table(entry.name, Path(result.destination), root)
            if not any(f.kind == MODEL_NOT_WRITTEN for f in (*result.findings, *result.accepted)):
                table |= _moved_settings(held_to(entry, result.pin.reference) if result.pin else entry, root)
            tables.append(table)
    if tables or folder.exists():  # A run that migrated nothing makes no folder.
        write(folder / MIGRATED_MANIFEST, _manifest_text(tables))


def check_new_manifest(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        next_step = f"Replace it with {spell(overwrite=True)}, or name another file."
        raise WriteError("the manifest already exists", next_step, file=str(path))


def write_starting_manifest(path: Path, entries: Sequence[Entry], obstacles: Sequence[str]) -> None:
    """`obstacles` has for each entry why `auto` cannot run it, or nothing."""
    root, text = path.absolute().parent.resolve(), f"{_STARTING_ADVICE}\n{_manifest_text([])}"
    for entry, obstacle in zip(entries, obstacles, strict=True):
        table = _file_table(entry.name, entry.folder / entry.checkpoint, root)
        text += _table_text(table if obstacle else table | {"factory": AUTO})
        if obstacle:
            lines = textwrap.wrap(printable(f"Only the file is checked: {obstacle}"), _COMMENT_WIDTH)
            text += "".join(f"# {line}\n" for line in lines) + _FILE_ONLY_ADVICE
    write(path, text)


def _inputs(entries: Sequence[Entry]) -> Iterable[Path]:
    for entry in entries:
        code = None if entry.factory == AUTO else Spec.split(entry.factory or "").module
        for name in (entry.checkpoint, entry.reference, code, *entry.rules):
            if name and not is_remote(name):
                yield entry.folder / name


def _stem(name: str) -> str:
    bare = file_names.without_suffixes(name)
    parts = (re.sub(r"[^\w.+ -]", "_", part).strip(". ")[:60] for part in bare.split("/"))
    return "/".join(filter(None, parts)) or "model"


def _relative(path: Path, root: Path) -> str:
    try:
        return Path(os.path.relpath(path, root)).as_posix()
    except ValueError:  # On another drive.
        return path.as_posix()


def _file_table(name: str, path: Path, root: Path) -> dict[str, Any]:
    table = {"name": name, "checkpoint": _relative(path, root)}
    return table | {"sha256": fingerprint_of(f"file:{path}")} if path.is_file() else table


def _moved_settings(entry: Entry, root: Path) -> dict[str, Any]:
    """What still holds for the migrated file. Its rules and renames have done their work."""

    def moved(text: str) -> str:
        found = re.fullmatch(r"(\w+=)?(.+?)(:[A-Za-z_][\w.]*)?", text)
        assert found is not None
        keyword, place, function = found.groups("")
        for file in (place, f"{place}.py") if function else (place,):
            if os.path.isfile(entry.folder / file):  # noqa: PTH113 - it never raises.
                return keyword + _relative(entry.folder / file, root) + function
        return text

    spent = {*RuleOptions.declared(), "depends", "download_timeout", "pin"} - {"skip_rules", "allow_missing"}
    if entry.reference is None:
        spent |= {"rtol", "atol"}
    if entry.factory is None:
        spent |= {"batch_dim", "devices", "require_gpus"}
    values = {name: getattr(entry, name) for name in SHARED if name not in spent}
    for key in ("factory", "reference", "loss", "inputs"):
        if isinstance(value := values[key], str | list):
            values[key] = moved(value) if isinstance(value, str) else list(map(moved, value))
    values["classes"] = tuple(map(moved, entry.classes))
    return {name: value for name, value in values.items() if value not in (SHARED[name].default, {})}


def _manifest_text(tables: list[dict[str, Any]]) -> str:
    return f"format = {reading.FORMAT}\n" + "".join(map(_table_text, tables))


def _table_text(table: dict[str, Any]) -> str:
    """A table at a time, since tomli-w would put short ones into one inline array."""
    return "\n[[model]]\n" + re.sub(r"(?m)^\[(?=\w)", "[model.", tomli_w.dumps(table))
