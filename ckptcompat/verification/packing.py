"""Makes the arguments of a verification fit to travel to another process."""

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import describe_exception
from ckptcompat.verification.call import VerifyCall
from ckptcompat.workers.pickled_values import PickledValue


def packed(request: VerifyCall) -> VerifyCall:
    source: Any = request.source
    if hasattr(source, "read"):
        source = _reopenable(source)
    elif isinstance(source, os.PathLike):
        source = os.fspath(source)
    return replace(
        request,
        factory=_pack("the factory", request.factory),
        source=_pack("the checkpoint", source),
        inputs=_pack("inputs=", request.inputs),
        loss=_pack("loss=", request.loss),
        model_args=request.model_args and {k: _pack(k, v) for k, v in request.model_args.items()},
    )


def _pack(argument: str, value: Any) -> Any:
    is_texts = isinstance(value, list | tuple) and all(type(item) is str for item in value)
    if is_texts or type(value) in (type(None), str, int, float, bool, PickledValue):
        return value
    is_other_mapping = isinstance(value, Mapping) and not isinstance(value, dict)
    return PickledValue(argument, dict(value) if is_other_mapping and argument == "the checkpoint" else value)


def _reopenable(file: Any) -> str | io.BytesIO:
    """The path of a plain file that is open at its start, or else a copy of its bytes."""
    try:
        position = file.tell() if file.seekable() else None
        is_plain = (
            position == 0 and isinstance(getattr(file, "raw", file), io.FileIO) and isinstance(file.name, str)
        )
        if (
            is_plain
            and Path(file.name).exists()
            and os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())
        ):
            file.flush()
            return str(file.name)
        copy = io.BytesIO(file.read())
    except (AttributeError, OSError, TypeError, ValueError) as error:
        cause = f"cannot read the checkpoint: {describe_exception(error)}"
        raise UsageError(cause, "Pass a path, or a file that is open in binary mode.") from error
    if position is not None:
        file.seek(position)
    return copy
