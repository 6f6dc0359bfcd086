"""`torch_load`, which gives what `torch.load` would and runs none of the file's code."""

import warnings
from typing import TYPE_CHECKING, Any

from ckptcompat.core.errors import MigrationWarning
from ckptcompat.core.reports import Grade
from ckptcompat.files.inputs import FileSource, errors_name_addresses
from ckptcompat.models.rebuilding.trust import Classes, trusting

if TYPE_CHECKING:
    from ckptcompat.models.rebuilding.devices import MapLocation

_PICKLE_ARGUMENTS = "encoding", "errors", "fix_imports", "buffers"


def torch_load(
    f: FileSource,
    map_location: "MapLocation" = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    classes: Classes = (),
    **pickle_load_args: Any,
) -> Any:
    """Return what the program that wrote `f` held, as `torch.load` would, without running the file's code.

    `f` may also be an address. Keys stay as they are. Besides standard values and torch's own layers and
    optimizers, only `classes` are rebuilt: anything else is an inert stand-in. `pickle_module`,
    `weights_only` and `mmap` make no difference. Any change that is not exact raises a `MigrationWarning`.
    """
    from ckptcompat.models.rebuilding.loading import rebuild
    from ckptcompat.pipeline.opening import fetched

    if unknown := pickle_load_args.keys() - _PICKLE_ARGUMENTS:
        raise TypeError(f"torch_load() got an unexpected keyword argument {min(unknown)!r}")
    with errors_name_addresses(f := fetched(f)):
        rebuilt = rebuild(f, map_location, trusted=trusting(classes), **pickle_load_args)
    if notable := [str(change) for change in rebuilt.changes if change.grade is not Grade.EXACT]:
        warnings.warn("\n  ".join([f"{rebuilt.source}:", *notable]), MigrationWarning, stacklevel=2)
    return rebuilt.value
