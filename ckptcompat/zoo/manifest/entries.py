"""The models of a zoo, and the choice of those that one run checks."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import MISSING, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import kinds, spell
from ckptcompat.core.options.declaration import BadValue, Option
from ckptcompat.core.options.groups import VerifyOptions
from ckptcompat.core.text import count, is_remote, suggest
from ckptcompat.models.sources.factory import AUTO
from ckptcompat.pipeline.downloads.addresses import toml_address
from ckptcompat.pipeline.downloads.hub import CONFIGS
from ckptcompat.verification.call import VerifyCall
from ckptcompat.zoo.manifest.warning_kinds import WARNING_KINDS
from ckptcompat.zoo.options import LEAST_MEMORY


class _Name(Option[str, str]):
    default = MISSING
    from_toml = staticmethod(kinds.toml_text)


class _Address(_Name):
    from_toml = staticmethod(toml_address)


class _OptionalAddress(kinds.Location):
    from_toml = staticmethod(toml_address)


class _Digest(kinds.Text):
    def from_toml(self, value: Any) -> str:
        digest = super().from_toml(value).lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise BadValue("is not a SHA-256", "Give the 64 hexadecimal digits that sha256sum prints.")
        return digest


class _Switch(Option[bool | None, bool | None]):
    def check(self, value: Any) -> bool | None:
        if not isinstance(value, bool | None):
            raise BadValue("is neither true nor false", "Write one of them, without quotes.")
        return value

    from_toml = check


class _WarningKinds(kinds.Texts):
    def from_toml(self, value: Any) -> list[str]:
        listed = super().from_toml(value)
        for kind in (kind for kind in listed if kind not in WARNING_KINDS):
            close = difflib.get_close_matches(kind, WARNING_KINDS, n=1, cutoff=0.8)
            advice = (
                f"Did you mean {close[0]!r}?" if close else "Copy the word that the report puts before it."
            )
            raise BadValue(
                f"names {kind!r}, which is no kind of warning", f"{advice} Only a baseline excuses a failure."
            )
        return listed


class Entry(VerifyOptions):
    """One model. Its options are the keys of a manifest, and its paths are relative to `folder`."""

    folder: Path
    name: _Name = _Name("What reports call it; by default the checkpoint's path.")
    checkpoint: _Address = _Address("A file, a folder that is one checkpoint, a glob or an address.")
    sha256: _Digest = _Digest("The hash that the file must have. For shards, that of the index.")
    factory: kinds.Location = kinds.Location(
        "auto, file.py:name or package.module:name. Without it or a pin, only the file is checked.", "--model"
    )
    reference: _OptionalAddress = _OptionalAddress(
        "The path or address of an input, and what the original computed from it."
    )
    memory: kinds.Size = kinds.Size(
        "The limit on its resident memory; by default 80% of the machine's.", least=LEAST_MEMORY
    )
    download_timeout: kinds.Seconds = kinds.Seconds("How long a server may stay silent.", default=30.0)
    depends: kinds.LocalPaths = kinds.LocalPaths(
        "Files, folders or globs that the result cache must watch too."
    )

    pin: _Switch = _Switch(
        "Whether it must have a reference. By default true once the zoo has recorded any, and false before."
    )
    accept: _WarningKinds = _WarningKinds("Kinds of warning that are listed, but leave the verdict as it is.")

    def __post_init__(self) -> None:
        if self.wants_pin and (self.rtol, self.atol) != (None, None):
            replace(self, rtol=None, atol=None)  # Which checks the rest. These are for the pin.
        else:
            super().__post_init__()

    @property
    def wants_pin(self) -> bool:
        return bool(self.pin) and self.reference is None

    @property
    def configs(self) -> list[Path]:
        """The files beside a local checkpoint from which `auto` may build its model."""
        if self.factory != AUTO or is_remote(self.checkpoint):
            return []
        path = self.folder / self.checkpoint
        return [
            file for name in CONFIGS if (file := (path if path.is_dir() else path.parent) / name).is_file()
        ]

    def verify_call(self) -> VerifyCall:
        assert self.factory is not None
        idle: dict[str, Any] = {"rtol": None, "atol": None} if self.reference is None else {}
        return VerifyCall(self.factory, self.checkpoint, **self.values_of(VerifyOptions) | idle)


def choose(names: Sequence[str], only: Sequence[str], shard: str | None) -> list[str]:
    """The names that contain or match one of `only`, dealt out in turn among the shards."""
    for pattern in only:
        if not any(_matches(name, pattern) for name in names):
            raise UsageError(f"{spell(only=[pattern])} matches no model", _like(pattern, names))
    chosen = [name for name in names if not only or any(_matches(name, pattern) for pattern in only)]
    if shard is None:
        return chosen
    found = re.fullmatch(r"(\d+)/(\d+)", str(shard).strip())
    if not (found and 1 <= int(found[1]) <= int(found[2])):
        raise UsageError(
            f"{spell(shard=shard)} is not I/N", "Count from 1: three shards are 1/3, 2/3 and 3/3."
        )
    if int(found[1]) > len(chosen):
        cause = (
            f"{spell(shard=shard)} would check nothing: there is a choice of {count(len(chosen), 'model')}"
        )
        raise UsageError(cause, "Use fewer shards.")
    return chosen[int(found[1]) - 1 :: int(found[2])]


def _matches(name: str, pattern: str) -> bool:
    name, pattern = name.casefold(), pattern.casefold()
    return pattern in name or fnmatchcase(name, pattern)


def _like(pattern: str, names: Sequence[str]) -> str:
    advice = suggest(pattern, names)
    return advice if len(advice) < 200 else "List the zoo to see its names."
