"""Spectral norm. In eval mode the weight is `original / (u . M v)`, with M the original as a matrix.

M has one axis of the tensor for its rows and the others for its columns. No file says which.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.model_spec import Form
from ckptcompat.core.tree import Tensor
from ckptcompat.tensors.lazy import computed, is_real, numbers, values
from ckptcompat.transforms.base import Expectation, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern
from ckptcompat.transforms.torch_history.reparametrizations import precise, result_dtype

if TYPE_CHECKING:
    import torch

# Each pass in training makes u parallel to M v, and one optimizer step turns it only a little.
_PARALLEL = 0.99
_POWER_ITERATIONS = 50
_UNKNOWN_AXIS = "the file does not show which axis of the weight u belongs to"


class _Parts(Transform):
    """A verb on the entries of one spectral norm."""

    original: Pattern
    u: Pattern
    v: Pattern
    weight: Pattern

    @property
    def subject(self) -> Pattern:
        return self.u

    def _axes(self, edit: Edit) -> list[int]:
        """The axes that the shapes allow."""
        original, u, v = edit.get(self.original), edit.get(self.u), edit.get(self.v)
        if not (is_real(original) and is_real(u) and len(u.shape) == 1 and original.numel):
            return []
        if self.v in edit and not (is_real(v) and v.shape == (original.numel // max(u.numel, 1),)):
            return []
        axes = [axis for axis, length in enumerate(original.shape) if length == u.numel]
        return axes[:1] if u.numel == 1 else axes

    def _model_axis(self, edit: Edit) -> int | None:
        if edit.model is None:
            return None
        if found := edit.model.reparametrizations.get(key := edit.key(self.weight)):
            return found.axis % max(len(getattr(edit.get(self.original) or edit.get(key), "shape", ())), 1)
        return int(any("ConvTranspose" in name for name in edit.model.layer(layer_of(key)).classes))

    def _axis(self, edit: Edit, axes: list[int]) -> int:
        """The one that the model uses, unless the values of u and v speak for another."""
        if len(axes) == 1:
            return axes[0]
        usual, shown = self._model_axis(edit), []
        if self.v in edit:
            original, u, v = (precise(values(edit.get(key))) for key in (self.original, self.u, self.v))
            shown = [axis for axis in axes if _cosine(u, _matrix(axis, original) @ v) > _PARALLEL]
        if usual is not None and usual in (shown or axes):
            return usual
        if usual is not None or len(shown) != 1:
            edit.undecided_because = _UNKNOWN_AXIS
        return (shown or axes)[0]

    def _weigh(self, edit: Edit) -> None:
        """Assume that they are torch's, unless the file or the model shows it."""
        key, u = edit.key(self.u), edit.get(self.u)
        if edit.model and (key in edit.model.entries) == (key in edit.entries):  # It takes the file's form.
            if edit.model_has(Form.SPECTRAL_NORM, self.weight):
                return
            edit.is_torchs = None if edit.expected(self.weight) else False
        if not (edit.model_has(Form.SPECTRAL_NORM, self.weight) or edit.expected(self.weight)):
            edit.assume("the model's layer is not torch's spectral norm, and may have another formula")
        layer, name = layer_of(weight := edit.key(self.weight)), f"{leaf_of(weight)}.version"
        entry = edit.view.metadata.get(layer)
        if key in edit.entries and layer_of(key) == layer and isinstance(entry, dict):
            if not (isinstance(noted := entry.get("spectral_norm"), dict) and name in noted):
                edit.assume("_metadata lacks the note of torch's hook, so it may have had another formula")
        else:
            reason = "u is no unit vector, as torch's is, so these may have had another formula"
            edit.assume(reason, unless=lambda: math.isclose(math.hypot(*numbers(u)), 1, rel_tol=0.01))

    def _folded(self, edit: Edit, axes: list[int]) -> Tensor:
        self._weigh(edit)
        original, u, v = edit.get(self.original), edit.get(self.u), edit.get(self.v)
        formula = partial(_fold, self._axis(edit, axes))
        return computed(result_dtype(edit, self.weight, original), original.shape, formula, original, u, v)


class ExpectAxis(_Parts, Expectation, verb="expect-spectral-axis"):
    """The tensors must be a spectral norm's, along the axis that the model's has."""

    def apply(self, edit: Edit) -> bool:
        axes, u = self._axes(edit), edit.key(self.u)
        changes_form = edit.model is not None and (u in edit.model.entries) != (u in edit.entries)
        if axes and changes_form and edit.model_has(Form.SPECTRAL_NORM, self.weight):
            self._axis(edit, axes)
        if axes:
            self._weigh(edit)
        return bool(axes)


