"""Each check passes a healthy model and fails a faulty one."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import UnreadableError, UsageError, VerificationError

from fixtures import models
from tests.support.healthy_models import ROWS, Net, net
from tests.support.helpers import MAIN, fixture, migrated, reference, spec
from tests.support.verifying import check, outcome, verified

pytestmark = pytest.mark.slow


class Applying(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def against(output, **options):
    """The outcome for a model that returns `output`, against a reference of `recorded`."""
    np.savez("r.npz", input=np.zeros((1, 3)), output=options.pop("recorded").numpy())
    return outcome(lambda: Applying(lambda y: output + 0 * y.sum()), reference="r.npz", **options)


def test_an_old_file_passes_and_the_report_says_what_ran():
    report = ckptcompat.verify(spec("vocoder"), fixture(MAIN), reference=reference(MAIN), devices="sim:2")
    assert (report.verdict, report.devices) == ("pass", ("cpu", "sim:0", "sim:1"))
    assert {check.name: check.status for check in report.checks} == {
        **dict.fromkeys(["weights", "forward", "backward", "reference", "resume", "replicas"], "passed"),
        "ddp": "not run",
    }
    assert "simulated" in report.checks[5].detail
    assert report.migration.needs_migration


def test_only_a_reference_catches_a_slightly_wrong_weight():
    checkpoint, _ = migrated(fixture(MAIN))
    checkpoint["state_dict"]["up.bias"] += 1e-3
    assert outcome(models.vocoder, checkpoint, inputs=["2x4x5"]) == ("pass", set())
    assert outcome(models.vocoder, checkpoint, reference=reference(MAIN)) == ("fail", {"reference-mismatch"})
    assert outcome(models.vocoder, checkpoint, reference=reference(MAIN), atol=0.01) == ("pass", set())


def test_a_changed_default_is_caught():
    name = "0.3.1/upsample_default"
    assert outcome(models.upsampler, fixture(name), reference=reference(name))[0] == "fail"
    assert (
        outcome(lambda: models.upsampler(align_corners=True), fixture(name), reference=reference(name))[0]
        == "pass"
    )


def test_the_input_gradient_is_compared_too():
    recorded = dict(np.load(reference(MAIN)))
    np.savez("r.npz", **recorded | {"input_grad": recorded["input_grad"] * 1.01})
    report = ckptcompat.verify(models.vocoder, fixture(MAIN), reference="r.npz")
    assert [finding.names for finding in report.findings] == [("input_grad",)]


@pytest.mark.parametrize(
    ("output", "recorded", "verdict"),
    [
        ([1.0, -1e9, -1e9, -1e9], [1.1, -1e9, -1e9, -1e9], "fail"),
        ([1.0, -torch.inf], [1.0, -torch.inf], "pass"),
        ([1.0, 2.0], [1.0, -torch.inf], "fail"),
        ([1.0, 2.0], [1.0, torch.nan], "fail"),
        ([1.0, 1.0], [[1.0], [1.0]], "fail"),
        ([200.0, 100.0, 1e-3], [200.0, 100.0, 0.0], "pass"),
        ([0.0, 0.0], [1e-8, 1e-8], "warn"),
    ],
)
def test_the_comparison_is_neither_fooled_nor_fussy(output, recorded, verdict):
    assert against(torch.tensor(output), recorded=torch.tensor(recorded))[0] == verdict


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda y: {"a": [y], "b": y.argmax()}, ("pass", set())),
        (lambda y: y / 0, ("fail", {"non-finite-output"})),
        (lambda y: (y * 0).sqrt(), ("fail", {"non-finite-gradient"})),
        (lambda y: y.sigmoid().mul_(2), ("fail", {"model-error"})),
        (lambda y: y.view(7, 7), ("inconclusive", {"model-error"})),
        (lambda y: exit(0), ("inconclusive", {"model-error"})),
        (lambda y: None, ("inconclusive", {"no-output"})),
        (lambda y: y.detach(), ("warn", {"no-gradient"})),
    ],
)
def test_forward_and_backward(function, expected):
    assert outcome(lambda: Applying(function), inputs=["4x3"]) == expected


def test_a_model_that_loaded_nothing_does_not_pass():
    assert outcome(models.mlp, {"x.weight": torch.ones(1)}, inputs=["5x6"]) == (
        "fail",
        {"missing-keys", "unexpected-keys"},
    )


def test_a_model_that_ignores_the_file_does_not_pass():
    class Deaf(nn.Linear):
        def _load_from_state_dict(self, *_):
            pass

    state = {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    assert outcome(lambda: Deaf(2, 2), state, inputs=["1x2"]) == ("fail", {"not-loaded"})


def test_nan_in_a_weight_that_the_input_never_reaches():
    state = nn.Embedding(1000, 2).state_dict()
    state["weight"][999] = torch.nan
    assert outcome(lambda: nn.Embedding(1000, 2), state, inputs=[torch.tensor([0])]) == (
        "fail",
        {"non-finite-weight"},
    )


def test_a_parameter_outside_the_state_dict_is_named():
    def forgetful():
        model = nn.Linear(2, 2)
        model._register_state_dict_hook(lambda _, state, *rest: state.__delitem__("bias"))
        model._register_load_state_dict_pre_hook(lambda state, *_: state.update(bias=model.bias))
        return model

    assert outcome(forgetful, forgetful().state_dict(), inputs=["1x2"]) == ("warn", {"unsaved-parameter"})


def test_a_waived_key_is_said_to_stay_as_built():
    state = {"weight": torch.ones(2, 2)}
    report = ckptcompat.verify(
        lambda: nn.Linear(2, 2), state, inputs="1x2", allow_missing="bias", devices="cpu"
    )
    assert "still as built: bias" in check(report, "weights").detail


def test_what_the_models_own_hook_converts_counts_as_loaded():
    def convert(state, prefix, *_):
        if "gamma" in state:
            state["weight"] = state.pop("gamma") * 2

    def factory():
        model = nn.Linear(2, 2)
        model._register_load_state_dict_pre_hook(convert)
        return model

    report = verified(factory, {"gamma": torch.ones(2, 2), "bias": torch.ones(2)}, inputs="1x2")
    assert report.exit_code == 0
    assert "own hooks fill weight" in check(report, "weights").detail


def test_a_model_on_the_meta_device_is_loaded_and_replicated():
    state = nn.Linear(4, 2).state_dict()
    assert outcome(lambda: nn.Linear(4, 2, device="meta"), state, inputs=ROWS, devices="sim:2") == (
        "pass",
        set(),
    )


def test_without_an_input_that_runs_there_is_no_verdict():
    assert outcome(lambda: Applying(lambda y: y["logits"])) == ("inconclusive", {"no-input"})


@pytest.mark.parametrize(
    ("factory", "inputs"),
    [
        (models.word_model, ["7x3:int64"]),
        (lambda: nn.Embedding(4, 2, sparse=True), "5:long"),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.LazyLinear(2)).double(), ["5x6"]),
        (lambda: nn.Bilinear(2, 3, 1), ["4x2", torch.ones(4, 3)]),
        (models.conv_net, ["5x3x8x8:float32"]),
    ],
)
def test_healthy_models_pass(factory, inputs):
    assert outcome(factory, inputs=inputs) == ("pass", set())


def test_the_callers_random_state_and_grad_mode_are_untouched():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    with torch.no_grad():
        assert ckptcompat.verify(models.conv_net, inputs=["5x3x8x8"]).verdict == "pass"
        assert not torch.is_grad_enabled()
    assert states() == before


def test_an_instance_is_refused_since_it_would_be_overwritten():
    with pytest.raises(UsageError, match="factory"):
        ckptcompat.verify(models.vocoder(), fixture(MAIN))


@pytest.mark.parametrize(
    "arrays",
    [
        {"input": np.zeros(1)},
        {"input": np.array([{}]), "output": np.zeros(1)},
        {"input": np.zeros(1), "output": np.zeros(1), "format_version": 4},
    ],
)
def test_a_bad_reference_is_named(arrays):
    np.savez("r.npz", **arrays)
    with pytest.raises(UnreadableError, match=r"r\.npz"):
        ckptcompat.verify(models.mlp, reference="r.npz")


def test_migrate_keeps_only_what_verifies():
    name = "0.3.1/upsample_default"
    options = {"verify": True, "reference": reference(name)}
    with pytest.raises(VerificationError, match="Nothing was written") as failure:
        ckptcompat.migrate(fixture(name), "new.pth", model=models.upsampler, **options)
    assert failure.value.report.verdict == "fail"
    assert not list(Path().iterdir())
    report = ckptcompat.migrate(fixture(name), "new.pth", model=lambda: models.upsampler(True), **options)
    assert report.verification.verdict == "pass"
    assert Path("new.pth").exists()


def _remembering(self, x):
    self.hidden = self.cell(x, self.hidden)
    return self.fc(self.hidden)


def test_a_model_that_keeps_its_hidden_state_is_not_run_twice():
    factory = net(_remembering, cell=lambda: nn.GRUCell(4, 4), hidden=None)
    model, x = factory(), torch.randn(5, 4, requires_grad=True)
    output = model(x)
    np.savez(
        "r.npz", input=x.detach(), output=output.detach(), input_grad=torch.autograd.grad(output.sum(), x)[0]
    )
    # The first hidden state is zero, so its weights take no part.
    assert outcome(factory, model.state_dict(), reference="r.npz") == ("warn", {"not-covered"})
    assert outcome(factory, inputs=ROWS) == ("pass", set())
    assert outcome(factory, inputs=ROWS, devices="sim:2") == ("warn", {"state-lost"})


def test_an_input_need_not_take_a_gradient():
    factory = net(lambda self, x: self.fc(torch.from_numpy(np.tanh(x.numpy()))))
    model, x = factory(), torch.randn(5, 4)
    np.savez("r.npz", input=x, output=model(x).detach())
    assert outcome(factory, model.state_dict(), reference="r.npz") == ("pass", set())
    assert outcome(factory, inputs=ROWS) == ("pass", set())


def test_a_model_that_only_runs_without_gradients():
    factory = net(lambda self, x: self.fc(x) if self.training else torch.tensor(self.fc(x).numpy()))
    assert outcome(factory, inputs=ROWS) == ("warn", {"no-gradient"})


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda s, x: s.fc(x.log()), ("warn", {"input-domain"})),
        (lambda s, x: s.fc(x.acosh()), ("warn", {"input-domain"})),
        (lambda s, x: s.fc(torch.where(x > 0, x.sqrt(), 0)), ("warn", {"input-domain"})),
        (lambda s, x: s.fc((x - 5).sqrt()), ("inconclusive", {"input-domain"})),
        (lambda s, x: s.fc(x).masked_fill(torch.eye(5, 4).bool(), -torch.inf), ("warn", {"masked-output"})),
        (lambda s, x: s.fc(x) + torch.ones(5, 4).tril().log(), ("warn", {"masked-output"})),
        (lambda s, x: s.fc(x).masked_fill(x < 9, -torch.inf).softmax(1), ("inconclusive", {"input-domain"})),
        (lambda s, x: s.fc(x) * (s.fc.bias - 9).sqrt(), ("fail", {"non-finite-output"})),
        (lambda s, x: s.fc(x) / (0 * s.fc.bias), ("fail", {"non-finite-output"})),
        (lambda s, x: -(s.fc(x).abs() + 1e3).exp(), ("fail", {"non-finite-output"})),
    ],
)
def test_nan_is_laid_to_the_input_only_if_it_may_be_the_inputs_doing(forward, expected):
    assert outcome(net(forward), inputs=ROWS) == expected


def test_nan_on_a_real_input_fails_and_names_the_call():
    (finding,) = verified(net(lambda s, x: s.fc(x.log())), inputs=[-torch.ones(5, 4)]).findings
    assert (finding.severity, "which log first made" in finding.message) == ("fail", True)
    assert finding.location.startswith(__file__)


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [("norm.running_var", -1.0, "negative-variance"), ("embed.weight", torch.inf, "non-finite-weight")],
)
def test_nan_from_bad_weights_fails(key, value, kind):
    state = models.critic().state_dict()
    state[key][0] = value
    assert outcome(models.critic, state, inputs=["5x6"]) == ("fail", {kind, "non-finite-output"})


def test_without_a_reference_the_report_says_what_was_not_checked():
    assert (
        "equality with the original was not checked"
        in check(verified(models.mlp, inputs="5x6"), "reference").detail
    )


def _save_inputs():
    x, mask = torch.full((5, 4), 2.0), torch.ones(5, 4)
    np.save("x.npy", x)
    np.savez("in.npz", **{"input.0": x, "input.mask": mask})
    torch.save({"x": x, "mask": mask}, "in.pt")
    Path("make.py").write_text("import torch\ndef batch(): return torch.full((5, 4), 2.0), torch.ones(5, 4)")


@pytest.mark.parametrize(
    "inputs",
    [
        ["5x4:2..2", "mask=5x4:int64:1..1"],
        {"x": "5x4:float32:2..2", "mask": np.ones((5, 4), "float32")},
        ["x.npy", "mask=5x4:bool:1..1"],
        Path("in.npz"),
        "in.pt",
        "make.py:batch",
        lambda: {"x": torch.full((5, 4), 2.0), "mask": 1},
    ],
)
def test_each_form_of_input_arrives(inputs):
    def forward(self, x, mask):
        assert (x * mask).tolist() == [[2] * 4] * 5
        return self.fc(x)

    _save_inputs()
    assert outcome(net(forward), inputs=inputs) == ("pass", set())


def test_a_written_reference_may_have_several_inputs_and_outputs():
    model = Net(lambda self, x, scale: (self.fc(x), {"scaled": x * scale}))
    x, scale = torch.randn(2, 4), torch.rand(2, 4)
    arrays = {
        "input.0": x,
        "input.scale": scale,
        "output.0": model.fc(x).detach(),
        "output.1.scaled": x * scale,
    }
    np.savez("r.npz", format_version=2, **arrays, **{"input_grad.scale": x})
    assert outcome(lambda: model, reference="r.npz") == ("pass", set())
    np.savez("r.npz", format_version=2, **arrays | {"output.1.scaled": x, "output.2": x})
    assert set(verified(lambda: model, reference="r.npz").findings[0].names) == {
        "output.1.scaled",
        "output.2",
    }


def test_the_factory_takes_arguments():
    arguments = {"in_features": 3, "out_features": 2, "dtype": torch.float64}
    assert ckptcompat.verify("torch.nn:Linear", inputs="5x3:float64", model_args=arguments).verdict == "pass"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rtol": 0.1}, "Add `reference=`"),
        ({"atol": 0}, "Add `reference=`"),
        ({"reference": "r.npz", "rtol": "1"}, "not a tolerance"),
        ({"reference": {"input": 1}}, "not a path"),
        ({"reference": "r.npz", "inputs": "5x6"}, "its own input"),
        ({"devices": "sim:1"}, "not a list of devices"),
        ({"devices": "gpu"}, "not a list of devices"),
        ({"devices": "sim:2", "require_gpus": 2}, "no real GPU"),
        ({"ddp": 1}, "2 or more"),
        ({"batch_dim": -1}, "0 or more"),
        ({"timeout": 0}, "not a time"),
        ({"model_args": ["a"]}, "names no argument"),
        ({"model_args": {"width": 1}}, "unexpected keyword"),
        ({"inputs": "5x6:float32:3..1"}, "not a shape"),
        ({"inputs": "absent.py:batch"}, "no Python file"),
        ({"inputs": "5x6", "loss": 1}, "not a function"),
        ({"inputs": "5x6", "loss": lambda output: 1.0}, "not a floating-point tensor"),
        ({"inputs": "5x6", "loss": lambda output: output["a"]}, "the loss raised"),
    ],
)
def test_a_wrong_argument(options, cause):
    with pytest.raises(UsageError, match=cause):
        ckptcompat.verify(models.mlp, **options)


def test_a_layer_that_no_file_can_set_is_named():
    def factory():
        model = nn.Sequential(nn.Linear(4, 4))
        model.heads, model.aliases = [nn.Linear(4, 2)], [model[0]]
        model.teacher = [nn.Linear(4, 2).requires_grad_(False)]
        return model

    (finding,) = verified(factory, factory().state_dict(), inputs=["5x4"]).findings
    assert (finding.kind, finding.names) == ("unsaved-parameter", ("heads",))
