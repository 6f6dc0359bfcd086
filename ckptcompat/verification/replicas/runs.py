"""The three ways of running a batch that the checks compare: alone, on replicas, and chunk by chunk."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel.scatter_gather import gather, scatter_kwargs

from ckptcompat.verification import attributes
from ckptcompat.verification.arguments import ModelInput, Tensors
from ckptcompat.verification.devices import DeviceTag
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, forward
from ckptcompat.verification.replicas import sharing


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


class ReplicaRuns:
    """Runs fresh models on `arguments`. A run's `order` is that of the gradients to take: 0, 1 or 2."""

    def __init__(self, tested: ModelUnderTest) -> None:
        self.tested, self.devices, self.dim = tested, tested.devices, tested.call.batch_dim
        self.arguments = ModelInput()

    def fresh(self, training: bool) -> nn.Module:
        model = self.tested.fresh(training=training)
        self.devices.mark_owners(model)
        return model

    def single_device(self, training: bool, *, order: int = 1, seed: int = 0) -> RunResult:
        model = self.fresh(training)
        return self._run([model], model, self.devices.first, order, seed)

    def replicated(self, training: bool, *, order: int = 1) -> RunResult:
        probe = _Probe(self.fresh(training))
        parallel = nn.DataParallel(probe, self.devices.indices, dim=self.dim)
        with sharing.watching_stacks(probe.model) as stacks:
            run = self._run([probe.model], parallel, "cpu", order, seed=0)
        run.returned, run.stacks = probe.returned, stacks
        if probe.raised:
            run.device, run.error = probe.raised[-1]
        elif run.error and run.phase == "forward" and probe.returned:
            run.phase = "gather"
        return run

    def per_chunk(self, training: bool, *, order: int = 1, seed: int = 0) -> RunResult:
        """What replicas ought to compute: each chunk through a model of its own, on one device."""
        models, first = [self.fresh(training) for _ in self.devices.indices], self.devices.indices[0]

        def in_turn(*args: Any, **kwargs: Any) -> Any:
            chunks = scatter_kwargs(args, kwargs, [first] * len(models), self.dim)
            outputs = [model(*a, **k) for model, a, k in zip(models, *chunks, strict=False)]
            return gather(outputs, first, self.dim)

        return self._run(models, in_turn, "cpu", order, seed)

    def _run(self, models: list[nn.Module], function: Any, device: str, order: int, seed: int) -> RunResult:
        """Call `function`, which runs `models`, with the input on `device`."""
        run, gradients = RunResult(models[0]), self.tested.traits.gradients
        self.devices.last_clash = ()
        with self.devices.paused():
            before = attributes.snapshot(run.model)
        try:
            result = forward(function, self.arguments, gradients if order else "none", device, seed)
            run.outputs = {name: output.detach() for name, output in result.outputs.items()}
            with self.devices.paused():
                run.changed = attributes.changed(before, run.model)
            if order and result.is_differentiable:
                run.phase = "backward"
                loss = self.tested.loss(result)
                run.gradients = result.backward(loss, models, keep=order == 2)
                if order == 2 and result.inputs.keys() & run.gradients.keys():
                    run.phase = "double backward"
                    run.second_gradients, run.order = result.backward(_penalty(loss, result), models), 2
        except MODEL_ERRORS as error:
            run.error, run.clash = error, self.devices.last_clash
        return run


def _penalty(loss: torch.Tensor, result: Pass) -> torch.Tensor:
    slopes = torch.autograd.grad(loss, list(result.inputs.values()), create_graph=True, allow_unused=True)
    return torch.stack([slope.abs().float().square().sum() for slope in slopes if slope is not None]).sum()
