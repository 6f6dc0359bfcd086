"""The closed lists of what a name in a file may come back as, without the caller's trust.

Every function here computes a value from its arguments, and touches nothing else.
"""

import argparse
import builtins
import collections
import operator
import types
import uuid
from typing import Any

import numpy as np
import torch
from torch import optim
from torch.amp import grad_scaler
from torch.nn import functional
from torch.utils.data import dataset

_FUNCTIONAL = """
    relu relu_ relu6 elu elu_ selu selu_ celu celu_ leaky_relu leaky_relu_ prelu rrelu rrelu_ glu gelu silu
    mish hardtanh hardtanh_ hardswish hardsigmoid hardshrink softshrink tanhshrink softsign softplus
    threshold threshold_ logsigmoid log_sigmoid sigmoid tanh softmin softmax log_softmax gumbel_softmax
    normalize batch_norm instance_norm layer_norm group_norm rms_norm local_response_norm linear bilinear
    embedding one_hot pad unfold fold interpolate pixel_shuffle pixel_unshuffle dropout alpha_dropout
    cosine_similarity pairwise_distance pdist scaled_dot_product_attention cross_entropy kl_div
    binary_cross_entropy binary_cross_entropy_with_logits nll_loss poisson_nll_loss gaussian_nll_loss
    ctc_loss l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss soft_margin_loss
    multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss hinge_embedding_loss
    cosine_embedding_loss triplet_margin_loss
"""
_BY_RANK = "conv conv_transpose avg_pool max_pool lp_pool adaptive_avg_pool adaptive_max_pool dropout"
_ON_TENSORS = """
    abs neg sign exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal pow sin cos tan atan sinh cosh
    tanh erf sigmoid relu relu_ selu selu_ celu celu_ prelu softmax log_softmax clamp clip floor ceil round
    add sub mul div matmul mm bmm maximum minimum sum mean prod max min amax amin argmax argmin std var norm
    logsumexp cumsum cat stack flatten squeeze unsqueeze transpose permute reshape
"""
_INITIALISERS = """
    uniform_ normal_ trunc_normal_ constant_ ones_ zeros_ eye_ dirac_ xavier_uniform_ xavier_normal_
    kaiming_uniform_ kaiming_normal_ orthogonal_
"""
_NUMPY_TYPES = (
    "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
)
_OPTIMIZERS = (
    "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
)
_SCHEDULERS = """
    LambdaLR MultiplicativeLR StepLR MultiStepLR ConstantLR LinearLR ExponentialLR SequentialLR PolynomialLR
    CosineAnnealingLR ChainedScheduler ReduceLROnPlateau CyclicLR CosineAnnealingWarmRestarts OneCycleLR
"""


def _of(owner: object, names: str, *homes: str) -> dict[str, Any]:
    """Those of the names that this release has, under each of the modules that files give for them."""
    return {f"{h}.{n}": getattr(owner, n) for n in names.split() if hasattr(owner, n) for h in homes}


_RANKED = " ".join(f"{name}{rank}d" for name in _BY_RANK.split() for rank in (1, 2, 3))
_NATIVE = "torch", "torch._C._VariableFunctions", "torch._C._VariableFunctionsClass"
# Some schedulers keep one of their own methods in a field.
_CURVES = """
    _triangular_scale_fn _triangular2_scale_fn _exp_range_scale_fn _annealing_cos _annealing_linear
    _cosine_anneal _linear_anneal
"""
SCHEDULER_METHODS = frozenset(_CURVES.split())

FUNCTIONS = {
    **_of(optim.lr_scheduler.CyclicLR, _CURVES, "torch.optim.lr_scheduler.CyclicLR"),
    **_of(optim.lr_scheduler.OneCycleLR, _CURVES, "torch.optim.lr_scheduler.OneCycleLR"),
    **_of(optim.swa_utils.SWALR, _CURVES, "torch.optim.swa_utils.SWALR"),
    **_of(functional, f"{_FUNCTIONAL} {_RANKED}", "torch.nn.functional"),
    **_of(torch._C._nn, f"{_FUNCTIONAL} {_RANKED}", "torch._C._nn"),
    **_of(torch, f"{_ON_TENSORS} {_RANKED}", *_NATIVE),
    **_of(torch.nn.init, _INITIALISERS, "torch.nn.init"),
    **_of(operator, "add sub mul truediv neg matmul lt le gt ge eq ne", "operator", "_operator"),
    **_of(grad_scaler, "_refresh_per_optimizer_state", grad_scaler.__name__),
    **_of(builtins, "abs", "builtins"),
}

_TENSOR_TYPES = _of(
    torch, "Tensor FloatTensor DoubleTensor HalfTensor LongTensor IntTensor ByteTensor", "torch"
)

# As values, such as the factory of a defaultdict.
TYPES = {
    **_of(builtins, "bool int float complex str bytes list tuple dict set frozenset object", "builtins"),
    **_of(collections, "Counter OrderedDict defaultdict deque", "collections"),
    **_of(np, _NUMPY_TYPES, "numpy"),
    **_TENSOR_TYPES,
    "torch.nn.parameter.Parameter": torch.nn.Parameter,
    "typing.Any": Any,
    "builtins.Ellipsis": ...,
}

# Classes that are their fields and nothing else.
PLAIN_CLASSES = {
    **_of(argparse, "Namespace", "argparse"),
    **_of(types, "SimpleNamespace", "types"),
    **_of(collections, "ChainMap UserDict UserList", "collections"),
    **_of(dataset, "TensorDataset Subset ConcatDataset", dataset.__name__),
    **_of(uuid, "UUID", "uuid"),
    **_of(grad_scaler, "GradScaler", grad_scaler.__name__),
    **{f"torch.return_types.{cls.__name__}": cls for cls in torch.return_types.all_return_types},
}

# The ids of the listed classes that a file must not have torch call. A tensor type takes an address as
# `cdata=`. The others turn their arguments into attributes, of any name and unchecked.
UNSAFE_TO_CALL = frozenset(
    map(id, (*_TENSOR_TYPES.values(), *PLAIN_CLASSES.values(), torch.nn.ParameterDict))
)

# By their bare names, since torch has moved them between its modules.
_TRAINING = {
    **_of(optim, _OPTIMIZERS, ""),
    **_of(optim.lr_scheduler, _SCHEDULERS, ""),
    **_of(optim.swa_utils, "SWALR", ""),
}


def training_class(name: str) -> type | None:
    """One of torch's own optimizers or schedulers."""
    return _TRAINING.get(name[name.rfind(".") :]) if name.startswith("torch.optim.") else None
