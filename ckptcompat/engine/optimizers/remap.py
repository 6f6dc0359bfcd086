"""Makes optimizer state follow its parameters when rules reshape, rename, reorder or replace them."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import Any

from ckptcompat.core.keys import layer_of
from ckptcompat.core.optimizer_kinds import is_elementwise, is_flat, moments
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import tensors_in
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers.group_order import misplaced_groups
from ckptcompat.engine.optimizers.matching import GroupMatch, StateMatch, candidates_of, names_of
from ckptcompat.engine.optimizers.orders import OldOrder
from ckptcompat.engine.optimizers.parameters import NewParameter, OldParameter, ParameterMap
from ckptcompat.engine.optimizers.regrouping import Regrouper, RegroupResult
from ckptcompat.engine.steps import ORDER, OWNER, RESET
from ckptcompat.tensors.lazy import reshaped

_IN_MODEL_ORDER = "This holds if the optimizer gets its parameters in the order of model.parameters()."
_CHECK_ORDER = "Give the new optimizer its parameters in the order that the old one had."
_ASK_LIVE = "ckptcompat.load_state_dict(..., optimizer=) decides it from the live parameters."


class OptimizerRemapper:
    """Remaps the one optimizer, or list of averages, at `path`."""

    def __init__(
        self,
        optimizer: dict[Any, Any],
        orders: dict[ParameterMap, OldOrder],
        wrappers: Container[str],
        path: str,
        noun: str,
    ) -> None:
        self._orders, self.maps, self.path = orders, list(orders), path
        # What the report calls the things that are kept for each parameter.
        self.noun = noun
        self.changes: list[Change] = []
        # The state dicts whose parameters changed places.
        self.reordered: set[DictDraft] = set()
        # Entries beside torch's two, such as the slow weights of a Lookahead.
        self._extras = [
            str(key)
            for key in optimizer.keys() - {"state", "param_groups"}
            if any(tensors_in(optimizer[key]))
        ]
        self._regrouper = Regrouper(optimizer, wrappers)
        before = (parameter for order in orders.values() for parameter in order.parameters)
        after = (new for parameters in orders for new in parameters.after)
        self._old_place = {parameter: index for index, parameter in enumerate(before)}
        self._new_place = {new: index for index, new in enumerate(after)}
        self._successors: dict[OldParameter, list[NewParameter]] = {}
        for new in self._new_place:
            if new.origins:
                self._successors.setdefault(new.origins[0], []).append(new)
        self._doubted = {parameters.draft for parameters, order in orders.items() if order.is_doubted}
        self._swapped = {parameter for order in orders.values() for parameter in order.swapped}

    def follow(self, groups: list[GroupMatch]) -> None:
        entries = [entry for group in groups for entry in group.entries]
        self._reshape(entries)
        # Groups with the same candidates have the same answer, and there may be thousands.
        for group in {
            (g.has_state, *(id(e.likely) for e in g.entries)): g for g in groups if g.resolved is None
        }.values():
            self._rearrange(group, len(groups))
        for group in groups:
            if group.resolved is not None:
                self._rearrange(group, len(groups))
        matched = candidates_of(entries)
        self._check_order(groups, matched)
        for parameters in self.maps:
            is_open = len(groups) > 1 and not groups[0].live and bool(parameters.before)
            if is_open and matched.issuperset(parameters.before) and (added := parameters.added()):
                message = (
                    "the model has new parameters, and the file does not show in which group they belong"
                )
                hint = "Add them with add_param_group."
                self._report(RESET.id, Grade.UNDECIDED, message, [new.key for new in added], hint)
            if unnamed := [p.old_key for p in parameters.unnamed if p in matched]:
                message = f"the model's own hooks rename these, so their {self.noun} can only go by position"
                grade = Grade.ASSUMED if parameters.is_in_step else Grade.UNDECIDED
                self._report(ORDER.id, grade, message, unnamed, _CHECK_ORDER)

    def _check_order(self, groups: list[GroupMatch], matched: set[OldParameter]) -> None:
        """Report what no group shows alone."""
        drafts, is_live = {parameter.draft for parameter in matched}, bool(groups and groups[0].live)
        orders = [order for parameters, order in self._orders.items() if parameters.draft in drafts]
        is_named = all(group.is_named for group in groups)
        # Sorted keys are no sign that the model changed, and live groups have shown that they fit.
        is_unknown = any(x.is_unknown and not (is_live and (x.were_sorted or is_named)) for x in orders)
        if is_unknown and (len(groups) > 1 or any(group.has_state for group in groups)):
            message = (
                f"left the {self.noun} in place, though the model and the file order their layers differently"
            )
            self._report(ORDER.id, Grade.ASSUMED, message, (), _CHECK_ORDER)
        old_place = self._old_place
        if (
            is_named
            and all(group.resolved for group in groups)
            and any(order.were_sorted for order in orders)
        ):
            old_place = {
                p: index for index, p in enumerate(p for group in groups for p in group.resolved or ())
            }
        new_place = {old: self._new_place[made[0]] for old, made in self._successors.items()}
        if keys := _names(misplaced_groups(groups, old_place, new_place)):
            message = "layers with groups of their own changed places, and groups' rates go by position"
            self._report(ORDER.id, Grade.UNDECIDED, message, keys, _CHECK_ORDER)

    def _report(self, rule: str, grade: Grade, message: str, keys: Iterable[str], hint: str = "") -> None:
        self.changes.append(Change(rule, grade, message, self.path, tuple(keys), hint))

    def _reshape(self, entries: list[StateMatch]) -> None:
        alike: dict[int, list[StateMatch]] = {}
        for entry in entries:
            if not is_flat(entry.state):
                alike.setdefault(id(entry.likely), []).append(entry)
        for same in alike.values():
            likely = same[0].likely
            changed = [p for p in likely if p.new_shape != p.old_shape]
            # One number for the whole parameter holds for any shape.
            shaped = [
                e
                for e in same
                if changed and any(v.shape or not changed[0].old_shape for v in moments(e.state).values())
            ]
            if not shaped:
                continue
            report = partial(self._report, keys=_names(changed))
            is_plain = all(is_elementwise(entry.state, changed[0].old_shape) for entry in shaped)
            if is_plain and _agree(likely):
                for entry in shaped:
                    entry.state.update(
                        {k: reshaped(v, changed[0].new_shape) for k, v in moments(entry.state).items()}
                    )
                grade, hint = (
                    (Grade.EXACT, "") if _agree(same[0].possible) else (Grade.ASSUMED, _IN_MODEL_ORDER)
                )
                report(changed[0].rule, grade, f"reshaped the {self.noun} with their parameters", hint=hint)
            elif len(likely) == 1:
                shaped[0].state.clear()
                message = f"left out factored {self.noun}, which cannot be reshaped with their parameter"
                report(RESET.id, Grade.LOSSY, message)
            else:
                message = f"cannot tell these parameters' {self.noun} from others of the same shape"
                report(changed[0].rule, Grade.UNDECIDED, message, hint=_ASK_LIVE)

    def _rearrange(self, group: GroupMatch, group_count: int) -> None:
        """Regroup if it is certain whose each entry is and where that parameter now stands. Else say why."""
        before = sorted(candidates_of(group.entries), key=self._old_place.__getitem__)
        resolved = group.resolved if len(before) == len(group.entries) else None
        after = self._new_parameters(group, before, resolved)
        is_same_set = all(new.lineage.is_direct for new in after) and len(after) == len(before)
        moved = [old for old, new in zip(before, after, strict=False) if [old] != new.origins]
        gone = [p for p in before if p.new_key is None]
        ask = partial(self._report, ORDER.id, Grade.UNDECIDED)
        is_named = group.is_named and resolved is not None
        has_own_order = resolved != before or bool(group.live and not group.live.is_in_model_order)
        if group.is_as_live and group.live and group.live.is_sorted:  # Its order never was the model's.
            moved = []

        if is_same_set and not (is_named or group.has_state) and (resolved is not None or group_count == 1):
            return
        if resolved is None:
            if moved or not is_same_set:
                kept = self.noun if group.has_state else "groups"
                message = f"parameters changed, and the file does not show which {kept} are theirs"
                ask(message, _names(moved if is_same_set else gone), _CHECK_ORDER)
        elif not is_named and any(parameter.draft in self._doubted for parameter in moved):
            message = (
                f"the model and the file order their parameters differently, and {self.noun} go by position"
            )
            ask(message, (), _CHECK_ORDER)
        elif any(new.origins and not (new.lineage.is_direct or new.origins[0].draft.model) for new in after):
            message = "parameters were replaced, and only the model shows in which order the new ones stand"
            ask(message, _names(gone), f"Give {spell('model')}, or start with a new optimizer.")
        elif group.live and (is_named or group.is_as_live) and set(after) != set(group.live.members):
            self._refuse_members(group, after)
        elif (
            not is_named
            and has_own_order
            and (moved or (group.live and not (is_same_set or group.is_as_live)))
        ):
            message = "parameters changed places, and the optimizer does not have them in the model's order"
            ask(message, _names(moved or gone), _CHECK_ORDER)
        else:
            self._regroup(group, resolved, after, moved if has_own_order else None)

    def _new_parameters(
        self, group: GroupMatch, before: list[OldParameter], resolved: list[OldParameter] | None
    ) -> list[NewParameter]:
        """What became of a group's parameters, with those that the model adds to it, in the model's order."""
        after = [new for old in before for new in self._successors.get(old, ())]
        if group.live:
            added = [new for new in group.live.members if new and not new.origins]
            after += added if resolved and len(after) + len(added) == len(group.live.members) else ()
        elif resolved == before:  # One that held all of a model's parameters gets its new ones too.
            counts = Counter(parameter.draft for parameter in before)
            whole = (each for each in self.maps if counts[each.draft] == len(each.before) > 0)
            after += [new for parameters in whole for new in parameters.added()]
        return sorted(after, key=self._new_place.__getitem__)

    def _refuse_members(self, group: GroupMatch, after: list[NewParameter]) -> None:
        members = set(group.live.members if group.live else ())
        if not (others := [new for new in after if new not in members]):
            return  # The live group is larger, which its size shows.
        if (draft := others[0].origins[0].draft) is not self.maps[0].draft:
            self._report(OWNER.id, Grade.UNDECIDED, f"its parameters are those of {draft.name!r}", ())
        else:
            keys = summarize_keys(new.key for new in others)
            message = f"a group of it is for {keys}, which the same group of the optimizer lacks"
            self._report(ORDER.id, Grade.UNDECIDED, message, (), _CHECK_ORDER)

    def _regroup(
        self,
        group: GroupMatch,
        resolved: list[OldParameter],
        after: list[NewParameter],
        moved_in_own_order: list[OldParameter] | None,
    ) -> None:
        is_proved = bool(group.live) and group.is_named
        if group.live and (group.is_named or group.is_as_live):
            after = [new for new in group.live.members if new]
        elif moved_in_own_order is not None:  # The author's own order stays.
            place = {parameter: index for index, parameter in enumerate(resolved)}
            after.sort(
                key=lambda new: min((place.get(old, len(place)) for old in new.origins), default=len(place))
            )
            if moved_in_own_order:
                message = (
                    f"parameters changed places, but the {self.noun} keep the order of their saved names"
                )
                self._report(ORDER.id, Grade.ASSUMED, message, _names(moved_in_own_order), _CHECK_ORDER)
        swapped = [parameter for parameter in resolved if parameter in self._swapped]
        if not group.is_named and len({layer_of(p.old_key) for p in swapped}) < len(swapped):
            message = f"left the {self.noun} in place, though the file lists these in another order"
            hint = "That is right if they changed places after the optimizer was built, as by prune.remove."
            self._report(ORDER.id, Grade.ASSUMED, message, _names(swapped), hint)
        is_in_place = [new.origins if new.lineage.is_direct else [] for new in after] == [
            [p] for p in resolved
        ]
        if not is_in_place or (names_of(group.saved) and any(p.new_key != p.old_key for p in resolved)):
            result = self._regrouper.regroup(group, dict(zip(resolved, group.entries, strict=True)), after)
            self._report_regrouping(result, resolved, is_proved)

    def _report_regrouping(
        self, result: RegroupResult, parameters: list[OldParameter], is_proved: bool
    ) -> None:
        if result.renamed:
            keys = [parameter.old_key for parameter in result.renamed]
            self._report(result.renamed[0].rule, Grade.EXACT, "renamed the parameters with their keys", keys)
        if result.reordered:
            self.reordered.update(parameter.draft for parameter in parameters)
            message = f"rearranged the {self.noun} to follow their parameters"
            is_exact = is_proved and not result.has_carried
            grade, hint = (Grade.EXACT, "") if is_exact else (Grade.ASSUMED, _IN_MODEL_ORDER)
            self._report(ORDER.id, grade, message, result.reordered, hint)
        if self._extras and (result.reordered or result.gone or result.fresh):
            message = "parameters changed, and these entries of the optimizer cannot follow them"
            self._report(ORDER.id, Grade.UNDECIDED, message, sorted(self._extras), "Start a new optimizer.")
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


def _agree(candidates: Sequence[OldParameter]) -> bool:
    return all(parameter.new_shape == candidates[0].new_shape for parameter in candidates)


def _names(parameters: Sequence[OldParameter]) -> list[str]:
    return [parameter.new_key or parameter.old_key for parameter in parameters]
