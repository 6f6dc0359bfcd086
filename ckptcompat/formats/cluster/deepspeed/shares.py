"""Reads each rank's files, and holds them against one another."""

import hashlib
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ckptcompat.core import originals
from ckptcompat.core.errors import JoinError, errors_name_file
from ckptcompat.core.reports import Layout
from ckptcompat.core.tree import StoredTensor, tensors_in
from ckptcompat.files.zip.reader import peek
from ckptcompat.formats import ranks
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.deepspeed import RANK_FILE
from ckptcompat.formats.cluster.deepspeed.model_file import ModelFile
from ckptcompat.formats.cluster.deepspeed.tags import MODEL_FILE, Tag, needs_architecture
from ckptcompat.formats.indexes import as_corruption
from ckptcompat.formats.pickles.storages import is_size
from ckptcompat.formats.single import torch_zip

# Of the configuration, what no script makes differ by rank, as it may a path for logs.
_SETTINGS = "train_batch_size", "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler"
_SAMPLE_BYTES = 128


@dataclass
class Share:
    """What one rank's optimizer file holds. A flat buffer is a group, or under stage 3 a sub-group."""

    stage: int
    world_size: int
    # For each flat buffer: this rank's run of the fp32 masters, and the optimizer's state for that run.
    masters: list[StoredTensor]
    states: list[dict[Any, Any]]
    # The optimizer's groups, with the numbers of their flat buffers as `params`.
    groups: list[dict[Any, Any]]
    # What all ranks of one save have alike, by the words for it.
    facts: dict[str, object]


class Shares:
    """The optimizer files of all ranks."""

    def __init__(self, candidate: Candidate, tag: Tag) -> None:
        self.names: set[str] = set()
        self.by_rank: list[Share] = []
        files = tag.files_of("optim")
        for rank, name in files.items():
            with originals.forgotten():
                file = ranks.read_file(candidate, tag.folder, name)
            with errors_name_file(str(tag.folder / name)), as_corruption("DeepSpeed's optimizer state"):
                self.by_rank.append(share := _share(file.root, name))
            if len(self.by_rank) == 1:
                self.first: dict[Any, Any] = file.root
                self.layout = layout_of(share.stage, share.world_size)
                ranks.require_all(self.layout, files, "optimizer file")
            _require_own_name(self.layout, file.saved_as, rank)
            self.names |= file.names
        self.stage = self.by_rank[0].stage
        ranks.require_alike(self.layout, [share.facts for share in self.by_rank])
        if self.stage == 3:  # The other stages have the whole weights to compare with.
            self._refuse_doubles()

    def _refuse_doubles(self) -> None:
        first_with: dict[bytes, int] = {}
        for rank, share in enumerate(self.by_rank):
            moments = (value for state in share.states for value in state.values())
            flats = [*share.masters, *(x for x in moments if isinstance(x, StoredTensor))]
            sample = b"".join(piece for flat in flats for piece in _ends(flat))
            # Zeros and ones, as weights start with, are alike on any rank.
            if len(set(sample)) > 32 and (first := first_with.setdefault(sample, rank)) != rank:
                raise ranks.stranger(self.layout, [rank], f"it holds the same values as rank {first}")


def layout_of(stage: object, world_size: object) -> Layout:
    name = f"DeepSpeed ZeRO stage {stage}" if stage in (1, 2, 3) else "DeepSpeed ZeRO"
    return Layout(name, world_size if isinstance(world_size, int) and is_size(world_size) else None)


def read_model_file(candidate: Candidate, tag: Tag, name: str = MODEL_FILE) -> ModelFile:
    if name not in tag.names:
        next_step = "Copy the files of every node into this folder. That one is written by rank 0."
        raise JoinError(f"it lacks {name}", next_step, Layout("DeepSpeed ZeRO", missing_ranks=(0,)))
    file = ranks.read_file(candidate, tag.folder, name)
    with errors_name_file(str(tag.folder / name)), as_corruption("DeepSpeed's model state"):
        return ModelFile(file)


def read_model_files(
    candidate: Candidate, tag: Tag, layout: Layout
) -> tuple[ModelFile, list[dict[str, StoredTensor]]]:
    """Under stage 3: rank 0's model file, and each rank's fragments of the frozen parameters."""
    ranks.require_all(layout, files := tag.files_of("model"), "model file")
    facts: list[dict[str, object]] = []
    fragments: list[dict[str, StoredTensor]] = []
    # Ranks on devices of one number write the same pickle, and parsing it is most of the work.
    known: dict[bytes, dict[str, object]] = {}
    for rank, name in files.items():
        source = candidate.files.open_inside(tag.folder, name)
        with errors_name_file(str(tag.folder / name)):
            saved_as, pickled = torch_zip.unparsed(source) or ("", b"")
        if (digest := hashlib.sha256(pickled).digest()) in known:
            _require_own_name(layout, saved_as, rank)
            facts.append(known[digest])
            fragments.append({})
            continue
        with originals.forgotten() if rank else nullcontext():
            model = read_model_file(candidate, tag, name)
        _require_own_name(layout, model.checkpoint.saved_as, rank)
        if not rank:
            first = model
        first.checkpoint.names |= model.checkpoint.names
        own = model.saved.get("frozen_param_fragments") or {}
        fragments.append({first.key_of(key): _flat(value, name) for key, value in own.items()})
        tables = model.saved.get("param_shapes"), model.saved.get("frozen_param_shapes")
        facts.append(
            {
                "step": _plain(model.saved.get("global_steps")),
                "number of samples seen": _plain(model.saved.get("global_samples")),
                "list of parameters": ranks.digest(repr([tables, list(own)])),
            }
        )
        if pickled and not own:  # Fragments are each rank's own data.
            known[digest] = facts[-1]
    ranks.require_alike(layout, facts)
    return first, fragments


