"""Compares the classes and settings of a pickled model's layers with those of a live model."""

import inspect
import math
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from ckptcompat.core.keys import join, leaf_of
from ckptcompat.core.recorded import Function, RecordedLayer, name_of
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.models.recorded.pairing import Pairing
from ckptcompat.models.recorded.places import ABSENT, value_at
from ckptcompat.tensors.memory import is_ordinary

# Classes that compute alike, given equal settings.
_KINDS = {
    r"(Lazy|Sync)?BatchNorm(.d)?": "BatchNorm",
    r"(Lazy)?InstanceNorm.d": "InstanceNorm",
    r"_LinearWithBias|NonDynamicallyQuantizableLinear": "Linear",
    r"Upsampling(Nearest|Bilinear)2d": "Upsample",
    r"ReLU6": "Hardtanh",
    r"(Zero|Constant)Pad(.d)": r"ConstantPad\2",
    r"Softmax2d": "Softmax",
    r"NLLLoss2d": "NLLLoss",
    r"Lazy(.*)": r"\1",
}
_INERT = re.compile(r"Identity|\w*Dropout(.d)?")
_CHAINS = "Sequential", "ModuleList"
_CONTAINERS = (
    "Module",
    "Container",
    "Sequential",
    "ModuleList",
    "ModuleDict",
    "ParameterList",
    "ParameterDict",
)
# These choose an implementation, or the keys and shapes of the weights show them.
_IGNORED = re.compile(
    r"training|inplace|enable_nested_tensor|mask_check|sparse|bias|(elementwise_)?affine|device\w*|dtype"
    r"|(in.?|out|num)_(features|channels)|num_embeddings|embedding_dim|(input|hidden)_size|[kv]dim"
)
_TRAINING_ONLY = "momentum", "dropout", "padding_idx", "scale_grad_by_freq"
# They hold the options of a whole run. What the layers took from them is compared in the layers.
_RUN_OPTIONS = "args", "opt", "opts", "config", "cfg", "hparams", "generation_config", "trainer"
# What None stands for.
_DEFAULTS = {"align_corners": False, "recompute_scale_factor": False}
_WORD = re.compile(r"(?!cpu|cuda|mps)[A-Za-z_]\w{0,30}")
_MOST_COMPARED = 100_000
_FIX = "Build the model as the file records it."


def differences(pairing: Pairing) -> Iterator[Finding]:
    """Only what surely changes the output of one of torch's own layers is a failure."""
    pairs = {path: pairing.unwrapped(new) for path, new in pairing.pairs.items()}
    for path, saved in pairing.saved.items():
        if path not in pairs or pairing.is_wrapper(path) or _is_compiled(saved, pairing.live[pairs[path]]):
            continue
        if ".parametrizations." in f".{path}." or pairing.is_dropped(path, pairs[path]):
            continue
        yield from _of_layer(pairs[path], saved, pairing.live[pairs[path]])
        yield from _replaced_children(pairing, path, pairs[path])
        if _saved_kind(saved) in _CHAINS and _live_kind(pairing.live[pairs[path]]) in _CHAINS:
            yield from _realign(pairing, pairs, path)


def _is_compiled(saved: RecordedLayer, live: nn.Module) -> bool:
    is_scripted = saved.type.startswith(("__torch__", "torch.jit.", "torch.fx."))
    return is_scripted or ".quantized." in saved.type or isinstance(live, torch.jit.ScriptModule)


def _replaced_children(pairing: Pairing, path: str, place: str) -> Iterator[Finding]:
    """A layer without weights may have become a function or None, which pairs with nothing."""
    for name in pairing.saved[path].children:
        child, held = pairing.saved.get(join(path, name)), value_at(pairing.live[place], (name,))
        if child is None or isinstance(held, nn.Module) or pairing.is_dropped(join(path, name)):
            continue
        old, new, full = Function(leaf_of(child.type)), _setting(held), join(place, name)
        if isinstance(new, Function | None) and _normal(old) != _normal(new) and _is_comparable(old, new):
            message = f"{full} is {_shown(old)} in the file and {_shown(new)} in the model"
            yield Finding("layer-mismatch", (full,), message, Verdict.WARN, fix=_FIX)


