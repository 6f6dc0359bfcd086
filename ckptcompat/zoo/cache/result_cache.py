"""Keeps the results of models that passed.

The key holds what is known beforehand: the entry and the machine. The record holds what the check turned
out to read, and serves only while all of that is unchanged. A record that cannot be read is a miss.
"""

import json
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.core.reports import Change, Check, Finding, Grade, LayerComparison, Verdict
from ckptcompat.files.digests import digest
from ckptcompat.verification.check_table import LEVELS
from ckptcompat.verification.gpus.troubles import is_trouble
from ckptcompat.zoo.cache import machine
from ckptcompat.zoo.cache.fingerprints import fingerprint_of
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.preflight import matching
from ckptcompat.zoo.results import ModelResult

FORMAT = 1

_KEPT_SECONDS = 30 * 24 * 3600


class ResultCache:
    """For one run. `check_stop` raises if the run is to end, since hashing may take minutes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.machine = folder / f"results-{FORMAT}", machine.fingerprint()
        self._fingerprints: dict[str, str] = {}
        with suppress(OSError):
            for path in self.folder.glob("*.json"):
                if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                    path.unlink()

    def slot(self, entry: Entry, check_stop: Callable[[], object]) -> Path:
        declared = [path for pattern in entry.depends for path in matching(entry.folder, pattern)]
        # A config that appears changes the model as much as one that is edited.
        contents = [(path, fingerprint_of(f"file:{path}", check_stop)) for path in declared + entry.configs]
        return self.folder / f"{digest((self.machine, vars(entry), contents))}.json"

    def get(self, slot: Path, check_stop: Callable[[], object]) -> ModelResult | None:
        try:
            record = json.loads(slot.read_bytes())
            if record["format"] != FORMAT or record["digest"] != digest([record["read"], record["result"]]):
                return None
            for dependency, fingerprint in record["read"].items():
                if dependency not in self._fingerprints:
                    self._fingerprints[dependency] = fingerprint_of(dependency, check_stop)
                if self._fingerprints[dependency] != fingerprint:
                    return None
            result = _restored(record["result"])
        except (AttributeError, LookupError, OSError, TypeError, ValueError):
            return None
        with suppress(OSError):
            slot.touch()
        return replace(result, cached=True)

    def put(self, slot: Path, result: ModelResult, read: dict[str, str]) -> str:
        """Keep a result, or say why not. A failure may be bad luck, and a trouble of the machine may pass."""
        if result.exit_code:
            return "it did not pass"
        if any(map(is_trouble, result.findings)):
            return "it met a trouble of the machine"
        stored = result.to_dict()
        record = {"format": FORMAT, "read": read, "result": stored, "digest": digest([read, stored])}
        staged = slot.with_name(f"{secrets.token_hex(8)}.json")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            staged.write_text(json.dumps(record))
            staged.replace(slot)
        except OSError as error:  # A read-only or full cache only costs time.
            return f"{self.folder} cannot be written: {error.strerror or error}"
        return ""


def _restored(values: dict[str, Any]) -> ModelResult:
    def finding(names: list[str], severity: str, **rest: Any) -> Finding:
        return Finding(names=tuple(names), severity=Verdict(severity), **rest)

    def change(keys: list[str], grade: str, applied: bool, **rest: Any) -> Change:
        return Change(keys=tuple(keys), grade=Grade(grade), **rest)

    def layer(**fields: Any) -> LayerComparison:
        unbounded: dict[str, Any] = {name: math.inf for name, value in fields.items() if value is None}
        return LayerComparison(**fields | unbounded)

    if [level["name"] for level in values["levels"]] != list(LEVELS):
        raise ValueError
    return ModelResult(
        values["name"],
        values["checkpoint"],
        values["factory"],
        levels=tuple(Check(**level) for level in values["levels"]),
        findings=tuple(finding(**item) for item in values["findings"]),
        changes=tuple(change(**item) for item in values["changes"]),
        layers=tuple(layer(**item) for item in values["layers"]),
        devices=tuple(values["devices"]),
        output=values["output"],
        seconds=values["seconds"],
        libraries=dict(values["libraries"]),
    )
