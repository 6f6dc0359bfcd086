"""What is to be verified. Making the call checks it, without importing torch or reading a file."""

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import VerifyOptions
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
    def package(self) -> str:
        """The top-level package of the factory, if it has one."""
        if isinstance(self.factory, str):
            return Spec.split(self.factory).module.partition(".")[0]
        return str(getattr(self.factory, "__module__", "")).partition(".")[0]
