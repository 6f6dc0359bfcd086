"""A zoo on the machine's GPUs."""

from pathlib import Path

import pytest

from tests.gpu.machine import GPUS, needs_one
from tests.support.zoos import checked, kinds, levels, model, own_cache  # noqa: F401

pytestmark = [pytest.mark.slow, needs_one]

# Each model marks its GPUs for a while, and a second one there would raise.
CLAIMING = """
from nets import *

def claim():
    model = net()
    if torch.cuda.is_initialized():
        marks = [Path("busy", name) for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        for mark in marks:
            mark.mkdir()
            Path("used", mark.name).touch()
        while len(os.listdir("used")) < {together}:
            time.sleep(0.01)
        time.sleep(0.1)
        for mark in marks:
            mark.rmdir()
    return model
"""


def test_models_spread_over_the_gpus_and_share_none():
    pairs = max(GPUS // 2, 1)
    together = min(GPUS, 2 * pairs)
    Path("busy").mkdir(), Path("used").mkdir()
    Path("claiming.py").write_text(CLAIMING.format(together=together))
    tables = [model(str(n), devices="auto") | {"factory": "claiming.py:claim"} for n in range(pairs + 2)]
    report = checked(*tables, jobs=len(tables))
    assert [kinds(result) for result in report] == [[]] * len(tables)
    assert {levels(result)["replicas"] for result in report} == {"passed" if GPUS > 1 else "simulated"}
    assert len(list(Path("used").iterdir())) >= together


GREEDY = """
from nets import *

def overfill():
    if torch.cuda.is_initialized():
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

make = lambda: doing(overfill)
"""


def test_a_pass_is_cached_and_running_out_of_memory_is_not():
    Path("greedy.py").write_text(GREEDY)
    tables = model(devices="auto"), model("greedy", devices="auto") | {"factory": "greedy.py:make"}
    checked(*tables)
    found = [(result.verdict, kinds(result), result.cached) for result in checked(*tables)]
    assert found == [("pass", [], True), ("warn", ["out-of-memory"], False)]
