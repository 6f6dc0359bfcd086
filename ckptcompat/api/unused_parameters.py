"""Two helpers for training code, both about parameters that the loss does not depend on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ckptcompat.core.errors import UsageError
from ckptcompat.models.broadcast import BROADCAST, watch_broadcast

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.utils.hooks import RemovableHandle

_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"

# A node of the autograd graph, and the number of the output of its forward that was used.
_Edge = tuple[Any, int]


def find_unused_parameters(model: nn.Module, loss: torch.Tensor) -> list[str]:
    """The names of the trainable parameters that `loss` does not depend on. Call it before `backward`.

    It walks the autograd graph, and changes no gradient. A parameter whose gradient happens to be zero is
    used, a frozen one is not listed, and a tied one is listed under its first name. It sees through
    DataParallel. Parts under reentrant checkpointing have no graph, so it runs those forward once more.
    """
    import torch

    from ckptcompat.models.describe import require_module

    require_module(model)
    if not isinstance(loss, torch.Tensor):
        raise UsageError(f"the loss is a {type(loss).__name__}", "Pass the tensor, before .item().")
    reached, seen = {id(loss)}, set[_Edge]()
    pending: list[_Edge] = [(loss.grad_fn, loss.output_nr)]
    while pending:
        node, output = pending.pop()
        edge = node, output if type(node).__name__ == BROADCAST else 0
        if node is not None and edge not in seen:
            seen.add(edge)
            reached.add(id(getattr(node, "variable", None)))
            pending += _sources(node, output, model)
    return [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in reached]


def keep_unused_gradients_none(model: nn.Module) -> RemovableHandle:
    """From now on, parameters that no replica uses get no gradient under DataParallel, as on one device.

    DataParallel gives them zeros, with which weight decay and momentum move them. True zeros stay, and so
    do gradients accumulated earlier. `model` is the wrapper or the module in it. The result has `remove()`.
    """
    from torch import nn

    from ckptcompat.models.describe import require_module

    require_module(model)
    wrapped: nn.Module = model.module if isinstance(model, nn.DataParallel) else model
    if any(isinstance(layer, nn.DataParallel) for layer in wrapped.modules()):
        cause = "the DataParallel is inside this model, which is not itself replicated"
        raise UsageError(cause, "Pass the DataParallel.")
    return wrapped.register_forward_pre_hook(watch_broadcast)


def _sources(node: Any, output: int, model: nn.Module) -> Iterator[_Edge]:
    kind = type(node).__name__
    if kind == BROADCAST:  # Its outputs are the inputs over again for each device.
        yield node.next_functions[output % node.num_inputs]
    elif kind == _REENTRANT_CHECKPOINT and hasattr(node, "tensor_indices"):
        # The new graph leads on to those of its inputs that the part really uses.
        yield from ((tensor.grad_fn, tensor.output_nr) for tensor in _run_again(node, model))
    else:
        yield from node.next_functions


def _run_again(node: Any, model: nn.Module) -> list[torch.Tensor]:
    """The outputs of a checkpointed part, this time with a graph. Buffers and random state are put back."""
    import torch
    from torch.utils.checkpoint import set_device_states

    inputs = list(node.inputs)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.random.fork_rng(getattr(node, "fwd_devices", [])), torch.enable_grad(), ExitStack() as stack:
        for index, tensor in zip(node.tensor_indices, node.saved_tensors, strict=True):
            inputs[index] = tensor.clone()
        if node.preserve_rng_state:
            torch.set_rng_state(node.fwd_cpu_state)
            if getattr(node, "had_device_in_fwd", False):
                set_device_states(node.fwd_devices, node.fwd_device_states)
        settings = {"cuda": node.device_autocast_kwargs, "cpu": node.cpu_autocast_kwargs}
        for device, setting in settings.items():
            if setting and setting["enabled"]:
                stack.enter_context(torch.autocast(device, **setting))
        outputs = node.run_function(*inputs)
    for buffer, saved in buffers:
        buffer.data.copy_(saved)
    return [t for t in (outputs if isinstance(outputs, tuple) else [outputs]) if isinstance(t, torch.Tensor)]
