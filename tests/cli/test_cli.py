import contextlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.helpers import MAIN, cli, cli_json, fixture, old_file, python, reference, spec

VOCODER = "--model", spec("vocoder")


def test_the_report_says_what_the_file_is_and_what_changed():
    result = cli("migrate", old_file(), "--to", "2.x")
    assert (result.exit_code, result.stderr) == (0, "")
    for phrase in (
        "legacy stream",
        "0.1.11 to 0.3.1",
        "argparse.Namespace",
        "weight-norm-g",
        "old.migrated.pth",
    ):
        assert phrase in result.stdout
    assert result.stdout.isascii()
    assert "\x1b" not in result.stdout


def test_keys_are_grouped_by_pattern():
    torch.save(nn.DataParallel(nn.Sequential(*(nn.Linear(1, 1) for _ in range(300)))).state_dict(), "big.pth")
    text = cli("migrate", "big.pth").stdout
    assert "module.*.{weight,bias} (600)" in text
    assert len(text) < 1000


def test_dry_run_and_check_write_nothing():
    source = old_file()
    assert cli("migrate", source, "--dry-run").exit_code == 0
    assert cli("migrate", source, "--check").exit_code == 1
    assert list(Path().iterdir()) == [source]
    cli("migrate", source)
    assert cli("migrate", "old.migrated.pth", "--check").exit_code == 0


@pytest.mark.slow
def test_json_has_its_documented_fields():
    document = cli_json("migrate", old_file(), *VOCODER, "--verify", "--reference", reference(MAIN))
    assert document.keys() >= {
        "source",
        "container",
        "tensors",
        "tensor_bytes",
        "origin",
        "to",
        "needs_migration",
    }
    assert (document["format"], document["command"], document["selected"]) == (1, "migrate", "state_dict")
    assert (document["destination"], document["verification"]["verdict"]) == ("old.migrated.pth", "pass")
    assert {
        "rule": "weight-norm-g",
        "grade": "exact",
        "message": "reshaped weight_g from [1] to []",
        "path": "state_dict",
        "keys": ["pre.weight_g", "up.weight_g"],
        "hint": "",
        "applied": True,
    } in document["changes"]


@pytest.mark.parametrize(
    ("options", "code", "verdict"),
    [
        ([*VOCODER, "--input", "2x4x5"], 0, "pass"),
        (["--model", spec("mlp"), "--input", "2x6"], 1, "fail"),
        ([*VOCODER, "--input", "2x9"], 4, "inconclusive"),
    ],
)
@pytest.mark.slow
def test_verify_exits_by_its_verdict(options, code, verdict):
    document = cli_json("verify", fixture(MAIN), *options)
    assert (document["exit_code"], document["verdict"]) == (code, verdict)
    assert all(finding.keys() >= {"kind", "names", "message"} for finding in document["findings"])
    assert f"Verdict: {verdict}" in cli("verify", fixture(MAIN), *options).stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (fixture(MAIN).read_bytes()[:-100], "truncated: it lacks the last 100 bytes"),
        (b"just some text", "not a PyTorch checkpoint"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (reference(MAIN).read_bytes(), "not a PyTorch checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("command", [["migrate"], ["verify", *VOCODER]], ids=["migrate", "verify"])
def test_an_unreadable_input(content, cause, command):
    if content is not None:
        Path("bad.pth").write_bytes(content)
    result = cli(*command, "bad.pth")
    assert (result.exit_code, result.stdout) == (3, "")
    first, next_step = result.stderr.splitlines()
    assert first.startswith("error: bad.pth: ")
    assert cause in first
    assert next_step.strip()
    assert [path.read_bytes() for path in Path().iterdir()] == ([] if content is None else [content])


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        (["--to", "banana"], 2, "such as '2.x'"),
        (["--select", "nope", *VOCODER], 2, "Name one: --select state_dict"),
        (["--select", "optimizer"], 2, "not a state dict"),
        (["--select", "args"], 2, "not a state dict"),
        (["--model", "no_colon"], 2, "names no factory"),
        (["--model", "absent.py:net"], 2, "no Python file"),
        (["--model", "absent.module:net"], 2, "ModuleNotFoundError"),
        (["--model", spec("vocodr")], 2, "Did you mean 'vocoder'"),
        (["--model", spec("Mixer")], 2, "needs width"),
        (["--model", "builtins:dict"], 2, "not a torch.nn.Module"),
        (["--model", spec("mlp")], 1, "does not fit"),
        (["--skip-rule", "module"], 2, "no rule"),
        (["--verify"], 2, "needs a model"),
        (["--verify", *VOCODER, "--input", "2x9"], 4, "could not be verified"),
        (["--verify", *VOCODER, "--input", "5,3"], 2, "not a shape"),
        (["--verify", *VOCODER, "--reference", "absent.npz"], 3, "absent.npz"),
        (["-o", "old.pth/new.pth"], 3, "needs a folder here"),
        (["-o", "old.pth", "--force"], 2, "replace the input"),
    ],
)
def test_a_wrong_option(options, code, cause):
    source = old_file()
    result = cli("migrate", source, *options)
    assert (result.exit_code, result.stdout) == (code, "")
    assert cause in result.stderr
    assert cli_json("migrate", source, *options)["error"]["cause"]
    assert list(Path().iterdir()) == [source]
    assert source.read_bytes() == fixture(MAIN).read_bytes()


