"""A distributed checkpoint with its weights at the root, beside the training state."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import LambdaLR, SequentialLR, StepLR

import ckptcompat
from ckptcompat import IncompatibleError, UsageError

from tests.support import titan
from tests.support.cluster import tiny
from tests.support.helpers import assert_same, quietly

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def saved_run(**options):
    run = titan.training()
    for _ in range(2):
        titan.step(*run)
    titan.save("run", *run, **options)
    return run


def resume(source, model, optimizer, scheduler, **options):
    return quietly(
        ckptcompat.load_state_dict, model, source, optimizer=optimizer, scheduler=scheduler, **options
    )


def assert_equal(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def assert_train_alike(one, other):
    assert one[2].get_last_lr() == other[2].get_last_lr()
    for _ in range(2):
        titan.step(*one)
        titan.step(*other)
    assert_equal(one[0].state_dict(), other[0].state_dict())


@pytest.mark.parametrize("is_recent", [False, True])
@pytest.mark.parametrize("source", ["run", "run.pth", "run.dcp"])
def test_training_goes_on_as_if_it_had_not_stopped(source, is_recent):
    run = saved_run(is_recent=is_recent)
    if source != "run":
        ckptcompat.migrate("run", source, model=tiny(), format="dcp" if source == "run.dcp" else None)
    report = resume(source, *(fresh := titan.training()))
    assert not report.unexpected_keys
    assert_train_alike(run, fresh)


@pytest.mark.parametrize("is_recent", [False, True])
def test_another_class_of_scheduler_is_refused(is_recent):
    saved_run(is_recent=is_recent)
    model, optimizer, _ = titan.training()
    with pytest.raises(IncompatibleError, match="scheduler"):
        resume("run", model, optimizer, StepLR(optimizer, 2))


def test_a_member_of_a_scheduler_gets_its_functions_too():
    def chained():
        model, optimizer, first = titan.training()
        return model, optimizer, SequentialLR(optimizer, [first, StepLR(optimizer, 1)], [2])

    titan.step(*(run := chained()))
    titan.save("run", *run)
    resume("run", *(fresh := chained()))
    assert_train_alike(run, fresh)


def test_the_state_of_another_scheduler_gets_none():
    model, optimizer, _ = titan.training()
    titan.save("run", model, optimizer, StepLR(optimizer, 2))
    with pytest.raises(IncompatibleError, match="step_size"):
        resume("run", model, optimizer, LambdaLR(optimizer, float))


@pytest.mark.parametrize("options", [{}, {"model": tiny}, {"select": ""}, {"drop": ["optimizer"]}])
def test_safetensors_get_the_weights(options):
    weights = saved_run(train_state={"step": torch.tensor(2)})[0].state_dict()
    report = ckptcompat.migrate("run", "out.safetensors", **options)
    assert_equal(load_file("out.safetensors"), weights)
    assert {
        key for change in report.changes if change.grade == "lossy" for key in change.keys
    } == titan.BESIDE
    assert "undecided" not in {change.grade for change in report.changes}


def test_an_average_beside_the_weights_is_a_choice():
    weights = saved_run(ema=(average := tiny().state_dict()))[0].state_dict()
    with pytest.raises(UsageError, match="several state dicts"):
        ckptcompat.migrate("run", "out.safetensors")
    for select, expected in (("", weights), ("ema", average)):
        ckptcompat.migrate("run", "out.safetensors", select=select, overwrite=True)
        assert_equal(load_file("out.safetensors"), expected)


def test_a_stray_weight_is_still_refused():
    saved_run(**{"extra.weight": torch.ones(2)})
    with pytest.raises(IncompatibleError, match=r"extra\.weight"):
        ckptcompat.load_state_dict(tiny(), "run")


def test_load_and_inspect_keep_the_layout():
    weights = saved_run()[0].state_dict()
    order = list(loaded := quietly(ckptcompat.load, "run"))
    assert set(order) == titan.BESIDE | set(weights)
    assert loaded["dataloader"] == {"dp_rank_0": titan.position(0), "world_size": 2}
    assert list(quietly(ckptcompat.load, "run", model=tiny())) == order
    parts = [(part.kind, part.path) for part in ckptcompat.inspect("run").parts]
    assert parts == [("state dict", ""), ("optimizer", "optimizer"), ("scheduler", "lr_scheduler")]


def test_load_gives_the_optimizer_flattened_as_torch_does():
    saved_run(is_recent=True)
    dcp_to_torch_save("run", "run.pth")
    expected, reports = torch.load("run.pth")["optimizer"], []
    assert_same(
        dict(sorted(ckptcompat.load("run", on_report=reports.append)["optimizer"].items())),
        dict(sorted(expected.items())),
    )
    assert not any(change.keys for change in reports[0].changes)
    renamed = quietly(ckptcompat.load, "run", rename={"blocks": "layers"})["optimizer"]
    assert set(renamed) == {key.replace("blocks", "layers") for key in expected}


def test_a_distributed_output_says_that_its_optimizer_is_no_longer_flat():
    def advice(**options):
        report = ckptcompat.migrate("run", "out", format="dcp", overwrite=True, **options)
        return [change.keys for change in report.changes if "flatten_optimizer_state_dict" in change.hint]

    run = saved_run()
    assert advice(extract=True) == []
    assert advice() == [("optimizer",)]
    model, optimizer, _ = titan.training()
    weights, state = get_state_dict(model, optimizer)
    loaded = weights | {"optimizer": state, "dataloader": {"dp_rank_0": b""}}
    dcp.load(loaded, checkpoint_id="out")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=loaded["optimizer"])
    assert loaded["dataloader"] == {"dp_rank_0": titan.position(0)}
    assert_equal(model.state_dict(), run[0].state_dict())
    assert_equal(optimizer.state_dict()["state"], run[1].state_dict()["state"])
