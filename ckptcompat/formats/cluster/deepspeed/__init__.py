"""DeepSpeed checkpoints."""

from ckptcompat.formats.flat_shards import refuse_zero as read
from ckptcompat.formats.flat_shards import zero_confidence as confidence

__all__ = ["confidence", "read"]
