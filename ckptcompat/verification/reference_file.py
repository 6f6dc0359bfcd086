"""Reads what the original model computed. docs/reference/stored-formats.md describes the format."""

from __future__ import annotations

import json
import math
import os
import zipfile
import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import torch
from packaging.version import Version

from ckptcompat.core import releases
from ckptcompat.core.errors import UnreadableError, errors_name_file
from ckptcompat.core.text import printable
from ckptcompat.verification.arguments import ModelInput, Tensors
from ckptcompat.verification.guess import Guess
from ckptcompat.verification.portable import sampling

_FORMATS = 1, 2, 3
_HOW = "Write it with `ckptcompat record`, or with numpy.savez(path, input=..., output=...)."
_DAMAGE = AttributeError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True)
class Sample:
    """Evenly spaced values of a tensor; all of them if it is small."""

    shape: tuple[int, ...]
    values: torch.Tensor
    # Weighted sums over all of a layer's tensor, where `values` are only a part.
    sums: torch.Tensor | None = None


@dataclass(frozen=True)
class LayerEvent:
    """What one call of a layer was given, or returned."""

    layer: str
    type: str
    is_output: bool
    samples: dict[str, Sample]


@dataclass(frozen=True)
class Reference:
    """The contents of a reference file."""

    arguments: ModelInput
    outputs: Tensors
    # By the name of the input.
    input_grads: Tensors
    parameter_grads: dict[str, Sample]
    events: list[LayerEvent]
    release: Version | None
    # The plain tensors of the pickled model that the recorded run went without.
    lost: tuple[str, ...] = ()
    # Its format, which decides how tensors are sampled.
    layout: int = 1
    # The rules and options that changed the weights before they were recorded.
    migrated: tuple[str, ...] = ()
    # The checksum of each weight that was in half precision already when it was recorded.
    rounded: frozenset[int] = frozenset()
    # If nobody gave the input that was recorded.
    guess: Guess | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Reference:
        with _archive(path) as archive:
            arguments, about = _arguments(archive), _about(archive)
            if not (outputs := _family(archive, "output")):
                raise UnreadableError("this reference has no array 'output'", _HOW)
            gradients = {n.replace("_grad", "", 1): t for n, t in _family(archive, "input_grad").items()}
            if unknown := sorted(gradients.keys() - arguments.tensors.keys()):
                cause = f"this reference has a gradient for {unknown[0]!r}, but no such input"
                raise UnreadableError(cause, _HOW)
            if narrow := about.get("bfloat16"):  # Which NumPy lacks, and which sets the tolerance.
                outputs |= {name: outputs[name].bfloat16() for name in narrow}
                gradients = {name: gradient.bfloat16() for name, gradient in gradients.items()}
            parameter_grads = samples_from(about.get("parameter_grads", {}), archive)
            events = events_from(about.get("events", []), archive)
            release = releases.of_version(about["torch"]) if "torch" in about else None
            lost = tuple(map(str, about.get("lost", ())))
            migrated = tuple(printable(str(rule)) for rule in about.get("migrated", ()))
            more = lost, _layout(archive), migrated, frozenset(map(int, about.get("rounded", ())))
            return cls(arguments, outputs, gradients, parameter_grads, events, release, *more, _guess(about))

    def paired(self, outputs: Tensors) -> Tensors:
        """Pair the outputs with the recorded ones: by name, or by order if a tuple has become a dict."""
        names = self.outputs.keys()
        if len(outputs) == len(names) and not outputs.keys() & names:
            return dict(zip(names, outputs.values(), strict=True))
        return {name: outputs[name] for name in names if name in outputs}


def read_arguments(path: str) -> ModelInput:
    with _archive(path) as archive:
        return _arguments(archive)


def read_array(path: str) -> torch.Tensor:
    with _opened(path) as file:
        return _tensor(np.load(file, allow_pickle=False))


def events_from(entries: list[dict[str, Any]], arrays: Mapping[str, Any]) -> list[LayerEvent]:
    return [
        LayerEvent(str(e["layer"]), str(e["type"]), e["side"] == "output", samples_from(e["samples"], arrays))
        for e in entries
    ]


