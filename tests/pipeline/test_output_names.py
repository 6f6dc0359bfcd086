"""What the name of an output promises, for every command that writes."""

import gzip
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import UnreadableError, UsageError, WriteError

from tests.support import zoos
from tests.support.helpers import assert_same, cli, saved, spec
from tests.support.zoos import own_cache  # noqa: F401

STATE = {"weight": torch.arange(6.0)}
WRITERS = [
    "migrate old.pth -o",
    "migrate old.pth other.pth -o",
    "migrate old.pth --propose",
    "record old.pth --model absent.py:net --input 2x2 -o",
    *(
        f"zoo . {flag}"
        for flag in ("--junit", "--markdown", "--html", "--init", "--update-baseline --baseline")
    ),
    "zoo . --output",
]


@pytest.fixture(autouse=True)
def _two_checkpoints():
    for name in ("old.pth", "other.pth"):
        torch.save(STATE, name)


def everything():
    return sorted(path.as_posix() for path in Path().rglob("*"))


def assert_loads(path):
    assert_same(torch.load(path, weights_only=True), STATE)


def test_missing_folders_are_made():
    ckptcompat.migrate("old.pth", "a/b/new.pth")
    assert_loads("a/b/new.pth")
    ckptcompat.migrate("old.pth", "c/model.safetensors")
    assert everything() == ["a", "a/b", "a/b/new.pth", "c", "c/model.safetensors", "old.pth", "other.pth"]


@pytest.mark.parametrize("name", ["~/new.pth", "~/a/"])
def test_no_folder_is_named_tilde(name):
    with pytest.raises(ckptcompat.WriteError, match="full path"):
        ckptcompat.migrate("old.pth", name)
    assert everything() == ["old.pth", "other.pth"]


@pytest.mark.parametrize("name", ["out/", "out/.", "out.pth/", "out.gz/", "-/"])
def test_a_final_slash_means_a_folder(name):
    assert cli("migrate", "old.pth", f"--output={name}").exit_code == 0
    assert ckptcompat.migrate("other.pth", name).destination == str(Path(name, "other.pth"))
    assert ckptcompat.migrate_all(["old.pth"], name, overwrite=True).exit_code == 0
    assert_loads(Path(name, "old.pth"))


def test_a_folder_gives_no_name_to_a_mapping_and_does_not_lead_to_the_input():
    before = everything()
    with pytest.raises(UsageError, match="names a folder"):
        ckptcompat.migrate(STATE, "out/")
    for name in ("./", "absent/../old.pth"):
        with pytest.raises(UsageError, match="replace the input"):
            ckptcompat.migrate("old.pth", name, overwrite=True)
    with pytest.raises(WriteError, match=r"other\.pth: the output needs a folder"):
        ckptcompat.migrate("old.pth", "other.pth/", overwrite=True)
    assert everything() == before


def test_a_failed_or_dry_run_leaves_no_folder():
    zoos.corrupt()  # The damage shows only while the output is being written.
    Path("kept").mkdir()
    before = everything()
    with pytest.raises(UnreadableError):
        ckptcompat.migrate("corrupt.pth", "kept/a/b/new.pth")
    assert ckptcompat.migrate_all(["corrupt.pth"], "a/b").refusals
    ckptcompat.migrate("old.pth", "a/b/", dry_run=True)
    ckptcompat.migrate_all(["old.pth"], "a/b", dry_run=True)
    assert cli("migrate", "old.pth", "--dry-run", "--propose", "a/guess.toml").exit_code == 0
    with pytest.raises(UsageError, match="holds"):
        ckptcompat.check_zoo(".", html="a/zoo.html", output=".")
    assert everything() == before


@pytest.mark.parametrize(
    "name", ["-", *(f"a/x.pth.{end}" for end in ("gz", "GZ", "bz2", "xz", "zst", "zip")), "x.tar"]
)
@pytest.mark.parametrize("command", WRITERS)
def test_stdout_and_packed_names_are_refused(command, name):
    result = cli(*command.split(), name)
    assert (result.exit_code, everything()) == (2, ["old.pth", "other.pth"])
    assert name in result.stderr.splitlines()[0]


@pytest.mark.parametrize("command", WRITERS[2:-1])
def test_a_folder_is_refused_where_only_a_file_will_do(command):
    assert (cli(*command.split(), "out.npz/").exit_code, everything()) == (2, ["old.pth", "other.pth"])


def test_the_names_that_are_customary_for_torch_save_are_written():
    torch.save(STATE, "checkpoint.tar")
    for source, name in (("old.pth", "best.pth.tar"), ("checkpoint.tar", "new.tar"), ("old.pth", "new.zip")):
        assert_loads(ckptcompat.migrate(source, name).destination)
    assert zipfile.is_zipfile("new.zip")
    assert_loads(ckptcompat.migrate_all("checkpoint.tar", "all").migrations[0].destination)
    with pytest.raises(UsageError, match="not packed"):
        ckptcompat.migrate("old.pth", "legacy.zip", to="1.4")


def test_a_packed_input_does_not_pass_its_suffix_on():
    Path("packed.pth.GZ").write_bytes(gzip.compress(saved(STATE)))
    assert ckptcompat.migrate("packed.pth.GZ", "out/").destination == str(Path("out/packed.pth"))
    with pytest.raises(UsageError, match="not packed"):
        ckptcompat.migrate("packed.pth.GZ", "new.pth.GZ")


def test_a_proposal_and_a_starting_manifest_get_their_folders():
    torch.save(nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2)).state_dict(), "old.pth")
    options = "migrate", "old.pth", "--model", spec("mlp")
    assert cli(*options, "--propose", "a/b/guess.toml").exit_code == 1
    assert cli(*options, "--rules", "a/b/guess.toml").exit_code == 0
    assert ckptcompat.init_zoo(".", "c/d/zoo.toml") == ckptcompat.list_zoo("c/d/zoo.toml")


@pytest.mark.slow
def test_a_zoo_makes_the_folders_that_it_fills():
    options = {"junit": "a/b/zoo.xml", "baseline": "c/known.json", "update_baseline": True, "cache": False}
    zoos.checked(zoos.model("sub/net"), output="d/e", **options)
    assert {"a/b/zoo.xml", "c/known.json", "d/e/zoo.toml", "d/e/sub/net.pth"} <= set(everything())
    assert zoos.checked(zoos.model(model_args={"width": 7}), output="none/at/all").exit_code == 1
    assert not Path("none").exists()


@pytest.mark.slow
def test_a_recording_gets_its_folder_unless_it_fails():
    zoos.model()
    with pytest.raises(ckptcompat.RecordingError):
        ckptcompat.record("nets.py:net", "net.pth", "a/b/net.npz", inputs=["2x7"])
    assert not Path("a").exists()
    ckptcompat.record("nets.py:net", "net.pth", "a/b/net.npz", inputs=["2x6"])
    assert zipfile.is_zipfile("a/b/net.npz")
