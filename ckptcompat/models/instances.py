"""Finds the wrappers that hold a model, where the model itself does not refer to them."""

import gc
from typing import Any


def instances_of(base: type) -> list[Any]:
    """Those that are alive, of a class and its subclasses. It looks through all objects, so ask seldom."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [value for value in gc.get_referrers(*kinds) if type(value) in kinds]
