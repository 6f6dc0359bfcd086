"""The first model's weights, from which later models get theirs."""

from contextlib import suppress

import torch
from torch import nn

from ckptcompat.verification.rebuilding.fingerprint import Fingerprint


class Original:
    """What a model that was built and loaded in full held before it ran."""

    def __init__(self, found: Fingerprint) -> None:
        self.digest = found.digest
        # Buffers stay where they were built: `Module.to` replaces them, which attributes do not follow.
        self._values = {
            name: t.detach().clone() for name, t in found.weights.items() if not isinstance(t, nn.Parameter)
        }

    def keep_parameters(self, found: Fingerprint, *, lazily: bool) -> None:
        """Take the parameters, now that the model has put each on its device."""
        for name, tensor in found.weights.items():
            if isinstance(tensor, nn.Parameter):
                self._values[name] = _copy(tensor.detach(), lazily)

    def restore(self, found: Fingerprint, *, lazily: bool) -> None:
        """Give the values to a model with the same digest."""
        for name, tensor in found.weights.items():
            if isinstance(tensor, nn.Parameter):
                tensor.data = _copy(self._values[name], lazily)
            else:
                tensor.detach().copy_(self._values[name])

    def share_equal(self, found: Fingerprint) -> None:
        """Save the memory of those parameters of any model that have the original's values."""
        for name, tensor in found.weights.items():
            kept = self._values.get(name)
            is_like = isinstance(tensor, nn.Parameter) and kept is not None and kept.dtype == tensor.dtype
            if is_like and kept is not None and torch.equal(kept.cpu(), tensor.detach().cpu()):
                tensor.data = _copy(kept, lazily=True)


def _copy(tensor: torch.Tensor, lazily: bool) -> torch.Tensor:
    """A copy. A lazy one shares the memory until either is written to, even through `.data`."""
    if lazily:
        with suppress(AttributeError, RuntimeError):
            return torch._lazy_clone(tensor)
    return tensor.clone()
