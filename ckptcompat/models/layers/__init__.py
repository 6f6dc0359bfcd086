"""torch's own layers, pickled whole by any release, as today's torch needs them."""

from ckptcompat.models.layers.classes import layer_class
from ckptcompat.models.layers.hooks import hook
from ckptcompat.models.layers.restoring import restore

__all__ = ["hook", "layer_class", "restore"]
