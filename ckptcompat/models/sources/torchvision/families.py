"""Tells from its keys, without torch, whether a state dict is worth showing to torchvision."""

import re
from collections import OrderedDict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from ckptcompat.core.keys import is_below, layer_of, without_segments
from ckptcompat.core.tree import Tensor


class Family(NamedTuple):
    # Matches the start of the names of its models.
    names: str
    # A layer that each of them has. What precedes it in a key is the model's prefix.
    landmark: str
    # Matches every layer but those of the head.
    body: str
    # The layer with a row for each class.
    head: str
    # How many keys the body has at least.
    least: int = 40
    # The landmark's channels, where any plain stack of convolutions has such keys.
    width: int | None = None

    @property
    def top(self) -> str:
        """The child that holds the head, and that people replace."""
        return self.head.partition(".")[0]


_BLOCKS = r"features\.\d+\.(\d+|{})"
FAMILIES = (
    Family("alexnet", "features.10", r"features\.(0|3|6|8|10)", "classifier.6", least=10, width=256),
    Family("vgg", "features.0", r"features\.\d+", "classifier.6", least=16, width=64),
    Family("squeezenet", "features.0", r"features\.(0|\d+\.(squeeze|expand1x1|expand3x3))", "classifier.1"),
    Family(
        "resnet|resnext|wide_resnet",
        "layer4.0.conv1",
        r"(layer[1-4]\.\d+\.)?(conv[1-3]|bn[1-3]|downsample\.[01])",
        "fc",
    ),
    Family(
        "densenet",
        "features.conv0",
        r"features\.(denseblock\d\.denselayer\d+\.|transition\d\.)?(conv|norm)\.?\d?",
        "classifier",
    ),
    Family("googlenet", "inception3a.branch1.conv", r"(conv[1-3]|inception\d\w|aux[12])\..+", "fc"),
    Family("inception", "Conv2d_1a_3x3.conv", r"(Conv2d_\w+|Mixed_\d\w|AuxLogits)\..+", "fc"),
    Family("shufflenet", "stage2.0.branch1.0", r"(conv[15]|stage[2-4]\.\d+\.branch[12])\.\d", "fc"),
    Family("mnasnet", "layers.8.0.layers.0", r"layers\.\d+(\.\d+\.layers\.\d)?", "classifier.1"),
    Family("mobilenet_v2", "features.1.conv.0.0", _BLOCKS.format(r"conv\.\d(\.\d)?"), "classifier.1"),
    Family("mobilenet_v3", "features.1.block.0.0", _BLOCKS.format(r"block\.\d\.(fc)?\d"), "classifier.3"),
    Family(
        "efficientnet", "features.1.0.block.0.0", _BLOCKS.format(r"\d+\.block\.\d\.(fc)?\d"), "classifier.1"
    ),
    Family("convnext", "features.1.0.block.0", _BLOCKS.format(r"\d+\.block\.\d"), "classifier.2"),
    Family("regnet", "trunk_output.block1.block1-0.proj.0", r"(stem|trunk_output)\..+", "fc"),
    Family("vit_", "encoder.layers.encoder_layer_0.ln_1", r"|conv_proj|encoder(\..+)?", "heads.head"),
    Family("swin", "features.1.0.attn.qkv", r"norm|features\..+", "head"),
    Family("maxvit", "blocks.0.layers.0.layers.MBconv.layers.pre_norm", r"(stem|blocks)\..+", "classifier.5"),
)
_LANDMARKS = tuple(family.landmark for family in FAMILIES)
_MOST_PREFIXES = 16


class Sighting(NamedTuple):
    """The part of a state dict that has the keys of a family."""

    family: Family
    prefix: str
    # Without the prefix and the wrappers' segments.
    state: dict[str, Any]
    # The weights of the other layers in that state dict.
    others: list[str]


def sightings(node: dict[str, Any], wrappers: Container[str]) -> Iterator[Sighting]:
    layers = {without_segments(layer, wrappers) for layer in set(map(layer_of, node))}
    marked = sorted(layer for layer in layers if layer.endswith(_LANDMARKS))
    if not marked:
        return
    tensors = {without_segments(k, wrappers): v for k, v in node.items() if isinstance(v, Tensor)}
    tensors.pop("n_averaged", None)
    for family in FAMILIES:
        places = (layer for layer in marked if f".{layer}".endswith(f".{family.landmark}"))
        for prefix in [layer.removesuffix(family.landmark) for layer in places][:_MOST_PREFIXES]:
            inside = {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}
            body = {key for key in inside if re.fullmatch(family.body, layer_of(key))}
            children = {key.partition(".")[0] for key in body}
            # A block with a further layer is another architecture. A further child may be the author's head.
            is_changed = any(key.partition(".")[0] in children for key in inside.keys() - body)
            width = getattr(inside.get(f"{family.landmark}.bias"), "numel", None)
            if len(body) >= family.least and not is_changed and family.width in (None, width):
                state = OrderedDict((k, v) for k, v in inside.items() if k in body or is_below(k, family.top))
                _copy_versions(node, state, prefix, wrappers)
                rest = (k for k in tensors if not (k.startswith(prefix) and k[len(prefix) :] in state))
                others = [key for key in rest if key.endswith("weight") and len(tensors[key].shape) > 1]
                yield Sighting(family, prefix.removesuffix("."), state, others)


def _copy_versions(node: Any, state: Any, prefix: str, wrappers: Container[str]) -> None:
    if isinstance(versions := getattr(node, "_metadata", None), dict):
        paths = {
            f"{without_segments(k, wrappers)}.".lstrip("."): v
            for k, v in versions.items()
            if isinstance(k, str)
        }
        state._metadata = {k[len(prefix) : -1]: v for k, v in paths.items() if k.startswith(prefix)}
