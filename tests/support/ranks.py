"""Runs the `check_` functions of a module on four gloo ranks, which are started once for all of them."""

import importlib
import multiprocessing
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

WORLD = 4


def first_failure(module, folder):
    """The earliest traceback of any rank. The others then fail for want of that one."""
    root = Path(__file__).parents[2]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(root)}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-W", "ignore", "-m", __name__, module]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    if not done.returncode:
        return None
    return (folder / "failure").read_text() if (folder / "failure").exists() else done.stderr


def run(checks, rank):
    from torch import distributed

    store = Path("rendezvous").resolve().as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=WORLD, rank=rank)
    try:
        for check in checks:
            check()
            distributed.barrier()
    except BaseException:  # pytest's own failures are no Exception.
        with Path("failure").open("x") as file:
            file.write(f"rank {rank}: {traceback.format_exc()}")
        raise


def main(name, *chosen):
    module = importlib.import_module(name)
    module.write_files()
    checks = [value for key, value in vars(module).items() if key.startswith(chosen or "check_")]
    assert checks
    # Forked, so that torch is imported only once.
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(checks, n)) for n in range(WORLD)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main(*sys.argv[1:])
