"""What the container and the pickle tell about the release that wrote them."""

from collections.abc import Iterable

from ckptcompat.core.reports import Evidence

STORAGE_SLICE = Evidence("a storage is a slice of another", latest="0.4.0")
NO_HOOKS = Evidence("tensors have None for their backward hooks", "0.4.0", "0.4.1")
HOOKS = Evidence("tensors have an empty dict of backward hooks", "1.0")
BY_CLASS = Evidence("tensors are rebuilt by calling their class", latest="0.1.10")
TAR = Evidence("the container is a tar", latest="0.1.9")
LEGACY_STREAM = Evidence("the container is the legacy stream", "0.1.10")
DISTRIBUTED = Evidence("it is a distributed checkpoint", "1.12")
MODEL_JSON = Evidence("the TorchScript archive has a model.json", "1.0", "1.3")

_PYTHON2 = Evidence("Python 2 wrote it", latest="1.5")
_BY_NAME = {
    "torch._utils._rebuild_tensor": Evidence("tensors are rebuilt by _rebuild_tensor", "0.1.11", "0.3.1"),
    "torch.autograd.variable.Variable": Evidence("it holds a Variable", latest="0.3.1"),
    "torch.nn.backends.thnn._get_thnn_function_backend": Evidence(
        "modules name the THNN backend", latest="1.2"
    ),
    "torch._utils._rebuild_qtensor": Evidence("it holds a quantized tensor", "1.2"),
    "torch._utils._rebuild_sparse_tensor": Evidence("it holds a sparse tensor", "1.4"),
    "torch.BoolStorage": Evidence("it holds a bool tensor", "1.1"),
    "torch._utils._rebuild_parameter_with_state": Evidence("a parameter has attributes", "2.0"),
    "torch._utils._rebuild_tensor_v3": Evidence("tensors are rebuilt by _rebuild_tensor_v3", "2.1"),
}
_ZIP_VERSIONS = {
    "1": Evidence("the zip has version 1", "1.4", "1.4"),
    "2": Evidence("the zip has version 2", "1.5", "1.5"),
    "3": Evidence("the zip has version 3", "1.6"),
}


def of_pickle(names: set[str], is_python2: bool) -> list[Evidence]:
    found = [evidence for name, evidence in _BY_NAME.items() if name in names]
    return [*found, _PYTHON2] if is_python2 else found


def of_zip(records: Iterable[str], version: str) -> list[Evidence]:
    found = [_ZIP_VERSIONS[version]] if version in _ZIP_VERSIONS else []
    if ".format_version" in records:
        found.append(Evidence("the zip has a .format_version record", "2.7"))
    elif "byteorder" in records:
        found.append(Evidence("the zip has a byteorder record but no .format_version", "2.1", "2.6"))
    else:
        found.append(Evidence("the zip has no byteorder record", latest="2.0"))
    if "data/0" in records:
        found.append(Evidence("storages are numbered from 0", "1.9"))
    elif any(name.startswith("data/") for name in records):
        found.append(Evidence("storages are named by memory address", latest="1.8"))
    return found
