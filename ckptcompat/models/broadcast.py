"""The hook that keeps DataParallel from giving zeros to parameters that no replica used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

# The node through which DataParallel copies all parameters to all replicas at once.
BROADCAST = "BroadcastBackward"


def is_watched(model: nn.Module) -> bool:
    wrapped = [model, *(layer for name, layer in model.named_children() if name == "module")]
    return any(watch_broadcast in layer._forward_pre_hooks.values() for layer in wrapped)


def watch_broadcast(replica: nn.Module, _: object) -> None:
    copies = (x for layer in replica.modules() for x in vars(layer).get("_former_parameters", {}).values())
    node: Any = next((copy.grad_fn for copy in copies if copy.grad_fn), None)
    token = object()
    # Replicas call this from several threads, and only one may go on.
    if type(node).__name__ != BROADCAST or node.metadata.setdefault(__name__, token) is not token:
        return
    count, is_used = node.num_inputs, list[bool]()

    # Before the node runs, a gradient that never arrived is still None.
    def before(arrived: tuple[Any, ...]) -> None:
        is_used[:] = (any(x is not None for x in arrived[index::count]) for index in range(count))

    def after(sums: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        return tuple(total if used else None for total, used in zip(sums, is_used, strict=True))

    node.register_prehook(before)
    node.register_hook(after)
