import codecs
import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

from ckptcompat.workers.launching import warm_up

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)

if torch.__version__ < "2.6":
    # These are the types that an old safe loader lacks. Anything else it still refuses.
    LATER = "device qint8 quint8 qint32 per_tensor_affine per_channel_affine per_channel_affine_float_qparams"
    torch._weights_only_unpickler._get_allowed_globals().update(
        {f"torch.{name}": getattr(torch, name) for name in LATER.split()}
        | {
            f"{module}.{kind.__name__}": kind
            for module in ("__builtin__", "builtins")
            for kind in (set, complex, bytearray)
        }
        | {"collections.Counter": Counter, "_codecs.encode": codecs.encode}
        | {"torch._utils._rebuild_qtensor": torch._utils._rebuild_qtensor}
    )

# In CI a test may be skipped only for what no script can install, or for a download that was not asked for.
EXPECTED_SKIPS = "needs a real GPU", "needs two real GPUs", "would take the real GPUs", "CKPTCOMPAT_HUB_TESTS"
EXPECTED_SKIPS += ("needs three real GPUs",)
EXPECTED_SKIPS += "needs user namespaces", "only a machine without a GPU"
# PyPI's torchvision, which timm imports, does not load beside a CPU torch.
EXPECTED_SKIPS += "needs timm", "needs torchvision"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_hidden_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_hidden_skip((yield))


def _without_hidden_skip(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not any(expected in reason for expected in EXPECTED_SKIPS):
            report.outcome, report.longrepr = (
                "failed",
                f"{reason}, which CI does not allow (tests/conftest.py)",
            )
    return report


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _warm_workers(request):
    """Otherwise each job that builds an optimizer would spend seconds on this import."""
    if request.node.get_closest_marker("slow"):
        warm_up("torch._dynamo")
