"""Reads a manifest, or makes do with a folder. Every mistake is found here, before any work starts."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ckptcompat.core.errors import UsageError, errors_name_file
from ckptcompat.core.options.declaration import Option, spelled_by
from ckptcompat.core.text import is_remote, shown, suggest
from ckptcompat.core.toml import Table, read_text, read_toml
from ckptcompat.formats.discovery import checkpoints_below
from ckptcompat.models.sources.factory import AUTO
from ckptcompat.zoo.manifest import keys, pin_places, preflight
from ckptcompat.zoo.manifest.entries import Entry, choose
from ckptcompat.zoo.manifest.keys import as_keys, errors_name_key
from ckptcompat.zoo.options import Overrides, ZooOptions

FORMAT = 1

_EXAMPLE = "Each model is a table that starts with the line [[model]]."
_HEADER = re.compile(r"""\s*\[+\s*["']?(\w+)["']?\s*\]""")
_NEED_A_FACTORY = (
    *("reference", "inputs", "model_args", "classes", "method"),
    *("loss", "ddp", "require_gpus", "allow_missing"),
)
# Defaults and overrides bring these to models that never run.
_IDLE_WITHOUT_A_FACTORY = "rtol", "atol", "batch_dim", "devices", "require_gpus"


@dataclass(frozen=True)
class Zoo:
    # Of all its models.
    names: list[str]
    chosen: list[Entry]
    # Of all its models that are to have a pin.
    pinned_names: list[str]


def read_zoo(source: Path, options: ZooOptions) -> Zoo:
    """Read the manifest or search the folder, and choose the models of this run."""
    overrides = {key: value for key, value in options.values_of(Overrides).items() if value is not None}
    with errors_name_file(str(source)):
        # Once a zoo has pins, a model without one is an oversight.
        implied = {"pin": True} if options.record or os.path.isdir(pin_places.folder_of(source)) else {}  # noqa: PTH112
        manifest = None if source.is_dir() else _Manifest(source, implied, overrides)
        entries = manifest.entries if manifest else _of_folder(source, implied | overrides, options.output)
        chosen = [entries[name] for name in choose(list(entries), options.only, options.shard)]
        if manifest:
            for entry in chosen:  # Only these: a shard need not have fetched the files of the others.
                with manifest.placing(manifest.numbers[entry.name], entry.name):
                    preflight.check_files(entry)
    return Zoo(list(entries), chosen, [name for name, entry in entries.items() if entry.wants_pin])


def _of_folder(folder: Path, overrides: dict[str, Any], output: Path | None) -> dict[str, Entry]:
    found = (path for path in checkpoints_below(folder, skip=output) if not pin_places.is_pin(path))
    paths = [path.relative_to(folder).as_posix() for path in found]
    if not paths:
        has_manifest = (folder / "zoo.toml").exists()
        next_step = f"Did you mean {folder / 'zoo.toml'}?" if has_manifest else "Check the path."
        raise UsageError("there is no checkpoint below this folder", next_step)
    root = folder.resolve()
    names = {root.name if path == "." else path: path for path in paths}
    return {
        name: _entry(root, {"name": name, "checkpoint": path} | overrides) for name, path in names.items()
    }


class _Manifest:
    def __init__(self, path: Path, implied: dict[str, Any], overrides: dict[str, Any]) -> None:
        self.folder, self.overrides = path.absolute().parent.resolve(), overrides
        if path.is_file() and path.stat().st_size > 50_000_000:
            raise UsageError("this is too large for a manifest", "Name a TOML file, or a folder.")
        values = read_toml(path, "manifest")
        self.lines = read_text(path, "manifest").split("\n")
        if values.get("format", FORMAT) != FORMAT:
            raise UsageError(
                f"manifest format {values['format']!r} is unknown",
                f"Write format = {FORMAT}, or upgrade ckptcompat.",
            )
        if stray := [key for key in values if key in keys.KEYS]:
            next_step = "Put it below [defaults], or below a line [[model]]."
            raise UsageError(f"the key {stray[0]!r} stands outside any table", next_step)
        Table(values, "the manifest", ("format", "defaults", "model"))
        if not (isinstance(tables := values.get("model"), list) and tables):
            raise UsageError("this manifest lists no model", _EXAMPLE)
        with self.placing(None):
            self.defaults = implied | _parsed(values.get("defaults", {}), "[defaults]", keys.SHARED)

        self.entries: dict[str, Entry] = {}
        # The table that each entry comes from.
        self.numbers: dict[str, int] = {}
        for number, table in enumerate(tables):
            with self.placing(number, table.get("name") if isinstance(table, dict) else None):
                for entry in self._expand(_parsed(table, "[[model]]", keys.KEYS)):
                    if self.entries.setdefault(entry.name, entry) is not entry:
                        cause = f"the name {entry.name!r} is taken by model {self.numbers[entry.name] + 1}"
                        raise UsageError(cause, "Give each model a name of its own.", option="name")
                    self.numbers[entry.name] = number

    @contextmanager
    def placing(self, number: int | None, name: object = None) -> Iterator[None]:
        """Give the mistakes in a table their line, and let their advice name keys."""
        try:
            with spelled_by(as_keys):
                yield
        except UsageError as error:
            key = error.option or ""
            own = ("defaults", 0) if number is None else ("model", number)
            line = self._line(*own, key) or self._line("defaults", 0, key) or self._line(*own, "")
            place = [f"line {line}"] if line else []
            if number is not None:
                place.append(f"model {name!r}" if isinstance(name, str) else f"model {number + 1}")
            cause = ": ".join(filter(None, (", ".join(place), error.cause)))
            raise UsageError(cause, error.next_step) from None

    def _line(self, table: str, number: int, key: str) -> int | None:
        """The line of a key, or else of the table's header. The parser keeps no positions."""
        current, seen = "", -1
        for index, line in enumerate(self.lines, 1):
            if header := _HEADER.match(line):
                current, seen = header[1], seen + (header[1] == table)
            is_inside = (current, seen) == (table, number)
            if is_inside and (not key or re.match(rf"""\s*["']?{re.escape(key)}["']?\s*[=.]""", line)):
                return index
        return None

    def _expand(self, own: dict[str, Any]) -> Iterator[Entry]:
        if "checkpoint" not in own:
            raise UsageError("it lacks the key 'checkpoint'", 'Add it, as in checkpoint = "weights/old.pth".')
        values = self._with_defaults(own)
        given = own["checkpoint"]
        is_glob = (
            not is_remote(given)
            and bool(set(given) & set("*?["))
            and not os.path.lexists(self.folder / given)
        )
        matches = glob.glob(given, root_dir=self.folder, recursive=True) if is_glob else [given]  # noqa: PTH207
        if not (matches := [match for match in matches if not (is_glob and pin_places.is_pin(Path(match)))]):
            raise UsageError(
                f"{given!r} matches no file", "Paths are relative to the manifest.", option="checkpoint"
            )
        if is_glob and "sha256" in own:
            raise UsageError(
                "one sha256 cannot hold for a glob", "List the files one by one.", option="sha256"
            )
        for location in sorted(match.replace(os.sep, "/") for match in matches):
            path = PurePosixPath(shown(location).split("://")[-1])
            name = own.get("name", str(path))
            if is_glob and "name" in own and not re.search(r"\{(stem|parent)\}", name):
                name = f"{name}/{path}"
            filled = {"name": name, "checkpoint": location}
            for key, text in (values | filled).items():
                if key in ("name", "reference", "factory"):
                    filled[key] = text.replace("{stem}", path.stem).replace("{parent}", str(path.parent))
            entry = _entry(self.folder, values | filled)
            preflight.check_options(entry)
            yield entry

    def _with_defaults(self, own: dict[str, Any]) -> dict[str, Any]:
        """A default gives way where it would contradict what the model itself says."""
        unused = {"inputs"} if "reference" in own else {"reference"} if "inputs" in own else set()
        is_pinned = own.get("pin", self.defaults.get("pin"))
        has_use = "reference" not in unused if "reference" in self.defaults else is_pinned
        if "reference" not in own and not has_use:
            unused |= {"rtol", "atol"}
        values = {key: value for key, value in self.defaults.items() if key not in unused} | own
        if "factory" not in values and (needy := [key for key in _NEED_A_FACTORY if key in values]):
            if not is_pinned:
                next_step = 'Add one, as in factory = "auto" or factory = "models.py:conv_net".'
                raise UsageError(f"{needy[0]!r} is of no use without a 'factory'", next_step, option=needy[0])
            values["factory"] = AUTO
        return values | self.overrides


def _parsed(values: Any, place: str, allowed: Mapping[str, Option[Any, Any]]) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise UsageError(f"{place} must be a table", _EXAMPLE)
    parsed = {}
    for key, value in values.items():
        if key not in allowed:
            advice = "It belongs to a single [[model]]." if key in keys.KEYS else suggest(key, allowed)
            raise UsageError(f"{place} has the unknown key {key!r}", advice, option=key)
        with errors_name_key(key):
            parsed[key] = allowed[key].converted(value, allowed[key].from_toml)
    return parsed


def _entry(folder: Path, values: dict[str, Any]) -> Entry:
    if "factory" not in values and not values.get("pin"):
        values = {key: value for key, value in values.items() if key not in _IDLE_WITHOUT_A_FACTORY}
    values["rules"] = [str(folder / path) for path in values.get("rules", ())]
    return Entry(folder=folder, **values)
