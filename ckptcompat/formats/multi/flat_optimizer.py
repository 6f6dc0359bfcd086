"""Undoes `flatten_optimizer_state_dict=True`.

That saves `state.NAME.exp_avg` and `param_groups.NAME.lr`, group after group, and no list of the groups.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import groupby
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.keys import join
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.core.storage import dense_chunks
from ckptcompat.core.text import count, dotted
from ckptcompat.core.tree import StoredTensor, Tensor, TreePath, containers, leaves, tensors_in

_STATE, _GROUPS = "state.", "param_groups."
# Each parameter's options, or its state, by its name.
_ByName = dict[str, dict[str, Any]]


def unflatten_optimizers(checkpoint: Checkpoint, saved_order: Iterable[TreePath]) -> list[Change]:
    """Rewrite them in place. `saved_order` has the paths of all values; the tree's order is the ranks'."""
    root = checkpoint.root
    flat = [(path, node) for path, node in containers(root) if _seems_flat(node)]
    if not flat:
        return []
    places = {
        path[: level + 1]: place
        for place, path in enumerate(saved_order)
        for level, step in enumerate(path)
        if isinstance(step, str) and step.startswith(_GROUPS)
    }
    schedulers = [node.get("base_lrs") for _, node in find_parts(root).schedulers] if len(flat) == 1 else []
    rates = schedulers[0] if len(schedulers) == 1 and isinstance(schedulers[0], list) else None
    log = conversions.ConversionLog()
    for path, node in flat:
        own = [key for key in node if key.startswith((_STATE, _GROUPS))]
        options = _options(node, sorted(own, key=lambda key: places.get((*path, key), 0)))
        state = _state(node, options)
        if state is None or not all(map(_are_options, options.values())):
            continue
        groups = _groups(options, rates)
        for key in own:
            del node[key]
        node.update(state=state, param_groups=groups)
        checkpoint.unflattened += (dotted(path),)
        log.note(conversions.CONTAINER, "put a flattened optimizer's state back under its parameters", path)
        if not (_have_rates(groups, rates) or all("param_names" in group for group in groups)):
            message = (
                f"took neighbouring parameters with equal settings for one group, which gave "
                f"{count(len(groups), 'group')}: a flattened optimizer does not list its groups"
            )
            if rates and len(rates) != len(groups):
                message += f". The scheduler has {count(len(rates), 'rate')}"
            log.note(conversions.RANKS, message, (*path, "param_groups"))
    return log.changes()


def flatten_again(root: Any, places: Collection[str], changes: Iterable[Change]) -> tuple[Change, ...]:
    """Give the optimizers at these places their saved form. Returns the changes that still hold."""
    for path, node in find_parts(root).optimizers:
        if dotted(path) in places:
            state, groups = node.pop("state"), node.pop("param_groups")
            node.update(_dotted_entries(_STATE, state))
            for group in groups:
                options = {option: value for option, value in group.items() if option != "params"}
                node.update({f"{_GROUPS}{n}.{k}": v for n in group["params"] for k, v in options.items()})
    undone = {(conversions.CONTAINER.id, place) for place in places}
    undone |= {(conversions.RANKS.id, join(place, "param_groups")) for place in places}
    return tuple(c for c in changes if not (c.keys and all((c.rule, key) in undone for key in c.keys)))


def _dotted_entries(prefix: str, node: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _dotted_entries(f"{prefix}{key}.", value)
        else:
            yield f"{prefix}{key}", value


def _seems_flat(node: Any) -> bool:
    if not (isinstance(node, dict) and all(isinstance(key, str) for key in node)):
        return False
    if "state" in node or "param_groups" in node or not any(key.startswith(_GROUPS) for key in node):
        return False
    # Weights in the same dict would no longer be found.
    return not any(tensors_in([v for key, v in node.items() if not key.startswith((_STATE, _GROUPS))]))


def _are_options(entries: dict[str, Any]) -> bool:
    """As opposed to the weights of a layer that is called `param_groups`."""
    return not all(isinstance(value, Tensor) for value in entries.values())


def _options(node: dict[str, Any], keys: list[str]) -> _ByName:
    options: _ByName = {}
    for key in keys:
        if key.startswith(_GROUPS):
            name, _, option = key.removeprefix(_GROUPS).rpartition(".")
            options.setdefault(name, {})[option] = node[key]
    return options


def _state(node: dict[str, Any], names: _ByName) -> _ByName | None:
    """None unless each entry has a place of its own under a parameter."""
    state: _ByName = {name: {} for name in names}
    for key in (key for key in node if key.startswith(_STATE)):
        steps = key.removeprefix(_STATE).split(".")
        if len(steps) > limits.NESTING:
            raise limits.too_deep()
        cut = next((n for n in range(len(steps) - 1, 0, -1) if ".".join(steps[:n]) in names), None)
        if cut is None:
            return None
        holder = state[".".join(steps[:cut])]
        for step in steps[cut:-1]:  # Shampoo and the like nest their state.
            if not isinstance(holder := holder.setdefault(step, {}), dict):
                return None
        if steps[-1] in holder:
            return None
        holder[steps[-1]] = node[key]
    return {name: entries for name, entries in state.items() if entries}


def _groups(options: _ByName, rates: list[Any] | None) -> list[dict[str, Any]]:
    settings = {name: _comparable(entries) for name, entries in options.items()}
    runs = [list(run) for _, run in groupby(options, settings.__getitem__)]
    alike: dict[Hashable, list[str]] = {}
    for name in options:
        alike.setdefault(settings[name], []).append(name)
    apart, together = ([options[x[0]] | {"params": x} for x in lists] for lists in (runs, alike.values()))
    # Each stage of a pipeline lists its own part of every group.
    groups = together if _have_rates(together, rates) else apart
    for group in groups:
        names = group.get("param_names")
        if not (isinstance(names, list) and len(names) == len(group["params"])):
            group.pop("param_names", None)  # They go by position, so they would name others.
    return groups


def _have_rates(groups: list[dict[str, Any]], rates: list[Any] | None) -> bool:
    """Whether these are the groups that the scheduler counts."""
    return rates is not None and _comparable([g.get("initial_lr") for g in groups]) == _comparable(rates)


def _comparable(settings: Any) -> Hashable:
    """Equal for equal values, of which a rate may be a tensor."""
    return frozenset(
        (name, b"".join(dense_chunks(v)) if isinstance(v, StoredTensor) and v.numel == 1 else repr(v))
        for name, v in leaves(settings).items()
    )
