"""What tests/models/test_sharded.py runs on every rank."""

import copy
import io
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import OptimStateKeyType, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError, UsageError

from tests.support import cluster
from tests.support.sharded_models import (
    LAYOUTS,
    assert_holds,
    fsdp,
    fsdp_over_tp,
    held,
    load,
    mesh,
    saved,
    sgd,
    tiny,
    train,
    training,
    weights,
    whole,
)

# By the name of a file: what it holds, and the weights one step later.
SAVED, LATER = {}, {}
ROWS, COLUMNS = 16, 1 << 14


def write_files():
    torch.manual_seed(0)
    kinds = {"adamw": cluster.optimizer_for, "sgd": sgd, "adafactor": adafactor}
    for name, kind in kinds.items():
        train(*(run := training(tiny(), kind)), steps=2)
        SAVED[name] = copy.deepcopy(saved(*run))
        torch.save(SAVED[name], f"{name}.pth")
        train(*run)
        LATER[name] = weights(run[0])
    SAVED["wide"] = {str(n): torch.randn(ROWS, COLUMNS) for n in range(8)}
    torch.save(SAVED["wide"], "wide.pth")
    save_file(SAVED["wide"], "wide.safetensors")
    damaged = bytearray(Path("wide.pth").read_bytes())
    damaged[damaged.index(SAVED["wide"]["5"][-1, -8:].numpy().tobytes())] ^= 1
    Path("damaged.pth").write_bytes(damaged)
    shutil.copy("wide.pth", "copy.pth")
    load("adamw.pth", *training(tiny()))  # For its imports.
    torch.compile(tiny(), backend="eager")


def adafactor(model):
    return torch.optim.Adafactor([p for p in model.parameters() if p.requires_grad])


def wide(axis=0, dtype=torch.float32):
    zeros = {key: torch.zeros(ROWS, COLUMNS, dtype=dtype) for key in SAVED["wide"]}
    split = {
        key: distribute_tensor(x, mesh(4), [Shard(axis)], src_data_rank=None) for key, x in zeros.items()
    }
    return nn.ParameterDict(split)


def resumes(run, source="adamw.pth", name="adamw", **options):
    load(source, *run, **options)
    for parameter, state in run[1].state.items():
        for moment in (value for key, value in state.items() if key != "step"):
            assert getattr(moment, "placements", None) == getattr(parameter, "placements", None)
    train(*run)
    assert_holds(run[0], LATER[name], 1e-7)


def refused(error, match, source, model, *others):
    before = held(model)
    with pytest.raises(error, match=match):
        load(source, model, *others)
    assert all(map(torch.equal, held(model), before))


def on_rank(rank, there, elsewhere):
    return there if distributed.get_rank() == rank else elsewhere


def check_training_goes_on_as_in_one_process():
    for layout in LAYOUTS:
        resumes(training(layout(tiny())))


def check_momentum_from_a_mapping():
    source = copy.deepcopy(SAVED["sgd"])
    resumes(training(fsdp_over_tp(tiny()), sgd), source, "sgd")
    torch.testing.assert_close(
        source["optimizer"]["state"], SAVED["sgd"]["optimizer"]["state"], rtol=0, atol=0
    )


def check_it_equals_torchs_own_loader():
    ours, theirs, plain = training(fsdp(tiny())), training(fsdp(tiny())), training(tiny())
    for holder, state in zip(plain, copy.deepcopy(SAVED["adamw"]).values(), strict=True):
        holder.load_state_dict(state)
    states = dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*plain[:2]), strict=True))
    set_state_dict(*theirs[:2], **states, options=StateDictOptions(full_state_dict=True))
    theirs[2].load_state_dict(plain[2].state_dict())
    load("adamw.pth", *ours)
    train(*ours), train(*theirs)
    assert_holds(ours[0], weights(theirs[0]))


def check_a_distributed_checkpoint_of_another_layout():
    load("adamw.pth", *(run := training(fsdp_over_tp(tiny()))))
    state = dict(zip(("model", "optimizer"), get_state_dict(*run[:2]), strict=True))
    dcp.save(state | {"scheduler": run[2].state_dict()}, checkpoint_id="folder")
    resumes(training(fsdp(tiny())), "folder")


