"""The kinds of value that options take, each with its check."""

import ast
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from packaging.version import Version

from ckptcompat.core import releases
from ckptcompat.core.dtypes import CAST_TARGETS, DTYPES, DType
from ckptcompat.core.options.declaration import BadValue, Option
from ckptcompat.core.text import is_remote, suggest
from ckptcompat.core.tree import Select

PathName = str | os.PathLike[str]


class Flag(Option[bool, bool]):
    typed, default = bool, False

    def check(self, value: Any) -> bool:
        # As from an environment variable. To Python it is true, which would overwrite a file.
        if isinstance(value, str) and value.lower() in ("0", "false", "no", "off"):
            raise BadValue("is text, and any text counts as true", "Give False.")
        return bool(value)


class Text(Option[str | None, str | None]):
    def from_toml(self, value: Any) -> str:
        return toml_text(value)


class Choice(Text):
    choices: tuple[str, ...]

    def check(self, value: Any) -> str | None:
        if value is not None and value not in self.choices:
            raise BadValue("is unknown", suggest(str(value), self.choices))
        return value and str(value)


class LocalPath(Option[PathName | None, Path | None]):
    metavar = "FILE"

    def check(self, value: Any) -> Path | None:
        if value is not None and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
            raise BadValue("is not a path", "Give the name of a file or a folder.")
        return None if value is None else Path(value)


class FolderOrAddress(Option[PathName | None, Path | str | None]):
    def check(self, value: Any) -> Path | str | None:
        return value if is_remote(value) else LocalPath("").check(value)


class Texts(Option[PathName | Iterable[PathName], tuple[str, ...]]):
    """One string or several. On the command line it may be repeated."""

    typed, default = list[str], ()

    def check(self, value: Any) -> tuple[str, ...]:
        if value is None:
            return ()
        items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            raise BadValue("is not text", "Give a string, or a list of strings.")
        return tuple(map(os.fspath, items))

    def from_toml(self, value: Any) -> list[str]:
        return [toml_text(item) for item in (value if isinstance(value, list) else [value])]


class LocalPaths(Texts):
    metavar = "FILE"

    def from_toml(self, value: Any) -> list[str]:
        return [toml_path(item) for item in super().from_toml(value)]


class Renames(Option[str | Iterable[str] | Mapping[str, str], tuple[str, ...]]):
    """As `Texts`, each `OLD=NEW`, or a mapping from old to new."""

    typed, default, metavar = list[str], (), "OLD=NEW"

    def check(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, Mapping):
            if not all(isinstance(new, str) or type(new) is int for new in value.values()):
                raise BadValue("maps a key to something that is no key", "Put a key with dots in quotes.")
            value = [f"{old}={new}" for old, new in value.items()]
        return _TEXTS.check(value)

    def from_toml(self, value: Any) -> Any:
        return value if isinstance(value, dict) else _TEXTS.from_toml(value)


class Selection(Option[Select | None, Select | None]):
    metavar = "KEY"

    def check(self, value: Any) -> Select | None:
        if not isinstance(value, str | tuple | list | None):
            raise BadValue("is not a place in a checkpoint", "Give a dotted path, or a tuple of keys.")
        return tuple(value) if isinstance(value, list) else value

    def from_toml(self, value: Any) -> str:
        # A list would read as several state dicts, and mean one path.
        if not isinstance(value, str):
            raise BadValue("is not a place in a checkpoint", "Give one dotted path, in quotes.")
        return value


class Release(Option[str, Version]):
    metavar = "RELEASE"

    def check(self, value: Any) -> Version:
        if release := releases.resolve(str(value) if isinstance(value, Version) else value):
            return release
        raise BadValue(
            "is not a PyTorch release that the rules know",
            f"Give a release up to {releases.NEWEST}, such as '1.13' or '2.0.1', or a series such as '2.x'.",
        )


