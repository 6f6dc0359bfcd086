"""Carries the caller's functions and objects to another process."""

import io
import marshal
import os
import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

from ckptcompat.errors import UsageError
from ckptcompat.text import describe_exception
from ckptcompat.verification.request import Request, name_of

_NEXT_STEP = "The model runs in another process. Define this in a file, and name it as file.py:name."


class Parcel:
    """Opened only when it is needed, because opening may import the model's code. Each opening is a copy."""

    def __init__(self, argument: str, value: object) -> None:
        self.argument, self.__name__ = argument, name_of(value)
        self.__module__ = getattr(value, "__module__", "")
        try:
            self.data = _dumps(value)
        except Exception as error:
            raise UsageError(
                f"{argument} cannot be pickled: {describe_exception(error)}", _NEXT_STEP
            ) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return opened(self)(*args, **kwargs)


def _dumps(value: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            # cloudpickle erases a function's file name, and findings need it.
            if isinstance(item, CodeType):
                return marshal.loads, (marshal.dumps(item),)
            return super().reducer_override(item)

    with io.BytesIO() as buffer:
        Pickler(buffer).dump(value)
        return buffer.getvalue()


def opened(value: Any) -> Any:
    if not isinstance(value, Parcel):
        return value
    try:
        return pickle.loads(value.data)
    except Exception as error:
        cause = f"{value.argument} cannot be unpickled: {describe_exception(error)}"
        raise UsageError(cause, _NEXT_STEP) from error


def packed(request: Request) -> Request:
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
        reference=request.reference and os.fspath(request.reference),
    )


def _pack(argument: str, value: Any) -> Any:
    is_texts = isinstance(value, list | tuple) and all(type(item) is str for item in value)
    if is_texts or type(value) in (type(None), str, int, float, bool, Parcel):
        return value
    is_other_mapping = isinstance(value, Mapping) and not isinstance(value, dict)
    return Parcel(argument, dict(value) if is_other_mapping and argument == "the checkpoint" else value)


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
