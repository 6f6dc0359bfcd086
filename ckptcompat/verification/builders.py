"""The builder of the model that a call names, in the model's own process."""

from typing import Any

from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.builder import Builder
from ckptcompat.verification.call import VerifyCall
from ckptcompat.workers.pickled_values import placed, unpickled


def builder_of(call: VerifyCall, source: Any, device: str = "cpu") -> Builder:
    """`source` is the call's checkpoint, unpickled."""
    model_args = {name: unpickled(placed(value, device)) for name, value in (call.model_args or {}).items()}
    saved = None if source is None else Saved(source, call.select, unpickled(call.classes))
    return Builder(placed(call.factory, device), model_args, saved, call.method)