class FoldSpectralNorm(_Parts, verb="fold-spectral-norm"):
    """Replaces them with the normalised weight."""

    summary = "folded the spectral norm into a plain {weight}"

    def apply(self, edit: Edit) -> bool:
        is_kept = edit.model is not None and not edit.expected(self.weight)
        if is_kept or self.v not in edit or self.weight in edit or not (axes := self._axes(edit)):
            return False
        weight = self._folded(edit, axes)
        edit.remove(self.u, is_consumed=True)
        edit.remove(self.v, is_consumed=True)
        edit.derive([self.original], {self.weight: weight})
        return True

    def inverse(self) -> Transform:
        return _SplitSpectralNorm(self.original, self.u, self.v, self.weight)


class _SplitSpectralNorm(_Parts):
    summary = "gave {weight} the vectors of a spectral norm that leave it as it is"

    def apply(self, edit: Edit) -> bool:
        weight = edit.get(self.weight)
        if not (is_real(weight) and len(weight.shape) > 1 and weight.numel):
            return False
        if self.u in edit or self.v in edit or not edit.model_has(Form.SPECTRAL_NORM, self.weight):
            return False
        axis = self._model_axis(edit) or 0
        rows = weight.shape[axis]
        u = computed(result_dtype(edit, self.u, weight), (rows,), partial(_top_vector, axis), weight)
        edit.derive([self.weight], {self.original: weight})
        edit.put(self.u, u)
        edit.put(self.v, computed(u.dtype, (weight.numel // rows,), partial(solve_v, axis), weight, u))
        edit.loss = "which holds only in eval mode: the first training pass rescales the layer to norm 1"
        return True

    @property
    def subject(self) -> Pattern:
        return self.weight


class SolveSpectralNorm(_Parts, verb="solve-spectral-norm"):
    """Computes v for the layout of 0.4.1, which kept the weight that eval mode used instead."""

    summary = "replaced the stored {weight} with a vector v that gives it"

    def apply(self, edit: Edit) -> bool:
        original, weight, u = edit.get(self.original), edit.get(self.weight), edit.get(self.u)
        axes = self._axes(edit)
        if self.v in edit or not (axes and is_real(weight) and weight.shape == original.shape):
            return False
        formula = partial(solve_v, self._axis(edit, axes))
        edit.put(self.original, computed(original.dtype, original.shape, rescaled, original, weight))
        edit.remove(self.weight, is_consumed=True)
        edit.put(self.v, computed(u.dtype, (weight.numel // u.numel,), formula, weight, u))
        return True

    def inverse(self) -> Transform:
        return _StoreWeight(self.original, self.u, self.v, self.weight)


class _StoreWeight(_Parts):
    summary = "stored the normalised {weight} in place of the vector v"

    def apply(self, edit: Edit) -> bool:
        if self.v not in edit or self.weight in edit or not (axes := self._axes(edit)):
            return False
        edit.put(self.weight, self._folded(edit, axes))
        edit.remove(self.v, is_consumed=True)
        return True


class MarkSpectralNorm(Transform, verb="mark-spectral-norm"):
    """Notes in `_metadata` whether the hook has v. Releases 1.0 and 1.1 cannot load it without that."""

    weight: Pattern
    has_v: bool = True
    # False if it is the rule's whole change, which then applies only where the note differs.
    always: bool = True

    def apply(self, edit: Edit) -> bool:
        layer, name = layer_of(key := edit.key(self.weight)), f"{leaf_of(key)}.version"
        noted = edit.metadata_of(layer, "spectral_norm")
        versions = {k: v for k, v in noted.items() if k != name} if isinstance(noted, dict) else {}
        if self.has_v:
            versions[name] = 1
        edit.set_metadata(layer, "spectral_norm", versions or None, is_needed=self.has_v)
        return self.always or (versions or None) != noted

    def inverse(self) -> Transform:
        return MarkSpectralNorm(self.weight, not self.has_v, self.always)


def _matrix(axis: int, tensor: torch.Tensor) -> torch.Tensor:
    return precise(tensor).movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _cosine(one: torch.Tensor, other: torch.Tensor) -> float:
    return float(one @ other / ((one @ one) * (other @ other)).sqrt())


def _fold(axis: int, original: torch.Tensor, u: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return precise(original) / (precise(u) @ (_matrix(axis, original) @ precise(v)))


def solve_v(axis: int, weight: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    """The v with `u . M v = 1`, so that any multiple of the weight is normalised to the weight."""
    t = precise(u) @ _matrix(axis, weight)
    return t / (t @ t)


def rescaled(original: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The multiple of the weight that is closest to the original, which an optimizer step may have moved."""
    original, weight = precise(original), precise(weight)
    return weight * ((original * weight).sum() / weight.square().sum())


def _top_vector(axis: int, weight: torch.Tensor) -> torch.Tensor:
    matrix = _matrix(axis, weight)
    u = matrix[:, matrix.square().sum(0).argmax()]
    if not u.any():
        raise IncompatibleError("spectral norm cannot give a weight of zeros", "Build that layer without it.")
    for _ in range(_POWER_ITERATIONS):
        u = matrix @ (u / (u @ u).sqrt() @ matrix)
    return u / (u @ u).sqrt()
