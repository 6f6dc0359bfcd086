"""Makes the arguments of a verification fit to travel to another process."""

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.files.inputs import InputFiles, LocalCopy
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
        classes=_pack("classes=", request.classes),
        inputs=_pack("inputs=", request.inputs),
        loss=_pack("loss=", request.loss),
        model_args=request.model_args and {k: _pack(k, v) for k, v in request.model_args.items()},
    )


def _pack(argument: str, value: Any) -> Any:
    is_texts = isinstance(value, list | tuple) and all(type(item) is str for item in value)
    if is_texts or type(value) in (type(None), str, int, float, bool, LocalCopy, PickledValue):
        return value
    is_other_mapping = isinstance(value, Mapping) and not isinstance(value, dict)
    return PickledValue(argument, dict(value) if is_other_mapping and argument == "the checkpoint" else value)


def _reopenable(file: Any) -> str | io.BytesIO:
    """The path of a plain file that is open at its start, or else a copy of its bytes."""
    with suppress(AttributeError, OSError, TypeError, ValueError):
        is_plain = isinstance(getattr(file, "raw", file), io.FileIO) and isinstance(file.name, str)
        if is_plain and not file.tell() and os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat()):
            file.flush()
            return str(file.name)
    with InputFiles() as files:
        source = files.adopt(file)
        return io.BytesIO(source.read_at(0, source.size))
