"""The order in which one state dict is rewritten."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rewriter import Rewriter, merged
from ckptcompat.engine.rules.rule import Scope
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights import prefixes, wrappers
from ckptcompat.engine.weights.prefixes import Shift
from ckptcompat.engine.weights.user_edits import UserEdits
from ckptcompat.transforms.edit import Edit

TIE_STEP = "fit/tie"


@dataclass
class MigratedDict:
    """A state dict after the rules, before it is committed."""

    section: DictDraft
    changes: list[Change] = field(default_factory=list)
    target: ModelSpec | None = None
    # Its keys when the model was first consulted.
    own_keys: list[str] = field(default_factory=list)
    # Those that the model lacks, and those that only its own hooks take.
    left_over: Collection[str] = ()
    for_hooks: Collection[str] = ()


def rewrite_weights(
    section: DictDraft,
    origin: Origin,
    options: PlanSettings,
    target: ModelSpec | None = None,
    shift: Shift | None = None,
    is_settled: bool = False,
) -> MigratedDict:
    rewriter = Rewriter(section, Scope.WEIGHTS, origin, options, target, is_settled)
    requests = UserEdits(rewriter)
    changes = requests.carry_out_pending()
    own_keys = list(section.entries)
    layers = set(section.metadata or ())
    changes += wrappers.reveal_metadata(section, options)
    if shift:
        changes.append(prefixes.carry_out(section, shift, options))
    if target:
        changes += wrappers.fit_wrappers(section, target, options)
    elif not is_settled or any(options.asking(rule.id) for rule in options.rules if rule.wrapper):
        changes += wrappers.strip_wrappers(section, options)
    is_averaged = wrappers.AVERAGED in section.entries
    changes += requests.carry_out_pending() + rewriter.upgrade() + requests.carry_out_pending()
    if is_averaged and not (target or wrappers.AVERAGED in section.entries):
        changes += wrappers.strip_wrappers(section, options)
    if target:
        changes += _restore_ties(section, target)
        section.order_like(target)
        if wrappers.hide_metadata(section, target, options) and layers <= set(section.metadata or ()):
            changes = [change for change in changes if change.message != wrappers.REVEALED]
    changes += rewriter.downgrade() + requests.misfires()
    return MigratedDict(section, merged(changes), target, own_keys)


def _restore_ties(section: DictDraft, target: ModelSpec) -> list[Change]:
    """Formats that cannot share memory store a tied tensor under one of its names only."""
    stored = {
        slot.tie: key for key, slot in target.slots.items() if slot.is_tensor and key in section.entries
    }
    edit = Edit(section.scene(target), {})
    for key, slot in target.slots.items():
        if slot.is_tensor and key not in section.entries and slot.tie in stored:
            edit.put(key, section.entries[stored[slot.tie]])
    if not edit.written:
        return []
    section.accept([edit])
    return [
        Change(
            TIE_STEP, Grade.EXACT, "restored keys that the model ties to others", section.name, (*edit.keys,)
        )
    ]
