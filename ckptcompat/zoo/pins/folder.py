"""Keeps a zoo's pins beside its manifest. docs/reference/stored-formats.md describes the folder.

Each model has files of its own, so shards can record side by side, and branches merge.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.files import atomic
from ckptcompat.files.checked_file import checked_file
from ckptcompat.zoo.cache.fingerprints import fingerprint_of
from ckptcompat.zoo.manifest.pin_places import file_name, folder_of, is_pin
from ckptcompat.zoo.results import Pin

FORMAT = 1


class PinFolder:
    def __init__(self, source: Path) -> None:
        self.path = folder_of(source)

    def find(self, name: str) -> Pin | None:
        if not (file := self.file_of(name)).is_file():
            return None
        pin, note = Pin(self._location(file), file.stat().st_size), _read_note(file)
        if note.get("sha256") == fingerprint_of(f"file:{file}"):  # Or else it describes another recording.
            with suppress(AttributeError, LookupError, TypeError):
                libraries = {str(library): str(version) for library, version in note["libraries"].items()}
                revision, inputs = note["revision"] and str(note["revision"]), tuple(map(str, note["inputs"]))
                return replace(pin, libraries=libraries, revision=revision, inputs=inputs)
        return pin

    def has_lost(self, name: str) -> bool:
        """Whether only the note is left of a pin."""
        file = self.file_of(name)
        return file.with_suffix(".json").exists() and not file.exists()

    def keep(self, name: str, recording: bytes, pin: Pin, overwrite: bool) -> Pin:
        """Write a new pin, whose place is not yet filled in."""
        assert pin.inputs is not None
        file = self.file_of(name)
        with atomic.staging(file) as staging:
            with checked_file(staging / file.name) as staged:
                staged.write(recording)
            atomic.publish([staging / file.name], self.path, overwrite, superseded=[])
        note = {
            "format": FORMAT,
            "name": name,
            "sha256": hashlib.sha256(recording).hexdigest(),
            "inputs": pin.inputs,
            "revision": pin.revision,
            "libraries": pin.libraries,
        }
        atomic.write_text(file.with_suffix(".json"), json.dumps(note, indent=2) + "\n", overwrite=True)
        return replace(pin, reference=self._location(file))

    def leftovers(self, names: Iterable[str]) -> dict[str, str]:
        """For each pin that none of these models has: its place, and the name that it was recorded for."""
        used = {self.file_of(name) for name in names}
        files = {path.with_suffix(".npz") for path in self.path.glob("*") if is_pin(path)} - used
        return {
            self._location(file if file.exists() else file.with_suffix(".json")): str(
                _read_note(file).get("name", "")
            )
            for file in sorted(files)
        }

    def file_of(self, name: str) -> Path:
        return self.path / file_name(name)

    def _location(self, file: Path) -> str:
        return f"{self.path.name}/{file.name}"


def _read_note(file: Path) -> dict[str, Any]:
    """A reference holds a model to its outputs without the note, which only explains."""
    with suppress(LookupError, OSError, RecursionError, TypeError, ValueError):
        if (note := json.loads(file.with_suffix(".json").read_bytes()))["format"] == FORMAT:
            return dict(note)
    return {}
