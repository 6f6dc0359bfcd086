import pytest
import torch
from hypothesis import HealthCheck, settings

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


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _judged_by_the_default_loader(monkeypatch):
    """Before 2.6 the safe loader is not the default, and knows no Counter, set or quantized tensor."""
    if torch.__version__ < "2.6":
        load = torch.load
        monkeypatch.setattr(
            torch, "load", lambda *args, **options: load(*args, **options | {"weights_only": False})
        )
