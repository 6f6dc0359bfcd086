"""What any module holds, and the layers that only hold others."""

import torch
from torch import nn

from ckptcompat.core.reports import Grade
from ckptcompat.models.layers.pickled import REGISTRIES, Outcome, PickledLayer


def dotted_names(layer: PickledLayer) -> Outcome | None:
    """A child such as `norm.1` becomes `norm1`, since `load_state_dict` cannot find it otherwise."""
    if not layer.predates("1.0"):
        return None
    keys = tuple(name for registry in REGISTRIES for name in layer.fields[registry] if "." in name)
    if not keys:
        return None
    new = {name: name.replace(".", "") for name in keys}
    if len(set(new.values())) < len(new) or any(name in layer for name in new.values()):
        message = "names with dots make load_state_dict fail, and without the dots they would clash"
        return Outcome(keys, Grade.UNDECIDED, message, "Load into this model with strict=False.")
    for registry in REGISTRIES:
        members = layer.fields[registry]
        layer.fields[registry] = {new.get(name, name): member for name, member in members.items()}
    return Outcome(keys, Grade.ASSUMED, "took the dots out of names, where torch no longer allows them")


def backward_hooks(layer: PickledLayer) -> Outcome | None:
    """Backward hooks are marked as the old kind, or torch would pass over them."""
    if not layer.fields["_backward_hooks"] or layer.fields["_is_full_backward_hook"] is not None:
        return None
    layer.fields["_is_full_backward_hook"] = False
    return Outcome(("_is_full_backward_hook",))


def parameter_index(layer: PickledLayer) -> Outcome:
    """The length or the keys, taken from its parameters."""
    names = layer.fields["_parameters"]
    if issubclass(layer.cls, nn.ParameterList):
        return Outcome(layer.add(_size=len(names)))
    return Outcome(layer.add(_keys=dict.fromkeys(names)))


def devices(layer: PickledLayer) -> Outcome | None:
    """GPUs that this machine lacks leave `device_ids`. Without the first, it just calls its module."""
    saved = layer.get("device_ids")
    if not saved or getattr(layer.get("src_device_obj"), "type", "cuda") != "cuda":
        return None
    indices = [device if isinstance(device, int) else torch.device(device).index or 0 for device in saved]
    count = torch.cuda.device_count()
    present = [index for index in indices if index < count] if indices[0] < count else []
    layer.fields["device_ids"] = present
    keys = layer.add(src_device_obj=torch.device("cuda", present[0])) if present else ()
    if present == indices:
        return Outcome(keys)
    if present and layer.get("output_device") not in (*range(count), -1):
        layer.fields["output_device"] = present[0]
    where = f"GPUs {present}" if present else "the device of its weights"
    message = f"DataParallel ran on GPUs that this machine lacks, and now runs on {where}"
    return Outcome(("device_ids",), Grade.ASSUMED, message, "In training, BatchNorm sees other batch sizes.")


def distributed(layer: PickledLayer) -> Outcome | None:
    """A `DistributedDataParallel` becomes a `DataParallel`, and no longer averages gradients."""
    if "broadcast_buffers" not in layer.fields:
        return None
    kept = {*vars(nn.Module()), "device_ids", "output_device", "src_device_obj", "dim"}
    for name in layer.fields.keys() - kept:
        del layer.fields[name]
    layer.fields["device_ids"] = layer.get("device_ids") or []
    message = "DistributedDataParallel became DataParallel, which shares no gradients between processes"
    return Outcome(("module",), Grade.LOSSY, message, "To train on many processes, wrap its module anew.")
