"""Makes an ordinary optimizer state, with an entry and a name for each parameter, of a flat one."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.reports import Change
from ckptcompat.core.storage import dense_chunks
from ckptcompat.core.tree import StoredTensor
from ckptcompat.formats.cluster.deepspeed.model_file import ModelFile, Shapes

States = dict[str, dict[Any, Any]]
# Each parameter gets a copy of every entry, and no optimizer has nearly so many.
MOST_ENTRIES = 32


def by_parameter(
    model: ModelFile, groups: list[dict[Any, Any]], shapes: list[Shapes], states: States, shuffled_over: int
) -> dict[str, Any]:
    """`shuffled_over` is the number of ranks if the stage knows `round_robin_gradients`, and otherwise 1."""
    place = {key: index for index, key in enumerate(model.weights)}
    optimizer: dict[str, Any] = {"state": {}, "param_groups": []}
    ids = count()
    for group, rate in zip(groups, _rates(model, len(groups)), strict=True):
        names = [name for flat in group["params"] for name in shapes[flat]]
        unshuffled = _unshuffled(names, shuffled_over)
        if model.option("round_robin_gradients") or _is_ordered(unshuffled, place):
            names = unshuffled
        params = [next(ids) for _ in names]
        # Fused optimizers count their steps for a whole group, and torch's for each parameter.
        step = {"step": group["step"]} if "step" in group else {}
        for param, name in zip(params, names, strict=True):
            if state := states.get(name):
                optimizer["state"][param] = {key: _own(value) for key, value in (step | state).items()}
        optimizer["param_groups"].append(
            rate | _decay(model, group) | group | {"params": params, "param_names": names}
        )
    return optimizer


def left_out(reason: str) -> Change:
    return conversions.LEFT_OUT.change(f"left out the optimizer's state, since {reason}", "optimizer")


def _rates(model: ModelFile, groups: int) -> list[dict[str, Any]]:
    """What the scheduler knows of each group, for a checkpoint that saved no hyperparameters."""
    match model.saved.get("lr_scheduler"):
        case {"_last_lr": list(rates)} if len(rates) == groups:
            return [{"lr": rate} for rate in rates]
    return [{}] * groups


def _decay(model: ModelFile, group: dict[Any, Any]) -> dict[str, bool]:
    """DeepSpeed's own Adams save no sign of their kind, and its configuration's "Adam" is AdamW."""
    match model.saved.get("ds_config"):
        case {"optimizer": {"type": str(kind)} as chosen} if kind.lower() in ("adam", "adamw"):
            if "bias_correction" in group and isinstance(params := chosen.get("params", {}), dict):
                is_decoupled = kind.lower() == "adamw" or bool(params.get("adam_w_mode", True))
                return {"decoupled_weight_decay": is_decoupled}
    return {}


def _unshuffled(names: list[str], ranks: int) -> list[str]:
    """Undoes dealing the parameters out to the ranks in turn."""
    dealt = sorted(range(len(names)), key=lambda index: index % ranks)
    return [name for _, name in sorted(zip(dealt, names, strict=True))]


def _is_ordered(names: Sequence[str], place: Mapping[str, int]) -> bool:
    places = [place.get(name, -1) for name in names]
    return -1 not in places and places == sorted(places)


def _own(value: Any) -> Any:
    """An optimizer steps its counters in place, so no two parameters may share one."""
    if isinstance(value, StoredTensor) and value.numel == 1 and not value.shape:
        return StoredTensor.from_bytes(value.dtype, (), b"".join(dense_chunks(value)))
    return value
