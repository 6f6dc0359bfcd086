"""Reads an adapter's folder, and finds the part that each of its tensors plays."""

import math
import os
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.errors import IncompatibleError, UnreadableError, errors_name_file
from ckptcompat.core.keys import layers_above, without_segments
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import StoredTensor
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.multi.huggingface import ADAPTER_CONFIG, ADAPTER_FILES
from ckptcompat.formats.reading import read_checkpoint
from ckptcompat.pipeline.adapter.config import WITH_PEFT, LoraConfig, read_config
from ckptcompat.pipeline.adapter.patterns import values_for
from ckptcompat.pipeline.adapter.updates import same_values
from ckptcompat.tensors.lazy import is_real

_PREFIX = "base_model.model."
_PART = re.compile(
    r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:(?<=vector)\.weight)?"
)
# Where PEFT keeps the base's own layer, and the trained copy of a saved module.
_ORIGINAL, _COPY = ("base_layer", "original_module"), "modules_to_save"
_SAVE_AGAIN = "Check that the config and the weights are those of one adapter, or save it again."


class LoraLayer(NamedTuple):
    """The update `scale * b @ a` of one layer's weight."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_embedding: bool
    magnitude: StoredTensor | None
    bias: StoredTensor | None


@dataclass
class Adapter:
    """All names are the base model's own."""

    config: LoraConfig
    layers: dict[str, LoraLayer] = field(default_factory=dict)
    # Tensors that PEFT loads into the base's, so that all tied to those change too: biases and embeddings.
    replacements: dict[str, StoredTensor] = field(default_factory=dict)
    # The tensors of `modules_to_save`, which were trained as copies that are tied to nothing.
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    # The layers that several of `alpha_pattern` match, with different values.
    contested: list[str] = field(default_factory=list)

    def is_saved_module(self, key: str, boundary: str = ".") -> bool:
        ends = tuple(boundary + module for module in self.config.saved_modules)
        return any(f".{layer}".endswith(ends) for layer in layers_above(key))


def mismatch(cause: str, keys: Iterable[str], next_step: str) -> IncompatibleError:
    names = tuple(keys)
    cause = f"{cause}: {summarize_keys(names)}" if names else cause
    return IncompatibleError(cause, next_step, [Finding("adapter-mismatch", names, cause)])


def read_adapter(folder: Path, files: InputFiles, wrappers: Container[str]) -> Adapter:
    """Its files join `files`, so that no output replaces them."""
    present = [name for name in (ADAPTER_CONFIG, *ADAPTER_FILES) if os.path.isfile(folder / name)]  # noqa: PTH113
    if ADAPTER_CONFIG not in present or len(present) < 2:
        lacking = " or ".join(ADAPTER_FILES) if ADAPTER_CONFIG in present else ADAPTER_CONFIG
        next_step = "Name the folder that PEFT's save_pretrained wrote."
        raise UnreadableError(f"this is no folder with {lacking}", next_step, file=str(folder))
    with errors_name_file(str(folder / ADAPTER_CONFIG)):
        source, *_ = [files.open(folder / name) for name in present]
        adapter = Adapter(read_config(source))
    with errors_name_file(str(folder / present[1])):
        parts = _sort(adapter, read_checkpoint(folder / present[1], files).root, wrappers)
    with errors_name_file(str(folder)):
        _add_layers(adapter, parts)
    return adapter


