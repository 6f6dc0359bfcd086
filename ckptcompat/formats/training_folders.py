"""Reads what one step of training saved as one checkpoint, such as a folder of Trainer or Accelerate."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import CheckpointError, UnreadableError, errors_name_file
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.files.inputs import InputFiles, names_in, path_inside
from ckptcompat.formats import file_names
from ckptcompat.formats.candidate import Clues, Confidence, MemberChoice
from ckptcompat.formats.cluster.deepspeed import POINTERS, pieces
from ckptcompat.formats.cluster.deepspeed.tags import Tag, find_tag
from ckptcompat.formats.indexes import parse_json
from ckptcompat.formats.multi import dcp, huggingface
from ckptcompat.formats.reading import read_checkpoint

_MARKS = re.compile(r"trainer_state\.json|(random_states|rng_state)(_\d+)?\.(pkl|pth)")
_WEIGHTS = (
    *huggingface.STANDARD_FILES,
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
)
_WEIGHT_FOLDERS = "pytorch_model_fsdp_0", "model"
_TRAINER_STATE = "trainer_state.json"
# The entry that a file or folder becomes. Accelerate numbers all but the first of several.
_PART = re.compile(
    r"(?P<entry>optim(izer)?|(lr_)?scheduler|scaler)(?P<number>_\d{1,2})?(\.pth?|\.bin)?"
    r"|(pytorch_)?model(_fsdp)?(?P<model>_[1-9]\d?)(\.safetensors|\.bin)?"
)
_STATE = re.compile(
    rf"{_MARKS.pattern}|{_PART.pattern}|training_args\.bin|custom_checkpoint_\d+\.pkl|.*_fsdp.*"
)


def is_one(folder: Path) -> bool:
    """Whether a folder is what one step of a training run saved, though it holds several checkpoints."""
    names, tag = _look_into(folder)
    return bool(tag) or _is_marked(names, tag) or _is_split(folder, names)


def points_to_ranks(folder: Path) -> bool:
    _, tag = _look_into(folder)
    return bool(tag and (tag.has_ranks or tag.is_universal))


def _look_into(folder: Path) -> tuple[list[str], Tag | None]:
    with InputFiles() as files:
        return (names := names_in(folder)), _tag(folder, names, files)


def read(folder: Path, files: InputFiles, select: MemberChoice, with_training: bool) -> Checkpoint:
    """Read any folder. One with a file of weights gives only those, unless `with_training`."""
    names = names_in(folder)
    whole = _read(folder, names, files, select, with_training) or read_checkpoint(folder, files, select)
    if whole.layout or whole.weights_at:
        from ckptcompat.formats.cluster import steps

        whole.conversions += steps.doubts(whole.root, _trainer_step(folder, names, files))
    return whole


def _read(
    folder: Path, names: list[str], files: InputFiles, select: MemberChoice, with_training: bool
) -> Checkpoint | None:
    if dcp.confidence(Clues(names=names)) is Confidence.CERTAIN:
        return None
    name, tag = next((name for name in _WEIGHTS if name in names), None), _tag(folder, names, files)
    parts = {_entry(found): found[0] for found in map(_PART.fullmatch, names) if found}
    is_standard = name in huggingface.STANDARD_FILES and (tag or "optimizer" in parts)
    if not (is_standard or _is_marked(names, tag) or _is_split(folder, names)):
        if len(parts) > 1 and any(map(_MARKS.fullmatch, names)) and not _others(folder, names):
            cause = "this folder has the training state of a run, but not its weights"
            raise UnreadableError(cause, "Copy the folder again, with its model.safetensors or the like.")
        return None
    inner = next((x for x in _WEIGHT_FOLDERS if (folder / x).is_dir()), None)
    weights = None
    if name and not (tag and with_training):
        with errors_name_file(str(folder / name)):
            weights = read_checkpoint(folder / name, files, select)
        is_flat = [path for path, _ in find_parts(weights.root).state_dicts] == [()]
        if not is_flat:  # Some other program chose that name.
            return weights
        if not (with_training or (tag and any(pieces.placeholders(weights.root)))):
            return _alone(weights, [other for other in names if other != name], tag)
    if tag or not (weights or inner):
        whole = read_checkpoint(folder / (tag.pointer if tag else ""), files)
        if not whole.layout:
            return None
    else:
        weights = weights or _part(folder, inner or "", "model", files)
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
    if any(name.startswith("pytorch_model_fsdp") for name in names):  # Only Accelerate writes that.
        return any(_MARKS.fullmatch(name) or name.startswith("optimizer") for name in names)
    return bool(tag or not set(_WEIGHTS).isdisjoint(names)) and any(map(_MARKS.fullmatch, names))


def _is_split(folder: Path, names: list[str]) -> bool:
    """Whether it has a subfolder for the weights, and beside that only training state."""
    if not (any(map(_PART.fullmatch, names)) and any((folder / x).is_dir() for x in _WEIGHT_FOLDERS)):
        return False
    return not any(map(file_names.suggests_checkpoint, _others(folder, names)))


def _others(folder: Path, names: list[str]) -> list[str]:
    """The subfolders and checkpoints that are no training state."""
    others = (name for name in names if not _STATE.fullmatch(name))
    return [name for name in others if file_names.suggests_checkpoint(name) or (folder / name).is_dir()]


def _trainer_step(folder: Path, names: list[str], files: InputFiles) -> int | None:
    with suppress(CheckpointError, ValueError, RecursionError):  # It is only a witness.
        if (
            _TRAINER_STATE in names
            and (file := files.open_inside(folder, _TRAINER_STATE)).size <= limits.JSON_BYTES
        ):
            match parse_json(file.read_at(0, file.size)):
                case {"global_step": int(step)}:
                    return step
    return None


def _tag(folder: Path, names: list[str], files: InputFiles) -> Tag | None:
    """The save of DeepSpeed's that it points to. People delete those to make room, and keep the weights."""
    with suppress(CheckpointError):
        if not set(POINTERS).isdisjoint(names) and (tag := find_tag(folder, files)) and tag.pointer:
            return tag
    return None


