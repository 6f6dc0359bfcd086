"""`ckptcompat run`, judged by what Python itself does with the same program."""

import argparse
import functools
import http
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat.models.programs.classes import ProgramClasses

from tests.support.helpers import ROOT, cli

RUN = "-m", "ckptcompat", "run"
NET = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return SCALE * x
SCALE = 3
"""
LOADS = """
import torch
def total(*_):
    model = torch.nn.Linear(3, 2)
    model.load_state_dict(torch.load("old.pth", weights_only=True)["net"])
    return model.weight.sum().item()
"""


def write(name, *texts):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(map(textwrap.dedent, texts)))


def python(*arguments, path=(), **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *path])}
    command = sys.executable, *arguments
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600, **options)


@pytest.fixture
def old_weights():
    model = nn.Linear(3, 2)
    nn.init.constant_(model.weight, 0.25)
    torch.save({"net": nn.DataParallel(model).state_dict(), "args": argparse.Namespace()}, "old.pth")


@pytest.mark.slow
@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"]])
@pytest.mark.parametrize("end", ["sys.exit(7)", "1 / 0", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_a_program_sees_what_python_would_show_it(target, end):
    write("site/sitecustomize.py", "print('the site has its own')")
    write(
        "app/main.py",
        f"""
        import atexit, gc, os, pickle, signal, sys
        class Homemade: pass
        atexit.register(print, "at exit")
        print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sys.flags, input())
        print(gc.get_threshold(), signal.getsignal(signal.SIGTERM), pickle.dumps(Homemade()))
        print(sys.stdout, flush=True)
        {end}
        """,
    )
    arguments = *target, "--json", "--help", "--", "-m", "--class", "x"
    stock, ours = (python("-O", *run, *arguments, input="typed", path=["site"]) for run in ((), RUN))
    assert (ours.returncode, ours.stderr) == (stock.returncode, stock.stderr)
    assert ours.stdout.removeprefix("the site has its own\n") == stock.stdout  # Ours starts Python twice.
    assert stock.returncode in (7, 1, -signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.usefixtures("old_weights")
def test_torch_waits_for_the_program_and_changes_are_said_once():
    write(
        "main.py",
        """
        import importlib.util, os, sys, warnings
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        warnings.simplefilter("error")
        """,
        LOADS,
        """
        print(total(), total(), torch.get_num_threads(), type(torch.__loader__).__name__)
        torch.nn.Linear(3, 2).load_state_dict({"other": torch.ones(1)}, strict=False)
        """,
    )
    done = python(*RUN, "main.py")
    assert (done.returncode, done.stdout) == (1, "1.5 1.5 1 SourceFileLoader\n"), done.stderr
    assert done.stderr.count("module-prefix") == 1
    assert done.stderr.count('File "') == 1
    assert "add --allow-empty-load" in done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("old_weights")
def test_workers_of_every_kind_are_patched(capfd):
    write(
        "main.py",
        LOADS,
        """
        import multiprocessing
        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(total) == 1.5
            torch.nn.Linear(3, 2).load_state_dict({}, strict=False)
            raise SystemExit(5)
        """,
    )
    assert ckptcompat.run("main.py", allow_empty_load=True) == 5, capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("old_weights")
@pytest.mark.parametrize("is_outside", [True, False])
def test_torchrun(is_outside):
    write("main.py", LOADS, "import os; open('rank' + os.environ['RANK'], 'w').write(str(total()))")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    launcher += (f"--master-port={port}",)
    done = python(*(*launcher, *RUN) if is_outside else (*RUN, *launcher), "main.py")
    assert done.returncode == 0, done.stderr
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["1.5", "1.5"]


@pytest.mark.slow
def test_a_member_of_an_imported_librarys_enum_is_itself():
    torch.save({"status": http.HTTPStatus.OK}, "old.pth")
    write("app/test.py", "import http, torch\nprint(torch.load('old.pth')['status'] is http.HTTPStatus.OK)")
    done = python(*RUN, "app/test.py")
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.slow
def test_a_model_that_a_script_without_a_guard_has_pickled():
    write("app/train.py", NET, "print('training')\ntorch.save(Net(), 'old.pth')")
    write("app/test.py", "import torch\nprint(torch.load('old.pth')(2))")
    assert python("app/train.py").stdout == "training\n"
    done = python(*RUN, "app/test.py")
    assert done.stdout == "6\n", done.stderr
    assert "took train.Net for the file's __main__.Net" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["absent.py"], "there is no script"), (["--class", "Net", "-m", "x"], "package.module:Class")],
)
def test_mistakes_are_refused_before_anything_runs(arguments, words):
    result = cli("run", *arguments)
    assert result.exit_code == 2
    assert words in result.output


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Looks for a class as a program in the folder `app` would. `find.said` has the notices."""
    (folder := tmp_path / "app").mkdir()
    monkeypatch.syspath_prepend(folder)
    before = set(sys.modules)

    @functools.cache
    def program(*specs):
        return ProgramClasses(folder, specs, find.said.append)

    def find(name, *specs):
        return program(*specs).find(name)

    find.said = []
    yield find
    for name in sys.modules.keys() - before:
        if name.startswith(("_ckptcompat_", "zoo_", "nets", "env")):
            del sys.modules[name]


