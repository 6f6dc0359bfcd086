"""What settles a choice that the reference leaves open. Each result is assumed, and says so."""

from ckptcompat.engine.fitting.proposal import words
from ckptcompat.engine.fitting.proposal.items import Item
from ckptcompat.verification.search.by_outputs import Answer
from ckptcompat.verification.search.puzzle import Assignment, Puzzle, Slot

_BY_NAME = "The outputs also match if these are exchanged: they go by their names."
_AS_SIBLINGS = "The input is too small to show which way round these kernels go: they lie as the others do."


def settled_ties(puzzle: Puzzle, answer: Answer, proved: Assignment) -> dict[Slot, str]:
    """The slots whose choice stands although it has rivals, each with the reason."""
    found = {}
    for slot in answer.rivals.keys() - answer.unseen:
        if _is_named_best(answer, slot):
            found[slot] = _BY_NAME
        elif _lies_as_siblings(puzzle, answer, slot, proved):
            found[slot] = _AS_SIBLINGS
    return found


def _is_named_best(answer: Answer, slot: Slot) -> bool:
    """As for the two biases of an LSTM, which are only ever added."""

    def shared(old: Item) -> int:
        return len({*words.words(old.name)} & {*words.words(slot.item.name)})

    best = max((shared(old) for old in answer.assignment[slot].source.items if old in slot.likely), default=0)
    return all(shared(old) < best for rival in answer.rivals[slot] for old in rival.source.items)


def _lies_as_siblings(puzzle: Puzzle, answer: Answer, slot: Slot, proved: Assignment) -> bool:
    """On a map of one pixel only a kernel's centre counts. Kernels on larger maps show how all are stored."""
    own, rivals = answer.assignment[slot], answer.rivals[slot]
    if len(slot.item.shape or ()) < 4 or any(x._replace(axes=own.axes) != own for x in rivals):
        return False
    ways = {(x.axes, x.order) for x in (own, *rivals)}
    siblings = (x for other, x in proved.items() if ways <= {*puzzle.ways(x.source.items[0], other.item)})
    return {sibling.axes for sibling in siblings} == {own.axes}
