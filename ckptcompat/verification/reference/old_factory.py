"""What another interpreter is told to call, where the checkpoint has a say in that."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.models.sources.factory import Spec, checked_spec
from ckptcompat.models.sources.saved_arguments import Constructor
from ckptcompat.models.sources.saved_settings import tables_in
from ckptcompat.verification.builders import builder_of
from ckptcompat.verification.call import VerifyCall
from ckptcompat.workers.pickled_values import unpickled


class OldFactory:
    def __init__(self, call: VerifyCall) -> None:
        self.builder = builder = builder_of(call, unpickled(call.source))
        self.name, self.spec, self.arguments = builder.name, builder.name, builder.model_args
        self.built, self.doubts = "", list[str]()
        if builder.is_auto:
            blueprint = builder.blueprint
            if not blueprint.recipe:
                cause = f"another interpreter cannot build {blueprint.name} {blueprint.basis}"
                raise UsageError(cause, f"Name its code with {spell('model')}.")
            self.name, (self.spec, self.arguments) = blueprint.name, blueprint.recipe
            self.built, self.doubts = (
                f"built {blueprint.basis}",
                [str(change) for change in blueprint.changes],
            )
        self.layout = checked_spec(self.spec, "factory").layout

    def filled(self, required: Sequence[str], optional: Sequence[str]) -> Iterator[Mapping[str, Any]]:
        """The arguments to try, given the names that the interpreter found. Its code may not run here."""

        def stand_in() -> None: ...

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(name, kind) for name in required]
        parameters += [inspect.Parameter(name, kind, default=...) for name in optional]
        vars(stand_in)["__signature__"] = inspect.Signature(parameters)
        tables, saved = [], self.builder.saved
        if saved:
            with saved.opened() as opened:
                tables = tables_in(opened, saved.select, Spec.split(self.spec).attribute)
        constructor = Constructor(stand_in, self.arguments, tables, "cpu")
        if constructor.lacking:
            raise constructor.refusal(self.name)
        for filling in constructor.fillings():
            self.built = constructor.account(filling)
            yield constructor.arguments(filling)