# No other test has a module of this name, which would be found among the imported ones.
OWN = NET.replace("Net", "Homemade")
MARK = "open('ran', 'w').close()\n"


def test_a_file_that_only_defines_is_imported(find):
    write("app/nets/big.py", OWN, f"if __name__ == '__main__':\n    {MARK}")
    assert find("nets.big.Homemade") is sys.modules["nets.big"].Homemade
    assert not find.said
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["zoo_train.Homemade", "__main__.Homemade", "moved.away.Homemade"])
def test_of_a_file_that_works_only_the_definitions_run(find, name):
    write(
        "app/zoo_train.py",
        """
        from __future__ import annotations
        import argparse, absent_library, torch
        from torch.nn import *
        args = argparse.ArgumentParser().parse_args()
        device = torch.device("cuda" if torch.cuda.is_available() and False else "cpu")
        x = open("ran", "w")
        def double(x: Unknown):
            return 2 * x.to(device)
        class Homemade(Module):
            def __init__(self):
                self.width = args.width
            def forward(self, x):
                return double(x)
        """,
        MARK,
    )
    assert find(name).forward(None, torch.ones(1)) == 2
    assert not Path("ran").exists()
    assert "zoo_train" not in sys.modules


@pytest.mark.parametrize(
    "change", ["SCALE = compute()", "for _ in range(2): SCALE += 1", "SCALE = args.scale"]
)
def test_a_global_that_the_script_works_out_is_not_guessed(find, change):
    write("app/zoo_train.py", OWN, f"args = parse()\n{change}\n")
    with pytest.raises(NameError, match="SCALE"):
        find("__main__.Homemade")()(1)


@pytest.mark.parametrize(
    "place",
    ["outside/zoo_a.py", "app/env/lib/zoo_a.py", "app/.hidden/zoo_a.py", "app/site-packages/zoo_a.py"],
)
def test_other_places_are_not_searched(find, place):
    write(place, OWN)
    write("app/env/pyvenv.cfg")
    Path("app/zoo_link.py").symlink_to(Path(place).resolve())
    for name in (
        "__main__.Homemade",
        "zoo_link.Homemade",
        "env.lib.zoo_a.Homemade",
        "..outside.zoo_a.Homemade",
    ):
        assert find(name) is None
    assert find("__main__.Homemade", f"{Path(place).resolve()}:Homemade")()(1) == 3


def test_only_a_class_at_the_top_level_counts(find):
    write(
        "app/zoo_a.py",
        MARK,
        "def Homemade(): pass\ndef f():\n    class Homemade: pass\nfrom subprocess import Popen",
    )
    write("app/zoo_b.py", "print 'class Homemade'")
    assert [find(name) for name in ("zoo_a.Homemade", "zoo_a.Popen", "subprocess.Popen")] == [None] * 3
    assert not Path("ran").exists()


def test_a_namesake_is_not_taken_for_a_class_of_an_installed_library(find):
    write("app/zoo_a.py", OWN)
    assert find("numpy.models.Homemade") is None


def test_of_two_namesakes_the_nearer_name_wins_or_none(find):
    write("app/zoo_a.py", OWN)
    write("app/nets/zoo_b.py", OWN.replace("3", "4"))
    assert find("old.zoo_b.Homemade")()(1) == 4
    assert find("__main__.Homemade") is None
    assert "nets.zoo_b.Homemade or zoo_a.Homemade" in find.said[-1]


class Imported(nn.Module):
    pass


def test_imported_modules_are_trusted_and_other_imported_classes_are_not(find):
    assert find(f"{__name__}.Imported") is find("moved.Imported") is Imported
    assert find(f"{__name__}.Path") is None


def test_a_class_may_be_named_as_a_notice_prints_it(find):
    assert find("http.cookies.Morsel") is None
    assert find("http.cookies.Morsel", "http.cookies.Morsel") is sys.modules["http.cookies"].Morsel
