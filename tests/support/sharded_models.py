"""The tiny model under each way of sharding, and the single-process runs that judge it."""

import warnings
from functools import cache

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckptcompat

from tests.support import cluster

TOKENS = torch.randint(11, (3, 5), generator=torch.Generator().manual_seed(0))


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def tiny(hidden=12):
    """In float64, where the order of a sum hardly matters."""
    return cluster.tiny(hidden=hidden, depth=1).double()


def fsdp(model, over=None, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=over or mesh(4), **options)
    return model


def tp(model, over=None):
    for block in model.blocks:
        parallelize_module(block, over or mesh(4), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def hsdp(model):
    return fsdp(model, mesh(2, 2))


def fsdp_over_tp(model):
    return fsdp(tp(model, mesh(2, 2)["inner"]), mesh(2, 2)["outer"])


LAYOUTS = fsdp, tp, hsdp, fsdp_over_tp


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05, momentum=0.9)


def training(model, optimizer_for=cluster.optimizer_for):
    optimizer = optimizer_for(model)
    return model, optimizer, cluster.scheduler_for(optimizer)


def train(model, optimizer, scheduler, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        model(TOKENS).sin().mean().backward()
        optimizer.step()
        scheduler.step()


def saved(model, optimizer, scheduler):
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }


def load(source, model, optimizer=None, scheduler=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptcompat.MigrationWarning)
        return ckptcompat.load_state_dict(model, source, optimizer=optimizer, scheduler=scheduler, **options)


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def weights(model):
    return {key: whole(value).clone() for key, value in model.state_dict().items()}


def held(model):
    """This rank's own values, which need no gathering."""
    return [(x.to_local() if isinstance(x, DTensor) else x).clone() for x in model.state_dict().values()]


def assert_holds(model, expected, tolerance=0.0):
    torch.testing.assert_close([*weights(model).values()], [*expected.values()], rtol=0, atol=tolerance)
