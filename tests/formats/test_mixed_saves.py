"""Folders that mix saves or lack parts, and files that are one part of a model."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import Shard

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UnreadableError

from tests.formats.test_deepspeed import WRITER, edit, random_groups, written
from tests.formats.test_training_folders import resumed
from tests.support import cluster
from tests.support.cluster import assert_moments, assert_weights, copied, source, tiny
from tests.support.simulated_ranks import save_as_ranks

pytestmark = pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning", "ignore:torch.distributed is")


def said(folder, rule, **options):
    changes = ckptcompat.migrate(folder, "out", dry_run=True, **options).changes
    return " ".join(change.message for change in changes if change.rule == rule)


def doubts(folder):
    optimizer = cluster.optimizer_for(model := tiny())
    changes = ckptcompat.load_state_dict(model, folder, optimizer=optimizer).migration.changes
    return " ".join(change.message for change in changes if change.rule == "read/steps")


def set_trainer_step(folder, step):
    path = folder / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"global_step": step}))


@pytest.mark.parametrize(
    "case", [*cluster.cases("trainer-*"), *cluster.cases("accelerate-*"), *cluster.cases("deepspeed-zero2*")]
)
def test_a_sound_folder_raises_no_doubt(case):
    assert not doubts(source(case))


@pytest.mark.parametrize("case", ["trainer-w2", "trainer-zero2-w2", "trainer-zero3-w3"])
def test_trainers_state_of_another_step(case):
    set_trainer_step(folder := copied(case, "."), 500)
    assert "trainer_state.json is at" in doubts(folder)


def test_steps_that_a_scaler_skipped_are_no_sign_unless_the_scheduler_took_them():
    set_trainer_step(folder := copied("trainer-w2", "."), 5)
    assert not doubts(folder)
    edit(folder / "scheduler.pt", lambda saved: saved.update(last_epoch=5))
    assert "the optimizer has taken 2 steps" in doubts(folder)


def test_a_scheduler_of_another_step():
    edit((folder := copied("accelerate-w2", ".")) / "scheduler.bin", lambda x: x.update(_last_lr=[0.5, 0.5]))
    assert "its scheduler last set 0.5" in doubts(folder)


def test_all_model_files_of_another_step():
    (old, _), (new, _) = written("old", step=10), written("new", step=20)
    assert not said("new", "read/steps")
    for path in old.glob("*model_states.pt"):
        shutil.copy(path, new)
    assert "taken 20 steps, and DeepSpeed's model file 10" in said("new", "read/steps")


def test_an_export_beside_latest_may_be_older():
    written()
    torch.save(tiny().state_dict(), "run/pytorch_model.bin")
    assert "may be older than DeepSpeed's save global_step2" in said("run", "read/ranks")


def test_a_stale_file_of_a_distributed_checkpoint():

    def save(folder, steps):
        state = {f"p{i}": {"step": torch.tensor(float(x))} for i, x in enumerate(steps)}
        saved = {"w": torch.randn(6, 2), "optimizer": {"state": state}}
        save_as_ranks(
            saved, (3,), lambda key, _: key == "w" and [Shard(0)], lambda: dcp.FileSystemWriter(folder)
        )

    save("old", [2] * 12), save("new", [4] * 12), save("uneven", [4, 3, 4, 4] * 3)
    assert ckptcompat.load("uneven")["optimizer"]["state"]["p1"]["step"] == 3
    shutil.copy("old/__1_0.distcp", "new")
    with pytest.raises(UnreadableError, match=r"rank 1 does not belong.*step is 2, and not 4"):
        ckptcompat.load("new")


@pytest.mark.parametrize("names", [("model", "optim"), ("pytorch_model_fsdp_0", "optimizer_0")])
def test_subfolders_for_the_weights_and_the_optimizer(names):
    weights, state = get_state_dict(*resumed(source(case := "accelerate-w2")))
    for name, saved in zip(names, (weights, state), strict=True):
        dcp.save(saved, checkpoint_id=f"run/{name}", no_dist=True)
    shutil.copy(source(case) / "scheduler.bin", "run/scheduler.pt")
    assert list(ckptcompat.load("run")) == ["model", "optimizer", "scheduler"]
    model, optimizer = resumed("run")
    assert_weights(model.state_dict(), case)
    assert_moments(model, optimizer, case)


def test_accelerates_full_fsdp_state_without_random_states():
    folder = copied(case := "accelerate-w2", ".")
    torch.save(ckptcompat.load(folder), folder / "pytorch_model_fsdp.bin")
    (folder / "model.safetensors").unlink(), (folder / "random_states_0.pkl").unlink()
    assert_moments(*resumed(folder), case)


@pytest.mark.parametrize("beside", [None, "scheduler.bin", "optimizer.bin"])
def test_a_stray_file_does_not_stand_for_the_subfolders(beside):
    dcp.save(tiny().state_dict(), checkpoint_id="run/model_and_optim", no_dist=True)
    if beside:
        shutil.copy(source("accelerate-w2") / beside, "run")
    with pytest.raises(UnreadableError, match="subfolders hold checkpoints: model_and_optim"):
        ckptcompat.load("run")
    for path in Path("run").glob("*.bin"):
        path.unlink()
    torch.save({"w": torch.ones(2)}, "run/best.pt")
    assert list(ckptcompat.load("run")) == ["w"]


def test_a_folder_that_lost_its_weights():
    ((folder := copied("trainer-w2", ".")) / "model.safetensors").unlink()
    with pytest.raises(UnreadableError, match="training state of a run, but not its weights"):
        ckptcompat.load(folder)


def test_a_distributed_output_has_the_whole_folder():
    ckptcompat.migrate(source(case := "trainer-w2"), "out", format="dcp", model=tiny())
    assert_moments(*resumed("out"), case)


def test_a_scheduler_that_one_rank_saved_for_all():
    folder = copied("fsdp2-ranks-w3", ".")
    scheduler = ckptcompat.load(folder)["scheduler"]
    for path in folder.glob("extra*"):
        path.unlink()
    torch.save(scheduler, folder / "scheduler.pt")
    assert ckptcompat.load(folder)["scheduler"] == scheduler


def test_the_advice_for_a_damaged_optimizer_file_gives_the_weights():
    folder = copied(case := "fsdp2-ranks-w3", ".")
    (path := next(folder.glob("optim*rank_1*"))).write_bytes(path.read_bytes()[:500])
    with pytest.raises(UnreadableError, match=r"weights alone, copy model_world_size_3_rank_0\.pt"):
        ckptcompat.load(folder)
    shutil.copytree(folder, "alone", ignore=shutil.ignore_patterns("optim*", "extra*"))
    assert_weights(ckptcompat.load("alone")["model"], case)


@pytest.mark.parametrize(
    ("name", "others", "kind"),
    [
        ("layer_00-model_states.pt", None, "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", None, "expert"),
        ("mp_rank_00_model_states.pt", {"num_experts": [4]}, "expert"),
        ("mp_rank_00_model_states.pt", {"module": None, "bias": torch.ones(1)}, "pipeline"),
    ],
)
def test_one_part_of_a_model_is_flagged_under_any_name(name, others, kind):
    weights = torch.nn.Linear(2, 2).state_dict()
    torch.save({"module": weights, "mp_world_size": 1} | others if others else weights, name)
    for path in (name, shutil.copy(name, "renamed.pt")):
        assert f"{kind} parallelism" in said(path, "read/piece")


@pytest.mark.parametrize("empty", [[], [torch.nn.Parameter(torch.ones(1), requires_grad=False)]])
def test_a_live_group_that_deepspeed_dropped(empty):
    optimizer = cluster.optimizer_for(model := tiny())
    optimizer.add_param_group({"params": empty, "lr": 0.25})
    optimizer.param_groups.insert(1, optimizer.param_groups.pop())
    ckptcompat.load_state_dict(model, source(case := "deepspeed-zero2-bf16-w3"), optimizer=optimizer)
    assert_moments(model, optimizer, case)
    assert optimizer.param_groups[1]["lr"] == 0.25


@pytest.mark.parametrize(
    ("params", "right", "wrong"), [({}, "AdamW", "Adam"), ({"adam_w_mode": False}, "Adam", "AdamW")]
)
def test_the_configuration_says_which_adam_a_fused_one_was(params, right, wrong):
    def as_fused(saved):
        for group in saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]:
            group.update(bias_correction=True, weight_decay=0.1)

    def load(kind):
        model = torch.nn.ModuleDict({"g0": torch.nn.ParameterDict({"p0": torch.zeros(4, 3)})})
        ckptcompat.load_state_dict(model, "run", optimizer=getattr(torch.optim, kind)(model.parameters()))

    tag = WRITER["write"]("run", random_groups([[(4, 3)]]), 2, 2, torch.float32)
    for path in tag.glob("*optim_states.pt"):
        edit(path, as_fused)
    config = {"optimizer": {"type": "Adam", "params": params}}
    edit(tag / "mp_rank_00_model_states.pt", lambda saved: saved.update(ds_config=config))
    with warnings.catch_warnings(action="error", category=MigrationWarning):
        load(right)
    with pytest.raises(IncompatibleError, match="decoupled"):
        load(wrong)
