"""Builds a model of transformers as its `from_pretrained` would."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import CheckpointError, UsageError
from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change
from ckptcompat.core.text import shortened, suggest
from ckptcompat.engine import steps
from ckptcompat.models.libraries import transformers as loader
from ckptcompat.models.sources.blueprint import Blueprint
from ckptcompat.models.sources.configs import guards, transformers_values
from ckptcompat.models.sources.configs.reading import Config, own_factory, read_json
from ckptcompat.models.sources.configs.weights import Weights, outline, recipe
from ckptcompat.models.values import holds_the_same
from ckptcompat.tensors.bridge import Materializer

# What other frameworks and FSDP put before the name of a class.
_CLASS_PREFIX = re.compile(r"^(TF|Flax|FSDP)")
# Before 3.0, one name served for all heads that predict tokens.
_OLD_HEAD = "WithLMHeadModel"


def blueprint(
    config: Config, weights: Weights, model_args: Mapping[str, Any], heads: Any = None
) -> Blueprint:
    """`heads` maps classes of configs to those of models, if the config is not to name the model."""
    guards.library(config)
    values, overrides, changes = transformers_values.prepared(config, model_args)
    dtype = _dtype(config, values, overrides, weights)
    describe = partial(_Description, config, weights, values, overrides, dtype)
    with guards.asking(config):
        kind = _named_class(config, values) if heads is None else _class_for_task(config, values, heads)
        changes += transformers_values.own_code(config, values, kind)
        if kind is None:
            kind, change = _class_by_keys(config, values, weights, describe)
            changes.append(change)
        described = describe(kind)
        changes += described.doubts()
    settings = {
        "name": kind.__name__,
        "config": described.values,
        "overrides": overrides,
        "dtype": str(dtype),
    }
    name = f"transformers.{kind.__name__}"
    return Blueprint(name, described.build, config.basis, tuple(changes), recipe("transformers", **settings))


class _Description:
    """One class, and all that it is built from."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        values: dict[str, Any],
        overrides: dict[str, Any],
        dtype: torch.dtype,
        kind: Any,
    ) -> None:
        self.config, self.weights, self.kind = config, weights, kind
        self.overrides, self.dtype = overrides, dtype
        self.values = _own_part(kind.config_class, {k: v for k, v in values.items() if k != "auto_map"})
        # The keys that the config ties to others, though the file has other values for them.
        self.apart: Sequence[str] = ()
        self.generation = None
        settings, unused = self._settings()
        if unused:
            name = next(iter(unused))
            cause = f"{spell('model_args')} gives {name}, which {kind.config_class.__name__} does not have"
            raise UsageError(cause, suggest(name, settings.to_dict()), option="model_args")

    def _settings(self) -> Any:
        values, overrides = copy.deepcopy((self.values, self.overrides))  # The library writes to both.
        return self.kind.config_class.from_dict(values, **overrides, return_unused_kwargs=True)

    def build(self) -> nn.Module:
        with self.weights.building(self.config):
            settings, _ = self._settings()
            settings.name_or_path = str(self.config.path.parent)
            option = "dtype" if hasattr(settings, "dtype") else "torch_dtype"  # Its name before 4.56.
            model: Any = self.kind._from_config(settings, **{option: self.dtype})
            _keep_in_float32(model, self.dtype)
            for key in self.apart:
                _untie(model, key)
            if self.generation is not None:
                model.generation_config = copy.deepcopy(self.generation)
        vars(model)[loader.FROM_CONFIG] = True
        assert isinstance(model, nn.Module)
        return model

    def doubts(self) -> Iterator[Change]:
        """Settle what only the files can tell."""
        saved, own = self.values.get("model_type"), self.kind.config_class.model_type
        if saved and own and saved != own:
            message = f"built the {self.kind.__name__} that it names, though its model_type is {saved!r}"
            yield steps.CONFIG.change(shortened(message, 200))
        if self.kind.can_generate():
            yield from self._read_generation()
        vocabularies = set(transformers_values.vocabularies(self._settings()[0].to_dict()))
        tables = [t.shape for t in self.weights.tensors.values() if t.shape[:-1] in vocabularies]
        if len(set(tables)) < len(tables):  # Otherwise the file cannot hold both sides of a tie.
            self.apart = self._trained_apart()
        if self.apart:
            message = (
                "left these untied, as transformers does, since the file has values of their own for them"
            )
            yield steps.CONFIG.change(message, *self.apart, is_exact=True)

    def _read_generation(self) -> Iterator[Change]:
        kind, path = import_module("transformers").GenerationConfig, self.config.path
        try:
            if (values := read_json(path.with_name("generation_config.json"))) is None:
                values = self.values | {"_from_model_config": True}
                self.generation = kind.from_model_config(copy.deepcopy(values))
            else:
                self.generation = kind.from_dict(values)
        except (CheckpointError, AttributeError, TypeError, ValueError):
            message = "left out the saved settings for generate(), which transformers cannot read"
            yield steps.CONFIG.change(message, hint="Check generation_config.json.")

    def _trained_apart(self) -> list[str]:
        model, saved = outline(self.build), self.weights.tensors
        with suppress(ImportError):  # This version has no conversions.
            made = loader.convert(model, saved, model.state_dict().keys()).entries
            saved = {key: entry.value for key, entry in made.items()}
        pairs = ((key, twin) for key, twin in loader.ties(model).items() if {key, twin} <= saved.keys())
        read = Materializer().tensor
        return [key for key, twin in pairs if not holds_the_same(saved[key], saved[twin], read)]