class OptionalRelease(Option[str | None, Version | None]):
    def check(self, value: Any) -> Version | None:
        return None if value is None else Release("").check(value)


class Whole(Option[int, int]):
    typed, default, metavar = int, 0, "N"
    least = 0

    def check(self, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value < self.least:
            raise BadValue("will not do", f"Give a whole number, {self.least} or more{_unquoted(value)}.")
        return value


class OptionalWhole(Option[int | None, int | None]):
    typed, metavar = int, "N"
    least = 0

    def check(self, value: Any) -> int | None:
        return None if value is None else Whole("", least=self.least).check(value)


class Seconds(Option[float | None, float | None]):
    typed, metavar = float, "SECONDS"

    def check(self, value: Any) -> float | None:
        if value is not None and not (_is_number(value) and 0 < value < 1e7):
            raise BadValue("is not a time", f"Give a number of seconds above zero{_unquoted(value)}.")
        return value and float(value)


class Tolerance(Option[float | None, float | None]):
    typed, metavar = float, "NUMBER"

    def check(self, value: Any) -> float | None:
        if value is not None and not (_is_number(value) and 0 <= value < math.inf):
            raise BadValue("is not a tolerance", f"Give a number, zero or more{_unquoted(value)}.")
        return None if value is None else float(value)


class Size(Option[int | str | None, int | None]):
    """A number of bytes."""

    metavar = "SIZE"
    least = 1

    def check(self, value: Any) -> int | None:
        if value is None:
            return None
        if found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).strip().lower()):
            nbytes = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
            if nbytes >= self.least:
                return nbytes
        raise BadValue("is not a size", "Write it as 500MB, 5GB or 8GiB.")


class FloatType(Option[object, DType | None]):
    """A name such as `bfloat16`, or torch's dtype."""

    metavar = "TYPE"

    def check(self, value: Any) -> DType | None:
        if value is None or isinstance(value, DType):
            return value
        spelled = str(value).lower().removeprefix("torch.")
        for name, aliases in CAST_TARGETS.items():
            if spelled in (name, *aliases):
                return DTYPES[name]
        raise BadValue("is not a type to cast weights to", f"Give one of {', '.join(CAST_TARGETS)}.")


class Devices(Option[str, str]):
    default, metavar = "auto", "D"

    def check(self, value: Any) -> str:
        spelled = "".join(value.split()) if isinstance(value, str) else ""
        if not re.fullmatch(r"auto|cpu|sim:([2-9]|[1-5]\d|6[0-4])|cuda:\d+(,cuda:\d+)*", spelled):
            next_step = "Give auto, cpu, sim:N (2 to 64), or GPUs such as cuda:0,cuda:1."
            raise BadValue("is not a list of devices", next_step)
        return spelled


class OptionalDevices(Option[str | None, str | None]):
    metavar = "D"

    def check(self, value: Any) -> str | None:
        return None if value is None else Devices("").check(value)


class Function(Option[str | Callable[..., Any] | None, str | Callable[..., Any] | None]):
    """A callable, or a SPEC that names one: `package.module:name` or `path/to/file.py:name`."""

    metavar = "SPEC"

    def check(self, value: Any) -> str | Callable[..., Any] | None:
        if not (value is None or isinstance(value, str) or callable(value)):
            raise BadValue("is not a function", "Give one, or name it as file.py:name.")
        return value  # type: ignore[no-any-return]

    def from_toml(self, value: Any) -> str:
        return toml_path(value)