def _share(root: Any, name: str) -> Share:
    saved = root["optimizer_state_dict"]
    if "local_sub_partitions_of_fp32_groups" in saved:
        raise JoinError(
            "it has the sub-partitions of ZeRO stage 1 before DeepSpeed 0.4, which name no parameters",
            f"Name {MODEL_FILE}, to take the weights in the type that training had.",
            layout_of(1, saved.get("partition_count")),
        )
    counts = saved["partition_count"]
    counts = [*counts] if isinstance(counts, list) else [counts]
    counts += [group["partition_count"] for group in saved.get("ds_zero_partition_groups") or ()]
    if len(set(counts)) > 1:
        raise needs_architecture("expert")
    if not (is_size(counts[0]) and counts[0]):
        raise ValueError
    stage = 3 if "fp32_flat_groups" in saved else 2 if saved.get("zero_stage") == 2 else 1
    flats = saved["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
    masters = [_flat(flat, name) for flat in flats]
    states, groups = optimizer_of(saved, len(masters))
    for tensor in tensors_in(states):
        for part in tensor.parts:
            part.storage.owner = name
    config = root.get("ds_config")
    facts = {
        "stage": stage,
        "number of ranks": counts[0],
        "number of flat buffers": len(masters),
        "step": next((step_of(x["step"]) for x in (*states, *groups) if "step" in x), None),
        "DeepSpeed version": _plain(root.get("ds_version")),
        "learning rate": [_plain(group.get("lr")) for group in groups],
        "choice of hyperparameters": ranks.digest(repr(_plain(groups))),
        "configuration": ranks.digest(
            repr([_plain(config.get(x)) for x in _SETTINGS] if _is_dict(config) else 0)
        ),
        "type of masters": [flat.dtype.name for flat in masters],
    }
    return Share(stage, counts[0], masters, states, groups, facts)


def optimizer_of(saved: Any, count: int) -> tuple[list[dict[Any, Any]], list[dict[Any, Any]]]:
    """The state for each of `count` flat buffers, and the groups."""
    inner = saved.get("base_optimizer_state", saved.get("optimizer_state_dict"))
    if isinstance(inner, list):  # An elastic checkpoint, which has no hyperparameters.
        step = {"step": saved["base_optimizer_state_step"]} if "base_optimizer_state_step" in saved else {}
        return [step | dict(state) for state in inner], [{"params": [index]} for index in range(len(inner))]
    inner = inner or {"state": {}, "param_groups": saved.get("param_groups", [])}
    ids = [param for group in inner["param_groups"] for param in group["params"]]
    if len(ids) != count:
        return [], []
    numbers = iter(range(count))
    groups = [group | {"params": [next(numbers) for _ in group["params"]]} for group in inner["param_groups"]]
    return [dict(inner["state"].get(param, {})) for param in ids], groups


def step_of(value: Any) -> Any:
    """A step as a number, whether the optimizer keeps it in a tensor or not."""
    if isinstance(value, StoredTensor) and value.numel == 1:
        from ckptcompat.tensors.lazy import numbers

        value = numbers(value)[0] if value.dtype.struct_code else None
    return int(value) if isinstance(value, float) and value.is_integer() else _plain(value)


def _is_dict(value: object) -> bool:
    return isinstance(value, dict)


def _plain(value: Any, depth: int = 0) -> Any:
    """What can be compared of a value: its numbers and text, a few levels deep."""
    if isinstance(value, dict | list | tuple) and depth < 4:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [
            (_plain(key, 4), _plain(item, depth + 1))
            for _, (key, item) in zip(range(32), items, strict=False)
        ]
    return value[:100] if isinstance(value, str) else value if isinstance(value, int | float) else None


def _flat(tensor: Any, file: str) -> StoredTensor:
    if not (isinstance(tensor, StoredTensor) and tensor.is_contiguous and not tensor.pending):
        raise TypeError
    tensor.storage.owner = file
    return tensor


def _ends(flat: StoredTensor) -> Iterator[bytes]:
    if flat.is_contiguous and (length := min(flat.nbytes, _SAMPLE_BYTES)):
        start = flat.offset * flat.dtype.itemsize
        yield from (peek(flat.storage, at, length) for at in (start, start + flat.nbytes - length))


def _require_own_name(layout: Layout, saved_as: str, rank: int) -> None:
    if (found := RANK_FILE.match(f"{saved_as}.pt")) and int(found[1]) != rank:
        raise ranks.stranger(layout, [rank], f"that file was saved by rank {int(found[1])}")