def samples_from(entries: dict[str, Any], arrays: Mapping[str, Any]) -> dict[str, Sample]:
    def sample(entry: dict[str, Any]) -> Sample:
        def read(name: str) -> torch.Tensor:
            return _tensor(arrays[name]).bfloat16() if entry.get("bfloat16") else _tensor(arrays[name])

        return Sample(
            tuple(entry["shape"]), read(entry["array"]), read(entry["sums"]) if "sums" in entry else None
        )

    return {name: sample(entry) for name, entry in entries.items()}


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    with errors_name_file(os.fspath(path)):
        try:
            with Path(path).open("rb") as file:
                yield file
        except OSError as error:
            raise UnreadableError(f"cannot read it: {error.strerror or error}", "Check the path.") from error
        except _DAMAGE as error:
            cause = f"it is not made of sound numeric arrays ({type(error).__name__})"
            raise UnreadableError(cause, _HOW) from error


@contextmanager
def _archive(path: str | os.PathLike[str]) -> Iterator[Mapping[str, Any]]:
    with _opened(path) as file:
        # Asked first, since NumPy answers anything else with advice to allow pickles.
        if not zipfile.is_zipfile(file):
            raise UnreadableError("this is not a reference: it is no complete .npz file", _HOW)
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            if _layout(archive) not in _FORMATS:
                raise UnreadableError("this reference has a newer format", "Upgrade ckptcompat.")
            yield archive


def _layout(archive: Mapping[str, Any]) -> int:
    return archive["format_version"].item() if "format_version" in archive else 1


def _about(archive: Mapping[str, Any]) -> dict[str, Any]:
    is_recorded = "about" in archive and _layout(archive) > 1
    return dict(json.loads(archive["about"].item())) if is_recorded else {}


def _guess(about: dict[str, Any]) -> Guess | None:
    if (guess := about.get("guess")) is None:
        return None
    return Guess(tuple(map(str, guess["inputs"])), max(int(guess["batch_dim"]), 0), bool(guess["is_batch"]))


def _family(archive: Mapping[str, Any], name: str) -> Tensors:
    """The array of that name, or else those whose names extend it."""
    names = [name] if name in archive else [key for key in archive if key.startswith(f"{name}.")]
    return {key: _tensor(archive[key]) for key in names}


def _arguments(archive: Mapping[str, Any]) -> ModelInput:
    if "args" in (about := _about(archive)):
        drawn = {name: _drawn(recipe) for name, recipe in about.get("drawn", {}).items()}
        arrays = ChainMap(drawn, cast(dict[str, Any], archive))
        return ModelInput(_rebuilt(about["args"], arrays), _rebuilt(about["kwargs"], arrays))
    if not (inputs := _family(archive, "input")):
        raise UnreadableError("it has no array 'input'", _HOW)
    if "input" in inputs:
        return ModelInput((inputs["input"],))
    tree: dict[str, Any] = {}
    for name, tensor in inputs.items():
        *parents, leaf = name.split(".")[1:]
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[leaf] = tensor
    positional = {key: tree.pop(key) for key in list(tree) if key.isdecimal()}
    return ModelInput(tuple(_listed(positional)), {key: _listed(value) for key, value in tree.items()})


def _drawn(recipe: dict[str, Any]) -> Any:
    if (
        math.prod(map(int, recipe["lengths"])) > sampling.MOST_DRAWN
        or np.dtype(recipe["dtype"]).kind not in "biufc"
    ):
        raise UnreadableError("this reference asks for an input that `record` never draws", _HOW)
    array = sampling.drawn(recipe)
    if not np.allclose(array.reshape(-1)[: len(recipe["start"])].real, recipe["start"]):
        cause = f"NumPy {np.__version__} draws another input than the one that was recorded"
        raise UnreadableError(cause, "Record again, with the input in an .npy file.")
    return array


def _listed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(key.isdecimal() for key in node):
        return [_listed(node[str(index)]) for index in range(len(node))]
    return {key: _listed(value) for key, value in node.items()}


def _rebuilt(outline: dict[str, Any], archive: Mapping[str, Any]) -> Any:
    match outline:
        case {"array": name}:
            return _tensor(archive[name])
        case {"list": items}:
            return [_rebuilt(item, archive) for item in items]
        case {"tuple": items}:
            return tuple(_rebuilt(item, archive) for item in items)
        case {"dict": pairs}:
            return {key: _rebuilt(item, archive) for key, item in pairs}
    return outline["value"]


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(array.astype(array.dtype.newbyteorder("=")))
