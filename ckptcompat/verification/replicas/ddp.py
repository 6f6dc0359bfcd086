"""One rank of the check under `DistributedDataParallel`."""

import os
import re
from contextlib import ExitStack
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed, nn
from torch._C._distributed_c10d import FileStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.arguments import ModelInput, mapped, tensors_in
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.closeness import beyond_tolerance
from ckptcompat.verification.devices import DeviceSet, exhausted_gpu, hidden_gpus, real_gpus
from ckptcompat.verification.gpus import troubles
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.out_of_memory import memory_error
from ckptcompat.verification.passes import MODEL_ERRORS, non_finite, raised
from ckptcompat.verification.replicas.warnings import unused_parameters
from ckptcompat.verification.report_builder import ReportBuilder

# A parameter that gets no gradient makes DistributedDataParallel raise only in the step after.
STEPS = 3
# What gloo's and NCCL's errors say when another rank has gone.
_LOST_PEER = re.compile(r"connection (closed|reset)|broken pipe|timed out|remote process exited", re.I)
# What NCCL says of a collective that was called wrongly, as by the model.
_MISUSE = re.compile(r"invalid (usage|argument)")


def check(call: VerifyCall, report: ReportBuilder, rank: int, meeting: str, gpu: int | None) -> None:
    """Train as one rank. `meeting` is a file to find the others in; under torchrun, a name in its store."""
    report.begin("ddp")
    assert call.ddp is not None
    backend = "nccl" if gpu is not None and distributed.is_nccl_available() else "gloo"
    with ExitStack() as stack:
        try:
            devices = stack.enter_context(hidden_gpus() if gpu is None else real_gpus([gpu]))
            _join(backend, meeting, rank, call.ddp, call.timeout)
            _greet(devices.first)
        except Exception as error:
            _give_up(report, troubles.no_connection(backend, rank, error))
        report.devices.append(devices.first)
        report.begin("ddp")  # The runner learns that from here on a hang may be the model's.
        tested = ModelUnderTest(call, report.traits, devices)
        try:
            with tested.running():
                if not _can_train(tested, report):
                    return
                _train(tested, report)
            distributed.barrier()
        except MODEL_ERRORS as error:
            if not _LOST_PEER.search(str(error)):
                _give_up(report, _explain(error, backend, rank, devices))
            message = f"rank {rank} lost another rank, which died, hung or raised"
            report.undecided("ddp", "rank-lost", ["ddp"], message)
            return
    where = "the CPU" if gpu is None else "real GPUs"
    who = f"{call.ddp} processes ({backend}, on {where})"
    report.passed("ddp", f"{who} took {STEPS} steps, with the right gradients and equal weights")


def _explain(error: BaseException, backend: str, rank: int, devices: DeviceSet) -> Finding:
    cause = error.__cause__ if isinstance(error, CheckpointError) and error.__cause__ else error
    if memory_error(error) or exhausted_gpu(devices.indices):
        return troubles.out_of_memory(f"rank {rank} on {devices.first}")
    if isinstance(cause, distributed.DistError) and not _MISUSE.search(str(cause)):
        return troubles.no_connection(backend, rank, cause)
    return raised(f"rank {rank}", error, "ddp-error", "ddp")


def _give_up(report: ReportBuilder, finding: Finding) -> NoReturn:
    """Hand in the report and end the job, which stops the other ranks. NCCL would let them wait for ever."""
    report.add("ddp", finding)
    report.has_given_up = True
    report.begin("ddp")
    raise SystemExit(1)


def _join(backend: str, meeting: str, rank: int, size: int, seconds: float | None) -> None:
    patience = timedelta(seconds=2 * (seconds or 3600))  # Our own limit comes first, and says more.
    store: Store
    if os.sep in meeting:
        store = FileStore(meeting, size)
    else:
        shared, *_ = next(rendezvous("env://", rank, size, timeout=patience))
        store = PrefixStore(meeting, shared)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)


def _greet(device: str) -> None:
    """NCCL connects the ranks only at their first collective, so make one before the model's code runs."""
    present = torch.ones(1, device=device)
    distributed.all_reduce(present)
    if present.item() != distributed.get_world_size():
        raise RuntimeError("a sum over the ranks came out wrong")


