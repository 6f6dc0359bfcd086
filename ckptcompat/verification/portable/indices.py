"""Finds out which embedding each integer input feeds, by running the model on constant inputs."""

import torch

from .tracing import is_tensor, to_array

_Mode = getattr(getattr(torch, "overrides", None), "TorchFunctionMode", None)
_INDEX_TYPES = "torch.int32", "torch.int64"


def highest_indices(model, names, run):
    """The highest value to draw for each of the named inputs. It is 1 for one that feeds no embedding.

    `run` calls the model, given a number for each name with which to fill that input.
    """
    sizes = [layer.num_embeddings for layer in model.modules() if hasattr(layer, "num_embeddings")]

    def probe(values):
        return _lookups(model, lambda: run(values))

    # Lengths may not be 0, and token types may not be 1.
    for start in (1, 0, 1):
        state = dict.fromkeys(names, start)
        seen, works = probe(state)
        if works:
            break
    highest = {}
    # In `ids * mask` either looks like an index, until the other is large.
    for name in sorted(names, key=lambda name: "mask" in name):
        other = probe(dict(state, **{name: 1 - start}))[0] if seen else []
        limit = _limit(other, seen) if start else _limit(seen, other)
        if limit is None:
            # A model that raised may not have got to its embedding.
            highest[name] = min(sizes) - 1 if sizes and not (works or "mask" in name) else 1
            continue
        while works and limit > 1:
            lookups, is_valid = probe(dict(state, **{name: limit}))
            if is_valid:
                state[name], seen = limit, lookups
                break
            limit //= 2  # It also indexes something smaller, or the last ids are special.
        highest[name] = limit
    return highest


def _limit(at_zero, at_one):
    """The highest input that suits each table whose indices follow it one for one. None if none does."""
    limits = []
    for index in range(min(len(at_zero), len(at_one))):
        (size, low), (other_size, high) = at_zero[index], at_one[index]
        if size == other_size and low.shape == high.shape:
            moved = low != high
            if moved.any() and (high[moved] - low[moved] == 1).all():
                limits.append(max(size - 1 - int(low[moved].max()), 0))
    return min(limits) if limits else None


def _lookups(model, run):
    """The size and the indices of each table that `run` looks into, and whether it came to its end."""
    seen = []

    def note(size, indices):
        if is_tensor(indices):
            array = to_array(indices)
            if array.dtype.kind in "iu" and array.size:
                seen.append((size, array.astype("int64")))
                if array.max() >= size:  # On a GPU the lookup itself would end the process.
                    raise IndexError(size)

    def before(layer, inputs):
        note(layer.num_embeddings, inputs[0] if inputs else None)

    hooks = [
        layer.register_forward_pre_hook(before)
        for layer in model.modules()
        if hasattr(layer, "num_embeddings") and not hasattr(layer, "_c")
        # A subclass may take something other than indices, such as a mask.
        if _Mode is None or type(layer).forward.__module__.startswith("torch.")
    ]
    try:
        if _Mode is None:
            run()
        else:
            with _Watcher(note), torch.no_grad():
                run()
    except (Exception, SystemExit):
        return seen, False
    finally:
        for hook in hooks:
            hook.remove()
    return seen, True


class _Watcher(_Mode or object):
    """Sees lookups that are made without a layer."""

    def __init__(self, note):
        super(_Watcher, self).__init__()
        self.note = note

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in ("embedding", "embedding_bag", "__getitem__") and len(args) > 1:
            indices, table = args[:2] if is_tensor(args[1]) and args[1].is_floating_point() else args[1::-1]
            is_table = name != "__getitem__" or isinstance(table, torch.nn.Parameter)
            if is_table and str(getattr(indices, "dtype", "")) in _INDEX_TYPES:
                self.note(len(table), indices)
        return func(*args, **(kwargs or {}))
