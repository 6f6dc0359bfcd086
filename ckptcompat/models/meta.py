"""Gives memory to a model on the meta device. torch would copy into it, and nothing would arrive."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import join
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import summarize_keys
from ckptcompat.models.describe import state_of
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import has_plain_shape, is_lazy
from ckptcompat.tensors.memory import is_ordinary, storage_id


def tensors_to_allocate(
    model: nn.Module, filled: Collection[str]
) -> tuple[list[torch.Tensor], list[str], list[str]]:
    """The meta tensors that a load will fill, the names of those that it will not, and of those it unties."""
    state = state_of(model)
    coming = {id(state[key]): state[key] for key in filled if getattr(state.get(key), "is_meta", False)}
    if lazy := [key for key in filled if id(state.get(key)) in coming and is_lazy(state[key])]:
        cause = f"these lazy tensors are on the meta device: {summarize_keys(lazy)}"
        next_step = "Build lazy layers on the CPU. They take no memory until they are loaded."
        raise IncompatibleError(cause, next_step, [Finding("layout-mismatch", tuple(lazy), cause)])
    everything = [item for item in (*model.named_parameters(), *model.named_buffers()) if item[1].is_meta]
    if not (coming or everything):
        return [], [], []
    # A view of a whole that is filled gets its values with it, even if no file holds it.
    whole = {storage_id(tensor) for tensor in coming.values() if _can_share(tensor) and _is_whole(tensor)}
    views = {
        id(t): t for _, t in everything if _can_share(t) and storage_id(t) in whole and id(t) not in coming
    }
    left = [name for name, tensor in everything if id(tensor) not in coming and id(tensor) not in views]
    strided = {key: t for key, t in coming.items() if t.layout is torch.strided and has_plain_shape(t)}
    users = Counter(map(storage_id, strided.values()))
    left += [name for name, t in _attributes(model) if storage_id(t) in users and id(t) not in coming]
    apart = {
        key for key, tensor in strided.items() if users[storage_id(tensor)] > 1 and not _can_share(tensor)
    }
    return [*coming.values(), *views.values()], left, [name for name, t in everything if id(t) in apart]


def _attributes(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The meta tensors that layers hold without registering them."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta and is_ordinary(value):
                yield join(path, name), value


def _can_share(tensor: torch.Tensor) -> bool:
    """Whether the same view can be made of real memory, and then be written to."""
    if not is_ordinary(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.grad_fn is not None:
        return False
    return all(step or length <= 1 for length, step in zip(tensor.shape, tensor.stride(), strict=True))


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _on_device(tensors: list[torch.Tensor], device: str) -> list[torch.Tensor]:
    """Empty tensors like these. The views of one storage are the same views of a new one."""
    users = Counter(storage_id(tensor) for tensor in tensors if _can_share(tensor))
    storages: dict[Hashable, torch.UntypedStorage] = {}

    def empty_like(old: torch.Tensor) -> torch.Tensor:
        if not _can_share(old) or users[key := storage_id(old)] == 1:
            return torch.empty_like(old, device=device, requires_grad=False)
        if key not in storages:
            memory = torch.zeros(old.untyped_storage().nbytes(), dtype=torch.uint8, device=device)
            storages[key] = memory.untyped_storage()
        return torch.empty(0, dtype=old.dtype, device=device).set_(
            storages[key], old.storage_offset(), old.shape, old.stride()
        )

    return list(map(empty_like, tensors))


@torch_defaults()
def allocate(
    model: nn.Module, tensors: list[torch.Tensor], optimizer: torch.optim.Optimizer | None, device: str
) -> None:
    """Give the tensors memory. Each stays the same object if it can, so that optimizers keep it."""
    replaced: dict[int, torch.Tensor] = {}
    for old, empty in zip(tensors, _on_device(tensors, device), strict=True):
        new = nn.Parameter(empty, old.requires_grad) if isinstance(old, nn.Parameter) else empty
        vars(new).update(vars(old))
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:  # Something else refers to it, as an RNN does to its weights.
            replaced[id(old)] = new
    if not replaced:
        return
    for module in model.modules():
        for name, old in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if id(old) in replaced:
                setattr(module, name, replaced[id(old)])
    if optimizer:
        for group in optimizer.param_groups:
            group["params"][:] = [replaced.get(id(parameter), parameter) for parameter in group["params"]]
