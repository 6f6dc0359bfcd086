"""Finds the state dict that the user means."""

from typing import Any

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts, DictAt
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Select, Tensor, TreePath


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
            f"{spell(select=select)} is not a state dict in this file", how_to_select(parts.state_dicts)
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


def how_to_select(state_dicts: list[DictAt]) -> str:
    names = [repr(dotted(path)) for path, _ in state_dicts]
    if not names:
        return "It holds none."
    if names == ["''"]:
        return f"The file itself is the state dict, so leave {spell('select')} out."
    return f"Name one with {spell('select')}: {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}."
