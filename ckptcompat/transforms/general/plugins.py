"""Verbs that installed packages add: plain functions from tensors to tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import describe_exception
from ckptcompat.tensors.lazy import computed, is_plain, values
from ckptcompat.transforms.base import OfKeys
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    import torch

GROUP = "ckptcompat.transforms"


def installed() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=GROUP)}


class PythonTransform(OfKeys):
    """Replaces `keys` with what a package's function makes of them."""

    name: str
    function: Callable[..., Any]
    to: tuple[Pattern, ...]
    arguments: Mapping[str, Any]
    summary = "applied {name} to {keys}"

    def apply(self, edit: Edit) -> bool:
        inputs = [edit.get(key) for key in self.keys]
        if not all(map(is_plain, inputs)):
            return False
        call = partial(self._call, edit.key(self.keys[0]))
        # It runs once for the shapes and again for the data, so that no result has to be kept meanwhile.
        outputs = {}
        for index, (key, sample) in enumerate(zip(self.to, call(*map(values, inputs)), strict=True)):
            formula = partial(lambda index, *tensors: call(*tensors)[index], index)
            dtype = DTYPES[str(sample.dtype).removeprefix("torch.")]
            outputs[key] = computed(dtype, tuple(sample.shape), formula, *inputs)
        edit.derive(self.keys, outputs)
        return True

    def _call(self, key: str, *tensors: torch.Tensor) -> list[torch.Tensor]:
        import torch

        try:
            result = self.function(*(tensor.clone() for tensor in tensors), **self.arguments)
        except Exception as error:
            cause = f"the transform {self.name} raised {describe_exception(error)} on {key}"
            raise UsageError(cause, "Check its keys and arguments in the rule file.") from error
        results = list(result) if isinstance(result, list | tuple) else [result]
        if len(results) != len(self.to) or not all(isinstance(item, torch.Tensor) for item in results):
            raise UsageError(f"the transform {self.name} must return one tensor for each key of 'to'")
        return [item.detach().cpu() for item in results]
