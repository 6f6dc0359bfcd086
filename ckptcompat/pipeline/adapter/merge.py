"""One merge: which state dict is the base, and what the plan has to say about it."""

from pathlib import Path

from ckptcompat.core.conversions import ADAPTER
from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import MigrateOptions
from ckptcompat.core.parts import DictAt, find_parts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.selection import choice, how_to_select, locate, require_any
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.search import Fitter
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights.phases import rewrite_weights
from ckptcompat.engine.weights.wrappers import seen_through_wrappers
from ckptcompat.files.inputs import LocalCopy, errors_name_addresses
from ckptcompat.formats.output.write import Progress
from ckptcompat.pipeline.adapter.editing import Editor
from ckptcompat.pipeline.adapter.placing import Placement, place
from ckptcompat.pipeline.adapter.reading import read_adapter
from ckptcompat.pipeline.opening import OpenCheckpoint, fetched


class Merge:
    """It comes before the rules, so that they and the model see the weights that will be written."""

    def __init__(
        self,
        opened: OpenCheckpoint,
        options: MigrateOptions,
        settings: PlanSettings,
        progress: Progress | None = None,
    ) -> None:
        assert options.adapter is not None
        self._opened, self._options, self._settings = opened, options, settings
        given = fetched(options.adapter, progress, is_adapter=True)
        folder = Path(given).parent if isinstance(given, LocalCopy) else Path(given)
        with errors_name_addresses(given):
            self._adapter = read_adapter(folder, opened.files, settings.rules.sure_wrappers)
        self._path: TreePath = ()
        self._changes: list[Change] = []

    def carry_out(self, model: ModelSpec | None) -> None:
        """Change the tree in place."""
        checkpoint = self._opened.checkpoint
        parts = find_parts(checkpoint.root)
        provenance = Provenance.of(checkpoint, parts)
        fitting: list[tuple[DictDraft, Placement]] = []
        errors = []
        with self._opened.selecting(self._options.select) as select:
            candidates = parts.state_dicts if select is None else [locate(checkpoint.root, select, parts)]
            require_any(candidates)
            # The largest first, since its refusal is the one that is shown.
            for candidate in sorted(candidates, key=lambda candidate: -len(candidate[1])):
                draft = self._trial(candidate, provenance, model)
                try:
                    placement = place(self._adapter, draft, self._settings.rules.wrappers)
                except IncompatibleError as error:
                    errors.append(error)
                else:
                    fitting.append((draft, placement))
            if not fitting:
                raise errors[0]
            if fitting[1:]:
                choices = how_to_select([(draft.path, draft.node) for draft, _ in fitting])
                raise UsageError("the adapter fits several state dicts", choices)
        draft, placement = fitting[0]
        self._path, self._changes = (
            draft.path,
            Editor(self._adapter, placement, draft, self._options.dtype).merge(),
        )
        if ADAPTER.id in provenance.origin.rules:
            message = "an adapter was merged into this file before, and this one comes on top of it"
            hint = "If it is the same one, start from the original base."
            self._changes.append(Change(ADAPTER.id, Grade.ASSUMED, message, draft.name, hint=hint))

    def _trial(self, candidate: DictAt, provenance: Provenance, model: ModelSpec | None) -> DictDraft:
        """What the rules would make of a state dict. The tree stays as it is."""
        settings = self._settings
        if model is None:
            return rewrite_weights(DictDraft(*candidate), provenance, settings)
        return (
            Fitter(provenance, settings, seen_through_wrappers(model, settings)).closest([candidate])[0].draft
        )

    def note_in(self, plan: Plan) -> None:
        """Add the merge to the plan's changes, and to the record that the output carries."""
        if plan.selected and plan.selected.path != self._path:
            cause = f"the adapter fits {dotted(self._path)!r}, but the model fits {plan.selected.name!r}"
            raise UsageError(cause, f"Give the adapter's model, and {choice(self._path)}.")
        plan.changes[:0] = self._changes
        plan.provenance = plan.provenance.after([ADAPTER.id], [], None)
        message = "kept this training state, which is that of the base before the merge"
        hint = f"Start a new optimizer; {spell(extract=True)} leaves this one out."
        for path, _ in () if plan.weights_only else (*plan.parts.optimizers, *plan.parts.shadows):
            plan.changes.append(Change(ADAPTER.id, Grade.UNDECIDED, message, dotted(path), hint=hint))