def _realign(pairing: Pairing, pairs: dict[str, str], path: str) -> Iterator[Finding]:
    """In a Sequential that was renumbered, a name says nothing of a layer without weights. Its turn does."""
    old = [join(path, name) for name in pairing.saved[path].children if join(path, name) in pairing.saved]
    new = [
        join(pairs[path], name)
        for name, child in pairing.live[pairs[path]]._modules.items()
        if child is not None
    ]
    if [pairs.get(child) for child in old] == [pairing.unwrapped(child) for child in new]:
        return
    for child in old:
        if child not in pairing.with_weights:
            pairs.pop(child, None)
    old = [leaf for leaf in _saved_run(pairing, path) if not pairing.is_dropped(leaf)]
    new = list(_live_run(pairing, pairs[path]))
    before = [_saved_kind(pairing.saved[leaf]) or leaf_of(pairing.saved[leaf].type) for leaf in old]
    now = [_live_kind(layer) or type(layer).__name__ for layer in map(pairing.live.__getitem__, new)]
    if before == now and any(pairs.get(leaf, place) != place for leaf, place in zip(old, new, strict=True)):
        before, now = [pairs.get(leaf, leaf) for leaf in old], new  # Layers of one kind have changed places.
    if before == now:
        pairs.update({leaf: place for leaf, place in zip(old, new, strict=True) if leaf not in pairs})
    else:
        message = (
            f"{pairs[path] or 'the model'} runs {', '.join(before)} in the file and {', '.join(now)} now"
        )
        yield Finding("layer-mismatch", (pairs[path],), message, Verdict.WARN, fix=_FIX)


def _saved_run(pairing: Pairing, path: str) -> Iterator[str]:
    if (saved := pairing.saved.get(path)) is None:
        return
    if _saved_kind(saved) in _CHAINS or pairing.is_wrapper(path):
        for name in saved.children:
            yield from _saved_run(pairing, join(path, name))
    elif not _INERT.fullmatch(_saved_kind(saved)):
        yield path


def _live_run(pairing: Pairing, path: str) -> Iterator[str]:
    if path not in pairing.live:
        return
    live = pairing.live[path := pairing.unwrapped(path)]
    if _live_kind(live) in _CHAINS:
        for name in live._modules:
            yield from _live_run(pairing, join(path, name))
    elif not _INERT.fullmatch(_live_kind(live)):
        yield path


def _kind(name: str) -> str:
    matches = ((re.fullmatch(pattern, name), kind) for pattern, kind in _KINDS.items())
    return next((match.expand(kind) for match, kind in matches if match), name)


def _saved_kind(saved: RecordedLayer) -> str:
    """Empty for an author's class, whose bases the file does not record."""
    return _kind(leaf_of(saved.type)) if saved.type.startswith("torch.nn.") else ""


def _torch_base(live: nn.Module) -> type:
    return next(kind for kind in type(live).__mro__ if kind.__module__.startswith("torch.nn.modules."))


def _live_kind(live: nn.Module) -> str:
    base = _torch_base(live)
    return "" if base is nn.Module and type(live) is not base else _kind(base.__name__)


def _of_layer(path: str, saved: RecordedLayer, live: nn.Module) -> Iterator[Finding]:
    before, now = _saved_kind(saved), _live_kind(live)
    if before in _CONTAINERS or now in _CONTAINERS:
        yield from _of_settings(path, saved, live, is_standard=False, is_sure=False)
        return
    own_class = parametrize.type_before_parametrizations(live)
    old_name, new_name = leaf_of(saved.type), own_class.__name__
    is_torchs = bool(before) and own_class is _torch_base(live)
    is_sure = is_torchs and not (_INERT.fullmatch(before) and _INERT.fullmatch(now))
    is_other = old_name != new_name and not (before and before == now)
    # Authors rename their classes. Where one holds weights that fit, its name says little.
    is_bare = not (saved.children or live._modules or (live._parameters and not before))
    if is_other and (is_torchs or is_bare):
        message = f"{path or 'the model'} is {old_name} in the file and {new_name} in the model"
        severity = _severity(is_sure and not _may_be_alike(before, now))
        yield Finding("layer-mismatch", (path,), message, severity, fix=_FIX)
    if not (is_other and is_torchs):
        yield from _of_settings(path, saved, live, is_standard=bool(before), is_sure=is_sure)


def _of_settings(
    path: str, saved: RecordedLayer, live: nn.Module, *, is_standard: bool, is_sure: bool
) -> Iterator[Finding]:
    for way, value in saved.settings.items():
        name = str(way[0])
        if name.lstrip("_") in _RUN_OPTIONS or _IGNORED.fullmatch(str(way[-1])):
            continue
        if any(str(step).startswith("_") for step in way) and not _is_statistic(value):
            continue
        if is_standard and name not in _arguments(leaf_of(saved.type)):
            continue
        held = _setting(value_at(live, way))
        if held is ABSENT or not (is_standard or _is_comparable(value, held)):
            continue
        old, new = _normal(value), _normal(held)
        if is_standard:
            old = _meaning(name, old, saved.settings.get(("kernel_size",)), live)
            new = _meaning(name, new, getattr(live, "kernel_size", None), live)
        if not _is_equal(old, new):
            full, severity = name_of(path, way), _severity(is_sure and _matters(name, old, new, live))
            message = f"{full} is {_shown(value)} in the file and {_shown(held)} in the model"
            yield Finding("setting-mismatch", (full,), message, severity, fix=_FIX)


