"""Finds the state dict that the user means."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts, DictAt
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Select, Tensor, TreePath

_members: ContextVar[tuple[str, ...]] = ContextVar("members", default=())


def locate(root: Any, select: Select, parts: CheckpointParts) -> DictAt:
    """The state dict that `select` names."""
    path = _find_path(root, select) if isinstance(select, str) else tuple(select)
    node = root
    try:
        for key in path or ():
            node = node[key] if isinstance(node, dict | list | tuple) else None
    except (LookupError, TypeError):
        node = None
    is_known = any(node is known for _, known in parts.state_dicts)
    if path is None or not (is_known or _could_be_state_dict(node)):
        raise UsageError(
            f"{spell(select=_as_given(select))} is not a state dict in this file",
            how_to_select(parts.state_dicts),
        )
    assert isinstance(node, dict)
    return path, node


def only(candidates: list[DictAt]) -> DictAt:
    """The one state dict; none or several are refused."""
    require_any(candidates)
    if len(candidates) > 1:
        raise UsageError("it holds several state dicts, and only one can be kept", how_to_select(candidates))
    return candidates[0]


def require_any(candidates: list[DictAt]) -> None:
    if not candidates:
        cause = "it holds no state dict"
        next_step = f"That is a dict of tensors by name. If there is one, name it with {spell('select')}."
        raise IncompatibleError(cause, next_step, [Finding("no-state-dict", (), cause)])


def _could_be_state_dict(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and all(isinstance(key, str) for key in node)
        and (not node or hasattr(node, "_metadata") or any(isinstance(v, Tensor) for v in node.values()))
        and not any(isinstance(v, dict | list) and not is_extra_state(key) for key, v in node.items())
    )


def _find_path(node: Any, text: str) -> TreePath | None:
    """Keys may hold dots themselves, or be numbers, so the text cannot simply be split."""
    if not text:
        return ()
    if isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(key, str | int) and key != "" and f"{text}.".startswith(f"{key}."):
                rest = _find_path(child, text[len(str(key)) + 1 :])
                if rest is not None:
                    return key, *rest
    return None


def below(select: Select, name: str) -> Select | None:
    """What is left of `select` after its first step, or None if that step is not `name`."""
    if isinstance(select, str):
        return select[len(name) + 1 :] if f"{select}.".startswith(f"{name}.") else None
    return select[1:] if select[:1] == (name,) else None


@contextmanager
def inside(members: tuple[str, ...], select: Select | None) -> Iterator[Select | None]:
    """Yield what `select` names in the member of an archive that it led to. Advice then names both."""
    for name in members:
        select = below(select or "", name) or None
    token = _members.set(members)
    try:
        yield select
    finally:
        _members.reset(token)


def _as_given(select: Select) -> Select:
    if not (members := _members.get()):
        return select
    return dotted(filter(None, (*members, select))) if isinstance(select, str) else (*members, *select)


def choice(path: TreePath) -> str:
    """The option that names one state dict, ready to be pasted."""
    return spell(select=_as_given(dotted(path)))


def how_to_select(state_dicts: list[DictAt]) -> str:
    names = [str(_as_given(dotted(path))) for path, _ in state_dicts]
    if not names:
        return "It holds none."
    if names == [""]:
        return f"The file itself is the state dict, so leave {spell('select')} out."
    return choices(names)


def choices(names: list[str]) -> str:
    """Advice from which any one choice can be pasted."""
    options = [spell(select=name) for name in names[:10]]
    return f"Name one: {' or '.join(options)}{' or another' if len(names) > 10 else ''}"
