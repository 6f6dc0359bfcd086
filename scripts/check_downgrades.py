"""Downgrades today's checkpoints, and has a real old release load them, run them and take a step.

    python scripts/check_downgrades.py 1.0.0 --python python3.6

The release is installed into a temporary folder (1 to 2 GB), unless --packages names one that has it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import ckptcompat

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "fixtures"))

import downgrade_cases  # noqa: E402
from make import install  # noqa: E402


def write_case(name: str, release: str, folder: Path) -> None:
    torch.manual_seed(0)
    model, optimizer, scheduler, x = downgrade_cases.build(name, is_today=True)
    for _ in range(3):
        downgrade_cases.step(model, optimizer, scheduler, x)
    checkpoint = {
        # A plain dict has lost its _metadata, as in most training scripts that edit keys.
        "model": {f"module.{key}": value for key, value in model.state_dict().items()},
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    ckptcompat.migrate(checkpoint, folder / f"{name}.pth", to=release, model=model)
    results = downgrade_cases.results(model, optimizer, scheduler, x)
    np.savez(folder / f"{name}.npz", **results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release", help="the torch version, such as 1.4.0")
    parser.add_argument("--python", required=True, help="an interpreter for which that release has a wheel")
    parser.add_argument("--packages", help="a folder in which that release and NumPy are installed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        packages = options.packages or str(Path(folder, "packages"))
        if not options.packages:
            install(options.release, options.python, packages)
        for name in downgrade_cases.CASES:
            write_case(name, options.release, Path(folder))
        paths = os.pathsep.join([packages, str(HERE.parent / "fixtures")])
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}
        command = options.python, HERE / "downgrade_cases.py", options.release, folder
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
