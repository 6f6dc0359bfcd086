"""Says what a file really is when it is no checkpoint that can be read."""

import re

from ckptcompat.errors import UnreadableError, truncated

_UNPACK = "Unpack it, and name the checkpoint inside."
_OTHER_TOOL = "ckptcompat reads files written by torch.save."
_LEGACY_START = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

_KINDS = (
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the file itself",
        "Fetch the file with `git lfs pull`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)",
        "an HTML page, not a checkpoint",
        "The download gave a login, warning or error page. Fetch the file by its direct link.",
    ),
    (rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "a compressed file", _UNPACK),
    (rb".{257}ustar", "a tar archive, or a checkpoint from PyTorch 0.1.9 or older", _UNPACK),
    (rb".{3}\0{5}\{", "a safetensors file", _OTHER_TOOL),
    (rb"GGUF", "a GGUF file", _OTHER_TOOL),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", _OTHER_TOOL),
    (rb"\x93NUMPY", "a NumPy array", _OTHER_TOOL),
    (rb"[\x03\x04]\0\0\0\x01\0\0\0", "a Lua Torch file", _OTHER_TOOL),
    (rb"\x80[\x02-\x05]", "a plain pickle, which torch.save did not write", _OTHER_TOOL),
)


def refusal(head: bytes) -> UnreadableError:
    if not head:
        return UnreadableError("the file is empty", "Saving or downloading it failed. Fetch it again.")
    if _LEGACY_START.startswith(head) or b"PK\x03".startswith(head):
        return truncated("it ends inside its header")
    for pattern, kind, next_step in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            return UnreadableError(f"this is {kind}", next_step)
    return UnreadableError(
        f"this is not a PyTorch checkpoint: it starts with {head[:16]!r}", f"Check the path. {_OTHER_TOOL}"
    )
