"""A model runs in other processes, so whatever it does ends in a report and the caller is untouched."""

import ctypes
import io
import linecache
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ckptcompat
from ckptcompat.workers import launching

from fixtures import models
from tests.support.healthy_models import ROWS, net
from tests.support.helpers import MAIN, assert_same, fixture, snapshot
from tests.support.verifying import check, summary

pytestmark = pytest.mark.slow

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def line_of(finding):
    file, _, line = finding.location.rpartition(":")
    return linecache.getline(file, int(line))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: os._exit(0), "exited with status 0"),
        pytest.param(lambda self, x: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL", marks=on_linux),
        pytest.param(lambda self, x: ctypes.string_at(0), "SIGSEGV", marks=on_linux),
    ],
)
def test_a_model_that_kills_its_process(forward, cause):
    report = ckptcompat.verify(net(forward), inputs=ROWS)
    assert summary(report) == ("inconclusive", {"crash"})
    assert cause in report.findings[0].message
    assert [check(report, name).status for name in ("weights", "forward")] == ["passed", "not run"]


@on_linux
def test_a_model_that_hangs_is_ended_with_what_it_started():
    def forward(self, x):
        Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)

    # Long enough to reach forward on torch 2.3, which imports SymPy on the way.
    report = ckptcompat.verify(net(forward), inputs=ROWS, timeout=8)
    assert summary(report) == ("inconclusive", {"timeout"})
    assert "time.sleep(600)" in line_of(report.findings[0])
    eventually(lambda: has_ended(Path("child").read_text()))


def test_the_callers_default_dtype_holds_for_the_model():
    factory = net(lambda self, x: self.fc(x) @ torch.eye(4, dtype=torch.float64))
    torch.set_default_dtype(torch.float64)
    try:
        assert ckptcompat.verify(factory, inputs=ROWS, devices="cpu").verdict == "pass"
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("devices", ["sim:2", "auto"])
def test_a_crash_on_replicas_is_inconclusive_and_keeps_the_earlier_checks(devices):
    report = ckptcompat.verify(
        net(lambda s, x: os._exit(3) if x.is_cuda else s.fc(x)), inputs=ROWS, devices=devices
    )
    assert summary(report) == ("inconclusive", {"crash"})
    assert [check(report, name).status for name in ("backward", "replicas")] == ["passed", "not run"]


def test_a_captured_model_and_torch_itself_are_untouched():
    model, weights = models.conv_net(), models.conv_net().state_dict()
    before = snapshot(model), torch.get_rng_state()

    def meddling():
        torch.set_default_dtype(torch.float64)
        return model.double()

    assert ckptcompat.verify(meddling, weights, inputs=["5x3x8x8"], devices="sim:2").verdict == "pass"
    assert_same((snapshot(model), torch.get_rng_state()), before)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.get_default_dtype() is torch.float32


def test_an_open_file_is_read_and_left_where_it_was():
    with fixture(MAIN).open("rb") as file:
        report = ckptcompat.verify(models.vocoder, file, inputs=["2x4x5"], devices="cpu")
        assert (report.verdict, report.migration.source, file.tell()) == ("pass", str(fixture(MAIN)), 0)
    stream = io.BytesIO(fixture(MAIN).read_bytes())
    assert ckptcompat.verify(models.vocoder, stream, inputs=["2x4x5"], devices="cpu").verdict == "pass"
    with pytest.raises(ckptcompat.UsageError, match="binary"):
        ckptcompat.verify(models.vocoder, io.StringIO("text"))


def test_a_factory_that_cannot_travel_is_explained():
    lock = threading.Lock()
    with pytest.raises(ckptcompat.UsageError, match=r"cannot be pickled(.|\n)*file\.py:name"):
        ckptcompat.verify(lambda: lock and models.mlp(), inputs=["5x6"])


def test_threads_may_verify_at_once():
    with ThreadPoolExecutor(3) as pool:
        reports = pool.map(
            lambda n: ckptcompat.verify(models.mlp, inputs=[f"5x{n}"], devices="cpu"), [6, 7, 6]
        )
    assert [report.verdict for report in reports] == ["pass", "inconclusive", "pass"]


def test_where_forking_is_not_safe_an_interpreter_is_started(monkeypatch, capsys):
    monkeypatch.setattr(launching, "CAN_FORK", False)
    report = ckptcompat.verify(lambda: print("built") or models.mlp(), inputs=["5x6"], devices="cpu")
    assert report.verdict == "pass"
    assert "built" in capsys.readouterr().err


UNGUARDED = """
import sys, ckptcompat
print("started", flush=True)
report = ckptcompat.verify("torch.nn:Tanh", inputs="5x4", devices="sim:2")
print(report.verdict, "torch" in sys.modules, flush=True)
ckptcompat.verify("hanging.py:make", inputs="5x4")
"""
HANGING = """
import os, pathlib, time
pathlib.Path("pids.part").write_text(f"{os.getpid()} {os.getppid()}")
os.rename("pids.part", "pids")
time.sleep(600)
"""


@on_linux
@pytest.mark.parametrize("number", [signal.SIGINT, getattr(signal, "SIGKILL", 9)])
def test_a_script_needs_no_guard_and_no_torch_and_leaves_no_process(number, tmp_path):
    Path("script.py").write_text(UNGUARDED)
    Path("hanging.py").write_text(HANGING)
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "env": os.environ | {"TMPDIR": str(tmp_path)},
    }
    restore = (
        "import runpy, signal; signal.signal(2, signal.default_int_handler); "  # A shell's `&` ignores it.
    )
    command = [sys.executable, "-c", restore + "runpy.run_path('script.py', run_name='__main__')"]
    with subprocess.Popen(command, text=True, **options) as process:
        eventually(lambda: Path("pids").exists() or process.poll() is not None)
        process.send_signal(number)
        assert process.stdout.read().split() == ["started", "pass", "False"]
    eventually(lambda: all(map(has_ended, Path("pids").read_text().split())))


@on_linux
@pytest.mark.parametrize("command", [["verify"], ["record", "-o", "r.npz"]], ids=lambda words: words[0])
def test_a_cancelled_command_leaves_no_process_and_no_file(command):
    Path("hanging.py").write_text(HANGING)
    Path("scratch").mkdir()
    torch.save({"weight": torch.ones(1)}, "old.pth")
    words = sys.executable, "-m", "ckptcompat", *command, "old.pth", "--model=hanging.py:make", "--input=5x4"
    with subprocess.Popen(words, env=os.environ | {"TMPDIR": str(Path("scratch").resolve())}) as process:
        eventually(lambda: Path("pids").exists() or process.poll() is not None)
        process.terminate()
    assert process.returncode == 143
    eventually(lambda: has_ended(Path("pids").read_text().split()[0]))
    assert not list(Path().rglob("*ckptcompat-*"))
