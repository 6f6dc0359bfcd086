"""The checks on replicas find each fault, and leave healthy models alone."""

import importlib
import linecache
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ckptcompat.verification import simulation
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.checks import single
from ckptcompat.verification.replicas import stage
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder
from ckptcompat.verification.simulation.patches import simulated_gpus
from ckptcompat.verification.simulation.same_device import SameDeviceMode

from fixtures import models
from tests.support.faulty_models import FAULTY, listed
from tests.support.healthy_models import HEALTHY, ROWS, net
from tests.support.helpers import MAIN, fixture, jit, reference
from tests.support.verifying import check, outcome, summary, verified

GPUS = torch.cuda.device_count()

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have", "ignore:.*torch.jit.script")


def after_stage(check_stage, factory, inputs, *arguments, **fields):
    """Run one stage in this process, where a test's patches reach it. `fields` are the ReportBuilder's."""
    report = ReportBuilder("model", **fields)
    check_stage(VerifyCall(factory, inputs=inputs), report, *arguments)
    return report


def assert_unavailable(report):
    found = [(finding.kind, finding.severity) for finding in report.findings]
    assert found == [("replicas-unavailable", "inconclusive")]


def assert_sound_on_the_cpu():
    report = after_stage(single.check, models.mlp, ["5x6"])
    assert (report.findings, report.check("backward").status) == ([], "passed")


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes(name, request):
    if name in ("lazy", "fourier") and torch.__version__ < (2, 4):
        request.applymarker(
            pytest.mark.xfail(strict=True, reason="this torch's dispatch modes cannot run it")
        )
    if name == "scripted":
        jit()  # Its skip would not get out of the model's process.
    factory, inputs, *options = HEALTHY[name]
    report = verified(factory, inputs=inputs, **{"devices": "sim:2", **dict(*options)})
    assert report.findings == ()
    assert check(report, "replicas").status == "passed"
    assert "agree with one device in eval and train mode" in check(report, "replicas").detail


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named(name):
    factory, inputs, verdict, kind, culprit = FAULTY[name]
    report = verified(factory, inputs=inputs, devices="sim:2")
    assert summary(report) == (verdict, {kind})
    assert culprit in report.findings[0].names
    assert report.findings[0].fix
    assert check(report, "backward").status == "passed"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("list", "shared-across-replicas"),
        ("lambda", "shared-across-replicas"),
        ("unregistered layer", "unregistered-module"),
        ("unregistered tensor", "unregistered-tensor"),
        ("arange", "created-on-cpu"),
        ("cuda:0", "device-mismatch"),
        ("silent penalty", "replica-mismatch"),
        ("hidden state", "output-not-batched"),
        ("unused", "unused-parameter"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_the_code_for_real_gpus_names_faults_without_the_simulations_help(name, kind):
    """It runs on simulated GPUs here, but is not told so. That says nothing of real ones."""
    factory, inputs, *_, culprit = FAULTY[name]
    with simulated_gpus(2):
        report = after_stage(stage.check, factory, inputs, False, [0, 1], traits=ModelTraits(trains=True))
    assert [finding.kind for finding in report.findings] == [kind]
    assert culprit in report.findings[0].names or kind == "device-mismatch"


@pytest.mark.slow
def test_a_finding_has_the_line_and_only_the_attribute_at_fault():
    (finding,) = verified(listed, inputs=ROWS, devices="sim:2").findings
    file, _, line = finding.location.rpartition(":")
    assert "self.stack[0](x)" in linecache.getline(file, int(line))
    assert "for_optimizer" not in finding.names


@pytest.mark.slow
def test_an_exception_names_its_type_and_its_replica():
    (finding,) = verified(FAULTY["exception"][0], inputs=ROWS, devices="sim:2").findings
    assert (finding.kind, finding.names) == ("replica-error", ("forward",))
    assert "cuda:1 raised KeyError" in finding.message


@pytest.mark.slow
@pytest.mark.skipif(GPUS > 0, reason="auto would take the real GPUs")
def test_under_auto_a_fault_warns_and_the_report_says_that_it_was_simulated():
    report = verified(listed, inputs=ROWS, devices="auto")
    assert summary(report) == ("warn", {"shared-across-replicas"})
    assert report.devices == ("cpu", "sim:0", "sim:1")
    assert (check(report, "replicas").status, report.exit_code) == ("failed", 0)
    assert "simulated" in check(report, "replicas").detail


@pytest.mark.slow
def test_cpu_runs_no_replica():
    report = verified(listed, inputs=ROWS, devices="cpu")
    assert (report.verdict, report.devices, check(report, "replicas").status) == ("pass", ("cpu",), "not run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"devices": f"cuda:0,cuda:{GPUS}"},
        {"devices": f"cuda:{GPUS}"},
        {"devices": "auto", "require_gpus": GPUS + 1},
    ],
)
def test_missing_gpus_are_not_simulated(options):
    report = verified(models.mlp, inputs=["5x6"], **options)
    assert (summary(report), report.exit_code) == (("inconclusive", {"gpus-unavailable"}), 4)
    assert report.devices == ("cpu",)


