"""Gives a live model the tensors and arrays that a pickled one held outside its state dict."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptcompat.core import conversions
from ckptcompat.core.keys import join, layer_of, layers_above, leaf_of
from ckptcompat.core.options import spell
from ckptcompat.core.recorded import PlainValue, Steps, name_of
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import is_within
from ckptcompat.core.tree import Tensor
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.models.describe import state_of
from ckptcompat.models.recorded.pairing import Pairing
from ckptcompat.models.recorded.places import ABSENT, put, value_at
from ckptcompat.tensors.bridge import Materializer, has_plain_shape
from ckptcompat.tensors.memory import is_ordinary, storage_id
from ckptcompat.transforms.edit import Edit

_SHARED = "the model's attributes share memory with its state dict", ""


class _Route(NamedTuple):
    """A value of the file, and the place in the live model that has its name."""

    name: str
    value: PlainValue
    layer: str
    steps: Steps
    held: Any

    @property
    def target(self) -> str:
        return name_of(self.layer, self.steps)


@dataclass
class Assignment:
    name: str
    layer: nn.Module
    steps: Steps
    value: Any

    def carry_out(self) -> None:
        held = value_at(self.layer, self.steps)
        if _is_trained(held):  # An optimizer may refer to it.
            held.detach().copy_(self.value)
        else:  # Not in place: several attributes, or several models, may start from one tensor.
            put(self.layer, self.steps, self.value)


class Attributes:
    """The plain values of one state dict's model. It moves those that have changed sides in the draft."""

    def __init__(self, pairing: Pairing, draft: DictDraft) -> None:
        self._pairing, self._draft = pairing, draft
        self._routes: list[_Route] = []
        # The file's names that this accounts for, so that reading need not name them as left out.
        self._settled: set[str] = set()
        self._lost: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for path, layer in pairing.saved.items():
            self._settled.update(join(path, name) for name in layer.derived)
            for name in layer.unsearched:
                self._lose(join(path, name), "they are too large or too unusual to search for tensors")
            for way, value in layer.tensors.items():
                self._route(path, way, value)
        self._change_sides()

    def read(self, model: nn.Module, reader: Materializer) -> tuple[list[Assignment], list[Change]]:
        """What to assign, in the model's types and on its devices, and the report of it."""
        state = [value for value in state_of(model).values() if isinstance(value, torch.Tensor)]
        weights = {storage_id(value) for value in state if is_ordinary(value) and value.numel()}
        assignments, rounded = [], []
        for route in self._routes:
            held = route.held
            is_weight = isinstance(held, torch.Tensor) and is_ordinary(held) and storage_id(held) in weights
            if obstacle := _obstacle(route) or (_SHARED if is_weight else None):
                if not route.value.is_alias:
                    self._lose(route.name, *obstacle)
            else:
                saved = reader.tensor(route.value.tensor).detach()
                value = _like(held, saved, route.value.is_array)
                if isinstance(value, torch.Tensor) and value.element_size() < saved.element_size():
                    if (value.isinf().cpu() != saved.isinf()).any():
                        self._lose(route.name, "the values overflow the dtype of the model's attribute")
                        continue
                    rounded.append(route.target)
                layer = self._pairing.live[route.layer]
                assignments.append(Assignment(route.target, layer, route.steps, value))
        place, changes = self._draft.name, []
        if names := tuple(assignment.name for assignment in assignments):
            message = "restored tensors that are in no state dict"
            changes.append(Change(steps.ATTRIBUTE.id, Grade.EXACT, message, place, names))
        if rounded:
            message = "rounded to the dtype of the model's attribute"
            changes.append(Change(steps.CAST.id, Grade.LOSSY, message, place, tuple(rounded)))
        for (reason, hint), lost in self._lost.items():
            message = f"the pickled model's attributes are not restored, since {reason}"
            hint = f"{hint} {spell('drop')} gives up a cache or the like.".lstrip()
            changes.append(Change(steps.LOST_ATTRIBUTE.id, Grade.LOSSY, message, place, tuple(lost), hint))
        return assignments, changes

    def without_settled(self, changes: tuple[Change, ...]) -> Iterator[Change]:
        """Reading names every plain tensor as left out, before any model is known."""
        settled = {join(self._draft.name, name) for name in self._settled}
        for change in changes:
            if change.rule != conversions.LEFT_OUT.id or not change.keys:
                yield change
            elif keys := [k for k in change.keys if settled.isdisjoint((k, *layers_above(k)))]:
                yield replace(change, keys=tuple(keys))

    def _lose(self, name: str, reason: str, hint: str = "") -> None:
        if not self._pairing.is_dropped(name):
            self._lost[reason, hint].append(name)

    def _route(self, path: str, way: Steps, value: PlainValue) -> None:
        pairing, name = self._pairing, name_of(path, way)
        self._settled.add(name)
        places = [*(self._split(new) for new in pairing.renamed(name))]
        places += [(home, way) for home in pairing.homes(path)]
        routes = [_Route(name, value, at, by, value_at(pairing.live[at], by)) for at, by in places if by]
        route = next((r for r in routes if r.held is not ABSENT), _Route(name, value, path, way, ABSENT))
        if pairing.is_dropped(name, route.target):
            self._draft.report(steps.DROP.id, Grade.LOSSY, "dropped, as asked", [name])
        elif route.held is not ABSENT or not (value.is_alias or self._is_left_behind(path)):
            self._routes.append(route)

    def _is_left_behind(self, path: str) -> bool:
        """Whether the layer has weights, none of which the model takes. Those are reported already."""
        if path in self._pairing.pairs or not path:
            return False
        is_taken = any(is_within(paired, [path]) for paired in self._pairing.pairs)
        return not is_taken and any(is_within(key, [path]) for key in self._draft.node)

    def _split(self, name: str) -> tuple[str, Steps]:
        layer = next((above for above in layers_above(name) if above in self._pairing.live), "")
        parts = name[len(layer) :].removeprefix(".").split(".")
        return layer, tuple(int(part) if part.isdecimal() else part for part in parts)

    def _change_sides(self) -> None:
        """Move the attributes that are now buffers into the state dict, and the reverse."""
        draft, live = self._draft, self._pairing.live
        assert draft.model
        edit, staying = Edit(draft.view(), {}), []
        for route in self._routes:
            key, tensor = route.target, route.value.tensor
            if draft.model.takes(key, tensor) and key not in draft.entries and key not in edit.written:
                self._pairing.settings.mark_used(steps.ALLOW_MISSING.id, [key], draft)
                edit.put(key, replace(tensor, requires_grad=False))
            else:
                staying.append(route)
        for key, value in draft.entries.items():
            layer, way = layer_of(key), (leaf_of(key),)
            if key not in draft.model.entries and isinstance(value, Tensor) and layer in live:
                route = _Route(key, PlainValue(value), layer, way, value_at(live[layer], way))
                # A hook computes its weight anew for each call, and a model's own code may want the key.
                is_plain = key not in draft.model.reparametrizations and not draft.model.is_hooked(key)
                if (
                    is_plain
                    and _is_dense(route.held)
                    and not _is_trained(route.held)
                    and not _obstacle(route)
                ):
                    edit.remove(key)
                    staying.append(route)
        self._routes = staying
        if edit.written or edit.removed:
            draft.accept([edit])
            message = "these are plain attributes on one side, and in the state dict on the other"
            draft.report(steps.MOVED_ATTRIBUTE.id, Grade.EXACT, message, [*edit.written, *edit.removed])


