"""The dotted keys of a state dict."""

from collections.abc import Container, Iterable, Iterator, Set

EXTRA_STATE = "_extra_state"


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def leaf_of(key: str) -> str:
    return key.rpartition(".")[2]


def join(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer and name else layer or name


def is_extra_state(key: object) -> bool:
    """Whether it holds the result of a layer's `get_extra_state`, which may be anything."""
    return isinstance(key, str) and key.endswith(EXTRA_STATE)


def layers_above(key: str) -> Iterator[str]:
    """The layers that hold a key, innermost first, down to the root's empty path."""
    while key:
        key = layer_of(key)
        yield key


def layers_holding(keys: Iterable[str]) -> set[str]:
    return {layer for key in keys for layer in layers_above(key)}


def common_layer(*keys: str) -> str:
    """The innermost layer that holds all the keys."""
    return next(above for above in layers_above(keys[0]) if all(is_below(key, above) for key in keys))


def is_below(key: str, layer: str) -> bool:
    return not layer or key.startswith(f"{layer}.")


def is_below_any(key: str, layers: Set[str]) -> bool:
    return bool(layers) and not layers.isdisjoint(layers_above(key))


def without_segments(key: str, segments: Container[str]) -> str:
    return ".".join(segment for segment in key.split(".") if segment not in segments)