def test_a_simulation_that_misses_a_known_fault_gives_no_verdict(monkeypatch):
    monkeypatch.setattr(SameDeviceMode, "_common_tag", lambda *_: None)
    assert_unavailable(after_stage(stage.check, listed, ROWS, True, [0, 1]))


@pytest.mark.parametrize(
    "part",
    [
        "torch.nn.parallel.comm.reduce_add_coalesced",
        "torch.utils._python_dispatch._disable_current_modes",
        "torch._C.DisableTorchFunction",
    ],
)
def test_a_torch_without_a_private_part_gives_no_verdict(part, monkeypatch):
    monkeypatch.delattr(part)
    for advisory in ((), ("replicas",)):  # As under sim:2, and as under auto.
        assert_unavailable(after_stage(stage.check, models.mlp, ["5x6"], True, [0, 1], advisory=advisory))
    needs_gpu = ModelTraits(needs_gpu=True)
    assert_unavailable(after_stage(single.check, lambda: models.mlp().cuda(), ["5x6"], traits=needs_gpu))
    assert_sound_on_the_cpu()


def test_a_simulation_that_cannot_be_imported_leaves_the_other_checks(monkeypatch):
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    for name in ("same_device", "patches", "self_test"):
        monkeypatch.delitem(sys.modules, f"{simulation.__name__}.{name}", raising=False)
        monkeypatch.delattr(simulation, name, raising=False)
    assert_unavailable(after_stage(stage.check, models.mlp, ["5x6"], True, [0, 1]))
    assert_sound_on_the_cpu()


def asks_for_cuda(*_):
    raise RuntimeError("Found no NVIDIA driver on your system")


@pytest.mark.parametrize("hook", ["forward_pre", "full_backward_pre", "load_state_dict_post"])
def test_an_error_for_want_of_cuda_asks_for_a_simulated_gpu(hook):
    def factory():
        model = models.mlp()
        getattr(model, f"register_{hook}_hook")(asks_for_cuda)
        return model

    report = ReportBuilder("model")
    single.check(VerifyCall(factory, models.mlp().state_dict(), inputs=["5x6"]), report)
    assert ([finding.kind for finding in report.findings], report.traits.needs_gpu) == (["model-error"], True)


def test_another_error_does_not_ask_for_a_simulated_gpu():
    report = after_stage(single.check, models.mlp, ["5x7"])
    assert ([finding.kind for finding in report.findings], report.traits.needs_gpu) == (
        ["model-error"],
        False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "fc"])
def test_a_compiled_module_is_named(name):
    def factory():
        model = net(lambda self, x: self.fc(x).relu())()
        if name:
            model.fc = torch.compile(model.fc, backend="eager", fullgraph=True)
        return model if name else torch.compile(model, backend="eager")

    for findings in (
        verified(factory, inputs=ROWS, devices="sim:2").findings,
        after_stage(stage.check, factory, ROWS, True, [0, 1]).findings,
    ):
        assert [(f.kind, f.names[0]) for f in findings] == [
            ("shared-across-replicas", name or "torch.compile")
        ]
    assert not torch._dynamo.config.disable