def _is_dense(held: Any) -> bool:
    if isinstance(held, np.ndarray):
        return held.dtype.kind in "biufc"
    return isinstance(held, torch.Tensor) and has_plain_shape(held) and not held.is_quantized


def _is_trained(held: Any) -> bool:
    is_leaf = isinstance(held, torch.Tensor) and held.is_leaf and not held.is_meta
    return is_leaf and (held.requires_grad or isinstance(held, nn.Parameter))


def _obstacle(route: _Route) -> tuple[str, str] | None:
    """Why the value cannot go to its place, and what would help."""
    held, tensor = route.held, route.value.tensor
    if held is ABSENT:
        return "the model has none of that name", f"If it has another name now, give {spell('rename')}."
    if tensor.layout in ("meta", "quantized"):
        return f"they are {tensor.layout} tensors", ""
    if isinstance(held, int | float) and not tensor.requires_grad:  # A neutral start, such as `std = 1`.
        return None
    build = "If the model computes with one, build it with a tensor of the saved shape."
    if not _is_dense(held):  # None is how a cache starts, and it must be made on the input's device.
        return "the model holds no tensor there", build
    is_sparse = isinstance(held, torch.Tensor) and held.layout is not torch.strided
    if is_sparse != (tensor.layout == "sparse"):
        return "only one of the two is sparse", ""
    if tuple(held.shape) != tensor.shape and {tuple(held.shape), tensor.shape} != {(), (1,)}:
        return "the model's have other shapes", build
    return None


def _like(held: Any, saved: torch.Tensor, was_array: bool) -> Any:
    """A copy of `saved`, of the kind that the model's code expects."""
    if isinstance(held, torch.Tensor):
        # An integer placeholder must not truncate what was learned.
        is_alike = held.dtype.is_floating_point and torch.can_cast(saved.dtype, held.dtype)
        device = "cpu" if held.is_meta else held.device
        value = saved.to(device, held.dtype if is_alike else saved.dtype, copy=True)
        value = value if value.shape == held.shape else value.reshape(held.shape)
        return nn.Parameter(value, held.requires_grad) if isinstance(held, nn.Parameter) else value
    if isinstance(held, np.ndarray) or was_array:
        is_foreign = saved.is_floating_point() and saved.dtype not in (torch.half, torch.float, torch.double)
        array = np.array((saved.float() if is_foreign else saved).numpy(force=True))
        return array.reshape(held.shape) if isinstance(held, np.ndarray) else array
    return saved.clone()
