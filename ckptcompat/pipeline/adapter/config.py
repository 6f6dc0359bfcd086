"""What `adapter_config.json` says about the merge. Any option that could change it unseen is refused."""

import json
from typing import Any, NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.errors import IncompatibleError, damaged
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import shortened
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.formats.indexes import as_corruption, parse_json

WITH_PEFT = "Merge it with PEFT's merge_and_unload."

_IMPLEMENTED = frozenset(
    "peft_type task_type auto_mapping r lora_alpha use_rslora rank_pattern alpha_pattern use_dora lora_bias "  # noqa: SIM905
    "fan_in_fan_out modules_to_save init_lora_weights ensure_weight_tying".split()
)
# These describe the run, choose the tensors that were saved, or only serve an option that is checked.
_WITHOUT_EFFECT = frozenset(
    "base_model_name_or_path revision peft_version inference_mode runtime_config "  # noqa: SIM905
    "lora_dropout merge_weights target_modules exclude_modules layers_to_transform layers_pattern bias "
    "megatron_core qalora_group_size eva_config loftq_config corda_config "
    "astra_config lora_ga_config".split()
)
# The initialisations that leave the base as it is.
_PLAIN_STARTS = "gaussian", "eva", "orthogonal", "mica", "nora"
# What PEFT saves whole for a task. Old releases did not list these in the config.
_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
# How transformers' classes with a layer over the vocabulary end.
_TOKEN_HEADS = (
    "LMHeadModel",
    "DoubleHeadsModel",
    "ForCausalLM",
    "ForMaskedLM",
    "ForConditionalGeneration",
)


class LoraConfig(NamedTuple):
    rank: int
    alpha: float
    # By regular expressions for the end of a layer's name.
    ranks: dict[str, int]
    alphas: dict[str, float]
    is_rank_stabilized: bool
    is_dora: bool
    has_bias: bool
    is_transposed: bool
    keeps_ties: bool
    saved_modules: tuple[str, ...]
    # Whether the model ends in a layer over its vocabulary.
    predicts_tokens: bool


def read_config(source: ByteSource) -> LoraConfig:
    if source.size > limits.ADAPTER_CONFIG_BYTES:
        raise limits.exceeded("bytes in an adapter's config", limits.ADAPTER_CONFIG_BYTES)
    with as_corruption("the adapter's config"):
        options = dict(parse_json(source.read_at(0, source.size)).items())
    _refuse_unknown(options)

    def option(name: str, default: Any, is_valid: Any) -> Any:
        value = default if options.get(name) is None else options[name]
        if not is_valid(value):
            raise damaged(f"the adapter's {_spelled(name, value)} is not valid")
        return value

    def flag(name: str) -> bool:
        return bool(option(name, False, lambda value: isinstance(value, bool)))

    def table(name: str, is_valid: Any) -> Any:
        return option(name, {}, lambda value: isinstance(value, dict) and all(map(is_valid, value.values())))

    task = option("task_type", "", lambda value: isinstance(value, str))
    saved = option(
        "modules_to_save", [], lambda v: isinstance(v, list) and all(isinstance(x, str) for x in v)
    )
    if len(saved) > limits.SAVED_MODULES:
        raise limits.exceeded("entries in modules_to_save", limits.SAVED_MODULES)
    return LoraConfig(
        rank=option("r", None, _is_rank),
        alpha=option("lora_alpha", None, _is_number),
        ranks=table("rank_pattern", _is_rank),
        alphas=table("alpha_pattern", _is_number),
        is_rank_stabilized=flag("use_rslora"),
        is_dora=flag("use_dora"),
        has_bias=flag("lora_bias"),
        is_transposed=flag("fan_in_fan_out"),
        keeps_ties=flag("ensure_weight_tying"),
        saved_modules=(*saved, *_HEADS.get(task, ())),
        predicts_tokens=task in ("CAUSAL_LM", "SEQ_2_SEQ_LM") or _base_class(options).endswith(_TOKEN_HEADS),
    )


def _base_class(options: dict[str, Any]) -> str:
    """PEFT records it for an adapter without a task_type."""
    match options:
        case {"auto_mapping": {"base_model_class": str(name)}}:
            return name
    return ""


def _refuse_unknown(options: dict[str, Any]) -> None:
    if (kind := options.get("peft_type")) != "LORA":
        raise _unsupported({"peft_type": kind}, f"Only LORA is merged. {WITH_PEFT}")
    start = options.get("init_lora_weights", True)
    if not (isinstance(start, bool | None) or str(start).lower() in _PLAIN_STARTS):
        next_step = (
            "Such a start may change the base before training. Save the adapter with PEFT's "
            "path_initial_model_for_weight_conversion; or, if this file is the changed base, "
            "set init_lora_weights to true in a copy of the adapter."
        )
        raise _unsupported({"init_lora_weights": start}, next_step)
    known = _IMPLEMENTED | _WITHOUT_EFFECT
    if unknown := {
        name: value for name, value in options.items() if name not in known and not _is_off(value)
    }:
        raise _unsupported(unknown, WITH_PEFT)


def _unsupported(options: dict[str, Any], next_step: str) -> IncompatibleError:
    named = ", ".join(_spelled(name, value) for name, value in list(options.items())[:10])
    cause = f"merging is not implemented for an adapter with {named}"
    return IncompatibleError(cause, next_step, [Finding("adapter-option", tuple(options), cause)])


def _spelled(name: str, value: Any) -> str:
    return f"{shortened(name)} = {shortened(json.dumps(value))}"


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ([], {})


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300
