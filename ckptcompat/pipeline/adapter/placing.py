"""Finds the base's key for each name in an adapter.

The adapter names the model that it was trained on. That may have had the file's keys or those that the
rules give them, and either under another prefix.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from ckptcompat.core.keys import is_below, join, layer_of, layers_above, layers_holding, leaf_of
from ckptcompat.core.options import spell
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.pipeline.adapter.reading import Adapter, mismatch
from ckptcompat.tensors.lazy import is_real

# What transformers calls the layer over the vocabulary, which its files leave out where it is tied.
_OUTPUT_LAYERS = "lm_head", "embed_out", "decoder", "proj_out", "output_projection"
_TWO_STEPS = "Migrate the base in one run and merge in another, in the order that suits the adapter."


class Shift(NamedTuple):
    """The prefix that only the adapter's names have, or the one that only the base's have."""

    of_adapter: str = ""
    of_base: str = ""

    def __call__(self, name: str) -> str:
        if self.of_adapter and is_below(name, self.of_adapter):
            return name[len(self.of_adapter) + 1 :]
        return join(self.of_base, name)


@dataclass
class Placement:
    # For each key that the adapter changes, under the adapter's name: the file's key.
    keys: dict[str, str]
    shift: Shift
    # The names of those that the base lacks, and that the adapter brings whole.
    added: list[str]
    # The names that have no place.
    homeless: list[str]
    # For each LoRA layer, the name of its weight.
    weights: dict[str, str]
    # Whether the shift is only a guess, which the rules do not bear out.
    is_guess: bool = False
    # Whether it was found among the file's own keys.
    is_as_in_file: bool = False
    # What each key that the rules only rename is called after them. Restored ties stand for themselves.
    renamed: dict[str, str] = field(default_factory=dict)
    # The keys that the model ties to one of the file's, and that the file left out.
    restored: dict[str, str] = field(default_factory=dict)


def place(adapter: Adapter, migrated: DictDraft, wrappers: Container[str]) -> Placement:
    """`migrated` is the base after a trial of the rules. Raises unless every tensor has one sure place."""
    node = migrated.node
    after, restored = _after_rules(migrated)
    early = _best(adapter, {key: key for key, value in node.items() if isinstance(value, Tensor)})
    late = _best(adapter, after)
    if computed := [name for each in late[:1] for name, key in each.keys.items() if not key]:
        cause = "the adapter may be meant for these before or after the rules compute them anew"
        raise mismatch(cause, computed, _TWO_STEPS)
    ranked = sorted((*early, *late), key=_rank)
    best = ranked[0]
    if best.homeless:
        raise _homeless(best, node)
    equals = [each for each in ranked if _rank(each) == _rank(best)]
    # Names that fit as they are outweigh a guess, and the file's own names outweigh the rules'.
    sure = [each for each in equals if not any(each.shift)] or equals
    best = next(each for each in equals if each.keys == sure[0].keys)
    if rivals := [each for each in sure if each.keys != best.keys]:
        places = [key for each in (best, *rivals) for key in each.keys.values()]
        next_step = f"Migrate the base first, with {spell('drop')} or {spell('rename')}, so that one is left."
        raise mismatch("the adapter fits in several places", dict.fromkeys(places), next_step)
    best.is_guess = any(sure[0].shift)
    best.renamed, best.restored = {key: name for name, key in after.items() if key}, restored
    best.is_as_in_file = any(each is best for each in early)
    if not best.is_as_in_file:  # A new key has to pass through the rules like the others.
        shared = _shared_wrappers(node, wrappers)
        best.shift = best.shift._replace(of_base=join(shared, best.shift.of_base))
    return best


def _rank(placement: Placement) -> tuple[int, int]:
    return len(placement.homeless), len(placement.added)


def _after_rules(draft: DictDraft) -> tuple[dict[str, str], dict[str, str]]:
    """The file's key behind each migrated one, which is empty if rules compute it. Also the restored ties."""
    stored = {value.identity: key for key, value in draft.node.items() if isinstance(value, Tensor)}
    keys, restored = {}, {}
    for name, value in draft.entries.items():
        if not isinstance(value, Tensor):
            continue
        origins = draft.lineage(name).origins
        origin = draft.node.get(origins[0]) if origins else None
        if isinstance(origin, Tensor) and origin.identity == value.identity:
            keys[name] = origins[0]
        elif value.identity in stored and name not in draft.node:
            keys[name], restored[name] = name, stored[value.identity]
        elif origins:
            keys[name] = ""
    return keys, restored


def _best(adapter: Adapter, keys: Mapping[str, str]) -> list[Placement]:
    """The placement without a shift if that will do, and otherwise those under every shift that may."""
    layers = layers_holding(keys)
    plain = _placed(adapter, keys, layers, Shift())
    if plain.keys and not plain.homeless:
        return [plain]
    shifted = (_placed(adapter, keys, layers, shift) for shift in _shifts(adapter, layers))
    return sorted([*(each for each in shifted if each.keys), plain], key=_rank)


def _shifts(adapter: Adapter, layers: set[str]) -> Iterable[Shift]:
    """Those under which the adapter's deepest layer is one of the base's."""
    names = adapter.layers or [layer_of(key) for key in (*adapter.replacements, *adapter.copies)]
    deepest = max(names, key=lambda name: name.count("."))
    for prefix in layers_above(deepest):
        if prefix not in layers and deepest[len(prefix) + 1 :] in layers:
            yield Shift(of_adapter=prefix)
    ends = sorted(layer for layer in layers if layer.endswith(f".{deepest}"))
    yield from (Shift(of_base=layer.removesuffix(f".{deepest}")) for layer in ends[:100])


def _placed(adapter: Adapter, keys: Mapping[str, str], layers: set[str], shift: Shift) -> Placement:
    weights = {
        layer: packed if shift(packed := f"{layer}.in_proj_weight") in keys else f"{layer}.weight"
        for layer in adapter.layers
    }
    biases = [f"{layer}.bias" for layer, lora in adapter.layers.items() if lora.bias]
    placement = Placement({}, shift, [], [], weights)
    for name in dict.fromkeys((*weights.values(), *biases, *adapter.replacements, *adapter.copies)):
        is_head = name in adapter.replacements and leaf_of(layer_of(name)) in _OUTPUT_LAYERS
        if shift(name) in keys:
            placement.keys[name] = keys[shift(name)]
        elif is_head or (name in adapter.copies and shift(layer_of(name)) not in layers):
            placement.added.append(name)
        else:
            placement.homeless.append(name)
    return placement


def _shared_wrappers(keys: Iterable[str], wrappers: Container[str]) -> str:
    columns = zip(*(key.split(".") for key in keys), strict=False)
    return ".".join(c[0] for c in takewhile(lambda c: len(set(c)) == 1 and c[0] in wrappers, columns))


def _homeless(placement: Placement, node: dict[str, Any]) -> Exception:
    layer = placement.shift(layer_of(placement.homeless[0]))
    next_step = (
        "Check that this is the base that it was trained on. If its keys have older names, or it leaves "
        f"tied ones out, migrate it first with {spell('model')} or {spell('rename')}, and merge into that."
    )
    if others := [key for key in node if layer and is_below(key, layer) and leaf_of(key) != "bias"]:
        is_packed = any(not is_real(node[key]) for key in others)
        why = " Quantized weights cannot take an update." * is_packed
        next_step = f"It has {summarize_keys(others)}.{why} {next_step}"
    return mismatch("the base has no tensor for these of the adapter", placement.homeless, next_step)
