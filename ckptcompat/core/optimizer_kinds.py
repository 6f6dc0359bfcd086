"""What each of torch's optimizers saves. A saved state names no class, so this is how one is told."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from ckptcompat.core.tree import Shape, Tensor, tensors_in


class OptimizerKind(NamedTuple):
    # Its class in `torch.optim`.
    name: str
    # The options that tell it.
    options: Set[str]
    # The state that it may keep for a parameter: in that one's shape, as one number, and for each axis.
    moments: Set[str]
    scalars: Set[str] = frozenset({"step"})
    factored: Set[str] = frozenset()
    # The moment by which a live optimizer refuses the state of a class with the same options.
    second_moment: str | None = None
    # Its class when weight decay is decoupled.
    decoupled_name: str | None = None
    # It keeps one state, of flat vectors over all parameters, under the first. This entry marks that state.
    flat_marker: str | None = None

    def has_options(self, group: Mapping[Any, Any]) -> bool:
        return self.options <= group.keys()


_ADAM = {"exp_avg", "exp_avg_sq"}
_BETAS = {"betas", "eps"}
_DECAY = _BETAS | {"weight_decay"}
_AS_ADAM: dict[str, Any] = {"second_moment": "exp_avg_sq", "decoupled_name": "AdamW"}

# The first that fits is taken.
KINDS = (
    LBFGS := OptimizerKind("LBFGS", {"history_size"}, set(), flat_marker="n_iter"),
    OptimizerKind("NAdam", {"betas", "momentum_decay"}, _ADAM, {"step", "mu_product"}),
    OptimizerKind("Adam", _BETAS | {"amsgrad"}, _ADAM | {"max_exp_avg_sq"}, **_AS_ADAM),
    OptimizerKind("RAdam", _DECAY | {"foreach"}, _ADAM, second_moment="exp_avg_sq"),
    OptimizerKind("Adam", _DECAY, _ADAM, **_AS_ADAM),  # From before it had `amsgrad`.
    OptimizerKind("Adamax", _DECAY, {"exp_avg", "exp_inf"}, second_moment="exp_inf"),
    OptimizerKind("SparseAdam", _BETAS, _ADAM, second_moment="exp_avg_sq"),
    ADAGRAD := OptimizerKind("Adagrad", {"lr_decay"}, {"sum"}),
    OptimizerKind("Adadelta", {"rho"}, {"square_avg", "acc_delta"}),
    OptimizerKind("ASGD", {"lambd", "t0"}, {"ax"}, {"step", "eta", "mu"}),
    OptimizerKind("RMSprop", {"alpha", "eps"}, {"square_avg", "momentum_buffer", "grad_avg"}),
    OptimizerKind("Rprop", {"etas"}, {"prev", "step_size"}),
    OptimizerKind("Adafactor", {"beta2_decay", "d"}, {"variance"}, factored={"row_var", "col_var"}),
    OptimizerKind("Muon", {"ns_steps", "ns_coefficients"}, {"momentum_buffer"}, set()),
    OptimizerKind("SGD", {"momentum", "dampening"}, {"momentum_buffer"}, set()),
)

SCALAR_STATE = {name for kind in KINDS for name in kind.scalars}
FACTORED_STATE = {name for kind in KINDS for name in kind.factored}
_FLAT_MARKERS = {kind.flat_marker for kind in KINDS if kind.flat_marker}
# Options that torch added later, and fills in itself when a saved state lacks them.
LATE_OPTIONS = {"amsgrad", "capturable", "centered", "decoupled_weight_decay", "differentiable", "foreach"}
LATE_OPTIONS |= {"fused", "initial_accumulator_value", "maximize", "nesterov"}
# Those by which optimizers differ, as opposed to what one version adds, or a step leaves in its group.
CORE_OPTIONS = {"alpha", "betas", "eps", "momentum", "rho"}
# Options that choose a kernel, and so belong to the machine rather than to the training run.
KERNEL_OPTIONS = "capturable", "foreach", "fused"
# What torch's schedulers add to a group as they are built.
SCHEDULER_OPTIONS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
# Options that prove a state to be another class's, if the live optimizer lacks them.
EXCLUSIVE_OPTIONS = {"amsgrad", "betas", "dampening", "momentum_decay"}


def class_name_of(saved: Mapping[str, Any]) -> str | None:
    """The class in `torch.optim` that wrote an optimizer's state dict, if one of them did."""
    group: dict[Any, Any] = next(iter(saved["param_groups"]), {})
    kept = state_names(saved)
    for kind in KINDS:
        may_keep = kind.flat_marker or kept <= kind.moments | kind.scalars | kind.factored
        if kind.has_options(group) and may_keep:
            return (kind.decoupled_name or kind.name) if group.get("decoupled_weight_decay") else kind.name
    return None


def unknown_moments(class_name: str, saved: Mapping[str, Any]) -> tuple[set[Any], set[str]]:
    """The names in a saved state that a class of torch does not keep, and what it needs but does not find."""
    own, kept = [kind for kind in KINDS if class_name in (kind.name, kind.decoupled_name)], state_names(saved)
    if not (own and kept) or own[0].flat_marker:
        return set(), set()
    known = {name for kind in own for name in (*kind.moments, *kind.scalars, *kind.factored)}
    return kept - known, {kind.second_moment for kind in own if kind.second_moment} - kept


def state_names(saved: Mapping[str, Any]) -> set[Any]:
    return {name for state in saved["state"].values() if isinstance(state, dict) for name in state}


def is_flat(state: Mapping[Any, Any]) -> bool:
    """Whether one parameter's state is really that of them all."""
    return not _FLAT_MARKERS.isdisjoint(state)


def moments(state: Mapping[Any, Any]) -> dict[Any, Tensor]:
    """The tensors of one parameter's state, without its counters and other single numbers."""
    found = {name: v for name, v in state.items() if isinstance(v, Tensor) and name not in SCALAR_STATE}
    return {name: tensor for name, tensor in found.items() if tensor.shape} or found


def moment_shape(state: Mapping[Any, Any]) -> Shape | None:
    """The shape of the parameter that a state seems to belong to. None if it is empty or flat."""
    shapes = {name: tensor.shape for name, tensor in moments(state).items()}
    if not shapes or is_flat(state):
        return None
    if shapes.keys() == FACTORED_STATE and len({len(shape) for shape in shapes.values()}) == 1:
        return tuple(map(max, zip(*shapes.values(), strict=True)))
    return max(shapes.values(), key=math.prod)


def is_elementwise(state: Mapping[Any, Any], shape: Shape) -> bool:
    """Whether a state has moments, all in this shape, so that they can be changed as their parameter is."""
    nested = [value for value in state.values() if isinstance(value, dict | list | tuple)]
    return (
        {t.shape for t in moments(state).values()} == {shape}
        and not is_flat(state)
        and not any(tensors_in(nested))
    )


def shows_shapes(of_states: Iterable[Shape | None], of_parameters: Iterable[Shape]) -> bool:
    """Whether another author's optimizer keeps moments in its parameters' shapes, as most do."""
    shown, known = Counter(shape for shape in of_states if shape is not None), Counter(of_parameters)
    # Vectors for the rows and columns of a matrix look like the moments of biases.
    return shown <= known and any(len(shape) > 1 for shape in shown) == any(len(shape) > 1 for shape in known)
