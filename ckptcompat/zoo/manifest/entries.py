"""The models of a zoo, and the choice of those that one run checks."""

import re
from collections.abc import Sequence
from dataclasses import MISSING
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import kinds, spell
from ckptcompat.core.options.declaration import BadValue, Option
from ckptcompat.core.options.groups import VerifyOptions
from ckptcompat.core.text import count, suggest
from ckptcompat.pipeline.downloads.addresses import toml_address
from ckptcompat.verification.call import VerifyCall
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


class Entry(VerifyOptions):
    """One model. Its options are the keys of a manifest, and its paths are relative to `folder`."""

    folder: Path
    name: _Name = _Name("What reports call it; by default the checkpoint's path.")
    checkpoint: _Address = _Address("A file, a folder that is one checkpoint, a glob or an address.")
    sha256: _Digest = _Digest("The hash that the file must have. For shards, that of the index.")
    factory: kinds.Location = kinds.Location(
        "file.py:name or package.module:name. Without it, only the file is checked.", "--model"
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

    def verify_call(self) -> VerifyCall:
        assert self.factory is not None
        return VerifyCall(self.factory, self.checkpoint, **self.values_of(VerifyOptions))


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
