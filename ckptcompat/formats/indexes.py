"""Strict reading of the indexes that some containers have."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptcompat.core import limits
from ckptcompat.core.errors import CheckpointError, damaged


def parse_json(data: bytes) -> Any:
    """Parse JSON within the limits, and refuse a key that appears twice."""
    if data.count(b"[") + data.count(b"{") > limits.PICKLE_OBJECTS:
        raise limits.exceeded("objects in its index", limits.PICKLE_OBJECTS)
    return json.loads(data, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) != len(pairs):
        raise ValueError("a key appears twice")
    return entries


@contextmanager
def as_corruption(what: str) -> Iterator[None]:
    """Report the errors of picking a parsed structure apart as corruption of `what`."""
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise damaged(f"{what} is malformed") from error
