"""How far two results may be apart."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from ckptcompat.tensors.blocks import BLOCK_ELEMENTS, dense, equal_elements, wide_values, widened

# rtol and atol, by the bytes in a real number. Kernels and the order of sums change between releases.
_TOLERANCES = {8: (1e-7, 1e-10), 4: (1e-4, 1e-6), 2: (1e-2, 1e-4)}
_BFLOAT16 = 5e-2, 1e-3
# Larger values are taken for masks, such as -1e9, which must not widen the tolerance for the rest.
_MASK_MAGNITUDE = 1e4
# How far apart two runs on differently sized batches may be, by the bytes in a real number: in outputs, and
# in gradients. A rounding error that flips one ReLU moves a gradient far more than it moves the output.
_DISTANCES = {8: (1e-7, 1e-6), 4: (1e-3, 2e-2)}
_LOW_PRECISION_DISTANCES = 5e-2, 2e-1
_STRICT_DISTANCES = _DISTANCES | {4: (1e-5, 1e-3)}
# A gradient that is truly zero, as that of a bias before BatchNorm, is rounding noise from its neighbours.
_NOISE = 1e-2
# If all are zero, there are no neighbours to go by.
_LEAST_GRADIENT = 1e-4
# The cosine between an error and the values from which on it counts as a factor.
_ALIGNED = 0.9


@dataclass(frozen=True)
class Comparison:
    matches: bool
    summary: str
    # Every recorded value lies within the absolute tolerance, so zeros would match too.
    is_vacuous: bool = False
    error: float = math.inf
    # `error`, divided by the largest recorded magnitude.
    relative_error: float = math.inf
    rtol: float = 0.0


def compare(
    actual: torch.Tensor, recorded: torch.Tensor, rtol: float | None, atol: float | None
) -> Comparison:
    """Compare each element: it matches if `|actual - recorded| <= atol + rtol * (|recorded| + typical)`.

    `typical` is the median magnitude of the recorded values: rounding errors are as large in an element
    that happens to be near zero as in its neighbours.
    """
    # Before 0.4 a single number had shape [1].
    if actual.shape != recorded.shape and not (actual.numel() == recorded.numel() == 1):
        return Comparison(False, f"has shape {list(actual.shape)}, but {list(recorded.shape)} was recorded")
    default_rtol, default_atol = max(tolerances(actual.dtype), tolerances(recorded.dtype))
    rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol
    actual, recorded = wide_values(actual).flatten(), wide_values(recorded).flatten()
    if not recorded.numel():
        return Comparison(True, "is empty, as recorded", True, 0.0, 0.0)

    magnitude = recorded.abs().nan_to_num(0.0, 0.0)
    sizes = magnitude[magnitude > 0]
    ordinary = sizes[sizes < _MASK_MAGNITUDE]
    typical = float((ordinary if ordinary.numel() else sizes).median()) if sizes.numel() else 0.0
    error = torch.where(actual == recorded, 0.0, (actual - recorded).abs()).nan_to_num(math.inf, math.inf)
    beyond = int((error > atol + rtol * (magnitude + typical)).sum())
    worst, largest = float(error.max()), float(magnitude.max())
    summary = f"differs by up to {worst:.1e}"
    if beyond:
        summary += f", beyond tolerance in {beyond:,} of {error.numel():,} values"
    summary += f" (rtol {rtol:g}, atol {atol:g})"
    relative = worst / largest if largest else worst
    return Comparison(not beyond, summary, largest <= atol, worst, relative, rtol)


def tolerances(dtype: torch.dtype) -> tuple[float, float]:
    """The default rtol and atol."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0, 0.0
    return _BFLOAT16 if dtype is torch.bfloat16 else _TOLERANCES.get(torch.finfo(dtype).bits // 8, _BFLOAT16)


def beyond_tolerance(
    actual: Mapping[str, torch.Tensor],
    expected: Mapping[str, torch.Tensor],
    *,
    are_gradients: bool = False,
    is_strict: bool = False,
) -> dict[str, float]:
    """The tensors of `expected` that `actual` is too far from, each with its distance.

    `is_strict` is for two runs that differ at most in the order in which gradients are summed.
    """
    if all(name in actual and _is_identical(actual[name], tensor) for name, tensor in expected.items()):
        return {}
    sizes = {name: _size(tensor) for name, tensor in expected.items()}
    floor = max(_NOISE * max(sizes.values(), default=0.0), _LEAST_GRADIENT) if are_gradients else 0.0
    found = {}
    for name, tensor in expected.items():
        absent = torch.zeros((), device="cpu").expand(tensor.shape) if are_gradients else None
        other = actual.get(name, absent)
        apart = math.inf if other is None else _distance(other, tensor, max(sizes[name], floor))
        if apart > _allowed(tensor, are_gradients, is_strict):
            found[name] = apart
    return found


def distance(actual: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    """The Euclidean distance, relative to the size of `expected` or to `floor`."""
    return _distance(actual, expected, max(_size(expected), floor))


def _distance(actual: torch.Tensor, expected: torch.Tensor, size: float) -> float:
    if actual.shape != expected.shape:
        return math.inf
    total = 0.0
    for one, other in zip(_blocks(actual), _blocks(expected), strict=True):
        squares = _squares(one - other)
        if not math.isfinite(squares):
            squares = _squares(torch.where(equal_elements(one, other), 0.0, (one - other).abs()))
        total += squares
    error = math.sqrt(total / max(expected.numel(), 1))
    return math.inf if math.isnan(error) else error / max(size, 1e-30)


def _is_identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and one.element_size() > 1 and torch.equal(dense(one), dense(other))


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its values in double precision, in parts that fit the processor's cache."""
    return map(widened, dense(tensor).reshape(-1).split(BLOCK_ELEMENTS))


def _squares(values: torch.Tensor) -> float:
    return abs(torch.vdot(values, values).item())


def is_rescaled(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether most of the difference is a common factor, which rounding does not make."""
    actual, expected = wide_values(actual).flatten(), wide_values(expected).flatten()
    error = actual - expected
    return bool(torch.vdot(expected, error).abs() > _ALIGNED * expected.norm() * error.norm())


def _size(tensor: torch.Tensor) -> float:
    """The root mean square, without masks unless all values are that large."""
    # The sum of squares and the count: of the finite values, and of those that are no masks.
    finite_sum = ordinary_sum = 0.0
    finite_count = ordinary_count = non_zero = 0
    for block in _blocks(tensor):
        finite = ordinary = block
        squares = finite_squares = _squares(block)
        if not (squares < _MASK_MAGNITUDE**2 or block.abs().max() < _MASK_MAGNITUDE):
            finite = block if math.isfinite(squares) else block[block.isfinite()]
            ordinary = finite[finite.abs() < _MASK_MAGNITUDE]
            finite_squares, squares = _squares(finite), _squares(ordinary)
        finite_sum, finite_count = finite_sum + finite_squares, finite_count + len(finite)
        ordinary_sum, ordinary_count = ordinary_sum + squares, ordinary_count + len(ordinary)
        if 10 * non_zero <= tensor.numel():
            non_zero += int(ordinary.count_nonzero())
    if 10 * non_zero > finite_count:
        return math.sqrt(ordinary_sum / ordinary_count)
    return math.sqrt(finite_sum / max(finite_count, 1))


def _allowed(tensor: torch.Tensor, is_gradient: bool, is_strict: bool) -> float:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    table = _STRICT_DISTANCES if is_strict else _DISTANCES
    of_outputs, of_gradients = table.get(torch.finfo(tensor.dtype).bits // 8, _LOW_PRECISION_DISTANCES)
    return of_gradients if is_gradient else of_outputs
