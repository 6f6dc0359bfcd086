"""Which ranks of a distributed check this process starts, and how they find each other."""

import itertools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from ckptcompat.verification.request import Request, torchrun_size

# Every process under torchrun makes the same calls, so this names one call in all of them.
_calls = itertools.count()


@dataclass(frozen=True)
class Rank:
    number: int
    meeting: str
    # None for the CPU.
    gpu: int | None
    environment: dict[str, str]


def plan_ranks(request: Request, gpus_found: int, folder: Path) -> list[Rank]:
    assert request.ddp is not None
    # NCCL refuses two ranks on one GPU.
    gpus = list(range(gpus_found) if request.devices == "auto" else dict.fromkeys(request.gpus))
    if torchrun_size():
        here = int(os.environ.get("LOCAL_WORLD_SIZE", request.ddp))
        gpu = gpus[int(os.environ["LOCAL_RANK"])] if len(gpus) >= here else None
        meeting = f"ckptcompat-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_calls)}"
        return [Rank(int(os.environ["RANK"]), meeting, gpu, {})]
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    environment = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback) if loopback else {}
    return [
        Rank(number, str(folder / "store"), gpus[number] if len(gpus) >= request.ddp else None, environment)
        for number in range(request.ddp)
    ]
