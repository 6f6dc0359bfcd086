"""Rebuilds an optimizer from its saved state, which names neither its class nor its parameters."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from ckptcompat.core.optimizer_kinds import class_name_of, moment_shape
from ckptcompat.core.tree import Shape

Groups = list[list[nn.Parameter]]


def class_of(saved: dict[str, Any]) -> type[torch.optim.Optimizer] | None:
    """The class that wrote a saved state, if it is one of the installed torch's own."""
    return getattr(torch.optim, class_name_of(saved) or "", None)


def groupings(saved: dict[str, Any], model: nn.Module) -> Iterator[Groups]:
    """The ways in which the training run may have listed the parameters, the likeliest first."""
    named, groups = dict(model.named_parameters()), saved["param_groups"]
    if all(set(map(str, group.get("param_names") or [""])) <= named.keys() for group in groups):
        yield [[named[name] for name in group["param_names"]] for group in groups]
    pools = [parameter for parameter in named.values() if parameter.requires_grad], [*named.values()]
    if len(groups) == 1:
        yield from ([pool] for pool in pools if len(pool) == len(groups[0]["params"]))
    states = {key: state for key, state in saved["state"].items() if isinstance(state, dict)}
    shapes = [[moment_shape(states.get(key, {})) for key in group["params"]] for group in groups]
    if any(shape is not None for group in shapes for shape in group):
        yield from filter(None, (_in_order(shapes, pool) for pool in pools))
    # With and without weight decay. Their shapes are in another order if the model's layers have moved.
    by_rank = [[p for p in pools[0] if (p.dim() > 1) is is_matrix] for is_matrix in (True, False)]
    sizes = [len(group["params"]) for group in groups]
    yield from (split for split in (by_rank, by_rank[::-1]) if [*map(len, split)] == sizes)


def _in_order(shapes: list[list[Shape | None]], pool: list[nn.Parameter]) -> Groups | None:
    """Fill each group in the model's order, with parameters that have the shapes of its moments."""
    groups: Groups = []
    for wanted in shapes:
        taken = {id(parameter) for group in groups for parameter in group}
        free = (parameter for parameter in pool if id(parameter) not in taken)
        found = [p for shape in wanted for p in islice(filter(partial(_fits, shape), free), 1)]
        if len(found) < len(wanted):
            return None
        groups.append(found)
    return groups


def _fits(shape: Shape | None, parameter: nn.Parameter) -> bool:
    return shape is None or shape == tuple(parameter.shape) or math.prod(shape) == parameter.numel() == 1
