"""Makes optimizer state follow its parameters when rules reshape, rename, reorder or replace them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ckptcompat.core.keys import without_segments
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers.matching import Link, link, moments, names_of
from ckptcompat.engine.optimizers.parameters import Model, Parameter, Successor
from ckptcompat.engine.optimizers.regrouping import regroup
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights.phases import MigratedDict
from ckptcompat.tensors.lazy import reshaped

ORDER_STEP = "optimizer/order"
RESET_STEP = "optimizer/reset"

_IN_MODEL_ORDER = "This holds if the optimizer gets its parameters in the order of model.parameters()."
_CHECK_ORDER = "Give the new optimizer its parameters in the order that the old one had."
_RESHAPE_TEXTS = {
    Grade.EXACT: ("reshaped the moments with their parameters", ""),
    Grade.ASSUMED: ("reshaped the moments with their parameters", _IN_MODEL_ORDER),
    Grade.UNDECIDED: (
        "cannot tell these parameters' moments from others of the same shape",
        "ckptcompat.load_state_dict(..., optimizer=) decides it from the live parameters.",
    ),
}


def follow_parameters(
    contents: CheckpointParts, state_dicts: list[MigratedDict], options: PlanSettings
) -> list[Change]:
    follower = _Follower(state_dicts, {rule.wrapper for rule in options.rules})
    changes = [change for path, node in contents.optimizers for change in follower.follow(dotted(path), node)]
    changes += [
        change for path, node in contents.shadows for change in follower.follow_shadows(dotted(path), node)
    ]
    for done in state_dicts:
        if done.target and done.section in follower.reordered:
            # The keys must keep the optimizer's order, or a second run would reorder the moments again.
            entries = done.section.entries
            done.section.entries = {
                key: entries[key] for key in (*done.target.slots, *entries) if key in entries
            }
    return changes


class _Follower:
    def __init__(self, state_dicts: list[MigratedDict], wrappers: set[str | None]) -> None:
        self.wrappers = wrappers
        self.models: list[Model] = []
        self.reordered: set[DictDraft] = set()
        self._alike: dict[DictDraft, list[DictDraft]] = {}
        self._is_fitted = {done.section for done in state_dicts if done.target}
        layouts: dict[Any, DictDraft] = {}
        for done in state_dicts:
            model = Model.of(done)
            # An EMA copy says nothing new, and would only make every link look doubtful.
            layout = tuple(
                (
                    without_segments(p.old_key, wrappers),
                    p.old_shape,
                    without_segments(p.new_key or "", wrappers),
                    p.new_shape,
                )
                for p in model.parameters
            )
            first = layouts.setdefault(layout, done.section)
            self._alike.setdefault(first, []).append(done.section)
            if first is done.section:
                self.models.append(model)

    def follow(self, path: str, optimizer: dict[Any, Any]) -> Iterator[Change]:
        groups = link(optimizer, [model.parameters for model in self.models], self.wrappers)
        yield from self._reshape(path, [entry for links in groups for entry in links])
        for group, links in zip(optimizer["param_groups"], groups, strict=True):
            yield from self._rearrange(path, optimizer, group, links)
        linked = {parameter for links in groups for entry in links for parameter in entry.likely}
        for model in self.models:
            new = tuple(successor.key for successor in model.successors if not successor.origins)
            if new and len(groups) > 1 and model.parameters and linked.issuperset(model.parameters):
                message = (
                    "the model has new parameters, and the file does not show in which group they belong"
                )
                yield Change(
                    RESET_STEP, Grade.UNDECIDED, message, path, new, "Add them with add_param_group."
                )
            if unnamed := tuple(p.old_key for p in model.unnamed if p in linked):
                message = "the model's own hooks rename these, so their moments can only go by position"
                grade = Grade.ASSUMED if model.is_in_step else Grade.UNDECIDED
                yield Change(ORDER_STEP, grade, message, path, unnamed, _CHECK_ORDER)

    def follow_shadows(self, path: str, holder: dict[Any, Any]) -> Iterator[Change]:
        """A list of averages is like an optimizer with one moment, except that none can start afresh."""
        group = {"params": list(range(len(holder["shadow_params"])))}
        states = {index: {"average": value} for index, value in enumerate(holder["shadow_params"])}
        changes = list(self.follow(path, {"state": states, "param_groups": [group]}))
        if any(change.grade is Grade.LOSSY for change in changes) and states.keys() != {*group["params"]}:
            message = "these averages are listed by position, and cannot follow the parameters that changed"
            yield Change(RESET_STEP, Grade.UNDECIDED, message, path, hint="Start a new average.")
        else:
            holder["shadow_params"] = [states[index]["average"] for index in group["params"]]
            yield from (replace(c, message=c.message.replace("moments", "averages")) for c in changes)

    def _reshape(self, path: str, links: list[Link]) -> Iterator[Change]:
        found: dict[tuple[str, Grade], dict[str, None]] = {}
        for entry in links:
            changed = [p for p in entry.likely if p.new_shape != p.old_shape]
            if not changed or not moments(entry.state) or "n_iter" in entry.state:
                continue
            if entry.shape is None and len(entry.likely) == 1:
                entry.state.clear()
                message = "left out factored moments, which cannot be reshaped with their parameter"
                yield Change(RESET_STEP, Grade.LOSSY, message, path, tuple(_names(changed)))
                continue
            grade = Grade.UNDECIDED
            if _agree(entry.likely) and entry.shape is not None:
                entry.state.update(
                    {k: reshaped(v, changed[0].new_shape) for k, v in moments(entry.state).items()}
                )
                grade = Grade.EXACT if _agree(entry.possible) else Grade.ASSUMED
            found.setdefault((changed[0].rule, grade), {}).update(dict.fromkeys(_names(changed)))
        for (rule, grade), keys in found.items():
            message, hint = _RESHAPE_TEXTS[grade]
            yield Change(rule, grade, message, path, tuple(keys), hint)

    def _rearrange(
        self, path: str, optimizer: dict[Any, Any], group: dict[Any, Any], links: list[Link]
    ) -> Iterator[Change]:
        candidates = {parameter for entry in links for parameter in entry.likely}
        before = [p for model in self.models for p in model.parameters if p in candidates]
        resolved = [entry.likely[0] for entry in links] if all(len(e.likely) == 1 for e in links) else None
        after = self._successors(candidates, is_whole=resolved == before)
        is_same_set = all(s.lineage.is_direct for s in after) and len(after) == len(before)
        moved = [old for old, new in zip(before, after, strict=False) if [old] != new.origins]
        is_named = names_of(group) is not None and resolved is not None
        has_state = any(entry.state for entry in links)

        if is_same_set and not has_state and not is_named:
            return
        if resolved is None or len(before) < len(links):
            if moved or not is_same_set or self._is_order_doubtful(after, links):
                message = "parameters changed, and the file does not show which moments are theirs"
                keys = tuple(_names(moved if is_same_set else [p for p in before if p.new_key is None]))
                yield Change(ORDER_STEP, Grade.UNDECIDED, message, path, keys, _CHECK_ORDER)
        elif not is_named and self._is_order_doubtful(after, links):
            message = "the model and the file order their parameters differently, and moments go by position"
            yield Change(ORDER_STEP, Grade.UNDECIDED, message, path, hint=_CHECK_ORDER)
        elif any(
            s.origins and not s.lineage.is_direct and s.origins[0].section not in self._is_fitted
            for s in after
        ):
            message = "parameters were replaced, and only the model shows in which order the new ones stand"
            keys = tuple(p.old_key for p in before if p.new_key is None)
            hint = f"Give {spell('model')}, or start with a new optimizer."
            yield Change(ORDER_STEP, Grade.UNDECIDED, message, path, keys, hint)
        elif moved and resolved != before and not is_named:
            message = "parameters changed places, and the optimizer did not have them in the model's order"
            yield Change(ORDER_STEP, Grade.UNDECIDED, message, path, tuple(_names(moved)), _CHECK_ORDER)
        else:
            if resolved != before:  # The author's own order stays.
                place = {parameter: index for index, parameter in enumerate(resolved)}
                after.sort(key=lambda s: min(place.get(origin, len(place)) for origin in s.origins))
                moved = []
            yield from self._carry_out(
                path, optimizer, group, dict(zip(resolved, links, strict=True)), after, moved
            )

    def _carry_out(
        self,
        path: str,
        optimizer: dict[Any, Any],
        group: dict[Any, Any],
        links: dict[Parameter, Link],
        after: list[Successor],
        moved: list[Parameter],
    ) -> Iterator[Change]:
        renamed = [p for p in links if p.new_key and p.new_key != p.old_key] if names_of(group) else []
        if not (moved or renamed or len(after) != len(links) or any(not s.lineage.is_direct for s in after)):
            return
        outcome = regroup(optimizer, group, links, after)
        if renamed:
            keys = tuple(p.old_key for p in renamed)
            yield Change(renamed[0].rule, Grade.EXACT, "renamed the parameters with their keys", path, keys)
        if outcome.reordered:
            self.reordered.update(section for p in links for section in self._alike[p.section])
            message = "rearranged the moments to follow their parameters"
            yield Change(ORDER_STEP, Grade.ASSUMED, message, path, tuple(outcome.reordered), _IN_MODEL_ORDER)
        for message, names in outcome.losses.items():
            yield Change(RESET_STEP, Grade.LOSSY, message, path, tuple(names))

    def _successors(self, parameters: set[Parameter], is_whole: bool) -> list[Successor]:
        """A group that held all of a model's parameters is taken to get its new ones too."""
        return [
            successor
            for model in self.models
            for takes_new in [is_whole and bool(model.parameters) and parameters.issuperset(model.parameters)]
            for successor in model.successors
            if (successor.origins[0] in parameters if successor.origins else takes_new)
        ]

    def _is_order_doubtful(self, after: list[Successor], links: list[Link]) -> bool:
        members = set(after)
        for model in self.models:
            order = [
                model.doubtful_order[s.key]
                for s in model.successors
                if s in members and s.key in model.doubtful_order
            ]
            if order != sorted(order) and all(entry.is_in_file_order for entry in links):
                return True
        return False


def _agree(candidates: Sequence[Parameter]) -> bool:
    return len({parameter.new_shape for parameter in candidates}) == 1


def _names(parameters: Sequence[Parameter]) -> list[str]:
    return [parameter.new_key or parameter.old_key for parameter in parameters]
