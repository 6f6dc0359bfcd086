"""Decides whether a model's libraries are imported ahead of its stages. Nothing here imports torch."""

from contextlib import AbstractContextManager, nullcontext

from ckptcompat.models.sources.configs.reading import imports_for
from ckptcompat.models.sources.factory import AUTO
from ckptcompat.models.sources.libraries import Import, leading_imports
from ckptcompat.verification.call import VerifyCall
from ckptcompat.workers import locations
from ckptcompat.workers.branches import branch
from ckptcompat.workers.jobs import Supervisor
from ckptcompat.workers.launching import Forker


def with_libraries(call: VerifyCall, supervisor: Supervisor) -> AbstractContextManager[Forker | None]:
    """Gives a server for the stages without real GPUs, if there are several and that saves them anything."""
    is_repeated = not call.gpus and (call.devices != "cpu" or call.ddp)
    if is_repeated and (imports := _imports(call)):
        return branch(supervisor, f"{__package__}.preloading:preload", call.factory, imports)
    return nullcontext()


def _imports(call: VerifyCall) -> list[Import]:
    if call.factory == AUTO:
        return imports_for(call.source)
    return leading_imports(call.factory, locations.is_installed)
