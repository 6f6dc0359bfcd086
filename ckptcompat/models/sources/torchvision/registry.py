"""Asks the installed torchvision for its classifiers."""

import importlib
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptcompat.core.keys import layer_of, leaf_of


class Registry:
    def __init__(self) -> None:
        """It raises whatever importing torchvision does."""
        self._models = importlib.import_module("torchvision.models")
        self._names: list[str] = self._models.list_models(self._models)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def sizes(self, pattern: str) -> dict[str, set[int]]:
        """For each model whose name starts so, the numbers of parameters of its published weights."""
        names = (name for name in self._names if re.match(pattern, name))
        return {name: {x.meta["num_params"] for x in self._models.get_model_weights(name)} for name in names}

    def build(self, name: str, arguments: Mapping[str, Any], heads: Mapping[str, int]) -> nn.Module:
        """`heads` are the auxiliary heads whose number of classes is not the model's."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The default weight initialization", FutureWarning)
            model: nn.Module = self._models.get_model(name, **arguments)
        for path, classes in heads.items():
            head = nn.Linear(model.get_parameter(f"{path}.weight").shape[1], classes)
            setattr(model.get_submodule(layer_of(path)), leaf_of(path), head)
        return model

    def outline(self, name: str, arguments: Mapping[str, Any], heads: Mapping[str, int]) -> nn.Module:
        """The model without values for its weights. The random numbers stay where they were."""
        with torch.random.fork_rng(devices=[]), _WithoutValues():
            return self.build(name, arguments, heads)


class _WithoutValues(TorchFunctionMode):
    """Unlike `torch.device("meta")`, it lets RegNet compute its widths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.empty:
            kwargs["device"] = "meta"
        target = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", "") in _FILLS and target.is_meta:  # They are slow even so.
            return target
        return func(*args, **kwargs)


_FILLS = "normal_", "uniform_", "kaiming_uniform_", "erfinv_", "clamp_", "mul_", "add_"
