"""Transforms that change nothing, but tell a rule's case from one that only resembles it."""

from typing import Any

from ckptcompat.core.model_spec import Form
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import is_plain, numbers, values
from ckptcompat.transforms.base import Expectation, OfKey
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern

UNPROVED_NORM = "no file shows whether torch's weight norm wrote them, or an author's own formula"


class ExpectNorm(Expectation, verb="expect-norm"):
    """`key` must have a shape that weight norm could give to the norm of `of`."""

    key: Pattern
    of: Pattern
    # The norm is meant to be that of the whole tensor, not one for each slice.
    whole: bool = False
    # The weight that they stand for, where the rule relies on torch's formula.
    weight: Pattern | None = None

    def apply(self, edit: Edit) -> bool:
        norm, direction = edit.get(self.key), edit.get(self.of)
        if not (isinstance(norm, Tensor) and isinstance(direction, Tensor)):
            return False
        if self.whole and norm.shape == direction.shape == (1,):
            edit.undecided_because = "for a tensor of one element, dim=0 and dim=None give the same shapes"
        if self.weight and not self._is_proved(edit, self.weight):
            edit.assume(UNPROVED_NORM)
        return is_norm_shape(norm.shape, direction.shape)

    def _is_proved(self, edit: Edit, weight: Pattern) -> bool:
        """Whether the model has torch's parametrization, which loads the keys of either form itself."""
        return bool(edit.model) and edit.model_has(Form.WEIGHT_NORM, weight) and not edit.expected(self.key)


def is_norm_shape(norm: Shape, direction: Shape) -> bool:
    """Whether `norm` keeps at most one axis of `direction`."""
    if norm in ((), (1,)):
        return True
    if len(norm) != len(direction):
        return False
    kept = [(n, length) for n, length in zip(norm, direction, strict=True) if n != 1]
    return len(kept) <= 1 and all(n == length for n, length in kept)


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
    """The first parametrization of this list holds no more than torch's do, and no second one follows it."""

    layer: Pattern

    def apply(self, edit: Edit) -> bool:
        first, second = (f"{edit.key(self.layer)}.{index}" for index in (0, 1))
        if edit.view.leaves(first) - {"_u", "_v"}:
            return False
        in_model = edit.model is not None and second in edit.model.layers
        return not (in_model or second in edit.view.metadata or edit.view.has_layer(second))


class ExpectConstant(Expectation, OfKey, verb="expect-constant"):
    """A buffer must hold what the model's code makes anew, so that dropping it loses nothing."""

    holds: str

    def __post_init__(self) -> None:
        if self.holds not in CONSTANTS:
            raise ValueError(f"holds must be one of {', '.join(CONSTANTS)}")

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(self.key)
        if not is_plain(tensor) or tensor.dtype.is_complex or not tensor.numel:
            return False
        # Where the model has the key, it is going nowhere, and its values need not be read.
        if not edit.expected(self.key) and CONSTANTS[self.holds](tensor):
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


CONSTANTS = {"range": _is_range, "causal mask": _is_causal_mask, "mask value": _is_mask_value}
