"""Rebuilds an optimizer from its saved state, which names neither its class nor its parameters."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ckptcompat.core.tree import Tensor

Groups = list[list[nn.Parameter]]

_ADAM = "step exp_avg exp_avg_sq"
# The options that tell a class, and the state that it may keep. The first that fits is taken.
_CLASSES = (
    ("NAdam", "betas momentum_decay", f"{_ADAM} mu_product"),
    ("Adam", "betas eps amsgrad", f"{_ADAM} max_exp_avg_sq"),
    ("RAdam", "betas eps weight_decay foreach", _ADAM),
    ("Adam", "betas eps weight_decay", _ADAM),
    ("Adamax", "betas eps weight_decay", "step exp_avg exp_inf"),
    ("SparseAdam", "betas eps", _ADAM),
    ("Adagrad", "lr_decay", "step sum"),
    ("Adadelta", "rho", "step square_avg acc_delta"),
    ("ASGD", "lambd t0", "step eta mu ax"),
    ("RMSprop", "alpha eps", "step square_avg momentum_buffer grad_avg"),
    ("Rprop", "etas", "step prev step_size"),
    ("Adafactor", "beta2_decay d", "step row_var col_var variance"),
    ("Muon", "ns_steps ns_coefficients", "momentum_buffer"),
    ("SGD", "momentum dampening", "momentum_buffer"),
)
_UNSHAPED = frozenset({"step", "eta", "mu", "mu_product", "row_var", "col_var"})


def class_of(saved: dict[str, Any]) -> type[torch.optim.Optimizer] | None:
    """None unless it is one of torch's own."""
    group: dict[str, Any] = next(iter(saved["param_groups"]), {})
    kept = {name for state in saved["state"].values() if isinstance(state, dict) for name in state}
    if "history_size" in group:
        return torch.optim.LBFGS
    for name, options, state in _CLASSES:
        if set(options.split()) <= group.keys() and kept <= set(state.split()):
            is_decoupled = name == "Adam" and group.get("decoupled_weight_decay")
            return getattr(torch.optim, "AdamW" if is_decoupled else name, None)
    return None


def groupings(saved: dict[str, Any], model: nn.Module) -> Iterator[Groups]:
    """The ways in which the training run may have listed the parameters, the likeliest first."""
    named, groups = dict(model.named_parameters()), saved["param_groups"]
    if all(set(map(str, group.get("param_names") or [""])) <= named.keys() for group in groups):
        yield [[named[name] for name in group["param_names"]] for group in groups]
    trainable = [parameter for parameter in named.values() if parameter.requires_grad]
    if len(groups) == 1:
        yield from (
            [pool] for pool in (trainable, [*named.values()]) if len(pool) == len(groups[0]["params"])
        )
    shapes = [[_shape_of(saved["state"].get(key)) for key in group["params"]] for group in groups]
    if any(shape is not None for group in shapes for shape in group):
        yield from filter(None, (_in_order(shapes, pool) for pool in (trainable, [*named.values()])))


def _shape_of(state: Any) -> tuple[int, ...] | None:
    if not isinstance(state, dict) or "n_iter" in state:
        return None
    return next(
        (v.shape for name, v in state.items() if isinstance(v, Tensor) and name not in _UNSHAPED), None
    )


def _in_order(shapes: list[list[tuple[int, ...] | None]], pool: list[nn.Parameter]) -> Groups | None:
    """A group lists its parameters in the model's order, and moments have their parameter's shape."""
    groups: Groups = []
    for wanted in shapes:
        taken = {id(parameter) for group in groups for parameter in group}
        free = (parameter for parameter in pool if id(parameter) not in taken)
        found = [next((parameter for parameter in free if _fits(shape, parameter)), None) for shape in wanted]
        groups.append([parameter for parameter in found if parameter is not None])
        if len(groups[-1]) < len(wanted):
            return None
    return groups


def _fits(shape: tuple[int, ...] | None, parameter: nn.Parameter) -> bool:
    return shape is None or shape == tuple(parameter.shape) or math.prod(shape) == parameter.numel() == 1
