"""A stdout that is full, closed or abandoned, in real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")]

COMMANDS = [
    "--version",
    "--help",
    "migrate old.pth",
    "migrate old.pth --check --json",
    "inspect old.pth",
    "inspect absent.pth --json",
    "diff old.pth old.pth",
    "rules",
    "zoo . --list",
]
buffering = pytest.mark.parametrize("unbuffered", ["", "1"])


def run(command, unbuffered="", before="pass", **streams):
    torch.save({"module.weight": torch.ones(2)}, "old.pth")
    return subprocess.run(
        [sys.executable, "-B", "-c", f"{before}; import ckptcompat.__main__", *command.split()],
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        text=True,
        **{"stderr": subprocess.PIPE} | streams,
    )


@buffering
@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk(command, unbuffered):
    with Path("/dev/full").open("w") as full:
        done = run(command, unbuffered, stdout=full)
    assert done.returncode == 3
    assert done.stderr.splitlines()[-2] == "error: stdout: cannot write it: No space left on device"
    assert "Traceback" not in done.stderr


@buffering
@pytest.mark.parametrize("command", COMMANDS)
def test_a_pipe_without_a_reader(command, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(command, unbuffered, stdout=writer)
    os.close(writer)
    assert (done.returncode, "Error" in done.stderr) == (1, False)


@buffering
def test_a_report_that_fits_only_in_part(unbuffered):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100))"
    with Path("report.txt").open("w") as file:
        done = run("rules", unbuffered, limit, stdout=file)
    assert (done.returncode, "too large" in done.stderr) == (3, True)


@buffering
def test_stderr_on_the_same_full_disk(unbuffered):
    with Path("/dev/full").open("w") as full:
        assert run("migrate old.pth", unbuffered, stdout=full, stderr=full).returncode == 3
    assert list(torch.load("old.migrated.pth", weights_only=True)) == ["weight"]


def test_a_closed_stdout():
    done = run("rules", preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr.splitlines()[0]) == (
        3,
        "error: stdout: cannot write it: it is closed",
    )
