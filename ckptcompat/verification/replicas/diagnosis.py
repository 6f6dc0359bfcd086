"""Turns an error on a GPU or in a replica into a finding that names its cause."""

import linecache
import re
import traceback
from types import FrameType

import torch

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception, summarize_keys
from ckptcompat.verification.attributes import Holder, holders, registered
from ckptcompat.verification.devices import HOST, DeviceSet, DeviceTag
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.out_of_memory import out_of_memory
from ckptcompat.verification.passes import raised
from ckptcompat.verification.replicas import gathering
from ckptcompat.verification.replicas.runs import RunResult
from ckptcompat.workers import locations

# What torch's errors say: of tensors on two devices, of one being the CPU, and of `.numpy()` on a GPU.
_MIX = re.compile(
    r"same device|be either on cpu or on|is on cpu|but got .* on cpu"
    # Convolutions word a difference of device like one of dtype. Only the first has one type of CUDA.
    r"|\(torch\.cuda\.\w+\) and \w+ type \(torch\.\w+\)|\(torch\.\w+\) and \w+ type \(torch\.cuda\.\w+\)",
    re.I,
)
_LENGTHS = re.compile(r"'lengths' argument should be a 1D CPU .* cuda")
_ON_CPU, _TO_NUMPY = "cpu", "to numpy"
# What the user's line may say.
_FACTORY_CALL = re.compile(
    r"\btorch\.(zeros|ones|empty|full|arange|linspace|eye|rand|randn|tensor|from_numpy)\("
)
_Cause = tuple[str, list[str], str]
_FIXES = {
    "shared-across-replicas": "Hold layers in nn.ModuleList or nn.ModuleDict and tensors in buffers, and "
    "reach them through `self` in forward, not through a stored method, lambda or hook.",
    "unregistered-module": "Hold it in nn.ModuleList or nn.ModuleDict. It is also missing from state_dict().",
    "unregistered-tensor": "Use register_buffer (with persistent=False to keep the state dict as it is).",
    "created-on-cpu": "Pass device=x.device, or move it with .to(x.device).",
    "hard-coded-device": "Take the device from the input, as x.device.",
    "device-mismatch": "Move the tensors to the device of the input.",
    "numpy-on-gpu": "Call .cpu() before .numpy().",
    "lengths-on-gpu": "Pass lengths.cpu() to pack_padded_sequence.",
}


def diagnose(tested: ModelUnderTest, run: RunResult, is_replicated: bool) -> Finding:
    """The finding for the error of a run on one GPU, or on replicas."""
    error = run.error
    assert error is not None
    if finding := out_of_memory(
        "a pass on replicas" if is_replicated else "a pass on one GPU", error, run.phase
    ):
        return finding
    if finding := lengths_on_gpu(error):
        return finding
    if early := _chosen_early(run, error, is_imported_here=isinstance(tested.call.factory, str)):
        return early
    location, what = locations.of_error(error), describe_exception(error)
    if _MIX.search(str(error)):
        return _finding(*_mix(run, error, tested.devices, is_replicated), location)
    if not is_replicated and _TO_NUMPY in str(error):
        return _finding("numpy-on-gpu", ["numpy"], f"on a GPU the model raised {what}", location)
    if not is_replicated:
        return raised("on one GPU the model", error, "model-error", run.phase, Verdict.INCONCLUSIVE)
    if run.phase == "gather" and (
        finding := gathering.refused(run.returned, tested.devices.indices[0], tested.call.batch_dim)
    ):
        return finding
    who = f"the {run.phase} pass on replicas" if run.device is None else f"the replica on cuda:{run.device}"
    fix = f"Let the model take any number of rows in the dimension that {spell('batch_dim')} names."
    return raised(who, error, "replica-error", run.phase, fix=fix)


def lengths_on_gpu(error: BaseException) -> Finding | None:
    if not _LENGTHS.search(str(error)):
        return None
    message = (
        "the lengths for packing are on a GPU, where DataParallel puts every input, and must be on the CPU"
    )
    return _finding("lengths-on-gpu", ["lengths"], message, locations.of_error(error))


def unmovable(error: BaseException) -> Finding:
    """The finding for an error before any pass: in building the model, or in moving it or its input."""
    if finding := out_of_memory("moving the model", error, "replicas"):
        return finding
    moving = f"moving the model raised {describe_exception(error)}"
    message = error.cause if isinstance(error, CheckpointError) else moving
    location = locations.of_error(error.__cause__ or error)
    return Finding("model-error", ("replicas",), message, Verdict.INCONCLUSIVE, location)


def compiled(model: torch.nn.Module, error: BaseException) -> Finding | None:
    """A finding if `torch.compile` is to blame: its wrapper calls the original in every replica."""
    names = [
        name or "the model"
        for name, layer in model.named_modules()
        if ("_orig_mod" in layer._modules or vars(layer).get("_compiled_call_impl")) and registered(layer)
    ]
    if not names or not (_MIX.search(str(error)) or isinstance(error, AttributeError)):
        return None
    message = (
        f"{summarize_keys(names)} is compiled, so every replica runs the original on the first GPU, "
        f"and one raised {describe_exception(error)}"
    )
    fix = "Give DataParallel the model without torch.compile, or use DistributedDataParallel."
    culprits = (*(name for name in names if name != "the model"), "torch.compile")
    return Finding("shared-across-replicas", culprits, message, fix=fix)


