"""What happens on a machine with GPUs, shown on a stand-in. `tests/gpu/` has the tests for real ones."""

import json
import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.utils import checkpoint

import ckptcompat
from ckptcompat.core.options.kinds import split_command
from ckptcompat.verification.gpus import access, reservation
from ckptcompat.verification.gpus.troubles import wants_real_gpu
from ckptcompat.workers.launching import warm_up

from tests.support import stand_in_gpus
from tests.support.healthy_models import ROWS, net
from tests.support.stand_in_gpus import STARTED, exhaust_memory, kernel
from tests.support.verifying import check, summary
from tests.support.zoos import checked, kinds, levels, model, own_cache  # noqa: F401

slow = pytest.mark.slow
PLAIN = net(lambda self, x: self.fc(x))
WITH_KERNEL = net(lambda self, x: kernel(self.fc(x)))


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def gpus(monkeypatch):
    warm_up(stand_in_gpus.__name__, "tests.support.healthy_models")
    return lambda *arguments: stand_in_gpus.install(monkeypatch, *arguments)


def verify(factory, source=None, **options):
    return ckptcompat.verify(factory, source, **{} if "reference" in options else {"inputs": ROWS}, **options)


@slow
@pytest.mark.parametrize(("count", "real"), [(1, ["cuda:0"]), (3, ["cuda:0", "cuda:1"])])
def test_auto_runs_the_simulation_and_then_the_gpus(count, real, gpus):
    gpus(count)
    report = verify(PLAIN)
    assert (summary(report), report.devices) == (("pass", set()), ("cpu", "sim:0", "sim:1", *real))


@slow
def test_what_only_the_simulation_sees_is_found_beside_gpus(gpus):
    def forward(self, x):
        return self.fc(x) + (0 if STARTED in os.environ else len(list(self.parameters())))

    gpus(2)
    report = verify(net(forward))
    assert (report.replication_verdict, report.verdict) == ("fail", "warn")


@slow
@pytest.mark.parametrize(
    ("trouble", "options", "verdict"),
    [
        (stand_in_gpus.old_driver, {}, "warn"),
        (stand_in_gpus.old_driver, {"require_gpus": 2}, "inconclusive"),
        (stand_in_gpus.garble_copies, {"devices": "cuda:0,cuda:1"}, "inconclusive"),
    ],
)
def test_gpus_that_fail_a_sound_model_judge_no_other(trouble, options, verdict, gpus):
    gpus(2, trouble)
    report = verify(PLAIN, **options)
    assert summary(report) == (verdict, {"gpus-unavailable"})
    assert not any(device.startswith("cuda") for device in report.devices)


@slow
def test_gpus_that_hang_leave_the_ranks_to_the_cpu(gpus, monkeypatch):
    monkeypatch.setattr(access, "_SELF_TEST_SECONDS", 0.1)
    gpus(2, stand_in_gpus.hang)
    report = verify(PLAIN, ddp=2)
    assert (summary(report), check(report, "ddp").status) == (("warn", {"gpus-unavailable"}), "passed")
    assert report.devices == ("cpu", "sim:0", "sim:1")


@slow
@pytest.mark.parametrize(("devices", "verdict"), [("auto", "warn"), ("cuda:0,cuda:1", "inconclusive")])
def test_a_zoo_neither_blames_nor_keeps_a_gpu_out_of_memory(devices, verdict, gpus):
    gpus(2)
    table = model(devices=devices) | {"factory": "big.py:make"}
    Path("big.py").write_text(
        "from nets import *\nfrom tests.support.stand_in_gpus import *\nmake = lambda: doing(exhaust_memory)"
    )
    result = checked(table, baseline="known.json", update_baseline=True)["net"]
    assert summary(result) == (verdict, {"out-of-memory"})
    assert levels(result)["replicas"] == ("simulated" if devices == "auto" else "not run")
    assert not list(Path("cache").rglob("*.json"))
    assert json.loads(Path("known.json").read_text())["known_failures"] == {}


