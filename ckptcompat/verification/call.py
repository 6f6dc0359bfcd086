"""What is to be verified. Making the call checks it, without importing torch or reading a file."""

from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import VerifyOptions
from ckptcompat.core.tree import Select
from ckptcompat.models.sources.factory import AUTO, Factory, Spec, check_factory
from ckptcompat.pipeline.opening import Source


class VerifyCall(VerifyOptions, kw_only=False):
    factory: Factory = AUTO
    source: Source | None = None

    def __post_init__(self) -> None:
        check_factory(self.factory)
        if self.source is None and self.factory == AUTO:
            next_step = f"Name a checkpoint, or a model with {spell('model')}."
            raise UsageError("there is nothing to verify", next_step)
        if self.source is None and self.select is not None:
            raise UsageError(f"{spell('select')} needs a checkpoint", "Name one, or leave that out.")
        super().__post_init__()

    @property
    def built_for(self) -> tuple[Any, Select | None] | None:
        """The checkpoint that says how the model is built, and its `select`, if that is not `source`."""
        return None

    @property
    def package(self) -> str:
        """The top-level package of the factory, if it has one."""
        if isinstance(self.factory, str):
            return Spec.split(self.factory).module.partition(".")[0]
        return str(getattr(self.factory, "__module__", "")).partition(".")[0]


class OutputCall(VerifyCall):
    """For what `migrate` wrote, which may lack the config, the arguments and the layers of its input."""

    original: tuple[Any, Select | None]

    @property
    def built_for(self) -> tuple[Any, Select | None]:
        return self.original
