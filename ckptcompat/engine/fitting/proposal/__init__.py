"""Guesses which left-over keys belong together. A guess is only ever shown, never applied."""

from typing import NamedTuple

from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit


class Proposal(NamedTuple):
    # None if nothing can be paired.
    rule_file: str | None
    # Sentences for the refusal: what is proposed, and what stays open.
    advice: list[str]
    # The keys of the file and of the model that are paired, or have candidates. None is to be given up.
    homed: frozenset[str]
    # Those that look transposed, but fit as they are under each other's names.
    exchanged: frozenset[str]


def propose(draft: DictDraft, fit: Fit) -> Proposal:
    from ckptcompat.engine.fitting.proposal import advice, items, matching, rule_text  # For a refusal only.

    found = matching.match(draft, fit, matching.sides(draft, fit))
    cases = rule_text.cases(found.pairs, draft)
    text = rule_text.rule_file(cases, advice.HEADING, advice.doubts(found)) if cases else None
    exchanged = items.keys_of(item for group in found.exchanged for item in group.old)
    return Proposal(text, advice.sentences(found, cases), found.homed, frozenset(exchanged))
