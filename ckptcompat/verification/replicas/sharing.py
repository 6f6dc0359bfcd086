"""What replicas write into the original model.

Replicas that run in turn each find their own tensor where they have just put it, and the last one's stays.
In threads they race.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.arguments import tensors_in
from ckptcompat.verification.attributes import holders, plain, registered
from ckptcompat.verification.devices import HOST


@contextmanager
def watching_stacks(model: nn.Module) -> Iterator[set[str]]:
    """Gives the lists that hold tensors during the block only, as a stack of skip connections does."""
    empty = {name: value for name, _, value in plain(model) if isinstance(value, list | deque) and not value}
    used = set[str]()

    def look(*_: object) -> None:
        used.update(name for name, stack in empty.items() if any(tensors_in(list(stack), name)))

    with _turns(), nn.modules.module.register_module_forward_pre_hook(look) if empty else nullcontext():
        yield used
    used -= {name for name, stack in empty.items() if stack}


def _turns() -> AbstractContextManager[object]:
    """A block in which the threads of replicas wait for each other where a race would mislead.

    On one GPU, what a model soundly stores by device would collide. And a pass without gradients shows in
    `leftovers` what replicas share, whichever thread is faster. All other passes race, as in training.
    """
    apply = nn.DataParallel.parallel_apply

    def in_turn(parallel: nn.DataParallel[Any], replicas: Any, inputs: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and len(set(parallel.device_ids)) == len(parallel.device_ids):
            return apply(parallel, replicas, inputs, kwargs)
        done = [threading.Event() for _ in replicas]

        def run(number: int, /, *args: Any, **keywords: Any) -> Any:
            if number:
                done[number - 1].wait()
            try:
                return replicas[number](*args, **keywords)
            finally:
                done[number].set()

        waiting: Any = [partial(run, number) for number in range(len(replicas))]
        return apply(parallel, waiting, inputs, kwargs)

    return patch.object(nn.DataParallel, "parallel_apply", in_turn)


def leftovers(model: nn.Module, stacks: set[str], first_gpu: int) -> Iterator[Finding]:
    """Find the tensors that replicas left in the model. What keeps one for each GPU is sound."""
    gpus, layers = defaultdict[str, set[int]](set), set[str]()
    for holder in holders(model):
        is_weight = holder.via_layer and isinstance(holder.tensor, nn.Parameter)
        # Any other layer is a replica that something points back to, as the graph of a traced module does.
        is_direct = not holder.via_function and (is_weight or not holder.via_layer)
        if is_direct and (gpu := holder.tensor.get_device()) != HOST:
            gpus[holder.name].add(gpu)
            if is_weight:
                layers.add(holder.name)
    overwritten = [name for name, found in gpus.items() if first_gpu not in found]
    misplaced = [name for name, t in registered(model).items() if t.get_device() not in (HOST, first_gpu)]
    if moved := [*(name for name in overwritten if name in layers), *misplaced]:
        message = f"replicas share {summarize_keys(moved)}, and each moves it away from the others"
        fix = "Hold layers in nn.ModuleList or nn.ModuleDict, and do not move them in forward."
        kind = "shared-across-replicas" if misplaced else "unregistered-module"
        yield Finding(kind, tuple(moved), message, fix=fix)
    elif overwritten := [*overwritten, *sorted(stacks)]:
        names = summarize_keys(overwritten)
        message = f"replicas overwrite each other's tensors in {names}, so in threads one may read another's"
        fix = "Keep them in a local variable, return them, or store them by device."
        yield Finding("shared-state", tuple(overwritten), message, Verdict.WARN, fix=fix)
