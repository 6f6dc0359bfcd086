"""Times a zoo of small models against one `ckptcompat verify` for each, as whole commands.

    python benchmarks/zoo.py [--models N] [--jobs N]

The models are the fixtures, copied so that each has a file of its own. All get the same checks.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
COMMAND = str(Path(sys.executable).with_name("ckptcompat"))
MODELS = {
    "0.1.9/dp_root": "conv_net",
    "0.1.9/storage_views": "mlp",
    "0.3.1/dp_root": "conv_net",
    "0.3.1/dp_nested": "conv_net",
    "0.3.1/dp_child_named_module": "skip",
    "0.3.1/instance_norm_affine": "style_net",
    "0.3.1/storage_views": "mlp",
    "0.4.0/conv_bn": "conv_net",
    "0.3.1/train_adam_weight_norm_dim_none": "vocoder",
    "1.12.1/train_critic": "critic",
}


def make_zoo(folder: Path, size: int) -> list[list[str]]:
    """Write the files and the manifest, and return the arguments that verify each model alone."""
    shutil.copy(FIXTURES / "models.py", folder)
    tables, commands = ['[defaults]\nreference = "{stem}.npz"\n'], []
    for index, (name, factory) in enumerate(islice(cycle(MODELS.items()), size)):
        for suffix in (".pth", ".npz"):
            shutil.copy(FIXTURES / f"{name}{suffix}", folder / f"{index}{suffix}")
        spec = f"models.py:{factory}"
        tables.append(f'[[model]]\ncheckpoint = "{index}.pth"\nfactory = "{spec}"\n')
        commands.append(["verify", f"{index}.pth", "--model", spec, "--reference", f"{index}.npz"])
    (folder / "zoo.toml").write_text("\n".join(tables))
    return commands


def timed(commands: list[list[str]], folder: Path) -> tuple[float, dict]:
    started = time.perf_counter()
    for arguments in commands:
        done = subprocess.run([COMMAND, *arguments, "--json"], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - started, json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()

    def show(label: str, seconds: float, remark: str) -> None:
        print(f"{label:<28}{seconds:8.2f} s  load {os.getloadavg()[0]:.1f}  {remark}", flush=True)

    compileall.compile_dir(FIXTURES.parent / "ckptcompat", quiet=1)  # As installing does.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = make_zoo(folder, options.models)
        timed(commands[:1], folder)  # So that torch's files are in memory for all.
        alone, _ = timed(commands, folder)
        show("one verify for each", alone, "")
        for jobs in dict.fromkeys((1, options.jobs)):
            zoo = [["zoo", "zoo.toml", "--jobs", str(jobs), "--cache-dir", f"cache-{jobs}"]]
            first, report = timed(zoo, folder)
            assert sum(not model["cached"] for model in report["models"]) == options.models
            show(f"zoo --jobs {jobs}", first, f"{alone / first:.1f} times as fast")
        again, report = timed(zoo, folder)
        assert all(model["cached"] for model in report["models"])
        show("the same again", again, f"{again / first:.1%} of the first run")


if __name__ == "__main__":
    main()
