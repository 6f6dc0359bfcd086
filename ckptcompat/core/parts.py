"""Finds the state dicts and the training state in a tree."""

from dataclasses import dataclass, field
from typing import Any

from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.tree import Tensor, TreePath, containers

# A dict of the tree, with its path.
DictAt = tuple[TreePath, dict[Any, Any]]
# Before it wrote its version.
_EARLY_LIGHTNING = frozenset({"global_step", "optimizer_states", "lr_schedulers"})


@dataclass
class CheckpointParts:
    state_dicts: list[DictAt] = field(default_factory=list)
    optimizers: list[DictAt] = field(default_factory=list)
    schedulers: list[DictAt] = field(default_factory=list)
    # The members of a SequentialLR or a ChainedScheduler.
    inner_schedulers: list[DictAt] = field(default_factory=list)
    scalers: list[DictAt] = field(default_factory=list)
    # Averages that list their tensors by position, as torch_ema and diffusers do.
    shadows: list[DictAt] = field(default_factory=list)
    # Where the writer is known to take its own wrappers off a model before it saves it.
    unwrapped: list[TreePath] = field(default_factory=list)


def find_parts(root: Any) -> CheckpointParts:
    parts = CheckpointParts()
    # What lies inside these only looks like a state dict: a parameter's moments, a layer's extra state.
    opaque: set[int] = set()
    inner: set[int] = set()
    for path, node in containers(root):
        if not isinstance(node, dict) or id(node) in opaque:
            continue
        if "pytorch-lightning_version" in node or node.keys() >= _EARLY_LIGHTNING:
            # Not DeepSpeed's `module`, which does come from a wrapper.
            parts.unwrapped += (*path, "state_dict"), (*path, "current_model_state")
        if is_optimizer(node):
            parts.optimizers.append((path, node))
            opaque |= _ids_within([node["state"], node["param_groups"]])
        elif _is_scheduler(node):
            (parts.inner_schedulers if id(node) in inner else parts.schedulers).append((path, node))
            inner |= _ids_within(node.get("_schedulers"))
            # A saved method drags in a copy of its scheduler and of the optimizer.
            opaque |= _ids_within([node.get("scale_fn"), node.get("anneal_func")])
        elif "_growth_tracker" in node and "scale" in node:
            parts.scalers.append((path, node))
        elif isinstance(node.get("shadow_params"), list):
            parts.shadows.append((path, node))
        elif _is_state_dict(node):
            parts.state_dicts.append((path, node))
            extra = [value for key, value in node.items() if is_extra_state(key)]
            opaque |= _ids_within(extra)
    return parts


def _ids_within(root: Any) -> set[int]:
    return {id(node) for _, node in containers(root)}


def is_optimizer(node: dict[Any, Any]) -> bool:
    match node:
        case {"state": dict(), "param_groups": list(groups)}:
            return all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    return False


def _is_scheduler(node: dict[Any, Any]) -> bool:
    return "_schedulers" in node or ("last_epoch" in node and ("base_lrs" in node or "min_lrs" in node))


def _is_state_dict(node: dict[Any, Any]) -> bool:
    if not all(isinstance(key, str) for key in node):
        return False
    names = [key for key, value in node.items() if isinstance(value, Tensor)]
    if not names:  # A quantized RNN has packed objects only.
        return hasattr(node, "_metadata") and any("._all_weight_values." in f".{key}" for key in node)
    if hasattr(node, "_metadata") or any("." in name for name in names):
        return True
    # Not a training checkpoint that keeps a loss tensor beside its state dict.
    nested = any(isinstance(value, dict) and not is_extra_state(key) for key, value in node.items())
    return not nested and 2 * len(names) >= len(node)
