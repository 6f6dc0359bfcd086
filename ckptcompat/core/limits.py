"""Bounds on what a file may ask of the reader, all above real use."""

from ckptcompat.core import tally
from ckptcompat.core.errors import UnreadableError

PICKLE_BYTES = 4 << 30
# What any pickle may count of the next three. A large one may count more: see `allowance`.
PICKLE_OPERATIONS = 20_000_000
PICKLE_OBJECTS = 2_000_000
# Strings count here too, and a vocabulary can have millions.
PICKLE_MEMO = 5_000_000
BYTES_PER_EXTRA = 4
MOST_GROWTH = 10
NESTING = 100
RANK = 64
# A dict key is hashed whole, so shared tuples inside it would cost exponential time.
KEY_PARTS = 1_000
COLLIDING_KEYS = 1_000
# Values beyond one for each byte of the pickle: the items of ranges, copies of shared references.
GENERATED_VALUES = 1_000_000
JSON_BYTES = 100_000_000
ARCHIVE_MEMBERS = 100_000
ARCHIVE_LAYERS = 3
# Read out of one file together, from bytes or an archive. They share the bounds: see `tally`.
INNER_CHECKPOINTS = 32
# Of one distributed tensor, unless they form a grid. Each is compared with every other.
IRREGULAR_CHUNKS = 2_000
RANKS = 100_000
# Of the file that names a save of DeepSpeed's.
TAG_BYTES = 1_000
ADAPTER_CONFIG_BYTES = 10_000_000
CONFIG_BYTES = 30_000_000
# A config's model may have so many times the file's tensors and elements, and these on top.
BUILT_RATIO = 8
BUILT_LAYERS = 20_000
BUILT_ELEMENTS = 500_000_000
ADAPTER_KEY_LENGTH = 1_000
SAVED_MODULES = 10_000
# For one of an adapter's tables of regular expressions.
PATTERN_SECONDS = 5
EXPANSION_RATIO = 100
EXPANSION_FLOOR = 256 << 20


def allowance(base: int, parsed: int, stored: int) -> int:
    """The limit `base`, for a pickle of which `parsed` bytes have been read, in a file of `stored` bytes.

    A long history spends bytes on every value, and still does when compressed. A crafted file avoids that.
    """
    return min(base + min(parsed // BYTES_PER_EXTRA, stored), MOST_GROWTH * base)


def exceeded(what: str, limit: int) -> UnreadableError:
    return UnreadableError(
        f"the file exceeds the limit of {limit:,} {what}",
        "The limit bounds the time and memory that a file can take, and this one may well be sound. "
        "If you trust it, open it with the program that wrote it, and save only what you need.",
    )


def too_deep() -> UnreadableError:
    return exceeded("levels of nesting", NESTING)


def too_many_values() -> UnreadableError:
    return exceeded("values expanded from shared references", GENERATED_VALUES)


def check_expansion(stored: int, expanded: int, what: str = "the file") -> None:
    """Refuse what grows too much: by decompression, or as a view that repeats its storage."""
    limit = max(EXPANSION_FLOOR, EXPANSION_RATIO * stored)
    if expanded > limit:
        raise UnreadableError(
            f"{what} expands from {stored:,} bytes to beyond the limit of {limit:,}",
            "Trained weights never do. If you trust the file, unpack or expand it yourself first.",
        )


def check_unpacking(stored: int, before: int, more: int) -> None:
    """Count `more` bytes out of a stream or a zip, from which `before` have come already."""
    counts = tally.current()
    total = (counts.taken("unpacked") or before) + more
    check_expansion(stored, total)
    counts.used["unpacked"] += more
