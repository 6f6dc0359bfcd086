"""A real Dask scheduler and two worker processes, on loopback and with dashboards off."""

import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import distributed
import psutil
import pytest

import ckptcompat
from ckptcompat.zoo.running import cluster

from tests.support import zoos
from tests.support.helpers import cli
from tests.support.zoos import checked, kinds, manifest, model, own_cache  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """The second worker says that it has GPUs. A nanny starts a worker again that has died."""
    import dask.config

    options = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    worker = options | {"nthreads": 1, "local_directory": str(tmp_path_factory.mktemp("dask"))}
    with (
        dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}),
        distributed.SpecCluster(
            scheduler={"cls": distributed.Scheduler, "options": options | {"port": 0}},
            workers={
                "plain": {"cls": distributed.Nanny, "options": worker},
                "gpu": {"cls": distributed.Nanny, "options": worker | {"resources": {"GPU": 64}}},
            },
            silence_logs=50,
        ) as running,
    ):
        yield running


def options(dask):
    return {"scheduler": dask.scheduler_address, "cache_dir": "cache"}


def test_a_zoo_with_a_worker_killed_midway(dask):
    victim, family = psutil.Process(dask.workers["plain"].pid), []

    def kill_it_at_work():
        zoos.eventually(lambda: len(list(Path("cache").rglob("*.json"))) > 9, 600)
        family.extend(zoos.eventually(lambda: (found := victim.children(recursive=True))[1:] and found))
        victim.kill()

    path, killer = zoos.with_planted(30), threading.Thread(target=kill_it_at_work, daemon=True)
    killer.start()
    result = cli("zoo", path, "--scheduler", dask.scheduler_address, "--cache-dir", "cache", *zoos.REPORTS)
    zoos.assert_reports_the_planted(result.stdout, 30)
    assert family
    zoos.have_ended([victim.pid, *(process.pid for process in family)])


def test_gpu_jobs_go_to_the_worker_that_offers_gpus(dask, monkeypatch):
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 2)
    model()
    Path("telling.py").write_text(
        "from nets import *\nimport psutil\nprint(psutil.Process().parent().ppid(), flush=True)"
    )
    telling = {"factory": "telling.py:net", "devices": "auto"}
    tables = [model(str(gpus), require_gpus=gpus) | telling for gpus in (31, 32, 64, 65)]
    *served, unserved = checked(*tables, **options(dask)).models
    assert {int(result.output.split()[0]) for result in served} == {dask.workers["gpu"].pid}
    assert (kinds(unserved), unserved.verdict) == (["gpus-unavailable"], "inconclusive")


def test_an_interruption_ends_the_model_on_its_worker(dask):
    pids = []

    def interrupt(*_):
        pids.extend(zoos.waiting_processes())
        raise KeyboardInterrupt

    with pytest.raises(ckptcompat.ZooInterrupted) as caught:
        checked(model(), model("hangs", "hanging"), on_result=interrupt, **options(dask))
    assert [result.verdict for result in caught.value.report.models] == ["pass", "inconclusive"]
    zoos.have_ended(pids)


def test_waiting_sleeps_between_looks(dask, monkeypatch):
    steps, done = [], distributed.Future.done

    def sleep(seconds):
        steps.append("sleep")
        time.sleep(seconds)

    monkeypatch.setattr(cluster, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    monkeypatch.setattr(distributed.Future, "done", lambda future: steps.append("look") or done(future))
    assert checked(model(), **options(dask)).exit_code == 0
    assert 0 < steps.count("look") <= 2 * steps.count("sleep")


def test_a_worker_with_other_code_checks_nothing(dask, monkeypatch):
    monkeypatch.setattr(cluster, "fingerprint_of", lambda question: "an older checkout")
    (finding,) = checked(model(), **options(dask))["net"].findings
    assert (finding.kind, "nets.py" in finding.message) == ("cluster-error", True)


def test_a_scheduler_that_does_not_answer(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = cli("zoo", manifest(model()), "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert (result.exit_code, "cannot reach the scheduler" in result.stderr) == (2, True)
