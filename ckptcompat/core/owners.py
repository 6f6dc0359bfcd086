"""What the library that a model comes from says about a state dict, described without torch."""

from collections.abc import Callable, Mapping, Set
from enum import Enum, auto
from typing import Any, NamedTuple

from ckptcompat.core.tree import Tensor


class How(Enum):
    """How a library makes an entry from the file's."""

    # It is its one source, in the same or in another shape.
    KEPT = auto()
    # Each element is one of its sources' elements.
    REARRANGED = auto()
    COMPUTED = auto()


class Made(NamedTuple):
    """One entry of a converted state dict."""

    value: Any
    sources: tuple[str, ...]
    how: How = How.KEPT
    # Does the same to other tensors in the sources' shapes.
    repeat: Callable[..., Tensor] | None = None


class Answer(NamedTuple):
    # A key of the file that is the source of none of them is one that the library leaves out.
    entries: dict[str, Made]
    # Why the result is only assumed to be right.
    doubt: str = ""


class Ignored(NamedTuple):
    """The keys that a library's loader does not complain of."""

    missing: Set[str] = frozenset()
    unexpected: Set[str] = frozenset()


class NoAnswerError(Exception):
    """The installed library cannot be asked, or fails on this state dict. The text says which."""


class Owner(NamedTuple):
    """A library's model inside the user's. Its keys are relative to `path`. Each call may raise the above."""

    library: str
    path: str
    # From the file's entries and the model's keys.
    convert: Callable[[Mapping[str, Any], Set[str]], Answer]
    # From the missing and the unexpected keys.
    ignored: Callable[[Set[str], Set[str]], Ignored]
    # Pairs of keys that the library ties.
    ties: Callable[[], Mapping[str, str]]


def is_sorted(entries: Mapping[str, Any]) -> bool:
    """safetensors sorts by dtype, and then by name."""
    by_dtype: dict[Any, list[str]] = {}
    for key, value in entries.items():
        by_dtype.setdefault(getattr(value, "dtype", None), []).append(key)
    return all(keys == sorted(keys) for keys in by_dtype.values())