class Classes(Option[str | type | Iterable[str | type] | Mapping[str, str | type], Any]):
    """Classes, or SPECs that name them. A mapping gives each the name that it has in the file."""

    typed, default, metavar = list[str], (), "SPEC"

    def check(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            if not all(isinstance(name, str) for name in value):
                raise BadValue("has a key that is no name", "Map each name in the file to its class.")
            value, members = dict(value), value.values()
        elif isinstance(value, Iterable) and not isinstance(value, str | type):
            value = members = tuple(value)
        elif type(value).__name__ == "PickledValue":  # Checked already, and on its way to another process.
            return value
        else:
            value = members = () if value is None else (value,)
        if not all(isinstance(member, str | type) for member in members):
            raise BadValue("is not a class", "Give the class itself, or name it as path/to/file.py:Class.")
        return value

    def from_toml(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: toml_path(item) for name, item in value.items()}
        return [toml_path(item) for item in (value if isinstance(value, list) else [value])]


class Keywords(Option[Mapping[str, Any] | None, Mapping[str, Any]]):
    """A function's arguments by name."""

    typed, metavar = list[str], "NAME=VALUE"

    def check(self, value: Any) -> Mapping[str, Any]:
        if value is not None and not (isinstance(value, Mapping) and all(isinstance(k, str) for k in value)):
            raise BadValue("names no argument", "Give each with its name, as in num_classes=10.")
        return dict(value or {})

    def from_toml(self, value: Any) -> Any:
        if not isinstance(value, dict):
            raise BadValue("is not a table", "Write it as { num_classes = 10 }.")
        return value

    def from_command_line(self, value: list[str] | None) -> Any:
        """A value is a Python literal, or else text."""
        arguments = {}
        for name, equals, text in (word.partition("=") for word in value or ()):
            if not (equals and name.isidentifier()):
                return value  # For `check` to refuse.
            try:
                arguments[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
            except (SyntaxError, TypeError, ValueError):
                arguments[name] = text
        return arguments


class Inputs(Option[Any, Any]):
    """Only the model's process can read these, since they may name its code."""

    typed, metavar = list[str], "INPUT"

    def check(self, value: Any) -> Any:
        return list(value) if isinstance(value, Iterator) and not hasattr(value, "read") else value

    def from_toml(self, value: Any) -> Any:
        if isinstance(value, dict):
            return value
        # Integers alone are more likely a shape that is miswritten.
        if isinstance(value, list) and not all(type(item) is int for item in value):
            value = [
                f"{x:+}" if type(x) is int else repr(x) if isinstance(x, bool | float) else x for x in value
            ]
        return LocalPaths("").from_toml(value)

    def from_command_line(self, value: Any) -> Any:
        return value or None


class Location(Option[PathName | None, str | None]):
    """A path or an address."""

    def check(self, value: Any) -> str | None:
        if not isinstance(value, str | os.PathLike | None):
            raise BadValue("is not a path", "Give the name of a file.")
        return None if value is None else os.fspath(value)

    def from_toml(self, value: Any) -> str:
        return toml_path(value)


def split_command(line: str, is_windows: bool) -> list[str]:
    """On Windows a backslash escapes nothing."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if is_windows:
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


class Command(Option[PathName | Sequence[str] | None, tuple[str, ...]]):
    """A program and its first arguments. By default this Python."""

    def check(self, value: Any) -> tuple[str, ...]:
        words = [sys.executable] if value is None else value
        with suppress(OSError, TypeError, ValueError):
            if isinstance(value, str | os.PathLike):
                words = [value] if Path(value).exists() else split_command(str(value), os.name == "nt")
            if (command := tuple(map(os.fspath, words))) and shutil.which(command[0]):
                return command
        raise BadValue(
            "is not a program",
            "Give the path of the old environment's python, or a command such as 'conda run -n old python'.",
        )


_TEXTS = Texts("")


def toml_path(value: Any) -> str:
    """A manifest that was written on Windows works everywhere."""
    return toml_text(value).replace("\\", "/")


def toml_text(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValue("is not text", "Put it in quotes.")
    if "\0" in value or not value.strip():
        raise BadValue("holds a NUL" if "\0" in value else "is empty", "Correct it, or leave the key out.")
    return value.strip()


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _unquoted(value: object) -> str:
    return ", without quotes" if isinstance(value, str) else ""
