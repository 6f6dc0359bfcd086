"""Recurrent layers, attention and Transformers."""

from torch import nn
from torch.nn import functional

from ckptcompat.core.errors import damaged
from ckptcompat.models.layers.pickled import Outcome, PickledLayer

# cuDNN's handles and addresses in the writing process, and the weights themselves until 0.1.8.
_RNN_CACHES = "dropout_state", "_data_ptrs", "_param_buf_size", "all_weights"


def switches(layer: PickledLayer) -> Outcome:
    """`bias`, `batch_first` and `bidirectional` given as 0 or 1 become bools."""
    keys = tuple(
        key for key in ("bias", "batch_first", "bidirectional") if type(layer.fields.get(key)) is int
    )
    layer.fields.update({key: bool(layer.fields[key]) for key in keys})
    return Outcome(keys)


def flat_weights(layer: PickledLayer) -> Outcome | None:
    """The lists of its weights, and an RNN's `nonlinearity`. cuDNN's caches are dropped."""
    fields = layer.fields
    keys = [name for name in _RNN_CACHES if fields.pop(name, None) is not None]
    if issubclass(layer.cls, nn.RNN):
        keys += layer.add(nonlinearity="relu" if fields["mode"] == "RNN_RELU" else "tanh")
    if "_flat_weights" not in fields:
        if fields["num_layers"] > len(fields) + len(fields["_parameters"]):
            raise damaged(f"a pickled {layer.cls.__name__} has more layers than weights")
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if fields["bias"] else 2]
        directions = ("", "_reverse")[: 2 if fields["bidirectional"] else 1]
        fields["_all_weights"] = [
            [f"{kind}_l{depth}{direction}" for kind in kinds]
            for depth in range(fields["num_layers"])
            for direction in directions
        ]
        fields["_flat_weights_names"] = names = [name for group in fields["_all_weights"] for name in group]
        fields["_flat_weights"] = [layer.get(name) for name in names]
        keys.append("_flat_weights")
    elif not isinstance(fields["_all_weights"][0][0], str):  # Else torch would count up to `num_layers`.
        raise damaged(f"a pickled {layer.cls.__name__} does not name its weights")
    return Outcome(tuple(keys))


def attention_sizes(layer: PickledLayer) -> Outcome:
    """`kdim` and `vdim` equal `embed_dim`, and there are no separate projections."""
    size = layer.get("embed_dim")
    projections = dict.fromkeys(("q_proj_weight", "k_proj_weight", "v_proj_weight"))
    return Outcome(layer.add(kdim=size, vdim=size, _qkv_same_embed_dim=True, **projections))


def activation(layer: PickledLayer) -> Outcome:
    """`activation=relu`. A decoder layer whose activation is a module keeps it, though torch's own
    unpickling puts `relu` in its place."""
    child = layer.fields["_modules"].get("activation")
    if child is not None and issubclass(layer.cls, nn.TransformerDecoderLayer):
        layer.fields.setdefault("activation", child)
    return Outcome(layer.add(activation=functional.relu))


def nested_tensors(layer: PickledLayer) -> Outcome | None:
    """`use_nested_tensor` wherever it took the fast path, which gives zeros at padded positions."""
    if "use_nested_tensor" in layer:
        return None
    first = next(iter(layer.get("layers")), None) if layer.get("enable_nested_tensor") else None
    was_fast = (
        isinstance(first, nn.TransformerEncoderLayer)
        and not first.norm_first
        and bool(first.activation_relu_or_gelu)
        and first.norm1.eps == first.norm2.eps
        and isinstance(attention := first.self_attn, nn.MultiheadAttention)
        and attention.batch_first
        and attention._qkv_same_embed_dim
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
    )
    return Outcome(layer.add(use_nested_tensor=was_fast))
