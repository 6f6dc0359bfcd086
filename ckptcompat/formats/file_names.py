"""What the ends of file names mean. A name never decides how a file is read."""

import os
import re
from collections.abc import Iterable

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.text import is_remote, shown
from ckptcompat.formats.registry import CONTAINERS
from ckptcompat.formats.single import torch_zip


def _any_of(suffixes: Iterable[str]) -> str:
    return f"({'|'.join(map(re.escape, suffixes))})"


_COMPRESSED, _ARCHIVE = r"(\.gz|\.bz2|\.xz)", r"(\.tar|\.zip|\.tgz)"
_SINGLE = _any_of(suffix for c in CONTAINERS if not c.is_multi_file for suffix in c.suffixes)
_INDEX = _any_of(suffix for c in CONTAINERS if c.is_multi_file for suffix in c.suffixes)
_SAFETENSORS = _any_of(suffix for c in CONTAINERS if c.is_safetensors for suffix in c.suffixes)
# The suffixes that promise a packing. ckptcompat packs nothing.
_PACKED = "7z br bz2 gz gzip lz lz4 lzma rar tar tbz tbz2 tgz txz tzst xz zip zst zstd"
# Files beside the weights in which authors keep a model's arguments.
SETTINGS_FILES = tuple(
    f"{stem}.json"
    for stem in ("config", "args", "hparams", "params", "opt", "options", "model_config", "model_args")
)


def suggests_checkpoint(name: str) -> bool:
    pattern = rf"({_SINGLE}{_ARCHIVE}?{_COMPRESSED}?|{_INDEX}|model.*\.(bin|tar|tar\.gz|tgz))$"
    return re.search(pattern, name, re.IGNORECASE) is not None


def without_format(name: str) -> str:
    """Cut off an end that would be untrue of a file that `torch.save` wrote."""
    other = r"(\.pt2)?\.zip|\.np[yz]|\.pt2"
    return re.sub(
        rf"((?i:(\.tar|{other})?{_COMPRESSED}|\.t[gx]z|\.tbz2?|{other})|{_INDEX}|{_SAFETENSORS})$", "", name
    )


def without_suffixes(name: str) -> str:
    """Cut off every suffix that checkpoints and their packing have."""
    return re.sub(rf"(?i)({_SINGLE}|{_ARCHIVE}|{_COMPRESSED}|\.(bin|pkl|np[yz]|index|json))+$", "", name)


def names_folder(given: PathName) -> bool:
    """Whether a path can only be a folder's, as `out/` and `out/.` are. pathlib drops both ends."""
    return os.fspath(given).replace(os.sep, "/").endswith(("/", "/.", "/.."))


def seems_packed(name: str) -> bool:
    _, dot, suffix = name.lower().rpartition(".")
    return bool(dot) and suffix in _PACKED.split()


def check_local(output: object) -> None:
    """Refuse an address, which would become a folder named after its scheme."""
    if is_remote(output):
        next_step = "Name a local path, and upload the result yourself."
        raise UsageError("an output cannot go to an address", next_step, file=shown(str(output)))


def check_output_file(given: PathName) -> None:
    """Refuse a name that promises anything but one plain file."""
    name = os.fspath(given)
    if names_folder(name):
        raise UsageError("this names a folder, and the output is a file", "Add the file's name.", file=name)
    if name == "-":
        raise UsageError("an output cannot go to stdout", "Give it a name.", file=name)
    if seems_packed(name):
        cause = f"the name says .{name.rpartition('.')[2]}, but outputs are not packed"
        raise UsageError(cause, "Give a name without that ending, and pack the output afterwards.", file=name)


def check_output_folder(given: PathName) -> None:
    """Refuse a name that promises stdout or an archive, unless it is plainly a folder's."""
    if not (names_folder(given) or os.path.isdir(given)):  # noqa: PTH112 - it never raises.
        check_output_file(given)


def fits_torch_save(name: str, is_zip: bool) -> bool:
    """Whether a name that seems packed suits what `torch.save` writes: `x.pth.tar` by custom, or `x.zip`."""
    stem, _, suffix = name.lower().rpartition(".")
    if suffix == "tar":
        return stem.endswith(torch_zip.SUFFIXES)
    return suffix == "zip" and is_zip and without_suffixes(stem) == stem