def _entry(found: re.Match[str]) -> str:
    kind = {None: "model", "optim": "optimizer", "lr_scheduler": "scheduler"}.get(
        found["entry"], found["entry"]
    )
    return f"{kind}{found['number'] or found['model'] or ''}".removesuffix("_0")


def _part(folder: Path, name: str, entry: str, files: InputFiles) -> Checkpoint:
    if not (path := path_inside(folder, name)):
        raise UnreadableError(f"its {name} lies outside the folder", "Copy it into the folder.")
    with errors_name_file(str(path)):
        part = read_checkpoint(path, files)
    # A distributed checkpoint has it under a key of its own.
    if isinstance(part.root, dict) and list(part.root) in ([entry.partition("_")[0]], [name]):
        (kind,) = part.root
        changes = [
            replace(x, keys=tuple(k.removeprefix(f"{kind}.") for k in x.keys)) for x in part.conversions
        ]
        return replace(part, root=part.root[kind], conversions=changes)
    return part


def _alone(weights: Checkpoint, others: list[str], tag: Tag | None) -> Checkpoint:
    weights.unread = (*filter(_STATE.fullmatch, others), *([tag.folder.name] if tag else ()))
    if tag and tag.has_ranks and pieces.is_rounded(weights.root):
        weights.conversions.append(pieces.rounded_copy(f"Name {tag.folder}, to take the masters."))
    elif tag and not any(map(_MARKS.fullmatch, others)):  # Trainer and Accelerate write both at once.
        message = f"took the file of weights, which may be older than DeepSpeed's save {tag.folder.name}"
        weights.conversions.append(
            conversions.RANKS.change(message, hint=f"Name {tag.folder}, to take that.")
        )
    return weights
