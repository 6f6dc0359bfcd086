"""The three ways of running a batch that the checks compare: alone, on replicas, and chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel.scatter_gather import gather, scatter_kwargs

from ckptcompat.verification import attributes
from ckptcompat.verification.arguments import ModelInput
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass
from ckptcompat.verification.replicas import sharing
from ckptcompat.verification.simulation.tags import DeviceTag, FakeGpus

Tensors = dict[str, torch.Tensor]


class Probe(nn.Module):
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
    model: nn.Module
    outputs: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)
    # The gradients of a penalty on the inputs' gradients. None unless that was tried.
    second_gradients: Tensors | None = None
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


@dataclass
class ReplicaRuns:
    subject: ModelUnderTest
    indices: list[int]
    arguments: ModelInput = field(default_factory=ModelInput)

    @property
    def dim(self) -> int:
        return self.subject.request.batch_dim

    @property
    def machine(self) -> FakeGpus | None:
        """None on real GPUs."""
        return self.subject.machine

    def fresh(self, training: bool) -> nn.Module:
        model = self.subject.fresh(training=training)
        if self.machine:
            attributes.mark_owners(model)
        return model

    def single_device(self, training: bool, *, twice: bool = False, seed: int = 0) -> RunResult:
        model = self.fresh(training)
        return self._run([model], model, self.subject.device, twice, seed)

    def replicated(self, training: bool, *, twice: bool = False, no_grad: bool = False) -> RunResult:
        probe = Probe(self.fresh(training))
        parallel = nn.DataParallel(probe, self.indices, dim=self.dim)
        with sharing.watching_stacks(probe.model) as stacks:
            run = self._run([probe.model], parallel, "cpu", twice, no_grad=no_grad)
        run.returned, run.stacks = probe.returned, stacks
        if probe.raised:
            run.device, run.error = probe.raised[-1]
        elif run.error and run.phase == "forward" and probe.returned:
            run.phase = "gather"
        return run

    def per_chunk(self, training: bool, *, twice: bool = False, seed: int = 0) -> RunResult:
        """What replicas ought to compute: each chunk through a model of its own, on one device."""
        models, first = [self.fresh(training) for _ in self.indices], self.indices[0]

        def in_turn(*args: Any, **kwargs: Any) -> Any:
            chunks = scatter_kwargs(args, kwargs, [first] * len(models), self.dim)
            return gather(
                [model(*a, **k) for model, a, k in zip(models, *chunks, strict=False)], first, self.dim
            )

        return self._run(models, in_turn, "cpu", twice, seed)

    def _run(
        self,
        models: list[nn.Module],
        call: Callable[..., Any],
        device: str,
        twice: bool,
        seed: int = 0,
        no_grad: bool = False,
    ) -> RunResult:
        run, subject = RunResult(models[0]), self.subject
        if self.machine:
            self.machine.clash = ()
        with subject.unobserved():
            before = attributes.snapshot(run.model)
        try:
            result = Pass.forward(
                call, self.arguments, "none" if no_grad else subject.facts.gradients, device, seed
            )
            run.outputs = {name: output.detach() for name, output in result.outputs.items()}
            with subject.unobserved():
                run.changed = attributes.changed(before, run.model)
            if result.is_differentiable and not no_grad:
                run.phase = "backward"
                loss = subject.loss(result)
                run.gradients = result.backward(loss, models, keep=twice)
                if twice and result.inputs.keys() & run.gradients.keys():
                    run.phase = "double backward"
                    run.second_gradients = result.backward(_penalty(loss, result), models)
        except MODEL_ERRORS as error:
            run.error, run.clash = error, self.machine.clash if self.machine else ()
        return run


def _penalty(loss: torch.Tensor, result: Pass) -> torch.Tensor:
    slopes = torch.autograd.grad(loss, list(result.inputs.values()), create_graph=True, allow_unused=True)
    return torch.stack([slope.abs().float().square().sum() for slope in slopes if slope is not None]).sum()
