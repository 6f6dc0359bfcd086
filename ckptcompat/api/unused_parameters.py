"""Two helpers for training code, both about parameters that the loss does not depend on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ckptcompat.core.errors import UsageError

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.utils.hooks import RemovableHandle

# The node through which DataParallel copies all parameters to all replicas at once.
_BROADCAST = "BroadcastBackward"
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
        edge = node, output if type(node).__name__ == _BROADCAST else 0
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
    return wrapped.register_forward_pre_hook(_watch_broadcast)


def _sources(node: Any, output: int, model: nn.Module) -> Iterator[_Edge]:
    kind = type(node).__name__
    if kind == _BROADCAST:  # Its outputs are the inputs over again for each device.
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


def _watch_broadcast(replica: nn.Module, _: object) -> None:
    copies = (x for layer in replica.modules() for x in vars(layer).get("_former_parameters", {}).values())
    node: Any = next((copy.grad_fn for copy in copies if copy.grad_fn), None)
    token = object()
    # Replicas call this from several threads, and only one may go on.
    if type(node).__name__ != _BROADCAST or node.metadata.setdefault(__name__, token) is not token:
        return
    count, is_used = node.num_inputs, list[bool]()

    # Before the node runs, a gradient that never arrived is still None.
    def before(arrived: tuple[Any, ...]) -> None:
        is_used[:] = (any(x is not None for x in arrived[index::count]) for index in range(count))

    def after(sums: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        return tuple(total if used else None for total, used in zip(sums, is_used, strict=True))

    node.register_prehook(before)
    node.register_hook(after)