@pytest.mark.slow
def test_a_tensor_outside_the_model_is_on_the_cpu():
    torch.save(torch.ones(2), "mean.pt")
    source = CHOOSING.replace(
        "from settings import device", "MEAN = torch.load('mean.pt', weights_only=True)"
    )
    Path("outside.py").write_text(source.replace("torch.ones(2, device=device)", "MEAN"))
    (finding,) = verified("outside.py:make", inputs=ROWS, devices="sim:2").findings
    assert (finding.kind, finding.names) == ("unregistered-tensor", ("MEAN",))
    mean = torch.ones(4)  # With a GPU in sight, a caller might have put it there.

    class Capturing(nn.Identity):
        def forward(self, x):
            return x + mean

    assert outcome(Capturing, inputs=ROWS, devices="sim:2") == ("inconclusive", {"device-chosen-early"})


@pytest.mark.slow
def test_a_batch_that_cannot_be_split_is_no_pass():
    one_row_only = net(lambda self, x: self.fc(x.view(1, 4)))
    assert outcome(one_row_only, inputs=["1x4"], devices="sim:2") == ("inconclusive", {"batch-too-small"})


@pytest.mark.slow
@pytest.mark.parametrize("factory", [models.vocoder, models.vocoder_parametrized])
def test_a_migrated_weight_norm_without_a_dim_trains_on_replicas(factory):
    report = verified(factory, fixture(MAIN), reference=reference(MAIN), devices="sim:2")
    assert summary(report) == ("pass", set())
    assert "outputs and gradients agree with one device in eval and train" in check(report, "replicas").detail


@pytest.mark.slow
def test_the_loss_decides_what_is_unused():
    two_heads = net(lambda self, x: (self.fc(x), self.aux(x)), aux=lambda: nn.Linear(4, 1))
    assert outcome(two_heads, inputs=ROWS, devices="sim:2") == ("pass", set())
    report = verified(two_heads, inputs=ROWS, devices="sim:2", loss=lambda output: output[0])
    assert [finding.names for finding in report.findings] == [("aux.weight", "aux.bias")]


CHOOSING = """
import torch
from settings import device

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.ones(2, device=device)

def make():
    return Net(4, 2)
"""


@pytest.mark.slow
def test_a_device_that_is_chosen_on_import_is_chosen_again_for_replicas():
    Path("settings.py").write_text("import torch\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'")
    Path("choosing.py").write_text(CHOOSING)
    assert outcome("choosing.py:make", inputs=ROWS, devices="sim:2") == ("pass", set())


@pytest.mark.slow
def test_a_device_that_the_caller_chose_is_not_held_against_the_model():
    script = {"device": torch.device("cpu"), "__name__": "script"}
    exec(compile(CHOOSING.replace("from settings import device", ""), "script.py", "exec"), script)
    assert outcome(script["make"], inputs=ROWS, devices="sim:2") == ("inconclusive", {"device-chosen-early"})


def test_an_installed_library_is_not_shown_the_simulated_gpus(monkeypatch):
    Path("site/gadgets-1.dist-info").mkdir(parents=True)
    Path("site/gadgets.py").write_text("import torch\ndef has_gpu(): return torch.cuda.is_available()")
    monkeypatch.syspath_prepend(Path("site").resolve())
    with simulated_gpus(2):
        assert (torch.cuda.is_available(), importlib.import_module("gadgets").has_gpu()) == (True, False)


@pytest.mark.slow
def test_bert():
    import transformers  # It takes seconds, which only this test should pay.

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    inputs = ["input_ids=5x7:int64:1..49", "attention_mask=5x7:int64:1..1"]
    weights = transformers.BertModel(config).state_dict()
    report = verified(lambda: transformers.BertModel(config), weights, inputs=inputs, devices="sim:2")
    assert summary(report) == ("pass", set())
