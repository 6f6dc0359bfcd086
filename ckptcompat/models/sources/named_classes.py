"""The classes that the user trusts in a pickle."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

from ckptcompat.core.errors import UsageError
from ckptcompat.models.rebuilding.trust import Trusted, trusting
from ckptcompat.models.sources.definitions import SourceFile
from ckptcompat.models.sources.factory import Spec, form, resolve, users_code


def callers_classes(classes: Iterable[str | type] | Mapping[str, str | type]) -> Trusted:
    """`classes` are as the option keeps them."""
    read = cache(_source_file)

    def resolved(given: str | type) -> type:
        if isinstance(given, type):
            return given
        with users_code(f"the class {given}: defining it", form("class")):
            return named_class(given, lambda path: read(path.resolve()))

    if isinstance(classes, Mapping):
        return trusting({name: resolved(given) for name, given in classes.items()})
    return trusting([*map(resolved, classes)])


def named_class(text: str, read: Callable[[Path], SourceFile]) -> type:
    """The class of a SPEC. Of a file, only what the class needs is run."""
    if ":" not in text and not text.endswith(".py"):  # As a notice prints it.
        text = ":".join(text.rsplit(".", 1))
    spec = Spec.split(text)
    if spec.is_file and spec.attribute in (file := read(Path(spec.module))).classes:
        return file.load(spec.attribute)
    if not isinstance(found := resolve(text, "class"), type):
        raise UsageError(f"{text} is not a class", "Name the class itself, not a function or an object.")
    return found


def spec_for(name: str) -> str:
    """The likeliest SPEC for a dotted name in a pickle."""
    module, _, bare = name.rpartition(".")
    parts = module.split(".")
    if module in ("__main__", "__mp_main__") or not all(part.isidentifier() for part in parts):
        return f"FILE.py:{bare}"
    # Importing a module runs all of it, and it may be a training script.
    file = f"{'/'.join(parts)}.py"
    return f"{file if _source_file(Path(file).absolute()).defines(bare) else module}:{bare}"


def _source_file(path: Path) -> SourceFile:
    root = Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return SourceFile(path, root)
