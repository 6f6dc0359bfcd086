"""Times ckptcompat and its peers side by side, as whole processes that sync their output to disk.

    python benchmarks/migrate.py [ROW ...] [--folder DIR] [--runs N]

It needs Linux or macOS and 12 GB of disk; the rows `huge` and `giant-tensor` need 30 GB and run only when
named. pt-safe-loader takes part if it is installed. The contenders take turns, so that noise hits them alike.
"""

import argparse
import compileall
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMMAND = str(Path(sys.executable).with_name("ckptcompat"))
WORK = sys.executable, str(HERE / "workloads.py")
GIB = 1 << 30
OLD = HERE.parent / "fixtures/0.3.1/dp_root"
CHECKS = "--model", f"{HERE.parent}/fixtures/models.py:conv_net", "--reference", f"{OLD}.npz"

Command = tuple[str, ...]


@dataclass(frozen=True)
class Row:
    # For each input: a command that makes it, or the tensors, bytes in all and kind of file to make.
    inputs: dict[str, Command | tuple[int, int, str]]
    # The first is the one that the others are compared with.
    contenders: dict[str, Command]
    check: Callable[[], None] = lambda: None


def ours(source: str, output: str = "out/x.pth", *options: str) -> Command:
    return COMMAND, "migrate", source, "-o", output, *options


def copy(source: str) -> Command:
    return "sh", "-c", f"cp {source} out/x && sync"


def against_peers(source: str) -> dict[str, Command]:
    contenders = {"torch.load and torch.save": (*WORK, "torch", source)}
    if importlib.util.find_spec("pt_loader"):
        contenders["pt-safe-loader"] = *WORK, "pt-safe-loader", source
    return contenders | {
        "ckptcompat migrate": ours(source),
        "ckptcompat.migrate()": (*WORK, "library", source),
        "importing typer and copying": (*WORK, "copy", source),
    }


ROWS = {
    "large": Row(
        {"zip": (128, 2 * GIB, "zip"), "legacy": (128, 2 * GIB, "legacy")},
        {
            "cp and sync": copy("zip"),
            **{
                f"{a} to {b}": ours(a, f"out/x.{b}")
                for a in ("zip", "legacy")
                for b in ("zip", "safetensors")
            },
            "torch.load and torch.save": (*WORK, "torch", "zip"),
        },
    ),
    "usual": Row({"usual": (120, 45_000_000, "zip")}, against_peers("usual")),
    "many": Row(
        {"many": (50_000, 50_000 * 64, "zip"), "fewer": (5_000, 5_000 * 64, "zip")},
        {
            "torch.load and torch.save": (*WORK, "torch", "many"),
            "ckptcompat migrate": ours("many"),
            "the same with 5,000 tensors": ours("fewer"),
        },
    ),
    "index": Row(
        {"zip": (128, 2 * GIB, "zip"), "tiny": (128, 2 << 20, "zip")},
        {
            f"{name}, {size}": (COMMAND, *arguments, source)
            for name, arguments in (("inspect", ("inspect",)), ("--dry-run", ("migrate", "--dry-run")))
            for size, source in (("2 MB", "tiny"), ("2 GiB", "zip"))
        },
    ),
    "load": Row(
        {"zip": (128, 2 * GIB, "zip")},
        {
            "torch.load and load_state_dict": (*WORK, "torch-into-model", "zip"),
            "ckptcompat.load_state_dict": (*WORK, "library-into-model", "zip"),
            "building the model alone": (*WORK, "model", "zip"),
            "torch, into a bfloat16 model": (*WORK, "torch-into-model", "zip", "bfloat16"),
            "ckptcompat, into a bfloat16 model": (*WORK, "library-into-model", "zip", "bfloat16"),
        },
    ),
    "torch-load": Row(
        {"zip": (128, 2 * GIB, "zip"), "legacy": (128, 2 * GIB, "legacy")},
        {
            f"{name}, {source}": (*WORK, workload, source)
            for source in ("zip", "legacy")
            for name, workload in (("torch.load", "torch-load"), ("ckptcompat.torch_load", "library-load"))
        },
    ),
    "arithmetic": Row(
        {"normed": (128, 2 * GIB, "normed")},
        {
            "cp and sync": copy("normed"),
            "--form plain": ours("normed", "out/x.pth", "--form", "plain"),
            "--dtype bfloat16": ours("normed", "out/x.pth", "--dtype", "bfloat16"),
            "importing torch alone": (sys.executable, "-c", "import torch"),
        },
    ),
    "verify": Row(
        {},
        {
            "importing torch alone": (sys.executable, "-c", "import torch"),
            "verify": (COMMAND, "verify", f"{OLD}.pth", *CHECKS),
            "migrate --verify": ours(f"{OLD}.pth", "out/x.pth", "--verify", *CHECKS),
        },
    ),
    "huge": Row(
        {"huge": (512, 8 * GIB, "zip")},
        {
            "cp and sync": copy("huge"),
            "zip to zip": ours("huge"),
            "zip to safetensors": ours("huge", "out/x.safetensors"),
        },
    ),
    "giant-tensor": Row(
        {"giant": (1, 9 * GIB // 2, "zip")},
        {
            "cp and sync": copy("giant"),
            "zip to zip": ours("giant"),
            "zip to safetensors": ours("giant", "out/x.safetensors"),
        },
    ),
}
_ON_REQUEST = "huge", "giant-tensor"


def measure(command: Command, row: Row) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MiB."""
    for source in row.inputs:  # So that no contender finds more of its input cached than another.
        for path in filter(Path.is_file, (Path(source), *Path(source).rglob("*"))):
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return seconds, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


def run_row(name: str, row: Row, runs: int) -> None:
    for source, recipe in row.inputs.items():
        if not Path(source).exists():
            command = recipe if isinstance(recipe[0], str) else (*WORK, "make", source, *map(str, recipe))
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    row.check()
    rounds = [[measure(command, row) for command in row.contenders.values()] for _ in range(runs)]
    results = list(zip(*rounds, strict=True))
    base = statistics.median(seconds for seconds, _ in results[0])
    print(f"\n| {name} | Median | Range | Ratio | Peak memory |\n|---|---|---|---|---|")
    for contender, samples in zip(row.contenders, results, strict=True):
        times, memories = zip(*samples, strict=True)
        median, spread = statistics.median(times), f"{min(times):.2f} to {max(times):.2f}"
        print(
            f"| {contender} | {median:.3f} s | {spread} | {median / base:.3f} | {max(memories):,.0f} MiB |",
            flush=True,
        )


def main(rows: dict[str, Row], on_request: Collection[str], description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(rows))
    parser.add_argument("--folder", help="where to put the files; by default the temporary folder")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.rows) - rows.keys():
        parser.error(f"unknown row: {', '.join(sorted(unknown))}")
    compileall.compile_dir(HERE.parent / "ckptcompat", quiet=1)  # As installing a wheel does.
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.chdir(folder)
        for name in options.rows or [name for name in rows if name not in on_request]:
            run_row(name, rows[name], options.runs)
        os.chdir(HERE)


if __name__ == "__main__":
    main(ROWS, _ON_REQUEST, __doc__)
