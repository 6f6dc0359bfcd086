"""Gives each DTensor of a model and of its optimizer this rank's part of the source's tensor."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from ckptcompat.core import optimizer_kinds as kinds
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.reports import Finding
from ckptcompat.core.storage import alone
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.tree import StoredTensor, Tensor, TreePath, tensors_in
from ckptcompat.models import streaming
from ckptcompat.models.sharding import checking
from ckptcompat.models.sharding.checking import Share
from ckptcompat.models.sharding.ranks import Ranks, members_of
from ckptcompat.pipeline.opening import OpenCheckpoint
from ckptcompat.tensors.bridge import BorrowedTensor, torch_dtype
from ckptcompat.tensors.dtensors import box_of, is_dtensor, local_of
from ckptcompat.tensors.memory import is_ordinary

# A tensor of the source, and the DTensor whose placements it is to get.
_Pair = tuple[Tensor, Any]
_MOMENTS = {name for kind in kinds.KINDS for name in kind.moments}


class Shards:
    """For a model without DTensors, it finds nothing to do."""

    def __init__(self, ranks: Ranks, opened: OpenCheckpoint, live: Mapping[str, Any]) -> None:
        self._ranks, self._live = ranks, {key: value for key, value in live.items() if is_dtensor(value)}
        identity = None if ranks.is_alone or opened.path is None else opened.files.identity()
        self._files: Hashable = identity or ranks.own

    @property
    def device(self) -> str:
        """Where the model is meant to be, if it is still on the meta device."""
        return next((str(getattr(x, "device_mesh").device_type) for x in self._live.values()), "cpu")  # noqa: B009

    def weights(self, entries: Mapping[str, Any]) -> dict[str, Tensor]:
        """This rank's parts of the entries that are whole in the source and split in the model."""
        pairs = {key: (entries[key], live) for key, live in self._live.items() if _is_whole(entries.get(key))}
        return self._parts("weights", pairs)

    def placed(self, key: str, part: Tensor) -> torch.Tensor:
        return _placed(part, self._live[key])

    def moments(self, states: Mapping[Any, Any], parameters: Mapping[Any, Any]) -> dict[Any, dict[Any, Any]]:
        """For each parameter that is split, its whole moments as DTensors."""
        if not self._live:
            return {}
        names = {id(live): key for key, live in reversed(self._live.items())}
        pairs: dict[str, _Pair] = {}
        places: dict[str, tuple[Any, Any]] = {}
        for number, parameter in parameters.items():
            if is_dtensor(parameter):
                key = names.get(id(parameter), f"parameter {number}")
                for name, moment in _whole_moments(states.get(number, {}), parameter, key):
                    pairs[f"{key}.{name}"], places[f"{key}.{name}"] = (moment, parameter), (number, name)
        found: dict[Any, dict[Any, Any]] = {}
        for key, part in self._parts("moments", pairs).items():
            number, name = places[key]
            found.setdefault(number, {})[name] = _placed(part, parameters[number])
        return found

    def refuse_own_layout(self, optimizer: Any, saved: Mapping[Any, Any], path: TreePath) -> None:
        """Nothing shows which of the tensors in such a state belong to which parameter."""
        is_split = any(is_dtensor(p) for group in optimizer.param_groups for p in group["params"])
        if is_split and any(_is_whole(tensor) and tensor.numel > 1 for tensor in tensors_in(saved)):
            raise _unsplittable(f"{dotted(path)} is in a layout of its optimizer's own", dotted(path))

    def _parts(self, step: str, pairs: Mapping[str, _Pair]) -> dict[str, Tensor]:
        if not self._live:
            return {}
        boxes = {key: box_of(live) for key, (_, live) in pairs.items()}
        if odd := [key for key, box in boxes.items() if box is None]:
            placements = pairs[odd[0]][1].placements
            cause = f"cannot tell this rank's part of {summarize_keys(odd)}, placed as {placements}"
            next_step = "Load the model before you shard it."
            raise IncompatibleError(cause, next_step, [Finding("layout-mismatch", tuple(odd), cause)])
        meshes = {id(live.device_mesh): live.device_mesh for _, live in pairs.values()}
        members = {number: members_of(mesh) for number, mesh in meshes.items()}
        shares = {
            key: Share(whole, box, members[id(live.device_mesh)])
            for key, (whole, live) in pairs.items()
            if (box := boxes[key]) is not None
        }
        checking.check(self._ranks, step, self._files, shares)
        tied = {(whole.identity, box): checking.part_of(whole, box) for whole, box, _ in shares.values()}
        return {key: tied[whole.identity, box] for key, (whole, box, _) in shares.items()}

    def apart(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Entries that every rank holds whole, without the other tensors that their storages hold."""
        if not self._live:
            return dict(entries)
        return {key: alone(value) if isinstance(value, Tensor) else value for key, value in entries.items()}


def _is_whole(value: object) -> bool:
    """Whether it is dense and no DTensor itself. Any other is refused, or left to torch."""
    if isinstance(value, BorrowedTensor):
        return is_ordinary(value.value) and not (value.value.is_meta or value.value.is_quantized)
    return isinstance(value, StoredTensor)


def _whole_moments(state: Mapping[Any, Any], parameter: Any, key: str) -> Iterator[tuple[Any, Tensor]]:
    for name, value in state.items():
        if name in kinds.SCALAR_STATE:
            continue
        if _is_whole(value) and value.shape == parameter.shape and not kinds.is_flat(state):
            yield name, value
        elif _is_whole(value) and name in _MOMENTS and value.numel == parameter.numel() == 1:
            yield name, value.reshaped(tuple(parameter.shape))  # From before tensors without axes.
        elif any(x.shape and not is_dtensor(getattr(x, "value", None)) for x in tensors_in([value])):
            raise _unsplittable(f"{name} of {key} does not have one value for each of the parameter's", key)


def _unsplittable(reason: str, key: str) -> IncompatibleError:
    cause = f"the optimizer's state cannot be split over the ranks: {reason}"
    next_step = "Resume with a model that is not sharded, or load the weights alone."
    return IncompatibleError(cause, next_step, [Finding("optimizer-mismatch", (key,), cause)])


def _placed(part: Tensor, like: torch.Tensor) -> torch.Tensor:
    """A DTensor on the CPU, with the placements of `like` and the source's dtype."""
    value = torch.empty_like(like.detach(), dtype=torch_dtype(part.dtype), device="cpu")
    streaming.fill(local_of(value), part)
    return value
