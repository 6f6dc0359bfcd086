"""Live `FullyShardedDataParallel` wrappers. They gather and scatter weights themselves, and no more."""

from collections.abc import Iterator
from typing import Any

from torch import distributed, nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import join
from ckptcompat.core.reports import Finding
from ckptcompat.models.instances import instances_of

_WRAPPED = "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
_THROUGH_FSDP = (
    "Load the weights alone. For the moments, load the checkpoint into a `plain` model that is not wrapped "
    "and its `plain_optimizer`, and then call "
    "`state = FSDP.rekey_optim_state_dict(plain_optimizer.state_dict(), OptimStateKeyType.PARAM_NAME, plain, "
    "optim=plain_optimizer)` and "
    "`optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state))`. "
    "Or shard with fully_shard, which needs none of this."
)


def wrappers_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_a(module, "FullyShardedDataParallel")]


def is_involved(model: nn.Module) -> bool:
    return _is_started() and (_is_inside(model) or bool(wrappers_in(model)))


def refuse_misuse(model: nn.Module, optimizer: Any) -> None:
    if not is_involved(model):
        return
    wrappers = [x for x in wrappers_in(model) if hasattr(x, "sharding_strategy")]  # Not FairScale's.
    around = _wrappers_around(model) if _is_inside(model) else []
    # An inner wrapper that is asked for its state first takes itself for the root, and breaks the next step.
    if any((wrappers or _is_split(x)) and x.training_state.name != "SUMMON_FULL_PARAMS" for x in around):
        cause = "this module is inside a FullyShardedDataParallel, which holds its weights"
        raise _refusal("layout-mismatch", cause, "Pass the outermost wrapper as the model.")
    if not all(map(_gives_tensors, wrappers)):
        cause = (
            "under this state_dict_type, FullyShardedDataParallel does not take whole tensors on each rank"
        )
        next_step = "Load inside `with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT):`."
        raise _refusal("layout-mismatch", cause, next_step)
    if optimizer is not None and any(_is_split(x) or not x._use_orig_params for x in (*wrappers, *around)):
        cause = "the optimizer holds pieces of FullyShardedDataParallel's flat parameters"
        raise _refusal("optimizer-mismatch", cause, _THROUGH_FSDP)


def ties(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each key of a tied weight with that of its first use. The wrapper's state dict has a copy for each."""
    if not (_is_started() and (wrappers := wrappers_in(model))):
        return
    paths = {
        id(module): ".".join(name for name in path.split(".") if name not in _WRAPPED)
        for path, module in model.named_modules()
    }
    for flat in (getattr(wrapper, "_flat_param", None) for wrapper in wrappers):
        for tie in getattr(flat, "_shared_param_infos", ()):
            first = join(paths[id(tie.prim_module)], tie.prim_param_name)
            yield join(paths[id(tie.module)], tie.param_name), first


def _is_a(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _is_started() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _is_inside(model: nn.Module) -> bool:
    is_wrapper = _is_a(model, "FullyShardedDataParallel") or _is_a(model, "FSDPModule")
    # `fully_shard` leaves the same mark.
    return not is_wrapper and "_is_fsdp_managed_module" in vars(model) and bool(_wrappers_around(model))


def _wrappers_around(model: nn.Module) -> list[Any]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    return [x for x in instances_of(FullyShardedDataParallel) if any(y is model for y in x.modules())]


def _is_split(wrapper: Any) -> bool:
    return bool(wrapper.sharding_strategy.name != "NO_SHARD")


def _gives_tensors(wrapper: Any) -> bool:
    """Whole ones or DTensors, as opposed to ShardedTensors or nothing."""
    config, kind = wrapper._state_dict_config, wrapper._state_dict_type.name
    if kind == "FULL_STATE_DICT":
        return not config.rank0_only or wrapper.world_size == 1
    return kind == "SHARDED_STATE_DICT" and getattr(wrapper, "_device_mesh", None) is not None


def _refusal(kind: str, cause: str, next_step: str) -> IncompatibleError:
    return IncompatibleError(cause, next_step, [Finding(kind, (), cause)])
