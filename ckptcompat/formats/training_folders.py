"""Reads the folder of transformers' Trainer, or of Accelerate's `save_state`, as one checkpoint."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import CheckpointError, UnreadableError, errors_name_file
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.files.inputs import InputFiles, names_in, path_inside
from ckptcompat.formats.candidate import Clues, Confidence, MemberChoice
from ckptcompat.formats.cluster.deepspeed import POINTERS, pieces
from ckptcompat.formats.cluster.deepspeed.tags import Tag, find_tag
from ckptcompat.formats.multi import dcp, huggingface
from ckptcompat.formats.reading import read_checkpoint

_MARKS = re.compile(r"trainer_state\.json|(random_states|rng_state)(_\d+)?\.(pkl|pth)")
_WEIGHTS = (
    *huggingface.STANDARD_FILES,
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
)
_DISTRIBUTED_WEIGHTS = "pytorch_model_fsdp_0"
# The entry that a file or folder becomes. Accelerate numbers all but the first of several.
_PART = re.compile(
    r"(?P<entry>optimizer|scheduler|scaler)(?P<number>_\d{1,2})?(\.pt|\.bin)?"
    r"|(pytorch_)?model(_fsdp)?(?P<model>_[1-9]\d?)(\.safetensors|\.bin)?"
)
_STATE = re.compile(
    rf"{_MARKS.pattern}|{_PART.pattern}|training_args\.bin|custom_checkpoint_\d+\.pkl|.*_fsdp.*"
)


def is_one(folder: Path) -> bool:
    """Whether a folder is what one step of a training run saved, though it holds several checkpoints."""
    names, tag = _look_into(folder)
    return bool(tag) or _is_marked(names, tag)


def points_to_ranks(folder: Path) -> bool:
    _, tag = _look_into(folder)
    return bool(tag and (tag.has_ranks or tag.is_universal))


def _look_into(folder: Path) -> tuple[list[str], Tag | None]:
    with InputFiles() as files:
        return (names := names_in(folder)), _tag(folder, names, files)


def read(folder: Path, files: InputFiles, select: MemberChoice, with_training: bool) -> Checkpoint | None:
    """None for any other folder. One with a file of weights gives only those, unless `with_training`."""
    names = names_in(folder)
    if dcp.confidence(Clues(names=names)) is Confidence.CERTAIN:
        return None
    name, tag = next((name for name in _WEIGHTS if name in names), None), _tag(folder, names, files)
    parts = {_entry(found): found[0] for found in map(_PART.fullmatch, names) if found}
    if not (_is_marked(names, tag) or (name in huggingface.STANDARD_FILES and (tag or "optimizer" in parts))):
        return None
    weights = None
    if name and not (tag and with_training):
        with errors_name_file(str(folder / name)):
            weights = read_checkpoint(folder / name, files, select)
        is_flat = [path for path, _ in find_parts(weights.root).state_dicts] == [()]
        if not is_flat:  # Some other program chose that name.
            return weights
        if not (with_training or (tag and any(pieces.placeholders(weights.root)))):
            return _alone(weights, [other for other in names if other != name], tag)
    if tag or not (weights or _DISTRIBUTED_WEIGHTS in names):
        whole = read_checkpoint(folder / (tag.pointer if tag else ""), files)
        if not whole.layout:
            return None
    else:
        weights = weights or _part(folder, _DISTRIBUTED_WEIGHTS, "model", files)
        whole = replace(weights, root={"model": weights.root}, conversions=[], layers=[], sources=[])
        whole.include(weights, "model")
    for entry, other in parts.items():
        if entry not in whole.root:
            whole.root[entry] = (part := _part(folder, other, entry, files)).root
            whole.include(part, entry)
            # The files of ranks were joined without it.
            whole.conversions = [x for x in (_without(x, other) for x in whole.conversions) if x]
    return replace(whole, weights_at="model" if name else None)


def _without(change: Change, name: str) -> Change | None:
    if change.rule != conversions.LEFT_OUT.id or name not in change.keys:
        return change
    return replace(change, keys=keys) if (keys := tuple(x for x in change.keys if x != name)) else None


def _is_marked(names: list[str], tag: Tag | None) -> bool:
    has_weights = tag or any(name in _WEIGHTS or name.startswith("pytorch_model_fsdp") for name in names)
    return bool(has_weights) and any(map(_MARKS.fullmatch, names))


def _tag(folder: Path, names: list[str], files: InputFiles) -> Tag | None:
    """The save of DeepSpeed's that it points to. People delete those to make room, and keep the weights."""
    with suppress(CheckpointError):
        if not set(POINTERS).isdisjoint(names) and (tag := find_tag(folder, files)) and tag.pointer:
            return tag
    return None


def _entry(found: re.Match[str]) -> str:
    return f"{found['entry'] or 'model'}{found['number'] or found['model'] or ''}".removesuffix("_0")


def _part(folder: Path, name: str, entry: str, files: InputFiles) -> Checkpoint:
    if not (path := path_inside(folder, name)):
        raise UnreadableError(f"its {name} lies outside the folder", "Copy it into the folder.")
    with errors_name_file(str(path)):
        part = read_checkpoint(path, files)
    # A distributed checkpoint has it under a key of its own.
    if isinstance(part.root, dict) and list(part.root) == [kind := entry.partition("_")[0]]:
        changes = [
            replace(x, keys=tuple(k.removeprefix(f"{kind}.") for k in x.keys)) for x in part.conversions
        ]
        return replace(part, root=part.root[kind], conversions=changes)
    return part


def _alone(weights: Checkpoint, others: list[str], tag: Tag | None) -> Checkpoint:
    weights.unread = (*filter(_STATE.fullmatch, others), *([tag.folder.name] if tag else ()))
    if tag and tag.has_ranks and pieces.is_rounded(weights.root):
        weights.conversions.append(pieces.rounded_copy(f"Name {tag.folder}, to take the masters."))
    return weights
