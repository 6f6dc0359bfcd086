"""Says what a file really is when it is no checkpoint that can be read."""

import re

from ckptcompat.core.errors import UnreadableError, truncated
from ckptcompat.files.byte_source import ByteSource

NOT_PYTORCH = "ckptcompat reads PyTorch checkpoints and safetensors."
_ORIGINAL = "It is another framework's format. Look for the PyTorch checkpoint that it was exported from."
_SIGNATURES = b"\x80", b"PK\x03\x04", b"\x1f\x8b", b"BZh1", b"\xfd7zXZ\0"
_TENSORFLOW_INDEX_END = bytes.fromhex("57fb808b247547db")

_KINDS = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself", "Fetch it with `git lfs pull`."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)?<(!doctype html|html|head|body|meta|title)",
        "an HTML page, not a checkpoint",
        "The download gave a login, warning or error page. Fetch the file by its direct link.",
    ),
    (
        rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|\x04\x22\x4d\x18",
        "packed with zstd, 7z, RAR or LZ4",
        "Unpack it, and name the checkpoint inside.",
    ),
    (rb"[\x03\x04]\0\0\0\x01\0\0\0|[34]\n1\n", "a Lua Torch file", "It needs a converter for .t7 files."),
    (
        rb"ZF0x",
        "a compressed file of joblib before 0.10",
        "If you trust it, open it with joblib, and save the weights with torch.save.",
    ),
    (rb"GGUF", "a GGUF file", _ORIGINAL),
    (rb"\x89HDF", "an HDF5 file, as TensorFlow and Keras write", _ORIGINAL),
    (rb".{4}TFL3", "a TensorFlow Lite model", _ORIGINAL),
    (rb"\x08\x01\x12|\n.{1,3}\n.{1,100}\x12.(Placeholder|Const|NoOp)", "a TensorFlow graph", _ORIGINAL),
    (rb"model_checkpoint_path:", "a list of TensorFlow checkpoints", _ORIGINAL),
    (rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", _ORIGINAL),
)
# The indexes of the weights in a PT2 archive.
_WEIGHTS = re.compile(r"(^|/)data/(weights/.*\.(pt|json)|aotinductor/.*/weights_config\.json)$")


def refuse_program(records: list[str]) -> None:
    """Raise if these are the records of a program without weights, whose inputs would pass for some."""
    if not any((name.partition("/")[2] or name) == "archive_format" for name in records):
        return
    if not any(map(_WEIGHTS.search, records)):
        if any("data/aotinductor/" in name for name in records):
            cause = (
                "this is an AOTInductor package, which has its weights only inside compiled code, if at all"
            )
        else:
            cause = "this is a torch.export archive without weights"
        raise UnreadableError(cause, "Use the checkpoint or the exported program that it was made from.")


def refusal(source: ByteSource) -> UnreadableError:
    """The error for a file that no container took."""
    head = source.head()
    if not head:
        return UnreadableError("the file is empty", "Saving or downloading it failed. Fetch it again.")
    if any(signature.startswith(head) for signature in _SIGNATURES):
        return truncated("it ends inside its header")
    for pattern, kind, next_step in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            return UnreadableError(f"this is {kind}", next_step)
    if source.size >= 8 and source.read_at(source.size - 8, 8) == _TENSORFLOW_INDEX_END:
        return UnreadableError("this is the index of a TensorFlow checkpoint", _ORIGINAL)
    return UnreadableError(
        f"this is not a PyTorch checkpoint: it starts with {head[:16]!r}", f"Check the path. {NOT_PYTORCH}"
    )
