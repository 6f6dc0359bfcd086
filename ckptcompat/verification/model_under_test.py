"""The model under test: how it is built, loaded and run.

Every pass gets a model of its own from the factory. A model may keep state from call to call, and `deepcopy`
fails on weight norm and leaves lambdas bound to the old model. Only the first is initialised and loaded.
Later ones take its weights, provided that they are like it in all else.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import describe_exception
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.load import PreparedLoad, Training, installed_release, prepare
from ckptcompat.models.sources.factory import importable
from ckptcompat.pipeline.opening import open_source, rewound
from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification import attributes, idle_keys
from ckptcompat.verification.arguments import ModelInput, Tensors
from ckptcompat.verification.builders import builder_of
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.devices import DeviceSet, hidden_gpus, real_gpus
from ckptcompat.verification.feeding import Feeding
from ckptcompat.verification.inputs import (
    Range,
)
from ckptcompat.verification.passes import (
    MODEL_ERRORS,
    Pass,
    forward,
    non_finite,
    reseed,
)
from ckptcompat.verification.rebuilding.fingerprint import Fingerprint, fingerprint
from ckptcompat.verification.rebuilding.original import Original
from ckptcompat.verification.rebuilding.random_fills import RandomFills
from ckptcompat.verification.report_builder import Gradients, ModelTraits
from ckptcompat.workers import printing
from ckptcompat.workers.pickled_values import unpickled

# The beginnings of torch's warnings that become findings.
SCALAR_WARNING = "Was asked to gather along dimension 0"
ZERO_GRAD_WARNING = "Calling .zero_grad() from a module created with nn.DataParallel()"
# What torch's errors mention when the model's code asks for a GPU and none is in sight.
WANTS_CUDA = re.compile(r"cuda|nvidia", re.IGNORECASE)
# What they mention when a tensor that requires grad is refused, as by `.numpy()`.
GRADIENT_REFUSED = "grad"
# Not zero, by which a norm would divide.
_BLANK_WEIGHT = 0.01


def use_devices(indices: list[int], is_simulated: bool, package: str) -> AbstractContextManager[DeviceSet]:
    """A block in which the model sees these GPUs, or only the CPU. Raises if they do not work."""
    if not is_simulated:
        return real_gpus(indices) if indices else hidden_gpus()
    # Imported late, so that a torch without one of the private parts that they need can still check the CPU.
    from ckptcompat.verification.simulation import patches, self_test

    self_test.require_working()
    return patches.simulated_gpus(len(indices), package)


class ModelUnderTest(Feeding):
    def __init__(self, call: VerifyCall, traits: ModelTraits, devices: DeviceSet) -> None:
        super().__init__(call, traits, devices)
        self.builder = builder_of(call, self._source, devices.first)
        self._fills, self._rebuilds_quickly = RandomFills(traits.needless_fills), False
        self._original: Original | None = None
        # Once it is loaded: how its layers differ from those that the file records, if it records any.
        self.differences: list[Finding] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """A block for the checks: gradients are on, and each warning of the model shows once."""
        with (
            importable(self.call.factory),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
            patch.object(nn.parallel, "data_parallel", _call_module),
            _restoring_cudnn(),
        ):
            show = warnings.showwarning

            def show_once(message: Warning | str, *details: Any) -> None:
                if (text := str(message)) not in self.traits.warnings:
                    self.traits.warnings.add(text)
                    if not text.startswith((SCALAR_WARNING, ZERO_GRAD_WARNING)):
                        show(message, *details)

            warnings.showwarning = show_once  # type: ignore[assignment]
            warnings.filterwarnings("always", re.escape(ZERO_GRAD_WARNING))
            yield

    def note_error(self, error: BaseException | None) -> None:
        """Ask for another run on a simulated GPU, if the model raised this for want of one."""
        if error and not isinstance(error, CheckpointError) and WANTS_CUDA.search(describe_exception(error)):
            self.traits.needs_gpu = True

    @cached_property
    def _source(self) -> Any:
        with self.devices.paused():
            return unpickled(self.call.source)

    @property
    def source(self) -> Any:
        return rewound(self._source)

    def build(self) -> nn.Module:
        """A model as the factory makes it."""
        return self._fills.recorded(self._build)

    def build_blank(self) -> nn.Module:
        """A model for questions that do not depend on its weights, which may all have one value."""
        with suppress(*MODEL_ERRORS):
            return self._fills.skipped(self._build, _BLANK_WEIGHT)
        return self.build()

    def _build(self) -> nn.Module:
        reseed()
        printing.begin_round()
        with self.devices.building():
            model = self.builder()
        for layer in model.modules():
            if isinstance(layer, nn.DataParallel):
                layer.device_ids = []  # It only calls its module. Replicating is left to the checks.
        return model

    def load(self, model: nn.Module, training: Training | None = None) -> PreparedLoad:
        """Load the checkpoint. The result keeps the file's values, to compare with the model's."""
        with self.devices.paused():
            options = idle_keys.allowing(self.call, self.traits.idle_keys)
            settings, select = PlanSettings.parse(installed_release(), options), self.call.select
            training = training or Training()
            with open_source(
                self.source, select, for_live=True, with_training=bool(training.holders)
            ) as opened:
                prepared = prepare(model, opened, select, True, settings, training, streams=False)
            prepared.install()
        self.differences = prepared.recovered.differences
        return prepared

    def fresh(
        self, *, training: bool = False, model: nn.Module | None = None, lazily: bool = False
    ) -> nn.Module:
        """A new model, loaded and on its device. A `model` that is given is only made ready to run.

        With `lazily`, its parameters take no memory until they are written to.
        """
        if model is None and (model := self._rebuilt(lazily)) is None and (model := self._loaded()) is None:
            model = self.build()
            if self.call.source is not None:
                self.load(model)
        if any(map(is_lazy, model.parameters())):
            model.eval()
            forward(model, self.arguments(model), "none", "cpu")
        if self._original is None:
            self._original = self._move_and_keep(model, lazily)
        else:
            if lazily and not self._rebuilds_quickly:
                self._original.share_equal(self._fingerprint(model))
            model.to(self.devices.first)
        model.train(training)  # An override may return nothing.
        if self.devices.has_cuda_kernels and not training:
            _allow_backward_through_rnns(model)
        return model

    def _rebuilt(self, lazily: bool) -> nn.Module | None:
        """A model with the original's weights, unless initialising or loading does more than set those."""
        if self._original and self._rebuilds_quickly:
            with suppress(*MODEL_ERRORS):  # The factory may have computed with weights that had no values.
                model = self._fills.skipped(self._build)
                if (found := self._fingerprint(model)).digest == self._original.digest:
                    self._original.restore(found, lazily=lazily)
                    self.traits.needless_fills = self._fills.needless
                    return model
            self._rebuilds_quickly, self.traits.needless_fills = False, ()
        return None

    def _loaded(self) -> nn.Module | None:
        """A later stage's first model, without initialising it, if the checkpoint gives every weight."""
        if self._original is None and self.traits.needless_fills and self.call.source is not None:
            with suppress(*MODEL_ERRORS):
                self.load(model := self._fills.skipped(self._build, torch.nan))
                with self.devices.paused():
                    held = {str(at): x.tensor for at, x in enumerate(attributes.holders(model))}
                    return None if non_finite(attributes.registered(model) | held) else model
        return None

    def _move_and_keep(self, model: nn.Module, lazily: bool) -> Original:
        found = self._fingerprint(model)
        self._rebuilds_quickly = found.digest is not None
        original = Original(found)
        model.to(self.devices.first)
        original.keep_parameters(found, lazily=lazily)
        return original

    def _fingerprint(self, model: nn.Module) -> Fingerprint:
        with self.devices.paused():
            return fingerprint(model)

    def gradients_in(self, training: bool) -> Gradients:
        """What the model lets gradients be taken for, in train mode or in eval mode."""
        if not (training or self.traits.has_eval_backward):
            return "none"
        return "parameters" if training and self.traits.trains_on_plain_inputs else self.traits.gradients

    def forward(self, model: nn.Module, arguments: ModelInput, seed: int = 0) -> Pass:
        return forward(model, arguments, self.gradients_in(model.training), self.devices.first, seed)

    def run(self, *, training: bool = False, bounds: Range | None = None) -> Pass:
        """A forward pass of a fresh model. In train mode the inputs require grad only if it allows that."""
        model, gradients = self.fresh(training=training), self.gradients_in(training)
        try:
            return forward(model, self.arguments(model, bounds), gradients, self.devices.first)
        except MODEL_ERRORS as error:
            if not (training and gradients == "all" and GRADIENT_REFUSED in str(error)):
                raise
        del model
        self.traits.trains_on_plain_inputs = True
        return self.run(training=True, bounds=bounds)

    def gradients(self, result: Pass) -> Tensors:
        """The gradients of the loss, or none if no output has one."""
        return result.backward(self.loss(result), [result.model]) if result.is_differentiable else {}


def _allow_backward_through_rnns(model: nn.Module) -> None:
    """cuDNN has no backward pass for them in eval mode."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.training, layer.dropout = True, 0.0
        elif isinstance(layer, torch.jit.ScriptModule) and hasattr(layer, "weight_hh_l0"):
            torch.backends.cudnn.enabled = False  # Its dropout is compiled in, so it must stay in eval mode.


@contextmanager
def _restoring_cudnn() -> Iterator[None]:
    was_enabled = torch.backends.cudnn.enabled
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _call_module(
    module: nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    """Stands in for the functional `data_parallel`, with which a model replicates its own parts."""
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return module(*inputs, **(module_kwargs or {}))
