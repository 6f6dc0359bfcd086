"""The plain tensors of a pickled model reach a model built anew. The model that was saved is the judge."""

import io
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import ckptcompat
from ckptcompat import MigrationWarning

from tests.support import policies
from tests.support.helpers import saved
from tests.support.policies import Policy, trained
from tests.support.samples import named
from tests.support.verifying import verified

pytestmark = pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning", "ignore::FutureWarning")
X = torch.linspace(-1, 1, 12).reshape(3, 4)
FACTORY = f"{policies.__file__}:Policy"
PLAIN = {"norm.mean", "moments.mean", "moments.var", "bounds.0", "bounds.1", "gains.out.0"}


def load(new, old, **options):
    return ckptcompat.load_state_dict(new, io.BytesIO(saved(old)), **options)


def lost(report):
    return named(report, "load/lost-attribute") | named(report, "read/left-out")


def holding(**members):
    model = nn.Module()
    for name, member in members.items():
        setattr(model, name, member)
    return model


@pytest.mark.parametrize("before", ["plain", "buffer", "transient"])
@pytest.mark.parametrize("now", ["plain", "buffer", "transient", "number"])
def test_they_are_restored_however_each_side_keeps_them(before, now):
    old, new = trained(before), Policy(now)
    if (before, now) == ("buffer", "number"):
        with pytest.raises(ckptcompat.IncompatibleError, match=r"norm\.mean"):
            load(new, old)
        return
    assert not lost(load(new, {"policy": old, "epoch": 1}))
    assert torch.equal(new(X), old(X))
    assert isinstance(new.moments.var, np.ndarray)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("wrapped", ["old", "new", "both", "compiled"])
def test_they_follow_wrappers(wrapped, legacy):
    old, new = trained(), Policy()
    source = nn.DataParallel(old) if wrapped != "new" else old
    target = (
        holding(_orig_mod=new) if wrapped == "compiled" else new if wrapped == "old" else nn.DataParallel(new)
    )
    report = ckptcompat.load_state_dict(target, io.BytesIO(saved(source, legacy=legacy)))
    assert torch.equal(new(X), old(X))
    assert not lost(report) | named(report, "load/setting")


def test_they_follow_renames_and_prefixes():
    old, new = trained(), Policy()
    load(holding(actor=new), holding(pi=old), rename=["pi=actor"])
    assert torch.equal(new(X), old(X))
    load(holding(actor=(new := Policy())), old)
    assert torch.equal(new(X), old(X))
    load(new := Policy(), holding(actor=old, bounds=(torch.full((2,), 9.0),)))
    assert torch.equal(new(X), old(X))
    new = holding(fc=nn.Linear(4, 2), scaler=holding(mean=torch.zeros(4)), low=torch.zeros(2))
    report = load(new, old, rename=["norm=scaler", "bounds.0=low"], drop=["moments", "gains", "bounds.1"])
    assert (new.scaler.mean.tolist(), new.low.tolist()) == ([0, 1, 2, 3], [1, 1])
    assert not lost(report)
    assert not [str(change) for change in report.changes if not change.applied]


def test_each_attribute_gets_memory_of_its_own_and_a_trained_one_stays_the_same_object():
    shared, leaf = torch.zeros(2), torch.zeros(2, requires_grad=True)
    new = holding(fc=nn.Linear(1, 1), a=shared, b=shared, c=leaf, d=torch.tensor([0, 0]), e=[nn.Linear(1, 1)])
    values = {name: torch.full((2,), index + 0.5) for index, name in enumerate("abcd")}
    load(new, old := holding(fc=nn.Linear(1, 1), **values, e=[nn.Linear(1, 1)]))
    assert [getattr(new, name)[0].item() for name in "abcd"] == [0.5, 1.5, 2.5, 3.5]
    assert (new.c is leaf, shared.tolist()) == (True, [0, 0])
    assert torch.equal(new.e[0].weight, old.e[0].weight)


@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)],
)
def test_the_stale_weight_of_a_hook_stays_behind(wrap):
    old = wrap(nn.Linear(4, 2)).eval()
    old.weight = torch.full((2, 4), 9.0)
    for new in (wrap(nn.Linear(4, 2)).eval(), nn.Linear(4, 2)):
        report = load(new, old)
        assert not named(report, "load/attribute") | lost(report)
        torch.testing.assert_close(new(X), old(X))


def test_an_rnn_keeps_its_flat_weights_tied():
    old, new = nn.LSTM(4, 2), nn.LSTM(4, 2)
    assert not named(load(new, old), "load/attribute")
    assert new._flat_weights[0] is new.weight_ih_l0


def test_what_has_no_place_is_named_and_left_alone():
    old = holding(
        fc=nn.Linear(1, 1), cache=torch.ones(8), mask=torch.ones(2), gone=np.ones(2), big=torch.tensor(1e9)
    )
    new = holding(fc=nn.Linear(1, 1), cache=torch.zeros(1), mask=None, big=torch.tensor(0.0).half())
    with pytest.warns(MigrationWarning, match="lossy. load/lost-attribute"):
        report = load(new, old)
    assert lost(report) == {"cache", "mask", "gone", "big"}
    assert (new.cache.tolist(), new.mask, hasattr(new, "gone"), new.big.item()) == ([0], None, False, 0)


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, _, inputs):
        return inputs[0] - self.by


