"""Finds the classifier of torchvision's that a state dict fits, by the rules that a load applies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptcompat.core import releases
from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.keys import is_below, leaf_of
from ckptcompat.core.options import spell
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.search import Fitter
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.describe import describe
from ckptcompat.models.sources.factory import users_code
from ckptcompat.models.sources.torchvision.families import Sighting
from ckptcompat.models.sources.torchvision.registry import Registry

_AUXILIARY_HEADS = {"inception": ("AuxLogits.fc",), "googlenet": ("aux1.fc2", "aux2.fc2")}
_PUBLISHED_CLASSES = 1000
# The sizes put the right model first. Only a head of the author's own, or pruning, upsets that order.
_MOST_TRIED = 3
# How many of a model's keys must be there for it to be named at all.
_RESEMBLANCE = 0.8


@dataclass(frozen=True)
class Match:
    sighting: Sighting
    name: str
    arguments: dict[str, Any]
    # The auxiliary heads that kept another number of classes, as they do when only `fc` is replaced.
    heads: dict[str, int]
    fit: Fit
    # The other models that fit as well.
    rivals: tuple[str, ...] = ()

    @property
    def spec(self) -> str:
        return f"torchvision.models:{self.name}"

    @property
    def has_body(self) -> bool:
        """Whether all fits, but for the head."""
        misfits = *self.fit.missing, *self.fit.unexpected, *self.fit.mismatched
        return all(is_below(key, self.sighting.family.top) for key in misfits)


def best_match(
    sighting: Sighting, registry: Registry, provenance: Provenance, given: Mapping[str, Any]
) -> Match | None:
    """The model that fits, or else one that nearly does. `given` overrides the arguments that are read."""
    settings, sizes = PlanSettings.parse(releases.NEWEST), registry.sizes(sighting.family.names)

    errors: dict[str, UsageError] = {}

    def attempt(name: str) -> Match | None:
        arguments = _arguments(sighting, name) | dict(given)
        heads = _other_heads(sighting, arguments)
        try:
            with users_code(f"torchvision.models.{name}: building it", f"Check {spell('model_args')}."):
                model = describe(registry.outline(name, arguments, heads))
        except UsageError as error:  # Not every model of a family takes every argument.
            errors[name] = error
            return None
        try:
            fit = Fitter(provenance, settings, model).closest([((), sighting.state)])[0].fit
        except IncompatibleError:
            return None
        is_like = fit.overlap >= _RESEMBLANCE * sum(
            not _is_beside_body(key, sighting) for key in model.entries
        )
        return Match(sighting, name, arguments, heads, fit) if is_like else None

    size = _published_size(sighting)
    order = sorted(sizes, key=lambda name: min((abs(size - x) for x in sizes[name]), default=math.inf))
    is_in_order = not given and _classes(sighting, sighting.family.head)
    near: list[Match] = []
    for name in order[: _MOST_TRIED if is_in_order else None]:
        if (match := attempt(name)) and match.fit.is_exact:
            twins = (attempt(x) for x in order if x != name and sizes[x] & sizes[name])
            return replace(match, rivals=tuple(x.name for x in twins if x and x.fit.is_exact))
        if match and match.has_body and not (is_in_order or given):
            return match
        near += [match] if match else []
    if order and order[0] in errors:
        raise errors[order[0]]
    return min(near, key=lambda x: len([*x.fit.missing, *x.fit.unexpected, *x.fit.mismatched]), default=None)


def _is_beside_body(key: str, sighting: Sighting) -> bool:
    return is_below(key, sighting.family.top) or leaf_of(key) == "num_batches_tracked"


def _classes(sighting: Sighting, head: str) -> int | None:
    for leaf in ("weight", "bias"):
        if (tensor := sighting.state.get(f"{head}.{leaf}")) and tensor.shape:
            return int(tensor.shape[0]) or None
    return None


def _arguments(sighting: Sighting, name: str) -> dict[str, Any]:
    """Those that the shapes show."""
    state, arguments = sighting.state, dict[str, Any]()
    if classes := _classes(sighting, sighting.family.head):
        arguments["num_classes"] = classes
    if heads := _AUXILIARY_HEADS.get(sighting.family.names):
        arguments["aux_logits"] = any(is_below(key, heads[0].partition(".")[0]) for key in state)
    positions, patches = state.get("encoder.pos_embedding"), state.get("conv_proj.weight")
    if positions and patches and len(positions.shape) == 3 and positions.shape[1] > 1:
        # The model's own patch, which its name gives, must divide the size.
        patch = int(last) if (last := name.rpartition("_")[2]).isdigit() else patches.shape[-1]
        arguments["image_size"] = math.isqrt(positions.shape[1] - 1) * patch
    if width := _classes(sighting, "heads.pre_logits"):
        arguments["representation_size"] = width
    return arguments


def _other_heads(sighting: Sighting, arguments: Mapping[str, Any]) -> dict[str, int]:
    paths = _AUXILIARY_HEADS.get(sighting.family.names, ()) if arguments.get("aux_logits") else ()
    found = {path: _classes(sighting, path) for path in paths}
    return {path: n for path, n in found.items() if n and n != arguments.get("num_classes")}


def _published_size(sighting: Sighting) -> int:
    """About how many parameters it would have with the head of the published weights."""
    head, total = sighting.family.head, 0
    classes = _classes(sighting, head) or _PUBLISHED_CLASSES
    for key, tensor in sighting.state.items():
        if not (tensor.dtype.is_floating and leaf_of(key) not in _BUFFERS):
            continue
        total += tensor.numel * _PUBLISHED_CLASSES // classes if is_below(key, head) else tensor.numel
    return total


_BUFFERS = "running_mean", "running_var", "relative_coords_table", "weight_mask"
