"""Carries the caller's functions and objects to another process."""

import io
import marshal
import pickle
from types import CodeType
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import describe_exception

_NEXT_STEP = "The model runs in another process. Define this in a file, and name it as file.py:name."


class PickledValue:
    """Opened only when it is needed, because opening may import the model's code. Each opening is a copy."""

    def __init__(self, argument: str, value: object) -> None:
        self.argument, self.__name__ = argument, getattr(value, "__name__", type(value).__name__)
        self.__module__ = getattr(value, "__module__", "")
        try:
            self.data = _dumps(value)
        except Exception as error:
            raise UsageError(
                f"{argument} cannot be pickled: {describe_exception(error)}", _NEXT_STEP
            ) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return unpickled(self)(*args, **kwargs)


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


def unpickled(value: Any) -> Any:
    if not isinstance(value, PickledValue):
        return value
    try:
        return pickle.loads(value.data)
    except Exception as error:
        cause = f"{value.argument} cannot be unpickled: {describe_exception(error)}"
        raise UsageError(cause, _NEXT_STEP) from error
