"""No stale pass: each case passes, is served once, and is then broken behind the cache's back."""

import os
import socket
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckptcompat
from ckptcompat.zoo.cache import machine
from ckptcompat.zoo.cache.result_cache import ResultCache
from ckptcompat.zoo.manifest.entries import Entry

from fixtures import models
from tests.support import zoos
from tests.support.zoos import checked, model, own_cache  # noqa: F401

pytestmark = pytest.mark.slow


def rewrite(path, old, new):
    """Keeping the size and the times, which fools Python's own cache of bytecode."""
    before = Path(path).stat()
    Path(path).write_text(Path(path).read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_width(expression, **keys):
    model()
    Path("wide.py").write_text(f"from nets import *\ndef wide(path=None):\n    return net({expression})\n")
    return model(**keys) | {"factory": "wide.py:wide"}


def assert_noticed(table, change):
    first, second = checked(table)["net"], checked(table)["net"]
    assert (first.verdict, first.cached, second.cached) == ("pass", False, True), first.findings
    assert replace(second, cached=False) == first
    change()
    assert checked(table)["net"].verdict == "fail"


def test_the_checkpoint():
    assert_noticed(model(), lambda: zoos.corrupt("net.pth"))


def test_one_shard():
    model()
    Path("shards").mkdir()
    ckptcompat.migrate("net.pth", "shards/model.safetensors", max_shard_size=100)
    shard = min(Path("shards").glob("*.safetensors"))
    nan = np.float32("nan").tobytes()
    assert_noticed(model(checkpoint="shards"), lambda: shard.write_bytes(shard.read_bytes()[:-4] + nan))


def test_the_factorys_file():
    assert_noticed(model(), lambda: rewrite("nets.py", "width=6", "width=7"))


def test_a_module_that_is_imported_late_and_from_elsewhere(monkeypatch):
    Path("lib/sizes").mkdir(parents=True)
    Path("lib/sizes/__init__.py").write_text("from .inner import WIDTH")
    Path("lib/sizes/inner.py").write_text("WIDTH = 6")
    monkeypatch.syspath_prepend(Path("lib").absolute())
    assert_noticed(with_width("__import__('sizes').WIDTH"), lambda: rewrite("lib/sizes/inner.py", "6", "7"))


def test_a_new_module_that_shadows_another():
    table = with_width("getattr(__import__('tabnanny'), 'WIDTH', 6)")
    assert_noticed(table, lambda: Path("tabnanny.py").write_text("WIDTH = 7"))


def test_a_file_that_the_factory_reads():
    Path("width").write_text("6")
    assert_noticed(with_width("int(open('width').read())"), lambda: rewrite("width", "6", "7"))


@pytest.mark.parametrize("expression", ["6 + Path('more/x').exists()", "6 + len(os.listdir('more'))"])
def test_a_file_that_the_factory_looks_for(expression):
    Path("more").mkdir()
    assert_noticed(with_width(expression), Path("more/x").touch)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("'w.safetensors'", {}),
        ("path", {"model_args": {"path": "w.safetensors"}}),
        ("'.'.join('w safetensors'.split())", {"depends": ["*.safetensors"]}),
    ],
)
def test_a_file_that_native_code_reads(name, keys):
    save_file({"w": torch.ones(6)}, "w.safetensors")
    table = with_width(f"len(__import__('safetensors').safe_open({name}, 'np').get_tensor('w'))", **keys)
    assert_noticed(table, lambda: save_file({"w": torch.ones(7)}, "w.safetensors"))


def test_a_variable_that_the_factory_reads(monkeypatch):
    assert_noticed(with_width("int(os.getenv('WIDTH', 6))"), lambda: monkeypatch.setenv("WIDTH", "7"))


def test_the_reference():
    table, net, x = model(reference="r.npz"), models.mlp(), torch.ones(2, 6)
    net.load_state_dict(torch.load("net.pth"))
    np.savez("r.npz", input=x.numpy(), output=net(x).detach().numpy())
    assert_noticed(table, lambda: np.savez("r.npz", input=x.numpy(), output=np.ones((2, 2))))


def test_a_rule_file():
    model()
    torch.save(torch.load("net.pth") | {"extra": torch.ones(1)}, "more.pth")
    Path("rules").mkdir()
    Path("rules/mine.toml").write_text('[[transforms]]\nverb = "drop"\nkey = "extra"\n')
    assert_noticed(
        model(checkpoint="more.pth", rules="rules"), lambda: rewrite("rules/mine.toml", "extra", "other")
    )


def test_options_and_the_machine_are_in_the_key_and_unrelated_things_are_not(monkeypatch):
    assert not checked(model(), html="page.html")["net"].cached
    monkeypatch.setenv("CI_JOB_ID", "2")
    Path("nets.py").touch()
    assert checked(model(), model("other"), only="net", jobs=2)["net"].cached
    assert not checked(model(), cache=False)["net"].cached
    assert not checked(model(), devices="sim:2")["net"].cached
    assert checked(model(inputs=["4x7"]))["net"].exit_code


def test_the_machines_fingerprint(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path("site").absolute())])
    seen = [machine.fingerprint()]
    Path("site/timm-1.0.dist-info").mkdir(parents=True)
    for build in ("one", "two"):
        Path("site/timm-1.0.dist-info/RECORD").write_text(build)
        seen.append(machine.fingerprint())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert len({*seen, machine.fingerprint(), machine.fingerprint()}) == 4


def test_what_cannot_be_looked_at_again_is_never_cached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"__import__('socket').create_connection({server.getsockname()}).close() or 6"
        for expression in (connect, "int(subprocess.check_output(['echo', '6']))"):
            results = [checked(with_width(expression))["net"] for _ in range(2)]
            assert [(result.verdict, result.cached) for result in results] == [("pass", False)] * 2


def test_ddp_runs_and_is_never_cached():
    assert zoos.levels(checked(model(ddp=2))["net"])["replicas"] == "simulated"
    assert not list(Path("cache").rglob("*.json"))


def test_a_file_that_changes_during_the_check_is_not_vouched_for():
    Path("width").write_text("7")
    table = with_width(
        "Path('width').exists() and Path('width').write_text('6') and int(open('width').read())"
    )
    assert checked(table).exit_code == 0
    assert not list(Path("cache").rglob("*.json"))


def test_a_failure_is_checked_again_and_a_damaged_cache_is_a_miss():
    tables = model(), model("misfit", model_args={"width": 3})
    checked(*tables)
    assert [result.cached for result in checked(*tables).models] == [True, False]
    (record,) = Path("cache").rglob("*.json")
    for text in (record.read_text().replace("passed", "failed"), "[1"):
        record.write_text(text)
        assert not checked(tables[0])["net"].cached
    assert checked(tables[0], cache_dir="net.pth/unwritable").exit_code == 0


def test_the_key_is_made_of_an_entrys_values():
    cache = ResultCache(Path("cache"))
    entry = Entry(folder=Path.cwd(), name="a", checkpoint="a.pth")
    changes = {}, {}, {"name": "b"}, {"checkpoint": "b.pth"}, {"drop": "fc"}, {"model_args": {"width": 2}}
    slots = [cache.slot(replace(entry, **change), lambda: None) for change in changes]
    assert slots[0] == slots[1]
    assert len(set(slots)) == len(changes) - 1
