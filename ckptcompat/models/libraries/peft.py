"""Asks PEFT where the keys of a saved adapter belong, by watching it load them into a stand-in."""

from collections.abc import Mapping, Set
from functools import partial
from typing import Any

import torch

from ckptcompat.core.keys import join, leaf_of, without_segments
from ckptcompat.core.owners import Answer, Ignored, Made, NoAnswerError
from ckptcompat.models.hooks import stand_in
from ckptcompat.models.libraries import transformers
from ckptcompat.models.libraries.whole import converted

# The path of the adapted model in a PeftModel, and so in every saved adapter.
_PREFIX = "base_model.model."
_WRAPPERS = "base_layer", "modules_to_save", "original_module"
# An attribute of a model that was built from an adapter's config: the keys that its base's file lacks.
NOT_IN_BASE = "_ckptcompat_not_in_base"


def name_in_base(key: str) -> str:
    return without_segments(key, _WRAPPERS).removeprefix(_PREFIX)


def convert(model: Any, entries: Mapping[str, Any], expected: Set[str]) -> Answer:
    from peft import set_peft_model_state_dict

    if any(key in expected and not model.peft_config.keys().isdisjoint(key.split(".")) for key in entries):
        return Answer(
            {key: Made(value, (key,)) for key, value in entries.items()}
        )  # It is a whole state dict.
    adapter = _adapter(model)

    def load(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        received.clear()
        set_peft_model_state_dict(twin, state, adapter_name=adapter)
        # A prompt is offered to the whole model before it goes to its own layer.
        placed = {id(value) for key, value in received.items() if key in expected}
        return {key: value for key, value in received.items() if key in expected or id(value) not in placed}

    def receive(path: str, state: Mapping[str, torch.Tensor], *_: Any, **__: Any) -> None:
        received.update({join(path, key): value for key, value in state.items()})

    received: dict[str, torch.Tensor] = {}
    twin = stand_in(model)  # Some methods change the model as they load.
    for path, module in twin.named_modules():
        vars(module)["load_state_dict"] = partial(receive, path)
    doubt = (
        f"the file names no adapter, and {adapter!r} is the active one" if len(model.peft_config) > 1 else ""
    )
    # What PEFT takes out of the state dict it keeps elsewhere, which a load cannot do. So that is left over.
    made = converted(load, entries, may_drop=False)
    if not made.keys() <= expected and (names := _todays_names(model, entries.keys())):
        again = converted(
            lambda state: load({names[k]: v for k, v in state.items()}), entries, may_drop=False
        )
        made = max(made, again, key=lambda each: len(each.keys() & expected))
    return Answer(made, doubt)


def ignored(model: Any, missing: Set[str], unexpected: Set[str]) -> Ignored:
    """A file that is only an adapter may lack the rest of the model, but nothing of that adapter."""
    adapters = {key: model.peft_config.keys() & key.split(".") for key in model.state_dict()}
    held = {name for key, names in adapters.items() if key not in missing for name in names}
    # An adapter may bring the base's biases and embeddings along.
    weights = {key for key, names in adapters.items() if not names and leaf_of(key) != "bias"}
    if unexpected or not held or 2 * len(weights & missing) <= len(weights):
        return Ignored()
    of_base = {key for key in missing if held.isdisjoint(key.split("."))}
    lacking = vars(model).get(NOT_IN_BASE, ())
    # Around a prompt, the base lies one level higher.
    return Ignored(missing={k for k in of_base if name_in_base(k).removeprefix("base_model.") not in lacking})


def _todays_names(model: Any, keys: Set[str]) -> dict[str, str]:
    """The keys once transformers has renamed the layers that they adapt. Empty if it renames none."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(base, "base_model_prefix"):
        return {}
    try:
        renamed = transformers.renamed(base, (key.removeprefix(_PREFIX) for key in keys))
    except ImportError:  # This version has no conversions.
        return {}
    names = {key: _PREFIX * key.startswith(_PREFIX) + renamed[key.removeprefix(_PREFIX)] for key in keys}
    return names if len(set(names.values())) == len(names) and set(names.values()) != keys else {}


def _adapter(model: Any) -> str:
    names = list(model.peft_config)
    if len(names) > 1:
        active = model.active_adapters
        names = active() if callable(active) else active
    if len(names) != 1:
        raise NoAnswerError("PEFT saves no adapter's name, so make only the one to be loaded active")
    return str(names[0])
