"""Builds a base model, loads it, and puts the adapter of PEFT on it that a config describes."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import shortened, summarize_keys
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.libraries.peft import NOT_IN_BASE, name_in_base
from ckptcompat.models.libraries.transformers import FROM_CONFIG
from ckptcompat.models.load import Training, installed_release, prepare
from ckptcompat.models.sources.blueprint import Blueprint, Saved
from ckptcompat.models.sources.configs import guards
from ckptcompat.models.sources.configs import transformers as of_transformers
from ckptcompat.models.sources.configs.reading import CONFIG, Config, config_beside, is_named_by_library
from ckptcompat.models.sources.configs.weights import Weights, outline
from ckptcompat.pipeline.adapter.patterns import values_for
from ckptcompat.pipeline.opening import open_source

# By task_type: the table of transformers from which PEFT's auto classes take the base.
_HEADS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
_LABELS = re.compile(r"\.(classifier(\.out_proj)?|score|classification_head\.out_proj)\.weight$")
# With these PEFT imports a module, or reads other models or files, by a name from the config.
_UNSAFE_TYPES, _UNSAFE_OPTIONS = ("XLORA", "SHADOW"), ("megatron_config", "arrow_config")
# These change the base in a way that takes the training data, or a quantizer, to repeat.
_UNREPEATABLE_STARTS = "corda", "astra", "loftq", "lora_ga"
_PATTERNS = "target_modules", "exclude_modules", "layers_pattern", "rank_pattern", "alpha_pattern"


def blueprint(config: Config, weights: Weights, model_args: Mapping[str, Any]) -> Blueprint:
    library, arguments = guards.library(config), dict(model_args)
    place = arguments.pop("base", None)
    with guards.asking(config):
        settings = _settings(config, library, arguments)
        kind = library.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(settings.task_type, library.PeftModel)
    base = _Base(config, _find_base(config, place), weights, arguments)
    _check_patterns(config.values, [name for name, _ in base.outline.named_modules()])

    def build() -> nn.Module:
        model = base.loaded()
        with base.weights.building(config):
            adapted: nn.Module = kind(model, copy.deepcopy(settings))
        vars(adapted)[NOT_IN_BASE] = base.lacking
        return adapted

    basis = f"{config.basis}, on the {base.blueprint.name} in {base.path}"
    return Blueprint(f"peft.{kind.__name__}", build, basis, tuple(base.changes()))


def _settings(config: Config, library: Any, arguments: dict[str, Any]) -> Any:
    """PEFT's config. What it takes of `arguments` is removed from them; the rest is for the base."""
    name = config.values["peft_type"]
    if not (isinstance(name, str) and name in library.PEFT_TYPE_TO_CONFIG_MAPPING):
        cause = f"has the peft_type {shortened(repr(name))}, which peft {library.__version__} lacks"
        raise config.refusal(cause, "Run `pip install --upgrade peft`.")
    kind = library.PEFT_TYPE_TO_CONFIG_MAPPING[name]
    fields = {field.name for field in dataclasses.fields(kind)}
    values = config.values | {key: arguments.pop(key) for key in fields & arguments.keys()}
    if unsafe := [name] * (name in _UNSAFE_TYPES) + [key for key in _UNSAFE_OPTIONS if values.get(key)]:
        raise config.refusal(f"uses {unsafe[0]}, for which PEFT loads code or files that the config names")
    if (start := str(values.get("init_lora_weights"))).lower().startswith(_UNREPEATABLE_STARTS):
        given = spell(model_args={"base": "PATH", "init_lora_weights": True})
        cause = f"has init_lora_weights = {shortened(start)}, which changed the base before training"
        raise config.refusal(cause, f"Name that changed base, with {given}.")
    if unknown := [key for key, value in values.items() if key not in fields and value]:
        cause = f"sets {summarize_keys(unknown)}, which peft {library.__version__} would pass over"
        raise config.refusal(cause, "Run `pip install --upgrade peft`, or take that out of the file.")
    values = {key: value for key, value in values.items() if key in fields and key != "runtime_config"}
    if "prompt_tuning_init" in values:  # Other starts read a tokenizer or a file, and are then overwritten.
        values["prompt_tuning_init"] = "RANDOM"
    settings = kind(**values)
    # A prompt is saved without the layers that trained it. Any other adapter can be trained on.
    settings.inference_mode = settings.is_prompt_learning
    return settings


