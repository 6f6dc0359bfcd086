"""Finds and reads the config beside a checkpoint, and tells whose it is, without importing any library."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptcompat.core import limits
from ckptcompat.core.errors import CheckpointError, UnreadableError, UsageError, errors_name_file
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change
from ckptcompat.core.text import describe_exception, shortened, summarize_keys
from ckptcompat.engine import steps
from ckptcompat.files.inputs import as_unreadable, names_in
from ckptcompat.formats.multi.huggingface import STANDARD_FILES
from ckptcompat.models.sources.libraries import Import

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_PIPELINE, _SENTENCE_MODULES = "model_index.json", "modules.json"
# What the libraries call the weights that they save with a config: whole, as a variant, or in shards.
_WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_|adapter_)?model(\.(fp16|bf16))?(-\d+-of-\d+)?\.(safetensors|bin)"
    r"(\.index(\.\w+)?\.json)?"
)


@dataclass(frozen=True)
class Config:
    path: Path
    library: str
    values: dict[str, Any]

    @property
    def basis(self) -> str:
        return f"from {self.path.name}"

    def refusal(self, cause: str, next_step: str = "") -> UsageError:
        """`cause` continues "its config.json ..."."""
        return UsageError(f"its {self.path.name} {cause}", next_step or own_factory())

    def notes(self) -> Iterator[Change]:
        """What else the folder holds that a reader would take to be part of the model."""
        folder = self.path.parent
        if self.library == "transformers" and os.path.isfile(folder / _SENTENCE_MODULES):  # noqa: PTH113
            message = (
                "built the transformer alone, without the pooling and other modules of sentence-transformers "
                f"that {_SENTENCE_MODULES} lists, so its output is per token and is no sentence embedding"
            )
            yield steps.CONFIG.change(message, hint="For those, load the folder with SentenceTransformer.")
        if self.library != "peft" and os.path.isfile(folder / ADAPTER_CONFIG):  # noqa: PTH113
            hint = "For that, name the adapter's own file, such as adapter_model.safetensors."
            yield steps.CONFIG.change("built the model without the adapter in its folder", hint=hint)


def own_factory() -> str:
    return f"Build the model in code of your own, and name that, as in {spell(model='models/net.py:Net')}."


def is_named_by_library(source: Path) -> bool:
    """Whether a library would take these weights from their folder, so that its config is theirs."""
    names = names_in(source) if os.path.isdir(source) else [source.name]  # noqa: PTH112
    return any(map(_WEIGHTS.fullmatch, names))


def config_beside(source: Path) -> Config | None:
    """Links are not followed: in the hub's cache they lead away from the snapshot, to nameless blobs."""
    is_folder = os.path.isdir(source)  # noqa: PTH112 - it never raises.
    folder, names = (source, names_in(source)) if is_folder else (source.parent, [source.name])
    # Reading a folder gives the whole model, if it has one.
    is_whole = any(name in STANDARD_FILES for name in names)
    is_adapter = not is_whole and any(name.startswith("adapter_model") for name in names)
    order = [ADAPTER_CONFIG] if is_adapter else [CONFIG, ADAPTER_CONFIG]
    for name in order:
        values = read_json(folder / name)
        if isinstance(values, dict) and (library := _library_of(name, values)):
            return Config(folder / name, library, values)
    return None


def _library_of(name: str, values: dict[str, Any]) -> str | None:
    if name == ADAPTER_CONFIG:
        return "peft" if "peft_type" in values else None
    if "_class_name" in values and ("_diffusers_version" in values or "model_type" not in values):
        return "diffusers"
    # Programs of all kinds save a `model_type` or an `architecture` among their settings.
    if "architectures" in values or ("model_type" in values and _SIGNS_OF_TRANSFORMERS & values.keys()):
        return "transformers"
    is_timms = "pretrained_cfg" in values or {"first_conv", "classifier"} <= values.keys()
    return "timm" if "architecture" in values and is_timms else None


_SIGNS_OF_TRANSFORMERS = {
    "transformers_version",
    "auto_map",
    "vocab_size",
    "hidden_size",
    "initializer_range",
}


def read_json(path: Path) -> Any:
    """None if there is no such file. As for the libraries, the last of two equal keys counts."""
    if not os.path.isfile(path):  # noqa: PTH113 - it never raises.
        return None
    with errors_name_file(str(path)):
        with as_unreadable(), path.open("rb") as file:
            data = file.read(limits.CONFIG_BYTES + 1)
        if len(data) > limits.CONFIG_BYTES:
            raise limits.exceeded("bytes in a config", limits.CONFIG_BYTES)
        try:
            values = json.loads(data)  # From bytes, it takes a byte order mark and UTF-16.
        except RecursionError:
            raise limits.too_deep() from None
        except ValueError as error:
            cause = f"it is not valid JSON: {shortened(describe_exception(error), 200)}"
            raise UnreadableError(cause, "Correct it, or copy or download it again.") from None
        _check_depth(values)
    return values


def _check_depth(values: Any) -> None:
    level = [values]
    for _ in range(limits.NESTING):
        holders = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        if not (level := [item for holder in holders for item in holder]):
            return
    raise limits.too_deep()


def refuse_pipeline(source: object) -> None:
    """A pipeline of diffusers is several models, each in a folder of its own."""
    if not isinstance(source, str | os.PathLike):
        return
    index = Path(source) if Path(source).name == _PIPELINE else Path(source, _PIPELINE)
    if isinstance(values := read_json(index), dict):
        folders = (index.parent / name for name in names_in(index.parent) if name in values)
        parts = [folder for folder in folders if os.path.isfile(folder / CONFIG)]  # noqa: PTH113
        names = [part.name for part in parts] or [k for k, v in values.items() if isinstance(v, list)]
        cause = f"it is a pipeline of diffusers, and not one model. Its parts are {summarize_keys(names, 12)}"
        next_step = "Name the folder of one" + (f", such as {parts[0]}." if parts else ".")
        raise UsageError(cause, next_step, file=os.fspath(source))


def imports_for(source: object) -> list[Import]:
    """What building the checkpoint's model will import, as far as a look at its config tells."""
    config = None
    if isinstance(source, str | os.PathLike):
        with suppress(CheckpointError):  # Building says what is wrong.
            config = config_beside(Path(source))
    if config is None:
        return []
    named = config.values.get("architectures") or [config.values.get("_class_name")]
    name = named[0] if isinstance(named, list) else None
    # Both libraries import a model's module when its class is asked for.
    return [(config.library, (name,) if isinstance(name, str) and is_class_name(name) else ())]


def is_class_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Z]\w{0,200}", name, re.ASCII) is not None
