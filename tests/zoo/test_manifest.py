from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckptcompat
from ckptcompat.zoo.manifest.entries import choose
from ckptcompat.zoo.manifest.reading import read_zoo
from ckptcompat.zoo.options import ZooOptions

from tests.support.helpers import cli
from tests.support.zoos import manifest, model

GOOD = '[[model]]\nname = "a"\ncheckpoint = "net.pth"\nfactory = "nets.py:net"\n\n'


@pytest.mark.parametrize(
    ("keys", "line", "phrase"),
    [
        ('refrence = "x.npz"', 10, "Did you mean 'reference'?"),
        ('reference = "x.npz"', 10, "there is no file 'x.npz'"),
        ('timeout = "60"', 10, "without quotes"),
        ("timeout = 0", 10, "above zero"),
        ("memory = 8", 10, "8GiB"),
        ('sha256 = "abc"', 10, "64 hexadecimal"),
        ('devices = "gpu"', 10, "sim:N"),
        ("batch_dim = -1", 10, "0 or more"),
        ("atol = 0.1", 10, "reference"),
        ('inputs = ["4,6"]', 10, "not a shape"),
        ("inputs = [4, 6]", 10, "is not text"),
        ('inputs = ["nets.py:nett"]', 10, "Did you mean 'net'?"),
        ('skip_rules = ["module-prefx"]', 10, "Did you mean 'module-prefix'?"),
        ('rules = ["none.toml"]', 10, "cannot read this rule file"),
        ('rename = ["a"]', 10, "OLD=NEW"),
        ('depends = ["*.yaml"]', 10, "matches no file"),
        ('reference = "s3://bucket/x.npz"', 10, "cannot be fetched"),
        ('checkpoint = "nett.pth"', 8, "Did you mean 'net.pth'?"),
        ('checkpoint = "*.ckpt"', 8, "matches no file"),
        ('checkpoint = "hf://gpt2"', 8, "hf://owner/repository/file"),
        ('checkpoint = "hf://buckets/owner/name/w.bin"', 8, "hf://owner/repository/file"),
        ('factory = "nets.py:nett"', 9, "Did you mean 'net'?"),
        ('factory = "nets.py"', 9, "file.py:name"),
        ('name = "a"', 7, "taken by model 1"),
    ],
)
def test_a_mistake_is_told_with_its_place_before_any_work(keys, line, phrase):
    model()
    second = GOOD.replace('"a"', '"b"').splitlines()[:4]
    second = [keys if text.split()[0] == keys.split()[0] else text for text in second]
    Path("zoo.toml").write_text(GOOD + "\n".join(dict.fromkeys([*second, keys])))
    result = cli("zoo", "zoo.toml", "--junit", "zoo.xml")
    assert (result.exit_code, result.stdout, Path("zoo.xml").exists()) == (2, "", False)
    assert result.stderr.startswith(f"error: zoo.toml: line {line}, model '")
    assert phrase in result.stderr


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "lists no model"),
        (GOOD.replace("[[model]]", "[model]"), "[[model]]"),
        (GOOD.replace("model]", "models]"), "Did you mean 'model'?"),
        ("format = 2\n" + GOOD, "upgrade"),
        ("timeout = 2\n" + GOOD, "outside any table"),
        ("[defaults]\ntimout = 2\n" + GOOD, "line 2: [defaults] has the unknown key"),
        ('[defaults]\ndevices = "x"\n' + GOOD, "line 2, model 'a'"),
        (GOOD.replace('"a"', "a"), "line 2"),
        ('[[model]]\nname = "a"', "lacks the key 'checkpoint'"),
        ('[[model]]\ncheckpoint = "net.pth"\ninputs = ["4x6"]', "without a 'factory'"),
        (GOOD + 'inputs = ["4x6"]\nreference = "net.pth"', "its own input"),
    ],
)
def test_a_manifest_of_the_wrong_form(text, phrase):
    model()
    Path("zoo.toml").write_text(text)
    result = cli("zoo", "zoo.toml")
    assert (result.exit_code, phrase in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    "options",
    [
        ("-k", "b"),
        ("--shard", "2/2"),
        ("--shard", "0/1"),
        ("--jobs", "0"),
        ("--memory", "x"),
        ("--update-baseline",),
    ],
)
def test_a_run_that_would_check_nothing_or_is_misspelled_fails(options):
    assert cli("zoo", manifest(model("a")), *options).exit_code == 2


def test_an_empty_folder_and_a_checkpoint_are_no_zoos():
    assert cli("zoo", ".").exit_code == 2
    assert cli("zoo", model()["checkpoint"]).exit_code == 2


def test_defaults_globs_and_placeholders():
    model()
    for name in ("w/a.pth", "w/a.npz", "w/sub/b c.pth", "w/sub/b c.npz", "[x].pth"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    path = manifest(
        {"checkpoint": "w/**/*.pth"},
        {"name": "v2-{stem}", "checkpoint": "w\\*.pth", "timeout": 5},
        {"name": "all", "checkpoint": "w/*.pth"},
        {"checkpoint": "[x].pth", "inputs": "4x6"},
        factory="nets.py:net",
        reference="{parent}/{stem}.npz",
        atol=0.5,
        timeout=9,
    )
    found = {
        e.name: (e.checkpoint, e.reference, e.timeout, e.atol)
        for e in read_zoo(Path(path), ZooOptions()).chosen
    }
    assert found == {
        "w/a.pth": ("w/a.pth", "w/a.npz", 9, 0.5),
        "w/sub/b c.pth": ("w/sub/b c.pth", "w/sub/b c.npz", 9, 0.5),
        "v2-a": ("w/a.pth", "w/a.npz", 5, 0.5),
        "all/w/a.pth": ("w/a.pth", "w/a.npz", 9, 0.5),
        "[x].pth": ("[x].pth", None, 9, None),
    }
    assert ckptcompat.list_zoo(path, only=["V2", "w/*c.pth"]) == ["w/sub/b c.pth", "v2-a"]
    assert {entry.timeout for entry in read_zoo(Path(path), ZooOptions(timeout=1)).chosen} == {1}


def test_a_shard_needs_only_its_own_files():
    path = manifest(model("here"), model("elsewhere", checkpoint="absent.pth"))
    assert cli("zoo", path, "--shard", "1/2", "--list").stdout == "here\n"


@given(st.integers(1, 40), st.data())
def test_shards_cover_every_model_once_and_evenly(size, data):
    names, parts = list(map(str, range(size))), data.draw(st.integers(1, size))
    shards = [choose(names, (), f"{index + 1}/{parts}") for index in range(parts)]
    assert sorted(name for shard in shards for name in shard) == sorted(names)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
