"""Builds the user's model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.reports import Finding
from ckptcompat.models.sources.blueprint import Blueprint, Saved
from ckptcompat.models.sources.factory import (
    AUTO,
    Factory,
    Spec,
    check_factory,
    form,
    importable,
    name_of,
    resolve,
    users_code,
)

if TYPE_CHECKING:
    from torch import nn


class Builder:
    """Makes a new model at each call, and imports the model's code once."""

    def __init__(
        self,
        factory: Factory,
        model_args: Mapping[str, Any] | None = None,
        saved: Saved | None = None,
        method: str | None = None,
    ) -> None:
        check_factory(factory)
        self.factory, self.model_args, self.name = factory, model_args or {}, name_of(factory)
        self.saved, self.method, self.is_auto = saved, method, factory == AUTO
        self._function = None if isinstance(factory, str) else factory
        # After the first call: what the checkpoint contributed to the model, and any doubts about that.
        self.account = ""
        self.findings: list[Finding] = []

    @cached_property
    def blueprint(self) -> Blueprint:
        from ckptcompat.models.sources.auto import blueprint_of

        assert self.saved is not None
        return blueprint_of(self.saved, self.model_args)

    def __call__(self) -> nn.Module:
        from torch import nn

        if self.is_auto:
            self.name, self.account = self.blueprint.name, f"built {self.blueprint.basis}"
            return self.blueprint.build()
        found = resolve(self.name, "factory") if self._function is None else self._function
        if isinstance(found, nn.Module):
            # A file is run again for each model, so its model is new. A package's is shared.
            if self.model_args or not Spec.split(self.name).is_file:
                cause = f"the factory {self.name} is a model that is already built"
                raise UsageError(cause, form("factory"))
            return found
        self._function = found
        doing = f"the factory {self.name}: building the model"
        with importable(self.factory), users_code(doing, form("factory")):
            model = found(**self.model_args)
        if not isinstance(model, nn.Module):
            cause = f"the factory {self.name} gave a {type(model).__name__}, not a torch.nn.Module"
            raise UsageError(cause, form("factory"))
        return model
