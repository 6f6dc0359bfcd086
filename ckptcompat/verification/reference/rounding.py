"""How far the rounding of a half-precision file moves what a more precise model computes.

It is measured, by moving each rounded weight at random within the values that round to it.
"""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.tree import tensors_in
from ckptcompat.tensors.blocks import equal_elements, wide_values
from ckptcompat.tensors.bridge import torch_dtype
from ckptcompat.verification.arguments import Tensors
from ckptcompat.verification.closeness import Comparison

DRAWS = 5

# The tensors of one run that are compared with a reference, each by its place.
Observed = dict[Hashable, torch.Tensor]


def checksum(weight: torch.Tensor) -> int:
    """The same for every dtype that holds these values."""
    return zlib.crc32(weight.detach().to("cpu", torch.float32).contiguous().reshape(-1).numpy().data)


def rounded_weights(
    state: Tensors, casts: Iterable[Sequence[str]], checkpoint: Checkpoint, recorded: frozenset[int]
) -> dict[str, torch.dtype]:
    """The weights that the file holds in less precision than the model, and the recorded run did not."""
    saved = {tensor.dtype for tensor in tensors_in(checkpoint.root) if tensor.dtype.is_floating}
    dtypes = sorted(map(torch_dtype, saved), key=lambda dtype: -torch.finfo(dtype).eps)
    found: dict[str, torch.dtype] = {}
    for keys in casts:  # The keys of one cast had one dtype.
        weights = {key: state[key] for key in keys if key in state and state[key].is_floating_point()}
        dtype = next((x for x in dtypes if all(_is_rounded(w, x) for w in weights.values())), None)
        if dtype:
            found |= {key: dtype for key, weight in weights.items() if checksum(weight) not in recorded}
    return found


def _is_rounded(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    if weight.layout is not torch.strided or torch.finfo(dtype).eps <= torch.finfo(weight.dtype).eps:
        return False
    return bool(equal_elements(weight.to(dtype).to(weight.dtype), weight).all())


def unrounded(weight: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Values that the weight may have had before it was rounded to `dtype`."""
    info, values = torch.finfo(dtype), weight.detach().cpu()
    spacing = info.eps * values.abs().clamp(info.tiny, info.max).log2().floor().exp2()
    moved = values + spacing * (torch.rand(values.shape, generator=generator) - 0.5)
    return moved.copysign(values).to(weight)  # A variance of zero must not become negative.


@dataclass(frozen=True)
class Allowance:
    """For each tensor of a run, the largest and the mean error that rounding explains."""

    dtypes: str
    limits: Mapping[Hashable, torch.Tensor]

    @classmethod
    def of(
        cls, weights: Mapping[str, torch.dtype], draws: Sequence[Mapping[Hashable, torch.Tensor]]
    ) -> "Allowance":
        """From the `errors` of several runs on `unrounded` weights."""
        limits = {}
        for place in set(draws[0]).intersection(*draws):
            least, most = torch.stack([draw[place] for draw in draws]).aminmax(dim=0)
            # Where the draws scatter, as for a single number, the next may lie far beyond them all.
            limits[place] = (2 * most + 4 * (most - least)).nan_to_num(0.0, 0.0)
        names = sorted({str(dtype).removeprefix("torch.") for dtype in weights.values()})
        return cls(" and ".join(names), limits)

    def applied(
        self, comparison: Comparison, place: Hashable, actual: torch.Tensor, recorded: torch.Tensor
    ) -> Comparison:
        """The comparison, made a match if rounding explains the difference."""
        limit = self.limits.get(place)
        if comparison.matches or limit is None or actual.numel() != recorded.numel() or not comparison.rtol:
            return comparison
        if not bool((errors(actual, recorded) <= limit).all()):
            return comparison
        summary = f"differs by up to {comparison.error:.1e}, which rounding to {self.dtypes} explains"
        rtol = max(comparison.rtol, comparison.relative_error * float(limit[0]) / comparison.error)
        return replace(comparison, matches=True, summary=summary, rtol=rtol)


def errors(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The largest difference, and the root mean square of all."""
    one, other = wide_values(one).flatten(), wide_values(other).flatten()
    apart = torch.where(one == other, 0.0, (one - other).abs()).nan_to_num(torch.inf, torch.inf)
    return torch.stack([apart.max(), apart.square().mean().sqrt()]) if len(apart) else apart.new_zeros(2)
