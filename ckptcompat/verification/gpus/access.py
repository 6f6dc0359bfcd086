"""One verification's way to the real GPUs. Nothing here imports torch."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager

from ckptcompat.core.reports import Finding
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.gpu_variables import Environment
from ckptcompat.verification.gpus import troubles
from ckptcompat.verification.gpus.reservation import reserved
from ckptcompat.verification.ranks import local_rank
from ckptcompat.workers.jobs import Job, Supervisor

_SELF_TEST = f"{__package__}.self_test"
# Starting CUDA and NCCL on eight GPUs takes a good part of a minute.
_SELF_TEST_SECONDS = 120


class GpuAccess:
    """Chooses among the `found` GPUs. Neither waiting for them nor testing them takes the model's time."""

    def __init__(self, call: VerifyCall, found: int, supervisor: Supervisor) -> None:
        self.call, self.found, self.supervisor = call, found, supervisor
        self._causes: dict[object, str] = {}
        # Under torchrun the other GPUs belong to the other ranks.
        rank = local_rank()
        is_open = found and not call.gpus and call.require_gpus < 2
        self._own = rank % found if is_open and rank is not None else None

    @property
    def for_replicas(self) -> list[int]:
        """Empty if the call allows none, or the machine has none."""
        call = self.call
        if call.devices != "auto" or not self.found:
            return call.gpus
        if self._own is not None:
            return [self._own] * 2
        return list(range(max(2, call.require_gpus))) if self.found > 1 else [0, 0]

    @property
    def for_one_device(self) -> list[int]:
        return [index for index in self.for_replicas[:1] if index < self.found]

    def reserved(self, indices: list[int]) -> AbstractContextManager[Environment]:
        are_named = bool(self.call.gpus) or self._own is not None
        return reserved(indices, self.found, are_named=are_named, on_wait=lambda: self.supervisor.watch([]))

    def trouble(self, indices: list[int], environment: Environment) -> Finding | None:
        """Why a sound model does not run on these GPUs."""
        key = *indices, *environment.items()
        if key not in self._causes:
            (outcome,) = _Aside(self.supervisor).run(Job(_self_test, (indices,), environment))
            self._causes[key] = f"a sound model {outcome.cause}" if outcome.ending else outcome.value
        return troubles.unusable(indices, self._causes[key]) if self._causes[key] else None


class _Aside(Supervisor):
    """Has a time limit of its own, and is interrupted with `main`."""

    def __init__(self, main: Supervisor) -> None:
        super().__init__(_SELF_TEST_SECONDS, (_SELF_TEST,))
        self.main = main

    def relay(self, text: str) -> None:
        self.main.relay(text)

    def watch(self, pids: list[int]) -> str:
        return self.main.watch([])


def _self_test(_: Callable[[object], object], indices: list[int]) -> object:
    return pkgutil.resolve_name(f"{_SELF_TEST}:trouble_of")(indices)
