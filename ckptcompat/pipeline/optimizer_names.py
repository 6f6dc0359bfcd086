"""Keys optimizer state by the names of the parameters, as torch's `get_state_dict` does."""

from collections.abc import Container
from typing import Any

from ckptcompat.core.conversions import FORMAT
from ckptcompat.core.options import spell
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers import matching
from ckptcompat.engine.optimizers.decay_groups import match_by_decay
from ckptcompat.engine.optimizers.matching import GroupMatch, Pool
from ckptcompat.engine.optimizers.parameters import OldParameter, ParameterMap
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.steps import ORDER

_BY_NAME = "keyed the state by the names of its parameters"
_IN_ORDER = "each group had them in the order of model.parameters()"


def key_by_name(plan: Plan, wrappers: Container[str]) -> list[Change]:
    """Change each optimizer of the planned tree in place, or say why it stays as it is."""
    parts, changes = find_parts(plan.root), []
    drafts = [DictDraft(*saved) for saved in parts.state_dicts]
    if plan.selected:
        drafts.insert(0, DictDraft(plan.selected.path, plan.selected.node, plan.selected.model))
    # An average of the weights has the same names, and so says nothing new.
    maps = [*map(ParameterMap.of, {frozenset(draft.node): draft for draft in reversed(drafts)}.values())]
    doubted = {c.path for c in plan.changes if c.rule == ORDER.id and c.grade is Grade.UNDECIDED}
    for path, optimizer in parts.optimizers:
        ids = [param for group in optimizer["param_groups"] for param in group["params"]]
        if all(isinstance(param, str) for param in ids):
            continue
        groups = matching.unmatched_groups(optimizer, maps)
        matching.match_by_name(groups, maps, wrappers)
        condition = ""
        if dotted(path) not in doubted and maps:
            condition = _match_unnamed(groups, maps)
        names, is_proved = _names(groups, has_weights=bool(maps))
        is_numbered = all(isinstance(param, int) for param in ids)
        if not (is_numbered and len(set(names)) == len(set(ids)) == len(ids)) or not (
            is_proved or all(map(_shows_order, maps))
        ):
            changes.append(_by_position(dotted(path), has_model=plan.fit is not None))
            continue
        _rekey(optimizer, dict(zip(ids, names, strict=True)))
        hint = "" if is_proved else f"This holds if {condition or _IN_ORDER}."
        grade = Grade.EXACT if is_proved else Grade.ASSUMED
        changes.append(Change(FORMAT.id, grade, _BY_NAME, dotted(path), hint=hint))
    return changes


def _match_unnamed(groups: list[GroupMatch], maps: list[ParameterMap]) -> str:
    """Match the groups that names did not, and return what that takes on trust."""
    orders = [_in_order(parameters, groups) for parameters in maps]
    matching.match_by_order(groups, orders)
    if all(group.resolved is not None for group in groups):
        return _IN_ORDER
    for parameters, order in zip(maps, orders, strict=True):
        if model := parameters.draft.model:
            trained = [parameter for parameter in order if not model.entries[parameter.old_key].is_frozen]
            by_name = sorted(trained, key=_name)  # As minGPT and its heirs list them.
            for listed, condition in ((trained, _IN_ORDER), (by_name, "each group had them sorted by name")):
                if match_by_decay(groups, listed, model):
                    return f"{condition}, and biases did not decay"
    return _IN_ORDER


def _in_order(parameters: ParameterMap, groups: list[GroupMatch]) -> list[OldParameter]:
    """In the model's order if there is one, and without its frozen ones if the groups allow that."""
    if not (model := parameters.draft.model):
        return parameters.before
    known = [parameter for parameter in parameters.before if parameter.old_key in model.entries]
    # A file may hold a tied parameter as equal copies, which have one place.
    places = {parameters.position[parameter.old_key]: parameter for parameter in reversed(known)}
    ordered = [places[place] for place in sorted(places)]
    trained = [parameter for parameter in ordered if not model.entries[parameter.old_key].is_frozen]
    is_all = len(trained) == sum(len(group.entries) for group in groups)
    return trained if is_all and Pool(trained).holds(groups) else ordered


def _shows_order(parameters: ParameterMap) -> bool:
    """Sorted keys, as safetensors has them, are no evidence of the model's order."""
    keys = list(parameters.draft.node)
    return bool(parameters.draft.model) or keys != sorted(keys)


def _names(groups: list[GroupMatch], has_weights: bool) -> tuple[list[str], bool]:
    """The names as far as they are known, and whether they hold in whatever order a group was built."""
    names: list[str] = []
    is_proved = True
    for group in groups:
        saved, resolved = matching.names_of(group.saved), group.resolved
        if saved and group.is_named and resolved:
            names += map(_name, resolved, saved)
        elif saved and (group.is_named or not has_weights):
            names += saved
        elif resolved is not None:
            names += map(_name, resolved)
            is_proved &= all(len(entry.possible) == 1 for entry in group.entries)
            is_proved &= all(len(p.old_keys) == 1 or p.draft.model for p in resolved)
    return names, is_proved


def _name(parameter: OldParameter, saved: str = "") -> str:
    """Of a tied parameter's names, torch takes the model's first."""
    model = parameter.draft.model
    if not model or parameter.old_key not in model.entries:
        return saved if saved in parameter.old_keys else parameter.old_key
    tie = model.entries[parameter.old_key].tie
    return next(key for key, entry in model.entries.items() if entry.tie == tie)


def _rekey(optimizer: dict[Any, Any], names: dict[int, str]) -> None:
    optimizer["state"] = {names.get(key, key): state for key, state in optimizer["state"].items()}
    optimizer["param_groups"] = [
        group | {"params": [names[param] for param in group["params"]]} for group in optimizer["param_groups"]
    ]


def _by_position(path: str, has_model: bool) -> Change:
    message = "kept the state by position, since nothing shows the names that get_state_dict keys it by"
    live = (
        "Build the optimizer as the run did, and give this input to ckptcompat.load_state_dict(..., "
        "optimizer=); dcp.save of get_state_dict then has the names."
    )
    hint = live if has_model else f"{spell('model')} may decide it. If not: {live}"
    return Change(FORMAT.id, Grade.UNDECIDED, message, path, hint=hint)
