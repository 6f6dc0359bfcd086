"""Runs the search, and gives the rule file that it found, or the refusal."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import DEFAULT_TIMEOUT, MigrateOptions
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.engine.fitting.proposal import rule_text
from ckptcompat.engine.fitting.proposal.items import keys_of
from ckptcompat.models.sources.factory import users_code
from ckptcompat.verification.arguments import Tensors, outputs_in
from ckptcompat.verification.reference_file import Reference
from ckptcompat.verification.search.bench import Bench, OutOfTimeError
from ckptcompat.verification.search.by_outputs import BUDGET, Answer, ByOutputs
from ckptcompat.verification.search.layer_by_layer import LayerByLayer
from ckptcompat.verification.search.puzzle import Assignment, Puzzle, Slot
from ckptcompat.verification.search.recorded import Recorded
from ckptcompat.verification.search.spaces import Spaces
from ckptcompat.verification.search.ties import settled_ties

_FOUND = "Found by a search. With these changes the model's outputs match the reference."
_PARTIAL = "What a search settled. The keys that it left open are not here."
_WITH_ITS_LAYER = "The reference does not depend on these: they go with the rest of their layer."
_IN_CALL_ORDER = "Not every other pairing was tried: these follow the recorded order of calls."
_RECORD = "A reference from `ckptcompat record` holds each layer's output, and settles them one at a time."


class Found(NamedTuple):
    # None if nothing has to change.
    rule_file: str | None
    # The model's tensors that the search decided.
    values: Tensors


def search(puzzle: Puzzle, model: nn.Module, options: MigrateOptions) -> Found:
    assert options.reference is not None
    reference, seconds = Reference.read(options.reference), options.timeout or DEFAULT_TIMEOUT
    recorded = Recorded(reference, options.rtol, options.atol)
    bench = Bench(model, puzzle, reference.arguments)
    start = Spaces(puzzle, puzzle.slots, Counter()).first({})
    if start is None:
        raise _refusal(
            "search-no-match", "the file has too few tensors of the right shapes", "", puzzle.slots
        )
    layers, outputs = LayerByLayer(bench, recorded, start), ByOutputs(bench, recorded)
    with bench.loaded():
        bench.install(start)
        with users_code("the model, on the reference's input,", "Check that the reference is this model's."):
            returned = outputs_in(bench.run(model, bench.given))
        _require_recorded(returned, reference)
        if puzzle.fit.is_exact and recorded.has_outputs(returned):
            return Found(None, {})
        bench.limit(seconds)
        try:
            if reference.events:
                layers.run()
            answer = outputs.answer(layers.carried, start)
        except OutOfTimeError:
            cause = f"the search ran out of its budget of {seconds:g} seconds"
            step = (
                f"Raise {spell('timeout')}, or record a smaller input. {'' if reference.events else _RECORD}"
            )
            error = _refusal("search-budget", cause, step, _open(puzzle, layers.carried[0]))
            raise _with_untried(error, puzzle) from None
    if answer is None:
        raise _with_untried(_no_answer(puzzle, layers, outputs, bool(reference.events)), puzzle)
    after = f" It was recorded after {', '.join(reference.migrated)}." if reference.migrated else ""
    return _judged(answer, puzzle, layers.cut_short, _FOUND + after)


def _with_untried(error: IncompatibleError, puzzle: Puzzle) -> IncompatibleError:
    error.next_step = " ".join([error.next_step, *puzzle.untried])
    return error


def _require_recorded(outputs: Tensors, reference: Reference) -> None:
    if absent := [name for name in reference.outputs if name not in reference.paired(outputs)]:
        cause = (
            f"the model gives {summarize_keys(outputs) or 'no tensor'}, and the reference holds {absent[0]}"
        )
        raise UsageError(cause, "Name each recorded array after its place among the model's outputs.")


def _judged(answer: Answer, puzzle: Puzzle, cut_short: set[Slot], heading: str) -> Found:
    chosen, doubted = answer.assignment, answer.rivals.keys() | answer.unseen
    remarks = dict.fromkeys(cut_short, _IN_CALL_ORDER)
    proved = {slot: choice for slot, choice in chosen.items() if slot not in doubted}
    # A key that fits as it is stays so, unless the search has shown that such keys are not to be trusted.
    given = {slot for slot in chosen if slot.keeps_name and slot.item.name in puzzle.fit.matched}
    turned = {slot for slot in given if chosen[slot].axes or chosen[slot].order}
    if turned <= answer.unseen:
        chosen = {slot: choice for slot, choice in chosen.items() if slot not in given}
        doubted -= given
    _follow_layers(puzzle, chosen, proved, doubted & answer.unseen, remarks)
    doubted -= {slot for slot, remark in remarks.items() if remark == _WITH_ITS_LAYER}
    ties = {slot: remark for slot, remark in settled_ties(puzzle, answer, proved).items() if slot in doubted}
    remarks |= ties
    doubted -= ties.keys()
    if doubted:
        settled = {slot: choice for slot, choice in chosen.items() if slot not in doubted}
        cases = rule_text.cases(puzzle.pairs(settled, remarks), puzzle.draft)
        raise _several(puzzle, doubted, answer, rule_text.rule_file(cases, _PARTIAL) if cases else None)
    cases = rule_text.cases(puzzle.pairs(chosen, remarks), puzzle.draft)
    values = {key: value for slot, x in chosen.items() for key, value in puzzle.values(slot, x).items()}
    return Found(rule_text.rule_file(cases, heading, is_proved=True) if cases else None, values)


def _follow_layers(
    puzzle: Puzzle, chosen: Assignment, proved: Assignment, unseen: set[Slot], remarks: dict[Slot, str]
) -> None:
    """A bias that cancels out, as that of attention's keys does, goes where its weight is proved to go."""
    origins = {(pair.old.layer, pair.new.layer) for pair in puzzle.pairs(proved, {})}
    for slot in unseen:
        name = slot.item.role or leaf_of(slot.item.name)
        mates = [
            choice
            for old in slot.candidates
            if (old.layer, slot.item.layer) in origins and (old.role or leaf_of(old.name)) == name
            for choice in puzzle.choices(slot, old)
        ]
        taken = Counter(choice.source for choice in proved.values())
        if len(mates) == 1 and taken[mates[0].source] < len(mates[0].source.items):
            chosen[slot], remarks[slot] = mates[0], _WITH_ITS_LAYER


