"""Folders of Trainer and Accelerate, against what the live run held."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckptcompat
from ckptcompat import MigrationWarning, UnreadableError

from tests.support import cluster
from tests.support.cluster import assert_moments, assert_weights, copied, source, tiny, truth

FOLDERS = [*cluster.cases("trainer-*"), *cluster.cases("accelerate-*")]
WITH_WEIGHTS = [case for case in FOLDERS if (source(case) / "model.safetensors").exists()]


def resumed(folder, **options):
    optimizer = cluster.optimizer_for(model := tiny())
    with warnings.catch_warnings(action="ignore", category=MigrationWarning):
        ckptcompat.load_state_dict(model, folder, optimizer=optimizer, **options)
    return model, optimizer


@pytest.mark.parametrize("case", FOLDERS)
def test_the_optimizer_is_found_beside_the_weights(case):
    model, optimizer = resumed(source(case))
    assert_weights(model.state_dict(), case)
    assert_moments(model, optimizer, case)


@pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning")
@pytest.mark.parametrize("case", FOLDERS)
def test_so_is_the_scheduler(case):
    optimizer = cluster.optimizer_for(model := tiny())
    scheduler = cluster.scheduler_for(optimizer)
    if case.startswith("trainer"):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    ckptcompat.load_state_dict(
        model,
        source(case),
        optimizer=optimizer,
        scheduler=scheduler,
        select="" if case in WITH_WEIGHTS else None,
    )
    saved = torch.load(next(source(case).glob("scheduler.*")), weights_only=True)
    assert scheduler.last_epoch == saved["last_epoch"] > 0


@pytest.mark.parametrize("case", WITH_WEIGHTS)
def test_load_gives_the_weights_alone_and_migrate_names_the_rest(case):
    stored = load_file(source(case) / "model.safetensors")
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(dict(ckptcompat.load(source(case))), stored, rtol=0, atol=0)
    report = ckptcompat.migrate(source(case), "out.safetensors")
    (left,) = (change.keys for change in report.changes if change.rule == "read/left-out")
    assert set(left) == {path.name for path in source(case).iterdir()} - {
        "model.safetensors",
        "config.json",
        "latest",
    }


@pytest.mark.parametrize("case", FOLDERS)
def test_inspect_lists_the_training_state(case):
    report = ckptcompat.inspect(source(case), check_data=True)
    assert {part.kind for part in report.parts} == {"state dict", "optimizer", "scheduler"}
    assert (report.layout is not None) == ("zero" in case)
    assert report.exit_code == 0


def test_verify_takes_a_step():
    spec, inputs = f"{cluster.FOLDER}/models.py:tiny", (torch.zeros(4, 3, dtype=torch.int64),)
    report = ckptcompat.verify(spec, source("trainer-w2"), inputs=inputs, devices="cpu")
    assert [check.status for check in report.checks if check.name == "resume"] == ["passed"]


def test_gathered_weights_in_half_precision_are_called_rounded():
    path = (folder := copied(case := "trainer-zero3-gathered-w2", ".")) / "model.safetensors"
    save_file({k: v.bfloat16() if v.is_floating_point() else v for k, v in load_file(path).items()}, "half")
    shutil.move("half", path)
    with pytest.warns(MigrationWarning, match="rounded copy.*Name copy/global_step2"):
        ckptcompat.load_state_dict(tiny(), folder)
    assert_weights(resumed(folder)[0].state_dict(), case)


def test_placeholders_at_the_top_give_way_to_the_masters():
    folder = copied(case := "trainer-zero3-w3", ".")
    shutil.copy(source("deepspeed-placeholders-w2") / "pytorch_model.bin", folder)
    assert_weights(ckptcompat.load(folder)["model"], case)


def test_the_weights_outlive_a_damaged_training_state():
    folder = copied(case := "trainer-zero2-w2", ".")
    next(folder.rglob("*rank_1*optim*")).unlink()
    assert torch.equal(ckptcompat.load(folder)["gate.weight"], truth(case)["model"]["gate.weight"])
    report = ckptcompat.inspect(folder)
    assert (report.exit_code, report.layout.missing_ranks) == (0, (1,))
    assert [finding.kind for finding in report.findings] == ["unreadable-training-state"]
    with pytest.raises(UnreadableError, match="rank 1"):
        resumed(folder)
    shutil.rmtree(folder / "global_step2")
    assert "gate.weight" in ckptcompat.load(folder)


def test_the_two_distributed_checkpoints_of_accelerates_fsdp():
    weights, state = get_state_dict(*resumed(source(case := "accelerate-w2")))
    dcp.save({"model": weights}, checkpoint_id="run/pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": state}, checkpoint_id="run/optimizer_0", no_dist=True)
    for name in ("random_states_0.pkl", "scheduler.bin"):
        shutil.copy(source(case) / name, "run")
    assert list(ckptcompat.load("run")) == ["model", "optimizer", "scheduler"]
    model, optimizer = resumed("run")
    assert_weights(model.state_dict(), case)
    assert_moments(model, optimizer, case)


def test_the_second_of_accelerates_models():
    folder = copied("accelerate-w2", ".")
    trained = torch.nn.Linear(2, 3)
    trained(torch.ones(2)).sum().backward()
    (saved := torch.optim.SGD(trained.parameters(), 0.1, momentum=0.9)).step()
    save_file(trained.state_dict(), folder / "model_1.safetensors")
    torch.save(saved.state_dict(), folder / "optimizer_1.bin")
    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 3)).parameters(), 0.5, momentum=0.9)
    ckptcompat.load_state_dict(model, folder, optimizer=optimizer)
    assert torch.equal(model.weight, trained.weight)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved.state_dict()["state"])


def test_a_file_beside_the_weights_stays_inside_the_folder():
    (path := copied("trainer-w2", ".") / "optimizer.pt").rename("outside.pt")
    path.symlink_to(Path("outside.pt").resolve())
    with pytest.raises(UnreadableError, match="outside the folder"):
        resumed("copy")
