"""What is to be verified. Making a request checks it, without importing torch or reading a file."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from ckptcompat.engine.options import Choices
from ckptcompat.engine.selection import Select
from ckptcompat.errors import UsageError
from ckptcompat.pipeline import Source

DEFAULT_TIMEOUT = 600.0

_DEVICES = re.compile(r"auto|cpu|sim:([2-9]|[1-5]\d|6[0-4])|cuda:\d+(,cuda:\d+)*")


@dataclass(frozen=True)
class Request:
    """The fields mean what the arguments of `verify` do."""

    factory: str | Callable[..., Any]
    source: Source | None = None
    _: KW_ONLY
    select: Select | None = None
    choices: Choices = field(default_factory=Choices)
    inputs: Any = None
    reference: str | os.PathLike[str] | None = None
    devices: str = "auto"
    model_args: Mapping[str, Any] | None = None
    batch_dim: int = 0
    loss: str | Callable[[Any], Any] | None = None
    ddp: int | None = None
    require_gpus: int = 0
    timeout: float | None = DEFAULT_TIMEOUT
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        check_factory(self.factory, self.model_args)
        check_timeout(self.timeout)
        self._check_devices()
        if self.source is None and self.select is not None:
            raise UsageError("--select needs a checkpoint", "Name one, or leave --select out.")
        if not (self.loss is None or isinstance(self.loss, str) or callable(self.loss)):
            raise UsageError(
                f"loss= cannot take a {type(self.loss).__name__}", "Give a function of the output."
            )
        _check_whole("--batch-dim", self.batch_dim, 0)
        self._check_reference()

    @property
    def gpus(self) -> list[int]:
        """The real GPUs that were named. A single one holds two replicas."""
        named = [int(index) for index in re.findall(r"cuda:(\d+)", self.devices)]
        return named * 2 if len(named) == 1 else named

    @property
    def package(self) -> str:
        """The top-level package of the factory, if it has one."""
        module = (
            self.factory.partition(":")[0]
            if isinstance(self.factory, str)
            else getattr(self.factory, "__module__", "")
        )
        return str(module).partition(".")[0]

    def _check_devices(self) -> None:
        if not (isinstance(self.devices, str) and _DEVICES.fullmatch(self.devices.replace(" ", ""))):
            raise UsageError(
                f"--devices {self.devices!r} is not a list of devices",
                "Give auto, cpu, sim:N (2 to 64), or GPUs such as cuda:0,cuda:1.",
            )
        object.__setattr__(self, "devices", self.devices.replace(" ", ""))
        _check_whole("--require-gpus", self.require_gpus, 0)
        if self.require_gpus and not (self.devices == "auto" or self.gpus):
            raise UsageError(f"--devices {self.devices} uses no real GPU", "Leave it or --require-gpus out.")
        if self.ddp is not None:
            _check_whole("--ddp", self.ddp, 2)
            if torchrun_size() not in (None, self.ddp):
                cause = f"--ddp {self.ddp}, but torchrun started {torchrun_size()} processes"
                raise UsageError(cause, "Give --ddp the size of the whole group.")

    def _check_reference(self) -> None:
        tolerances = [tolerance for tolerance in (self.rtol, self.atol) if tolerance is not None]
        if not all(isinstance(value, Real) and 0 <= value < math.inf for value in tolerances):
            raise UsageError("a tolerance must be a number, zero or more", "Check --rtol and --atol.")
        if self.reference is None:
            if tolerances:
                raise UsageError("--rtol and --atol are tolerances against a reference", "Add --reference.")
        elif not isinstance(self.reference, str | os.PathLike):
            cause = f"reference= cannot take a {type(self.reference).__name__}"
            raise UsageError(cause, "Give the path of an .npz file.")
        elif self.inputs is not None:
            raise UsageError("a reference brings its own input", "Give either --input or --reference.")


def torchrun_size() -> int | None:
    is_launched = all(name in os.environ for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"))
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if is_launched and size.isdecimal() else None


def name_of(factory: object) -> str:
    return factory if isinstance(factory, str) else getattr(factory, "__name__", type(factory).__name__)


def not_a_factory(value: object) -> UsageError:
    return UsageError(
        f"expected a factory, not a {type(value).__name__}",
        "Pass a function that builds a new model, since each check needs a fresh one.",
    )


def check_factory(factory: object, model_args: object) -> None:
    torch = sys.modules.get("torch")  # Without it there can be no model.
    if not (isinstance(factory, str) or callable(factory)) or (
        torch and isinstance(factory, torch.nn.Module)
    ):
        raise not_a_factory(factory)
    if model_args is not None and not (
        isinstance(model_args, Mapping) and all(isinstance(name, str) for name in model_args)
    ):
        raise UsageError(f"model_args= cannot take {model_args!r}", "Give the factory's arguments by name.")


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e7):
        raise UsageError(f"--timeout {timeout!r} is not a time", "Give a number of seconds above zero.")


def _check_whole(option: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"{option} cannot be {value!r}", f"Give a whole number, {least} or more.")
