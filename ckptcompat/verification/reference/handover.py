"""A checkpoint's weights, in the form in which the interpreter that records is given them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import without_segments
from ckptcompat.core.parts import find_parts
from ckptcompat.core.recorded import RecordedModel, name_of
from ckptcompat.core.reports import Change
from ckptcompat.core.selection import choice, locate
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.tree import Select, TreePath
from ckptcompat.engine import steps
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.pipeline.opening import OpenCheckpoint
from ckptcompat.tensors.bridge import Materializer
from ckptcompat.verification.portable.building import WRAPPERS
from ckptcompat.verification.portable.tracing import to_array
from ckptcompat.verification.reference.rounding import checksum

# One state dict, as JSON that refers to its values by name.
Entry = dict[str, Any]

# Any loader does these, so they are no choice of ckptcompat's.
_NO_MIGRATION = frozenset(step.id for step in (*conversions.ALL, steps.CAST, steps.TIE, steps.ATTRIBUTE))


class Handover:
    """`takes_anything` is for ckptcompat's own interpreter, which is not limited to NumPy's arrays."""

    def __init__(self, *, takes_anything: bool) -> None:
        self.takes_anything = takes_anything
        self.arrays: dict[str, Any] = {}
        # Sparse and quantized tensors, and extra state.
        self.others: dict[str, Any] = {}
        # The checksums of the weights that have less than single precision.
        self.rounded: set[int] = set()

    def add(self, name: str, tensor: torch.Tensor) -> str:
        self.arrays[name] = to_array(tensor)
        return name

    def as_saved(self, checkpoint: Checkpoint, select: Select | None) -> list[Entry]:
        """Every state dict that could be meant, since only the model can tell which fits."""
        root, contents = checkpoint.root, find_parts(checkpoint.root)
        candidates = contents.state_dicts if select is None else [locate(root, select, contents)]
        entries, obstacles = self._entries(checkpoint, candidates)
        if not (entries or self.takes_anything):
            cause = "it holds no state dict"
            if obstacles:
                cause = f"only dense tensors can be handed over, unlike {summarize_keys(obstacles)}"
            raise IncompatibleError(cause, "Write the reference in the old environment, with numpy.savez.")
        return entries

    def migrated(self, opened: OpenCheckpoint, settings: PlanSettings, select: Select | None) -> list[Entry]:
        """The state dicts that the rules change without a model."""
        plan = opened.plan(settings, None, select)
        drafts = [(plan.selected.path, plan.selected.node)] if plan.selected else None
        entries, _ = self._entries(opened.checkpoint, drafts or find_parts(plan.root).state_dicts)
        for entry in entries:
            entry["migrated"] = rules_in(change for change in plan.changes if change.path == entry["path"])
        return [entry for entry in entries if entry["migrated"]]

    def _entries(
        self, checkpoint: Checkpoint, candidates: Iterable[tuple[TreePath, Any]]
    ) -> tuple[list[Entry], list[str]]:
        """The state dicts that can be handed over, and the keys that keep the others back."""
        entries: list[Entry] = []
        obstacles, reader = [], Materializer()
        for path, node in candidates:
            state = reader.tree(node)
            if not self.takes_anything and (odd := [key for key in state if not is_plain(state[key])]):
                obstacles += odd
                continue
            tensors = [(key, self._add_weight(value)) for key, value in state.items()]
            metadata = getattr(state, "_metadata", None)
            versions = metadata and list(metadata.items())
            entries.append(
                {"path": dotted(path), "choice": choice(path), "tensors": tensors, "metadata": versions}
                | {"may_lack": [], "migrated": []}
                | self._attributes(checkpoint.recorded.get(id(node)), reader)
            )
        return entries, obstacles

    def _add_weight(self, value: Any) -> str:
        name = f"weight.{len(self.arrays) + len(self.others)}"
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta
        if is_dense and value.is_floating_point() and value.element_size() < 4:
            self.rounded.add(checksum(value))
        if is_plain(value):
            return self.add(name, value)
        self.others[name] = value
        return name

    def _attributes(self, saved: RecordedModel | None, reader: Materializer) -> dict[str, Any]:
        """The plain tensors of a pickled model, and the names of those that cannot be handed over."""
        if saved is None:
            return {"attributes": None, "lost": []}
        items = []
        lost: list[str] = []
        for path, layer in saved.layers().items():
            lost += (name_of(path, (name,)) for name in layer.unsearched)
            for route, value in layer.tensors.items():
                if value.is_alias:
                    continue
                if not is_plain(tensor := reader.tensor(value.tensor)):
                    lost.append(name_of(path, route))
                    continue
                array = self.add(f"attribute.{len(self.arrays)}", tensor)
                place = {"name": name_of(path, route), "layer": path, "steps": route}
                items.append(place | {"array": array, "is_array": value.is_array})
        return {"attributes": items, "lost": lost}


def with_key_options(entries: list[Entry], model_keys: Sequence[str], settings: PlanSettings) -> list[Entry]:
    """Those of the state dicts that `drop` or `allow_missing` changes. No rule takes part."""

    def is_named(key: str, step: conversions.Conversion) -> bool:
        names = key, _bare(key)
        return any(option.where.covers(name) for option in settings.options_for(step.id) for name in names)

    changed = []
    for entry in entries:
        kept = [(key, name) for key, name in entry["tensors"] if not is_named(key, steps.DROP)]
        saved = {_bare(key) for key, _ in kept}
        lacking = [
            key for key in model_keys if _bare(key) not in saved and is_named(key, steps.ALLOW_MISSING)
        ]
        used = [steps.DROP.id] * (len(kept) < len(entry["tensors"])) + [steps.ALLOW_MISSING.id] * bool(
            lacking
        )
        if used and kept:
            changed.append(
                entry | {"tensors": kept, "may_lack": lacking, "migrated": entry["migrated"] + used}
            )
    return changed


def rules_in(changes: Iterable[Change]) -> list[str]:
    """The rules and options that changed the weights."""
    return list(dict.fromkeys(x.rule for x in changes if x.applied and x.rule not in _NO_MIGRATION))


def is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_quantized or value.is_meta:
        return False
    return value.layout is torch.strided and not (value.is_floating_point() and value.element_size() == 1)


def _bare(key: str) -> str:
    return without_segments(key, WRAPPERS)
