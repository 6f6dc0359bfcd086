import dataclasses
import os
import pickle
import typing
import zipfile
from pathlib import Path

import pytest
import torch

import ckptcompat

from tests.support.helpers import ROOT, cli, old_file, python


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


def test_a_plain_migration_imports_nothing_that_only_other_work_needs():
    torch.save({"module.weight": torch.ones(2)}, "old.pth")
    done = python("-c", "import ckptcompat, sys; ckptcompat.migrate('old.pth'); print(*sys.modules)")
    assert "ckptcompat.api.migrate" in (imported := set(done.stdout.split()))
    assert not imported & {"torch", "numpy"}


def test_reports_are_ordinary_frozen_dataclasses():
    report = ckptcompat.migrate(old_file(), dry_run=True)
    assert pickle.loads(pickle.dumps(report)) == report != dataclasses.replace(report, tensors=0)
    assert typing.get_type_hints(type(report))["verification"] == ckptcompat.VerificationReport | None
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.tensors = 0


@pytest.mark.parametrize(
    "arguments",
    [
        "old.pth",
        "--to 1.4 old.pth --json --force -o new.pth",
        "old.pth --to 9.9",
        "old.pth -o old.pth --json",
    ],
)
def test_the_shortcut_past_typer_gives_what_typer_gives(arguments):
    old_file()
    short = python("-X", "importtime", "-m", "ckptcompat", "migrate", *arguments.split())
    Path("old.migrated.pth").unlink(missing_ok=True)
    full = cli("migrate", *arguments.split())
    assert "typer" not in short.stderr
    assert (short.returncode, short.stdout) == (full.exit_code, full.stdout)
    assert full.stderr in "".join(line for line in short.stderr.splitlines(True) if "import time" not in line)


@pytest.mark.parametrize("arguments", ["old.pth -o", "old.pth --to --force", "old.pth --nonsense", ""])
def test_mistakes_are_left_to_typer(arguments):
    old_file()
    assert python("-m", "ckptcompat", "migrate", *arguments.split()).returncode == 2
    assert not Path("old.migrated.pth").exists()
