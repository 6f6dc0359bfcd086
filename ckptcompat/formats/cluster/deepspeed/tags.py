"""Finds the tag that a folder stands for, and sorts out the files in it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.errors import JoinError, UnreadableError, errors_name_file
from ckptcompat.core.reports import Layout
from ckptcompat.core.text import summarize_keys
from ckptcompat.files.inputs import InputFiles, names_in, path_inside
from ckptcompat.formats import ranks
from ckptcompat.formats.cluster.deepspeed import POINTERS, RANK_FILE, SCRIPT, model_parallelism

MODEL_FILE = "mp_rank_00_model_states.pt"
_TOOLS = {
    "expert": "Use the trainer's converter. For AutoEP, that is DeepSpeed's ds_to_universal.",
    "pipeline": "Use the trainer's converter, such as Megatron-DeepSpeed's deepspeed_to_megatron.py or "
    "GPT-NeoX's convert_neox_to_hf.py.",
    "tensor": "Use the trainer's converter, such as Megatron-DeepSpeed's deepspeed_to_megatron.py or "
    "GPT-NeoX's convert_neox_to_hf.py. After AutoTP, resume and call the engine's save_16bit_model.",
}


class Tag(NamedTuple):
    """The folder of one save."""

    folder: Path
    names: list[str]
    # The file that led to it, if one did.
    pointer: str = ""

    @property
    def is_universal(self) -> bool:
        return (self.folder / "zero").is_dir()

    @property
    def has_ranks(self) -> bool:
        return any(map(RANK_FILE.fullmatch, self.names))

    def files_of(self, kind: str) -> dict[int, str]:
        """The `model` or `optim` file of each rank."""
        files: dict[int, str] = {}
        for found in filter(None, map(RANK_FILE.fullmatch, self.names)):
            if found[3] == kind and (first := files.setdefault(int(found[1]), found[0])) != found[0]:
                reason = f"there is both {first} and {found[0]}"
                raise ranks.stranger(Layout("DeepSpeed ZeRO"), [int(found[1])], reason)
        return dict(sorted(files.items()))

    def refuse_model_parallel(self) -> None:
        if kind := model_parallelism(self.names):
            raise needs_architecture(kind)


def needs_architecture(kind: str) -> JoinError:
    return JoinError(
        f"it was saved under {kind} parallelism, and only the model's architecture says how its parts fit",
        _TOOLS[kind],
        Layout(f"DeepSpeed with {kind} parallelism"),
    )


def find_tag(folder: Path, files: InputFiles, pointer: str = "") -> Tag | None:
    """The save that a folder is, or points to, by this `pointer` alone. None if it is not DeepSpeed's."""
    names = names_in(folder)
    if _is_tag(names) and not pointer:
        return Tag(folder, names)
    pointers = dict(_pointers(folder, [pointer] if pointer else names, files))
    for name, text in pointers.items():
        if not (path := path_inside(folder, text)):
            if SCRIPT in names or any(_tags_in(folder, names)):
                cause = f"its file {name} names {text!r}, which lies outside the folder"
                raise UnreadableError(cause, "Name the folder of the save itself.")
        elif _is_tag(inside := names_in(path)):
            return Tag(path, inside, name)
    if not (SCRIPT in names or pointers):
        return None
    tags = list(_tags_in(folder, names))
    if len(tags) == 1 and not pointers:
        return tags[0]
    if not (tags or SCRIPT in names or any(text.startswith("global_step") for text in pointers.values())):
        return None
    causes = [f"its file {name} names {text!r}, which holds no save" for name, text in pointers.items()]
    saves = summarize_keys(tag.folder.name for tag in tags)
    raise JoinError(
        causes[0] if causes else "it lacks the file latest, which names the save to read",
        f"Name the folder of a save: {saves}." if tags else "Copy the folder again, with its subfolders.",
        Layout("DeepSpeed"),
    )


def _pointers(folder: Path, names: list[str], files: InputFiles) -> Iterator[tuple[str, str]]:
    for name in POINTERS:
        # Other programs give that name to a folder, or to a checkpoint.
        if name in names and (folder / name).is_file():
            with errors_name_file(str(folder / name)):
                if (source := files.open(folder / name)).size <= limits.TAG_BYTES:
                    yield name, source.head().decode("utf-8-sig", errors="replace").strip()


def _tags_in(folder: Path, names: list[str]) -> Iterator[Tag]:
    for path in filter(None, (path_inside(folder, name) for name in names)):
        if _is_tag(inside := names_in(path)):
            yield Tag(path, inside)


def _is_tag(names: Iterable[str]) -> bool:
    return any(RANK_FILE.fullmatch(name) or name.endswith("model_states.pt") for name in names)
