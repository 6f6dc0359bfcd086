"""Writes what torchtitan saves: the weights at the root of a distributed checkpoint, beside all else."""

import pickle
from functools import cache, partial

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from tests.support.cluster import optimizer_for, tiny

BESIDE = {"optimizer", "lr_scheduler", "dataloader", "train_state"}


def _warm_up(step, steps):
    return (step + 1) / steps


def training(model=None):
    optimizer = optimizer_for(model := model or tiny())
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_warm_up, steps=10))


def step(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(torch.arange(12).view(4, 3) % 11).square().mean().backward()
    optimizer.step()
    scheduler.step()


@cache  # The pickle holds an address.
def position(rank):
    return pickle.dumps({"sample": 8 + rank, "generator": torch.arange(4, dtype=torch.uint8) + rank})


def save(folder, model, optimizer, scheduler, *, is_recent=False, rank=0, **more):
    """Up to 0.2.0 it saved the scheduler's whole state. Recently it saves only the step."""
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    state = {
        "optimizer": get_optimizer_state_dict(model, optimizer, options=flat),
        "dataloader": {f"dp_rank_{rank}": position(rank), "world_size": 2},
        "lr_scheduler": {"last_epoch": scheduler.last_epoch} if is_recent else scheduler.state_dict(),
        "train_state": {"step": scheduler.last_epoch, "ntokens_seen": 48},
    }
    dcp.save(state | more | model.state_dict(), checkpoint_id=folder)