def _find_base(config: Config, given: object) -> Path:
    option = spell(model_args={"base": "PATH"})
    if given is not None:
        if not (isinstance(given, str | os.PathLike) and os.path.exists(given)):  # noqa: PTH110
            cause = f"the base {shortened(str(given), 200)} does not exist"
            raise UsageError(cause, f"Name a local folder with {option}.", option="model_args")
        return Path(given)
    name = config.values.get("base_model_name_or_path")
    if not (isinstance(name, str) and name):
        raise config.refusal("does not name the adapter's base", f"Name its folder with {option}.")
    places = [Path(name), config.path.parent / name]
    with suppress(ValueError, TypeError, OSError):  # It is no name of a repository.
        revision = config.values.get("revision")
        cached = import_module("huggingface_hub").try_to_load_from_cache(name, CONFIG, revision=revision)
        places += [Path(cached).parent] if isinstance(cached, str) else []
    for place in places:
        if os.path.isfile(place / CONFIG) and is_named_by_library(place):  # noqa: PTH113
            return place
    is_repository = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII)
    next_step = f"Run `hf download {name}`, or name" if is_repository else "Name"
    cause = f"needs the base {shortened(name, 200)}, which is neither a folder nor in the hub's local cache"
    raise config.refusal(cause, f"{next_step} its folder with {option}.")


def _check_patterns(values: Mapping[str, Any], layers: list[str]) -> None:
    """Try the regular expressions under a limit of time, before PEFT does without one."""
    for option in _PATTERNS:
        value = values.get(option)
        is_listed = isinstance(value, dict) or (isinstance(value, list) and option == "layers_pattern")
        patterns = [value] if isinstance(value, str) else map(str, value or ()) if is_listed else ()
        values_for(layers, {re.sub(r"^\(\?[a-z]+\)", "", pattern): None for pattern in patterns}, option)


class _Base:
    """The model below an adapter, with the head and the vocabulary that the adapter was trained with."""

    def __init__(self, adapter: Config, path: Path, own: Weights, arguments: dict[str, Any]) -> None:
        self.path, saved = path, Saved(path)
        # By the base's names: the whole tensors that the adapter brings, among its factors.
        self._brought = {name_in_base(k): t for k, t in own.tensors.items()}
        with saved.opened() as opened:
            if (config := config_beside(path)) is None or config.library == "peft":
                cause = f"this base of an adapter has no {CONFIG} of transformers, diffusers or timm"
                raise UsageError(cause, f"Name another with {spell(model_args={'base': 'PATH'})}.")
            self.weights = Weights(saved, opened)
            if config.library == "transformers":
                self.blueprint = self._of_transformers(adapter, config, arguments)
            else:
                module = import_module(f"{__package__}.{config.library}")
                self.blueprint = module.blueprint(config, self.weights, arguments)
        self.outline = outline(self.blueprint.build)
        self._plan = self.weights.plan(self.outline, strict=False)
        assert self._plan.fit is not None
        self.lacking = frozenset(self._plan.fit.missing) - self._brought.keys()
        if keys := tuple(self._plan.fit.unexpected):
            cause = f"the config of the base {path} has no place for {summarize_keys(keys)}"
            next_step = f"Name the base that it was trained on with {spell(model_args={'base': 'PATH'})}."
            raise IncompatibleError(cause, next_step, [Finding("unexpected-keys", keys, cause)])

    def _of_transformers(self, adapter: Config, config: Config, arguments: dict[str, Any]) -> Blueprint:
        library, task, heads = guards.library(config), adapter.values.get("task_type"), None
        if task in _HEADS and "architectures" not in arguments:
            heads = getattr(library, _HEADS[task])
        match adapter.values:
            case {"auto_mapping": {"base_model_class": str(name)}}:  # Only ever looked up in transformers.
                arguments = {"architectures": name} | arguments
        rows = [tensor.shape[:1] for key, tensor in self._brought.items() if _LABELS.search(f".{key}")]
        if len(rows) == 1 and rows[0] and "id2label" not in arguments:
            arguments = {"num_labels": rows[0][0]} | arguments
        return of_transformers.blueprint(config, self.weights, arguments, heads)

    def changes(self) -> Iterator[Change]:
        for change in (*self.blueprint.changes, *self._plan.changes):
            if change.grade is not Grade.EXACT:
                yield replace(change, message=f"in the base, {change.message}", hint="")

    def loaded(self) -> nn.Module:
        model: Any = self.blueprint.build()
        settings = PlanSettings.parse(installed_release())
        with open_source(self.path, for_live=True) as opened:
            prepare(model, opened, None, False, settings, Training(), streams=True).install()
        vars(model).pop(FROM_CONFIG, None)  # No key of the adapter may be left out.
        with suppress(AttributeError, NotImplementedError):  # It has no vocabulary.
            table = model.get_input_embeddings().weight
            names = (
                name for name, tensor in model.named_parameters(remove_duplicate=False) if tensor is table
            )
            grown = next((self._brought[name] for name in names if name in self._brought), table)
            if grown.shape[1:] == table.shape[1:] and grown.shape[0] != table.shape[0]:
                model.resize_token_embeddings(grown.shape[0], mean_resizing=False)
        assert isinstance(model, nn.Module)
        return model