def check_uneven_and_empty_shards_in_two_dimensions():
    for hidden in (1, 7):
        torch.manual_seed(hidden)
        source = tiny(hidden).state_dict()
        load(source, model := fsdp_over_tp(tiny(hidden)))
        # torch's own sharding of the same values shows what each rank is to hold.
        (expected := tiny(hidden)).load_state_dict(source)
        for ours, theirs in zip(model.parameters(), fsdp_over_tp(expected).parameters(), strict=True):
            assert torch.equal(ours.to_local(), theirs.to_local())


def check_a_model_that_was_sharded_on_the_meta_device():
    with torch.device("meta"):
        model = tiny()
    resumes(training(fsdp_over_tp(model)))
    assert model.head.weight is model.embed.weight


def check_a_model_that_a_forward_pass_left_unsharded():
    run = training(fsdp(tiny(), reshard_after_forward=False))
    with torch.no_grad():
        run[0](torch.zeros(2, 2, dtype=torch.int64))
    assert not isinstance(run[0].blocks[0].up.weight, DTensor)
    resumes(run)


def check_wrappers_and_renames():
    model = tiny()
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    run = training(fsdp(model))
    old = {f"module.{key.replace('blocks', 'layers')}": x for key, x in SAVED["adamw"]["model"].items()}
    source = SAVED["adamw"] | {"model": old}
    load(source, torch.compile(model, backend="eager"), *run[1:], rename={"module.layers": "module.blocks"})
    train(*run)
    assert_holds(model, LATER["adamw"], 1e-7)


def check_a_models_own_loading_code_gets_dtensors():
    model, seen = fsdp(tiny()), []
    model._register_load_state_dict_pre_hook(lambda state, *_: seen.append(type(state["gate.weight"])))
    resumes(training(model))
    assert seen == [DTensor]


def check_a_cast_is_judged_on_all_ranks():
    load("wide.pth", model := wide(1, torch.float16))
    assert_holds(model, {key: value.half() for key, value in SAVED["wide"].items()})
    source = copy.deepcopy(SAVED["wide"])
    source["3"][0, -1] = 1e6
    refused(IncompatibleError, "do not fit the model's dtype: 3", source, model)
    source = copy.deepcopy(SAVED["adamw"])
    source["optimizer"]["state"][0]["exp_avg"][-1, 0] = 1e300
    refused(IncompatibleError, "moments .* embed.weight", source, *training(fsdp(tiny().float())))


def check_a_tie_that_differs_in_one_ranks_rows():
    source = {key: value.clone() for key, value in SAVED["adamw"]["model"].items()}
    load(source, model := fsdp(tiny()))
    source["head.weight"][-1] += 1
    refused(IncompatibleError, "the model ties", source, model)


def check_what_cannot_be_split_is_refused():
    refused(IncompatibleError, "row_var of embed.weight", "adafactor.pth", *training(fsdp(tiny()), adafactor))
    summed = nn.ParameterDict({"w": DTensor.from_local(torch.ones(3), mesh(4), [Partial()])})
    refused(IncompatibleError, "Partial", {"w": torch.zeros(3)}, summed)


def bytes_read(source, model):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    load(source, model)
    return so_far() - before


def check_each_rank_reads_its_own_part():
    quarter = Path("wide.pth").stat().st_size / 4
    load("wide.safetensors", wide())  # For its imports.
    for axis in (0, 1):
        # Of a zip, a rank also checks a quarter.
        for source, times in (("wide.safetensors", 1), ("wide.pth", 2)):
            read = bytes_read(source, model := wide(axis)) / quarter
            assert times - 0.01 < read < times + 0.3, (source, axis, read)
            assert_holds(model, SAVED["wide"])


def check_damage_is_found_before_anything_is_copied():
    refused(UnreadableError, "5 fails its CRC", "damaged.pth", wide())


def check_a_copy_on_another_disk_is_checked_by_its_reader():
    for rank in (0, 2):
        refused(UnreadableError, "5 fails its CRC", on_rank(rank, "damaged.pth", "wide.pth"), wide())
    for copied in ("copy.pth", io.BytesIO(Path("wide.pth").read_bytes()), SAVED["wide"]):
        load(on_rank(1, copied, "wide.pth"), model := wide())
        assert_holds(model, SAVED["wide"])


def check_all_refuse_what_one_cannot_open():
    cause = on_rank(3, "absent.pth: no such file", "absent.pth: on rank 3, no such file")
    refused(UnreadableError, cause, on_rank(3, "absent.pth", "adamw.pth"), fsdp_over_tp(tiny()))


