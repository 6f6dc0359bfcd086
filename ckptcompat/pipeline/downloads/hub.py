"""Fetches a checkpoint from the Hugging Face hub: its weights, and its configs from the same commit."""

import os
import posixpath
import re
from dataclasses import replace

from ckptcompat.formats.file_names import SETTINGS_FILES, suggests_checkpoint
from ckptcompat.formats.multi import huggingface
from ckptcompat.pipeline.downloads.addresses import HubFile, hub_readings
from ckptcompat.pipeline.downloads.repositories import CachedRepository, RemoteRepository, Repository
from ckptcompat.pipeline.downloads.transfer import Download, Failure, Fetched, Refused, Watcher

# What says how a model is built and fed. The list is closed, so no code comes along.
CONFIGS = (
    *SETTINGS_FILES,
    huggingface.ADAPTER_CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
)
_WEIGHTS = (
    *huggingface.STANDARD_FILES,
    *(f"diffusion_pytorch_model.{x}{end}" for x in ("safetensors", "bin") for end in ("", ".index.json")),
    *huggingface.ADAPTER_FILES,
)
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?)\.\w+")
_MOST_LISTED = 12


def fetch(download: Download, watcher: Watcher) -> Fetched:
    failures = []
    for reading in hub_readings(download.address):
        try:
            return _fetch_reading(reading, download, watcher)
        except Failure as failure:
            failures.append(failure)
    raise failures[0]


def _fetch_reading(wanted: HubFile, download: Download, watcher: Watcher) -> Fetched:
    cached = CachedRepository(wanted, download)
    if download.is_offline or _is_set_offline():
        return _take(cached, download)
    is_pinned = cached.commit is not None and cached.commit == wanted.revision
    try:
        if is_pinned and cached.names is not None:  # A commit never changes.
            return _take(cached, download)
    except Failure:
        pass
    try:
        return _take(RemoteRepository(wanted, download, watcher), download)
    except Refused:
        raise
    except Failure as failure:
        try:
            return replace(_take(cached, download), trouble="" if is_pinned else str(failure))
        except Failure:
            raise failure from None


def _is_set_offline() -> bool:
    """huggingface_hub reads its variable on import, and the caller may have set it since."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE or os.environ.get("HF_HUB_OFFLINE", "").upper() in (
        "1",
        "ON",
        "YES",
        "TRUE",
    )


def _take(repository: Repository, download: Download) -> Fetched:
    wanted = repository.wanted
    name = _weights(repository, download.is_adapter)
    path, folder = repository.get(name), posixpath.dirname(name)
    for shard in huggingface.shard_names(path):
        if shard.startswith("/") or ".." in shard.split("/") or "\\" in shard:
            cause = f"its index names the shard {shard!r}, which lies outside its folder"
            raise Refused(cause, "Download the files yourself, and name the index's path.")
        repository.get(posixpath.join(folder, shard))
    for config in () if name.endswith(".npz") else (posixpath.join(folder, x) for x in CONFIGS):
        if repository.has(config):
            repository.get(config)
    return Fetched(
        str(path),
        revision=repository.commit,
        folder=wanted._replace(file=folder).address,
        folder_name="" if name == wanted.file else posixpath.basename(wanted.file or wanted.repository),
    )


def _weights(repository: Repository, is_adapter: bool) -> str:
    """The file that the address names, or else the checkpoint of the folder that it names."""
    place, names = repository.wanted.file, repository.names
    if place and not is_adapter and repository.has(place):
        return place
    usual = huggingface.ADAPTER_FILES if is_adapter else _WEIGHTS
    if name := next(filter(repository.has, (posixpath.join(place, name) for name in usual)), None):
        return name
    if names is None:
        raise repository.lacks(repr(place) if place else f"{usual[0]} or the like")
    below = [name for name in names if not place or name.startswith(f"{place}/")]
    found = _checkpoints(below)
    if len(found) == 1 and posixpath.dirname(found[0]) == place and not is_adapter:
        return found[0]
    if is_adapter:
        adapters = [posixpath.dirname(x) or "." for x in names if posixpath.basename(x) in usual]
        cause = f"this is no folder with {' or '.join(usual)}"
        if not adapters:
            raise Refused(cause, "Name the repository to which PEFT's adapter was pushed.")
        example = repository.wanted._replace(file=adapters[0].strip(".")).address
        raise Refused(f"{cause}, but these are: {_listed(adapters)}", f"Name one of them, as in {example}")
    if not below and place:
        cause, found = f"the repository has no {place!r}", _checkpoints(names)
    else:
        cause = f"this {'folder' if place else 'repository'} has no one checkpoint of its own"
    if not found:
        held = _listed(below or names) or "nothing"
        next_step = "Name the file. If the checkpoint is a whole folder, download that and name its path."
        raise Refused(f"{cause}: it holds {held}", next_step)
    example = repository.wanted._replace(file=found[0]).address
    raise Refused(f"{cause}: it holds {_listed(found)}", f"Name the file that you want, as in {example}")


def _checkpoints(names: list[str]) -> list[str]:
    """Those that may be a model's checkpoint. An index stands for the shards beside it."""
    indexed = {posixpath.dirname(name) for name in names if name.endswith(huggingface.INDEX_SUFFIX)}
    return [
        name
        for name in names
        if (suggests_checkpoint(name) or name.endswith(".bin"))
        and not _TRAINING_STATE.fullmatch(posixpath.basename(name))
        and not (huggingface.SHARD_NAME.search(name) and posixpath.dirname(name) in indexed)
    ]


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
