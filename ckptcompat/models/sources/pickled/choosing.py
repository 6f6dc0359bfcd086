"""Finds the pickled model that the user means."""

from typing import Any

from ckptcompat.core import selection
from ckptcompat.core.errors import UsageError
from ckptcompat.core.keys import without_segments
from ckptcompat.core.parts import DictAt, find_parts
from ckptcompat.core.tree import Select, Tensor
from ckptcompat.pipeline.opening import OpenCheckpoint

_LOSSES = "torch.nn.modules.loss."


def chosen(opened: OpenCheckpoint, select: Select | None) -> DictAt | None:
    """The state dict that a pickled model became, with its path. None if the weights are no such model's."""
    root, recorded = opened.checkpoint.root, opened.checkpoint.recorded
    if not recorded:
        return None
    parts = find_parts(root)
    with opened.selecting(select) as select:
        if id(root) in recorded and not select:
            return (), root
        losses = {key for key, model in recorded.items() if model.record.name.startswith(_LOSSES)}
        candidates = [found for found in parts.state_dicts if id(found[1]) not in losses]
        models = [found for found in candidates if id(found[1]) in recorded]
        if select is not None:
            if id((named := selection.locate(root, select, parts))[1]) in recorded:
                return named
            # As in {"model": model, "state_dict": model.state_dict()}.
            alike = [found for found in models if _shapes(found[1]) == _shapes(named[1])]
            return alike[0] if len(alike) == 1 else None
        if not models:
            return None
        # A few loose tensors, such as a mean and a deviation, are no rival.
        rivals = [found for found in candidates if found in models or any("." in key for key in found[1])]
        if len(rivals) > 1:
            raise UsageError("it holds the weights of several models", selection.how_to_select(rivals))
        return models[0]


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {without_segments(k, {"module"}): v.shape for k, v in state.items() if isinstance(v, Tensor)}
