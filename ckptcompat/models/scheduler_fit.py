"""Checks a saved state against a live scheduler, which would take any dict as its attributes."""

from typing import Any

from ckptcompat.core.parts import DictAt
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import SchedulerSpec
from ckptcompat.engine.optimizers.owners import nearness

# Fields that some releases of a scheduler have and others lack. Its constructor sets them.
_PASSING_FIELDS = frozenset(
    {"verbose", "default_min_lr", "use_beta1", "mode_worse", "is_better", "anneal_func", "scale_fn"}
)
# With one item for each member, or for each of the optimizer's groups. The last is timm's.
_COUNTED_FIELDS = "_schedulers", "base_lrs", "min_lrs", "base_values"


def objection(spec: SchedulerSpec, live: dict[Any, Any], saved: Any) -> str:
    """Why a saved state does not fit a scheduler whose own state is `live`. Empty if it does."""
    if not isinstance(saved, dict):
        return "it is malformed"
    name, differing = spec.classes[0].rpartition(".")[2], differing_fields(live, saved)
    # An author's class may gain fields as it steps, or with a new version, but hardly both gain and lose.
    is_nested = differing <= {*map(str, saved)} or differing <= {*map(str, live)}
    is_related = not live or not live.keys().isdisjoint(saved)
    if differing and (spec.classes[0].startswith("torch.optim.") or not (is_nested and is_related)):
        return f"it differs from {name} in having or lacking {', '.join(sorted(differing))}"
    for field in _COUNTED_FIELDS:
        own, other = live.get(field), saved.get(field, live.get(field))
        if isinstance(own, list) and not (isinstance(other, list | tuple) and len(other) == len(own)):
            return f"it has another number of {field.strip('_')} than {name}"
    members = zip(spec.members, live.get("_schedulers", ()), saved.get("_schedulers", ()), strict=False)
    return next(
        (objection(*member) for member in members if isinstance(member[1], dict) and objection(*member)), ""
    )


def differing_fields(live: dict[Any, Any], saved: dict[Any, Any]) -> set[str]:
    fields = {*map(str, saved)} ^ {*map(str, live)}
    return {key for key in fields - _PASSING_FIELDS if key[:1] != "_" or key == "_schedulers"}


def other_owner(scheduler: DictAt, optimizer: DictAt, optimizers: list[DictAt]) -> str:
    """Why a saved scheduler is not that of this saved optimizer, but of another. Empty if it may be."""

    def claim(owner: DictAt) -> tuple[int, bool]:
        rates = [group.get("initial_lr") for group in owner[1]["param_groups"]]
        return nearness(owner[0], scheduler[0]), rates == scheduler[1].get("base_lrs")

    if not any(node is optimizer[1] for _, node in optimizers):
        return ""
    best = max((other for other in optimizers if other[1] != optimizer[1]), key=claim, default=optimizer)
    return f"it is the scheduler of {dotted(best[0])!r}" if claim(best) > claim(optimizer) else ""


def is_elsewhere(scheduler: Any, saved: dict[Any, Any]) -> bool:
    """Whether the live optimizer has other rates than the saved scheduler had reached."""
    rates = [group["lr"] for group in getattr(getattr(scheduler, "optimizer", None), "param_groups", ())]
    reached = saved.get("_last_lr")
    if isinstance(reached, list) and all(type(rate) is float for rate in rates):
        return reached != rates
    return bool(saved.get("last_epoch"))
