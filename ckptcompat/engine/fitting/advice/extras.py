"""Recognises what lies beside the weights: an adapter, a moving average, or tables of positions."""

import re
from collections.abc import Iterator

from ckptcompat.core.keys import leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.advice import hints
from ckptcompat.engine.fitting.advice.cause import Cause
from ckptcompat.engine.fitting.fit import Fit

_ADAPTER = re.compile(
    r"(^|[._])(lora[._](embedding_)?(A|B|a|b|up|down)|lokr_w\d|hada_w\d|ia3_l|base_layer)([._]|$)"
)
_AVERAGE = re.compile(r"((?:.*?[._])??ema(?:[._]model)?[._](?:module[._])?)(.+)", re.IGNORECASE)
_AVERAGE_LAST = re.compile(r"(.+)([._]ema)", re.IGNORECASE)
_TABLE = re.compile(r"inv_freq|(cos|sin)_cached")
_SEPARATOR = re.compile("[._]")


def adapters(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    keys = list(filter(_ADAPTER.search, fit.unexpected))
    if not keys or any(map(_ADAPTER.search, model.entries)):
        return
    # Its strength is in its config, so no rule could merge it from the file alone.
    if fit.overlap or any(".base_layer." in key for key in keys):
        step = (
            "Give the model the adapter as in training, load the file into that, and merge. With PEFT: "
            "`tuned = peft.get_peft_model(model, config); ckptcompat.load_state_dict(tuned, source); "
            "model = tuned.merge_and_unload()`."
        )
    else:
        step = (
            "It lacks the base weights, so load those first, and then add the adapter. With PEFT: "
            "`model = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()`."
        )
    named = (
        f"The file holds an adapter that is not merged, and the model has none: {summarize_keys(keys, 2)}."
    )
    yield Cause(keys, f"{named} {step}", is_final=True)


def tables(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    """Rotary embeddings once saved what they now compute, often in every layer."""
    keys = [key for key in fit.unexpected if _TABLE.fullmatch(leaf_of(key))]
    if not keys or any(_TABLE.fullmatch(leaf_of(key)) for key in fit.missing):
        return
    cases = hints.cases([[("drop", {"key": key})] for key in keys], draft, "The model computes these.")
    if cases and (dropped := hints.to_drop(keys, draft)):
        named = f"These are a rotary embedding's tables, which are seldom trained: {summarize_keys(keys, 2)}."
        step = f"If the model computes the same, {spell(drop=dropped)} or the proposed rule leaves them out."
        yield Cause(keys, f"{named} {step}", cases)


def averages(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    """Copies named `ema_a_b_weight`, `model_ema.abweight`, `ema.a.b.weight` or `a.b.weight_ema`."""
    copies: dict[str, dict[str, str]] = {}
    for key in fit.unexpected:
        if found := _AVERAGE.fullmatch(key):
            copies.setdefault(f"{found[1]}*", {})[key] = found[2]
        elif found := _AVERAGE_LAST.fullmatch(key):
            copies.setdefault(f"*{found[2]}", {})[key] = found[1]
    originals = _by_flat_name(fit) if copies else {}
    is_offered = False  # A rule can put only one of them in the weights' place.
    for label, names in copies.items():
        homes = {}
        for key, name in names.items():
            alike = originals.get(name.replace(".", "_")) or originals.get(_SEPARATOR.sub("", name), [])
            if len(alike := [x for x in alike if model.takes(x, draft.entries[key])]) == 1:
                homes[alike[0]] = key
        counters = [
            key for key in names.keys() - homes.values() if getattr(draft.entries[key], "numel", 1) == 1
        ]
        if not homes:
            continue
        advice = [f"The {count(len(names), 'key')} {label} look like a moving average (EMA) of the weights."]
        if label == "ema_*":
            advice.append("(mmcv swaps the two as it saves, so there the plain keys are the average.)")
        if dropped := hints.to_drop(names, draft):
            advice.append(f"For the plain keys' values, add {spell(drop=dropped)}.")
        cases = (
            _to_average(homes, sorted(counters), draft, model)
            if len(homes) + len(counters) == len(names) and not is_offered
            else []
        )
        if cases:
            is_offered = True
            advice.append(f"For those of {label}, use the proposed rule instead.")
        yield Cause(names, " ".join(advice), cases)


def shadows(draft: DictDraft, fit: Fit, model: ModelSpec) -> Iterator[Cause]:
    """An average that is kept as a list, in the order of the parameters."""
    if keys := [key for key in fit.unexpected if re.search(r"(^|\.)shadow_params\.\d+$", key)]:
        advice = f"These look like a moving average (EMA) of the weights: {summarize_keys(keys, 2)}."
        advice += " They have no names, so only the class that saved them can copy them to the model."
        if dropped := hints.to_drop(keys, draft):
            advice += f" For the plain keys' values, add {spell(drop=dropped)}."
        yield Cause(keys, advice)


def _by_flat_name(fit: Fit) -> dict[str, list[str]]:
    """The keys under the names that an average may give them. It may be of a child of the model only."""
    found: dict[str, list[str]] = {}
    for depth in range(3):
        level: dict[str, list[str]] = {}
        for key in fit.matched:
            name = "_".join(key.split(".")[depth:])
            for flat in {name, name.replace("_", "")}:
                level.setdefault(flat, []).append(key)
        found = level | found
    return found


def _to_average(homes: dict[str, str], counters: list[str], draft: DictDraft, model: ModelSpec) -> list[str]:
    places: list[list[hints.Step]] = []
    for key, copy in homes.items():
        replaced: list[hints.Step] = [("drop", {"key": key})] if draft.is_from_file(key) else []
        places.append([*replaced, ("rename", {"key": copy, "to": key})])
    # The other names of a tied weight would keep the old values. They are restored from the new ones.
    ties = {model.entries[key].tie for key in homes} - {None}
    tied = [k for k, x in model.entries.items() if x.tie in ties and k not in homes and k in draft.entries]
    places += [[("drop", {"key": key})] for key in (*filter(draft.is_from_file, tied), *counters)]
    return hints.cases(places, draft, "The average takes the place of the weights.")
