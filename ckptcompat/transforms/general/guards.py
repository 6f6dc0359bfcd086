"""Transforms that change nothing, but tell a rule's case from one that only resembles it."""

from typing import Any

from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import is_plain, numbers, values
from ckptcompat.transforms.base import Expectation, OfKey
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern


class ExpectNorm(Expectation, verb="expect-norm"):
    """`key` must have a shape that weight norm could give to the norm of `of`."""

    key: Pattern
    of: Pattern
    # The norm is meant to be that of the whole tensor, not one for each slice.
    whole: bool = False

    def apply(self, edit: Edit) -> bool:
        norm, direction = edit.get(self.key), edit.get(self.of)
        if not (isinstance(norm, Tensor) and isinstance(direction, Tensor)):
            return False
        if self.whole and norm.shape == direction.shape == (1,):
            edit.undecided_because = "for a tensor of one element, dim=0 and dim=None give the same shapes"
        return is_norm_shape(norm.shape, direction.shape)


def is_norm_shape(norm: Shape, direction: Shape) -> bool:
    """Whether `norm` keeps at most one axis of `direction`."""
    if norm in ((), (1,)):
        return True
    if len(norm) != len(direction):
        return False
    kept = [(n, length) for n, length in zip(norm, direction, strict=True) if n != 1]
    return len(kept) <= 1 and all(n == length for n, length in kept)


class ExpectOnly(Expectation, verb="expect-only"):
    """Any key besides `keys` suggests that another class wrote the dict, and leaves the rule undecided."""

    keys: tuple[str, ...]

    def apply(self, edit: Edit) -> bool:
        if others := [str(key) for key in edit.entries if key not in self.keys]:
            edit.undecided_because = f"{', '.join(others[:3])} suggests a class of the author's own"
        return True


class ExpectValue(Expectation, OfKey, verb="expect"):
    """Holds where the entry equals `value`, and has its type."""

    value: Any

    def apply(self, edit: Edit) -> bool:
        return type(found := edit.get(self.key)) is type(self.value) and found == self.value


class ExpectTensor(Expectation, verb="expect-tensor"):
    """Holds where the entry is such a tensor."""

    key: Pattern
    rank: int | None = None
    quantized: bool | None = None
    # It is a list of such tensors.
    listed: bool = False

    def apply(self, edit: Edit) -> bool:
        found = edit.get(self.key)
        tensor = found[0] if self.listed and isinstance(found, list) and found else found
        return (
            isinstance(tensor, Tensor)
            and self.rank in (None, len(tensor.shape))
            and self.quantized in (None, tensor.dtype.is_quantized)
        )


class ExpectMissing(Expectation, verb="expect-missing"):
    """The model must have `key`, and the file lack it."""

    key: Pattern

    def apply(self, edit: Edit) -> bool:
        return edit.expected(self.key) is not None and self.key not in edit


class ExpectAlone(Expectation, verb="expect-alone"):
    """No second parametrization may follow the first of this list, in the file or in the model."""

    layer: Pattern

    def apply(self, edit: Edit) -> bool:
        second = f"{edit.key(self.layer)}.1"
        in_model = edit.model is not None and second in edit.model.layers
        return not (in_model or second in edit.view.metadata or edit.view.has_layer(second))


class ExpectConstant(Expectation, OfKey, verb="expect-constant"):
    """A buffer must hold what the model's code makes anew, so that dropping it loses nothing."""

    holds: str

    def __post_init__(self) -> None:
        if self.holds not in _CONSTANTS:
            raise ValueError(f"holds must be one of {', '.join(_CONSTANTS)}")

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(self.key)
        if not is_plain(tensor) or tensor.dtype.is_complex or not tensor.numel:
            return False
        # Where the model has the key, it is going nowhere, and its values need not be read.
        if not edit.expected(self.key) and _CONSTANTS[self.holds](tensor):
            edit.consumed.add(edit.key(self.key))
        else:
            edit.undecided_because = f"it is not the usual {self.holds}"
        return True


def _is_range(tensor: Tensor) -> bool:
    length = tensor.numel
    return tensor.shape in ((length,), (1, length)) and numbers(tensor) == list(range(length))


def _is_causal_mask(tensor: Tensor) -> bool:
    if len(tensor.shape) < 2 or tensor.numel != tensor.shape[-1] ** 2:
        return False
    mask = values(tensor)
    return mask.equal(mask.new_ones(mask.shape).tril())


def _is_mask_value(tensor: Tensor) -> bool:
    return tensor.numel == 1 and bool(numbers(tensor)[0] <= -9984)  # -10,000, as bfloat16 rounds it.


_CONSTANTS = {"range": _is_range, "causal mask": _is_causal_mask, "mask value": _is_mask_value}
