import dataclasses
import os
import pickle
import typing
import zipfile
from pathlib import Path

import pytest
import torch

import ckptcompat

from tests.support.helpers import ROOT, old_file, python


@pytest.mark.slow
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


def test_every_public_name_can_be_imported():
    assert [name for name in ckptcompat.__all__ if getattr(ckptcompat, name).__name__ != name] == []


def test_reports_are_ordinary_frozen_dataclasses():
    report = ckptcompat.migrate(old_file(), dry_run=True)
    assert pickle.loads(pickle.dumps(report)) == report != dataclasses.replace(report, tensors=0)
    assert typing.get_type_hints(type(report))["verification"] == ckptcompat.VerificationReport | None
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.tensors = 0