def _dtype(
    config: Config, values: dict[str, Any], overrides: dict[str, Any], weights: Weights
) -> torch.dtype:
    """The caller's, or else the config's, or else that of the first weight."""
    names = [source.pop(key, None) for source in (overrides, values) for key in ("dtype", "torch_dtype")]
    saved = (t.dtype.name for t in weights.tensors.values() if t.dtype.is_floating and t.dtype.itemsize > 1)
    name = next((name for name in names if name not in (None, "auto")), None)
    return guards.dtype_named(config, name or next(saved, "float32"))


def _config_class(config: Config, values: dict[str, Any]) -> Any:
    library, name = import_module("transformers"), values.get("model_type")
    if not (isinstance(name, str) and name in library.CONFIG_MAPPING):
        transformers_values.own_code(config, values, None)
        if name is None:
            raise config.refusal(
                f"has no model_type, and names no class of transformers {library.__version__}"
            )
        cause = f"has the model_type {shortened(repr(name))}, which transformers {library.__version__} lacks"
        raise config.refusal(
            cause, f"If it is new, run `pip install --upgrade transformers`. {own_factory()}"
        )
    return library.CONFIG_MAPPING[name]


def _class_for_task(config: Config, values: dict[str, Any], heads: Any) -> Any:
    config_class = _config_class(config, values)
    if config_class not in heads:
        cause = f"describes a {values['model_type']} model, which has no class for the adapter's task_type"
        raise config.refusal(cause, f"To choose one, {_choices(_classes_for(config_class))}")
    kinds = found if isinstance(found := heads[config_class], list | tuple) else [found]
    return next((kind for kind in kinds if kind.__name__ in (values.get("architectures") or ())), kinds[0])


def _classes_for(config_class: Any) -> list[Any]:
    """The library's models for such a config."""
    library, package = import_module("transformers"), import_module(layer_of(config_class.__module__))
    names = (name for name in dir(package) if not name.endswith(("PreTrainedModel", "Backbone")))
    # Asking for a processor or a tokenizer would import what those need.
    names = (name for name in names if not re.search("Processor|Tokenizer|Extractor", name))
    found = (guards.installed_class(library, name, library.PreTrainedModel) for name in names)
    return [kind for kind in dict.fromkeys(found) if kind and kind.config_class is config_class]


