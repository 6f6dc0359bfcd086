"""What the original model computed, and how far today's result may be from it."""

from __future__ import annotations

import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ckptcompat.errors import UnreadableError, concerning

FORMAT = 1
_HOW = "Write it with numpy.savez(path, input=..., output=...), and optionally input_grad=..."

# rtol and atol, by the bytes in a real number. Kernels and the order of sums change between releases.
_TOLERANCES = {8: (1e-7, 1e-10), 4: (1e-4, 1e-6), 2: (1e-2, 1e-4)}
_BFLOAT16 = 5e-2, 1e-3
# Larger values are taken for masks, such as -1e9, which must not widen the tolerance for the rest.
_MASK_MAGNITUDE = 1e4


@dataclass(frozen=True)
class Reference:
    input: torch.Tensor
    output: torch.Tensor
    input_grad: torch.Tensor | None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Reference:
        with concerning(os.fspath(path)):
            arrays = _read_arrays(path, ("input", "output", "input_grad", "format_version"))
            if "format_version" in arrays and arrays["format_version"].flatten().tolist() != [FORMAT]:
                raise UnreadableError("this reference has a newer format", "Upgrade ckptcompat.")
            for name in ("input", "output"):
                if name not in arrays:
                    raise UnreadableError(f"this reference has no array {name!r}", _HOW)
            return cls(arrays["input"], arrays["output"], arrays.get("input_grad"))


def _read_arrays(path: str | os.PathLike[str], names: tuple[str, ...]) -> dict[str, torch.Tensor]:
    try:
        with Path(path).open("rb") as file:
            # Asked first, since NumPy answers anything else with advice to allow pickles.
            if not zipfile.is_zipfile(file):
                raise UnreadableError("this is not a reference: it is no complete .npz file", _HOW)
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name: archive[name] for name in names if name in archive}
        return {
            name: torch.tensor(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()
        }
    except OSError as error:
        raise UnreadableError(
            f"cannot read this reference: {error.strerror or error}", "Check the path."
        ) from error
    except (AttributeError, EOFError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableError(
            f"this reference is not made of sound numeric arrays ({type(error).__name__})", _HOW
        ) from error


@dataclass(frozen=True)
class Comparison:
    matches: bool
    summary: str
    # Every recorded value lies within the absolute tolerance, so zeros would match too.
    is_vacuous: bool = False


def compare(
    actual: torch.Tensor, recorded: torch.Tensor, rtol: float | None, atol: float | None
) -> Comparison:
    """An element matches if `|actual - recorded| <= atol + rtol * (|recorded| + typical)`.

    `typical` is the median magnitude of the recorded values: rounding errors are as large in an element
    that happens to be near zero as in its neighbours.
    """
    # Before 0.4 a single number had shape [1].
    if actual.shape != recorded.shape and not (actual.numel() == recorded.numel() == 1):
        return Comparison(False, f"has shape {list(actual.shape)}, but {list(recorded.shape)} was recorded")
    default_rtol, default_atol = max(_tolerance(actual.dtype), _tolerance(recorded.dtype))
    rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol
    wide = torch.complex128 if actual.is_complex() or recorded.is_complex() else torch.float64
    actual, recorded = actual.detach().to_dense().to(wide).flatten(), recorded.to(wide).flatten()
    if not recorded.numel():
        return Comparison(True, "is empty, as recorded", is_vacuous=True)

    magnitude = recorded.abs().nan_to_num(0.0, 0.0)
    sizes = magnitude[magnitude > 0]
    ordinary = sizes[sizes < _MASK_MAGNITUDE]
    typical = float((ordinary if ordinary.numel() else sizes).median()) if sizes.numel() else 0.0
    error = torch.where(actual == recorded, 0.0, (actual - recorded).abs()).nan_to_num(
        float("inf"), float("inf")
    )
    beyond = int((error > atol + rtol * (magnitude + typical)).sum())
    summary = f"differs by up to {float(error.max()):.1e}"
    if beyond:
        summary += f", beyond tolerance in {beyond:,} of {error.numel():,} values"
    return Comparison(not beyond, f"{summary} (rtol {rtol:g}, atol {atol:g})", float(magnitude.max()) <= atol)


def _tolerance(dtype: torch.dtype) -> tuple[float, float]:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0, 0.0
    return _BFLOAT16 if dtype is torch.bfloat16 else _TOLERANCES.get(torch.finfo(dtype).bits // 8, _BFLOAT16)