def recorded(factor):
    layer, x = nn.Linear(4, 4), torch.randn(5, 4)
    np.savez("reference.npz", input=x.numpy(), output=(factor * layer(x)).detach().numpy())
    return {f"fc.{key}": value for key, value in layer.state_dict().items()}


@slow
@pytest.mark.parametrize(("factor", "found"), [(2, set()), (3, {"reference-mismatch"})])
def test_a_model_with_a_kernel_meets_its_reference_on_a_gpu(factor, found, gpus):
    gpus(2)
    report = verify(WITH_KERNEL, recorded(factor), reference="reference.npz", devices="cuda:1,cuda:0")
    assert (summary(report)[1], report.devices) == (found, ("cuda:1", "cuda:0"))


@slow
@pytest.mark.parametrize(
    ("machine", "devices"), [((0,), "auto"), ((1,), "sim:2"), ((1, stand_in_gpus.old_driver), "auto")]
)
def test_a_model_with_a_kernel_is_not_blamed_for_lack_of_a_gpu(machine, devices, gpus):
    gpus(*machine)
    report = verify(WITH_KERNEL, recorded(2), reference="reference.npz", devices=devices)
    assert (summary(report), len(report.findings)) == (("inconclusive", {"gpus-unavailable"}), 1)
    assert [check(report, name).status for name in ("weights", "forward")] == ["passed", "not run"]


@slow
def test_a_kernel_that_crashes_on_the_cpu_gets_a_gpu_and_a_wrong_input_stays_wrong(gpus):
    gpus(1)
    report = verify(net(lambda self, x: self.fc(x) if STARTED in os.environ else os._exit(1)))
    assert (summary(report), report.devices) == (("pass", set()), ("cuda:0",))
    report = verify(lambda: nn.Linear(3, 3))
    assert (summary(report), report.devices) == (("inconclusive", {"model-error"}), ("cpu",))


@slow
def test_a_model_that_cannot_be_built_without_a_gpu_is_migrated_in_a_zoo(gpus):
    gpus(1)
    table = model(devices="auto") | {"factory": "fused.py:net"}
    Path("fused.py").write_text("from nets import *\nfrom tests.support.stand_in_gpus import *\nkernel(1)")
    result = checked(table, output="out")["net"]
    assert (summary(result), result.devices) == (("pass", set()), ("cuda:0",))
    assert torch.load(result.destination, weights_only=True).keys() == torch.load("net.pth").keys()


@slow
def test_a_kernel_that_runs_out_of_memory_is_no_fault(gpus):
    gpus(1)
    report = verify(
        net(lambda self, x: exhaust_memory() or kernel(x)), recorded(2), reference="reference.npz"
    )
    assert summary(report) == ("inconclusive", {"out-of-memory"})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("0 active drivers ([]). There should only be one."), True),
        (ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)"), True),
        (RuntimeError("Expected x.is_cuda() to be true, but got false."), True),
        (RuntimeError("Not implemented on the CPU"), True),
        (ImportError("libcudart.so.12: cannot open shared object file"), True),
        (ModuleNotFoundError("No module named 'triton'"), False),
        (RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"), False),
        (NotImplementedError("Only available for these backends: [QuantizedCUDA, AutogradCUDA]"), False),
    ],
)
def test_which_errors_ask_for_a_real_gpu(error, expected):
    assert wants_real_gpu(error) is expected


MEETING = """
from nets import *
from tests.support.stand_in_gpus import STARTED

def meet():
    if STARTED in os.environ:
        Path("on", os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        while len(os.listdir("on")) < 2:
            time.sleep(0.01)

make = lambda: doing(meet)
"""


@slow
def test_a_zoo_runs_its_models_side_by_side_on_gpus_of_their_own(gpus):
    """Each waits on its GPUs until another has come."""
    gpus(5)
    Path("on").mkdir()
    Path("meeting.py").write_text(MEETING)
    tables = [model(name, devices="auto", timeout=60) | {"factory": "meeting.py:make"} for name in "ab"]
    assert [kinds(result) for result in checked(*tables, jobs=2, cache=False)] == [[], []]
    first, second = (set(path.name.split(",")) for path in Path("on").iterdir())
    assert len(first | second) == 4
    assert first | second < {"10", "11", "12", "13", "14"}


