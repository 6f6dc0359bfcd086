"""The order in which one state dict is rewritten."""

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.reports import Grade
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.rewriter import Rewriter, merged
from ckptcompat.engine.rules.rule import Scope
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights import wrappers
from ckptcompat.engine.weights.prefixes import PrefixChange
from ckptcompat.engine.weights.user_edits import UserEdits
from ckptcompat.transforms.edit import Edit


def rewrite_weights(
    draft: DictDraft, provenance: Provenance, settings: PlanSettings, prefix: PrefixChange | None = None
) -> DictDraft:
    """Bring a state dict to the release asked for, and to the draft's model. Return the draft."""
    is_settled = draft.name in provenance.fitted
    rules = Rewriter(draft, Scope.WEIGHTS, provenance.age, settings, is_settled)
    user = UserEdits(rules)

    # Users may spell a key as the file does or as a report does, so each of their edits is offered again
    # after every phase that renames keys, until it has matched.
    user.apply_unmatched()
    draft.own_keys, saved_layers = list(draft.entries), set(draft.metadata or ())

    # Rules look a layer up in the model and in `_metadata`, so all three must first agree on its path.
    revealed = wrappers.reveal_metadata(draft, settings)
    if prefix:
        prefix.carry_out(draft, settings)
    if draft.model:
        wrappers.fit_wrappers(draft, draft.model, settings)
    elif not is_settled or any(settings.options_for(rule.id) for rule in settings.rules.wrappers.values()):
        wrappers.strip_wrappers(draft, settings, is_unwrapped=draft.path in provenance.unwrapped)
    was_average = wrappers.AVERAGED in draft.entries
    user.apply_unmatched()

    # Rules also look for a layer under today's name, which only its library knows.
    owned = draft.model if draft.model and draft.model.owners and settings.libraries else None
    if owned:
        from ckptcompat.engine.weights import libraries  # Not at the start of a plain `migrate`.

        libraries.convert(draft, owned, settings)
        converted = draft.entries
        user.apply_unmatched()
        if draft.entries is not converted:  # Experts can be stacked once they are dequantized, say.
            libraries.convert_left_over(draft, owned, settings)

    rules.upgrade()
    user.apply_unmatched()

    # Only now are the keys the model's, so that its ties and its order can be applied to them.
    if draft.model:
        if settings.complete:
            settings.complete(draft, settings)
        _restore_ties(draft, draft.model)
        if owned:
            libraries.excuse(draft, owned, settings)
        draft.order_like(draft.model)
        if wrappers.hide_metadata(draft, draft.model, settings) and saved_layers <= set(draft.metadata or ()):
            draft.changes = [change for change in draft.changes if change not in revealed]  # Undone again.
    elif was_average and wrappers.AVERAGED not in draft.entries:
        wrappers.strip_wrappers(draft, settings)  # Its `module.` is a wrapper only once the counter is gone.

    rules.downgrade()  # Last, because the model is today's.
    user.report_misfires()
    draft.changes = merged(draft.changes)
    return draft


def _restore_ties(draft: DictDraft, model: ModelSpec) -> None:
    """Add the other names of tied tensors, which formats that cannot share memory leave out."""
    tensors = {key: expected for key, expected in model.entries.items() if expected.is_tensor}
    stored = {expected.tie: key for key, expected in tensors.items() if key in draft.entries}
    edit = Edit(draft.view(), {})
    for key, expected in tensors.items():
        if key not in draft.entries and expected.tie in stored:
            edit.put(key, draft.entries[stored[expected.tie]])
    if edit.written:
        draft.accept([edit])
        draft.report(steps.TIE.id, Grade.EXACT, "restored keys that the model ties to others", edit.keys)
