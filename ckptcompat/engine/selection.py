"""Chooses the state dict that a model is meant to take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptcompat.engine.contents import Contents, Located
from ckptcompat.engine.optimizers import Rewritten
from ckptcompat.engine.target import Fit
from ckptcompat.errors import IncompatibleError, UsageError
from ckptcompat.reports import Finding
from ckptcompat.text import dotted
from ckptcompat.tree import Tensor, TreePath

Select = str | tuple[Any, ...]


@dataclass
class Trial:
    rewritten: Rewritten
    fit: Fit


def locate(root: Any, select: Select, contents: Contents) -> Located:
    path = _find_path(root, select) if isinstance(select, str) else tuple(select)
    node = root
    try:
        for key in path or ():
            node = node[key] if isinstance(node, dict | list | tuple) else None
    except (LookupError, TypeError):
        node = None
    is_known = any(node is known for _, known in contents.state_dicts)
    if path is None or not (is_known or _could_be_state_dict(node)):
        raise UsageError(
            f"--select {select!r} is not a state dict in this file", _choices(contents.state_dicts)
        )
    assert isinstance(node, dict)
    return path, node


def choose(candidates: list[Located], attempt: Callable[[Located], Trial], strict: bool) -> Trial:
    """The only candidate that fits."""
    _require_any(candidates)
    trials, collisions = [], []
    for candidate in candidates:
        try:
            trials.append(attempt(candidate))
        except IncompatibleError as error:
            collisions.append(error)
    fitting = [trial for trial in trials if trial.fit.is_exact]
    if not fitting and collisions:
        raise collisions[0]
    if not (fitting or strict):
        fitting = [trial for trial in trials if trial.fit.is_loadable]
    if len(fitting) > 1:
        sections = [trial.rewritten.section for trial in fitting]
        raise UsageError("several state dicts fit the model", _choices([(s.path, s.node) for s in sections]))
    if not fitting:
        raise _misfit(
            max(trials, key=lambda trial: len(trial.fit.matched) + len(trial.fit.mismatched)), len(trials)
        )
    return fitting[0]


def only(candidates: list[Located]) -> Located:
    _require_any(candidates)
    if len(candidates) > 1:
        raise UsageError("it holds several state dicts, and only one can be kept", _choices(candidates))
    return candidates[0]


def _require_any(candidates: list[Located]) -> None:
    if not candidates:
        cause = "it holds no state dict"
        next_step = "That is a dict of tensors by name. If there is one, name it with --select."
        raise IncompatibleError(cause, next_step, [Finding("no-state-dict", (), cause)])


def _could_be_state_dict(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and all(isinstance(key, str) for key in node)
        and (not node or hasattr(node, "_metadata") or any(isinstance(v, Tensor) for v in node.values()))
        and not any(
            isinstance(value, dict | list) and not key.endswith("_extra_state") for key, value in node.items()
        )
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


def _choices(state_dicts: list[Located]) -> str:
    names = [repr(dotted(path)) for path, _ in state_dicts]
    if not names:
        return "It holds none."
    if names == ["''"]:
        return "The file itself is the state dict, so leave --select out."
    return f"Name one with --select: {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}."


def _misfit(closest: Trial, tried: int) -> IncompatibleError:
    name, findings = closest.rewritten.section.name, closest.fit.findings()
    if tried > 1:
        headline = f"none of its {tried} state dicts fits the model. The closest is {name!r}"
    else:
        headline = f"{repr(name) if name else 'it'} does not fit the model"
    cause = "\n  ".join([f"{headline}:", *(finding.message for finding in findings)])
    open_questions = [change for change in closest.rewritten.changes if not change.applied]
    findings += [Finding("undecided-change", change.keys, str(change)) for change in open_questions]
    next_step = "\n".join(map(str, open_questions))
    default = "Check that the model is built with the arguments that the checkpoint was trained with."
    return IncompatibleError(cause, next_step or default, findings)
