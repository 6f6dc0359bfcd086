"""The options of one run over a zoo. Those of each model are the fields of `manifest.entries.Entry`."""

from pathlib import Path
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import kinds, spell
from ckptcompat.core.options.declaration import Options
from ckptcompat.formats import file_names

WHICH, HOW, VERDICT, WRITES, CACHE = "Which models", "How they run", "What fails", "What is written", "Cache"
LEAST_MEMORY = 10**6


class _OutputFile(kinds.LocalPath):
    """Checked as it is given, since a Path has lost its last slash."""

    def check(self, value: Any) -> Path | None:
        if path := super().check(value):
            file_names.check_output_file(value)
        return path


class _OutputFolder(kinds.LocalPath):
    metavar = "FOLDER"

    def check(self, value: Any) -> Path | None:
        if path := super().check(value):
            file_names.check_output_folder(value)
        return path


class ModelChoice(Options):
    only: kinds.Texts = kinds.Texts(
        "Only names that contain this, or match it as a glob.", "-k", metavar="TEXT", heading=WHICH
    )
    shard: kinds.Text = kinds.Text("Only the I-th of N parts, from 1.", metavar="I/N", heading=WHICH)


class Overrides(Options):
    """Each replaces the manifest's value for every model."""

    devices: kinds.OptionalDevices = kinds.OptionalDevices("auto, cpu, sim:N or cuda:0,cuda:1.", heading=HOW)
    require_gpus: kinds.OptionalWhole = kinds.OptionalWhole("Insist on N real GPUs.", heading=HOW)
    timeout: kinds.Seconds = kinds.Seconds("Each model's time limit.", heading=HOW)
    memory: kinds.Size = kinds.Size(
        "Each model's memory limit, such as 8GB.", least=LEAST_MEMORY, heading=HOW
    )


class Reports(Options):
    """Each is named after the module of `reporting.documents` that writes it."""

    junit: _OutputFile = _OutputFile("JUnit XML, a test case per model.", heading=WRITES)
    markdown: _OutputFile = _OutputFile("A summary for pull requests.", heading=WRITES)
    html: _OutputFile = _OutputFile("A self-contained page.", heading=WRITES)


class CacheOptions(Options):
    """All that a worker needs to know of the run."""

    cache: kinds.Flag = kinds.Flag(
        "Turn the cache of results off to check every model again.", "--no-cache", default=True, heading=CACHE
    )
    cache_dir: kinds.LocalPath = kinds.LocalPath(
        "For results and downloads; by default ~/.cache/ckptcompat.", metavar="FOLDER", heading=CACHE
    )
    offline: kinds.Flag = kinds.Flag("Use only files that were downloaded before.", heading=CACHE)


class ZooOptions(CacheOptions, Reports, Overrides, ModelChoice):
    jobs: kinds.OptionalWhole = kinds.OptionalWhole(
        "How many models at a time.", "--jobs", "-j", least=1, heading=HOW
    )
    scheduler: kinds.Text = kinds.Text("Run on this Dask cluster.", metavar="ADDRESS", heading=HOW)
    output: _OutputFolder = _OutputFolder(
        "The migrated zoo, with its manifest.", "--output", "-o", heading=WRITES
    )
    record: kinds.Flag = kinds.Flag(
        "Pin each model that passes and has no reference: record one, beside the manifest.", heading=WRITES
    )
    overwrite: kinds.Flag = kinds.Flag(
        "Let the migrated zoo, a new manifest or new pins replace files.", "--force", heading=WRITES
    )
    fail_on_migration: kinds.Flag = kinds.Flag("Fail a checkpoint that needs migrating.", heading=VERDICT)
    baseline: _OutputFile = _OutputFile("Excuse the failures listed here.", heading=VERDICT)
    update_baseline: kinds.Flag = kinds.Flag("Write today's failures to the baseline.", heading=VERDICT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.update_baseline and not self.baseline:
            raise UsageError(f"{spell('update_baseline')} needs a file to write", f"Add {spell('baseline')}.")
        if self.record and self.output and self.overwrite:
            cause = f"{spell(overwrite=True)} would replace both the pins and the migrated zoo"
            raise UsageError(cause, f"Give {spell(record=True)} and {spell('output')} a run each.")
