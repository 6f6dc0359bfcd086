"""Finds out what a model's own loading code makes of a state dict, without touching the model.

A stand-in for the model loads it. Large tensors are on the meta device on both sides, so that costs little.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.model_spec import DryLoadResult
from ckptcompat.core.storage import alone
from ckptcompat.core.tree import Tensor, TreeCopier
from ckptcompat.models.bypass import unpatched
from ckptcompat.tensors.bridge import Materializer, is_lazy, torch_dtype

_SMALL = 4096
_is_trying = ContextVar("is_trying", default=False)


def has_own_loading(module: nn.Module) -> bool:
    """Whether a layer has loading code besides torch's own, for which the rules stand in."""
    hooks = *module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()
    functions = type(module)._load_from_state_dict, *(getattr(hook, "hook", hook) for hook in hooks)
    return any(not str(getattr(function, "__module__", "")).startswith("torch.") for function in functions)


def end_any_dry_load() -> None:
    """A hook that asks ckptcompat to fit its keys knows nothing that the rules do not."""
    if _is_trying.get():
        raise RuntimeError("a dry load does not migrate")


def dry_load(model: nn.Module, entries: Mapping[str, Any], metadata: Any) -> DryLoadResult | None:
    """Load into a stand-in for the model. None if that cannot be made, or refuses the state dict."""
    token = _is_trying.set(True)
    try:
        with unpatched():
            return _try_loading(model, entries, metadata)
    finally:
        _is_trying.reset(token)


def _try_loading(model: nn.Module, entries: Mapping[str, Any], metadata: Any) -> DryLoadResult | None:
    for read in (_meta_if_large, _real):  # A hook may need the values.
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                warnings.simplefilter("ignore")
                return _load(stand_in(model), _state(entries, metadata, read))
        except UnreadableError:
            raise
        except Exception:
            continue
    return None


def _load(twin: nn.Module, state: OrderedDict[str, Any]) -> DryLoadResult:
    before = {key: (value, value._version) for key, value in _tensors(twin).items()}
    missing, unexpected = nn.Module.load_state_dict(twin, state, strict=False)
    filled = {
        key
        for key, value in _tensors(twin).items()
        if key not in before or value is not before[key][0] or value._version != before[key][1]
    }
    return DryLoadResult(set(missing), set(unexpected), filled)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


def stand_in(model: nn.Module) -> nn.Module:
    """A copy of the model whose large tensors are on the meta device."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
            if isinstance(value, torch.Tensor) and not is_lazy(value) and id(value) not in memo:
                memo[id(value)] = _light_copy(value)
    twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        for wrapped in module._load_state_dict_pre_hooks.values():
            vars(wrapped)["hook"] = _rebound(getattr(wrapped, "hook", None), memo)
        hooks = module._load_state_dict_post_hooks
        hooks.update({number: _rebound(hook, memo) for number, hook in hooks.items()})
    return twin


def _light_copy(value: torch.Tensor) -> torch.Tensor:
    light = value.detach().clone() if value.numel() <= _SMALL else torch.empty_like(value, device="meta")
    return nn.Parameter(light, value.requires_grad) if isinstance(value, nn.Parameter) else light


def _rebound(hook: Any, copies: Mapping[int, Any]) -> Any:
    """The hook with copies in its closure and globals, where `deepcopy` leaves the real model."""

    def copied(value: Any) -> Any:
        return copies.get(id(value), value) if isinstance(value, nn.Module | torch.Tensor) else value

    if not isinstance(hook, FunctionType):
        return hook
    cells = tuple(CellType(copied(cell.cell_contents)) for cell in hook.__closure__ or ())
    names = {name: copied(value) for name, value in hook.__globals__.items()}
    defaults = tuple(map(copied, hook.__defaults__ or ()))
    function = FunctionType(hook.__code__, names, hook.__name__, defaults, cells)
    function.__kwdefaults__ = {name: copied(value) for name, value in (hook.__kwdefaults__ or {}).items()}
    return function


def _state(
    entries: Mapping[str, Any], metadata: Any, read: Callable[[Tensor], torch.Tensor]
) -> OrderedDict[str, Any]:
    def convert(value: Any, _: object) -> Any:
        return read(value) if isinstance(value, Tensor) else copy.deepcopy(Materializer().tree(value))

    state = OrderedDict(TreeCopier(convert).copy(dict(entries)))
    if metadata is not None:
        vars(state)["_metadata"] = TreeCopier(convert).copy(metadata)
    return state


def _real(tensor: Tensor) -> torch.Tensor:
    return Materializer().tensor(alone(tensor)).detach().clone()  # A hook may write to it.


def _meta_if_large(tensor: Tensor) -> torch.Tensor:
    if tensor.numel <= _SMALL or tensor.layout != "dense" or tensor.dtype.is_quantized:
        return _real(tensor)
    return torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="meta")
