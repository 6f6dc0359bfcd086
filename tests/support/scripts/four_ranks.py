"""Has four gloo processes each save their own files, in a folder for each layout, with `truth.pt` in it.

Then one process poses as each of 256 ranks. Run it in the folder to save into.
"""

import multiprocessing
import os
import random
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Each rank would import it for its optimizer.
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.cluster import optimizer_for, scheduler_for, tiny

MANY = 256
# The frozen `position` then has as many elements as each matrix of a block.
SIZE = {"length": 7}


def save(value, folder, name):
    (path := Path(folder, "ranks", name)).parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def keep(folder, truth):
    if dist.get_rank() == 0:
        torch.save(truth, Path(folder, "truth.pt"))


def new_model():
    torch.manual_seed(0)
    return tiny(**SIZE)


def step(model, optimizer):
    """Every rank gets the same batch, so one process alone arrives at the same state."""
    tokens = torch.arange(14).reshape(2, 7) % 11
    torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()


def one_group(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def placements(rank, grid):
    generator, whole, shares = random.Random(0), {}, {}
    torch.manual_seed(0)
    for index in range(60):
        shape = [generator.choice((1, 2, 3, 5, 8)) for _ in range(generator.randint(1, 3))]
        choices = [Replicate(), *map(Shard, range(len(shape)))]
        key, dtype = f"layer.{index}", generator.choice((torch.float32, torch.bfloat16, torch.int64))
        whole[key] = (100 * torch.randn(shape)).to(dtype)
        shares[key] = distribute_tensor(whole[key], grid, generator.choices(choices, k=2))
    save(shares, "placements", f"rank_{rank}/model.pt")
    keep("placements", whole)
    term = DTensor.from_local(torch.ones(2), grid, [Partial(), Replicate()])
    save({"layer.weight": term}, "partial", f"rank_{rank}.pt")


def fsdp2_over_tp(rank, grid):
    model = new_model()
    for block in model.blocks:
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        fully_shard(parallelize_module(block, grid["tp"], plan), mesh=grid["dp"])
    optimizer = optimizer_for(fully_shard(model, mesh=grid["dp"]))
    scheduler = scheduler_for(optimizer)
    for folder in ("earlier", "together"):
        step(model, optimizer)
        scheduler.step()
        state = {"net": model.state_dict(), "opt": optimizer.state_dict(), "sched": scheduler.state_dict()}
        save(state | {"tag": "run", "seed": rank}, folder, f"ckpt-{rank:04}.pt")
        save(state["net"], f"{folder}-apart", f"pytorch_model_fsdp_0_rank{rank}.bin")
        save(state["opt"], f"{folder}-apart", f"optimizer_0_rank{rank}.bin")
    weights = model.state_dict().items()
    keep("together", {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in weights})


def fsdp1(rank, folder, kind, **options):
    inner = new_model()
    units = {inner.position, *inner.blocks}
    model = FSDP(
        inner,
        auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or module in units,
        device_id=torch.device("cpu"),
        **options,
    )
    optimizer = optimizer_for(model) if options["use_orig_params"] else one_group(model)
    step(model, optimizer)
    with FSDP.state_dict_type(model, kind):
        save(model.state_dict(), folder, f"model_rank{rank}.pt")
    save(optimizer.state_dict(), folder, f"optim_rank{rank}.pt")
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        keep(folder, model.state_dict())


def main(rank):
    store = Path("rendezvous").resolve().as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=4, rank=rank)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    placements(rank, grid)
    fsdp2_over_tp(rank, grid)
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": grid}
    fsdp1(rank, "hybrid", StateDictType.SHARDED_STATE_DICT, use_orig_params=True, **hybrid)
    fsdp1(rank, "aligned", StateDictType.LOCAL_STATE_DICT, use_orig_params=True)
    fsdp1(rank, "full", StateDictType.FULL_STATE_DICT, use_orig_params=True)
    fsdp1(rank, "flat-moments", StateDictType.SHARDED_STATE_DICT, use_orig_params=False)
    dist.barrier()


def many():
    whole = {"a.weight": torch.randn(MANY + 44, 3), "b.weight": torch.randn(3, 2 * MANY)}
    for rank in range(MANY):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=MANY)
        mesh = init_device_mesh("cpu", (MANY,))
        cut = enumerate(whole.items())
        shares = {key: distribute_tensor(v, mesh, [Shard(dim)], src_data_rank=None) for dim, (key, v) in cut}
        save(shares, "many", f"rank_{rank}.pt")
        keep("many", whole)
        dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    context = multiprocessing.get_context("spawn" if sys.platform != "linux" else "fork")
    processes = [context.Process(target=main, args=(rank,), daemon=True) for rank in range(4)]
    for process in processes:
        process.start()
    many()
    for process in processes:
        process.join(200)
    sys.exit(any(process.exitcode != 0 for process in processes))