def _severity(is_sure: bool) -> Verdict:
    return Verdict.FAIL if is_sure else Verdict.WARN


def _may_be_alike(*kinds: str) -> bool:
    """Whether, for some sizes or settings, these classes compute the same."""
    families = (
        r"(Adaptive)?AvgPool.d",
        r"(Adaptive)?MaxPool.d",
        r"Linear|Conv.d",
        r"\w+Norm",
        r"Threshold|ReLU",
    )
    return any(all(re.fullmatch(family, kind) for kind in kinds) for family in families)


@cache
def _arguments(name: str) -> frozenset[str]:
    """The settings of one of torch's classes. Its other attributes follow from them."""
    kind = getattr(nn, name, None)
    bases = kind.__mro__[:-2] if isinstance(kind, type) and issubclass(kind, nn.Module) else ()
    inits = (vars(base)["__init__"] for base in bases if "__init__" in vars(base))
    return frozenset(argument for init in inits for argument in inspect.signature(init).parameters)


def _setting(held: Any, depth: int = 2) -> Any:
    """A live value as the file would record it, or `ABSENT` if it is no setting."""
    if isinstance(held, np.generic | np.ndarray | torch.Tensor):
        is_plain = not isinstance(held, torch.Tensor) or (
            is_ordinary(held) and not (held.is_meta or held.is_quantized)
        )
        held = held.tolist() if is_plain and math.prod(held.shape) <= _MOST_COMPARED else ABSENT
    if isinstance(held, partial):  # Its arguments are settings of their own.
        held = held.func
    if isinstance(held, slice | range):
        held = held.start, held.stop, held.step
    if isinstance(held, set | frozenset):
        members = _setting([*held], depth)
        return members if members is ABSENT else tuple(sorted(members, key=repr))
    if isinstance(held, list | tuple) and depth:
        items = tuple(_setting(item, depth - 1) for item in held)
        return ABSENT if any(item is ABSENT for item in items) else items
    if isinstance(held, nn.Module):
        return Function(type(held).__name__)
    if inspect.isroutine(held) or inspect.isclass(held):
        return Function(held.__name__) if held.__name__.isidentifier() else ABSENT
    return held if isinstance(held, int | float | str | None) else ABSENT


def _is_statistic(value: Any) -> bool:
    """A private attribute is bookkeeping, unless it looks like a mean or a scale."""
    return any(map(_is_statistic, value)) if isinstance(value, tuple) else isinstance(value, float)


def _is_comparable(old: Any, new: Any) -> bool:
    """For an author's attribute: paths, devices and histories differ from run to run."""
    if old is None or new is None:
        other = new if old is None else old
        if isinstance(other, Function):  # An activation that is there in one, and not in the other.
            return not _INERT.fullmatch(other.name)
        # An integer that the model still lacks may be the size of a cache.
        return isinstance(other, float) or (old is None and isinstance(other, int))
    if () in (old, new) or isinstance(old, Function) != isinstance(new, Function):
        return False
    return all(_WORD.fullmatch(value) for value in (old, new) if isinstance(value, str))


def _normal(value: Any) -> Any:
    """One spelling for 2 and (2, 2), and for F.relu, torch.relu_ and nn.ReLU."""
    if isinstance(value, Function):
        return value.name.replace("_", "").lower()
    if isinstance(value, tuple):
        items = tuple(map(_normal, value))
        return items[0] if len(set(items)) == 1 else items
    return value


def _meaning(name: str, value: Any, kernel_size: Any, live: nn.Module) -> Any:
    match name, value:
        case "stride", None | ():
            return _normal(kernel_size)
        case "padding", "valid":
            return 0
        case "padding", "same" if isinstance(live, nn.modules.conv._ConvNd):
            return _normal(
                tuple(d * (k - 1) / 2 for d, k in zip(live.dilation, live.kernel_size, strict=True))
            )
        case _, None:
            return _DEFAULTS.get(name)
    return value


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_is_equal, old, new))
    if isinstance(old, float) and isinstance(new, float):  # One may have been a float32.
        return math.isclose(old, new, rel_tol=1e-7) or (math.isnan(old) and math.isnan(new))
    return bool(old == new)


def _matters(name: str, old: Any, new: Any, live: nn.Module) -> bool:
    """Whether the two surely give other outputs in eval mode."""
    if name in _TRAINING_ONLY or (None in (old, new) and name != "max_norm"):
        return False
    if name.endswith("dim") and isinstance(old, int) and isinstance(new, int):
        return (old < 0) == (new < 0)  # Otherwise only an input's rank would tell.
    if name in ("padding_mode", "count_include_pad"):
        return _normal(getattr(live, "padding", 0)) not in (0, "valid")
    if name == "dilation":
        return bool(_normal(getattr(live, "kernel_size", 0)) != 1)
    return True


def _shown(value: Any) -> str:
    return value.name if isinstance(value, Function) else repr(value)[:80]
