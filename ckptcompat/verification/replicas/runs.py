"""The three ways of running a batch that the checks compare: alone, on replicas, and chunk by chunk."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

import torch
from torch import nn
from torch.nn.parallel.scatter_gather import gather, scatter_kwargs

from ckptcompat.tensors.memory import is_ordinary
from ckptcompat.verification import attributes
from ckptcompat.verification.arguments import ModelInput, Tensors, mapped
from ckptcompat.verification.devices import DeviceTag
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, forward, random_weights
from ckptcompat.verification.replicas import dropout, sharing

# What torch's errors mention when a kernel cannot work on memory that is copied on write.
_NO_LAZY_COPIES = re.compile(r"\bCOW\b|Materializing a storage")
# How far `per_chunk` nudges a layer's output, relative to its size.
_NUDGE = 8 * torch.finfo(torch.float32).eps
_P = ParamSpec("_P")


class _Probe(nn.Module):
    """Keeps what each replica returned or raised, which DataParallel hands on only in part."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # Replicas share these lists.
        self.returned: list[Any] = []
        self.raised: list[tuple[int, BaseException]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        device = torch.cuda.current_device()
        try:
            returned = self.model(*args, **kwargs)
        except MODEL_ERRORS as error:
            self.raised.append((device, error))
            raise RuntimeError(str(error)) from error  # In a thread, `exit` would go unnoticed.
        self.returned.append(returned)
        return returned


@dataclass
class RunResult:
    """What a run computed, or how far it came."""

    model: nn.Module
    outputs: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)
    # The gradients of a penalty on the inputs' gradients. `order` is 2 if they were taken.
    second_gradients: Tensors = field(default_factory=dict)
    order: int = 1
    # The attributes and buffers that the forward pass changed.
    changed: set[str] = field(default_factory=set)
    # The lists that replicas filled with tensors and emptied again.
    stacks: set[str] = field(default_factory=set)
    error: BaseException | None = None
    # Where it was raised: "forward", "gather", "backward" or "double backward"; and on which GPU.
    phase: str = "forward"
    device: int | None = None
    clash: tuple[DeviceTag, ...] = ()
    # What each replica returned.
    returned: list[Any] = field(default_factory=list)

    def release(self) -> None:
        """Free the gradients and the graph, once they have been compared. Names and shapes stay."""
        self.returned = []
        for gradients in (self.gradients, self.second_gradients):
            gradients.update({name: torch.empty(t.shape, device="meta") for name, t in gradients.items()})


def _with_own_weights_if_needed(
    method: Callable[Concatenate["ReplicaRuns", _P], RunResult],
) -> Callable[Concatenate["ReplicaRuns", _P], RunResult]:
    """Repeat a run that failed only since its models shared their weights' memory."""

    @wraps(method)
    def run(runs: "ReplicaRuns", /, *args: _P.args, **kwargs: _P.kwargs) -> RunResult:
        result = method(runs, *args, **kwargs)
        if not (runs.shares_weights and result.error and _NO_LAZY_COPIES.search(str(result.error))):
            return result
        runs.shares_weights = False
        return method(runs, *args, **kwargs)

    return run


