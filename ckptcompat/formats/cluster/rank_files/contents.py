"""Reads one rank's files, and tells what they hold."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ckptcompat.core import originals, tally
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.parts import DictAt, find_parts
from ckptcompat.core.tree import Tensor, tensors_in
from ckptcompat.formats import ranks
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.pickles import interpreter, shares
from ckptcompat.formats.pickles.shares import Share


def read(folder: Candidate, name: str, *, keeps_records: bool = False) -> Checkpoint:
    with shares.accepted(), _forgetting(not keeps_records):
        return ranks.read_file(folder, folder.folder, name)


@contextmanager
def _forgetting(is_on: bool) -> Iterator[None]:
    """Hide a pickle from those who gather records for live objects, or counts for the limits."""
    with ExitStack() as stack:
        if is_on:
            stack.enter_context(interpreter.kept())
            stack.enter_context(originals.remembered())
            stack.enter_context(tally.counting())
        yield


def shares_in(root: Any) -> list[Share]:
    return [tensor for tensor in tensors_in(root) if isinstance(tensor, Share)]


def floats_in(node: dict[Any, Any]) -> dict[Any, Tensor]:
    tensors = ((key, value) for key, value in node.items() if isinstance(value, Tensor))
    return {key: tensor for key, tensor in tensors if tensor.dtype.is_floating or tensor.dtype.is_complex}


def weights_in(root: Any) -> list[DictAt]:
    """The state dicts, the largest first, without what only looks like one: metrics, or random states."""
    sized = [(sum(t.numel for t in floats_in(at[1]).values()), at) for at in find_parts(root).state_dicts]
    found = [at for size, at in sorted(sized, key=lambda pair: -pair[0]) if size > 1]
    return found[:1] + [at for at in found[1:] if _is_of_layers(at[1])]


def _is_of_layers(node: dict[str, Any]) -> bool:
    return hasattr(node, "_metadata") or any("." in key or isinstance(v, Share) for key, v in node.items())
