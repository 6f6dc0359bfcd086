"""Files that real ranks each saved, against what the run held."""

import os
import pickletools
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError
from ckptcompat.core.errors import JoinError
from ckptcompat.core.reports import Layout
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.discovery import checkpoints_below, is_one_checkpoint
from ckptcompat.formats.reading import read_checkpoint

from tests.support import cluster
from tests.support.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning")
JOINED = [case for case in cluster.cases("*-ranks-*") if "local" not in case and "redundancy" not in case]


def loaded(source, **options):
    reports = []
    return ckptcompat.load(source, on_report=reports.append, **options), reports[0].changes


def keys_of(changes, rule):
    return [key for change in changes if change.rule == rule for key in change.keys or [""]]


def assert_equal(state, expected):
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert state[key].dtype == value.dtype
        assert torch.equal(state[key], value), key


def refused(source, match):
    with pytest.raises(JoinError, match=match) as caught:
        ckptcompat.load(source)
    assert caught.value.layout is not None
    return caught.value.layout


def rewrite(path, edit, stem=None):
    """Change the pickle of a file, or the name that torch recorded in it."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            folder, _, record = name.partition("/")
            archive.writestr(f"{stem or folder}/{record}", edit(data) if record == "data.pkl" else data)


@pytest.mark.parametrize("case", JOINED)
def test_stock_torch_resumes_from_the_joined_file(case):
    model = cluster.tiny()
    optimizer = cluster.optimizer_for(model)
    report = ckptcompat.migrate(cluster.source(case), "out.pth", model=model)
    state = torch.load("out.pth", weights_only=True)
    assert list(state) == ["model", "optimizer", "scheduler"]
    assert report.container == "ranks"
    assert keys_of(report.changes, "read/join")
    cluster.assert_weights(state["model"], case)
    optimizer.load_state_dict(state["optimizer"])
    cluster.assert_moments(model, optimizer, case)


def test_ties_stay_and_buffers_that_differ_are_named():
    state, changes = loaded(cluster.source("fsdp2-ranks-w3"))
    assert state["model"]["head.weight"].data_ptr() == state["model"]["embed.weight"].data_ptr()
    assert keys_of(changes, "read/ranks") == ["model.norm.running_mean", "model.norm.running_var"]


def test_a_live_optimizer_settles_the_shapes_of_flat_moments():
    case, model = "fsdp1-sharded-ranks-w3", cluster.tiny()
    assert "optimizer.state" in keys_of(loaded(cluster.source(case))[1], "read/ranks")
    optimizer = cluster.optimizer_for(model)
    report = ckptcompat.load_state_dict(model, cluster.source(case), optimizer=optimizer)
    assert "optimizer.state" not in keys_of(report.migration.changes, "read/ranks")
    cluster.assert_moments(model, optimizer, case)


def test_flat_parameters_and_their_moments_are_cut_up_by_the_model():
    case, model = "fsdp1-local-ranks-w3", cluster.tiny()
    with pytest.raises(IncompatibleError, match="Give the model"):
        ckptcompat.load(cluster.source(case))
    with pytest.raises(IncompatibleError, match="has 82 elements"):
        ckptcompat.load_state_dict(cluster.tiny(hidden=8), cluster.source(case))
    ckptcompat.migrate(cluster.source(case), "out.pth", model=model)
    state = torch.load("out.pth", weights_only=True)
    cluster.assert_weights(state["model"], case)
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    optimizer.load_state_dict(state["optimizer"])
    cluster.assert_moments(model, optimizer, case)
    assert len({id(each["step"]) for each in optimizer.state.values()}) == len(optimizer.state)


def test_the_states_of_zero_redundancy_are_not_passed_off_as_the_optimizer():
    case = "zero-redundancy-ranks-w2"
    state, changes = loaded(cluster.source(case))
    cluster.assert_weights(state["model"], case)
    assert "optimizer" not in state
    assert keys_of(changes, "read/left-out") == ["optimizer"]
    assert keys_of(loaded(cluster.source(case) / "rank_1.pt")[1], "read/piece")
    assert keys_of(loaded(shutil.copy(cluster.source(case) / "rank_0.pt", "."))[1], "read/piece")


def test_one_file_is_joined_or_flagged_and_torch_load_gets_no_whole():
    folder = cluster.source(case := "fsdp1-sharded-ranks-w3")
    file = folder / "model_world_size_3_rank_1.pt"
    cluster.assert_weights(ckptcompat.load(file)["model"], case)
    assert keys_of(loaded(folder / "optim_world_size_3_rank_1.pt")[1], "read/piece")
    with pytest.raises(UnreadableError, match="one rank's shard"):
        ckptcompat.torch_load(file)
    with ckptcompat.patch_torch(), pytest.raises(UnreadableError, match="one rank's shard"):
        torch.load(file)
    with file.open("rb") as stream, pytest.raises(UnreadableError, match="one rank's shard"):
        ckptcompat.load(stream)
    assert refused(shutil.copy(file, "."), "one rank's shard").missing_ranks == (0, 2)


@pytest.mark.parametrize("role", ["model", "optim", "extra_state"])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_missing_rank_is_refused(role, rank):
    (cluster.copied("fsdp2-ranks-w3", ".") / f"{role}_world_size_3_rank_{rank}.pt").unlink()
    assert refused("copy", f"rank {rank}") == Layout("DTensors saved by each rank", 3, (rank,))


@pytest.mark.parametrize("case", ["fsdp2-ranks-w3", "fsdp1-sharded-ranks-w3", "tp-ranks-w3-torch2.6"])
@pytest.mark.parametrize("role", ["model", "optim"])
def test_a_rank_in_the_place_of_another_is_refused(case, role):
    *_, one, file = sorted(cluster.copied(case, ".").glob(f"{role}*"))
    shutil.copy(one, file)
    refused("copy", "for rank 2 does not belong")
    if role == "model":  # The shares tell too.
        rewrite(file, lambda data: data, stem="archive")
        refused("copy", "for rank 2 does not belong.*written by rank 1")


def test_slices_whose_files_do_not_prove_their_rank_are_flagged():
    for file in cluster.copied("fsdp1-sharded-ranks-w3", ".").glob("optim*"):
        rewrite(file, lambda data: data, stem="archive")
    assert "optimizer" in keys_of(loaded("copy")[1], "read/ranks")


@pytest.mark.parametrize("rank", [0, 1])
def test_stale_slices_and_schedulers_are_refused(rank):
    folder = cluster.copied("fsdp1-sharded-ranks-w3", ".")
    extra = torch.load(file := folder / f"extra_state_world_size_3_rank_{rank}.pt")
    extra["lr_scheduler"]["last_epoch"] -= 1
    torch.save(extra, file)
    refused(folder, f"for rank {rank} .*scheduler.last_epoch")
    optimizer = torch.load(file := folder / f"optim_world_size_3_rank_{rank}.pt")
    for state in optimizer["state"].values():
        state["step"] -= 1
    torch.save(optimizer, file)
    refused(folder, f"for rank {rank} .*optimizer is at another step")


def test_a_replica_that_differs_is_refused():
    file = cluster.copied("hsdp-ranks-w4", ".") / "model_world_size_4_rank_2.pt"
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, bytes(len(data)) if name.endswith("/data/0") else data)
    refused("copy", "for rank 2 .*embed.weight is not as its replica")


def test_the_old_name_of_the_dtensor_module_is_read():
    def respelled(data):
        assert any(x == "torch.distributed.tensor DTensor" for _, x, _ in pickletools.genops(data))
        return data.replace(b"distributed.tensor\nDTensor", b"distributed._tensor.api\nDTensor").replace(
            b"distributed.tensor.", b"distributed._tensor."
        )

    for file in cluster.copied(case := "tp-ranks-w3-torch2.6", ".").glob("model*"):
        rewrite(file, respelled)
    cluster.assert_weights(ckptcompat.load("copy")["model"], case)


def test_any_part_of_a_joined_tensor_is_that_range_of_the_whole():
    for case in ("fsdp2-tp-ranks-w4", "fsdp1-sharded-ranks-w3"):
        with InputFiles() as files:
            root = read_checkpoint(cluster.source(case), files).root
            for tensor in (root["model"]["blocks.0.down.weight"], root["optimizer"]["state"][2]["exp_avg"]):
                whole = b"".join(tensor.storage.chunks())
                for start in range(0, len(whole), 12):
                    assert b"".join(tensor.storage.part(start, 8)) == whole[start : start + 8]


def plain_ranks(name, count, state):
    for rank in range(count):
        (path := Path("run", name.format(rank))).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state(rank), path)
    return path


def cut_up(rank):
    return {"a.weight": torch.full((2, 2), float(rank)), "norm.weight": torch.ones(2)}


@pytest.mark.parametrize(
    ("name", "state", "words"),
    [
        ("model_rank{}.pt", cut_up, "tensor parallelism"),
        ("rank_{}.pt", lambda rank: {f"layers.{rank}.weight": torch.ones(2)}, "pipeline"),
        ("rank_{}.pt", lambda rank: {"flat": torch.full((9,), float(rank))}, "nothing marks"),
        ("consolidated.0{}.pth", cut_up, "convert_llama_weights_to_hf"),
        ("mp_rank_0{}/model_optim_rng.pt", cut_up, "Megatron"),
        ("iter_0000100/mp_rank_00_00{}/model_optim_rng.pt", cut_up, "Megatron"),
    ],
)
def test_a_layout_that_needs_the_architecture_is_refused_and_its_files_are_flagged(name, state, words):
    last = plain_ranks(name, 3, state)
    Path("run/latest_checkpointed_iteration.txt").write_text("100")
    refused("run", words)
    assert len(checkpoints_below(Path("run"))) == 1
    alone, changes = loaded(last)
    assert_equal(alone, state(2))
    assert keys_of(changes, "read/piece")


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "mp_rank_0{}/model_optim_rng.pt", "rank_{}.pt"])
def test_the_only_rank_is_the_whole(name):
    assert not keys_of(loaded(plain_ranks(name, 1, cut_up))[1], "read/piece")


def test_whole_copies_are_one_checkpoint_unless_one_differs():
    model = cluster.tiny()
    optimizer = cluster.optimizer_for(model)
    model(torch.zeros(2, 3, dtype=torch.int64)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    last = plain_ranks("rank_{}.pt", 3, lambda rank: state | {"ema": [torch.full((2,), float(rank))]})
    joined, changes = loaded("run")
    assert len(joined["optimizer"]["state"]) == len(optimizer.state)
    assert keys_of(changes, "read/piece") == ["ema.0"]
    assert not keys_of(loaded(last)[1], "read/piece")
    torch.save(state | {"step": 0}, "run/rank_0.pt")
    refused("run", "for rank 0 .*another step")
    torch.save(state | {"model": cluster.tiny().state_dict()}, "run/rank_0.pt")
    refused("run", "for rank 0 .*differs in")


@pytest.mark.parametrize("name", ["epoch_{}.pt", "lora_rank_{}.pt"])
def test_other_numbers_are_not_ranks(name):
    last = plain_ranks(name, 2, cut_up)
    with pytest.raises(UnreadableError, match="several checkpoints"):
        ckptcompat.load("run")
    assert len(checkpoints_below(Path("run"))) == 2
    assert not keys_of(loaded(last)[1], "read/piece")


def test_random_states_by_rank_leave_a_folder_as_it_was():
    plain_ranks("rng_rank{}.pkl", 2, lambda rank: rank)
    plain_ranks("pytorch_model.bin", 1, cut_up)
    assert_equal(ckptcompat.load("run"), cut_up(0))


def test_discovery_counts_a_set_once_and_swallows_nothing():
    folder = cluster.copied("fsdp2-ranks-w3", "run")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    assert is_one_checkpoint(folder)
    assert checkpoints_below(Path("run")) == [folder]
    assert "rng_state.pth" in keys_of(loaded(folder)[1], "read/left-out")
    (folder / "old").mkdir()
    torch.save(cut_up(0), folder / "old/a.pt")
    assert not is_one_checkpoint(folder)
    assert checkpoints_below(Path("run")) == [folder, folder / "old/a.pt"]
    torch.save(cut_up(0), folder / "best.pt")
    found = [path.name for path in checkpoints_below(Path("run"))]
    assert found == ["best.pt", "model_world_size_3_rank_0.pt", "a.pt", "rng_state.pth"]
    with pytest.raises(UnreadableError, match="several checkpoints"):
        ckptcompat.load(folder)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    command = [sys.executable, "-m", "tests.support.scripts.four_ranks"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.slow
class TestLiveRanks:
    def test_random_placements_in_a_subfolder_for_each_rank(self, live):
        for source in ("ranks", "ranks/rank_3/model.pt"):
            joined = ckptcompat.load(live / "placements" / source)
            assert_equal(joined["model"], torch.load(live / "placements/truth.pt"))

    def test_a_sum_that_was_not_reduced_is_refused(self, live):
        refused(live / "partial/ranks", "Partial")

    def test_one_file_for_each_rank_with_the_authors_names(self, live):
        state, changes = loaded(live / "together/ranks")
        assert list(state) == ["model", "optimizer", "scheduler", "tag", "seed"]
        assert_equal(state["model"], torch.load(live / "together/truth.pt"))
        assert keys_of(changes, "read/left-out") == ["seed"]
        apart = ckptcompat.load(live / "together-apart/ranks")
        assert_equal(apart["model"], state["model"])
        assert_equal(apart["optimizer"]["state"][1], state["optimizer"]["state"][1])

    @pytest.mark.parametrize(
        ("layout", "name"),
        [
            ("", "ckpt-0002.pt"),
            ("-apart", "optimizer_0_rank2.bin"),
            ("-apart", "pytorch_model_fsdp_0_rank2.bin"),
        ],
    )
    def test_a_file_of_the_step_before_is_refused(self, live, layout, name):
        shutil.copytree(live / f"together{layout}/ranks", "copy")
        shutil.copy(live / f"earlier{layout}/ranks" / name, "copy")
        refused("copy", "for rank 2 does not belong")

    def test_the_mesh_shows_that_the_last_rank_is_missing(self, live):
        (shutil.copytree(live / "together/ranks", Path("copy")) / "ckpt-0003.pt").unlink()
        assert refused("copy", "rank 3").missing_ranks == (3,)

    @pytest.mark.parametrize("layout", ["hybrid", "aligned", "full"])
    @pytest.mark.parametrize("is_live", [True, False])
    def test_fsdp1s_slices_are_the_moments_of_one_process(self, live, layout, is_live):
        from tests.support.scripts import four_ranks

        expected, model = four_ranks.new_model(), cluster.tiny(**four_ranks.SIZE)
        four_ranks.step(expected, reference := cluster.optimizer_for(expected))
        optimizer = cluster.optimizer_for(model)
        if is_live:
            ckptcompat.load_state_dict(model, live / layout / "ranks", optimizer=optimizer)
        else:
            state = ckptcompat.load(live / layout / "ranks", model=model)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        assert_equal(model.state_dict(), torch.load(live / layout / "truth.pt"))
        torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])

    def test_moments_of_flat_parameters_beside_named_weights_need_the_model(self, live):
        from tests.support.scripts import four_ranks

        state, changes = loaded(source := live / "flat-moments/ranks")
        assert_equal(state["model"], torch.load(live / "flat-moments/truth.pt"))
        assert keys_of(changes, "read/piece") == ["optimizer.state"]
        expected, model = four_ranks.new_model(), cluster.tiny(**four_ranks.SIZE)
        four_ranks.step(expected, reference := four_ranks.one_group(expected))
        report = ckptcompat.load_state_dict(
            model, source, optimizer=(optimizer := four_ranks.one_group(model))
        )
        assert not keys_of(report.migration.changes, "read/piece")
        torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])

    def test_many_ranks_need_few_descriptors_and_no_torch(self, live):
        program = (
            "import resource, sys, ckptcompat; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128));"
            "ckptcompat.migrate(sys.argv[1], 'out.pth'); assert 'torch' not in sys.modules"
        )
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, "-c", program, live / "many/ranks"], env=environment, check=True)
        assert_equal(torch.load("out.pth")["model"], torch.load(live / "many/truth.pt"))
