"""Carries the caller's functions and objects to another process."""

import copy
import importlib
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
        # Where the tensors go that the caller had on a GPU. This process may see other GPUs, or none.
        self.device = "cpu"
        try:
            self.data = _dumps(value)
        except Exception as error:
            raise UsageError(
                f"{argument} cannot be pickled: {describe_exception(error)}", _NEXT_STEP
            ) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return unpickled(self)(*args, **kwargs)


def placed(value: Any, device: str) -> Any:
    """The value, set to open with the caller's GPU tensors on `device`."""
    if isinstance(value, PickledValue):
        value = copy.copy(value)
        value.device = device
    return value


class _Unpickler(pickle.Unpickler):
    def __init__(self, value: PickledValue) -> None:
        super().__init__(io.BytesIO(value.data))
        self.device = value.device

    def find_class(self, module: str, name: str) -> Any:
        is_storage = (module, name) == ("torch.storage", "_load_from_bytes")
        return self._storage if is_storage else super().find_class(module, name)

    def _storage(self, data: bytes) -> Any:
        torch = importlib.import_module("torch")

        def place(storage: Any, location: str) -> Any:
            if location == "cpu" or self.device == "cpu":
                return storage
            # As a tensor, since that can also go to a simulated GPU.
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            return whole.to(self.device).untyped_storage()

        # The caller's own process has just written these bytes.
        return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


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
        return _Unpickler(value).load()
    except Exception as error:
        cause = f"{value.argument} cannot be unpickled: {describe_exception(error)}"
        raise UsageError(cause, _NEXT_STEP) from error
