"""Makes optimizer state follow its parameters when rules reshape, rename, reorder or replace them."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ckptcompat.core.keys import without_segments
from ckptcompat.core.optimizer_kinds import is_flat, moments
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers.matching import StateMatch, match_states, names_of
from ckptcompat.engine.optimizers.parameters import NewParameter, OldParameter, ParameterMap
from ckptcompat.engine.optimizers.regrouping import RegroupResult, regroup
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.steps import ORDER, RESET
from ckptcompat.tensors.lazy import reshaped

_IN_MODEL_ORDER = "This holds if the optimizer gets its parameters in the order of model.parameters()."
_CHECK_ORDER = "Give the new optimizer its parameters in the order that the old one had."
_ASK_LIVE = "ckptcompat.load_state_dict(..., optimizer=) decides it from the live parameters."


def follow_parameters(
    parts: CheckpointParts, drafts: list[DictDraft], settings: PlanSettings
) -> list[Change]:
    """Remap every optimizer and every list of averages in place. No draft may be committed yet."""
    if not (parts.optimizers or parts.shadows) or not any(draft.changes or draft.model for draft in drafts):
        return []
    # Untouched state dicts count too: an optimizer may be theirs.
    by_node = {id(draft.node): draft for draft in drafts}
    listed = [by_node.pop(id(node), DictDraft(path, node)) for path, node in parts.state_dicts]
    wrappers = settings.rules.wrappers
    # An EMA copy says nothing new, and would only make every match look doubtful.
    copies: dict[Any, dict[DictDraft, ParameterMap]] = {}
    for draft in (*listed, *by_node.values()):
        parameters = ParameterMap.of(draft)
        copies.setdefault(_layout(parameters.before, wrappers), {})[draft] = parameters
    maps = [next(iter(alike.values())) for alike in copies.values()]

    remappers = []
    for path, node in parts.optimizers:
        remappers.append(OptimizerRemapper(maps, wrappers, dotted(path), "moments"))
        remappers[-1].follow(node)
    for path, node in parts.shadows:
        remappers.append(OptimizerRemapper(maps, wrappers, dotted(path), "averages"))
        remappers[-1].follow_averages(node)

    # The keys must keep the optimizer's order, or a second run would reorder the moments again.
    reordered = {draft for remapper in remappers for draft in remapper.reordered}
    for draft in (draft for alike in copies.values() if reordered.intersection(alike) for draft in alike):
        if draft.model:
            keys = *draft.model.entries, *draft.entries
            draft.entries = {key: draft.entries[key] for key in keys if key in draft.entries}
    return [change for remapper in remappers for change in remapper.changes]


def _layout(before: list[OldParameter], wrappers: Container[str]) -> tuple[Any, ...]:
    bare = partial(without_segments, segments=wrappers)
    return tuple((bare(p.old_key), p.old_shape, bare(p.new_key or ""), p.new_shape) for p in before)


@dataclass
class OptimizerRemapper:
    """Remaps the one optimizer, or list of averages, at `path`."""

    maps: list[ParameterMap]
    wrappers: Container[str]
    path: str
    # What the report calls the things that are kept for each parameter.
    noun: str
    changes: list[Change] = field(default_factory=list)
    # The state dicts whose parameters changed places.
    reordered: set[DictDraft] = field(default_factory=set)

    def follow(self, optimizer: dict[Any, Any]) -> None:
        groups = match_states(optimizer, [parameters.before for parameters in self.maps], self.wrappers)
        self._reshape([match for matches in groups for match in matches])
        for group, matches in zip(optimizer["param_groups"], groups, strict=True):
            self._rearrange(optimizer, group, matches)
        matched = {parameter for matches in groups for match in matches for parameter in match.likely}
        for parameters in self.maps:
            added = [new.key for new in parameters.after if not new.origins]
            if added and len(groups) > 1 and parameters.before and matched.issuperset(parameters.before):
                message = (
                    "the model has new parameters, and the file does not show in which group they belong"
                )
                self._report(RESET.id, Grade.UNDECIDED, message, added, "Add them with add_param_group.")
            if unnamed := [p.old_key for p in parameters.unnamed if p in matched]:
                message = f"the model's own hooks rename these, so their {self.noun} can only go by position"
                grade = Grade.ASSUMED if parameters.is_in_step else Grade.UNDECIDED
                self._report(ORDER.id, grade, message, unnamed, _CHECK_ORDER)

    def follow_averages(self, holder: dict[Any, Any]) -> None:
        """Treat a list of averages as an optimizer with one moment, except that none can start afresh."""
        group = {"params": list(range(len(holder["shadow_params"])))}
        states = {index: {"average": value} for index, value in enumerate(holder["shadow_params"])}
        self.follow({"state": states, "param_groups": [group]})
        has_loss = any(change.grade is Grade.LOSSY for change in self.changes)
        if has_loss and states.keys() != {*group["params"]}:
            self.changes.clear()
            message = "these averages are listed by position, and cannot follow the parameters that changed"
            self._report(RESET.id, Grade.UNDECIDED, message, (), "Start a new average.")
        else:
            holder["shadow_params"] = [states[index]["average"] for index in group["params"]]

    def _report(self, rule: str, grade: Grade, message: str, keys: Iterable[str], hint: str = "") -> None:
        self.changes.append(Change(rule, grade, message, self.path, tuple(keys), hint))

    def _reshape(self, matches: list[StateMatch]) -> None:
        found: dict[tuple[str, Grade], dict[str, None]] = {}
        for match in matches:
            changed = [p for p in match.likely if p.new_shape != p.old_shape]
            if not changed or not (tensors := moments(match.state)) or is_flat(match.state):
                continue
            if match.shape is None and len(match.likely) == 1:
                match.state.clear()
                message = f"left out factored {self.noun}, which cannot be reshaped with their parameter"
                self._report(RESET.id, Grade.LOSSY, message, _names(changed))
                continue
            grade = Grade.UNDECIDED
            if _agree(match.likely) and match.shape is not None:
                match.state.update({name: reshaped(v, changed[0].new_shape) for name, v in tensors.items()})
                grade = Grade.EXACT if _agree(match.possible) else Grade.ASSUMED
            found.setdefault((changed[0].rule, grade), {}).update(dict.fromkeys(_names(changed)))
        for (rule, grade), keys in found.items():
            if grade is Grade.UNDECIDED:
                message = f"cannot tell these parameters' {self.noun} from others of the same shape"
                self._report(rule, grade, message, keys, _ASK_LIVE)
            else:
                hint = _IN_MODEL_ORDER if grade is Grade.ASSUMED else ""
                self._report(rule, grade, f"reshaped the {self.noun} with their parameters", keys, hint)

    def _rearrange(self, optimizer: dict[Any, Any], group: dict[Any, Any], matches: list[StateMatch]) -> None:
        """Regroup if it is certain whose each entry is and where that parameter now stands. Else say why."""
        candidates = {parameter for match in matches for parameter in match.likely}
        before = [p for parameters in self.maps for p in parameters.before if p in candidates]
        resolved = [m.likely[0] for m in matches] if all(len(m.likely) == 1 for m in matches) else None
        after = self._new_parameters(candidates, is_whole=resolved == before)
        is_same_set = all(new.lineage.is_direct for new in after) and len(after) == len(before)
        moved = [old for old, new in zip(before, after, strict=False) if [old] != new.origins]
        gone = [p for p in before if p.new_key is None]
        ask = partial(self._report, ORDER.id, Grade.UNDECIDED)
        is_named = names_of(group) is not None and resolved is not None

        if is_same_set and not is_named and not any(match.state for match in matches):
            return
        if resolved is None or len(before) < len(matches):
            if moved or not is_same_set or self._is_order_doubtful(after, matches):
                message = f"parameters changed, and the file does not show which {self.noun} are theirs"
                ask(message, _names(moved if is_same_set else gone), _CHECK_ORDER)
        elif not is_named and self._is_order_doubtful(after, matches):
            message = (
                f"the model and the file order their parameters differently, and {self.noun} go by position"
            )
            ask(message, (), _CHECK_ORDER)
        elif any(new.origins and not (new.lineage.is_direct or new.origins[0].draft.model) for new in after):
            message = "parameters were replaced, and only the model shows in which order the new ones stand"
            hint = f"Give {spell('model')}, or start with a new optimizer."
            ask(message, _names(gone), hint)
        elif moved and resolved != before and not is_named:
            message = "parameters changed places, and the optimizer did not have them in the model's order"
            ask(message, _names(moved), _CHECK_ORDER)
        else:
            if resolved != before:  # The author's own order stays.
                place = {parameter: index for index, parameter in enumerate(resolved)}
                after.sort(key=lambda new: min(place.get(origin, len(place)) for origin in new.origins))
                moved = []
            renamed = [p for p in resolved if p.new_key and p.new_key != p.old_key] if is_named else []
            if renamed:
                keys = [p.old_key for p in renamed]
                self._report(renamed[0].rule, Grade.EXACT, "renamed the parameters with their keys", keys)
            if moved or renamed or not is_same_set:
                result = regroup(optimizer, group, dict(zip(resolved, matches, strict=True)), after)
                self._report_regrouping(result, resolved)

    def _report_regrouping(self, result: RegroupResult, parameters: list[OldParameter]) -> None:
        if result.reordered:
            self.reordered.update(parameter.draft for parameter in parameters)
            message = f"rearranged the {self.noun} to follow their parameters"
            self._report(ORDER.id, Grade.ASSUMED, message, result.reordered, _IN_MODEL_ORDER)
        if result.gone:
            self._report(RESET.id, Grade.LOSSY, "left out the state of parameters that are gone", result.gone)
        if result.fresh:
            message = (
                f"these parameters start without {self.noun}, since the file has none that could be theirs"
            )
            self._report(RESET.id, Grade.LOSSY, message, result.fresh)
        if result.has_lost_history:
            message = "left out the history of LBFGS, whose flat vectors do not fit the new parameters"
            self._report(RESET.id, Grade.LOSSY, message, ())

    def _new_parameters(self, old: set[OldParameter], is_whole: bool) -> list[NewParameter]:
        """What became of a group's parameters. One that held all of a model's gets its added ones too."""
        found = []
        for parameters in self.maps:
            takes_added = is_whole and bool(parameters.before) and old.issuperset(parameters.before)
            found += [x for x in parameters.after if (x.origins[0] in old if x.origins else takes_added)]
        return found

    def _is_order_doubtful(self, after: list[NewParameter], matches: list[StateMatch]) -> bool:
        members = set(after)
        for parameters in self.maps:
            position = parameters.doubtful_order
            order = [position[new.key] for new in parameters.after if new in members and new.key in position]
            if order != sorted(order) and all(match.is_in_file_order for match in matches):
                return True
        return False


def _agree(candidates: Sequence[OldParameter]) -> bool:
    return len({parameter.new_shape for parameter in candidates}) == 1


def _names(parameters: Sequence[OldParameter]) -> list[str]:
    return [parameter.new_key or parameter.old_key for parameter in parameters]
