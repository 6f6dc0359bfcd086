"""Saved values as a constructor is given them: plain, and without text that it could run as code."""

import re
from typing import Any, NoReturn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import current_speller, spelled_by
from ckptcompat.core.tree import leaves

# Constructors pass settings to `eval` and `import_module`, so only these kinds of text are handed over:
# words, lists of numbers, and the names of torch's layers.
_HARMLESS = re.compile(
    r"(?!.*(__|[.:] *[a-z_]|\b(import|eval|exec|compile|open|breakpoint)\b))[\w ,+/.:-]*"
    r"|[\d ,.()\[\]-]*|(?-i:(torch\.)?nn\.[A-Z]\w*(\(\))?)",
    re.ASCII | re.IGNORECASE,
)
_OF_OBJECTS = "If it is an object, name a function of your own that builds it and the model."


class Settings(dict[str, Any]):
    """Stands for a Namespace, a dict or a config object, whichever the constructor expects."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"the saved settings have no {name!r}", name=name, obj=self)

    def __init__(self, *arguments: Any, **values: Any) -> None:
        super().__init__(*arguments, **values)
        self.__dict__ = self  # So that `vars` and assignments work as on a Namespace.

    def __reduce__(self) -> Any:
        return type(self), (dict(self),)


class Withheld:
    """In place of a value that is not handed over. Any use of it raises."""

    def __init__(self, name: str, place: str) -> None:
        self.cause = f"the model needs {name} of {place}, which is no plain value or may be run as code"
        self._speller = current_speller()

    def __repr__(self) -> str:
        return "<withheld>"

    def refuse(self, *_: object) -> NoReturn:
        with spelled_by(self._speller):
            raise UsageError(
                self.cause, f"Check it with inspect, and give it with {spell('model_args')}. {_OF_OBJECTS}"
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    __bool__ = __eq__ = __ne__ = __str__ = __fspath__ = __iter__ = __len__ = __getitem__ = __call__ = refuse
    __contains__ = __int__ = __float__ = __index__ = __add__ = __radd__ = __hash__ = refuse


def handed(value: Any, name: str, place: str) -> Any:
    """A copy of a saved value, with a `Withheld` for each part that is not plain."""
    leaves(value)  # It refuses shared references that a copy would multiply.
    return _copy(value, name, place)


def _copy(value: Any, name: str, place: str) -> Any:
    if isinstance(value, str):
        return value if _HARMLESS.fullmatch(value) else Withheld(name, place)
    if isinstance(value, int | float | None):
        return value
    if type(value) in (list, tuple):
        return type(value)(_copy(item, name, place) for item in value)
    if isinstance(value, dict) and not any(str(key)[:2] == "__" for key in value):
        return Settings({key: _copy(item, str(key), place) for key, item in value.items()})
    return Withheld(name, place)


def withheld_in(value: Any) -> Withheld | None:
    if isinstance(value, dict | list | tuple):
        found = map(withheld_in, dict.values(value) if isinstance(value, dict) else value)
        return next((item for item in found if item is not None), None)
    return value if isinstance(value, Withheld) else None
