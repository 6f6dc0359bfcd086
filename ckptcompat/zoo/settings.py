"""The keys of a manifest's tables, and the values that each takes."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from ckptcompat.engine.tables import Parser, list_of, of_type
from ckptcompat.errors import UsageError
from ckptcompat.output import parse_size
from ckptcompat.zoo.entries import is_remote, shown

HUB_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.+))?/?")


class Mistake(UsageError):
    """One that lies in the value of `key`."""

    def __init__(self, key: str, cause: str, next_step: str = "") -> None:
        super().__init__(cause, next_step)
        self.key = key


@contextmanager
def blaming(key: str) -> Iterator[None]:
    try:
        yield
    except Mistake:
        raise
    except UsageError as error:
        cause = f"{error.file}: {error.cause}" if error.file else error.cause
        raise Mistake(key, cause, error.next_step) from None


def in_keys(text: str) -> str:
    """Advice that was written for `verify` names its options. A zoo has keys for them."""

    def key_for(option: re.Match[str]) -> str:
        word = option[1].replace("-", "_")
        spellings = word, f"{word}s", {"model": "factory"}.get(word)
        return next((f"`{key}`" for key in SHARED if key in spellings), option[0])

    return re.sub(r"(?<![\w-])--([a-z][a-z-]*)", key_for, text)


def _text(value: Any) -> str:
    if not of_type(str)(value).strip() or "\0" in value:
        raise ValueError("it is empty" if "\0" not in value else "it holds a NUL")
    return str(value).strip()


def _path(value: Any) -> str:
    """A manifest that was written on Windows works everywhere."""
    return _text(value).replace("\\", "/")


def _location(value: Any) -> str:
    if not is_remote(text := _text(value)):
        return _path(text)
    parts = urlsplit(text)
    if parts.scheme == "hf" and not HUB_ADDRESS.fullmatch(text):
        raise ValueError(
            "on the hub, write hf://owner/repository/file or hf://owner/repository@revision/file"
        )
    if parts.scheme != "hf" and not (parts.scheme in ("http", "https") and parts.hostname):
        raise ValueError(f"{shown(text)!r} cannot be fetched; give a path, or an https:// or hf:// address")
    return text


def _some(parse: Parser[str]) -> Parser[tuple[str, ...]]:
    return lambda value: list_of(parse)([value] if isinstance(value, str) else value)


def _renames(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        return tuple(f"{old}={of_type(str)(new)}" for old, new in value.items())
    return _some(_text)(value)


def _inputs(value: Any) -> Any:
    return value if isinstance(value, dict) else list(_some(_path)(value))


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError(f"expected a number, zero or more and without quotes, found {value!r}")
    return float(value)


def _seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e6:
        raise ValueError(f"expected a number of seconds above zero, without quotes, found {value!r}")
    return float(value)


def _size(value: Any) -> int:
    try:
        nbytes = parse_size(value) or 0
    except UsageError:
        nbytes = 0
    if nbytes < 10**6:
        raise ValueError(f'expected a size such as "500MB" or "8GiB", found {value!r}')
    return nbytes


def _digest(value: Any) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digest := _text(value).lower().removeprefix("sha256:")):
        raise ValueError("expected the 64 hexadecimal digits that sha256sum prints")
    return digest


CHOICES: dict[str, Parser[Any]] = {
    "apply": _some(_text),
    "skip_rules": _some(_text),
    "rules": _some(_path),
    "rename": _renames,
    "drop": _some(_text),
    "allow_missing": _some(_text),
}
# These go to `verify` as they are.
CHECKS: dict[str, Parser[Any]] = {
    "model_args": of_type(dict),
    "inputs": _inputs,
    "rtol": _number,
    "atol": _number,
    "batch_dim": of_type(int),
    "loss": _path,
    "devices": _text,
    "ddp": of_type(int),
    "require_gpus": of_type(int),
}
SHARED: dict[str, Parser[Any]] = {
    "factory": _path,
    "reference": _location,
    "select": of_type(str),
    **CHOICES,
    **CHECKS,
    "timeout": _seconds,
    "memory": _size,
    "download_timeout": _seconds,
    "depends": _some(_path),
}
KEYS: dict[str, Parser[Any]] = {"name": _text, "checkpoint": _location, "sha256": _digest, **SHARED}
