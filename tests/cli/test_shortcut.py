"""A plain `migrate` goes past typer, and imports only what it needs."""

from pathlib import Path

import pytest
import torch

from tests.support.helpers import cli, old_file, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "arguments",
    [
        "old.pth",
        "--to 1.4 old.pth --json --force -o new.pth",
        "old.pth --to 9.9",
        "old.pth --dry-run --extract --select state_dict",
        "old.pth --max-shard-size 1GB",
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


@pytest.mark.parametrize("command", ["migrate old.pth", "inspect old.pth", "diff old.pth old.pth", "rules"])
def test_a_command_without_a_model_imports_no_torch(command):
    torch.save({"module.weight": torch.ones(2)}, "old.pth")
    done = python("-X", "importtime", "-m", "ckptcompat", *command.split())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "ckptcompat.cli" in imported) == (0, True)
    assert not imported & {"torch", "numpy", "requests", "jinja2", "distributed"}
