"""Drives torch's own planner and writers for any number of ranks, one after another in this process."""

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp


def save_as_ranks(state, mesh_shape, placements_of, make_writer):
    """`placements_of(key, tensor)` gives a tensor's placements, or None to leave it a plain tensor."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    world = torch.Size(mesh_shape).numel()
    planners, writers, plans = [], [], []
    for rank in range(world):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
        try:
            mesh, own = init_device_mesh("cpu", mesh_shape), dict(state)
            for key, tensor in state.items():
                if placements := placements_of(key, tensor):
                    own[key] = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
            planners.append(planner := dcp.DefaultSavePlanner())
            writers.append(writer := make_writer())
            planner.set_up_planner(own, writer.storage_meta(), rank == 0)
            writer.set_up_storage_writer(rank == 0)
            plans.append(writer.prepare_local_plan(planner.create_local_plan()))
        finally:
            dist.destroy_process_group()
    plans, metadata = planners[0].create_global_plan(plans)
    shares = zip(planners, writers, writers[0].prepare_global_plan(plans), strict=True)
    results = [
        writer.write_data(planner.finish_plan(plan), planner).wait() for planner, writer, plan in shares
    ]
    writers[0].finish(metadata, results)
