"""Takes out of a config of transformers whatever would make the library fetch or run something."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change
from ckptcompat.core.text import shortened
from ckptcompat.engine import steps
from ckptcompat.models.sources.configs import guards
from ckptcompat.models.sources.configs.reading import Config, own_factory

_KERNELS = "attn_implementation", "experts_implementation"
# Any other may be a repository of code.
_BUILT_IN = None, "eager", "sdpa", "grouped_mm", "batched_mm"
_FOR_LOADING = {"trust_remote_code", "custom_pipelines", "kernel_config", "use_pretrained_backbone"}


def prepared(
    config: Config, model_args: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], list[Change]]:
    """The config's values, the arguments that the library is to set on top of them, and what was assumed."""
    values, overrides, kernels = dict(config.values), {}, list[str]()
    for name, value in model_args.items():
        if name in _KERNELS or name in ("dtype", "torch_dtype"):
            overrides[name] = value
        elif name in values or name in ("architectures", "auto_map"):
            # A part of a composite config is updated, as the library does it.
            is_part = (
                isinstance(value, dict) and isinstance(old := values.get(name), dict) and "model_type" in old
            )
            values[name] = values[name] | value if is_part else value
        else:
            overrides[name] = value
    values = _cleaned(config, values, kernels)
    if not kernels or overrides.keys() & _KERNELS:
        return values, overrides, []
    message = f"used the library's default in place of the kernel {shortened(repr(kernels[0]))}"
    hint = f"{spell('model_args')} can set {' and '.join(_KERNELS)}."
    return values, overrides, [steps.CONFIG.change(message, hint=hint)]


def _cleaned(config: Config, value: Any, kernels: list[str], *, is_for_timm: bool = False) -> Any:
    if isinstance(value, list):
        return [_cleaned(config, item, kernels) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    guards.refuse_quantized(config, value)
    kept = {}
    for key, item in value.items():
        if key in ("label2id", "id2label"):  # Any word may be a label.
            kept[key] = item
        elif str(key).strip("_").startswith(_KERNELS) and item not in _BUILT_IN:
            kernels += [] if isinstance(item, bool) else [item]
        elif not (key in _FOR_LOADING or (is_for_timm and key in guards.TIMM_SOURCES)):
            if key in ("backbone", "architecture") and isinstance(item, str) and item:
                guards.check_timm_name(config, item)
            is_passed_on = is_for_timm or key in ("model_args", "backbone_kwargs")
            kept[key] = _cleaned(config, item, kernels, is_for_timm=is_passed_on)
    return kept


def own_code(config: Config, values: Mapping[str, Any], kind: Any) -> list[Change]:
    """Refuse a model that is the author's own code, unless the library has taken in that very class."""
    table = values.get("auto_map")
    entries = table.items() if isinstance(table, dict) else ()
    code = [str(name) for key, name in entries if key == "AutoConfig" or key.startswith("AutoModel")]
    if not code:
        return []
    if kind is None or kind.__name__ not in (name.rpartition(".")[2] for name in code):
        cause = f"leaves the model to the author's own code, {shortened(repr(code[-1]))}, which is never run"
        instead = spell(model_args={"auto_map": None})
        raise config.refusal(
            cause, f"{own_factory()} Or, if the library's class is the same, give {instead}."
        )
    message = f"built the installed {kind.__name__}, and not the author's own, which auto_map names"
    return [steps.CONFIG.change(message, hint="The two may compute different things.")]


def vocabularies(values: Mapping[str, Any]) -> Iterator[tuple[int]]:
    """The rows that a table of tokens has in this model, or in a part of it."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from vocabularies(value)
        elif str(key).endswith("vocab_size") and isinstance(value, int):
            yield (value,)
