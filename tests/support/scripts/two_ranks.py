"""Saves a training state from two gloo processes: `python two_ranks.py RANK`, in the folder to save into."""

import inspect
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed._tensor import DTensor, distribute_tensor, init_device_mesh
from torch.distributed._tensor import Shard as Along

from tests.support import samples


def split(value, mesh):
    """Vectors by rows and matrices by columns. Lengths of 3 and 1 split unevenly."""
    if isinstance(value, dict) and type(value).__name__ != "Counter":
        return {key: split(item, mesh) for key, item in value.items()}
    if isinstance(value, torch.Tensor) and value.dim():
        return distribute_tensor(value, mesh, [Along(value.dim() - 1)])
    return value


def main(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = Path("rendezvous").resolve().as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(0)
    model, optimizer, scheduler = samples.trained()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    state |= {"epoch": 3, "ema": [torch.randn(5, 2).bfloat16(), torch.randn(2, 3, 5)]}
    torch.save(state, f"whole-{rank}.pth")

    mesh = init_device_mesh("cpu", (2,))
    shards = split(state, mesh)
    shards["ema"] = [
        distribute_tensor(tensor, mesh, [Along(axis)]) for axis, tensor in enumerate(state["ema"])
    ]
    assert isinstance(shards["model"]["0.weight"], DTensor)
    dcp.save(shards, checkpoint_id="folder")
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        own = {"same": torch.ones(2), "random": torch.full((2,), rank), "seed": rank, "epoch": 3}
        own |= {f"stage{rank}": torch.full((3,), rank + 0.5)}
        for name, value in (("by-rank", shards), ("unsharded", own)):
            dcp.save(value, checkpoint_id=name, use_collectives=False)

    torch.save(shards["model"], f"dtensor-{rank}.pth")
    local = Shard.from_tensor_and_offsets(torch.ones(2), [2 * rank], rank)
    torch.save({"weight": init_from_local_shards([local], 4)}, f"sharded-tensor-{rank}.pth")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
