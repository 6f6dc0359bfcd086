"""The model under test, with its inputs and its loss.

Every pass gets a model of its own, built and loaded anew. A model may keep state from call to call, and
`deepcopy` fails on weight norm and leaves lambdas bound to the old model.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.load import PreparedLoad, Training, installed_release, prepare_load
from ckptcompat.models.sources.factory import Builder, importable, resolve, users_code
from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.arguments import ModelInput
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.inputs import RandomTensor, Range, drawn, floating_dtype, read_inputs
from ckptcompat.verification.passes import Pass, random_weights, reseed, weighted_sum
from ckptcompat.verification.reference_file import Reference
from ckptcompat.verification.report_builder import ModelTraits
from ckptcompat.verification.simulation import patched
from ckptcompat.verification.simulation.tags import FakeGpus, paused
from ckptcompat.workers.pickled_values import unpickled

# The beginnings of torch's warnings that become findings.
SCALAR_WARNING = "Was asked to gather along dimension 0"
ZERO_GRAD_WARNING = "Calling .zero_grad() from a module created with nn.DataParallel()"


class ModelUnderTest:
    def __init__(
        self, request: VerifyCall, facts: ModelTraits, device: str = "cpu", machine: FakeGpus | None = None
    ) -> None:
        self.request, self.facts, self.device, self.machine = request, facts, device, machine
        # Work that is ours and not the model's needs no simulating.
        self.unobserved: Callable[[], AbstractContextManager[None]] = paused if machine else nullcontext
        model_args = {name: unpickled(value) for name, value in (request.model_args or {}).items()}
        self._builder = Builder(request.factory, model_args)
        self.reference = None if request.reference is None else Reference.read(request.reference)

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            importable(self.request.factory),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
            patched(nn.parallel, data_parallel=_call_module),
        ):
            show = warnings.showwarning

            def show_once(message: Warning | str, *details: Any) -> None:
                """The model runs many times, and in several processes."""
                if (text := str(message)) not in self.facts.warnings:
                    self.facts.warnings.add(text)
                    if not text.startswith((SCALAR_WARNING, ZERO_GRAD_WARNING)):
                        show(message, *details)

            warnings.showwarning = show_once  # type: ignore[assignment]
            warnings.filterwarnings("always", re.escape(ZERO_GRAD_WARNING))
            yield

    @cached_property
    def _source(self) -> Any:
        with self.unobserved():
            return unpickled(self.request.source)

    @property
    def source(self) -> Any:
        if hasattr(self._source, "seek"):
            self._source.seek(0)
        return self._source

    def build(self) -> nn.Module:
        reseed()
        with self.machine.building() if self.machine else nullcontext():
            model = self._builder()
        for layer in model.modules():
            if isinstance(layer, nn.DataParallel):
                layer.device_ids = []  # It only calls its module. Replicating is left to the checks.
        return model

    def load(self, model: nn.Module, training: Training | None = None) -> PreparedLoad:
        request = self.request
        with self.unobserved():
            options = PlanSettings.parse(installed_release(), request)
            prepared = prepare_load(model, self.source, request.select, True, options, training or Training())
            prepared.install()
        return prepared

    def loaded(self) -> nn.Module:
        model = self.build()
        if self.request.source is not None:
            self.load(model)
        return model

    def fresh(self, *, training: bool = False, model: nn.Module | None = None) -> nn.Module:
        """On its device, and ready to run."""
        model = self.loaded() if model is None else model
        if any(map(is_lazy, model.parameters())):
            model.eval()
            Pass.forward(model, self.arguments(model), "none")
        model.to(self.device)
        model.train(training)  # An override may return nothing.
        if self.device != "cpu" and not (training or self.machine):
            for layer in model.modules():
                if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for them in eval mode.
                    layer.training, layer.dropout = True, 0.0
        return model

    @cached_property
    def given(self) -> ModelInput | None:
        if self.reference:
            return self.reference.arguments
        reseed()
        return None if self.request.inputs is None else read_inputs(unpickled(self.request.inputs))

    @property
    def is_random(self) -> bool:
        return self.given is not None and any(
            isinstance(v, RandomTensor) for v in self.given.by_name.values()
        )

    def arguments(self, model: nn.Module, bounds: Range | None = None, seed: int = 1) -> ModelInput:
        assert self.given is not None
        if self.reference:  # NumPy makes float64 unless told otherwise.
            dtype = floating_dtype(model)
            return self.given.map(
                lambda _, tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
            )
        reseed(seed)
        return drawn(self.given, model, bounds or self.facts.input_range)

    def forward(self, model: nn.Module, arguments: ModelInput, seed: int = 0) -> Pass:
        return Pass.forward(model, arguments, self.facts.gradients, self.device, seed)

    @cached_property
    def loss_function(self) -> Any:
        loss = self.request.loss
        return resolve(loss, "loss") if isinstance(loss, str) else unpickled(loss)

    def loss(self, result: Pass) -> torch.Tensor:
        if self.loss_function is None:
            return weighted_sum(result.outputs, random_weights)
        next_step = "It takes what the model returns, and returns a tensor."
        with users_code("the loss", next_step):
            value = self.loss_function(result.returned)
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            raise UsageError(
                f"the loss gave a {type(value).__name__}, not a floating-point tensor", next_step
            )
        return value.mean()


def _call_module(
    module: nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    """In place of the functional `data_parallel`, with which a model replicates its own parts."""
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return module(*args, **(module_kwargs or {}))