def check_ranks_that_were_told_different_things():
    run = training(fsdp(tiny()))
    refused(UsageError, "different checkpoints", on_rank(2, "sgd.pth", "adamw.pth"), run[0])
    refused(UsageError, "only some", "adamw.pth", run[0], on_rank(2, None, run[1]))


def check_each_mesh_loads_on_its_own():
    model, half = fsdp(tiny(), mesh(2, 2)["inner"]), distributed.get_rank() // 2
    name = ("adamw", "sgd")[half]
    load(f"{name}.pth", model)
    assert_holds(model, SAVED[name]["model"])


def check_a_rank_may_load_its_own_dtensors_alone():
    old, model = (fully_shard(nn.Linear(5, 1), mesh=mesh(4)) for _ in range(2))
    for rank in range(4):
        if rank == distributed.get_rank():
            load(old.state_dict(), model)
        distributed.barrier()
    torch.testing.assert_close(whole(model.weight), whole(old.weight), rtol=0, atol=0)


def check_a_programs_own_loading_works_under_the_patch():
    load("adamw.pth", *(old := training(fsdp_over_tp(tiny()))))
    torch.save(saved(*old), own := f"rank{distributed.get_rank()}.pt")
    dcp.save(dict(zip("mo", get_state_dict(*old[:2]), strict=True)), checkpoint_id="own")
    by_rank, by_folder = training(fsdp_over_tp(tiny())), training(fsdp(tiny()))
    shards = torch.load(own, weights_only=False)
    with warnings.catch_warnings(), ckptcompat.patch_torch():
        warnings.simplefilter("error", ckptcompat.MigrationWarning)
        with pytest.raises(UnreadableError, match="one rank's"):  # Rather than give it the whole.
            torch.load(own, weights_only=False)
        for holder, state in zip(by_rank, shards.values(), strict=True):
            holder.load_state_dict(state)
        dcp.load(state := dict(zip("mo", get_state_dict(*by_folder[:2]), strict=True)), checkpoint_id="own")
        set_state_dict(*by_folder[:2], model_state_dict=state["m"], optim_state_dict=state["o"])
    by_folder[2].load_state_dict(old[2].state_dict())
    for run in (by_rank, by_folder):
        train(*run)
        assert_holds(run[0], LATER["adamw"], 1e-7)


class Bait:
    def __reduce__(self):
        return Path("ran").touch, ()


def check_the_patch_runs_no_code_from_a_file_of_shards():
    torch.save([wide()["0"], Bait()], own := io.BytesIO())
    own.seek(0)
    with ckptcompat.patch_torch(), pytest.raises(UnreadableError):
        torch.load(own, weights_only=False)
    assert not Path("ran").exists()


def fsdp1(**options):
    return FSDP(tiny(), device_id=torch.device("cpu"), use_orig_params=True, **options)


def check_fsdp1_takes_weights_and_the_advice_gives_it_moments():
    model, optimizer, scheduler = training(fsdp1(), sgd)
    refused(IncompatibleError, "optim_state_dict_to_load", "sgd.pth", model, optimizer)
    load("sgd.pth", model, None, scheduler)
    plain, plain_optimizer, _ = training(tiny(), sgd)
    load("sgd.pth", plain, plain_optimizer)
    names = OptimStateKeyType.PARAM_NAME
    state = FSDP.rekey_optim_state_dict(plain_optimizer.state_dict(), names, plain, optim=plain_optimizer)
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state))
    train(model, optimizer, scheduler)
    assert_holds(model, LATER["sgd"], 1e-7)


def check_fsdp1_with_a_mesh_takes_its_shards():
    with FSDP.state_dict_type(model := fsdp1(device_mesh=mesh(4)), StateDictType.SHARDED_STATE_DICT):
        load("sgd.pth", model)
    assert_holds(model, SAVED["sgd"]["model"])


def check_fsdp1_refuses_what_it_would_lose():
    model, source = fsdp1(), SAVED["sgd"]["model"]
    refused(IncompatibleError, "the model ties", source | {"head.weight": source["head.weight"] + 1}, model)
    with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):  # noqa: SIM117
        with pytest.raises(IncompatibleError, match="FULL_STATE_DICT"):
            load(source, model)
    with pytest.raises(IncompatibleError, match="outermost wrapper"):
        load(source, model.module)
    with FSDP.summon_full_params(model):
        load(source, model.module)
    assert_holds(model, source)
