"""Bounds on what a file may ask of the reader, all far above real use."""

from ckptcompat.errors import UnreadableError

PICKLE_BYTES = 4 << 30
PICKLE_OPERATIONS = 30_000_000
NESTING = 100
RANK = 64
# A dict key is hashed whole, so shared tuples inside it would cost exponential time.
KEY_PARTS = 1_000
# Values that a few bytes can call for: the items of a range, the entries of modules that share children.
GENERATED_VALUES = 1_000_000
ORIGIN_RECORD_BYTES = 16 << 20


def exceeded(what: str, limit: int) -> UnreadableError:
    return UnreadableError(
        f"the file exceeds the limit of {limit:,} {what}",
        "Real checkpoints stay far below it, so the file is probably damaged or crafted. Check its source.",
    )
