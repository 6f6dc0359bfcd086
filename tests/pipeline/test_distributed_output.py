"""`migrate(format="dcp")` against torch's own loader."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError, UsageError, WriteError
from ckptcompat.formats.output.dcp import writer

from tests.support.cluster import FOLDER, optimizer_for, scheduler_for, tiny
from tests.support.helpers import ROOT, assert_same, cli, cli_json, python, quietly, train_step

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WEIGHTS = {"fc.weight": torch.arange(6.0).view(2, 3)}


def write(source, destination="out", **options):
    return ckptcompat.migrate(source, destination, format="dcp", **options)


def read_by_torch(folder="out"):
    dcp_to_torch_save(folder, "by-torch.pth")
    return torch.load("by-torch.pth")


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def run():
    scheduler = scheduler_for(optimizer := optimizer_for(model := tiny()))
    train_step(model, optimizer, torch.randint(11, (4, 3)))
    scheduler.step()
    saved = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    return saved, {name: optimizer.state[p] for name, p in model.named_parameters() if p.requires_grad}


def naming(report):
    return [c.grade for c in report.changes if (c.rule, c.path) == ("write/format", "optimizer")]


@pytest.mark.slow
def test_training_resumes_under_fully_shard(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(writer, "SMALLEST_CHUNK", 30)
    saved, moments = run()
    rates = [group["lr"] for group in saved["optimizer"]["param_groups"]]
    torch.save({"model": saved["model"], "moments": moments, "rates": rates}, "truth.pt")
    assert naming(write(saved, model=tiny())) == ["assumed"]
    script = ROOT / "tests/support/scripts/load_distributed.py"
    ranks = [subprocess.Popen([sys.executable, script, rank, FOLDER / "models.py"]) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 7), max_size=3),
    st.sampled_from(
        [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.float8_e5m2]
    ),
    st.integers(1, 64),
)
def test_any_tensor_in_any_chunks(shape, dtype, smallest):
    tensor = (5 * torch.randn(shape)).to(dtype)
    state = {"a.plain": tensor, "a.tied": tensor, "a.turned": tensor.permute([*range(len(shape))][::-1])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SMALLEST_CHUNK", smallest)
        write(state, overwrite=True)
    assert_same(read_by_torch(), state)
    assert_same(dict(ckptcompat.load("out")), state)


def test_chunks_line_up_with_the_shares_of_ranks():
    weight = torch.randn(1024, 1100)
    report = write({"one.weight": weight, "other.weight": weight})
    listed = dcp.FileSystemReader("out").read_metadata().state_dict_metadata["other.weight"]
    assert [chunk.offsets for chunk in listed.chunks] == [(top, 0) for top in (0, 256, 512, 768)]
    assert sum(map(len, contents().values())) < 1.01 * weight.nbytes
    assert [c.keys for c in report.changes if c.grade == "lossy"] == [("other.weight",)]


def test_other_values_and_what_is_lost():
    kept = {
        "epoch": 3,
        "none": None,
        "pair": (1, torch.ones(2)),
        "runs": [{"loss": 0.5}, [torch.ones(1)], []],
    }
    report = write({"model": torch.nn.Linear(2, 2).state_dict(), **kept, "empty": {}, "by_id": {1: "one"}})
    for state in (read_by_torch(), quietly(ckptcompat.load, "out")):
        del state["model"]
        assert_same(state, kept | {"by_id": {"1": "one"}})
    lost = {key for change in report.changes if change.grade == "lossy" for key in change.keys}
    assert lost == {"model._metadata", "empty", "by_id"}


@pytest.mark.parametrize(
    "root",
    [{"a.b": 1, "a": {"b": 2}}, {1: {"x": 1}, "1": {"y": 1}}, {"w": torch.eye(2).to_sparse()}, [WEIGHTS]],
)
def test_what_it_cannot_hold(root):
    torch.save(root, "in.pth")
    with pytest.raises(IncompatibleError, match="cannot hold"):
        write("in.pth")


def test_saved_names_key_the_optimizer():
    saved, moments = run()
    first, second = saved["optimizer"]["param_groups"]
    names = {id(state["exp_avg"]): name for name, state in moments.items()}
    for group in (first, second):
        group["params"].reverse()
        group["param_names"] = [names[id(saved["optimizer"]["state"][x]["exp_avg"])] for x in group["params"]]
    saved["model"] = {f"module.{key}": value for key, value in saved["model"].items()}
    assert naming(write(saved)) == ["exact"]
    optimizer = read_by_torch()["optimizer"]
    torch.testing.assert_close(optimizer["state"], moments, rtol=0, atol=0)
    assert optimizer["param_groups"][1]["params"] == second["param_names"]


def test_shapes_key_the_optimizer_only_if_they_prove_it():
    for widths, grade, keys in (
        ((3, 4), "exact", {"0.weight", "1.weight"}),
        ((2, 2), "undecided", {"0", "1"}),
    ):
        model = torch.nn.Sequential(torch.nn.Linear(2, widths[0], False), torch.nn.Linear(*widths, False))
        train_step(model, optimizer := torch.optim.Adam(model.parameters()), torch.ones(1, 2))
        saved = {"model": dict(sorted(model.state_dict().items())), "optimizer": optimizer.state_dict()}
        assert naming(write(saved, overwrite=True)) == [grade]
        assert set(read_by_torch()["optimizer"]["state"]) == keys
    assert naming(write({"optimizer": optimizer.state_dict()}, overwrite=True)) == ["undecided"]


def test_it_replaces_only_a_distributed_checkpoint():
    dcp.save({"old": torch.ones(2)}, checkpoint_id="out")
    before = contents()
    with pytest.raises(WriteError, match="already exists"):
        write(WEIGHTS)
    with pytest.raises(UsageError, match="replace the input"):
        write("out", overwrite=True)
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(WriteError, match=r"notes\.txt"):
        write(WEIGHTS, overwrite=True)
    assert contents() == before | {"notes.txt": b"mine"}
    Path("out/notes.txt").unlink()
    write(WEIGHTS, overwrite=True)
    assert len(contents()) == 2
    assert_same(read_by_torch(), WEIGHTS)

    Path("other").mkdir()
    Path("other/.metadata").write_text("of another program")
    for destination in ("other", "other/.metadata"):
        with pytest.raises(WriteError):
            write(WEIGHTS, destination, overwrite=True)
    assert contents("other") == {".metadata": b"of another program"}


def test_damage_at_the_end_of_the_input_leaves_everything_as_it_was():
    torch.save({"fc.weight": torch.zeros(600, 1000)}, "in.pth")
    data = bytearray(Path("in.pth").read_bytes())
    data[2_000_000] = 1
    Path("in.pth").write_bytes(data)
    write(WEIGHTS)
    before = contents()
    for destination in ("out", "new/out"):
        with pytest.raises(UnreadableError, match="CRC"):
            write("in.pth", destination, overwrite=True)
    assert contents() == before
    assert sorted(os.listdir()) == ["in.pth", "out"]  # noqa: PTH208


def test_names_and_options():
    for name in ("a.pth", "b.pth"):
        torch.save(WEIGHTS, name)
    assert write("a.pth", None).destination == "a.migrated.dcp"
    Path("empty").mkdir()
    assert (
        cli_json("migrate", "a.pth", "--format", "dcp", "-o", "empty/", "--dtype", "bf16")["exit_code"] == 0
    )
    assert read_by_torch("empty")["fc.weight"].dtype == torch.bfloat16
    assert cli("migrate", "a.pth", "b.pth", "--format", "dcp", "-o", "all").exit_code == 0
    assert_same(read_by_torch("all/b.dcp"), WEIGHTS)
    conflicts = "-o x.safetensors", "-o x.pth", "-o x.zip", "--in-place", "--max-shard-size 1GB", "--to 1.13"
    for conflict in (*conflicts, "--format zip"):
        assert cli("migrate", "a.pth", "--format", "dcp", *conflict.split()).exit_code == 2, conflict


@pytest.mark.slow
def test_it_imports_no_torch():
    torch.save(run()[0], "in.pth")
    code = "import sys, ckptcompat; ckptcompat.migrate('in.pth', 'out', format='dcp'); print(*sys.modules)"
    assert {"ckptcompat", "torch"} & {*python("-c", code).stdout.split()} == {"ckptcompat"}
