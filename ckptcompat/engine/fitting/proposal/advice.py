"""Says what is proposed, what it assumes, and what stays open."""

from collections.abc import Iterable, Iterator

from ckptcompat.core.options import spell
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.engine.fitting.proposal.axes import Pair, Shown
from ckptcompat.engine.fitting.proposal.groups import Group
from ckptcompat.engine.fitting.proposal.items import keys_of
from ckptcompat.engine.fitting.proposal.matching import BY_NUMBERS, BY_ORDER, Matching, is_rotary
from ckptcompat.engine.fitting.proposal.rule_text import REST, Move, spelled_out

HEADING = (
    "Proposed from names and shapes. Check each case against the model's code, and delete the wrong ones."
)
_SHOWN = 3


def sentences(found: Matching, cases: list[list[Move]]) -> list[str]:
    said = list(doubts(found)) if cases or found.homed else []
    if said:
        options = f"{spell('search')} with {spell('reference')}"
        said.append(f"In `migrate`, {options} tries the choices, and keeps the one whose outputs match.")
    if cases:
        shown = ", ".join(_label(case[-1]) for case in cases[:_SHOWN]) + (
            " and others" if cases[_SHOWN:] else ""
        )
        proposed = f"Going by names and shapes, {count(len(cases), 'pattern')} would pair up keys: {shown}."
        said = [proposed, *said, "The proposal is a guess."]
    return said


def doubts(found: Matching) -> Iterator[str]:
    """What a reader of the proposal has to check, or to add."""
    pairs = [pair for pair in found.pairs if pair.changes]
    yield from row_orders(pairs)
    if names := _names(x for x in pairs if x.axes and x.shown is Shown.BY_SIBLINGS):
        yield f"The shape of {names} allows several orders of axes; it is transposed as its siblings are."
    if names := _names(x for x in pairs if x.axes and x.shown is Shown.BY_NOTHING):
        yield f"In permuting {names} it assumes that axes of equal length keep their order."
    if names := _names(x for x in pairs if not x.axes and x.shown is Shown.BY_NOTHING):
        yield f"Nothing shows the orientation of the square {names}; it is taken as it is, not transposed."
    if names := _names(found.unoriented):
        yield f"The orientation of {names} is in doubt, as it may be meant for `x @ W`; it is left out."
    if names := _names(x for x in pairs if x.remark == BY_ORDER):
        yield f"Only the order of the file pairs {names}."
    if names := _names(x for x in pairs if x.remark == BY_NUMBERS):
        yield f"Only their numbers pair {names}, and in a decoder those may run the other way."
    if names := summarize_keys(keys_of(item for group in found.exchanged for item in group.old), _SHOWN):
        yield f"The layers of {names} may have exchanged names, as their shapes then fit; they are left out."
    if found.contested:
        yield f"Names, shapes and order may disagree, so nothing is proposed, for {choices(found.contested)}."
    if found.open:
        yield f"Several pairings are equally good, so none is proposed, for {choices(found.open)}."


def row_orders(pairs: list[Pair]) -> Iterator[str]:
    """Where rows may lie in another order, which neither a proposal nor a search changes."""
    if names := _names(x for x in pairs if bool(x.old.parts) != bool(x.new.parts)):
        yield f"For {names} it assumes that the fused parts are contiguous blocks, not interleaved by head."
    if names := _names(filter(is_rotary, pairs)):
        yield (
            f"It does not permute the rows of {names}, as rotary embeddings need between Meta's code, which "
            "pairs neighbouring rows, and transformers, which pairs the halves of each head. "
            "A rule can: reshape, transpose, reshape."
        )


def choices(groups: list[Group]) -> str:
    """Open groups, with those of all layers of a stack as one."""
    kinds: dict[frozenset[str], tuple[list[str], list[str]]] = {}
    for group in groups:
        layers = frozenset(item.template.rpartition(".")[0] for side in group for item in side)
        for keys, side in zip(kinds.setdefault(layers, ([], [])), group, strict=True):
            keys += keys_of(side)
    shown = [f"{summarize_keys(old)} against {summarize_keys(new)}" for old, new in kinds.values()]
    return "; ".join(shown[:_SHOWN]) + (f"; and {len(shown) - _SHOWN:,} more" if shown[_SHOWN:] else "")


def _names(pairs: Iterable[Pair]) -> str:
    return summarize_keys(keys_of(pair.old for pair in pairs), _SHOWN)


def _label(move: Move) -> str:
    old, new = (" + ".join(key.removesuffix(REST).removesuffix("~") for key in side) for side in move[:2])
    turned = (
        "" if not move.axes else " transposed" if move.axes == (1, 0) else f" with axes {list(move.axes)}"
    )
    turned += "" if move.shape is None else " reshaped"
    return spelled_out(old + turned + ("" if old == new else f" to {new}"))
