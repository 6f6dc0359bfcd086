"""Makes optimizer state follow its parameters when rules reshape, rename or reorder them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckptcompat.engine.contents import Located
from ckptcompat.engine.optimizer_links import Link, Parameter, link, moments, parameters_of
from ckptcompat.engine.section import Section, layer_of
from ckptcompat.engine.target import Target
from ckptcompat.reports import Change, Grade
from ckptcompat.text import dotted

ORDER_STEP = "optimizer/order"


@dataclass
class Rewritten:
    """A state dict after the rules, before it is committed."""

    section: Section
    changes: list[Change]
    target: Target | None = None


def follow_parameters(optimizers: list[Located], state_dicts: list[Rewritten]) -> list[Change]:
    if not optimizers or not any(done.changes or done.target for done in state_dicts):
        return []
    follower = _Follower(state_dicts)
    changes = [change for path, node in optimizers for change in follower.follow(dotted(path), node)]
    for done in state_dicts:
        if done.target and done.section in follower.reordered:
            # The keys must keep the optimizer's order, or a second run would reorder the moments again.
            entries = done.section.entries
            done.section.entries = {
                key: entries[key] for key in (*done.target.slots, *entries) if key in entries
            }
    return changes


class _Follower:
    def __init__(self, state_dicts: list[Rewritten]) -> None:
        self.models: list[list[Parameter]] = []
        self.rule_of: dict[Parameter, str] = {}
        self.new_position: dict[Parameter, int] = {}
        # The model's order, where it may differ from the file's only because the keys were shuffled.
        self.doubtful_position: dict[Parameter, int] = {}
        self.reordered: set[Section] = set()
        self._alike: dict[Section, list[Section]] = {}
        layouts: dict[Any, Section] = {}
        for done in state_dicts:
            parameters = parameters_of(done.section, done.target)
            # An EMA copy says nothing new, and would only make every link look doubtful.
            layout = tuple((p.old_key, p.old_shape, p.new_key, p.new_shape) for p in parameters)
            first = layouts.setdefault(layout, done.section)
            self._alike.setdefault(first, []).append(done.section)
            if first is done.section:
                self._add(done, parameters)

    def _add(self, done: Rewritten, parameters: list[Parameter]) -> None:
        self.models.append(parameters)
        start = len(self.new_position)
        rules = {key: change.rule for change in done.changes if change.applied for key in change.keys}
        last_rule = next((change.rule for change in reversed(done.changes) if change.applied), "")
        in_file = {key: index for index, key in enumerate(done.section.entries)}
        in_model = {key: index for index, key in enumerate(done.target.slots)} if done.target else {}
        is_trusted = all(p.new_key in in_model for p in parameters) and _is_in_saved_order(done.section.node)
        is_doubtful = not is_trusted and list(done.section.node) != sorted(done.section.node)
        order: dict[Any, int] = in_model if is_trusted else in_file
        for index, parameter in enumerate(sorted(parameters, key=lambda p: order.get(p.new_key, 0))):
            self.new_position[parameter] = start + index
            self.rule_of[parameter] = rules.get(parameter.new_key or "", last_rule)
            if is_doubtful and parameter.new_key in in_model:
                self.doubtful_position[parameter] = start + in_model[parameter.new_key]

    def follow(self, path: str, optimizer: dict[Any, Any]) -> Iterator[Change]:
        groups = link(optimizer, self.models)
        yield from self._reshape(path, [entry for links in groups for entry in links])
        for group, links in zip(optimizer["param_groups"], groups, strict=True):
            yield from self._rename(path, group, links)
            yield from self._reorder(path, group, links)

    def _reshape(self, path: str, links: list[Link]) -> Iterator[Change]:
        found: dict[tuple[str, Grade], dict[str, None]] = {}
        for entry in links:
            reshaped = [p for p in entry.likely if p.new_shape != p.old_shape]
            if entry.shape is None or not reshaped:
                continue
            views = {
                name: tensor.reshaped(reshaped[0].new_shape) for name, tensor in moments(entry.state).items()
            }
            if _agree(entry.likely) and all(views.values()):
                entry.state.update(views)
                grade = Grade.EXACT if _agree(entry.possible) else Grade.ASSUMED
            else:
                grade = Grade.UNDECIDED
            found.setdefault((self.rule_of[reshaped[0]], grade), {}).update(dict.fromkeys(_names(reshaped)))
        for (rule, grade), keys in found.items():
            message, hint = _RESHAPE_TEXTS[grade]
            yield Change(rule, grade, message, path, tuple(keys), hint)

    def _rename(self, path: str, group: dict[Any, Any], links: list[Link]) -> Iterator[Change]:
        names, parameters = group.get("param_names"), _resolved(links)
        if parameters and names == [p.old_key for p in parameters] != _names(parameters):
            group["param_names"] = _names(parameters)
            renamed = [p for p in parameters if p.new_key != p.old_key]
            keys = tuple(p.old_key for p in renamed)
            yield Change(
                self.rule_of[renamed[0]], Grade.EXACT, "renamed param_names with their keys", path, keys
            )

    def _reorder(self, path: str, group: dict[Any, Any], links: list[Link]) -> Iterator[Change]:
        parameters = _resolved(links)
        candidates = {parameter for entry in links for parameter in entry.likely}
        before = [parameter for model in self.models for parameter in model if parameter in candidates]
        after = sorted(before, key=self.new_position.__getitem__)
        moved = [old for old, new in zip(before, after, strict=True) if old is not new]
        modelled = [self.doubtful_position[p] for p in after if p in self.doubtful_position]

        if parameters == before and modelled != sorted(modelled):
            message = "the model and the file order their parameters differently, and moments go by position"
            yield Change(ORDER_STEP, Grade.UNDECIDED, message, path, hint=_CHECK_ORDER)
        elif moved and parameters == before:
            order = sorted(range(len(links)), key=lambda index: self.new_position[before[index]])
            for name in ("params", "param_names"):
                if isinstance(group.get(name), list) and len(group[name]) == len(order):
                    group[name] = [group[name][index] for index in order]
            self.reordered.update(section for p in moved for section in self._alike[p.section])
            message = "reordered the moments to follow their parameters"
            yield Change(ORDER_STEP, Grade.ASSUMED, message, path, tuple(_names(moved)), _IN_MODEL_ORDER)
        elif moved:
            message = "parameters changed places, and the file does not show which moments are theirs"
            yield Change(ORDER_STEP, Grade.UNDECIDED, message, path, tuple(_names(moved)), _CHECK_ORDER)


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


def _is_in_saved_order(node: dict[str, Any]) -> bool:
    """Whether `_metadata`, which lists the layers in the old model's order, vouches for that of the keys."""
    metadata = getattr(node, "_metadata", None)
    positions = {layer: index for index, layer in enumerate(metadata)} if isinstance(metadata, dict) else {}
    order = [positions.get(layer_of(key), -1) for key in node]
    return -1 not in order and order == sorted(order)


def _agree(candidates: Sequence[Parameter]) -> bool:
    return len({parameter.new_shape for parameter in candidates}) == 1


def _resolved(links: list[Link]) -> list[Parameter] | None:
    return [entry.likely[0] for entry in links] if all(len(entry.likely) == 1 for entry in links) else None


def _names(parameters: Sequence[Parameter]) -> list[str]:
    return [parameter.new_key or parameter.old_key for parameter in parameters]
