"""Hands a model, its weights and its input to an interpreter, which records a reference."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ckptcompat.core import releases
from ckptcompat.core.environment import outside_run
from ckptcompat.core.errors import CheckpointError, IncompatibleError, RecordingError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import current_speller
from ckptcompat.core.options.groups import RecordOptions, RuleOptions
from ckptcompat.core.reports import RecordingReport
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files import atomic
from ckptcompat.models.load import installed_release
from ckptcompat.models.sources.factory import AUTO, Factory, checked_spec, name_of
from ckptcompat.models.sources.plain_settings import Settings, Withheld
from ckptcompat.pipeline.opening import OpenCheckpoint, Source, open_source, rewound
from ckptcompat.verification import idle_keys
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.guess import Guess
from ckptcompat.verification.inputs import RandomTensor, read_inputs
from ckptcompat.verification.packing import packed
from ckptcompat.verification.reference import own_recorder
from ckptcompat.verification.reference.guessed_input import guessed_input
from ckptcompat.verification.reference.handover import Entry, Handover, is_plain, with_key_options
from ckptcompat.verification.reference.old_factory import OldFactory
from ckptcompat.workers.jobs import describe_status
from ckptcompat.workers.launching import end
from ckptcompat.workers.pickled_values import unpickled

_PACKAGE = "_ckptcompat_recorder"
_SCRIPT = f"""
import os, sys
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from {_PACKAGE}.main import main
main(sys.path[0])
"""
_OWN_SCRIPT = f"""
import os, sys
sys.path[:] = {{path!a}}
from {own_recorder.__name__} import main
main(os.path.dirname(os.path.abspath(__file__)))
"""
_ERRORS = {"usage": UsageError, "incompatible": IncompatibleError, "run": RecordingError}


class RecordJob:
    """What the interpreter is given: JSON and plain arrays, and for ckptcompat's own also the call."""

    def __init__(self, factory: Factory, source: Source | None, options: RecordOptions) -> None:
        self.options, self.is_own = options, options.python == (sys.executable,)
        if not (self.is_own or isinstance(factory, str)):
            raise UsageError("another interpreter cannot be given a function", "Name it as file.py:factory.")
        rules = options.values_of(RuleOptions)
        building = {name: getattr(options, name) for name in ("select", "model_args", "classes", "method")}
        call = VerifyCall(factory, source, **building, **rules)
        self.call, self.settings = packed(call), PlanSettings.parse(installed_release(), options)
        self.handover, self.source_name = Handover(takes_anything=self.is_own), ""
        self.shapes: list[tuple[str, dict[str, Any]]] = []
        self.fields: dict[str, Any] = {"model": name_of(factory), "state_dicts": None}
        if isinstance(factory, str) and factory != AUTO:
            checked_spec(factory, "factory")
        self.old = None if self.is_own else OldFactory(self.call)
        if self.old:
            self.fields |= {"model": self.old.spec, "layout": self.old.layout, "method": options.method}
            self.fields["model_args"] = self._outline(self.old.arguments, "model_args")
            if self.handover.arrays:
                next_step = "Give it numbers, text, lists and dicts."
                raise UsageError("the factory's arguments hold a tensor", next_step)
        if options.inputs is not None:
            self._add_inputs(options.inputs)

    def _add_inputs(self, inputs: Any) -> None:
        with torch.random.fork_rng(devices=[]):
            arguments = read_inputs(inputs)
        outlines = arguments.map_values(lambda path, value: self._outline(value, path))
        self.fields |= {"args": {"tuple": outlines.args}, "kwargs": {"dict": list(outlines.kwargs.items())}}
        self.fields |= {"shapes": self.shapes, "given": list(arguments.tensors)}

    def record(self, path: Path) -> RecordingReport:
        """Run the job and write its reference to `path`."""
        if self.call.source is None:
            atomic.check_destination(path, self.options.overwrite)
        else:
            self._add_weights(path)
        guess = Guess()
        if self.options.inputs is None:
            guess = guessed_input(self.call, self.options.timeout, is_own=self.is_own)
            self._add_inputs(guess.inputs)
            self.fields["guess"] = asdict(guess)
        with atomic.staging(path) as staging, tempfile.TemporaryDirectory(prefix="ckptcompat-") as name:
            folder = Path(name).resolve()
            self._install(folder)
            result = self._run(folder, self.fields["state_dicts"])
            if "required" in result:
                result = self._run_with_saved_arguments(folder, result)
            if "keys" in result and not self.is_own:
                result = self._run_on_changed_weights(folder, result)
            if (raised := folder / own_recorder.RAISED).exists():
                raise pickle.loads(raised.read_bytes())
            if "error" in result:
                raise self._error(*result["error"])
            staged = Path(shutil.move(folder / "reference.npz", staging / path.name))
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
            atomic.publish([staged], path.parent, self.options.overwrite, [])
        summary: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in result.items()}
        summary["inputs"] = guess.inputs or ()
        if self.old:
            summary |= {"model": self.old.name, "built": self.old.built, "doubts": tuple(self.old.doubts)}
        return RecordingReport(self.source_name, destination=os.fspath(path), **summary)

    def _opened(self) -> AbstractContextManager[OpenCheckpoint]:
        return open_source(rewound(unpickled(self.call.source)), self.call.select, as_file=True)

    def _add_weights(self, output: Path) -> None:
        with self._opened() as opened, opened.selecting(self.call.select) as select:
            if opened.files.includes(Path(os.path.realpath(output))):  # It may lead through a missing folder.
                raise UsageError("the output would replace the input", "Name another output.")
            atomic.check_destination(output, self.options.overwrite)
            self.source_name = opened.name
            self.fields["state_dicts"] = self.handover.as_saved(opened.checkpoint, select)

    def _run_with_saved_arguments(self, folder: Path, refusal: dict[str, Any]) -> dict[str, Any]:
        assert self.old is not None
        results = []
        for arguments in self.old.filled(refusal["required"], refusal["optional"]):
            self.fields["model_args"] = self._outline(arguments, "model_args")
            results.append(result := self._run(folder, self.fields["state_dicts"]))
            if "error" not in result or result["error"][0] != "usage":
                return result
        return next(iter(results), refusal)

    def _run_on_changed_weights(self, folder: Path, refusal: dict[str, Any]) -> dict[str, Any]:
        """Change as little as will make an old model take them. The rules cannot look at that model."""
        assert self.old is not None
        with torch.random.fork_rng(devices=[]):
            allowed = idle_keys.allowing(self.options, idle_keys.find(self.old.builder, self.options))
        self.settings = PlanSettings.parse(installed_release(), allowed)
        entries = with_key_options(self.fields["state_dicts"], refusal["keys"], self.settings)
        if entries and "keys" not in (result := self._run(folder, entries)):
            return result
        options = RuleOptions(**self.options.values_of(RuleOptions) | {"allow_missing": ()})
        settings = PlanSettings.parse(releases.of_version(refusal["torch"]), options)
        with self._opened() as opened:
            entries = self.handover.migrated(opened, settings, self.call.select)
        entries = with_key_options(entries, refusal["keys"], self.settings) or entries
        return self._run(folder, entries) if entries else refusal

    def _install(self, folder: Path) -> None:
        if self.is_own:
            given = current_speller(), self.call, self.handover.others
            (folder / own_recorder.CALL).write_bytes(pickle.dumps(given))
            (folder / "record.py").write_text(_OWN_SCRIPT.format(path=list(map(str, sys.path))))
            return
        (folder / _PACKAGE).mkdir()
        for file in resources.files("ckptcompat.verification.portable").iterdir():
            if file.name.endswith(".py"):
                (folder / _PACKAGE / file.name).write_bytes(file.read_bytes())
        (folder / "record.py").write_text(_SCRIPT)

    def _run(self, folder: Path, entries: list[Entry] | None) -> dict[str, Any]:
        fields = self.fields | {"state_dicts": entries, "rounded": sorted(self.handover.rounded)}
        (folder / "job.json").write_text(json.dumps(fields, default=str, skipkeys=True))
        (folder / "result.json").unlink(missing_ok=True)
        np.savez(folder / "job.npz", **self.handover.arrays)
        return _run_recorder(self.options.python, folder, self.options.timeout)

    def _error(self, kind: str, cause: str, next_step: str) -> CheckpointError:
        error: CheckpointError = _ERRORS[kind](cause, next_step)
        error.file = self.source_name if kind == "incompatible" else None
        return error

    def _outline(self, value: Any, path: str) -> dict[str, Any]:
        """Describe `value` in JSON that refers to its tensors by their paths."""
        match value:
            case RandomTensor(lengths, dtype, bounds):
                # Floats are cast to the model's dtype in any case.
                name = None if dtype is torch.bfloat16 else dtype and str(dtype).removeprefix("torch.")
                if name and not hasattr(np, name.replace("bool", "bool_")):
                    raise UsageError(f"a reference cannot hold {name}", "Record in a dtype that NumPy has.")
                self.shapes.append((path, {"lengths": lengths, "dtype": name, "bounds": bounds}))
                return {"array": path}
            case torch.Tensor() if is_plain(value):
                return {"array": self.handover.add(path, value)}
            case Withheld():
                return {"withheld": value.cause}
            case Settings():
                return {"settings": [(key, self._outline(item, path)) for key, item in dict.items(value)]}
            case Mapping() if all(isinstance(key, str | int) for key in value):
                return {"dict": [(key, self._outline(item, f"{path}.{key}")) for key, item in value.items()]}
            case list() | tuple() if type(value) in (list, tuple):
                return {type(value).__name__: [self._outline(v, f"{path}.{i}") for i, v in enumerate(value)]}
            case None | int() | float() | str():
                return {"value": value}
        cause = f"{path} is a {type(value).__name__}, which cannot be handed to another interpreter"
        raise UsageError(cause, "Use dense tensors, numbers and text, in plain lists, tuples and dicts.")


def _run_recorder(command: Sequence[str], folder: Path, timeout: float | None) -> dict[str, Any]:
    argv = [*command, str(folder / "record.py")]
    env = outside_run() | {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    try:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=2, env=env, start_new_session=True)
    except OSError as error:
        cause = f"{spell(python=command[0])} cannot be started: {error.strerror}"
        raise UsageError(cause, "Check the path.") from error
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        cause = f"the old interpreter did not finish in {timeout:g} seconds"
        raise RecordingError(cause, f"If it is only slow, raise {spell('timeout')}.") from None
    finally:
        end(process)
    if not (folder / "result.json").exists():
        cause = f"the old interpreter {describe_status(status)} without a result"
        raise RecordingError(cause, f"Check that {spell('python')} is a Python in which the model runs.")
    return dict(json.loads((folder / "result.json").read_text()))
