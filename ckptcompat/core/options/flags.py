"""How advice names an option on the command line."""

import shlex
from collections.abc import Mapping
from typing import Any

from ckptcompat.core.options.declaration import ANY_VALUE, Option


def as_flags(options: Mapping[Option[Any, Any], Any]) -> str:
    """The speller of the command line, and of the programs that it runs."""
    words = []
    for option, value in options.items():
        if value is ANY_VALUE or option.typed is bool:
            words.append(option.flags[0])
        elif isinstance(value, dict):
            words += (f"{option.flags[0]} {shlex.quote(f'{k}={_typed(v)}')}" for k, v in value.items())
        else:
            for item in value if isinstance(value, list) else [value]:
                words += [option.flags[0], f"{item:g}" if isinstance(item, float) else shlex.quote(str(item))]
    return " ".join(words)


def _typed(value: Any) -> str:
    """A word needs no quotes, unless it would be read as another literal."""
    is_word = (
        isinstance(value, str) and value.isidentifier() and value.title() not in ("True", "False", "None")
    )
    return "..." if value is ... else value if is_word else repr(value)
