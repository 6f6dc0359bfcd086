import os
import zipfile
from pathlib import Path

import torch

from helpers import ROOT, old_file, python


def test_the_wheel_runs_the_main_job_away_from_the_checkout(tmp_path):
    built = python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/ckptcompat/py.typed").exists()

    script = "import ckptcompat, sys; ckptcompat.migrate(sys.argv[1]); print(ckptcompat.__file__)"
    done = python("-c", script, old_file(), env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.startswith(str(tmp_path)), done.stderr
    assert torch.load("old.migrated.pth", weights_only=True)["state_dict"]["pre.weight_g"].shape == ()
