"""Hands a model, its weights and its input to an old interpreter, which records a reference."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.environment import outside_run
from ckptcompat.core.errors import IncompatibleError, RecordingError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import RecordOptions
from ckptcompat.core.parts import find_parts
from ckptcompat.core.recorded import RecordedModel, name_of
from ckptcompat.core.selection import choice, locate
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.tree import Select
from ckptcompat.files import atomic
from ckptcompat.models.sources.factory import checked_spec
from ckptcompat.tensors.bridge import Materializer
from ckptcompat.verification.inputs import RandomTensor, read_inputs
from ckptcompat.verification.reference.portable.tracing import to_array
from ckptcompat.workers.jobs import describe_status
from ckptcompat.workers.launching import end

_PACKAGE = "_ckptcompat_recorder"
_SCRIPT = f"""
import os, sys
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from {_PACKAGE}.main import main
main(sys.path[0])
"""
_ERRORS = {"usage": UsageError, "incompatible": IncompatibleError, "run": RecordingError}


class RecordJob:
    """What the old interpreter is given: JSON and plain arrays."""

    def __init__(self, factory: str, model_args: Mapping[str, Any], inputs: Any) -> None:
        folder = checked_spec(factory, "factory").folder
        self.arrays: dict[str, Any] = {}
        self.shapes: list[tuple[str, dict[str, Any]]] = []
        self.fields: dict[str, Any] = {"model": factory, "folder": str(folder)}
        self.fields["model_args"] = self._outline(model_args, "model_args")
        if self.arrays:
            next_step = "Give it numbers, text, lists and dicts."
            raise UsageError("the factory's arguments hold a tensor", next_step)
        with torch.random.fork_rng(devices=[]):
            arguments = read_inputs(inputs)
        outlines = arguments.map_values(lambda path, value: self._outline(value, path))
        self.fields |= {"args": {"tuple": outlines.args}, "kwargs": {"dict": list(outlines.kwargs.items())}}
        self.fields |= {"shapes": self.shapes, "given": list(self.arrays)}

    def add_weights(self, checkpoint: Checkpoint, select: Select | None) -> None:
        """Add every state dict that could be meant, since only the old model can tell which fits."""
        root = checkpoint.root
        contents, reader = find_parts(root), Materializer()
        entries, obstacles = [], []
        for path, node in contents.state_dicts if select is None else [locate(root, select, contents)]:
            state = reader.tree(node)
            if odd := [key for key, value in state.items() if not _is_plain(value)]:
                obstacles += odd
                continue
            tensors = [(key, self._add(f"weight.{len(self.arrays)}", value)) for key, value in state.items()]
            metadata = getattr(state, "_metadata", None)
            versions = metadata and list(metadata.items())
            entries.append(
                {"path": dotted(path), "choice": choice(path), "tensors": tensors, "metadata": versions}
                | self._attributes(checkpoint.recorded.get(id(node)), reader)
            )
        if not entries:
            cause = "it holds no state dict"
            if obstacles:
                cause = f"only dense tensors can be handed over, unlike {summarize_keys(obstacles)}"
            raise IncompatibleError(cause, "Write the reference in the old environment, with numpy.savez.")
        self.fields["state_dicts"] = entries

    def record(self, path: Path, options: RecordOptions, source_name: str) -> dict[str, Any]:
        """Run the job and write its reference to `path`. Returns the recorder's fields of the report."""
        with atomic.staging(path) as staging, tempfile.TemporaryDirectory(prefix="ckptcompat-") as name:
            folder = Path(name).resolve()
            (folder / "job.json").write_text(json.dumps(self.fields, default=str, skipkeys=True))
            np.savez(folder / "job.npz", **self.arrays)
            result = _run_recorder(options.python, folder, options.timeout)
            if "error" in result:
                kind, cause, next_step = result["error"]
                error = _ERRORS[kind](cause, next_step)
                error.file = source_name if kind == "incompatible" else None
                raise error
            staged = Path(shutil.move(folder / "reference.npz", staging / path.name))
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
            atomic.publish([staged], path.parent, options.overwrite, [])
        return result | {
            "arrays": tuple(result["arrays"]),
            "lost_attributes": tuple(result["lost_attributes"]),
        }

    def _attributes(self, saved: RecordedModel | None, reader: Materializer) -> dict[str, Any]:
        """The plain tensors of a pickled model, and the names of those that cannot be handed over."""
        if saved is None:
            return {"attributes": None, "lost": []}
        items = []
        lost: list[str] = []
        for path, layer in saved.layers().items():
            lost += (name_of(path, (name,)) for name in layer.unsearched)
            for steps, value in layer.tensors.items():
                if value.is_alias:
                    continue
                if not _is_plain(tensor := reader.tensor(value.tensor)):
                    lost.append(name_of(path, steps))
                    continue
                array = self._add(f"attribute.{len(self.arrays)}", tensor)
                place = {"name": name_of(path, steps), "layer": path, "steps": steps}
                items.append(place | {"array": array, "is_array": value.is_array})
        return {"attributes": items, "lost": lost}

    def _add(self, name: str, tensor: torch.Tensor) -> str:
        self.arrays[name] = to_array(tensor)
        return name

    def _outline(self, value: Any, path: str) -> dict[str, Any]:
        """Describe `value` in JSON that refers to its tensors by their paths."""
        match value:
            case RandomTensor(lengths, dtype, bounds):
                name = dtype and str(dtype).removeprefix("torch.")
                if name and not hasattr(np, name.replace("bool", "bool_")):
                    raise UsageError(f"a reference cannot hold {name}", "Record in a dtype that NumPy has.")
                self.shapes.append((path, {"lengths": lengths, "dtype": name, "bounds": bounds}))
                return {"array": path}
            case torch.Tensor() if _is_plain(value):
                return {"array": self._add(path, value)}
            case Mapping() if all(isinstance(key, str | int) for key in value):
                return {"dict": [(key, self._outline(item, f"{path}.{key}")) for key, item in value.items()]}
            case list() | tuple() if type(value) in (list, tuple):
                return {type(value).__name__: [self._outline(v, f"{path}.{i}") for i, v in enumerate(value)]}
            case None | int() | float() | str():
                return {"value": value}
        cause = f"{path} is a {type(value).__name__}, which cannot be handed to another interpreter"
        raise UsageError(cause, "Use dense tensors, numbers and text, in plain lists, tuples and dicts.")


def _run_recorder(command: Sequence[str], folder: Path, timeout: float | None) -> dict[str, Any]:
    (folder / _PACKAGE).mkdir()
    for file in resources.files("ckptcompat.verification.reference.portable").iterdir():
        if file.name.endswith(".py"):
            (folder / _PACKAGE / file.name).write_bytes(file.read_bytes())
    (folder / "record.py").write_text(_SCRIPT)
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


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_quantized or value.is_meta:
        return False
    return value.layout is torch.strided and not (value.is_floating_point() and value.element_size() == 1)