@slow
def test_a_pass_on_gpus_is_cached_whichever_it_ran_on(gpus):
    gpus(3)
    table = model(devices="auto") | {"factory": "asking.py:net"}
    Path("asking.py").write_text("from nets import *\ntorch.cuda.device_count()")
    with reservation.reserved([0], 3, are_named=True, on_wait=pytest.fail):
        assert levels(checked(table)["net"])["replicas"] == "passed"
    assert checked(table)["net"].cached


def test_a_named_gpu_is_waited_for_and_any_other_is_taken(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    is_waiting, got = threading.Event(), []

    def wait_for_the_first():
        with reservation.reserved([1, 0], 3, are_named=True, on_wait=is_waiting.set) as environment:
            got.append(environment)

    waiter = threading.Thread(target=wait_for_the_first, daemon=True)
    with reservation.reserved([0, 0], 3, are_named=False, on_wait=pytest.fail) as first:
        with reservation.reserved([0, 1], 3, are_named=False, on_wait=pytest.fail) as second:
            assert [e["CUDA_VISIBLE_DEVICES"] for e in (first, second)] == ["GPU-a", "GPU-b,GPU-c"]
        waiter.start()
        assert is_waiting.wait(60)
        assert not got
    waiter.join(60)
    assert "CUDA_VISIBLE_DEVICES" not in got[0]


@slow
def test_under_torchrun_a_rank_keeps_to_its_own_gpu(gpus, monkeypatch):
    launch = {
        "RANK": "2",
        "LOCAL_RANK": "2",
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    gpus(4)
    report = verify(PLAIN)
    assert (summary(report), report.devices) == (("pass", set()), ("cpu", "sim:0", "sim:1", "cuda:2"))


HASTY = """
import torch
from torch.backends import cuda, cudnn

cudnn.benchmark = cuda.matmul.allow_tf32 = True
if hasattr(cudnn, "conv"):  # After this, torch refuses to read the older flag.
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = "tf32", "ieee"

class Net(torch.nn.Tanh):
    def forward(self, x):
        assert not (x.is_cuda and (cudnn.benchmark or cudnn.allow_tf32 or cuda.matmul.allow_tf32))
        return super().forward(x)
"""


@slow
def test_the_models_code_cannot_leave_fast_arithmetic_on(gpus):
    Path("hasty.py").write_text(HASTY)
    gpus(2)
    assert summary(verify("hasty.py:Net", devices="cuda:0,cuda:1")) == ("pass", set())


@slow
def test_nccl_that_cannot_start_leaves_the_ranks_to_the_cpu(gpus):
    gpus(2, break_collectives)
    report = verify(PLAIN, ddp=2)
    assert (summary(report), check(report, "ddp").status) == (("warn", {"ddp-unavailable"}), "passed")
    assert "on the CPU" in check(report, "ddp").detail


def break_collectives():
    def broken(*_, **__):
        raise distributed.DistBackendError("NCCL error: unhandled system error")

    distributed.is_nccl_available, distributed.all_reduce = lambda: False, broken


def test_a_checkpointed_part_is_run_again_with_the_gpus_random_state(monkeypatch):
    """The node is given the fields that it has after a forward pass on a GPU."""
    layer, restored = nn.Linear(2, 2), []
    output = checkpoint.checkpoint(layer, torch.ones(2, requires_grad=True), use_reentrant=True)
    node = output.grad_fn
    node.had_device_in_fwd, node.fwd_devices, node.fwd_device_states = True, [], ["state"]
    monkeypatch.setattr(checkpoint, "set_device_states", lambda _, states: restored.extend(states))
    assert (ckptcompat.find_unused_parameters(layer, output.sum()), restored) == ([], ["state"])


def test_a_command_on_windows_loses_its_quotes_and_keeps_its_backslashes():
    line = r'"C:\Program Files\old\python.exe" -X C:\O' + "'Neil"
    assert split_command(line, is_windows=True) == [r"C:\Program Files\old\python.exe", "-X", r"C:\O'Neil"]
