"""The versions of the libraries that a model is made of."""

import importlib.metadata
import sys

from ckptcompat.workers import locations


def imported() -> dict[str, str]:
    """In a model's process: torch, and each package that has defined a layer there and has a version."""
    from torch import nn

    layers, pending = set[type](), [nn.Module]
    while pending:
        new = set(type.__subclasses__(pending.pop())) - layers
        layers |= new
        pending += new
    packages = {str(layer.__module__).partition(".")[0] for layer in layers} - {"ckptcompat"}
    return {name: version for name in sorted(packages) if (version := _version(name))}


def installed(name: str) -> str:
    """Empty if there is no such distribution."""
    try:
        return importlib.metadata.version(name) or ""
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return ""


def _version(package: str) -> str:
    members = getattr(sys.modules.get(package), "__dict__", {})
    if isinstance(version := members.get("__version__"), str):
        return str(version)
    return installed(package) if locations.is_installed(members.get("__file__") or "") else ""
