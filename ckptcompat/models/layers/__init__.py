"""torch's own layers, pickled whole by any release, as today's torch needs them."""

from ckptcompat.models.layers.classes import check_class, layer_class, refusal
from ckptcompat.models.layers.hooks import hook
from ckptcompat.models.layers.restoring import restore

__all__ = ["check_class", "hook", "layer_class", "refusal", "restore"]
