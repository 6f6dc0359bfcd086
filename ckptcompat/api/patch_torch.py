"""`patch_torch`, which migrates for code that nobody edits."""

import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from inspect import currentframe
from pathlib import Path

import torch

from ckptcompat.core.errors import MigrationWarning
from ckptcompat.core.options.declaration import as_keywords
from ckptcompat.core.options.groups import PatchOptions
from ckptcompat.core.reports import Change, Grade
from ckptcompat.models.patching.patch import applied
from ckptcompat.models.patching.request import Patch
from ckptcompat.models.rebuilding.trust import Classes, trusting

_NOT_THE_CALLER = f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"


def patch_torch(classes: Classes = (), *, allow_empty_load: bool = False) -> AbstractContextManager[None]:
    """Within the block, `torch.load` is `torch_load`, and `load_state_dict` migrates what it is given.

    That holds for models, optimizers and schedulers, in every thread. What torch would load correctly loads
    as before, but `strict=False` that loads nothing is an error without `allow_empty_load`. Any change that
    is not exact raises a `MigrationWarning`. As in stock torch, `torch.load` takes no address.
    """
    options = PatchOptions(allow_empty_load=allow_empty_load)
    return applied(Patch(trusting(classes), options.allow_empty_load, _warn, as_keywords))


def _warn(source: str, changes: Sequence[Change]) -> None:
    if notable := [str(change) for change in changes if change.grade is not Grade.EXACT]:
        frame, level = currentframe(), 1
        while frame and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
            frame, level = frame.f_back, level + 1
        warnings.warn("\n  ".join([f"{source}:", *notable]), MigrationWarning, stacklevel=level)
