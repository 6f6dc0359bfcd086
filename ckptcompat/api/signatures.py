"""Gives a public function the arguments of its options class."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.declaration import (
    Option,
    Options,
    as_factory_keywords,
    as_keywords,
    current_speller,
    spelled_by,
)
from ckptcompat.core.text import suggest

P = ParamSpec("P")
Call = TypeVar("Call", bound=Options)
Result = TypeVar("Result")

_CALLBACKS = "progress", "on_report", "on_result"


def public(make_call: Callable[P, Call]) -> Callable[[Callable[[Call], Result]], Callable[P, Result]]:
    """Turn a function of one frozen object into a function of that object's fields.

    Callers, `inspect.signature`, `help` and type checkers all see the fields as ordinary arguments.
    """
    declared = make_call.declared()  # type: ignore[attr-defined]

    def decorate(function: Callable[[Call], Result]) -> Callable[P, Result]:
        parameters = [
            parameter.replace(annotation=declared[name].accepts) if name in declared else parameter
            for name, parameter in inspect.signature(make_call).parameters.items()
        ]
        signature = inspect.signature(function).replace(parameters=parameters)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            check_arguments(function.__name__, signature, args, kwargs)
            check_callbacks(kwargs)
            speller = current_speller()
            has_factory = speller is as_keywords and "factory" in signature.parameters
            with spelled_by(as_factory_keywords if has_factory else speller):
                return function(make_call(*args, **kwargs))

        helps = "".join(f"\n    {name}: {option.help}" for name, option in declared.items())
        call.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{helps}"
        call.__annotations__ = {p.name: p.annotation for p in parameters} | {
            "return": signature.return_annotation
        }
        vars(call)["__signature__"] = signature
        return call

    return decorate


def check_callbacks(kwargs: Mapping[str, Any]) -> None:
    """Refuse at the start what would otherwise fail once the work is under way."""
    for name in _CALLBACKS:
        if (value := kwargs.get(name)) is not None and value is not False and not callable(value):
            cause = f"{name}= takes a function, not a value of type {type(value).__name__}"
            raise UsageError(cause, "Give one, or leave it out.")


def check_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Raise the TypeError that Python would for a function of this name, with a suggestion."""
    try:
        if unknown := [keyword for keyword in kwargs if keyword not in signature.parameters]:
            # People bring the names of flags, such as `force`.
            flag = f"--{unknown[0].replace('_', '-')}"
            meant = [key for key, option in Option.by_name.items() if flag in option.flags]
            advice = suggest(next(iter(meant), unknown[0]), signature.parameters)
            raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}. {advice}")
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}() {error}") from None
