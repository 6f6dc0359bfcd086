"""Chooses how a folder of DeepSpeed's is read."""

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import JoinError
from ckptcompat.core.reports import Layout
from ckptcompat.formats import ranks
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.deepspeed import partitioned, pieces
from ckptcompat.formats.cluster.deepspeed.shares import layout_of, read_model_file
from ckptcompat.formats.cluster.deepspeed.tags import MODEL_FILE, Tag, find_tag
from ckptcompat.formats.indexes import as_corruption


def read_folder(candidate: Candidate) -> Checkpoint | None:
    if candidate.source.size > limits.TAG_BYTES:  # A checkpoint that is called `latest`.
        return None
    if not (tag := find_tag(candidate.folder, candidate.files, candidate.file_name)):
        return None
    is_alone = not (tag.has_ranks or tag.is_universal)
    if is_alone and tag.folder == candidate.folder and sum("model_states" in x for x in tag.names) < 2:
        return None  # A model file by itself is read as any file is.
    tag.refuse_model_parallel()
    with as_corruption("what DeepSpeed saved"):
        if tag.files_of("optim"):
            return partitioned.join(candidate, tag)
        if tag.is_universal:
            from ckptcompat.formats.cluster.deepspeed import universal

            return universal.join(candidate, tag)
        return _without_masters(candidate, tag)


def _without_masters(candidate: Candidate, tag: Tag) -> Checkpoint:
    """Stage 0 has all in its model file. For any other stage, the optimizer files are lost."""
    by_rank = tag.files_of("model")
    model = read_model_file(candidate, tag, *list(by_rank.values())[:1])
    layout = layout_of(3 if by_rank else model.option("stage"), model.saved.get("dp_world_size"))
    if by_rank or model.saved.get("param_shapes") is not None:
        try:
            ranks.require_all(layout, (), "optimizer file")
        except JoinError as error:
            if not by_rank:
                error.next_step += f" Or name {tag.folder / MODEL_FILE}, to take the weights without masters."
            raise
        raise ValueError
    layout, message = Layout("DeepSpeed without ZeRO", layout.world_size), f"read the save {tag.folder.name}"
    return model.joined(
        layout, message, model.weights, model.saved.get("optimizer"), pieces.notes(model.saved)
    )
