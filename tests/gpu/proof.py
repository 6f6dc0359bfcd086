"""The plugin of `make test-gpu`: it insists on a GPU, and prints real and simulated verdicts side by side."""

import pytest
import torch

from tests.gpu.machine import GPUS

_rows = []


def pytest_sessionstart():
    if not GPUS:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        pytest.exit(f"torch {torch.__version__}, built with {build}, can use no GPU here", returncode=1)


def pytest_runtest_logreport(report):
    if report.when == "call":
        _rows.extend((*value, report.outcome) for name, value in report.user_properties if name == "verdicts")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("verdicts")
    rows = [("model", "devices", "simulated", "real", "test"), *_rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        terminalreporter.line("  ".join(map(str.ljust, row, widths)).rstrip())
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(GPUS))
    terminalreporter.line(f"\ntorch {torch.__version__} on {names}")
    if GPUS < 2:
        terminalreporter.line("With one GPU, nothing between GPUs was tried: no copy, and no NCCL.")
