"""The examples in the docs run, and print what the docs show.

A page's blocks run in their order, in a scratch copy of the clone:

- `console`: each `$` line must print the lines below it. `...` stands for any text; white space is free.
- `sh`: each line must succeed. Lines that start with `make` or `pip` are skipped.
- A block whose first line is `# NAME.py` or `# NAME.toml` is written to that file.
- Any other `python` block must succeed, and print the `text` block that directly follows it, if there is one.

A guide may put `<!-- not run: REASON -->` on the line above a block.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.docs.pages import DOCS, FENCE, NO_ZIP, name_of, read
from tests.support.helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.6", reason="the docs show the safe loader as torch's default"),
]

GUIDES = [*sorted(DOCS.glob("guides/*.md")), DOCS / "reference/stored-formats.md"]


def assert_shows(shown, printed):
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
    actual = " ".join(re.sub(r"\x1b\[\d+m", "", printed).split())
    assert re.fullmatch(pattern, actual), f"shown:\n{shown}\nprinted:\n{printed}"


class Reader:
    """Follows a page, as a reader at a shell would."""

    def __init__(self, clone):
        self.clone = self.folder = clone
        for name in ("fixtures", "examples"):
            shutil.copytree(ROOT / name, clone / name)
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "CKPTCOMPAT_CACHE": str(clone / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
        }

    def follow(self, text):
        for block in FENCE.finditer(text):
            language, body = block["language"], block["body"]
            if re.search(r"<!-- not run: .+ -->\n\Z", text[: block.start()]):
                continue
            if file := re.match(r"# (\S+\.(?:py|toml))\n", body):
                (self.folder / Path(file[1]).name).write_text(body, encoding="utf-8")
            elif language == "sh":
                for line in body.splitlines():
                    if not line.startswith(("make ", "pip ")):
                        self.run(line)
            elif language == "console":
                for entry in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                    self.run(*entry.split("\n", 1))
            elif language == "python":
                below = FENCE.match(text, block.end() + 2)
                self.run_python(body, below["body"] if below and below["language"] == "text" else None)

    def run(self, line, shown=""):
        where = self.clone / "working-folder"
        script = f"exec 2>&1\n{line}\nstatus=$?; pwd > '{where}'; exit $status"
        result = self.start("bash", "-c", script)
        self.folder = Path(where.read_text().strip())
        if shown and NO_ZIP not in result.stdout:  # The tutorial quotes an earlier torch, and says so.
            assert_shows(shown, result.stdout)
        is_failure_shown = shown.strip() not in ("", "...")
        assert result.returncode == 0 or is_failure_shown, f"{line}\n{result.stdout}"

    def run_python(self, code, shown):
        result = self.start(sys.executable, "-c", code)
        assert result.returncode == 0, f"{code}\n{result.stderr}"
        if shown is not None:
            assert_shows(shown, result.stdout)

    def start(self, *command):
        return subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True, timeout=600
        )


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("clone"))
    reader.follow(read("tutorial.md"))
    return reader.folder


def test_the_readme(tmp_path):
    Reader(tmp_path).follow(read(ROOT / "README.md"))


def test_the_tutorial(after_the_tutorial):
    assert (after_the_tutorial / "new.pth").is_file()


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide(page, after_the_tutorial, tmp_path):
    reader = Reader(tmp_path)
    reader.folder = shutil.copytree(after_the_tutorial, tmp_path / "build/tutorial")
    reader.follow(read(page))


def test_the_readme_and_the_tutorial_exempt_no_block():
    assert "<!-- not run" not in read(ROOT / "README.md") + read("tutorial.md")


@pytest.mark.parametrize("shown", ["a c", "a ... d", "b ...", "... c ... a"])
def test_other_output_is_noticed(shown):
    with pytest.raises(AssertionError):
        assert_shows(shown, "a\n  b\nc\n")
