"""Names the parameters of an optimizer with one group that decays and one that does not.

Order alone may leave those open, since a norm's weight and its bias have one shape. But authors split them
in few ways: biases are spared, and perhaps all other vectors, and perhaps the embeddings.
"""

from itertools import product

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.engine.optimizers import matching
from ckptcompat.engine.optimizers.matching import GroupMatch
from ckptcompat.engine.optimizers.parameters import OldParameter


def match_by_decay(groups: list[GroupMatch], trained: list[OldParameter], model: ModelSpec) -> bool:
    """Resolve both groups, if the usual splits of all of `trained`, in this order, give one answer."""
    used = [group for group in groups if group.entries]
    spared = [group for group in used if group.saved.get("weight_decay") == 0]
    if len(used) != 2 or len(spared) != 1 or any(g.is_named or not g.has_state for g in used):
        return False
    biases = {p for p in trained if "bias" in leaf_of(p.old_key)}
    vectors = {p for p in trained if len(p.old_shape) < 2}
    embeddings = {p for p in trained if "torch.Embedding" in model.layer(layer_of(p.old_key)).classes}
    splits = set()
    for more in product((set(), vectors), (set(), embeddings)):
        exempt = biases.union(*more)
        split = tuple(tuple(p for p in trained if (p in exempt) == (g in spared)) for g in used)
        if all(matching.allows(group, [*members]) for group, members in zip(used, split, strict=True)):
            splits.add(split)
    if len(splits) != 1:
        return False
    for group, members in zip(used, splits.pop(), strict=True):
        for entry, parameter in zip(group.entries, members, strict=True):
            entry.likely = [parameter]
    return True
