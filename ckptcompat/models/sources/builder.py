"""Builds the user's model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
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
from ckptcompat.models.sources.plain_settings import Settings
from ckptcompat.models.sources.saved_arguments import Constructor, Filling, parameters_of
from ckptcompat.models.sources.saved_settings import tables_in

if TYPE_CHECKING:
    from torch import nn


class Builder:
    """Makes a new model at each call, and imports the model's code once."""

    def __init__(
        self,
        factory: Factory,
        model_args: Mapping[str, Any] | None = None,
        saved: Saved | None = None,
        device: str = "cpu",
    ) -> None:
        check_factory(factory)
        self.factory, self.model_args, self.name = factory, model_args or {}, name_of(factory)
        self.saved, self.device, self.is_auto = saved, device, factory == AUTO
        self._function = None if isinstance(factory, str) else factory
        self._constructor: Constructor | None = None
        self._filling: Filling = {}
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
            if self.model_args or Spec.split(self.name).layout.module:
                cause = f"the factory {self.name} is a model that is already built"
                raise UsageError(cause, form("factory"))
            return found
        self._function = found
        with importable(self.factory):
            model = self._call(self._constructor, self._filling) if self._constructor else self._first()
        if not isinstance(model, nn.Module):
            cause = f"the factory {self.name} gave a {type(model).__name__}, not a torch.nn.Module"
            raise UsageError(cause, form("factory"))
        return model

    def _first(self) -> Any:
        """The checkpoint fills in only after a plain call fails, since a decorator may supply arguments."""
        assert self._function is not None
        tables = []
        if self.saved and parameters_of(self._function):
            with self.saved.opened() as opened:
                tables = tables_in(opened, self.saved.select, name_of(self._function))
        constructor = Constructor(self._function, self.model_args, tables, self.device)
        if constructor.is_lightning and any(constructor.fillings()):
            model = self._with_saved_values(constructor)
        else:
            try:
                model = self._call(constructor, {})
            except UsageError as error:
                if constructor.lacking and isinstance(error.__cause__, TypeError):
                    raise constructor.refusal(self.name) from None
                if not any(constructor.fillings()):
                    raise
                model = self._with_saved_values(constructor)
        self._constructor, self.findings = constructor, list(constructor.differences(self._filling, model))
        return model

    def _with_saved_values(self, constructor: Constructor) -> Any:
        failures = []
        for filling in constructor.fillings():
            try:
                model = self._call(constructor, filling)
            except UsageError as error:
                error.cause += f"\n  it was {constructor.account(filling)}"
                if isinstance(cause := error.__cause__, AttributeError) and isinstance(cause.obj, Settings):
                    error.next_step = f"Give {spell(model_args={cause.name: ...})} as the model was trained."
                failures.append(error)
            else:
                self._filling, self.account = filling, constructor.account(filling)
                return model
        raise failures[0]

    def _call(self, constructor: Constructor, filling: Filling) -> Any:
        assert self._function is not None
        with users_code(f"the factory {self.name}: building the model", form("factory")):
            return self._function(**constructor.arguments(filling))
