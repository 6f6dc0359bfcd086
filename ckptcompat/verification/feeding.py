"""What goes into the model under test, and the loss that is taken of what comes out."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.models.sources.factory import resolve, users_code
from ckptcompat.verification.arguments import ModelInput
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.devices import DeviceSet
from ckptcompat.verification.guess import Guess
from ckptcompat.verification.inputs import (
    Range,
    drawn,
    floating_dtype,
    index_limits,
    random_tensors,
    read_inputs,
    within,
)
from ckptcompat.verification.passes import Pass, random_weights, reseed, weighted_sum
from ckptcompat.verification.reference_file import Reference
from ckptcompat.verification.report_builder import ModelTraits
from ckptcompat.workers.pickled_values import placed, unpickled


class Feeding(ABC):
    def __init__(self, call: VerifyCall, traits: ModelTraits, devices: DeviceSet) -> None:
        self.call, self.traits, self.devices = call, traits, devices
        self.reference = None if call.reference is None else Reference.read(call.reference)
        if self.reference and (guess := self.reference.guess):
            if call.batch_dim not in (0, guess.batch_dim):
                guess = replace(guess, batch_dim=call.batch_dim, is_batch=False)
            traits.guess, traits.is_guess_recorded = guess, True
        if traits.guess:
            self.take(traits.guess)

    @abstractmethod
    def build_blank(self) -> nn.Module: ...

    def take(self, guess: Guess) -> None:
        """Go on as if the caller had given this input."""
        self.traits.guess = guess
        self.call = replace(
            self.call, inputs=None if self.reference else guess.inputs, batch_dim=guess.batch_dim
        )
        vars(self).pop("given", None)

    @cached_property
    def given(self) -> ModelInput | None:
        """The input as it was given or worked out, before random tensors are drawn."""
        if self.reference:
            return self.reference.arguments
        reseed()
        if self.call.inputs is None:
            return None
        given = read_inputs(unpickled(self.call.inputs))
        if self.traits.index_limits is None:
            self.traits.index_limits = index_limits(given, self.build_blank)
        return within(given, self.traits.index_limits)

    @property
    def is_random(self) -> bool:
        return bool(self.given and random_tensors(self.given))

    def arguments(self, model: nn.Module, bounds: Range | None = None, seed: int = 1) -> ModelInput:
        assert self.given is not None
        if self.reference:  # NumPy makes float64 unless told otherwise.
            dtype = floating_dtype(model)
            return self.given.map(lambda _, t: t.to(dtype) if t.is_floating_point() else t)
        reseed(seed)
        return drawn(self.given, model, bounds or self.traits.input_range)

    @cached_property
    def loss_function(self) -> Any:
        loss = self.call.loss
        return resolve(loss, "loss") if isinstance(loss, str) else unpickled(placed(loss, self.devices.first))

    def loss(self, result: Pass) -> torch.Tensor:
        if self.loss_function is None:
            return weighted_sum(result.outputs, random_weights)
        next_step = "It takes what the model returns, and returns a tensor."
        with users_code("the loss", next_step):
            value = self.loss_function(result.returned)
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            cause = f"the loss gave a {type(value).__name__}, not a floating-point tensor"
            raise UsageError(cause, next_step)
        return value.mean()
