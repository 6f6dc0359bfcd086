"""Decides which models of a run are held to a pin or get one, and says so where one goes without."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckptcompat.core.errors import WriteError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import literal
from ckptcompat.core.reports import Finding, Grade, Verdict
from ckptcompat.core.text import size
from ckptcompat.engine import steps
from ckptcompat.engine.rules.loading import builtin_rules
from ckptcompat.files import atomic
from ckptcompat.models.sources.factory import AUTO
from ckptcompat.verification.input_grammar import form_of, split_keyword
from ckptcompat.zoo.cache.fingerprints import fingerprint_of
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.reading import Zoo
from ckptcompat.zoo.options import ZooOptions
from ckptcompat.zoo.pins.folder import PinFolder
from ckptcompat.zoo.results import ModelResult, Pin

# GitHub warns of a larger file, and refuses one of twice the size.
_LARGE_BYTES = 50 * 2**20
_MOST_NAMED = 3


def held_to(entry: Entry, reference: str) -> Entry:
    """The entry as it is checked against a recording, which brings the input along."""
    return replace(entry, factory=entry.factory or AUTO, reference=reference, inputs=None)


def not_pinned(cause: str, fix: str) -> Finding:
    fix = f"{fix} To check it without a reference, give it `pin = false`."
    return Finding("not-pinned", (), cause, Verdict.INCONCLUSIVE, fix=fix.strip())


class Pinning:
    """The pins of one run. Only the process that started the run writes them, also for a cluster."""

    def __init__(self, source: Path, zoo: Zoo, options: ZooOptions) -> None:
        self.folder, self.overwrite = PinFolder(source), options.overwrite
        self.leftovers = self.folder.leftovers(zoo.pinned_names)
        wanting = [entry.name for entry in zoo.chosen if entry.wants_pin]
        self.found = {name: pin for name in wanting if (pin := self.folder.find(name))}
        self.to_record = {
            name for name in wanting if options.record and (options.overwrite or name not in self.found)
        }
        for name in self.to_record:
            atomic.check_destination(self.folder.file_of(name), overwrite=True)

    def checked_as(self, entry: Entry) -> Entry:
        pin = self.pin_of(entry)
        return held_to(entry, pin.reference) if pin else entry

    def pin_of(self, entry: Entry) -> Pin | None:
        return None if entry.name in self.to_record else self.found.get(entry.name)

    def settled(self, entry: Entry, result: ModelResult, recording: bytes | None) -> ModelResult:
        """Keep the recording, if there is one, and add to the result what there is to say of its pin."""
        if recording is not None:
            pin = Pin("", len(recording), True, result.libraries, result.revision, _inputs_of(entry))
            try:
                result = replace(result, pin=self.folder.keep(entry.name, recording, pin, self.overwrite))
            except WriteError as error:
                message = f"its reference could not be written to {error.file}: {error.cause}"
                failure = Finding("write-failed", (), message, fix=error.next_step)
                return replace(result, findings=(*result.findings, failure))
        else:
            result = replace(result, pin=self.pin_of(entry))
        own = (
            finding
            for finding in result.findings
            if not (result.pin and _is_beside_the_point(finding, result))
        )
        return replace(result, findings=(*own, *self._findings(entry, result)))

    def _findings(self, entry: Entry, result: ModelResult) -> Iterator[Finding]:
        if not (pin := result.pin):
            if entry.wants_pin and not result.exit_code:  # A failure is loud enough, and may be a known one.
                yield self._missing(entry)
            elif entry.name in self.to_record and not any(f.kind == "not-pinned" for f in result.findings):
                outcome = "its old pin stays" if entry.name in self.found else "it has no pin"
                yield Finding("not-pinned", (), f"it did not pass, so {outcome}", Verdict.WARN)
        elif pin.inputs not in (None, inputs := _inputs_of(entry)):
            then, now = (", ".join(texts or ()) or "none" for texts in (pin.inputs, inputs))
            message = (
                f"it ran on the input of its pin, for which the manifest gave {then}; it now gives {now}"
            )
            fix = f"Delete {pin.reference}, and record it anew with {spell(record=True)}."
            yield Finding("outdated-pin", (), message, Verdict.WARN, fix=fix)
        elif pin.is_new and pin.size > _LARGE_BYTES:
            message = f"its reference takes {size(pin.size)}, since it holds every output whole"
            fix = f"Keep {self.folder.path.name} in Git LFS, or record anew with smaller `inputs`."
            yield Finding("large-pin", (), message, Verdict.WARN, fix=fix)

    def _missing(self, entry: Entry) -> Finding:
        place, fix = self.folder.path.name, f"Record one with {spell(record=True)}."
        if self.folder.has_lost(entry.name):
            cause = f"its reference {place}/{self.folder.file_of(entry.name).name} is gone"
            return not_pinned(cause, "Restore it, and see that git does not ignore *.npz.")
        if not self.folder.path.is_dir():
            return not_pinned(f"there is no folder {place}", f"If it was recorded, commit that. {fix}")
        if names := [name for name in self.leftovers.values() if name][:_MOST_NAMED]:
            choices = " or ".join(f"`name = {literal(name)}`" for name in names)
            fix = f"If it was renamed, or its address changed, hold it to its old pin with {choices}. {fix}"
        return not_pinned(f"{place} has no reference for it, so nothing checks what it computes", fix)


def _is_beside_the_point(finding: Finding, result: ModelResult) -> bool:
    """Whether it is about changes that need no proof, are a library's, or have their own warning."""
    proved = {c.rule for c in result.changes if c.grade is Grade.EXACT and c.rule in builtin_rules().by_id()}
    return finding.kind == "migrated-reference" and set(finding.names) <= proved | {
        steps.IDLE.id,
        *steps.LIBRARY_IDS,
    }


def _inputs_of(entry: Entry) -> tuple[str, ...]:
    """The manifest's `inputs` as texts, which also change with the contents of a file of arrays."""
    if isinstance(entry.inputs, dict):
        return tuple(f"{key}={json.dumps(value, default=str)}" for key, value in sorted(entry.inputs.items()))

    def described(text: str) -> str:
        if form_of(value := split_keyword(text)[1]) in ("array file", "arguments file"):
            return f"{text} (SHA-256 {fingerprint_of(f'file:{entry.folder / value}')[:12]})"
        return text

    return tuple(map(described, entry.inputs or ()))
