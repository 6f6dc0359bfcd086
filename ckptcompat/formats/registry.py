"""The table of containers."""

from ckptcompat.core.checkpoint import CONTAINERS


def label_of(container: str) -> str:
    """What reports call the container that has this id."""
    return CONTAINERS[container]
