"""Turns an error on a GPU or in a replica into a finding that names its cause."""

import linecache
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception, summarize_keys
from ckptcompat.verification.arguments import children
from ckptcompat.verification.attributes import Holder, holders, registered
from ckptcompat.verification.replicas.runs import RunResult
from ckptcompat.verification.simulation.tags import HOST, DeviceTag, tag_of
from ckptcompat.workers import locations

_MIX = re.compile(
    r"same device|should be the same|be either on cpu or on|is on cpu|but got .* on cpu", re.IGNORECASE
)
_FACTORY_CALL = re.compile(
    r"\btorch\.(zeros|ones|empty|full|arange|linspace|eye|rand|randn|tensor|from_numpy)\("
)
_LISTING = re.compile(r"(\b|_)parameters\b|\bstate_dict\b")
_FIXES = {
    "shared-across-replicas": "Hold layers in nn.ModuleList or nn.ModuleDict and tensors in buffers, and "
    "reach them through `self` in forward, not through a stored method, lambda or hook.",
    "unregistered-module": "Hold it in nn.ModuleList or nn.ModuleDict. It is also missing from state_dict().",
    "unregistered-tensor": "Use register_buffer (with persistent=False to keep the state dict as it is).",
    "created-on-cpu": "Pass device=x.device, or move it with .to(x.device).",
    "hard-coded-device": "Take the device from the input, as x.device.",
    "device-mismatch": "Move the tensors to the device of the input.",
    "parameters-in-forward": "Take the dtype or device from the input, or from a weight by its name.",
    "output-keys-differ": "Return the same structure whatever the size and the contents of the batch.",
    "output-not-gatherable": "Return tensors on the input's device, in tuples, lists or dicts.",
}


def diagnose(run: RunResult, is_replicated: bool, first_gpu: int) -> Finding:
    error = run.error
    assert error is not None
    location, what = locations.of_error(error), describe_exception(error)
    if _MIX.search(str(error)):
        return _finding(*_mix(run, is_replicated, first_gpu), location)
    if not is_replicated:
        if "to numpy" in str(error):
            message = f"on a GPU the model raised {what}"
            return Finding(
                "numpy-on-gpu", ("numpy",), message, location=location, fix="Call .cpu() before .numpy()."
            )
        return Finding(
            "model-error", (run.phase,), f"on one GPU the model raised {what}", Verdict.INCONCLUSIVE, location
        )
    if run.phase == "gather":
        return _finding("output-not-gatherable", ["output"], f"gathering the replicas' outputs raised {what}")
    if _has_sought_parameters(error):
        message = f"parameters() is empty in a replica, so the model raised {what}"
        return _finding("parameters-in-forward", ["parameters"], message, location)
    who = f"the {run.phase} pass on replicas" if run.device is None else f"the replica on cuda:{run.device}"
    fix = (
        f"Check {spell('batch_dim')}, and that the model takes any batch size. "
        "Every tensor argument is split."
    )
    return Finding("replica-error", (run.phase,), f"{who} raised {what}", location=location, fix=fix)


def _has_sought_parameters(error: BaseException) -> bool:
    """On the line that raised; or, if something was not found, anywhere in that function."""
    frames = [
        f for f, _ in traceback.walk_tb(error.__traceback__) if locations.is_users(f.f_code.co_filename)
    ]
    is_lacking = bool(frames) and isinstance(error, StopIteration | LookupError)
    return bool(_LISTING.search(" ".join(frames[-1].f_code.co_names) if is_lacking else _source(error)))


def compiled(model: torch.nn.Module, error: BaseException) -> Finding | None:
    """What `torch.compile` returns keeps calling the module that it was given, in every replica."""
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


def chosen_early(run: RunResult, is_imported_here: bool) -> Finding | None:
    """If the code asked for the CPU by name, perhaps only because it was never shown the simulated GPUs.

    Installed libraries are not. And a function comes with the values that its globals had in the caller.
    """
    assert run.error is not None
    wanted = (p for p in run.clash if p.index == HOST and p.is_explicit and p.call not in ("cpu", "type"))
    if not (misplaced := next(wanted, None)):
        return None
    frames = (frame for frame, _ in traceback.walk_tb(run.error.__traceback__))
    names = [
        name
        for frame in frames
        if not is_imported_here and locations.is_users(frame.f_code.co_filename)
        for name, value in frame.f_globals.items()
        if isinstance(value, str | torch.device) and str(value) == "cpu"
    ]
    if misplaced.is_outside and not is_imported_here:
        names.insert(0, misplaced.call)
    if not (names or locations.is_installed(misplaced.location or "")):
        return None
    what = f"{misplaced.call} is on" if misplaced.is_outside else f"the call of {misplaced.call} asks for"
    message = f"{what} the CPU, perhaps only because that was chosen where no GPU showed"
    fix = "Name the factory as file.py:name or package.module:name, so that its code sees the simulated GPUs."
    return Finding(
        "device-chosen-early",
        tuple(names or [misplaced.call]),
        message,
        Verdict.INCONCLUSIVE,
        misplaced.location,
        fix,
    )


