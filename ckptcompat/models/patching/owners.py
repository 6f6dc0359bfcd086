"""Finds the models that hold an optimizer's parameters. An optimizer itself does not know them."""

import gc
from collections import OrderedDict
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptcompat.core.keys import join
from ckptcompat.engine.draft import DictDraft
from ckptcompat.models.describe import describe
from ckptcompat.models.patching.files import SavedFile, SavedWeights, hollow
from ckptcompat.models.patching.trail import Trail, renamed
from ckptcompat.models.patching.weights import WeightLoads, layout_of, own_shapes
from ckptcompat.transforms.lineage import Lineage

# A model, with the trail of the weights that go with the optimizer's state.
Owner = tuple[nn.Module, Trail]


def parameters_of(optimizer: Optimizer) -> dict[int, Any]:
    """By their ids, in its order."""
    return {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}


def loaded_owners(optimizer: Optimizer, file: SavedFile, loads: WeightLoads) -> list[Owner]:
    """Those that have got their weights already."""
    wanted, owners = set(parameters_of(optimizer)), []
    # Weights and optimizer may have a file each. Then only a whole load is meant, and none that has trained.
    is_alone = all(2 * len(saved.tensors) < len(wanted) for saved in file.weights)
    for model, last in sorted(loads.last.items(), key=lambda item: -item[1].number):
        held = wanted.intersection(map(id, model.parameters()))
        if not (held and last.trail and last.layout == layout_of(own_shapes(model))):
            continue
        keys = (key for key, _ in model.named_parameters())
        is_meant = is_alone and all(map(last.trail.is_from_file, keys))
        if last.trail.saved.file is file or (is_meant and not last.has_trained(model)):
            owners.append((model, last.trail))
            wanted -= held
    # The rest of a state dict that is loaded in pieces would pass for parameters that are gone.
    pieces = (trail for _, trail in owners if trail.is_piece)
    return [] if wanted and any(pieces) else owners


def foreseen_owners(optimizer: Optimizer, file: SavedFile, loads: WeightLoads) -> list[Owner]:
    """Of all the models that there are, the smallest that has its parameters and that the file fits."""
    if not (file.weights and (wanted := set(parameters_of(optimizer)))):
        return []
    holders = []
    for module in (x for x in gc.get_objects() if issubclass(type(x), nn.Module)):
        with suppress(AttributeError):  # Its constructor may have failed.
            if wanted <= (held := set(map(id, nn.Module.parameters(module)))):
                holders.append((len(held), module))
    for _, model in sorted(holders, key=lambda holder: holder[0]):
        if trail := loads.foresee(model, file.weights):
            return [(model, trail)]
    return []


def origins(owners: list[Owner]) -> dict[int, tuple[str, ...]]:
    """The file's keys for each of their parameters, by its id."""
    named = ((trail, *pair) for model, trail in owners for pair in model.named_parameters())
    return {id(p): trail.lineages[key].origins for trail, key, p in named if key in trail.lineages}


def as_one(optimizer: Optimizer, owners: list[Owner]) -> tuple[nn.Module, DictDraft]:
    """One model with all the optimizer's parameters, and its draft. Those of no owner stay as they are."""
    parameters, file = parameters_of(optimizer), owners[0][1].saved.file
    places = {number: place for place, number in enumerate(parameters)}
    held = {id(parameter) for model, _ in owners for parameter in model.parameters()}
    others = [_unchanged(parameter, file) for number, parameter in parameters.items() if number not in held]
    if len(owners) == 1 and not others:
        return owners[0][0], owners[0][1].draft(describe(owners[0][0]))

    def place(owner: Owner) -> int:
        return min(places.get(id(parameter), len(places)) for parameter in owner[0].parameters())

    whole, node, metadata = nn.Module(), OrderedDict[str, Any](), OrderedDict[str, Any]()
    vars(node)["_metadata"] = metadata
    joined = Trail(SavedWeights(file, (), node, {}), {}, {}, [])
    old_places: dict[SavedWeights, str] = {}
    for index, (model, trail) in enumerate(sorted([*owners, *others], key=place)):
        new, saved = f"#{index}", trail.saved
        old = old_places.setdefault(saved, new)
        names = {key: join(old, key) for key in saved.node}
        whole.add_module(new, model)
        node |= {names[key]: value for key, value in saved.node.items()}
        metadata |= {join(old, layer): x for layer, x in getattr(saved.node, "_metadata", {}).items()}
        joined.entries |= {join(new, key): value for key, value in trail.entries.items()}
        joined.lineages |= {join(new, key): renamed(x, names) for key, x in trail.lineages.items()}
        joined.changes += trail.changes
    return whole, joined.draft(describe(whole))


def _unchanged(parameter: Any, file: SavedFile) -> Owner:
    holder = nn.Module()
    holder._parameters["value"] = parameter  # It may be a plain tensor.
    node = hollow(holder.state_dict())
    return holder, Trail(SavedWeights(file, (), node, {}), node, {"value": Lineage.of_key("value")}, [])
