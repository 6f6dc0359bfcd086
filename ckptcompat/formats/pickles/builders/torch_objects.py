"""torch's small value types."""

import re
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.tree import TorchValue, TreePath
from ckptcompat.formats.pickles.builders.python import or_object
from ckptcompat.formats.pickles.context import Builder, ReadContext
from ckptcompat.formats.pickles.records import Call
from ckptcompat.formats.pickles.storages import is_size

SCHEMES = (
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
)
CONSTANTS = frozenset(f"torch.{name}" for name in (*DTYPES, *SCHEMES))

_LAYOUT = r"torch\.(strided|jagged|_mkldnn|sparse_(coo|[cb]s[rc]))"
_DEVICE = r"(cpu|cuda|meta|mps|xla|xpu|hpu|ipu|hip|lazy|vulkan)(:[1-9]?[0-9])?"


def is_like_a_dtype(name: str) -> bool:
    return bool(re.fullmatch(r"torch\.(b?float|b?complex|q?u?int|bits)[0-9]\w*", name))


def _size(reader: ReadContext, call: Call, path: TreePath) -> TorchValue:
    (lengths,) = call.args
    if not isinstance(lengths, tuple | list) or len(lengths) > limits.RANK:
        raise ValueError
    if not all(is_size(abs(length)) for length in lengths):
        raise ValueError
    return TorchValue(call.name, (tuple(map(int, lengths)),))


def _device(reader: ReadContext, call: Call, path: TreePath) -> TorchValue | str:
    name, *index = call.args
    if not (isinstance(name, str) and len(index) < 2 and all(map(is_size, index))):
        raise ValueError
    spelled = ":".join(map(str, (name[:100], *index)))
    if re.fullmatch(_DEVICE, spelled):
        return TorchValue(call.name, (str(name), *index))
    # A vendor's plug-in, such as npu, without which torch.load would fail.
    reader.note(conversions.PLAIN, "turned a device that stock torch may lack into its name", path)
    return spelled


def _layout(reader: ReadContext, call: Call, path: TreePath) -> TorchValue:
    (name,) = call.args
    if not re.fullmatch(_LAYOUT, name):
        raise ValueError
    return TorchValue(call.name, (name,))


def _version(reader: ReadContext, call: Call, path: TreePath) -> Any:
    reader.note(conversions.PLAIN, "turned a torch version into a string", path)
    return reader.convert(call.args[0], path)


BUILDERS: dict[str, Builder] = {
    "torch.Size": or_object(_size),
    "torch.device": or_object(_device),
    "torch.serialization._get_layout": or_object(_layout),
    "torch.torch_version.TorchVersion": _version,
}