def _can_train(tested: ModelUnderTest, report: ReportBuilder) -> bool:
    model = tested.build()
    if tested.traits.gradients == "none" or not any(p.requires_grad for p in model.parameters()):
        report.undecided("ddp", "ddp-unavailable", ["ddp"], "the model has nothing to train")
    elif not tested.devices.indices and any(isinstance(m, nn.SyncBatchNorm) for m in model.modules()):
        message = "SyncBatchNorm needs a real GPU for each rank"
        report.undecided("ddp", "gpus-unavailable", ["SyncBatchNorm"], message)
    else:
        return True
    return False


def _train(tested: ModelUnderTest, report: ReportBuilder) -> None:
    rank, training = distributed.get_rank(), tested.traits.trains
    alone = tested.fresh(training=training)
    arguments = _share(tested.arguments(alone), tested.call.batch_dim)
    result = tested.forward(alone, arguments, seed=rank)
    result.backward(tested.loss(result), [alone])
    unused = next(unused_parameters(alone), None)
    has_unused = torch.tensor(float(unused is not None), device=tested.devices.first)
    distributed.all_reduce(has_unused)
    if unused:
        report.add("ddp", unused)
    expected = {name: _mean(gradient) for name, gradient in _gradients(alone).items()}
    del alone, result  # So that the GPU does not hold two models.

    model = tested.fresh(training=training)
    device_ids = [torch.cuda.current_device()] if tested.devices.indices else None
    parallel = nn.parallel.DistributedDataParallel(model, device_ids, find_unused_parameters=bool(has_unused))
    for step in range(STEPS):
        result = tested.forward(parallel, arguments, seed=rank)
        result.backward(tested.loss(result), [model])
        _cut_history(model)
        gradients = _gradients(model)
        if not step and (wrong := beyond_tolerance(gradients, expected, are_gradients=True)):
            message = f"the gradient is not the mean of the ranks' own for {summarize_keys(wrong)}"
            report.failed("ddp", "ddp-mismatch", wrong, message)
        with torch.no_grad():
            for name, gradient in gradients.items():
                update = 1e-3 * gradient.clamp(-1, 1) if gradient.is_floating_point() else 0
                model.get_parameter(name).sub_(update)
    apart = [name for name, parameter in model.named_parameters() if not _is_shared(parameter)]
    if broken := non_finite(_gradients(model)):
        message = f"after {STEPS} steps the gradient is not finite for {summarize_keys(broken)}"
        report.failed("ddp", "non-finite-gradient", broken, message)
    elif apart:
        message = f"after {STEPS} steps the ranks hold different values for {summarize_keys(apart)}"
        fix = "Change parameters only through their gradients, or broadcast what forward changes."
        report.failed("ddp", "ranks-diverge", apart, message, fix=fix)


def _share(arguments: ModelInput, dim: int) -> ModelInput:
    """This rank's batch: as long as the whole, as it would be in training, and with rows of its own."""
    rows, rank, size = arguments.rows(dim), distributed.get_rank(), distributed.get_world_size()
    if rows < 3:
        return arguments.take([(row + rank) % rows for row in range(rows)], dim) if rows else arguments
    own = max(rows // size, 2)
    return arguments.take([(rank * own + row % own) % rows for row in range(rows)], dim)


def _cut_history(model: nn.Module) -> None:
    """Detach the hidden state that a model keeps, as a training loop does between steps."""
    for layer in model.modules():
        for holder in (vars(layer), layer._buffers):
            for key, value in list(holder.items()):
                if key != "_buffers" and any(tensor.grad_fn for _, tensor in tensors_in(value, key)):
                    holder[key] = mapped(value, key, lambda _, t: t.detach() if t.grad_fn else t)


def _gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    trainable = ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for name, p in trainable}


def _mean(tensor: torch.Tensor) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total / distributed.get_world_size()


def _is_shared(parameter: torch.Tensor) -> bool:
    """Whether all ranks hold the same values. Every rank gets the same answer."""
    first = parameter.detach().clone(memory_format=torch.contiguous_format)
    distributed.broadcast(first, 0)
    differs = torch.tensor(float(not torch.equal(first, parameter)), device=parameter.device)
    distributed.all_reduce(differs)
    return not differs
