"""The tables of settings that a checkpoint holds, by how surely each is about the model."""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from ckptcompat.core.parts import find_parts
from ckptcompat.core.recorded import RecordedLayer, RecordedModel
from ckptcompat.core.selection import locate
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Select, TreePath, containers
from ckptcompat.formats.indexes import parse_json
from ckptcompat.pipeline.opening import OpenCheckpoint

# What authors call a whole set of settings, in a file and in a constructor.
TABLE_NAME = re.compile(
    r"(\w+_)?(args|kwargs|arguments|opts?|options|h|hp|hps|h?params|hyper_?param(eter)?s|conf|config|configs"
    r"|configuration|cfg|settings|flags)",
    re.IGNORECASE,
)
_OF_THE_MODEL = re.compile(r"(model|net|network|arch|architecture|init)(_?(args|kwargs|params|config|cfg))?")
# An `eps` or a `momentum` in these is not the model's.
_NOT_OF_THE_MODEL = re.compile(
    r"(^|_)(optim|sched|solver|loss|criterion|trainer|callback|logg|loops|scaler|rng|metric|history)",
    re.IGNORECASE,
)
_BESIDE = "config", "args", "hparams", "params", "opt", "options", "model_config", "model_args"
_LARGEST_FILE = 16 << 20
_DEEPEST = 4
_WRAPPERS = "module", "_orig_mod"


class Rank(IntEnum):
    MODEL = 0
    RUN = 1
    # A constructor may have changed the argument that it keeps.
    FIELDS = 2
    # A file beside the weights may be of another run.
    BESIDE = 3
    OTHER = 4


class Table(NamedTuple):
    # As reports name it: `args`, `cfg.model`, `config.json`.
    place: str
    name: str
    values: dict[str, Any]
    rank: Rank
    # Whether the author saved it as one set of settings, and it is no mere part of one.
    is_whole: bool


def tables_in(opened: OpenCheckpoint, select: Select | None, class_name: str) -> list[Table]:
    checkpoint, parts = opened.checkpoint, find_parts(opened.checkpoint.root)
    with opened.selecting(select) as inner:
        weights = parts.state_dicts if inner is None else [locate(checkpoint.root, inner, parts)]
    pickled = [
        (path, checkpoint.recorded[id(node)]) for path, node in weights if id(node) in checkpoint.recorded
    ]
    # Of several, such as a generator and a discriminator, those of the class that is being built.
    pickled = [pair for pair in pickled if _class_of(pair[1]) == class_name] or pickled
    tables = [table for path, model in pickled for table in _fields(path, model)]
    own = {class_name.lower(), *(str(path[-1]).lower() for path, _ in weights if path and len(weights) == 1)}
    skipped = [path for path, _ in (*parts.optimizers, *parts.schedulers, *parts.scalers)]
    skipped += [path for path, _ in parts.state_dicts if path]
    tables += _within(checkpoint.root, "", Rank.RUN, own, skipped)
    annotations = {name: _parsed(text) for name, text in checkpoint.annotations.items() if name != "format"}
    tables += _within(annotations, "metadata", Rank.RUN, own, [])
    for file in _files_beside(opened.path):
        with suppress(OSError, RecursionError, ValueError):
            if file.stat().st_size <= _LARGEST_FILE:
                tables += _within(parse_json(file.read_bytes()), file.name, Rank.BESIDE, own, [])
    return sorted(tables, key=lambda table: table.rank)


def _within(root: Any, source: str, rank: Rank, own: set[str], skipped: list[TreePath]) -> Iterator[Table]:
    for path, node in containers(root):
        names = [key for key in path if isinstance(key, str)]
        if not isinstance(node, dict) or len(names) != len(path) or len(path) > _DEEPEST:
            continue
        if any(path[: len(part)] == part for part in skipped) or any(map(_NOT_OF_THE_MODEL.search, names)):
            continue
        name = names[-1] if names else source.removesuffix(".json")
        is_models = bool(_OF_THE_MODEL.fullmatch(name.lower())) or name.lower() in own
        is_whole = is_models or bool(TABLE_NAME.fullmatch(name))
        if rank is Rank.RUN and any(_OF_THE_MODEL.fullmatch(x.lower()) or x.lower() in own for x in names):
            found = Rank.MODEL if is_whole else Rank.RUN
        else:
            found = rank if is_whole else Rank.OTHER
        values = {k.replace("-", "_"): v for k, v in node.items() if isinstance(k, str) and k[:2] != "__"}
        yield Table(dotted(filter(None, (source, *names))), name, values, found, is_whole)


def _top_layer(model: RecordedModel) -> RecordedLayer:
    layers, path = model.layers(), ""
    while len(children := layers[path].children) == 1 and children[0] in _WRAPPERS:
        path = dotted(filter(None, (path, children[0])))
    return layers[path]


def _class_of(model: RecordedModel) -> str:
    return _top_layer(model).type.rpartition(".")[2]


def _fields(path: TreePath, model: RecordedModel) -> Iterator[Table]:
    """A pickled model's own fields, and the sets of settings that it keeps."""
    fields: dict[Any, Any] = {}
    for (*way, last), value in _top_layer(model).settings.items():
        table = fields
        for step in way:
            table = table.setdefault(step, {})
        table[last] = value
    place = f"the pickled {dotted(path) or 'model'}"
    yield Table(place, "", fields, Rank.FIELDS, is_whole=False)
    for name, value in fields.items():
        if isinstance(value, dict) and TABLE_NAME.fullmatch(name):
            yield Table(f"{place}'s {name}", name, value, Rank.RUN, is_whole=True)


def _parsed(text: str) -> Any:
    """A safetensors annotation is always text."""
    with suppress(RecursionError, ValueError):
        return parse_json({"True": "true", "False": "false", "None": "null"}.get(text, text).encode())
    return text


def _files_beside(path: Path | None) -> list[Path]:
    if path is None:
        return []
    folder = path if path.is_dir() else path.parent
    return [file for name in _BESIDE if (file := folder / f"{name}.json").is_file()]
