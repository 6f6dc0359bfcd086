"""Replaces torch's functions, and puts them back.

`run` imports this as torch's own import ends, which may be in the middle of importing any module of ours.
So the work is imported only at the first call.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptcompat.models.bypass import is_bypassed
from ckptcompat.models.patching.request import Patch

if TYPE_CHECKING:
    from ckptcompat.models.patching.calls import Calls

# They read back what torch itself has just written, such as a pickled tensor or a compiled graph.
_TORCH_INTERNALS = "torch.storage", "torch.distributed.", "torch.export", "torch.package", "torch._"
_ABSENT = object()


class _Installation:
    """Torch's functions as they are replaced, for as long as any patch is in force."""

    def __init__(self) -> None:
        # Outermost first.
        self.patches: list[Patch] = []
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._calls: Calls | None = None

    def calls(self) -> "Calls | None":
        """What stands in for torch's functions. None once the last patch has ended."""
        if not self.patches:
            return None
        if self._calls is None:
            from ckptcompat.models.patching.calls import Calls

            self._calls = self._calls or Calls(self.patches)
        return self._calls

    def install(self) -> None:
        for owner in (torch, torch.serialization):
            self._replace(owner, "load", _load_in_place_of(owner.load))
        for base in (nn.Module, Optimizer, LRScheduler):
            for kind in {base, *subclasses(base)}:
                self._wrap_method(kind)
            self._watch_subclasses(base)

    def undo(self) -> None:
        for owner, name, original, ours in reversed(self._replaced):
            if vars(owner).get(name) is not ours:  # Another patch lies over it. Ours now does nothing.
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        self._replaced, self._calls = [], None

    def _replace(self, owner: Any, name: str, ours: Any) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT), ours))
        setattr(owner, name, ours)

    def _wrap_method(self, kind: type) -> None:
        method = vars(kind).get("load_state_dict")
        if not isinstance(method, FunctionType) or method.__code__.co_filename == __file__:
            return
        # A model's override may convert keys before it passes them on, so migration waits for that call.
        is_override = issubclass(kind, nn.Module) and kind is not nn.Module
        if not (is_override and "load_state_dict" in method.__code__.co_names):
            with suppress(AttributeError, TypeError):  # Its metaclass may forbid it.
                self._replace(kind, "load_state_dict", _method_in_place_of(method, is_override))

    def _watch_subclasses(self, base: Any) -> None:
        own = vars(base).get("__init_subclass__")

        def __init_subclass__(kind: Any, /, **keywords: Any) -> None:
            (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**keywords)
            if self.patches:
                self._wrap_method(kind)

        self._replace(base, "__init_subclass__", classmethod(__init_subclass__))


_installation, _lock = _Installation(), threading.Lock()


def start(patch: Patch) -> None:
    with _lock:
        _installation.patches.append(patch)
        if len(_installation.patches) == 1:
            _installation.install()


@contextmanager
def applied(patch: Patch) -> Iterator[None]:
    try:
        start(patch)
        yield
    finally:
        with _lock:
            _installation.patches.remove(patch)
            if not _installation.patches:
                _installation.undo()


def subclasses(base: type) -> Iterator[type]:
    kind: type
    for kind in type.__subclasses__(base):
        yield kind
        yield from subclasses(kind)


def _calls() -> "Calls | None":
    """A function of its own, so that cloudpickle can copy a class whose method is wrapped."""
    return _installation.calls()


@cache  # Pickle finds a function by its name, so both names must give the same one.
def _load_in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        is_internal = caller and str(caller.f_globals.get("__name__")).startswith(_TORCH_INTERNALS)
        calls = None if is_internal else _calls()
        return calls.load(*args, **kwargs) if calls else original(*args, **kwargs)

    return load


def _method_in_place_of(original: FunctionType, is_override: bool) -> Callable[..., Any]:
    @wraps(original)
    def load_state_dict(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state, calls = args[0] if args else kwargs.get("state_dict"), _calls()
        if is_bypassed() or not (calls and isinstance(state, Mapping)):
            return original(self, *args, **kwargs)

        def load(state: Mapping[Any, Any]) -> Any:
            if args:
                return original(self, state, *args[1:], **kwargs)
            return original(self, **kwargs | {"state_dict": state})

        if is_override:
            return calls.weights.through_override(self, state, load)
        if isinstance(self, nn.Module):
            return calls.load_weights(self, state, args[1] if args[1:] else kwargs.get("strict", True), load)
        return calls.training.load(self, state, load)

    return load_state_dict
