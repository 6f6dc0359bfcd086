"""What each release changed about pickled layers. An absent field gets the value that acts as it did then.

These are not rule files: those edit keys and tensors of a state dict, and every `migrate` reads them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.loss import _Loss

from ckptcompat.models.layers.pickled import Outcome, PickledLayer
from ckptcompat.models.layers.repairs import containers, norms, sequences, settings, weights

Classes = tuple[type[nn.Module], ...]


class Step(NamedTuple):
    """One change. It recognises its own case from the layer's fields, and leaves a newer layer alone."""

    release: str
    id: str
    # It applies to their subclasses too.
    classes: Classes
    apply: Callable[[PickledLayer], Outcome | None]
    # What an older layer gets, for the docs.
    summary: str


def _added(release: str, *classes: type[nn.Module], **values: Any) -> Step:
    summary = ", ".join(f"`{name}={value!r}`" for name, value in values.items())
    return Step(release, "layer/added-setting", classes, lambda layer: Outcome(layer.add(**values)), summary)


def _repaired(release: str, id: str, repair: Callable[[PickledLayer], Outcome | None], *classes: Any) -> Step:
    summary = " ".join((repair.__doc__ or "").split())
    return Step(release, id, classes, repair, summary)


_TRANSFORMER_LAYERS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer

HISTORY = (
    _added("0.1.10", nn.DataParallel, dim=0),
    _added("0.2.0", nn.Embedding, sparse=False),
    _added("0.2.0", nn.NLLLoss, nn.CrossEntropyLoss, ignore_index=-100),
    _repaired("0.2.0", "layer/upsample-mode", settings.upsample_mode, nn.Upsample),
    _added("0.3.0", nn.AvgPool3d, padding=0, ceil_mode=False, count_include_pad=True),
    _added("0.3.0", nn.Softmax, nn.Softmin, nn.LogSoftmax, dim=None),
    _added("0.3.0", nn.ZeroPad2d, value=0.0),
    _added("0.3.0", nn.PoissonNLLLoss, eps=0.0),
    _added("0.4.0", nn.EmbeddingBag, sparse=False),
    _added("0.4.0", nn.PairwiseDistance, keepdim=True),
    _repaired("0.4.0", "layer/align-corners", settings.align_corners, nn.Upsample),
    _repaired("0.4.0", "layer/instance-norm-stats", norms.instance_statistics, _InstanceNorm),
    _added("0.4.0", _BatchNorm, track_running_stats=True),
    _repaired("0.4.0", "layer/dotted-names", containers.dotted_names, nn.Module),
    _repaired("0.4.1", "layer/parameters", weights.parameters, nn.Module),
    _repaired("0.4.1", "layer/norm-counter", norms.counter, _NormBase),
    _repaired("0.4.1", "layer/reduction", settings.reduction, _Loss),
    _added("0.4.1", nn.BCEWithLogitsLoss, pos_weight=None),
    _added("0.4.1", nn.AlphaDropout, inplace=False),
    _repaired("1.0", "layer/multi-label-loss", settings.multi_label_loss, nn.MultiLabelSoftMarginLoss),
    _repaired("1.0", "layer/rnn-switches", sequences.switches, nn.RNNBase),
    _repaired("1.0", "layer/weight-norm-dim", weights.weight_norm_dim, nn.Module),
    _repaired("1.0", "layer/spectral-norm-v", weights.spectral_norm_v, nn.Module),
    _added("1.1", _ConvNd, padding_mode="zeros"),
    _added("1.1", nn.CTCLoss, zero_infinity=False),
    _added("1.2", nn.AvgPool2d, nn.AvgPool3d, divisor_override=None),
    _repaired("1.2", "layer/attention-sizes", sequences.attention_sizes, nn.MultiheadAttention),
    _repaired("1.3", "layer/activation", sequences.activation, *_TRANSFORMER_LAYERS),
    _repaired("1.4", "layer/rnn-weights", sequences.flat_weights, nn.RNNBase),
    _repaired("1.5", "layer/padding-mode", settings.padding_mode, _ConvNd),
    _added("1.5", nn.EmbeddingBag, include_last_offset=False),
    _added("1.6", nn.KLDivLoss, log_target=False),
    _repaired("1.6", "layer/batch-norm-untracked", norms.untracked, _BatchNorm),
    _added("1.7", nn.Hardswish, nn.Hardsigmoid, inplace=False),
    _added("1.7", nn.SmoothL1Loss, beta=1.0),
    _added("1.8", nn.RNNBase, proj_size=0),
    _repaired("1.8", "layer/backward-hooks", containers.backward_hooks, nn.Module),
    _added("1.9", nn.EmbeddingBag, padding_idx=None),
    _added("1.9", nn.MultiheadAttention, nn.Transformer, batch_first=False),
    _added("1.10", *_TRANSFORMER_LAYERS, norm_first=False),
    _added("1.10", nn.CrossEntropyLoss, label_smoothing=0.0),
    _repaired("1.11", "layer/scale-factor", settings.scale_factor, nn.Upsample),
    _repaired("1.11", "layer/dropout-3d", settings.dropout_3d, nn.Dropout3d),
    _repaired("1.12", "layer/dropout-2d", settings.dropout_2d, nn.Dropout2d),
    _added("1.12", nn.GELU, approximate="none"),
    _added("1.12", nn.TransformerEncoderLayer, activation_relu_or_gelu=0),
    _added("1.12", nn.TransformerEncoder, enable_nested_tensor=False),
    _repaired(
        "1.12", "layer/parameter-index", containers.parameter_index, nn.ParameterList, nn.ParameterDict
    ),
    _added("1.13", nn.TransformerEncoder, mask_check=True),
    _added("2.1", nn.PReLU, init=0.25),
    _repaired("2.1", "layer/nested-tensors", sequences.nested_tensors, nn.TransformerEncoder),
    _repaired("any", "layer/devices", containers.devices, nn.DataParallel),
    _repaired("any", "layer/distributed", containers.distributed, nn.DataParallel),
)
