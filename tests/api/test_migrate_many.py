import gzip
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptcompat
from ckptcompat.formats.discovery import checkpoints_below

from fixtures import models
from tests.support.helpers import (
    FIXTURES,
    MAIN,
    assert_computes_as_recorded,
    cli,
    cli_json,
    fixture,
    python,
    reference,
)


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def shards(folder):
    Path(folder).mkdir(parents=True)
    ckptcompat.migrate(models.mlp().state_dict(), f"{folder}/model.safetensors", max_shard_size=100)


@pytest.fixture
def _weights():
    Path("w/deep").mkdir(parents=True)
    shutil.copy(fixture(MAIN), "w/vocoder.pth")
    Path("w/deep/net.pth.gz").write_bytes(gzip.compress(fixture("0.3.1/dp_root").read_bytes()))
    shards("w/big")


def test_what_counts_as_a_checkpoint():
    shards("w/big")
    for name in (
        "w/ranks/.metadata",
        "w/ranks/__0_0.distcp",
        "w/empty.ckpt",
        "w/env/pyvenv.cfg",
        "w/env/a.pth",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    for name in ("w/no_suffix", "w/.hidden.pth"):
        torch.save(models.mlp().state_dict(), name)
    for other in (reference(MAIN), FIXTURES / "models.py"):
        shutil.copy(other, "w")
    Path("w/reader.py").write_text('FIRST_MEMBER = "sys_info"')  # It quotes the mark of a container.
    Path("w/loop").symlink_to(".")
    found = [path.as_posix() for path in checkpoints_below(Path("w"))]
    assert found == ["w/big/model.safetensors.index.json", "w/empty.ckpt", "w/no_suffix", "w/ranks"]


@pytest.mark.usefixtures("_weights")
def test_a_folder_keeps_its_layout_and_one_bad_file_stops_nothing():
    Path("w/bad.pt").write_text("version https://git-lfs")
    document = cli_json("migrate", "w", "-o", "out")
    assert (document["exit_code"], [item["source"] for item in document["refusals"]]) == (3, ["w/bad.pt"])
    assert listing("out") == ["big/model.safetensors", "deep/net.pth", "vocoder.pth"]
    net = models.conv_net()
    net.load_state_dict(torch.load("out/deep/net.pth", weights_only=True))
    assert_computes_as_recorded(net, "0.3.1/dp_root")
    models.mlp().load_state_dict(load_file("out/big/model.safetensors"))
    assert len(cli_json("migrate", "w", "-o", "out")["refusals"]) == 4
    assert cli("migrate", "out", "--check").exit_code == 0


@pytest.mark.usefixtures("_weights")
@pytest.mark.parametrize("output", [(), ("-o", "w/new")])
def test_a_second_run_does_not_take_its_outputs_for_inputs(output):
    assert "module-prefix" in cli("migrate", "w", *output).stdout
    first = listing("w")
    assert cli("migrate", "w", *output, "--force").exit_code == 0
    assert listing("w") == first


@pytest.mark.usefixtures("_weights")
def test_nothing_is_written_by_a_check_or_over_an_input_or_twice():
    shutil.copy(fixture(MAIN), "w/deep/vocoder.pth")
    before = listing(".")
    assert cli("migrate", "w", "--check", "-o", "out").exit_code == 1
    assert "replace the input" in cli("migrate", "w", "-o", "w", "--force").stderr
    assert "would both become" in cli("migrate", "w/vocoder.pth", "w/deep/vocoder.pth", "-o", "out").stderr
    assert cli("migrate", "w", "--skip-rule", "none").stderr.count("no rule") == 1
    assert (listing("."), Path("out").exists()) == (before, False)


def test_a_folder_that_is_one_checkpoint_stays_one():
    shards("big")
    torch.save({"step": torch.ones(1)}, "big/optimizer.pt")
    Path("lone").mkdir()
    save_file({"w": torch.ones(1)}, "lone/weights.safetensors")
    for name in ("big", "lone"):
        assert cli_json("migrate", name)["destination"] == f"{name}.migrated.safetensors"
    assert cli("migrate", "lone", "-o", "out/").exit_code == 0
    assert listing("out") == ["weights.safetensors"]


@pytest.mark.usefixtures("_weights")
def test_it_imports_no_torch():
    script = (
        "import sys, ckptcompat; print(ckptcompat.migrate_all('w', 'out').exit_code, 'torch' in sys.modules)"
    )
    assert python("-c", script).stdout == "0 False\n"


def test_in_place_keeps_backups_and_leaves_them_alone():
    Path("w").mkdir()
    for name in "ab":
        shutil.copy(fixture(MAIN), f"w/{name}.pth")
    for _ in range(2):
        assert cli("migrate", "w", "--in-place").exit_code == 0
        assert listing("w") == ["a.pth", "a.pth.bak", "b.pth", "b.pth.bak"]
    assert Path("w/b.pth.bak").read_bytes() == fixture(MAIN).read_bytes()
    assert "state_dict" in torch.load("w/b.pth", weights_only=True)


@pytest.mark.parametrize(
    ("call", "name"),
    [("migrate", "progress"), ("migrate_all", "progress"), ("inspect", "progress"), ("load", "on_report")],
)
def test_a_callback_that_cannot_be_called_is_refused_before_any_work(call, name):
    torch.save(models.mlp().state_dict(), "a.pth")
    with pytest.raises(ckptcompat.UsageError, match=f"{name}= takes a function"):
        getattr(ckptcompat, call)("a.pth", **{name: True})
    assert not Path("a.migrated.pth").exists()
