"""Records under ckptcompat's own interpreter, where the model can be given whatever `verify` gives it."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ckptcompat.core.errors import CheckpointError, IncompatibleError
from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.core.reports import with_fix
from ckptcompat.engine import steps
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.load import Training, installed_release, prepare
from ckptcompat.models.sources.factory import importable
from ckptcompat.pipeline.opening import open_source, rewound
from ckptcompat.verification import idle_keys
from ckptcompat.verification.arguments import outputs_in
from ckptcompat.verification.builders import builder_of
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.portable import building
from ckptcompat.verification.portable import main as portable
from ckptcompat.verification.portable.failures import RecorderError
from ckptcompat.verification.portable.running import Original, reseed
from ckptcompat.verification.reference.handover import rules_in, with_key_options
from ckptcompat.workers.pickled_values import unpickled

# Files in the job's folder.
CALL, RAISED = "call.pickle", "raised.pickle"

Loaded = tuple[nn.Module, dict[str, Any]]


class _OwnOriginal(Original):
    """Loads the file as it is if the model takes it so. Otherwise it changes as little as it can."""

    def __init__(self, call: VerifyCall, others: dict[str, Any], job: dict[str, Any], arrays: dict[str, Any]):
        arrays.update(others)
        super().__init__(job, arrays)
        self.call, self.settings = call, PlanSettings.parse(installed_release(), call)
        self._builder = builder_of(call, unpickled(call.source))
        # Those that have failed are taken off.
        self._ways = [self._as_saved, self._with_key_options, self._migrated]
        self._model_keys: list[str] = []
        self._lacking_by = steps.ALLOW_MISSING

    def built(self) -> nn.Module:
        reseed(0)
        return self._builder()

    def fresh(self) -> Loaded:
        while (loaded := self._ways[0]()) is None:
            del self._ways[0]
        model, fields = loaded
        builder = self._builder
        assumed = builder.blueprint.changes if builder.is_auto else ()
        doubts = [*map(str, assumed), *map(with_fix, builder.findings)]
        return model, fields | {"model": builder.name, "built": builder.account, "doubts": doubts}

    def outputs(self, returned: Any) -> list[tuple[str, Any]]:
        return list(outputs_in(returned).items())

    def _as_saved(self) -> Loaded | None:
        return self._load(self.job["state_dicts"])

    def _with_key_options(self) -> Loaded | None:
        entries = with_key_options(self.job["state_dicts"], self._model_keys, self.settings)
        return self._load(entries) if entries else None

    def _load(self, entries: list[dict[str, Any]] | None) -> Loaded | None:
        model = self.built()
        if entries is not None and any(parameter.is_meta for parameter in model.parameters()):
            return None  # torch would load nothing into it, without an error.
        try:
            return model, building.load(model, entries, self.arrays)
        except RecorderError as error:
            if "keys" not in error.facts:
                raise
            self._model_keys = error.facts["keys"]
            return None

    def _migrated(self) -> Loaded:
        try:
            return self._load_migrated()
        except IncompatibleError as error:
            if not (keys := idle_keys.find(self._builder, self.call, error)):
                raise
        self.settings = PlanSettings.parse(installed_release(), idle_keys.allowing(self.call, keys))
        self._lacking_by = steps.IDLE
        return self._load_migrated()

    def _load_migrated(self) -> Loaded:
        model, source, select = self.built(), rewound(unpickled(self.call.source)), self.call.select
        with open_source(source, select, for_live=True) as opened:
            prepared = prepare(model, opened, select, True, self.settings, Training(), streams=False)
        prepared.install()
        changes = prepared.report.changes
        lost = [key for change in changes if change.rule == steps.LOST_ATTRIBUTE.id for key in change.keys]
        is_waived = self.call.allow_missing or self._lacking_by is steps.IDLE  # Or else a library did that.
        rules = rules_in(changes) + [self._lacking_by.id] * bool(prepared.report.missing_keys and is_waived)
        selected = prepared.report.migration.selected or ""
        return model, {"selected": selected, "lost_attributes": lost, "migrated": rules}


def main(folder: str) -> None:
    speller, call, others = pickle.loads(Path(folder, CALL).read_bytes())
    try:
        with spelled_by(speller), importable(call.factory):
            portable.main(folder, partial(_OwnOriginal, call, others))
    except CheckpointError as error:
        Path(folder, RAISED).write_bytes(pickle.dumps(error))
        Path(folder, "result.json").write_text("{}")
