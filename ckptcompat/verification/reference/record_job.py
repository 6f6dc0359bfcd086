"""What the old interpreter is given: JSON and plain arrays."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.parts import find_parts
from ckptcompat.core.selection import locate
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.tree import Select
from ckptcompat.models.sources.factory import folder_of, split_spec
from ckptcompat.tensors.bridge import Materializer
from ckptcompat.verification.inputs import RandomTensor, read_inputs
from ckptcompat.verification.reference.portable.tracing import to_array


class RecordJob:
    def __init__(self, factory: str, model_args: Mapping[str, Any], inputs: Any) -> None:
        split_spec(factory, "factory")
        self.arrays: dict[str, Any] = {}
        self.shapes: list[tuple[str, dict[str, Any]]] = []
        self.fields: dict[str, Any] = {"model": factory, "folder": str(folder_of(factory))}
        self.fields["model_args"] = self._outline(model_args, "model_args")
        if self.arrays:
            raise UsageError(
                "the factory's arguments hold a tensor", "Give it numbers, text, lists and dicts."
            )
        with torch.random.fork_rng(devices=[]):
            arguments = read_inputs(inputs)
        outlines = [self._outline(value, name) for name, value in arguments.by_name.items()]
        count = len(arguments.args)
        self.fields["args"] = {"tuple": outlines[:count]}
        self.fields["kwargs"] = {"dict": list(zip(arguments.kwargs, outlines[count:], strict=True))}
        self.fields |= {"shapes": self.shapes, "given": list(self.arrays)}

    def add_weights(self, root: Any, select: Select | None) -> None:
        """Every state dict that could be meant, since only the old model can tell which fits."""
        contents, reader = find_parts(root), Materializer()
        entries, obstacles = [], []
        for path, node in contents.state_dicts if select is None else [locate(root, select, contents)]:
            state = reader.tree(node)
            if odd := [key for key, value in state.items() if not _is_plain(value)]:
                obstacles += odd
                continue
            tensors = [
                (key, self._add(f"weight.{len(self.arrays)}", tensor)) for key, tensor in state.items()
            ]
            metadata = getattr(state, "_metadata", None)
            entries.append(
                {"path": dotted(path), "tensors": tensors, "metadata": metadata and list(metadata.items())}
            )
        if not entries:
            cause = (
                f"only dense tensors can be handed over, unlike {summarize_keys(obstacles)}"
                if obstacles
                else "it holds no state dict"
            )
            raise IncompatibleError(cause, "Write the reference in the old environment, with numpy.savez.")
        self.fields |= {"state_dicts": entries, "select_option": spell("select")}

    def write(self, folder: Path) -> None:
        (folder / "job.json").write_text(json.dumps(self.fields, default=str, skipkeys=True))
        np.savez(folder / "job.npz", **self.arrays)

    def _add(self, name: str, tensor: torch.Tensor) -> str:
        self.arrays[name] = to_array(tensor)
        return name

    def _outline(self, value: Any, path: str) -> dict[str, Any]:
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
        raise UsageError(
            f"{path} is a {type(value).__name__}, which cannot be handed to another interpreter",
            "Use dense tensors, numbers and text, in plain lists, tuples and dicts.",
        )


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_quantized or value.is_meta:
        return False
    return value.layout is torch.strided and not (value.is_floating_point() and value.element_size() == 1)
