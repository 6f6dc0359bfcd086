"""Checkpoints that DeepSpeed wrote, against what the live run held."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UnreadableError

from tests.support import cluster
from tests.support.cluster import assert_moments, assert_weights, copied, source, tiny, truth

WRITER = runpy.run_path(str(cluster.FOLDER.parent / "write_zero.py"))
WHOLE = [case for case in cluster.cases("deepspeed-*") if not re.search("placeholders|nofrozen", case)]
STAGE_2, STAGE_3 = "deepspeed-zero2-bf16-w3", "deepspeed-zero3-fp32-w3"
MODEL_FILE = "mp_rank_00_model_states.pt"


def file_of(folder, rank, kind="optim"):
    return next(folder.rglob(f"*rank_{rank}_mp_rank_00_{kind}_states.pt"))


def edit(path, change):
    saved = torch.load(path, weights_only=True)
    change(saved)
    torch.save(saved, path)


def random_groups(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    kinds = "master", *WRITER["MOMENTS"]
    return [
        {
            f"g{g}.p{i}": {kind: torch.randn(shape, generator=generator) for kind in kinds}
            for i, shape in enumerate(own)
        }
        for g, own in enumerate(shapes)
    ]


def written(folder="run", stage=3, world_size=3, seed=0, **options):
    groups = random_groups([[(40, 9), (9, 40)], [(40,), (9,)]], seed)
    return WRITER["write"](folder, groups, stage, world_size, **options), groups


def refusal(folder, pattern):
    with pytest.raises(UnreadableError, match=pattern):
        ckptcompat.migrate(folder, "out.pth")
    assert not Path("out.pth").exists()


def notable(report):
    return "\n".join(str(change) for change in report.changes if change.grade != "exact")


@pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning")
@pytest.mark.parametrize("case", WHOLE)
def test_training_resumes_from_the_masters(case):
    optimizer = cluster.optimizer_for(model := tiny())
    scheduler = cluster.scheduler_for(optimizer)
    ckptcompat.load_state_dict(model, source(case), optimizer=optimizer, scheduler=scheduler)
    assert_weights(model.state_dict(), case)
    assert_moments(model, optimizer, case)
    assert [(x["lr"], x["weight_decay"]) for x in optimizer.param_groups] == [(0.0025, 0.1), (0.005, 0)]
    assert scheduler.last_epoch == 2
    model(torch.zeros(2, 3, dtype=torch.int64)).sum().backward()
    optimizer.step()
    assert {float(state["step"]) for state in optimizer.state.values()} == {3}


@pytest.mark.parametrize("case", [case for case in WHOLE if "elastic" not in case])
def test_stock_torch_resumes_from_the_joined_file_that_no_model_shaped(case):
    assert not notable(ckptcompat.migrate(source(case), "out.pth"))
    saved, optimizer = torch.load("out.pth", weights_only=True), cluster.optimizer_for(model := tiny())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_weights(saved["model"], case)
    assert_moments(model, optimizer, case)
    assert list(saved["model"]) == list(model.state_dict())
    assert saved["model"]["head.weight"].data_ptr() == saved["model"]["embed.weight"].data_ptr()
    assert saved["global_steps"] == 2
    assert "param_shapes" not in saved


@pytest.mark.parametrize("case", [STAGE_2, "deepspeed-zero3-bf16-subgroups-w3", "deepspeed-universal-w3"])
def test_what_never_trained_keeps_its_type(case):
    weights = ckptcompat.load(source(case))["model"]
    assert weights["position.weight"].dtype == weights["norm.running_var"].dtype == torch.bfloat16
    assert weights["head.weight"].dtype == torch.float32


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("case", [STAGE_2, STAGE_3])
def test_an_optimizer_may_list_the_frozen_parameters_that_deepspeed_left_out(case, is_named):
    model = tiny()
    groups = [{"params": x["params"]} for x in cluster.optimizer_for(model).param_groups]
    groups[0]["params"].insert(1, model.position.weight)
    if is_named and torch.__version__ >= "2.6":
        names = {p: name for name, p in model.named_parameters()}
        groups = [{"params": [(names[p], p) for p in group["params"]]} for group in groups]
    ckptcompat.load_state_dict(model, source(case), optimizer=(optimizer := torch.optim.AdamW(groups)))
    assert_moments(model, optimizer, case)
    assert optimizer.param_groups[0]["params"][1] is model.position.weight
    assert model.position.weight not in optimizer.state
    assert [group["lr"] for group in optimizer.param_groups] == [0.0025, 0.005]


def test_an_elastic_checkpoint_names_the_settings_that_it_lacks():
    optimizer = cluster.optimizer_for(model := tiny())
    with pytest.warns(MigrationWarning, match=r"optimizer/settings.*weight_decay"):
        ckptcompat.load_state_dict(model, source("deepspeed-zero2-bf16-elastic-w3"), optimizer=optimizer)


def test_neither_torch_nor_deepspeed_is_imported():
    code = "import sys, ckptcompat as c; [c.migrate(x, 'x.pth', overwrite=True) for x in sys.argv[1:]]; "
    code += "assert not {'torch', 'deepspeed'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code, *map(source, WHOLE)], check=True)


@pytest.mark.parametrize(("case", "stage"), [(STAGE_2, 2), (STAGE_3, 3)])
def test_our_writer_lays_buffers_out_as_deepspeed_did(case, stage):
    held, model = truth(case), tiny()
    names = {p: name for name, p in model.named_parameters()}
    groups = [
        {
            names[p]: {"master": held["model"][names[p]], **held["optimizer"][names[p]]}
            for p in group["params"]
        }
        for group in cluster.optimizer_for(model).param_groups
    ]
    tag = WRITER["write"]("run", groups, stage, 3)
    for rank in range(2 if stage == 3 else 3):  # Stage 3 leaves anything in the last rank's padding.
        with zipfile.ZipFile(file_of(source(case), rank)) as real:
            records = {real.read(name) for name in real.namelist()}
        saved = torch.load(file_of(tag, rank), weights_only=True)["optimizer_state_dict"]
        flat = saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]
        assert any(record.startswith(flat[0].numpy().tobytes()) for record in records)


@settings(max_examples=25)
@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=4), min_size=1, max_size=3
    ),
    st.sampled_from([1, 2, 3]),
    st.integers(1, 12),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_any_shapes_on_any_number_of_ranks(shapes, stage, world_size, dtype):
    with tempfile.TemporaryDirectory() as folder:
        WRITER["write"](f"{folder}/run", groups := random_groups(shapes), stage, world_size, dtype)
        ckptcompat.migrate(f"{folder}/run", f"{folder}/out.pth")
        saved = torch.load(f"{folder}/out.pth", weights_only=True)
    for group, own in zip(groups, saved["optimizer"]["param_groups"], strict=True):
        assert own["param_names"] == list(group)
        for param, (name, values) in zip(own["params"], group.items(), strict=True):
            found = saved["optimizer"]["state"][param] | {"master": saved["model"][name]}
            assert all(torch.equal(found[kind], value) for kind, value in values.items())


def test_more_ranks_than_files_may_be_open():
    groups = written(world_size=70)[1]
    code = "import resource as r, ckptcompat as c; r.setrlimit(r.RLIMIT_NOFILE, (32, 32)); "
    subprocess.run([sys.executable, "-c", code + "c.migrate('run', 'out.safetensors')"], check=True)
    assert torch.equal(load_file("out.safetensors")["g0.p1"], groups[0]["g0.p1"]["master"])


# Ranks that do not belong


@pytest.mark.parametrize(
    ("case", "rank", "kind"),
    [(STAGE_2, 0, "optim"), (STAGE_2, 2, "optim"), (STAGE_3, 1, "optim"), (STAGE_3, 2, "model")],
)
def test_a_missing_rank(case, rank, kind):
    file_of(folder := copied(case, "."), rank, kind).unlink()
    refusal(folder, f"saved by 3 ranks, and lacks the {kind}.* file of rank {rank}")
    report = ckptcompat.inspect(folder)
    assert (report.layout.world_size, report.layout.missing_ranks, report.exit_code) == (3, (rank,), 3)


def test_inspect_shows_what_is_missing():
    file_of(copied(STAGE_3, "."), 1).unlink()
    command = [sys.executable, "-m", "ckptcompat", "inspect", "copy"]
    shown = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "DeepSpeed ZeRO stage 3, 3 ranks; missing: rank 1" in shown.stdout
    assert shown.returncode == 3


def test_without_any_optimizer_file_the_advice_gives_the_rounded_weights():
    for rank in range(3):
        file_of(folder := Path("copy") if rank else copied(STAGE_2, "."), rank).unlink()
    with pytest.raises(UnreadableError, match="ranks 0-2") as caught:
        ckptcompat.load(folder)
    with pytest.warns(MigrationWarning, match="rounded copy"):
        saved = ckptcompat.load(re.search(r"Or name (\S+),", caught.value.next_step)[1])
    assert torch.equal(saved["module"]["gate.weight"], truth(STAGE_2)["model"]["gate.weight"].bfloat16())


@pytest.mark.parametrize("case", [STAGE_2, STAGE_3])
def test_ranks_that_changed_places(case):
    one, other = file_of(folder := copied(case, "."), 0), file_of(folder, 1)
    one.rename("held"), other.rename(one), Path("held").rename(other)
    refusal(folder, "rank 0 does not belong.*saved by rank 1")


@pytest.mark.parametrize(("stage", "reason"), [(2, "do not round"), (3, "same values as rank 0")])
def test_a_doubled_rank_that_was_saved_again(stage, reason):
    tag, _ = written(stage=stage)
    torch.save(torch.load(file_of(tag, 0), weights_only=True), file_of(tag, 1))
    refusal("run", f"rank 1 does not belong.*{reason}")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_stale_rank(stage, rank):
    tag, old = written(stage=stage)[0], written("old", stage, step=1)[0]
    shutil.copy(file_of(old, rank), tag)
    refusal("run", f"rank {rank} does not belong.*step is 1, but that of rank . is 2")


def test_a_stale_model_file():
    tag, old = written()[0], written("old", step=1)[0]
    shutil.copy(file_of(old, 0, "model"), tag)
    refusal("run", "rank 0 does not belong.*step is 1")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_rank_of_another_run(dtype):
    tag, other = written(stage=2, dtype=dtype)[0], written("other", 2, seed=1, dtype=dtype)[0]
    shutil.copy(file_of(other, 1), tag)
    refusal("run", "rank 1 does not belong.*do not round")
    shutil.copy(other / MODEL_FILE, tag)
    shutil.copy(file_of(written("third", 2, seed=2)[0], 1), tag)
    refusal("run", "masters are not the weights")


def test_under_stage_3_the_parameters_that_stay_whole_show_a_foreign_rank():
    (tag, groups), other = written(), written("other", seed=1)[0]
    edit(
        file_of(tag, 0, "model"),
        lambda x: x["module"].update({"g1.p0": groups[1]["g1.p0"]["master"].bfloat16()}),
    )
    assert torch.equal(ckptcompat.load("run")["model"]["g1.p0"], groups[1]["g1.p0"]["master"])
    shutil.copy(file_of(other, 2), tag)
    refusal("run", "rank 2 does not belong")


def test_ranks_left_over_from_a_larger_run():
    shutil.copy(file_of(written("large", world_size=5)[0], 4), written()[0])
    refusal("run", "rank 4 does not belong.*only 3 ranks")


def test_two_saves_in_one_folder():
    first = file_of(written()[0], 1)
    shutil.copy(first, first.with_name(f"bf16_{first.name}"))
    refusal("run", "rank 1 does not belong.*both")


def test_a_weight_that_was_clamped_after_the_last_step_is_named():
    tag, groups = written(stage=2)
    edit(tag / MODEL_FILE, lambda saved: saved["module"]["g1.p1"].clamp_(-0.1, 0.1))
    with pytest.warns(MigrationWarning, match=r"model had other values.*model\.g1\.p1"):
        assert torch.equal(ckptcompat.load("run")["model"]["g1.p1"], groups[1]["g1.p1"]["master"])


@pytest.mark.parametrize("name", ["g0.p0", "g0.p1"])
@pytest.mark.parametrize("output", ["out.pth", "out.safetensors"])
def test_damage_names_the_ranks_file(name, output):
    tag, groups = written()
    data = bytearray((path := file_of(tag, 1)).read_bytes())
    data[data.index(groups[0][name]["master"].flatten()[180:182].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(UnreadableError, match=r"rank_1_.*CRC"):
        ckptcompat.migrate("run", output)
    assert not Path(output).exists()


# Pieces


@pytest.mark.parametrize(("case", "kind"), [(STAGE_2, "optim"), (STAGE_3, "optim"), (STAGE_3, "model")])
def test_one_ranks_file_is_refused(case, kind):
    refusal(file_of(source(case), 1, kind), "one rank's share.*\nName the folder")


def test_the_model_file_alone_is_called_rounded_only_if_it_is():
    for case, is_rounded in ((STAGE_2, True), ("deepspeed-zero2-fp32-w3", False)):
        report = ckptcompat.migrate(next(source(case).rglob(MODEL_FILE)), dry_run=True)
        assert ("rounded copy" in notable(report)) == is_rounded


def test_placeholders_are_never_written_and_never_read_in_silence():
    folder = source("deepspeed-placeholders-w2")
    with pytest.raises(IncompatibleError, match=r"placeholders.*embed\.weight"):
        ckptcompat.migrate(folder, "out.safetensors")
    with pytest.warns(MigrationWarning, match="placeholders"):
        ckptcompat.load(folder)
    torch.save({"model": tiny().state_dict(), "ema": torch.load(folder / "pytorch_model.bin")}, "both.pth")
    ckptcompat.migrate("both.pth", "out.safetensors", select="model")


def test_what_is_empty_on_purpose_is_no_placeholder():
    state = torch.nn.BatchNorm1d(0).state_dict() | {"fc.bias": torch.ones(0), "fc.weight": torch.ones(0, 3)}
    assert not notable(ckptcompat.migrate(state, "out.pth"))


def test_frozen_weights_that_were_not_saved():
    folder = source("deepspeed-zero3-bf16-nofrozen-w3")
    assert "exclude_frozen_parameters" in notable(ckptcompat.migrate(folder, "out.safetensors"))
    with pytest.raises(IncompatibleError, match=r"position\.weight"):
        ckptcompat.load_state_dict(tiny(), folder)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("mp_rank_01_model_states.pt", "tensor"),
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor"),
        ("layer_03-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert"),
    ],
)
def test_what_needs_the_architecture_is_refused_by_name(name, kind):
    (written(stage=1)[0] / name).touch()
    refusal("run", f"{kind} parallelism.*\n.*converter")
    assert kind in ckptcompat.inspect("run").layout.name


def test_a_lone_share_of_tensor_parallelism():
    edit((tag := written(stage=1)[0]) / MODEL_FILE, lambda saved: saved.update(mp_world_size=2))
    refusal("run", "tensor parallelism")
    assert "one of 2 model-parallel" in notable(ckptcompat.migrate(tag / MODEL_FILE, dry_run=True))


def test_a_state_that_is_not_by_element_is_left_out_by_name():
    def quantize(saved):
        state = saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]
        state["state1"], state["absmax1"] = state.pop("exp_avg").to(torch.uint8), torch.ones(1)

    tag, groups = written()
    for rank in range(3):
        edit(file_of(tag, rank), quantize)
    with pytest.warns(MigrationWarning, match="left out the optimizer's state, since state1"):
        saved = ckptcompat.load("run")
    assert "optimizer" not in saved
    model = torch.nn.ModuleDict(
        {
            f"g{i}": torch.nn.ParameterDict({k[3:]: v["master"] for k, v in x.items()})
            for i, x in enumerate(groups)
        }
    )
    with pytest.raises(IncompatibleError, match=r"holds no optimizer state.*8-bit"):
        ckptcompat.load_state_dict(model, "run", optimizer=torch.optim.Adam(model.parameters()))
    assert torch.equal(saved["model"]["g0.p0"], groups[0]["g0.p0"]["master"])


def test_a_universal_checkpoint_whose_tensors_were_mixed_up():
    zero = copied("deepspeed-universal-w3", ".") / "universal/zero"
    for name in ("blocks.{}.up.weight", "blocks.{}.down.weight"):
        one, other = zero / name.format(0), zero / name.format(1)
        one.rename("held"), other.rename(one), Path("held").rename(other)
    refusal("copy", "masters are not the weights.*up.weight")


# Old layouts, and what scripts add


@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("stage", [2, 3])
def test_shapes_in_the_optimizer_file(stage, is_split):
    groups = random_groups([[(7, 3), (5,), (3, 7)]])
    tag = WRITER["write"]("run", groups, stage, 2)
    shapes = {name: values["master"].shape for name, values in groups[0].items()}
    for path in tag.iterdir():
        if "optim" in path.name:
            edit(path, lambda saved: saved.update(param_shapes=[shapes] if is_split else shapes))
        else:
            edit(
                path, lambda saved: [saved.pop(key) for key in list(saved) if re.search("param|buffer", key)]
            )
    weights = ckptcompat.load("run")["model"]
    assert all(torch.equal(weights[name], values["master"]) for name, values in groups[0].items())


def test_a_tie_that_only_shared_memory_shows():
    tag, groups = written(stage=2)
    edit(
        tag / MODEL_FILE,
        lambda x: x["module"].update(head=x["module"]["g0.p0"], back=x["module"]["g0.p0"].t()),
    )
    with pytest.warns(MigrationWarning, match=r"other views.*: model\.back\."):
        assert torch.equal(ckptcompat.load("run")["model"]["head"], groups[0]["g0.p0"]["master"])


def test_parameters_named_through_a_wrapper_and_entries_of_the_authors():
    def change(saved):
        wrapped = "._checkpoint_wrapped_module."
        saved["param_shapes"] = [
            {k.replace(".", wrapped): v for k, v in x.items()} for x in saved["param_shapes"]
        ]
        saved.update(model="gpt", epoch=3)

    tag, groups = written(stage=2)
    edit(tag / MODEL_FILE, change)
    saved = ckptcompat.load("run")
    assert list(saved["model"]) == [name for group in groups for name in group]
    assert (saved["model"]["g0.p0"].dtype, saved["client_model"], saved["epoch"]) == (torch.float32, "gpt", 3)


# Tags


@pytest.mark.parametrize("text", [b"global_step2", b"global_step2\r\n", b"\xef\xbb\xbfglobal_step2/\n"])
@pytest.mark.parametrize("name", ["run", "run/latest", "run/global_step2"])
def test_latest_is_followed(text, name):
    written(step=2), written(step=10)
    Path("run/latest").write_bytes(text)
    assert ckptcompat.load(name)["global_steps"] == 2


def test_the_command_line_follows_latest_too():
    written(step=10), written(step=2)
    command = [sys.executable, "-m", "ckptcompat", "migrate", "run", "-o", "x.safetensors", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert "global_step2" in str(report["changes"])


@pytest.mark.parametrize("text", ["../other/global_step2", "{absolute}", "link", "a\0b"])
def test_a_tag_stays_inside_its_folder(text):
    written(), written("other")
    Path("run/link").symlink_to(outside := Path("other/global_step2").resolve())
    Path("run/latest").write_text(text.format(absolute=outside))
    refusal("run", "outside the folder")


def test_a_tag_that_is_gone_is_not_replaced_by_another():
    written()
    Path("run/latest").write_text("global_step9")
    refusal("run", "names 'global_step9'.*\nName the folder of a save: global_step2")


def test_a_checkpoint_may_be_called_latest():
    Path("run").mkdir()
    torch.save({"weight": torch.ones(2)}, "run/latest")
    assert list(ckptcompat.load("run")) == list(ckptcompat.load("run/latest")) == ["weight"]
