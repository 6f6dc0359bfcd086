"""The files of a sharded output, and how a new set takes the place of an old one."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptcompat.core.errors import UnreadableError
from ckptcompat.files import atomic
from ckptcompat.files.checked_file import checked_file
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.multi import huggingface


def shard_paths(path: Path, count: int) -> list[Path]:
    return [path.with_stem(f"{path.stem}-{number:05}-of-{count:05}") for number in range(1, count + 1)]


def index_of(path: Path) -> Path:
    return path.with_name(path.name + huggingface.INDEX_SUFFIX)


def write_index(index: Path, metadata: Mapping[str, Any], weight_map: Mapping[str, str]) -> None:
    with checked_file(index) as file:
        file.write(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2).encode() + b"\n")


def earlier_files(path: Path) -> list[Path]:
    """What an earlier run wrote under this name. Left in place, it could be loaded instead."""
    stem, suffix = rf"{re.escape(path.stem)}-\d+-of-\d+", re.escape(path.suffix)
    names: set[str] = set()
    with suppress(UnreadableError), InputFiles() as files:
        listed = huggingface.read_weight_map(files.open(index_of(path))).values()
        names |= {name for name in listed if re.fullmatch(stem + suffix, name)}
    with suppress(OSError):
        present = (name for name in os.listdir(path.parent) if ".interim-" in name)  # noqa: PTH208
        names |= {name for name in present if re.fullmatch(rf"{stem}\.interim-[0-9a-f]{{8}}{suffix}", name)}
    candidates = index_of(path), path, *map(path.with_name, sorted(names))
    return [candidate for candidate in candidates if os.path.lexists(candidate)]


def publish(staged: list[Path], folder: Path, overwrite: bool, superseded: list[Path]) -> None:
    """Like `atomic.publish`. The index never names a mix of old and new shards."""
    *shards, index = staged
    if folder / index.name in superseded and any(folder / shard.name in superseded for shard in shards):
        superseded = [*superseded, *_publish_under_other_names(shards, index, folder)]
    atomic.publish(staged, folder, overwrite, superseded)


def _publish_under_other_names(shards: list[Path], index: Path, folder: Path) -> list[Path]:
    """Publish the shards under interim names, so that no index names the old ones while they are replaced."""
    (scratch := index.parent / "interim").mkdir()
    mark = f".interim-{os.urandom(4).hex()}"
    links = {shard.name: scratch / shard.with_stem(shard.stem + mark).name for shard in shards}
    try:
        for shard in shards:
            os.link(shard, links[shard.name])
    except OSError:  # A file system without hard links has no index meanwhile.
        atomic.remove(folder / index.name)
        return []
    written = json.loads(index.read_bytes())
    weight_map = {key: links[name].name for key, name in written["weight_map"].items()}
    write_index(scratch / index.name, written["metadata"], weight_map)
    atomic.publish([*links.values(), scratch / index.name], folder, overwrite=True, superseded=[])
    return [folder / link.name for link in links.values()]
