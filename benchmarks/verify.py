"""Times `ckptcompat verify` of GPT-2 beside a script that builds, loads and runs one pass, as whole commands.

    python benchmarks/verify.py [--runs N] [--tokens 5x16] [--devices sim:2]

It needs transformers, and writes 0.5 GB of random weights. The two take turns, so that noise hits them alike.
Memory is the peak of the resident memory of all of a command's processes, in which shared pages count twice.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "verify_gpt2.py")
SAMPLE_SECONDS = 0.05


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gib: float


def measured(*arguments: str) -> tuple[Cost, bytes]:
    """What a Python command costs, and what it prints."""
    peak, cpu, started = 0, {}, time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([sys.executable, *arguments], stdout=output)
        while process.poll() is None:
            resident = 0
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    resident += member.memory_info().rss
                    cpu[member.pid] = sum(member.cpu_times()[:2])
            peak = max(peak, resident)
            time.sleep(SAMPLE_SECONDS)
        cost = Cost(time.perf_counter() - started, sum(cpu.values()), peak / (1 << 30))
        output.seek(0)
        printed = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} exited with {process.returncode}:\n{printed.decode()}")
    return cost, printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", default="5x16")
    parser.add_argument("--devices", default="sim:2")
    options = parser.parse_args()

    compileall.compile_dir(HERE.parent / "ckptcompat", quiet=1)  # As installing does.
    plain, ours = [], []
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/gpt2.safetensors"
        subprocess.run([sys.executable, MODEL, "write", file], check=True)
        verify = "-m", "ckptcompat", "verify", file, "--model", f"{MODEL}:build", "--json"
        given = "--input", f"input_ids={options.tokens}:int64", "--devices", options.devices
        for _ in range(options.runs):
            plain.append(measured(MODEL, "step", file, options.tokens)[0])
            cost, printed = measured(*verify, *given)
            ours.append(cost)
    for check in json.loads(printed)["checks"]:
        print(f"{check['name']:<10}{check['status']:<9}{check['detail']}")
    medians = [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in (plain, ours)]
    for label, cost in zip(("the script", "ckptcompat verify"), medians, strict=True):
        print(f"{label:<19}{cost.seconds:6.1f} s  {cost.cpu_seconds:6.1f} s of CPU  {cost.gib:5.2f} GiB")
    seconds, cpu, memory = (b / a for a, b in zip(*medians, strict=True))
    print(f"time {seconds:.2f} times, CPU time {cpu:.2f} times, memory {memory:.2f} times")
    print(f"load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
