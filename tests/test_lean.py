"""The standard `dataclass` is the judge."""

from dataclasses import dataclass, field, replace

import pytest

from ckptcompat.lean import lean_dataclass


def observed(decorator):
    @decorator
    class Point:
        x: int
        y: tuple = field(default_factory=tuple, kw_only=True)

    point = Point(1, y=(2,))
    equalities = [point == other for other in (point, replace(point), Point(1), (1, (2,)))]
    distinct = len({point, replace(point), Point(1)}) if Point.__hash__ else None
    return repr(point).rpartition(".")[2], equalities, distinct, hasattr(point, "__dict__")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("eq", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_it_compares_hashes_and_prints_like_a_dataclass(frozen, eq, slots):
    options = {"frozen": frozen, "eq": eq, "slots": slots}
    assert observed(lean_dataclass(**options)) == observed(dataclass(**options))