def _sort(adapter: Adapter, root: Any, wrappers: Container[str]) -> dict[str, dict[str, StoredTensor]]:
    """Put the whole tensors into `adapter`, and return the others by layer and part."""
    if not (isinstance(root, dict) and root):
        raise mismatch("the adapter holds no tensors by name", (), _SAVE_AGAIN)
    parts: dict[str, dict[str, StoredTensor]] = {}
    unknown = []
    for key, tensor in root.items():
        if len(str(key)) > limits.ADAPTER_KEY_LENGTH:
            raise limits.exceeded("characters in a key of an adapter", limits.ADAPTER_KEY_LENGTH)
        name = without_segments(str(key), wrappers).removeprefix(_PREFIX)
        segments = name.split(".")
        if found := _PART.fullmatch(name):
            place, name = parts.setdefault(found[1], {}), found[2]
        else:
            is_original = any(segment in _ORIGINAL for segment in segments)
            # Older releases of PEFT took `classifier` to mean DistilBERT's `pre_classifier` too.
            is_copy = _COPY in segments or (adapter.is_saved_module(name, boundary="") and not is_original)
            place = adapter.copies if is_copy else adapter.replacements
            name = without_segments(name, (*_ORIGINAL, _COPY))
        is_foreign = not found and any(segment.startswith("lora_") for segment in segments)
        if is_foreign or not isinstance(tensor, StoredTensor) or (found and not is_real(tensor)):
            unknown.append(str(key))
        elif not same_values(place.setdefault(name, tensor), tensor):
            raise mismatch("the adapter has two values for one tensor", [str(key)], _SAVE_AGAIN)
    if unknown:
        raise mismatch("merging is not implemented for these entries of the adapter", unknown, WITH_PEFT)
    if not parts:
        raise mismatch("the adapter holds no LoRA factors", (), _SAVE_AGAIN)
    return parts


def _add_layers(adapter: Adapter, parts: dict[str, dict[str, StoredTensor]]) -> None:
    config = adapter.config
    # The output projection of a MultiheadAttention lies inside it, and has its settings.
    targets = [name.partition(".base_layer.")[0] for name in parts]
    ranks = values_for(targets, config.ranks, "rank_pattern")
    alphas = values_for(targets, config.alphas, "alpha_pattern")
    for (saved, held), own_ranks, own_alphas in zip(parts.items(), ranks, alphas, strict=True):
        name, is_embedding = without_segments(saved, _ORIGINAL), "embedding_A" in held
        needed = ["embedding_A", "embedding_B"] if is_embedding else ["A.weight", "B.weight"]
        needed += ["magnitude_vector"] * config.is_dora + ["B.bias"] * config.has_bias
        for verb, odd in (("lacks", set(needed) - held.keys()), ("rules out", held.keys() - set(needed))):
            if odd:
                subject = "the adapter" if verb == "lacks" else "the adapter's config"
                raise mismatch(f"{subject} {verb}", [f"{name}.lora_{x}" for x in sorted(odd)], _SAVE_AGAIN)
        if name in adapter.layers:
            raise mismatch("the adapter has two updates for one layer", [name], WITH_PEFT)
        a, b = held[needed[0]], held[needed[1]]
        rank, alpha = (*own_ranks, config.rank)[0], (*own_alphas, config.alpha)[0]
        if (
            a.shape[:1] != (rank,)
            or len(a.shape) != len(b.shape)
            or len(a.shape) < 2
            or not a.numel * b.numel
        ):
            cause = f"the factors are {list(a.shape)} and {list(b.shape)}, but the config has rank {rank} for"
            raise mismatch(cause, [name], _SAVE_AGAIN)
        if b.shape[1:] != (rank, *[1] * (len(b.shape) - 2)):
            cause = f"{list(b.shape)} cannot multiply {list(a.shape)}, as in a grouped convolution"
            raise mismatch(cause, [name], "PEFT cannot merge that either. Load the adapter beside its base.")
        for part in needed[2:]:
            if held[part].numel != b.shape[0]:
                cause = f"there are {b.shape[0]:,} outputs, but {held[part].numel:,} values in"
                raise mismatch(cause, [f"{name}.lora_{part}"], _SAVE_AGAIN)
        scale = alpha / (math.sqrt(rank) if config.is_rank_stabilized else rank)
        adapter.layers[name] = LoraLayer(
            a, b, scale, is_embedding, held.get("magnitude_vector"), held.get("B.bias")
        )
        if len(set(own_alphas)) > 1:
            adapter.contested.append(name)