def ungatherable(returned: list[Any], path: str = "output") -> Iterator[Finding]:
    """What torch would refuse to gather, or would garble."""
    first = returned[0]
    if all(isinstance(value, torch.Tensor) for value in returned):
        if any(value.device.type == "cpu" for value in returned):
            yield _finding(
                "output-not-gatherable", [path], f"{path} is on the CPU, and only GPU tensors gather"
            )
    elif any(type(value) is not type(first) for value in returned):
        kinds = " and ".join(dict.fromkeys(type(value).__name__ for value in returned))
        yield _finding("output-keys-differ", [path], f"replicas return {kinds} as {path}")
    elif isinstance(first, dict | list | tuple):
        items = [dict(children(value)) for value in returned]
        unshared = (str(key) for item in items for key in item if not all(key in other for other in items))
        if odd := list(dict.fromkeys(unshared)):
            message = f"only some replicas return {summarize_keys(odd)} in {path}"
            yield _finding("output-keys-differ", odd if isinstance(first, dict) else [path], message)
        else:
            for key in items[0]:
                yield from ungatherable([item[key] for item in items], f"{path}.{key}")
    elif first is not None:
        kind = type(first).__name__
        yield _finding(
            "output-not-gatherable",
            [kind, path],
            f"{path} is of type {kind}, which DataParallel cannot gather",
        )


def _finding(kind: str, names: list[str], message: str, location: str | None = None) -> Finding:
    return Finding(kind, tuple(dict.fromkeys(names)), message, location=location, fix=_FIXES[kind])


def _mix(run: RunResult, is_replicated: bool, first_gpu: int) -> tuple[str, list[str], str]:
    """The kind, the names and the message for tensors of two devices in one operation."""
    assert run.error is not None
    here = first_gpu if run.device is None else run.device
    strays = [place for place in run.clash if place.index != here]
    misplaced = next((place for place in strays if place.owner), strays[0] if strays else None)
    suspects = _suspects(run, misplaced, here)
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
    if not run.clash and "cpu" in str(run.error) and (call := _FACTORY_CALL.search(_source(run.error))):
        message = f"{call[1]} seems to put a tensor on the CPU: {describe_exception(run.error)}"
        return "created-on-cpu", [call[1]], message
    return "device-mismatch", [run.phase], f"the {run.phase} pass raised {describe_exception(run.error)}"


def _suspects(run: RunResult, misplaced: DeviceTag | None, here: int) -> list[Holder]:
    """The attributes that lead to the stray tensor. Real GPUs do not say which it was, so any may be."""
    assert run.error is not None
    found = [holder for holder in holders(run.model) if holder.tensor.get_device() != here]
    mentioned = {
        name for frame, _ in traceback.walk_tb(run.error.__traceback__) for name in frame.f_code.co_names
    }
    named = [holder for holder in found if holder.name.rpartition(".")[2] in mentioned]
    if not run.clash:
        own = set(map(id, registered(run.model).values()))
        return sorted(
            (h for h in named if h.tensor.dim() or id(h.tensor) in own), key=lambda h: not h.via_layer
        )
    exact = [
        h
        for h in found
        if misplaced and misplaced.owner and getattr(tag_of(h.tensor), "owner", "") == misplaced.owner
    ]
    if (
        misplaced and not misplaced.owner and misplaced.index != HOST
    ):  # Another replica may have left it in a cache.
        exact = [h for h in named if tag_of(h.tensor) is misplaced]
    return [holder for holder in exact if any(holder is other for other in named)] or exact


def _source(error: BaseException) -> str:
    """The line of the user's code that raised."""
    file, _, line = (locations.of_error(error) or ":0").rpartition(":")
    return linecache.getline(file, int(line))
