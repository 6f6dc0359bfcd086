"""Tells NaN from bad weights apart from NaN that a random input or a mask brings about."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ckptcompat.core.options import spell
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.arguments import tensors_in
from ckptcompat.verification.inputs import RANGES, Range
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, forward, non_finite, plain_values, with_nan
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.workers import locations

_LOGARITHMS = {"log", "log2", "log10", "log1p", "logit", "xlogy", "logdet"}
_INVERSES = {"acos", "asin", "acosh", "atanh", "arccos", "arcsin", "arccosh", "arctanh", "erfinv"}
_DIVISIONS = {"div", "truediv", "true_divide", "rdiv", "rtruediv", "reciprocal"}
_PARTIAL_FUNCTIONS = {"sqrt", "rsqrt", "pow"} | _LOGARITHMS | _INVERSES | _DIVISIONS


def find_input_range(tested: ModelUnderTest, report: ReportBuilder) -> bool:
    """Whether all is finite on other random inputs. If so, the remaining checks use those."""
    if not tested.is_random or report.has_failed("weights"):
        return False
    report.traits.input_range = next((bounds for bounds in RANGES if _is_finite(tested, bounds)), None)
    if bounds := report.traits.input_range:
        message = (
            "normal random inputs give NaN or infinities and seem to lie outside the model's domain, "
            f"so the checks used inputs from {bounds[0]} to {bounds[1]}"
        )
        report.warn("input-domain", ["input"], message, fix=_real_input_advice())
    return bounds is not None


def explain_non_finite(
    tested: ModelUnderTest, result: Pass, report: ReportBuilder, *, training: bool
) -> bool:
    """Report why the outputs are not finite. True if it is only masks, and the checks can go on."""
    broken = non_finite(result.outputs)
    names, has_nan = summarize_keys(broken), bool(with_nan(result.outputs))
    if tested.reference and not has_nan and non_finite(tested.reference.outputs):
        return True  # The comparison holds them to the recorded ones.
    origin = _find_origin(tested, training, seed=1)
    are_weights_finite = not any(finding.kind == "non-finite-weight" for finding in report.findings)
    is_only_minus = not has_nan and not any(plain_values(result.outputs[n]).isposinf().any() for n in broken)
    if are_weights_finite and is_only_minus and (origin is None or origin.call == "log"):
        message = f"there is -inf in {names}, taken for a mask since nothing overflowed"
        report.warn("masked-output", broken, message)
        return True
    message = f"there is NaN or an infinity in {names}"
    if training:
        message = f"in train mode {message}"
    if origin:
        message += f", which {origin.call} first made"
    location = origin and origin.location
    may_be_input = are_weights_finite and tested.is_random
    if (
        origin
        and may_be_input
        and (
            _is_inputs_doing(tested, origin, training) or _may_be_the_guess(tested, report, origin, training)
        )
    ):
        doubt = "The random input may lie outside the model's domain, so this says nothing of the weights"
        fix = _real_input_advice()
        report.undecided("forward", "input-domain", broken, f"{message}. {doubt}", location=location, fix=fix)
    else:
        report.failed("forward", "non-finite-output", broken, message, location=location)
    return False


def _is_finite(tested: ModelUnderTest, bounds: Range) -> bool:
    try:
        result = tested.run(bounds=bounds)
        return not (non_finite(result.outputs) or non_finite(tested.gradients(result)))
    except MODEL_ERRORS:
        return False


@dataclass(frozen=True)
class _Origin:
    """The call that first made NaN or an infinity out of values that held none."""

    call: str
    location: str | None
    # It made NaN out of infinities, as softmax does of a row that is all masked.
    is_masked: bool
    # Of the argument that is to blame.
    fingerprint: float


def _is_inputs_doing(tested: ModelUnderTest, origin: _Origin, training: bool) -> bool:
    """Whether the random input is to blame: it masks a whole row, or leaves a function's domain."""
    is_partial = origin.call in _PARTIAL_FUNCTIONS
    return origin.is_masked or (is_partial and _find_origin(tested, training, seed=2) != origin)


def _may_be_the_guess(tested: ModelUnderTest, report: ReportBuilder, origin: _Origin, training: bool) -> bool:
    """Whether nothing points to the weights: no check of them, and no finite run without them."""
    doubts = (x for x in report.findings if x.kind == "implausible-weight")
    if not tested.traits.guess or report.has_failed("weights") or any(doubts):
        return False
    if tested.call.source is None:  # There are no other weights to try.
        return origin.call != "batch_norm" and _find_origin(tested, training, seed=2) != origin
    with suppress(*MODEL_ERRORS):
        model = tested.fresh(training=training, model=tested.build())
        return bool(non_finite(forward(model, tested.arguments(model), "none", tested.devices.first).outputs))
    return True


def _find_origin(tested: ModelUnderTest, training: bool, seed: int) -> _Origin | None:
    model, finder = tested.fresh(training=training), _OriginFinder()
    arguments = tested.arguments(model, seed=seed)
    with suppress(*MODEL_ERRORS), finder:
        forward(model, arguments, "none", tested.devices.first)
    return finder.origin


class _OriginFinder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.origin: _Origin | None = None
        self._made_nan = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call = kwargs or {}, getattr(func, "__name__", "").strip("_")
        # A logarithm of zero is one way to make a mask, so a later origin takes its place.
        is_settled = self.origin and (self.origin.call != "log" or self.origin.is_masked or self._made_nan)
        if is_settled or call == "get" or "empty" in call or call == "new":
            return func(*args, **kwargs)
        given = [*args, *kwargs.values()]
        had_nan, had_infinity = _flaws(given)
        blamed = given[1:2] if call in ("div", "truediv", "true_divide") else given[:1]
        fingerprint = sum(float(t.abs().nan_to_num(0, 0).sum()) for t in _floats(blamed))
        result = func(*args, **kwargs)
        has_nan, has_infinity = _flaws([result])
        if (has_nan and not had_nan) or (has_infinity and not (had_infinity or had_nan) and _floats(given)):
            self.origin = _Origin(call, locations.of_caller(), had_infinity, fingerprint)
            self._made_nan = has_nan
        return result


def _floats(values: list[Any]) -> list[torch.Tensor]:
    return [plain_values(t) for _, t in tensors_in(values, "") if t.is_floating_point() and not t.is_meta]


def _flaws(values: list[Any]) -> tuple[bool, bool]:
    """Whether there is NaN among the values, and whether there is an infinity."""
    tensors, numbers = _floats(values), [value for value in values if isinstance(value, float)]
    return (
        any(map(math.isnan, numbers)) or any(tensor.isnan().any() for tensor in tensors),
        any(map(math.isinf, numbers)) or any(tensor.isinf().any() for tensor in tensors),
    )


def _real_input_advice() -> str:
    return f"Give it a real input: a file, a function, or a range as in {spell(inputs=['5x3:0..1'])}."