def _named_class(config: Config, values: dict[str, Any]) -> Any:
    """None if the config leaves it open."""
    library = import_module("transformers")
    match values.get("architectures"):
        case None | []:
            return None
        case [str(name), *_] | str(name):
            pass
        case other:
            raise config.refusal(f"has the architectures {shortened(repr(other))}, which name no class")
    for spelling in (name, bare := _CLASS_PREFIX.sub("", name)):
        kind = guards.installed_class(library, spelling, library.PreTrainedModel)
        if kind and kind.config_class:
            return kind
    classes = _classes_for(_config_class(config, values))
    if kind := next((kind for kind in classes if kind.__name__.lower() == bare.lower()), None):
        return kind
    transformers_values.own_code(config, values, None)
    if name.endswith(_OLD_HEAD):
        return None
    cause = f"names the class {shortened(repr(name))}, which transformers {library.__version__} lacks"
    raise config.refusal(cause, f"{own_factory()} If it is one of the library's, {_choices(classes)}")


def _class_by_keys(
    config: Config, values: dict[str, Any], weights: Weights, describe: Callable[[Any], _Description]
) -> tuple[Any, Change]:
    config_class, scores, errors = _config_class(config, values), {}, []
    classes = _classes_for(config_class)
    if _OLD_HEAD in str(values.get("architectures")):
        classes = [kind for kind in classes if kind.can_generate() or kind.__name__.endswith("ForMaskedLM")]
    for kind in classes:
        try:
            model = outline(describe(kind).build)
        except UsageError as error:  # Some heads need settings of their own.
            errors.append(error)
            continue
        del vars(model)[loader.FROM_CONFIG]  # Here a head that is left over counts.
        scores[kind] = sum(weights.misfits(model).values())
    if not scores:
        raise errors[0] if errors else config.refusal("names no class, and its model_type has none")
    best = fitting = [kind for kind, score in scores.items() if score == min(scores.values())]
    # A head that is tied to the embeddings leaves no trace in a file, but the prefix of its base does.
    prefixed = {key.partition(".")[0] for key in weights.tensors}
    plain = [
        kind for kind in best if kind is import_module("transformers").MODEL_MAPPING.get(config_class, None)
    ]
    if len(best) > 1 and plain:
        best = [kind for kind in best if (kind in plain) != (kind.base_model_prefix in prefixed)]
    if len(best) != 1:
        cause = "does not name the model's class, and the keys fit several"
        raise config.refusal(cause, f"To choose, {_choices(best or plain)}")
    message = f"took the class to be {best[0].__name__}, whose keys fit best, since the config does not say"
    others = [kind for kind in fitting if kind not in best]
    return best[0], steps.CONFIG.change(message, hint=f"For another, {_choices(others)}" if others else "")


def _choices(classes: list[Any]) -> str:
    options = (spell(model_args={"architectures": kind.__name__}) for kind in classes[:12])
    return f"give {' or '.join(options)}."


def _own_part(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """One tower of a composite model may have been saved with the config of the whole."""
    if isinstance(part := values.get(getattr(config_class, "base_config_key", "")), dict):
        return part
    if values.get("model_type") == config_class.model_type:
        return values
    parts = (part for part in values.values() if isinstance(part, dict))
    return next((part for part in parts if part.get("model_type") == config_class.model_type), values)


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """The layers that would overflow in half precision."""
    patterns = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else ()
    for key, tensor in model.state_dict(keep_vars=True).items() if patterns else ():
        if tensor.is_floating_point() and any(re.search(p.replace("*", ".*"), key) for p in patterns):
            tensor.data = tensor.data.float()


def _untie(model: Any, key: str) -> None:
    layer = reduce(getattr, key.split(".")[:-1], model)
    setattr(layer, leaf_of(key), nn.Parameter(getattr(layer, leaf_of(key)).detach().clone()))
    model.all_tied_weights_keys.pop(key, None)
