"""What a checkpoint shows of its model, where that is too little to build it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptcompat.core import selection
from ckptcompat.core.errors import UsageError
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.options import spell
from ckptcompat.core.parts import find_parts
from ckptcompat.core.settings_summary import summarize_settings
from ckptcompat.core.text import shortened
from ckptcompat.core.tree import Select
from ckptcompat.pipeline.opening import OpenCheckpoint

NAMES_OF_ARCHITECTURE = "arch", "architecture"
# These may also be the name of a run, or a path.
_LOOSER_NAMES = "model", "model_name", "model_type", "model_class", "net", "network", "backbone", "_target_"
# A key that gives a library away, and the file that the library saves beside the weights.
_LOOKS = (
    (r"(^|\.)lora_(embedding_)?[AB]\b|^base_model\.model\.", "a PEFT adapter", "adapter_config.json"),
    (
        r"(^|\.)(down_blocks\.0\.resnets|transformer_blocks\.0\.attn1?\.to_q)\.",
        "a diffusers model",
        "config.json",
    ),
    (
        r"(^|\.)(embeddings\.(word|patch)_embeddings|embed_tokens|h\.0\.attn\.c_attn|0\.SelfAttention"
        r"|layers\.0\.(self_attn|attention)\.q_proj|encoder\.layer\.0\.attention)\.",
        "a transformers model",
        "config.json",
    ),
    (r"(^|\.)(patch_embed\.proj|conv_stem)\.weight$", "a timm model", "config.json"),
)


def saved_architectures(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that may name the model, the surest first."""
    names = *NAMES_OF_ARCHITECTURE, *_LOOSER_NAMES
    found = {key: v for key, v in settings.items() if leaf_of(key) in names and isinstance(v, str)}
    texts = {key: text for key, text in found.items() if re.fullmatch(r"[\w.:+ -]+", text)}
    # Hydra names the class of everything so.
    texts = {
        k: v for k, v in texts.items() if leaf_of(k) != "_target_" or leaf_of(k[: -len("._target_")]) in names
    }
    return dict(sorted(texts.items(), key=lambda item: (names.index(leaf_of(item[0])), item[0].count("."))))


def unknown_model(opened: OpenCheckpoint, select: Select | None) -> UsageError:
    """The refusal for a checkpoint to which no source applies."""
    checkpoint, parts = opened.checkpoint, find_parts(opened.checkpoint.root)
    with opened.selecting(select) as select:
        chosen = parts.state_dicts if select is None else [selection.locate(checkpoint.root, select, parts)]
        if not chosen:
            next_step = f"Look at it with inspect. If it holds weights, name them with {spell('select')}."
            return UsageError("it holds no model and no state dict", next_step)
        others = selection.how_to_select(chosen) if len(chosen) > 1 else ""
    settings = summarize_settings(checkpoint.root, parts, checkpoint.annotations)
    clues = [f"its {k} is {shortened(v)!r}" for k, v in saved_architectures(settings).items()][:2]
    tops = (model.record.name for model in checkpoint.recorded.values())
    classes = [*dict.fromkeys(name for name in tops if not name.startswith("torch."))]
    clues += [f"it also holds a pickled {name}" for name in classes[:2]]
    bare = classes[0].rpartition(".")[2] if classes else "Net"
    steps = [
        f"Name the class or function that builds it, as in {spell(model=f'models/net.py:{bare}')}. "
        f"Its arguments are taken from the file where they were saved, or else from {spell('model_args')}."
    ]
    if "pytorch-lightning_version" in settings:
        clues.append("Lightning saved it, so the model is its LightningModule")
    for title, config in _looks([key for _, node in chosen for key in node]):
        clues.append(f"its keys look like those of {title}")
        steps.append(
            f"Or keep the {config} that was saved with it beside the weights, and give their folder."
        )
        break
    if others:
        steps.append(f"It holds several state dicts. {others}")
    return UsageError("; ".join(["it does not say how its model is built", *clues]), "\n".join(steps))


def _looks(keys: list[str]) -> Iterator[tuple[str, str]]:
    return (
        (title, config) for pattern, title, config in _LOOKS if any(map(re.compile(pattern).search, keys))
    )
