"""What DeepSpeed's model file says of the parameters, and the joined checkpoint that is made of it."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.reports import Change, Layout
from ckptcompat.core.tree import Shape, StoredTensor, Tensor
from ckptcompat.formats.cluster.deepspeed.tags import needs_architecture
from ckptcompat.formats.pickles.storages import checked_shape

Shapes = dict[str, Shape]

_RENAMED = {"module": "model", "lr_scheduler": "scheduler"}
# These describe the shares, and would be untrue of the whole.
_BOOKKEEPING = {
    "buffer_names",
    "param_shapes",
    "shared_params",
    "frozen_param_shapes",
    "frozen_param_fragments",
}


class ModelFile:
    """That of rank 0."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.saved = checkpoint, checkpoint.root
        if self.saved.get("ds_autoep_layers") or self.saved.get("autoep_layers"):
            raise needs_architecture("expert")
        if self.saved["module"] is None:
            raise needs_architecture("pipeline")
        if self.saved.get("mp_world_size", 1) != 1:
            raise needs_architecture("tensor")
        self.weights: dict[str, Any] = self.saved["module"]
        self._by_bare_name: dict[str, list[str]] = {}
        for key in self.weights:
            self._by_bare_name.setdefault(_bare(key), []).append(key)

    def option(self, name: str) -> Any:
        """One of ZeRO's. None if it was not set, or if the file has only the path of the configuration."""
        match self.saved.get("ds_config"):
            case {"zero_optimization": dict(options)}:
                return options.get(name)
        return None

    def key_of(self, name: str) -> str:
        """A parameter's key in the state dict. Wrappers leave their own names out of one or the other."""
        alike = [] if name in self.weights else self._by_bare_name.get(_bare(name), [])
        return alike[0] if len(alike) == 1 else name

    def shapes(self, table: Any) -> Shapes:
        shapes = {self.key_of(name): _shape(size) for name, size in (table or {}).items()}
        if len(shapes) < len(table or ()):
            raise ValueError
        return shapes

    def joined(
        self, layout: Layout, message: str, weights: Any, optimizer: Any, notes: list[Change]
    ) -> Checkpoint:
        made = {"model": weights, "optimizer": optimizer, "scheduler": self.saved.get("lr_scheduler")}
        root = {key: value for key, value in made.items() if value is not None}
        for key, value in self.saved.items():
            is_spent = key in _BOOKKEEPING or key in _RENAMED
            if not (is_spent or (key == "optimizer" and (value is None or value is optimizer))):
                while key in root:  # The author's own entry of that name.
                    key = f"client_{key}"
                root[key] = value
        changes = [conversions.JOIN.change(message), *notes, *_moved(self.checkpoint.conversions)]
        return replace(self.checkpoint, root=root, container="zero", conversions=changes, layout=layout)

    def whole_weights(
        self, whole: Mapping[str, StoredTensor], is_partitioned: bool
    ) -> tuple[dict[str, Any], list[Change]]:
        """The state dict with these parameters in place, and what else there is to say of it."""
        weights = OrderedDict(self.weights | dict(whole))
        if isinstance(metadata := getattr(self.weights, "_metadata", None), dict):
            vars(weights)["_metadata"] = metadata
        tied = dict(self._ties(whole, is_partitioned))
        weights |= {alias: weights[key] for alias, key in tied.items()}
        others = {key: value for key, value in self.weights.items() if key not in whole and key not in tied}
        notes = []
        if is_partitioned and (lost := list(self._placeholders(others))):
            for key in lost:
                del weights[key]
            message = "left out the empty placeholders of parameters whose values DeepSpeed did not save"
            notes.append(conversions.LEFT_OUT.change(message, *_below(lost)))
        if self.saved.get("frozen_param_shapes", ()) is None and self.option("stage") in (2, 3):
            message = (
                "it was saved with exclude_frozen_parameters, so it lacks any weights that did not train"
            )
            notes.append(conversions.PIECE.change(message))
        if renamed := [key for key in whole if key not in self.weights]:
            message = (
                "the model's state_dict() has no such keys, so these masters keep their parameters' names"
            )
            notes.append(conversions.PIECE.change(message, *_below(renamed)))
        flat = {part.storage for key in whole for part in _parts(self.weights.get(key)) if part.numel}
        if views := [key for key, value in others.items() if any(x.storage in flat for x in _parts(value))]:
            message = "these are other views of trained parameters, and keep the type that training had"
            notes.append(conversions.PIECE.change(message, *_below(views)))
        return weights, notes

    def _ties(self, whole: Mapping[str, StoredTensor], is_partitioned: bool) -> Iterator[tuple[str, str]]:
        if not is_partitioned:  # Before 0.9.2, shared memory was all that showed a tie.
            saved = {key: v for key, v in self.weights.items() if isinstance(v, Tensor) and v.numel}
            stored = {saved[key].identity: key for key in whole if key in saved}
            yield from ((key, stored[v.identity]) for key, v in saved.items() if v.identity in stored)
        for names in (self.saved.get("shared_params") or {}).items():
            alias, key = map(self.key_of, names)
            if key in whole and alias in self.weights and alias not in whole:
                # DeepSpeed goes by addresses, which an empty tensor or a transpose shares too.
                one, other = self.weights[alias], self.weights.get(key)
                if is_partitioned or _is_laid_out_alike(one, other):
                    yield alias, key

    def _placeholders(self, entries: Mapping[str, Any]) -> Iterator[str]:
        buffers = set(map(self.key_of, self.saved.get("buffer_names") or ()))
        # Releases that did not save frozen parameters yet may have left one element.
        shapes = [(0,)] if "frozen_param_shapes" in self.saved else [(0,), (1,)]
        for key, value in entries.items():
            is_empty = isinstance(value, Tensor) and value.shape in shapes
            if is_empty and key not in buffers and not is_extra_state(key):
                yield key


def stored_shapes(model: ModelFile, tables: Any) -> list[Shapes]:
    """The parameters in each flat buffer, in their order there."""
    if tables is None:
        raise UnreadableError(
            "it does not say which parameters lie where in its fp32 masters",
            "Name its model file, to take the weights in the type that training had.",
        )
    shapes = [model.shapes(table) for table in ([tables] if isinstance(tables, dict) else tables)]
    if len({name for table in shapes for name in table}) < sum(map(len, shapes)):
        raise ValueError
    return shapes


def _shape(size: Any) -> Shape:
    return checked_shape(size if isinstance(size, list | tuple) else size.args[0])


def _bare(name: str) -> str:
    *layers, leaf = name.split(".")
    return ".".join([*(layer for layer in layers if layer != "module" and not layer.startswith("_")), leaf])


def _parts(value: Any) -> tuple[StoredTensor, ...]:
    return value.parts if isinstance(value, Tensor) else ()


def _is_laid_out_alike(one: Any, other: Any) -> bool:
    are_dense = isinstance(one, StoredTensor) and isinstance(other, StoredTensor)
    return are_dense and (one.shape, one.stride) == (other.shape, other.stride)


def _below(keys: list[str]) -> list[str]:
    return [f"model.{key}" for key in keys]


def _moved(changes: list[Change]) -> Iterator[Change]:
    """What reading the file changed, by the names in the joined checkpoint."""
    for change in changes:
        places = (key.partition(".") for key in change.keys)
        keys = tuple(
            _RENAMED.get(top, top) + dot + rest for top, dot, rest in places if top not in _BOOKKEEPING
        )
        if keys or not change.keys:
            yield replace(change, keys=keys)
