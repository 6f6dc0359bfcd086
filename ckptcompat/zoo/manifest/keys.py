"""The keys of a manifest, which are the options of an `Entry`, and how messages name them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.declaration import ANY_VALUE, Option, literal
from ckptcompat.zoo.manifest.entries import Entry

KEYS = Entry.declared()
# Those that `[defaults]` may hold too.
SHARED = {name: key for name, key in KEYS.items() if name not in ("name", "checkpoint", "sha256")}

# By flag, since `migrate` calls the factory `model`.
_BY_FLAG = {key.flags[0]: name for name, key in KEYS.items()}


def as_keys(options: Mapping[Option[Any, Any], Any]) -> str:
    """The speller of the manifest: `drop = "fc"`."""
    return " and ".join(_spelled(option, value) for option, value in options.items())


def _spelled(option: Option[Any, Any], value: Any) -> str:
    if not (key := _BY_FLAG.get(option.flags[0])):
        return f"migrate's option `{option.name}`"
    if value is ANY_VALUE:
        return f"`{key}`"
    is_single = isinstance(value, list) and len(value) == 1 and isinstance(value[0], str)
    return f"{key} = {_in_toml(value[0] if is_single else value)}"


def _in_toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{literal(key)} = {_in_toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_in_toml, value))}]"
    return str(value).lower() if isinstance(value, bool) else literal(value)


@contextmanager
def errors_name_key(key: str) -> Iterator[None]:
    """Lay a mistake to `key`, unless it names its own."""
    try:
        yield
    except UsageError as error:
        cause = f"{error.file}: {error.cause}" if error.file else error.cause
        raise UsageError(cause, error.next_step, option=error.option or key) from None
