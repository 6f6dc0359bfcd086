"""The builder of the model that a call names, in the model's own process."""

from typing import Any

from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.builder import Builder
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.portable import methods
from ckptcompat.verification.portable.failures import RecorderError
from ckptcompat.workers.pickled_values import placed, unpickled


def builder_of(call: VerifyCall, source: Any, device: str = "cpu") -> Builder:
    """`source` is the call's checkpoint, unpickled."""
    model_args = {name: unpickled(placed(value, device)) for name, value in (call.model_args or {}).items()}
    source, select = call.built_for or (source, call.select)
    saved = None if source is None else Saved(unpickled(source), select, unpickled(call.classes))
    builder = _ForRunning(placed(call.factory, device), model_args, saved, device)
    builder.method = call.method
    return builder


class _ForRunning(Builder):
    """Its models run the chosen method when they are called."""

    method: str | None = None

    def __call__(self) -> nn.Module:
        model = super().__call__()
        try:
            method = methods.run_by(model, self.method)
        except RecorderError as error:
            raise UsageError(*error.args[1:], option="method") from None
        if method and (note := f"run by its method {method}") not in self.account:
            self.account = ", and ".join(filter(None, (self.account, note)))
        elif not (method or methods.has_forward(model)) and (own := methods.own_methods(model)):
            fix = f"Name the one to run: {' or '.join(spell(method=name) for name in own[:8])}."
            finding = Finding("no-forward", ("forward",), "the model has no forward", Verdict.WARN, fix=fix)
            self.findings += [finding] * (finding not in self.findings)
        return model
