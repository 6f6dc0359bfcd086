"""Finds the parameters of every optimizer in a file, and has its state follow them."""

from collections.abc import Container
from functools import partial
from typing import Any

from ckptcompat.core.keys import without_segments
from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import OptimizerSpec
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers import matching, owners
from ckptcompat.engine.optimizers.live import live_groups
from ckptcompat.engine.optimizers.live_grouping import group_as_live
from ckptcompat.engine.optimizers.matching import GroupMatch, Pool
from ckptcompat.engine.optimizers.orders import OldOrder, old_order
from ckptcompat.engine.optimizers.owners import SavedModel
from ckptcompat.engine.optimizers.parameters import OldParameter, ParameterMap
from ckptcompat.engine.optimizers.remap import OptimizerRemapper
from ckptcompat.engine.rewriter import merged
from ckptcompat.engine.steps import RESET


def follow_parameters(
    parts: CheckpointParts, drafts: list[DictDraft], wrappers: Container[str], live: OptimizerSpec | None
) -> list[Change]:
    """Remap every optimizer and every list of averages in place. No draft may be committed yet.

    With `live`, the first draft is the one fitted to its model.
    """
    if not any(draft.changes or draft.model for draft in drafts):
        return []
    follower = _Follower(parts, drafts, wrappers)
    changes = [change for path, node in parts.optimizers for change in follower.follow(path, node, live)]
    changes += [change for path, node in parts.shadows for change in follower.follow_averages(path, node)]

    # The keys must keep the optimizer's order, or a second run would reorder the moments again.
    for model in follower.models:
        for draft in model.copies if model.parameters.draft in follower.reordered else ():
            if draft.model:
                keys = *draft.model.entries, *draft.entries
                draft.entries = {key: draft.entries[key] for key in keys if key in draft.entries}
    return merged(changes)


def _saved_models(
    parts: CheckpointParts, drafts: list[DictDraft], wrappers: Container[str]
) -> list[SavedModel]:
    # Untouched state dicts count too: an optimizer may be theirs.
    by_node = {id(draft.node): draft for draft in drafts}
    listed = [by_node.pop(id(node), DictDraft(path, node)) for path, node in parts.state_dicts]
    bare = partial(without_segments, segments=wrappers)
    models: dict[Any, SavedModel] = {}
    for draft in (*listed, *by_node.values()):
        parameters = ParameterMap.of(draft)
        layout = tuple(
            (bare(p.old_key), p.old_shape, bare(p.new_key or ""), p.new_shape) for p in parameters.before
        )
        model = models.setdefault(layout, SavedModel(parameters, []))
        if draft is drafts[0]:
            models[layout] = SavedModel(parameters, [draft, *model.copies])
        else:
            model.copies.append(draft)
    return list(models.values())


class _Follower:
    def __init__(self, parts: CheckpointParts, drafts: list[DictDraft], wrappers: Container[str]) -> None:
        self.parts, self.wrappers = parts, wrappers
        self.models = _saved_models(parts, drafts, wrappers)
        self.fitted = next(model for model in self.models if model.copies[0] is drafts[0])
        # The state dicts whose parameters changed places.
        self.reordered: set[DictDraft] = set()

    def follow(
        self, path: TreePath, optimizer: dict[Any, Any], live: OptimizerSpec | None, noun: str = "moments"
    ) -> list[Change]:
        fitted = self.fitted.parameters
        changes = group_as_live(path, optimizer, live, fitted, self.parts, self.wrappers) if live else []
        groups = matching.unmatched_groups(optimizer, [model.parameters for model in self.models])
        models = owners.nearest(self.models, path, groups)
        if live and len(live.groups) == len(groups):
            models = list({id(model): model for model in (self.fitted, *models)}.values())
            for group, target in zip(
                groups, live_groups(live, self.fitted.parameters, self.wrappers), strict=True
            ):
                group.live = target
        maps = [model.parameters for model in models]
        matching.match_by_name(groups, maps, self.wrappers)
        if live and live.select is None:
            changes += owners.doubts(
                self.fitted, self.models, path, groups, [at for at, _ in self.parts.optimizers]
            )
        is_unchanged = all(parameters.is_unchanged for parameters in maps)
        if is_unchanged and not any(g.is_named or (g.live and g.live.is_sorted_anew) for g in groups):
            return changes
        orders = {parameters: _order(parameters, maps, groups) for parameters in maps}
        matching.match_by_order(groups, [order.parameters for order in orders.values()])
        remapper = OptimizerRemapper(optimizer, orders, self.wrappers, dotted(path), noun)
        remapper.follow(groups)
        self.reordered |= remapper.reordered
        return changes + remapper.changes

    def follow_averages(self, path: TreePath, holder: dict[Any, Any]) -> list[Change]:
        """Treat a list of averages as an optimizer with one moment, except that none can start afresh."""
        group = {"params": list(range(len(holder["shadow_params"])))}
        states = {index: {"average": value} for index, value in enumerate(holder["shadow_params"])}
        changes = self.follow(path, {"state": states, "param_groups": [group]}, None, "averages")
        if any(change.grade is Grade.LOSSY for change in changes) and states.keys() != {*group["params"]}:
            message = "these averages are listed by position, and cannot follow the parameters that changed"
            return [Change(RESET.id, Grade.UNDECIDED, message, dotted(path), hint="Start a new average.")]
        holder["shadow_params"] = [states[index]["average"] for index in group["params"]]
        return changes


def _order(parameters: ParameterMap, maps: list[ParameterMap], groups: list[GroupMatch]) -> OldOrder:
    def fits_alone(order: list[OldParameter]) -> bool:
        return Pool(order).holds(groups)

    def fits_with_others(order: list[OldParameter]) -> bool:
        return fits_alone([p for each in maps for p in (order if each is parameters else each.before)])

    # An optimizer whose author lists the parameters in an order of their own shows nothing of the model's.
    if any(group.live and not (group.live.is_in_model_order or group.is_named) for group in groups):
        return old_order(parameters, [])
    return old_order(parameters, [fits_alone, fits_with_others] if len(maps) > 1 else [fits_alone])
