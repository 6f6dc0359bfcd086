"""Whatever happens, the input is intact, and the output is absent, the old one or the whole new one."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ckptcompat
from ckptcompat import UnreadableError, UsageError, WriteError

from tests.support.helpers import ROOT, assert_same, cli, python, saved

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, fork and limits")
SHARDED = "-o", "model.safetensors", "--max-shard-size", "500", "--force"


def weights(value, length=100):
    return {f"layer{index}.weight": torch.full((length,), float(value)) for index in range(3)}


def prefixed(state):
    return {f"module.{key}": value for key, value in state.items()}


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def values_in(folder, output):
    """As stock torch and safetensors read it. Empty if there is no output."""
    if output == "model.safetensors":
        index = folder / f"{output}.index.json"
        shards = json.loads(index.read_text())["weight_map"] if index.exists() else {}
        state = {key: safetensors.torch.load_file(folder / name)[key] for key, name in shards.items()}
    else:
        state = torch.load(folder / output) if (folder / output).exists() else {}
    assert len(state) in (0, 3)
    return {number for tensor in state.values() for number in tensor.tolist()}


@posix
@pytest.mark.parametrize(
    ("signal", "options", "outcomes"),
    [
        ("SIGKILL", ("-o", "fresh.pth"), [set(), {2}]),
        ("SIGKILL", ("-o", "model.pth", "--force"), [{1}, {2}]),
        ("SIGKILL", SHARDED, [{1}, {2}]),
        ("SIGKILL", (*SHARDED[:3], "900", "--force"), [{1}, {2}]),
        ("SIGTERM", SHARDED, [{1}, {2}]),
        ("SIGINT", SHARDED, [{1}, {2}]),
    ],
)
@pytest.mark.slow
def test_a_signal_at_any_file_operation(signal, options, outcomes):
    Path("template").mkdir()
    Path("template/old.pth").write_bytes(data := saved(prefixed(weights(2))))
    ckptcompat.migrate(weights(1), "template/model.pth")
    ckptcompat.migrate(weights(1), "template/model.safetensors", max_shard_size=500)
    done = python(
        ROOT / "tests/support/scripts/interrupter.py", signal, "template", "migrate", "old.pth", *options
    )
    assert "Traceback" not in done.stderr
    runs = sorted(Path("runs").iterdir(), key=lambda folder: int(folder.name))
    found = [values_in(folder, options[1]) for folder in runs]
    assert [values for index, values in enumerate(found) if found[index - 1 : index] != [values]] == outcomes

    for folder in runs:
        assert (folder / "old.pth").read_bytes() == data
        for leftover in folder.glob(".*"):
            os.utime(leftover, (0, 0))  # As for one that was left long ago.
        ckptcompat.migrate(folder / "old.pth", folder / "model.safetensors", overwrite=True)
        assert not [*folder.glob(".*"), *folder.glob("*interim*")]


def test_shards_replace_their_namesakes_without_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(1, "Operation not permitted")

    ckptcompat.migrate(weights(1), "model.safetensors", max_shard_size=500)
    before = names()
    monkeypatch.setattr(os, "link", refuse)
    ckptcompat.migrate(weights(2), "model.safetensors", max_shard_size=500, overwrite=True)
    assert (values_in(Path(), "model.safetensors"), names()) == ({2}, before)


@posix
def test_a_signal_that_can_be_caught_leaves_no_temporary_file():
    Path("old.pth").write_bytes(saved(prefixed(weights(2))))
    script = (
        "import os, signal; from ckptcompat.cli import main;"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGTERM); main()"
    )
    assert python("-c", script, "migrate", "old.pth").returncode == 143
    assert names() == ["old.pth"]


@posix
@pytest.mark.slow
def test_being_killed_in_place_never_loses_the_original():
    Path("template").mkdir()
    Path("template/old.pth").write_bytes(data := saved(prefixed(weights(2))))
    python(
        ROOT / "tests/support/scripts/interrupter.py",
        "SIGKILL",
        "template",
        "migrate",
        "old.pth",
        "--in-place",
    )
    runs = list(Path("runs").iterdir())
    for folder in runs:
        assert values_in(folder, "old.pth") == {2}
        assert data in [path.read_bytes() for path in folder.glob("old.pth*")]
    assert {(folder / "old.pth").read_bytes() == data for folder in runs} == {True, False}


def test_in_place_keeps_every_backup_and_the_permissions():
    Path("old.pth").write_bytes(data := saved(prefixed(weights(2))))
    Path("old.pth").chmod(mode := 0o640 if os.name == "posix" else 0o666)
    assert "kept as old.pth.bak" in cli("migrate", "old.pth", "--in-place").stdout
    assert_same(torch.load("old.pth"), weights(2))
    assert Path("old.pth").stat().st_mode & 0o777 == mode
    assert ckptcompat.migrate("old.pth", in_place=True).backup is None
    assert ckptcompat.migrate("old.pth", in_place=True, rename="layer0=first").backup == "old.pth.bak1"
    assert Path("old.pth.bak").read_bytes() == data


def test_in_place_is_for_one_plain_file():
    ckptcompat.migrate(weights(1), "model.safetensors", max_shard_size=500)
    for source, options in ((".", {}), ("model.safetensors.index.json", {}), (".", {"destination": "x"})):
        with pytest.raises(UsageError, match="in_place="):
            ckptcompat.migrate(source, in_place=True, **options)


def can_mount():
    command = "unshare", "-Urm", "mount", "-t", "tmpfs", "none", "/mnt"
    return bool(shutil.which("unshare")) and not subprocess.run(command, capture_output=True).returncode


in_a_namespace = pytest.mark.skipif(not can_mount(), reason="needs user namespaces")


@in_a_namespace
@pytest.mark.parametrize(
    ("preparation", "cause"), [("true", "No space left"), ("mount -o remount,ro disk", "Read-only")]
)
@pytest.mark.parametrize("output", ["new.pth", "new.safetensors --max-shard-size 1MB"])
@pytest.mark.slow
def test_a_disk_that_is_full_or_read_only(preparation, cause, output):
    Path("old.pth").write_bytes(saved(weights(2, 200_000)))
    Path("disk").mkdir()
    script = (
        f"mount -t tmpfs -o size=1500k none disk && echo precious > disk/new.pth && {preparation};"
        f'"$0" -m ckptcompat migrate old.pth --force -o disk/{output}; echo $?; ls -A disk; cat disk/new.pth'
    )
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", script, sys.executable], capture_output=True, text=True
    )
    assert done.stdout.split() == ["3", "new.pth", "precious"]
    assert cause in done.stderr


@posix
def test_a_limit_on_the_size_of_files():
    Path("old.pth").write_bytes(saved(weights(2, 200_000)))
    script = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (10**6,) * 2); import ckptcompat.__main__"
    done = python("-c", script, "migrate", "old.pth")
    assert (done.returncode, names()) == (3, ["old.pth"])
    assert "too large" in done.stderr


@posix
def test_a_manifest_that_cannot_be_written_whole_stays_as_it_was():
    Path("old.pth").write_bytes(saved(weights(2, 2)))
    Path("zoo.toml").write_text("mine")
    script = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100)); import ckptcompat.__main__"
    done = python("-B", "-c", script, "zoo", ".", "--init", "zoo.toml", "--force")
    assert (done.returncode, names(), Path("zoo.toml").read_text()) == (3, ["old.pth", "zoo.toml"], "mine")


@in_a_namespace
def test_a_folder_without_write_permission():
    Path("old.pth").write_bytes(saved(weights(1)))
    Path("locked").mkdir(0o555)
    # There even root has no privileges, so the folder's mode binds it.
    command = (
        "unshare",
        "-U",
        sys.executable,
        "-m",
        "ckptcompat",
        "migrate",
        "old.pth",
        "-o",
        "locked/new.pth",
    )
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, list(Path("locked").iterdir())) == (3, [])
    assert "permissions" in done.stderr


def test_a_failure_of_the_early_sync_is_not_forgotten(monkeypatch):
    def fail_once(descriptor):
        monkeypatch.undo()
        raise OSError(5, "Input/output error")

    folder, data = Path.cwd(), weights(2, 2_000_000)
    Path("old.pth").write_bytes(saved(data))
    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(WriteError, match="Input/output"):
        ckptcompat.migrate(folder / "old.pth")
    assert names(folder) == ["old.pth"]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("shrinks", [True, False])
def test_an_input_that_changes_while_it_is_read(legacy, shrinks):
    def meddle(*_):
        with Path("old.pth").open("r+b") as file:
            file.truncate(len(data) // 2) if shrinks else file.write(data)
        os.utime("old.pth", (1, 1))

    Path("old.pth").write_bytes(data := saved(weights(2, 600_000), legacy=legacy))
    with pytest.raises(UnreadableError, match="while it was being read"):
        ckptcompat.migrate("old.pth", progress=meddle)
    assert names() == ["old.pth"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("output", ["model.pth", "model.safetensors"])
def test_several_runs_with_one_destination(output, overwrite):
    def run(value):
        def wait_for_the_others(done, total):
            if done == total and not waited:
                waited.append(barrier.wait())

        waited = []
        try:
            size = 500 if output.endswith("safetensors") else None
            ckptcompat.migrate(
                f"{value}.pth", output, overwrite=overwrite, max_shard_size=size, progress=wait_for_the_others
            )
            winners.append(value)
        except WriteError:
            pass

    barrier, winners = threading.Barrier(4, timeout=60), []
    threads = [threading.Thread(target=run, args=[value]) for value in range(4)]
    for value, thread in enumerate(threads):
        torch.save(weights(value), f"{value}.pth")
        thread.start()
    for thread in threads:
        thread.join()
    (value,) = values_in(Path(), output)
    assert len(winners) == (4 if overwrite else 1)
    assert value in winners
    assert not list(Path().glob(".*"))


@posix
@pytest.mark.slow
def test_hundreds_of_shards_need_few_open_files():
    Path("shards").mkdir()
    state = {f"w{index}": torch.full((2,), index) for index in range(200)}
    ckptcompat.migrate(state, "shards/model.safetensors", max_shard_size=1)
    script = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (16, 16)); import ckptcompat.__main__"
    assert python("-c", script, "migrate", "shards", "-o", "one.pth").returncode == 0
    assert_same(dict(torch.load("one.pth")), state)


def test_a_file_system_without_links_or_locks(monkeypatch):
    def unsupported(*_, **__):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr("msvcrt.locking" if os.name == "nt" else "fcntl.flock", unsupported)
    Path("old.pth").write_bytes(data := saved(prefixed(weights(2))))
    ckptcompat.migrate("old.pth", "model.safetensors", max_shard_size=500)
    ckptcompat.migrate("old.pth", in_place=True)
    assert values_in(Path(), "model.safetensors") == values_in(Path(), "old.pth") == {2}
    assert Path("old.pth.bak").read_bytes() == data