class ReplicaRuns:
    """Runs fresh models on `arguments`. A run's `order` is that of the gradients to take: 0, 1 or 2."""

    def __init__(self, tested: ModelUnderTest) -> None:
        self.tested, self.devices, self.dim = tested, tested.devices, tested.call.batch_dim
        self.arguments = ModelInput()
        self.shares_weights, self.has_dropout = True, True

    def fresh(self, training: bool) -> nn.Module:
        model = self.tested.fresh(training=training, lazily=self.shares_weights)
        self.devices.mark_owners(model)
        return model

    @_with_own_weights_if_needed
    def single_device(self, training: bool, *, order: int = 1, seed: int = 0) -> RunResult:
        model = self.fresh(training)
        return self._run([model], model, self.devices.first, training, order, seed)

    @_with_own_weights_if_needed
    def replicated(self, training: bool, *, order: int = 1, warmed: bool = False) -> RunResult:
        """With `warmed`, the model is first called once by itself."""
        probe = _Probe(self.fresh(training))
        if (
            warmed
            and (alone := self._run([probe.model], probe.model, self.devices.first, training, 0, 0)).error
        ):
            return alone
        parallel = nn.DataParallel(probe, self.devices.indices, dim=self.dim)
        with sharing.watching_stacks(probe.model) as stacks:
            run = self._run([probe.model], parallel, "cpu", training, order, seed=0)
        run.returned, run.stacks = probe.returned, stacks
        if probe.raised:
            run.device, run.error = probe.raised[-1]
        elif run.error and run.phase == "forward" and probe.returned:
            run.phase = "gather"
        return run

    @_with_own_weights_if_needed
    def per_chunk(self, training: bool, *, order: int = 1, seed: int = 0, nudged: bool = False) -> RunResult:
        """What replicas ought to compute: each chunk through a model of its own, on one device.

        With `nudged`, each layer's output is off by about as much as another kernel might round it.
        """
        models, first = [self.fresh(training) for _ in self.devices.indices], self.devices.indices[0]

        def in_turn(*args: Any, **kwargs: Any) -> Any:
            chunks = scatter_kwargs(args, kwargs, [first] * len(models), self.dim)
            outputs = [model(*a, **k) for model, a, k in zip(models, *chunks, strict=False)]
            return gather(outputs, first, self.dim)

        for model in models if nudged else ():
            for name, layer in model.named_modules():
                if layer._parameters and not isinstance(layer, torch.jit.ScriptModule):
                    layer.register_forward_hook(partial(_nudge, name))
        return self._run(models, in_turn, "cpu", training, order, seed)

    def _run(
        self, models: list[nn.Module], function: Any, device: str, training: bool, order: int, seed: int
    ) -> RunResult:
        """Call `function`, which runs `models`, with the input on `device`."""
        run, gradients = RunResult(models[0]), self.tested.gradients_in(training)
        self.devices.last_clash = ()
        with ExitStack() as stack:
            if not self.has_dropout:
                stack.enter_context(dropout.turned_off(models))
            with self.devices.paused():
                before = attributes.snapshot(run.model)
            try:
                result = forward(function, self.arguments, gradients if order else "none", device, seed)
                run.outputs = {name: output.detach() for name, output in result.outputs.items()}
                with self.devices.paused():
                    run.changed = attributes.changed(before, run.model)
                if order and result.is_differentiable:
                    self._differentiate(run, result, models, twice=order == 2 and bool(result.inputs))
            except MODEL_ERRORS as error:
                run.error, run.clash = error, self.devices.last_clash
        return run

    def _differentiate(self, run: RunResult, result: Pass, models: list[nn.Module], *, twice: bool) -> None:
        run.phase = "backward"
        loss = self.tested.loss(result)
        run.gradients = self._to_host(result.backward(loss, models, keep=twice), run.model)
        if twice and result.inputs.keys() & run.gradients.keys():
            run.phase = "double backward"
            run.second_gradients = self._to_host(result.backward(_penalty(loss, result), models), run.model)
            run.order = 2

    def _to_host(self, gradients: Tensors, model: nn.Module) -> Tensors:
        """Take gradients off the GPU. A parameter keeps a single zero, to show that it had one."""
        with self.devices.paused():
            for parameter in model.parameters():
                if parameter.grad is not None and parameter.layout is torch.strided:
                    parameter.grad = parameter.new_zeros(()).expand(parameter.shape)
            return {name: gradient.cpu() for name, gradient in gradients.items()}


def _nudge(name: str, layer: nn.Module, inputs: Any, output: Any) -> Any:
    def nudged(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_floating_point() and is_ordinary(tensor)):
            return tensor
        noise = max(_NUDGE, torch.finfo(tensor.dtype).eps) * random_weights(path, tensor.shape)
        return tensor + tensor * noise.to(tensor)

    return mapped(output, name, nudged)


def _penalty(loss: torch.Tensor, result: Pass) -> torch.Tensor:
    slopes = torch.autograd.grad(loss, list(result.inputs.values()), create_graph=True, allow_unused=True)
    return torch.stack([slope.abs().float().square().sum() for slope in slopes if slope is not None]).sum()
