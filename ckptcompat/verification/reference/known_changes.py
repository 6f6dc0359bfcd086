"""Changes in what torch computes, which no rewrite of a checkpoint can undo.

Each can be turned back while a model runs. If the model then matches its reference, that change is the cause.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ckptcompat.workers import locations

Keywords = dict[str, Any]
# Makes the call as it once was, or returns NotImplemented if the change does not touch this call.
OldCall = Callable[[Any, tuple[Any, ...], Keywords], Any]


@dataclass(frozen=True)
class KnownChange:
    """One change of behaviour, and the way to make its calls as they were before."""

    # What the user's code has to mention.
    name: str
    release: str
    summary: str
    fix: str
    calls: tuple[str, ...]
    as_before: OldCall


# For each change that made a difference, the first layer and line in which it did.
ChangesMet = dict[KnownChange, tuple[str, str | None]]


def _named(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
    return dict(inspect.signature(func).bind(*args, **kwargs).arguments)


def _aligned(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    given = _named(func, args, kwargs)
    is_linear = func.__name__ != "interpolate" or given.get("mode", "").endswith("linear")
    if not is_linear or given.get("align_corners"):
        return NotImplemented
    return func(**given | {"align_corners": True})


def _halved_padding(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    given = _named(func, args, kwargs)
    if given.get("mode") != "circular":
        return NotImplemented
    return func(**given | {"pad": [(total + 1 - side % 2) // 2 for side, total in enumerate(given["pad"])]})


def _recomputed_scale(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    given = _named(func, args, kwargs)
    scale = given.get("scale_factor") or 1
    is_fractional = any(factor % 1 for factor in (scale if isinstance(scale, Sequence) else [scale]))
    if not is_fractional or given.get("recompute_scale_factor"):
        return NotImplemented
    return func(**given | {"recompute_scale_factor": True})


def _truncated(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    def is_whole(value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return not (value.is_floating_point() or value.is_complex()) if is_tensor else isinstance(value, int)

    if kwargs or len(args) != 2 or not all(map(is_whole, args)):
        return NotImplemented
    if func.__name__ == "div_":
        return args[0].div_(args[1], rounding_mode="trunc")
    return torch.div(*args, rounding_mode="trunc")


def _float_fill(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    fill = args[1] if len(args) > 1 else kwargs.get("fill_value")
    is_touched = isinstance(fill, int) and kwargs.get("dtype") is None
    return func(*args, **kwargs | {"dtype": torch.get_default_dtype()}) if is_touched else NotImplemented


def _byte_mask(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Cast masks to uint8 in arithmetic, which alone tells it from bool."""
    is_mask = [isinstance(value, torch.Tensor) and value.dtype is torch.bool for value in args]
    if not (all(is_mask) or (any(is_mask) and "add" not in func.__name__)):
        return NotImplemented
    cast = [value.byte() if mask else value for value, mask in zip(args, is_mask, strict=True)]
    return func(*cast, **kwargs)


KNOWN_CHANGES = (
    KnownChange(
        "align_corners",
        "0.4.0",
        "linear upsampling no longer aligns corners by default",
        "Pass align_corners=True to Upsample or interpolate.",
        ("interpolate",),
        _aligned,
    ),
    KnownChange(
        "bool",
        "1.2",
        "comparisons give bool, not uint8",
        "Cast the mask before doing arithmetic with it.",
        ("add", "sub", "rsub", "neg"),
        _byte_mask,
    ),
    KnownChange(
        "align_corners",
        "1.3",
        "grid_sample and affine_grid no longer align corners by default",
        "Pass align_corners=True to grid_sample and affine_grid.",
        ("grid_sample", "affine_grid"),
        _aligned,
    ),
    KnownChange(
        "padding",
        "1.5",
        "circular padding=p adds p on each side, no longer p in total",
        "Halve the padding of convolutions with padding_mode='circular'.",
        ("pad",),
        _halved_padding,
    ),
    KnownChange(
        "recompute_scale_factor",
        "1.6",
        "interpolate uses a fractional scale_factor as given, not the ratio of the rounded sizes",
        "Pass recompute_scale_factor=True.",
        ("interpolate",),
        _recomputed_scale,
    ),
    KnownChange(
        "rounding_mode",
        "1.6",
        "dividing integer tensors no longer truncates",
        "Write torch.div(a, b, rounding_mode='trunc').",
        ("div", "truediv"),
        _truncated,
    ),
    KnownChange(
        "dtype",
        "1.6",
        "torch.full with an integer no longer gives float32",
        "Pass dtype=torch.float32 to torch.full.",
        ("full",),
        _float_fill,
    ),
)


class OldBehaviour(TorchFunctionMode):
    """Turns `changes` back. `open_layers` is kept up to date by the caller."""

    def __init__(self, changes: Sequence[KnownChange], open_layers: list[str]) -> None:
        super().__init__()
        self.changes, self.open_layers = changes, open_layers
        self.met: ChangesMet = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = getattr(func, "__name__", "").strip("_")
        changes = [change for change in self.changes if call in change.calls]
        return self._call(changes, func, args, kwargs or {})

    def _call(self, changes: list[KnownChange], func: Any, args: Any, kwargs: Keywords) -> Any:
        """Make the call as it was. Two changes may touch it, so each calls through those after it."""
        if not changes:
            return func(*args, **kwargs)

        def rest(*args: Any, **kwargs: Any) -> Any:
            return self._call(changes[1:], func, args, kwargs)

        rest.__name__, vars(rest)["__wrapped__"] = func.__name__, func
        if func.__name__ == "pad":  # Written in C in some releases, without a signature.
            vars(rest)["__wrapped__"] = lambda input, pad, mode="constant", value=None: None
        result = changes[0].as_before(rest, args, kwargs)
        if result is NotImplemented:
            return rest(*args, **kwargs)
        layer = self.open_layers[-1] if self.open_layers else ""
        self.met.setdefault(changes[0], (layer, locations.of_caller()))
        return result
