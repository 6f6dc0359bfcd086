"""What a classifier's weights cannot show, and what the settings beside them say to that."""

import re
from collections.abc import Container, Mapping
from typing import Any

from ckptcompat.core.keys import leaf_of
from ckptcompat.models.sources.clues import NAMES_OF_ARCHITECTURE

_TRANSFORM = "transform_input is True in torchvision's pretrained models and in those tuned from them"
# By the start of a model's name. Each leaves every key and shape as it is, and changes the output.
_DOUBTS = (
    ("resnet(18|34)$", "the stride of the first layers, or whether the max pooling was taken out"),
    (
        r"resnet(50|101|152)$|resnext|wide_resnet",
        "replace_stride_with_dilation, or a stride in conv1 of each block as in weights from Caffe",
    ),
    (
        "resnet|resnext|wide_resnet|densenet",
        "whether it is a variant of timm's with other pooling or activations",
    ),
    ("inception|googlenet", f"transform_input ({_TRANSFORM})"),
    ("mobilenet_v3", "dilated"),
    ("vit_", "the number of attention heads"),
    ("efficientnet|mobilenet|regnet|convnext|vit_|swin|maxvit", "the eps of a norm_layer that was passed"),
)
# The arguments among those, with the models that take them and the type of their value.
_ARGUMENTS = {
    "transform_input": ("inception|googlenet", bool),
    "replace_stride_with_dilation": (r"resnet(50|101|152)$|resnext|wide_resnet", list),
    "dilated": ("mobilenet_v3", bool),
}


def doubts_about(name: str) -> list[str]:
    return [doubt for pattern, doubt in _DOUBTS if re.match(pattern, name)]


def saved_arguments(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that weights cannot show, where the file's settings agree on a value."""
    arguments = {}
    for argument, (pattern, kind) in _ARGUMENTS.items():
        values = [v for key, v in settings.items() if leaf_of(key) == argument and isinstance(v, kind)]
        if re.match(pattern, name) and values and all(value == values[0] for value in values):
            flags = values[0] if isinstance(values[0], list) else [values[0]]
            if all(flag in (True, False) for flag in flags):
                arguments[argument] = values[0]
    return arguments


def agrees(text: str, name: str) -> bool:
    """Whether the text names the model or its family, as `ResNet-50`, `models.resnet50` and `resnet` do."""
    pieces = [_letters(re.sub(r"^(tv|torchvision)_", "", piece)) for piece in re.split("[.:]", text.lower())]
    own = _letters(name)
    is_family = (
        own.startswith(x) and len(x) > 2 and not (x[-1] + own[len(x) :][:1]).isdigit() for x in pieces
    )
    return own in pieces or _letters(text) == own or any(is_family)


def names_a_variant(key: str, text: str, name: str, known: Container[str]) -> bool:
    """Whether the setting names a model that torchvision lacks, and that may have the same weights."""
    if agrees(text, name) or text.lower() in known:
        return False
    family = re.split(r"[\d_]", name.removeprefix("wide_"))[0]
    is_file = text.endswith((".pt", ".pth", ".tar", ".ckpt", ".bin", ".pkl"))
    is_run = bool(re.search(rf"(^|[_ -]){name}([_ -]|$)", text.lower()))
    return leaf_of(key) in NAMES_OF_ARCHITECTURE or (family in text.lower() and not (is_file or is_run))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
