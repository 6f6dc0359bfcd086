"""A model's libraries are imported once, its own code in each stage, and what either prints shows once."""

import sys
from pathlib import Path

import psutil
import pytest

from ckptcompat.models.sources.libraries import leading_imports
from ckptcompat.workers import launching, locations
from ckptcompat.workers.printing import Repeats

from tests.support.verifying import outcome

LIBRARY = """
import os, torch
with open("imports", "a") as log:
    log.write(f"{os.getpid()}\\n")
os.environ["GADGETS"] = "ready"
TABLE = {"a": {"b": {"ones": torch.ones(2)}}}
def ones(): return TABLE["a"]["b"]["ones"]
"""
MODEL = """
import os, torch, gadgets
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
print("importing")

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        assert os.environ["GADGETS"] == "ready"
        print("--\\nbuilding\\n--")

    def forward(self, x):
        print("running")
        return super().forward(x) + torch.ones(2, device=DEVICE)
"""


@pytest.fixture(autouse=True)
def library(monkeypatch, tmp_path):
    site = tmp_path / "site"
    (site / "gadgets-1.dist-info").mkdir(parents=True)
    (site / "gadgets.py").write_text(LIBRARY)
    (site / "widgets.py").touch()
    monkeypatch.syspath_prepend(site)
    return site / "gadgets.py"


def verified(model=MODEL):
    Path("net.py").write_text(model)
    return outcome("net.py:Net", inputs=["5x4"], devices="sim:2")


@pytest.mark.slow
def test_a_library_is_imported_once_and_prints_show_once(capsys):
    assert verified() == ("pass", set())
    importers = [int(pid) for pid in Path("imports").read_text().split()]
    assert len(importers) == (1 if launching.CAN_FORK else 2)
    assert capsys.readouterr().err.split() == ["importing", "--", "building", "--", "running"]
    left = [process for process in psutil.Process().children(recursive=True) if process.pid in importers]
    assert not psutil.wait_procs(left, timeout=60)[1]


@pytest.mark.slow
def test_a_librarys_constant_is_still_on_the_cpu():
    model = MODEL.replace("torch.ones(2, device=DEVICE)", "gadgets.ones()")
    assert verified(model) == ("fail", {"created-on-cpu"})


@pytest.mark.slow
def test_a_library_that_starts_a_thread_is_imported_by_each_stage(library):
    thread = "import threading; THREAD = threading.Timer(600, print); THREAD.daemon = True; THREAD.start()"
    library.write_text(LIBRARY + thread)
    assert verified(MODEL.replace('print("running")', "assert gadgets.THREAD.is_alive()")) == ("pass", set())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, gadgets\nfrom widgets import a, b", [("gadgets", ()), ("widgets", ("a", "b"))]),
        ("import gadgets, os\nos.environ['BACKEND'] = 'torch'\nimport widgets", [("gadgets", ())]),
        ("SIZE = 4\ndef other(): import gadgets\ndef make(): import widgets", [("widgets", ())]),
        ("from own import layers", [("widgets", ())]),
        ("import own.settings, gadgets", []),
        ("import absent, gadgets", []),
        ("import gadgets(", []),
    ],
)
def test_only_imports_that_nothing_prepares_for_are_made_ahead(source, expected):
    Path("own").mkdir()
    Path("own/layers.py").write_text("from . import blocks")
    Path("own/blocks.py").write_text("import widgets")
    Path("own/settings.py").write_text("import sys\nsys.path.insert(0, 'vendored')")
    Path("net.py").write_text(source)
    for spec in ("net.py:make", "net:make"):
        assert leading_imports(spec, locations.is_installed) == expected
    assert "gadgets" not in sys.modules


def test_the_factorys_own_package_is_left_to_the_stages():
    assert leading_imports("gadgets:ones", locations.is_installed) == []


def test_output_is_kept_however_it_is_cut():
    text = "a\r\na\r\n\x1ea\nb\n\x1e1%\r2%\rb\nend"
    for length in (1, 3, len(text)):
        repeats = Repeats(set())
        shown = [repeats.drop(text[start : start + length]) for start in range(0, len(text), length)]
        assert "".join(shown) + repeats.drop("", is_last=True) == "a\r\na\r\nb\n1%\r2%\rend"