def _chosen_early(run: RunResult, error: BaseException, is_imported_here: bool) -> Finding | None:
    """A doubt if the code asked for the CPU by name, perhaps only as it was never shown the simulated GPUs.

    Installed libraries are not. And a function comes with the values that its globals had in the caller.
    """
    asked = (t for t in run.clash if t.index == HOST and t.is_explicit and t.call not in ("cpu", "type"))
    if not (tag := next(asked, None)):
        return None
    names = []
    if not is_imported_here:
        values = (item for frame in _users_frames(error) for item in frame.f_globals.items())
        names = [name for name, v in values if isinstance(v, str | torch.device) and str(v) == "cpu"]
        if tag.is_outside:
            names.insert(0, tag.call)
    if not (names or locations.is_installed(tag.location or "")):
        return None
    what = f"{tag.call} is on" if tag.is_outside else f"the call of {tag.call} asks for"
    message = f"{what} the CPU, perhaps only because that was chosen where no GPU showed"
    fix = "Name the factory as file.py:name or package.module:name, so that its code sees the simulated GPUs."
    culprits = tuple(names or [tag.call])
    return Finding("device-chosen-early", culprits, message, Verdict.INCONCLUSIVE, tag.location, fix)


def _finding(kind: str, names: list[str], message: str, location: str | None = None) -> Finding:
    return Finding(kind, tuple(dict.fromkeys(names)), message, location=location, fix=_FIXES[kind])


def _mix(run: RunResult, error: BaseException, devices: DeviceSet, is_replicated: bool) -> _Cause:
    """The kind, the names and the message for tensors of two devices in one operation."""
    first_gpu = devices.indices[0]
    here = first_gpu if run.device is None else run.device
    elsewhere = [tag for tag in run.clash if tag.index != here]
    misplaced = next((tag for tag in elsewhere if tag.owner), elsewhere[0] if elsewhere else None)
    suspects = _suspects(run, error, devices, misplaced, here)
    names = list(dict.fromkeys(holder.name for holder in suspects))
    listed, is_on_host = summarize_keys(names), bool(suspects) and suspects[0].tensor.device.type == "cpu"
    if is_on_host and suspects[0].via_layer and isinstance(suspects[0].tensor, torch.nn.Parameter):
        message = f"{listed} holds a layer that is not registered, so it stays on the CPU"
        return "unregistered-module", names, message
    if is_on_host:
        message = f"{listed} is neither parameter nor buffer, so it stays on the CPU"
        return "unregistered-tensor", names, message
    if is_replicated and (suspects or (misplaced and misplaced.owner)):
        owner = [misplaced.owner] if misplaced and misplaced.owner else []
        used, way = owner[0] if owner else "tensors", "" if names in ([], owner) else f", through {listed}"
        message = f"the replica on cuda:{here} uses the original's {used} on cuda:{first_gpu}{way}"
        return "shared-across-replicas", names + owner, message
    if misplaced and misplaced.is_outside:
        message = f"{misplaced.call} lies outside the model, so it stays on the CPU"
        return "unregistered-tensor", [misplaced.call], message
    if misplaced and misplaced.call:
        line = f" at {misplaced.location}" if misplaced.location else ""
        made = f"the call of {misplaced.call}{line} puts a tensor on {misplaced.device}"
        kind = "created-on-cpu" if misplaced.index == HOST else "hard-coded-device"
        return kind, [misplaced.call], f"{made}, where it meets tensors on cuda:{here}"
    if not run.clash and _ON_CPU in str(error) and (call := _FACTORY_CALL.search(_source(error))):
        message = f"{call[1]} seems to put a tensor on the CPU: {describe_exception(error)}"
        return "created-on-cpu", [call[1]], message
    return "device-mismatch", [run.phase], f"the {run.phase} pass raised {describe_exception(error)}"


def _suspects(
    run: RunResult, error: BaseException, devices: DeviceSet, misplaced: DeviceTag | None, here: int
) -> list[Holder]:
    """The attributes that lead to the misplaced tensor. Real GPUs do not say which it was, so any may be."""
    found = [holder for holder in holders(run.model) if holder.tensor.get_device() != here]
    mentioned = {name for f, _ in traceback.walk_tb(error.__traceback__) for name in f.f_code.co_names}
    named = [holder for holder in found if holder.name.rpartition(".")[2] in mentioned]
    if not run.clash:
        own = set(map(id, registered(run.model).values()))
        likely = [holder for holder in named if holder.tensor.dim() or id(holder.tensor) in own]
        return sorted(likely, key=lambda holder: not holder.via_layer)
    if misplaced and misplaced.owner:
        exact = [h for h in found if getattr(devices.tag_of(h.tensor), "owner", "") == misplaced.owner]
        return [holder for holder in exact if any(holder is other for other in named)] or exact
    if misplaced and misplaced.index != HOST:  # Another replica may have left it in a cache.
        return [holder for holder in named if devices.tag_of(holder.tensor) is misplaced]
    return []


def _users_frames(error: BaseException) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [frame for frame in frames if locations.is_users(frame.f_code.co_filename)]


def _source(error: BaseException) -> str:
    """The line of the user's code that raised."""
    file, _, line = (locations.of_error(error) or ":0").rpartition(":")
    return linecache.getline(file, int(line))
