"""Which ranks of a distributed check this process starts, and how they find each other."""

import itertools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.verification.call import VerifyCall

# Every process under torchrun makes the same calls, so this names one call in all of them.
_calls = itertools.count()


@dataclass(frozen=True)
class Rank:
    number: int
    meeting: str
    # None for the CPU.
    gpu: int | None
    environment: dict[str, str]


def torchrun_size() -> int | None:
    is_launched = all(name in os.environ for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"))
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if is_launched and size.isdecimal() else None


def local_rank() -> int | None:
    """Under torchrun, this process's number on its machine."""
    number = os.environ.get("LOCAL_RANK", "")
    return int(number) if torchrun_size() and number.isdecimal() else None


def check_group_size(ddp: int | None) -> None:
    """Under torchrun the group is the one that it started."""
    if ddp is not None and torchrun_size() not in (None, ddp):
        cause = f"{spell(ddp=ddp)}, but torchrun started {torchrun_size()} processes"
        raise UsageError(cause, f"Give {spell('ddp')} the size of the whole group.")


def gpus_for_ranks(call: VerifyCall, found: int) -> list[int]:
    """A GPU for each rank on this machine, or else none. NCCL refuses two ranks on one GPU."""
    assert call.ddp is not None
    gpus = list(range(found) if call.devices == "auto" else dict.fromkeys(call.gpus))
    here = int(os.environ.get("LOCAL_WORLD_SIZE", call.ddp)) if torchrun_size() else call.ddp
    return gpus[:here] if len(gpus) >= here else []


def plan_ranks(size: int, gpus: list[int], folder: Path) -> list[Rank]:
    if torchrun_size():
        gpu = gpus[int(os.environ["LOCAL_RANK"])] if gpus else None
        meeting = f"ckptcompat-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_calls)}"
        return [Rank(int(os.environ["RANK"]), meeting, gpu, {})]
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    environment = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback) if loopback else {}
    return [
        Rank(number, str(folder / "store"), gpus[number] if gpus else None, environment)
        for number in range(size)
    ]