def _several(puzzle: Puzzle, doubted: set[Slot], answer: Answer, proposal: str | None) -> IncompatibleError:
    slots, unseen, reasons = [slot for slot in puzzle.slots if slot in doubted], answer.unseen, []
    if names := _names(slot for slot in slots if slot not in unseen):
        reasons.append(f"it cannot tell the pairings or orientations of {names} apart")
    if names := _names(slot for slot in slots if slot in unseen):
        reasons.append(f"its outputs do not depend on {names}")
    step = f"Pair those keys with {spell('rename')} or a rule, or record a larger input or more outputs."
    are_paired = (x.source is answer.assignment[s].source for s in slots for x in answer.rivals.get(s, ()))
    if unseen.isdisjoint(slots) and all(are_paired):
        step = "Only their orientation is open. Record a larger input, on which it makes a difference."
    step += " The proposal holds what was settled." if proposal else ""
    cause = f"several pairings match the reference: {', and '.join(reasons)}"
    return _refusal("search-ambiguous", cause, step, slots, proposal)


def _no_answer(
    puzzle: Puzzle, layers: LayerByLayer, outputs: ByOutputs, has_layers: bool
) -> IncompatibleError:
    slots = _open(puzzle, layers.carried[0])
    if outputs.is_cut_short and not has_layers:
        cause = (
            f"the search ran out of its budget: none of the {outputs.passes:,} likeliest pairings matches "
            f"the reference, and trying all for {_names(slots)} would take more than {BUDGET:,} passes"
        )
        return _refusal("search-budget", cause, f"{_RECORD} Or pair some keys with {spell('rename')}.", slots)
    if outputs.is_cut_short and (layers.is_beyond_budget or not layers.stuck):
        slots = layers.stuck or slots
        cause = (
            f"the search ran out of its budget: {_names(slots)} can only be tried together, in too many ways"
        )
        return _refusal("search-budget", cause, f"Pair some of these keys with {spell('rename')}.", slots)
    cause = "no pairing matches the reference"
    if layers.stuck:
        cause += f": {count(len(layers.carried[0]), 'tensor')} settled, but no recorded layer agrees with "
        cause += f"any that was tried for {_names(layers.stuck)}"
    step = (
        "Check that the model computes what the original did, and that the reference comes from this "
        f"checkpoint. If only rounding differs, raise {spell('rtol')}."
    )
    return _refusal("search-no-match", cause, step, layers.stuck or slots)


def _open(puzzle: Puzzle, known: Assignment) -> list[Slot]:
    return [slot for slot in puzzle.slots if slot not in known]


def _names(slots: Iterable[Slot]) -> str:
    return summarize_keys(keys_of(slot.item for slot in slots))


def _refusal(
    kind: str, cause: str, step: str, slots: list[Slot], proposal: str | None = None
) -> IncompatibleError:
    finding = Finding(kind, tuple(keys_of(slot.item for slot in slots)), cause)
    return IncompatibleError(cause, step.strip(), [finding], proposal)