def test_the_tensor_of_a_hook_is_named_and_those_of_an_optimizer_are_not_restored():
    old, new = nn.Linear(4, 2), nn.Linear(4, 2)
    for model in (old, new):
        model.register_forward_pre_hook(Shift(torch.ones(4)))
        model.optimizer = torch.optim.Adam(model.parameters())
    old(X).sum().backward()
    old.optimizer.step()
    assert named(load(new, old), "load/lost-attribute") == {"_forward_pre_hooks.<hook 0>.by"}


def test_a_web_of_shared_helpers_is_named_in_place_of_being_searched():
    web = [torch.ones(1)]
    for _ in range(40):
        web = [web, web]
    assert "web" in lost(load(holding(fc=nn.Linear(1, 1)), holding(fc=nn.Linear(1, 1), web=web)))


def test_a_file_reaches_nothing_outside_the_model(monkeypatch):
    monkeypatch.setattr(policies, "LIMIT", 1, raising=False)
    new = holding(fc=nn.Linear(1, 1), code=policies, run=trained)
    old = holding(fc=nn.Linear(1, 1), code={"LIMIT": X}, run={"__globals__": {"LIMIT": X}})
    assert lost(load(new, old)) == {"code.LIMIT", "run.__globals__.LIMIT"}
    assert policies.LIMIT == 1


def test_a_refusal_changes_no_attribute():
    new, data = Policy(), saved(trained())
    with pytest.raises(ckptcompat.UnreadableError):
        ckptcompat.load_state_dict(new, io.BytesIO(data.replace(np.float32([5, 6]).tobytes(), bytes(8))))
    with warnings.catch_warnings(action="error"), pytest.raises(MigrationWarning):
        ckptcompat.load_state_dict(new, io.BytesIO(data))
    assert not new.norm.mean.any()


def test_plain_data_stays_a_state_dict_and_names_them():
    torch.save(trained(), "old.pth")
    assert list(ckptcompat.load("old.pth", model=Policy())) == ["fc.weight", "fc.bias"]
    assert named(ckptcompat.migrate("old.pth", "new.pth"), "read/left-out") == PLAIN


@pytest.mark.slow
@pytest.mark.parametrize(("before", "now"), [("plain", "plain"), ("plain", "buffer"), ("buffer", "plain")])
def test_a_recording_has_them_so_a_file_without_them_fails(before, now):
    torch.save(nn.DataParallel(old := trained(before)), "old.pth")
    options = {"model_args": {"kept": now}}
    ckptcompat.record(FACTORY, "old.pth", "a.npz", python=sys.executable, inputs=[X], **options)
    np.testing.assert_allclose(np.load("a.npz")["output"], old(X).detach())
    assert verified(Policy, "old.pth", reference="a.npz", **options).verdict == "pass"
    ckptcompat.migrate("old.pth", "new.pth")
    assert verified(Policy, "new.pth", reference="a.npz", **options).verdict == "fail"


@pytest.mark.slow
def test_a_reference_that_lacks_one_never_passes_in_silence():
    old, options = Policy(), {"model_args": {"kept": "none"}}
    old.norm.mean = torch.ones(4)
    torch.save(old, "old.pth")
    with pytest.warns(MigrationWarning, match=r"norm\.mean"):
        made = ckptcompat.record(FACTORY, "old.pth", "a.npz", python=sys.executable, inputs=[X], **options)
    assert made.lost_attributes == ("norm.mean",)
    migration = ckptcompat.migrate("old.pth", "new.pth", model=FACTORY, verify=True, inputs=[X], **options)
    reports = [verified(Policy, name, reference="a.npz", **options) for name in ("old.pth", "new.pth")]
    for report in (*reports, migration.verification):
        assert report.verdict == "warn"
        assert "norm.mean" in next(f.names for f in report.findings if f.kind == "lost-attribute")


@pytest.mark.slow
def test_a_zoo_restores_them_and_compares_settings():
    torch.save(old := trained(), "old.pth")
    np.savez("a.npz", input=X, output=old(X).detach())
    old.fc = nn.Bilinear(4, 4, 2)
    old.fc.weight = nn.Parameter(torch.ones(2, 4))
    torch.save(old, "other.pth")
    Path("zoo.toml").write_text(
        f"format = 1\n[defaults]\ndevices = 'cpu'\n"
        f"[[model]]\nname = 'a'\ncheckpoint = 'old.pth'\nfactory = '{FACTORY}'\nreference = 'a.npz'\n"
        "model_args = {kept = 'buffer'}\n"
        f"[[model]]\nname = 'b'\ncheckpoint = 'other.pth'\nfactory = '{FACTORY}'\ninputs = ['3x4']\n"
    )
    good, bad = ckptcompat.check_zoo("zoo.toml").models
    assert (good.findings, [finding.kind for finding in bad.findings]) == ((), ["layer-mismatch"])
    statuses = [{level.name: level.status for level in row.levels}["migrated"] for row in (good, bad)]
    assert statuses == ["passed", "failed"]
