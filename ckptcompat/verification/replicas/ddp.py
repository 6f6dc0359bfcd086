"""One rank of the check under `DistributedDataParallel`."""

import os
import re
from contextlib import nullcontext
from datetime import timedelta

import torch
from torch import distributed, nn
from torch._C._distributed_c10d import FileStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from ckptcompat.core.text import describe_exception, summarize_keys
from ckptcompat.verification.arguments import ModelInput, mapped, tensors_in
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.closeness import beyond_tolerance
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, non_finite
from ckptcompat.verification.replicas.warnings import unused_parameters
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.verification.simulation import hidden_gpus
from ckptcompat.workers import locations

# A parameter that gets no gradient makes DistributedDataParallel raise only in the step after.
STEPS = 3
_LOST_PEER = re.compile(
    r"connection (closed|reset)|broken pipe|timed out|remote process exited", re.IGNORECASE
)


def check(request: VerifyCall, log: ReportBuilder, rank: int, meeting: str, gpu: int | None) -> None:
    """`meeting` is a file for the ranks to find each other in; under torchrun, a name in its store."""
    log.begin("ddp")
    assert request.ddp is not None
    backend, device = ("gloo", "cpu") if gpu is None else ("nccl", f"cuda:{gpu}")
    try:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        _join(backend, meeting, rank, request.ddp, request.timeout)
    except Exception as error:
        log.undecided(
            "ddp", "ddp-unavailable", ["ddp"], f"rank {rank} could not join: {describe_exception(error)}"
        )
        return
    log.devices.append(device)
    subject = ModelUnderTest(request, log.facts, device)
    try:
        with hidden_gpus() if gpu is None else nullcontext(), subject.running():
            if not _can_train(subject, log):
                return
            _train(subject, log)
        distributed.barrier()
    except MODEL_ERRORS as error:
        if _LOST_PEER.search(str(error)):
            log.undecided(
                "ddp", "rank-lost", ["ddp"], f"rank {rank} lost another rank, which died, hung or raised"
            )
        else:
            message = f"rank {rank} raised {describe_exception(error)}"
            log.failed("ddp", "ddp-error", ["ddp"], message, location=locations.of_error(error))
        return
    place = "the CPU" if gpu is None else "real GPUs"
    who = f"{request.ddp} processes ({backend}, on {place})"
    log.passed("ddp", f"{who} took {STEPS} steps, with the right gradients and equal weights")


def _join(backend: str, meeting: str, rank: int, size: int, seconds: float | None) -> None:
    patience = timedelta(seconds=2 * (seconds or 3600))  # Our own limit comes first, and says more.
    store: Store
    if os.sep in meeting:
        store = FileStore(meeting, size)
    else:
        shared, *_ = next(rendezvous("env://", rank, size, timeout=patience))
        store = PrefixStore(meeting, shared)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)


def _can_train(subject: ModelUnderTest, log: ReportBuilder) -> bool:
    model = subject.build()
    if subject.facts.gradients == "none" or not any(
        parameter.requires_grad for parameter in model.parameters()
    ):
        log.undecided("ddp", "ddp-unavailable", ["ddp"], "the model has nothing to train")
    elif subject.device == "cpu" and any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules()):
        log.undecided(
            "ddp", "gpus-unavailable", ["SyncBatchNorm"], "SyncBatchNorm needs a real GPU for each rank"
        )
    else:
        return True
    return False


def _train(subject: ModelUnderTest, log: ReportBuilder) -> None:
    rank, training = distributed.get_rank(), subject.facts.trains
    alone = subject.fresh(training=training)
    arguments = _share(subject.arguments(alone), subject.request.batch_dim)
    result = subject.forward(alone, arguments, seed=rank)
    result.backward(subject.loss(result), [alone])
    unused = next(unused_parameters(alone), None)
    has_unused = torch.tensor(float(unused is not None), device=subject.device)
    distributed.all_reduce(has_unused)
    if unused:
        log.add("ddp", unused)
    expected = {name: _mean(gradient) for name, gradient in _gradients(alone).items()}

    model = subject.fresh(training=training)
    device_ids = None if subject.device == "cpu" else [torch.cuda.current_device()]
    parallel = nn.parallel.DistributedDataParallel(model, device_ids, find_unused_parameters=bool(has_unused))
    for step in range(STEPS):
        result = subject.forward(parallel, arguments, seed=rank)
        result.backward(subject.loss(result), [model])
        _cut_history(model)
        gradients = _gradients(model)
        if not step and (wrong := beyond_tolerance(gradients, expected, are_gradients=True)):
            message = f"the gradient is not the mean of the ranks' own for {summarize_keys(wrong)}"
            log.failed("ddp", "ddp-mismatch", wrong, message)
        with torch.no_grad():
            for name, gradient in gradients.items():
                model.get_parameter(name).sub_(
                    1e-3 * gradient.clamp(-1, 1) if gradient.is_floating_point() else 0
                )
    apart = [name for name, parameter in model.named_parameters() if not _is_shared(parameter)]
    if broken := non_finite(_gradients(model)):
        message = f"after {STEPS} steps the gradient is not finite for {summarize_keys(broken)}"
        log.failed("ddp", "non-finite-gradient", broken, message)
    elif apart:
        message = f"after {STEPS} steps the ranks hold different values for {summarize_keys(apart)}"
        fix = "Change parameters only through their gradients, or broadcast what forward changes."
        log.failed("ddp", "ranks-diverge", apart, message, fix=fix)


def _share(arguments: ModelInput, dim: int) -> ModelInput:
    """Each rank keeps the size of the batch, as it would in training, and has other rows."""
    rows, rank, size = arguments.rows(dim), distributed.get_rank(), distributed.get_world_size()
    if rows < 3:
        return arguments.take([(row + rank) % rows for row in range(rows)], dim) if rows else arguments
    own = max(rows // size, 2)
    return arguments.take([(rank * own + row % own) % rows for row in range(rows)], dim)


def _cut_history(model: nn.Module) -> None:
    """As a training loop does between steps, for a model that keeps its hidden state."""
    for layer in model.modules():
        for holder in (vars(layer), layer._buffers):
            for key, value in list(holder.items()):
                if key != "_buffers" and any(tensor.grad_fn for _, tensor in tensors_in(value, key)):
                    holder[key] = mapped(
                        value, key, lambda _, tensor: tensor.detach() if tensor.grad_fn else tensor
                    )


def _gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    trainable = ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for name, p in trainable}


def _mean(tensor: torch.Tensor) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total / distributed.get_world_size()


def _is_shared(parameter: torch.Tensor) -> bool:
    """The same answer on every rank."""
    first = parameter.detach().clone(memory_format=torch.contiguous_format)
    distributed.broadcast(first, 0)
    differs = torch.tensor(float(not torch.equal(first, parameter)), device=parameter.device)
    distributed.all_reduce(differs)
    return not differs