@pytest.mark.slow
def test_a_model_may_import_its_neighbours_and_print_without_spoiling_the_json():
    Path("code é").mkdir()
    Path("code é/sizes.py").write_text("WIDTH = 3")
    Path("code é/net.py").write_text(
        "import os, torch\nprint('hello')\nos.write(1, b'world')\n"
        "def make():\n    import sizes\n    return torch.nn.Linear(sizes.WIDTH, 1)\n"
    )
    done = python("-m", "ckptcompat", "verify", "--model", "code é/net.py:make", "--input", "2x3", "--json")
    assert json.loads(done.stdout)["verdict"] == "pass"
    assert "hello" in done.stderr


@pytest.mark.slow
def test_verify_takes_its_options():
    Path("net.py").write_text(
        "import torch\ndef make(width, kind): return getattr(torch.nn, kind)(4, width)\n"
        "def loss(output): return output[0].square()\n"
    )
    model = "--model", "net.py:make", "--model-arg", "width=3", "--model-arg", "kind=GRU", "--input", "3x5x4"
    options = "--loss", "net.py:loss", "--devices", "sim:2", "--timeout", "300"
    assert cli_json("verify", *model, *options, "--batch-dim", "1")["verdict"] == "pass"
    text = cli("verify", *model, *options).stdout
    assert all(part in text for part in ("wrong-batch-dimension", "--batch-dim 1", "simulated"))
    assert cli("verify", *model, "--require-gpus", "99").exit_code == 4
    assert "names no argument" in cli("verify", *model, "--model-arg", "3").stderr


def test_rules_lists_and_explains():
    listing = cli("rules").stdout
    for rule in cli_json("rules")["rules"]:
        assert rule["id"] in listing
        assert rule["title"] in cli("rules", rule["id"]).stdout
    assert "Did you mean 'weight-norm-g'" in cli("rules", "weightnorm-g").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_colour_and_a_progress_bar():
    import pty
    import subprocess

    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {
        "TERM": "xterm"
    }
    command = [sys.executable, "-m", "ckptcompat", "migrate", old_file()]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert all(part in screen for part in (b"\x1b[32m", b"Migrating", b"100%"))


@pytest.mark.slow
def test_a_file_that_the_models_code_left_open_is_flushed():
    Path("net.py").write_text(
        "import torch\n"
        "log = open('log.txt', 'w')\n"
        "def build():\n"
        "    log.write('built')\n"
        "    return torch.nn.Linear(2, 2)\n"
    )
    torch.save(nn.Linear(2, 2).state_dict(), "old.pth")
    done = python("-m", "ckptcompat", "migrate", "old.pth", "--model", "net.py:build")
    assert (done.returncode, Path("log.txt").read_text()) == (0, "built")
