"""What replicas write into the original model.

Simulated replicas run in turn, so each finds its own tensor where it has just put it. In threads they race.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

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

    with nn.modules.module.register_module_forward_pre_hook(look) if empty else nullcontext():
        yield used
    used -= {name for name, stack in empty.items() if stack}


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
