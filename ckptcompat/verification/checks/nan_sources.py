"""Tells NaN from bad weights apart from NaN that a random input or a mask brings about."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ckptcompat.core.options import spell
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.arguments import tensors_in
from ckptcompat.verification.inputs import Range
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, non_finite, plain_values, with_nan
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.workers import locations

# Between them they suit log, sqrt, asin, atanh, logit and acosh.
_RANGES = (0.1, 0.9), (1.1, 1.9)
_PARTIAL_FUNCTIONS = frozenset(
    {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "logit", "xlogy", "logdet", "erfinv"}
    | {"acos", "asin", "acosh", "atanh", "arccos", "arcsin", "arccosh", "arctanh"}
)
_DIVISIONS = frozenset({"div", "truediv", "true_divide", "rdiv", "rtruediv", "reciprocal"})


def find_input_range(subject: ModelUnderTest, log: ReportBuilder) -> bool:
    """Whether all is finite on other random inputs. If so, the remaining checks use those."""
    if not subject.is_random or log.has_failed("weights"):
        return False
    log.facts.input_range = next((bounds for bounds in _RANGES if _is_finite(subject, bounds)), None)
    if bounds := log.facts.input_range:
        message = (
            "normal random inputs give NaN or infinities and seem to lie outside the model's domain, "
            f"so the checks used inputs from {bounds[0]} to {bounds[1]}"
        )
        log.warn("input-domain", ["input"], message, fix=_real_input_advice())
    return bounds is not None


def explain_non_finite(subject: ModelUnderTest, result: Pass, log: ReportBuilder, *, training: bool) -> bool:
    """Log why the outputs are not finite. True if it is only masks, and the checks can go on."""
    broken = non_finite(result.outputs)
    names, has_nan = summarize_keys(broken), bool(with_nan(result.outputs))
    if subject.reference and not has_nan and non_finite(subject.reference.outputs):
        return True  # The comparison holds them to the recorded ones.
    source = _first_source(subject, training, seed=1)
    are_weights_finite = not any(finding.kind == "non-finite-weight" for finding in log.findings)
    is_only_minus = not has_nan and not any(plain_values(result.outputs[n]).isposinf().any() for n in broken)
    if are_weights_finite and is_only_minus and (source is None or source.call == "log"):
        log.warn(
            "masked-output", broken, f"there is -inf in {names}, taken for a mask since nothing overflowed"
        )
        return True
    message = f"{'in train mode ' * training}there is NaN or an infinity in {names}"
    message += f", which {source.call} first made" if source else ""
    location = source and source.location
    if source and are_weights_finite and subject.is_random and _is_inputs_doing(subject, source, training):
        message += (
            ". The random input may lie outside the model's domain, so this says nothing of the weights"
        )
        log.undecided("forward", "input-domain", broken, message, location=location, fix=_real_input_advice())
    else:
        log.failed("forward", "non-finite-output", broken, message, location=location)
    return False


def _is_finite(subject: ModelUnderTest, bounds: Range) -> bool:
    try:
        model = subject.fresh()
        result = subject.forward(model, subject.arguments(model, bounds))
        if non_finite(result.outputs):
            return False
        return not (result.is_differentiable and non_finite(result.backward(subject.loss(result), [model])))
    except MODEL_ERRORS:
        return False


@dataclass(frozen=True)
class _Source:
    """The call that first made NaN or an infinity out of values that held none."""

    call: str
    location: str | None
    # It made NaN out of infinities, as softmax does of a row that is all masked.
    is_masked: bool
    # Of the argument that is to blame.
    fingerprint: float


def _is_inputs_doing(subject: ModelUnderTest, source: _Source, training: bool) -> bool:
    if source.is_masked:
        return True
    is_overflow = source.call not in _PARTIAL_FUNCTIONS | _DIVISIONS
    return not is_overflow and _first_source(subject, training, seed=2) != source


def _first_source(subject: ModelUnderTest, training: bool, seed: int) -> _Source | None:
    model, watch = subject.fresh(training=training), _Watch()
    arguments = subject.arguments(model, seed=seed)
    try:
        with watch:
            Pass.forward(model, arguments, "none", subject.device)
    except MODEL_ERRORS:
        pass
    return watch.source


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.source: _Source | None = None
        self._made_nan = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call = kwargs or {}, getattr(func, "__name__", "").strip("_")
        # A logarithm of zero is one way to make a mask, so a later source takes its place.
        is_settled = self.source and (self.source.call != "log" or self.source.is_masked or self._made_nan)
        if is_settled or call == "get" or "empty" in call or call == "new":
            return func(*args, **kwargs)
        given = [*args, *kwargs.values()]
        had_nan, had_infinity = _flaws(given)
        blamed = given[1:2] if call in ("div", "truediv", "true_divide") else given[:1]
        fingerprint = sum(float(t.abs().nan_to_num(0, 0).sum()) for t in _floats(blamed))
        result = func(*args, **kwargs)
        has_nan, has_infinity = _flaws([result])
        if (has_nan and not had_nan) or (has_infinity and not (had_infinity or had_nan) and _floats(given)):
            self.source, self._made_nan = (
                _Source(call, locations.of_caller(), had_infinity, fingerprint),
                has_nan,
            )
        return result


def _floats(values: list[Any]) -> list[torch.Tensor]:
    return [plain_values(t) for _, t in tensors_in(values, "") if t.is_floating_point() and not t.is_meta]


def _flaws(values: list[Any]) -> tuple[bool, bool]:
    tensors, numbers = _floats(values), [value for value in values if isinstance(value, float)]
    return (
        any(map(math.isnan, numbers)) or any(tensor.isnan().any() for tensor in tensors),
        any(map(math.isinf, numbers)) or any(tensor.isinf().any() for tensor in tensors),
    )


def _real_input_advice() -> str:
    return f"Give it a real input: a file, a function, or a range as in {spell(inputs=['5x3:0..1'])}."
