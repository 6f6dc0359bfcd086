"""Which of the caller's classes a name in a file stands for."""

from collections.abc import Callable, Iterable, Mapping

from ckptcompat.core.errors import UsageError

# From a dotted name in a file to the caller's class, if there is one.
Trusted = Callable[[str], type | None]
Classes = type | Iterable[type] | Mapping[str, type]

# A file that names one of these means that very class, and not an author's of the same name.
_FIXED_HOMES = "torch.", "numpy.", "builtins.", "collections."


def trusting(classes: Classes) -> Trusted:
    """By the full name, else by the bare one, since code moves. A mapping gives each class its name."""
    by_name: dict[str, set[type]] = {}
    named = classes.items() if isinstance(classes, Mapping) else [(None, cls) for cls in _listed(classes)]
    for name, cls in named:
        if not isinstance(cls, type):
            cause = f"classes= takes classes, not the {type(cls).__name__} {getattr(cls, '__name__', cls)!r}"
            raise UsageError(cause, "Import each class, and pass the class itself.")
        for spelling in [name] if name else [f"{cls.__module__}.{cls.__qualname__}", cls.__name__]:
            by_name.setdefault(spelling, set()).add(cls)

    def find(name: str) -> type | None:
        bare = "" if name.startswith(_FIXED_HOMES) else name.rpartition(".")[2]
        found = by_name.get(name) or by_name.get(bare, set())
        if len(found) > 1:
            homes = " or ".join(sorted(f"{cls.__module__}.{cls.__qualname__}" for cls in found))
            raise UsageError(
                f"the file's {name} could be {homes}",
                f"Pass only one of them, or a mapping with the key {name!r}, as classes=.",
            )
        return next(iter(found), None)

    return find


def _listed(classes: type | Iterable[type]) -> Iterable[type]:
    return classes if isinstance(classes, Iterable) and not isinstance(classes, type | str) else [classes]
