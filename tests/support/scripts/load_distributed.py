"""One of two ranks, which resumes from the folder `out` with torch alone: RANK MODELS.py."""

import runpy
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, models = int(sys.argv[1]), runpy.run_path(sys.argv[2])
distributed.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
model = fully_shard(models["tiny"](), mesh=init_device_mesh("cpu", (2,)))
optimizer = models["optimizer"](model)
state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
dcp.load(state, checkpoint_id="out")
set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

truth = torch.load("truth.pt")
for name, parameter in model.named_parameters():
    assert torch.equal(parameter.full_tensor(), truth["model"][name]), name
    for key, value in truth["moments"].get(name, {}).items():
        held = optimizer.state[parameter][key]
        assert torch.equal(held if key == "step" else held.full_tensor(), value), (name, key)
assert [group["lr"] for group in optimizer.param_groups] == truth["rates"]
distributed.destroy_process_group()
