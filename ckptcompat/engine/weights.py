"""The order in which one state dict is rewritten."""

from dataclasses import dataclass, field

from ckptcompat.engine import prefixes, wrappers
from ckptcompat.engine.options import DROP, RENAME, Options, Request
from ckptcompat.engine.prefixes import Shift
from ckptcompat.engine.rewrite import Rewriter, merged
from ckptcompat.engine.rules import Scope
from ckptcompat.engine.section import Section
from ckptcompat.reports import Change, Grade, Origin
from ckptcompat.target import Target
from ckptcompat.transforms.edit import Edit

TIE_STEP = "fit/tie"


@dataclass
class Rewritten:
    """A state dict after the rules, before it is committed."""

    section: Section
    changes: list[Change] = field(default_factory=list)
    target: Target | None = None
    # Its keys when the model was first consulted.
    own_keys: list[str] = field(default_factory=list)


def rewrite_weights(
    section: Section,
    origin: Origin,
    options: Options,
    target: Target | None = None,
    shift: Shift | None = None,
    is_settled: bool = False,
) -> Rewritten:
    """What the user asks for is tried on the file's names, and failing that on those that a refusal shows."""
    rewriter = Rewriter(section, Scope.WEIGHTS, origin, options, target, is_settled)
    changes = _requests(rewriter)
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
    changes += _requests(rewriter) + rewriter.upgrade() + _requests(rewriter)
    if is_averaged and not (target or wrappers.AVERAGED in section.entries):
        changes += wrappers.strip_wrappers(section, options)
    if target:
        changes += _restore_ties(section, target)
        section.order_like(target)
        if wrappers.hide_metadata(section, target, options) and layers <= set(section.metadata or ()):
            changes = [change for change in changes if change.message != wrappers.REVEALED]
    changes += rewriter.downgrade()
    if not target:
        changes += _misfires(rewriter)
    return Rewritten(section, merged(changes), target, own_keys)


def _requests(rewriter: Rewriter) -> list[Change]:
    section, options = rewriter.section, rewriter.options
    changes = _drop(section, [drop for drop in options.asking(DROP) if drop not in section.requests_met])
    changes += _rename(
        section, [rename for rename in options.asking(RENAME) if rename not in section.requests_met]
    )
    for rule in options.own_rules:
        is_pending = rule.scope is Scope.WEIGHTS and rule not in section.requests_met
        if is_pending and (found := rewriter.apply_own(rule)):
            section.requests_met.add(rule)
            changes += found
    return changes


def _drop(section: Section, requests: list[Request]) -> list[Change]:
    edit = Edit(section.scene(None), {})
    for request in requests:
        for key in filter(request.where.covers, section.entries):
            section.requests_met.add(request)
            edit.remove(key)
    if not edit.removed:
        return []
    section.accept([edit])
    return [Change(DROP, Grade.LOSSY, "dropped, as asked", section.name, tuple(edit.keys))]


def _rename(section: Section, requests: list[Request]) -> list[Change]:
    """All at once, so that two layers can swap their names. The first request that covers a key takes it."""
    scene, edits, changes = section.scene(None), [], []
    for key in section.entries if requests else ():
        for request in requests:
            if request.to and (new := request.where.replace_start(key, request.to)):
                section.requests_met.add(request)
                edits.append(Edit(scene, {}))
                edits[-1].move(key, new)
                message = f"renamed, as {request.spelling} asks"
                changes.append(Change(RENAME, Grade.EXACT, message, section.name, (key,)))
                break
    if edits:
        section.accept(edits)
    return changes


def _restore_ties(section: Section, target: Target) -> list[Change]:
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


def _misfires(rewriter: Rewriter) -> list[Change]:
    """Without a model, nothing else would show that a user's rule found its key but could not be applied."""
    section, changes = rewriter.section, []
    for rule in rewriter.options.own_rules:
        anchor = rule.anchor(forward=True)
        is_idle = rule not in section.requests_met and rule.id not in rewriter.origin.rules
        is_unconditional = rule.scope is Scope.WEIGHTS and not (rule.keys or rule.without)
        if not (anchor and is_idle and is_unconditional) or any(rule.edits(section, None, forward=True)):
            continue
        if keys := tuple(anchor.fill(place) for place in rule.places(section, None, forward=True)):
            message = "its first key matches, but its transforms do not fit the keys or shapes there"
            changes.append(Change(rule.id, Grade.UNDECIDED, message, section.name, keys))
    return changes
