"""BatchNorm and InstanceNorm."""

import torch

from ckptcompat.core.reports import Grade
from ckptcompat.models.layers.pickled import Outcome, PickledLayer

_STATISTICS = "running_mean", "running_var"


def instance_statistics(layer: PickledLayer) -> Outcome | None:
    """The running statistics, which it did not use, are dropped. They are kept and used in eval mode
    if it is from 0.1.12 or had `use_running_stats`."""
    if "track_running_stats" in layer:
        return None
    was_asked, is_first = layer.get("use_running_stats") is True, layer.predates("0.2.0")
    keys = layer.add(track_running_stats=was_asked or is_first)
    if was_asked:
        message = "an InstanceNorm with use_running_stats now uses its statistics only in eval mode"
        return Outcome(keys, Grade.LOSSY, message, "Keep that layer in eval mode while you train.")
    if is_first:
        message = (
            "an InstanceNorm from 0.1.12 uses its running statistics in eval mode, as inside a model then"
        )
        return Outcome(
            keys, Grade.ASSUMED, message, "Its own eval() did nothing: for that, call its train()."
        )
    return Outcome(keys) if layer.has_own_forward else _drop_statistics(layer)


def counter(layer: PickledLayer) -> Outcome | None:
    """`num_batches_tracked` starts at 0."""
    if "num_batches_tracked" in layer:
        return None
    mean = layer.get("running_mean")
    is_counted = layer.get("track_running_stats") and isinstance(mean, torch.Tensor)
    count = torch.zeros((), dtype=torch.long, device=mean.device) if is_counted else None
    layer.fields["_buffers"]["num_batches_tracked"] = count
    return Outcome(("num_batches_tracked",))


def untracked(layer: PickledLayer) -> Outcome | None:
    """If `track_running_stats` was turned off after it was built, the statistics are dropped:
    eval mode ignored them then, and would use them now."""
    if not layer.predates("1.6") or layer.get("track_running_stats") or layer.get("running_mean") is None:
        return None
    if layer.has_own_forward:
        message = f"torch ignored the statistics of an untracked {layer.cls.__name__}, and now uses them"
        return Outcome(
            _STATISTICS, Grade.UNDECIDED, message, "Set them to None, unless its forward reads them."
        )
    return _drop_statistics(layer)


def _drop_statistics(layer: PickledLayer) -> Outcome:
    layer.fields["_buffers"].update(dict.fromkeys((*_STATISTICS, "num_batches_tracked")))
    message = f"dropped the running statistics that {layer.cls.__name__} kept but did not use"
    return Outcome(_STATISTICS, Grade.LOSSY, message)
