"""One run on a reference's input, compared with what was recorded."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ckptcompat.core.reports import LayerComparison
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.verification import closeness
from ckptcompat.verification.arguments import Tensors
from ckptcompat.verification.closeness import Comparison, tolerances
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, random_weights, weighted_sum
from ckptcompat.verification.reference.known_changes import ChangesMet, KnownChange, OldBehaviour
from ckptcompat.verification.reference.layers import FirstDifference, compare_layers
from ckptcompat.verification.reference.portable.tracing import Trace, cosine_weights, trainable
from ckptcompat.verification.reference_file import events_from, samples_from

# However sensitive a gradient is, it may not be further than this from the recorded one.
_MOST_DISTANCE = 0.05


@dataclass
class ReferenceRun:
    """How each recorded output and gradient compares, by its name."""

    comparisons: dict[str, Comparison] = field(default_factory=dict)
    # Outputs that the reference does not hold.
    unrecorded: list[str] = field(default_factory=list)
    layers: tuple[LayerComparison, ...] = ()
    first: FirstDifference | None = None
    error: BaseException | None = None
    met: ChangesMet = field(default_factory=dict)

    @property
    def matches(self) -> bool:
        return not self.error and all(comparison.matches for comparison in self.comparisons.values())


class ReferenceComparer:
    """Runs a fresh model on the reference's input, with `changes` turned back, and compares."""

    def __init__(self, tested: ModelUnderTest, changes: Sequence[KnownChange] = ()) -> None:
        assert tested.reference is not None
        self.tested, self.reference, self.changes = tested, tested.reference, changes

    def run(self) -> ReferenceRun:
        run, model, call = ReferenceRun(), self.tested.fresh(), self.tested.call
        trace = Trace(model, is_sampling=bool(self.reference.events))
        old = OldBehaviour(self.changes, trace.open_layers)
        run.met = old.met
        try:
            with old if self.changes else nullcontext():
                result = self.tested.forward(model, self.tested.arguments(model))
            events = events_from(trace.events, trace.arrays)
            run.layers, run.first = compare_layers(events, self.reference.events, call.rtol, call.atol)
            outputs = self._recorded_outputs(result)
            paired = set(map(id, outputs.values()))
            run.unrecorded = [name for name, output in result.outputs.items() if id(output) not in paired]
            for name, recorded in self.reference.outputs.items():
                run.comparisons[name] = self._compare(outputs.get(name), recorded)
            if self.reference.input_grads:
                run.comparisons |= self._compare_input_grads(result, do_outputs_match=run.matches)
            if self.reference.parameter_grads and run.matches:
                run.comparisons |= self._compare_parameter_grads(model, result, trace)
        except MODEL_ERRORS as error:
            run.error = error
        return run

    def _compare(self, actual: torch.Tensor | None, recorded: torch.Tensor) -> Comparison:
        if actual is None:
            return Comparison(False, "is not among the model's outputs")
        return closeness.compare(actual, recorded, self.tested.call.rtol, self.tested.call.atol)

    def _recorded_outputs(self, result: Pass) -> Tensors:
        return self.reference.paired(result.outputs)

    def _input_grads(self, result: Pass) -> Tensors:
        total = weighted_sum(self._recorded_outputs(result), lambda *_: torch.ones(()))
        found = result.backward(total, [], keep=True)
        return {name: found.get(name, torch.zeros(t.shape)) for name, t in self.reference.input_grads.items()}

    def _compare_input_grads(self, result: Pass, do_outputs_match: bool) -> dict[str, Comparison]:
        comparisons = {}
        for name, actual in self._input_grads(result).items():
            recorded = self.reference.input_grads[name]
            comparison = self._compare(actual, recorded)
            apart = closeness.distance(actual, recorded)
            is_near = do_outputs_match and apart <= _MOST_DISTANCE and self._allows_rounding(actual)
            may_be_rounding = is_near and not (comparison.matches or closeness.is_rescaled(actual, recorded))
            if may_be_rounding and apart <= self._input_sensitivity(name, actual):
                summary = f"is {apart:.1e} apart, which is less than rounding the input moves it"
                comparison = replace(comparison, matches=True, summary=summary)
            comparisons[name.replace("input", "input_grad", 1)] = comparison
        return comparisons

    def _allows_rounding(self, gradient: torch.Tensor) -> bool:
        """Whether the user's tolerance is at least the default one."""
        rtol = self.tested.call.rtol
        return rtol is None or rtol >= tolerances(gradient.dtype)[0]

    def _input_sensitivity(self, name: str, gradient: torch.Tensor) -> float:
        """How far the gradient moves when the input does by no more than the tolerance.

        Among the millions of ReLUs of a large model, rounding flips a few, and the gradient jumps.
        """

        def moved_by(sign: int) -> float:
            def nudged(path: str, tensor: torch.Tensor) -> torch.Tensor:
                noise = sign * tolerances(tensor.dtype)[0] * random_weights(path, tensor.shape)
                return (tensor * (1 + noise)).to(tensor.dtype) if tensor.is_floating_point() else tensor

            model = self.tested.fresh()
            with OldBehaviour(self.changes, []) if self.changes else nullcontext():
                result = self.tested.forward(model, self.tested.arguments(model).map(nudged))
            return closeness.distance(self._input_grads(result)[name], gradient)

        return max(moved_by(1), moved_by(-1))

    def _compare_parameter_grads(self, model: nn.Module, result: Pass, trace: Trace) -> dict[str, Comparison]:
        """Compare the gradients of the parameters that still have their name and size, and still train."""
        outputs = self._recorded_outputs(result)
        result.backward(weighted_sum(outputs, lambda _, shape: torch.tensor(cosine_weights(shape))), [model])
        gradients = [(key, torch.zeros_like(p) if p.grad is None else p.grad) for key, p in trainable(model)]
        samples = samples_from(trace.sample(gradients, "input"), trace.arrays)
        actual = {name: sample.values for name, sample in samples.items()}
        recorded = {
            name: sample.values
            for name, sample in self.reference.parameter_grads.items()
            if name in actual and sample.values.shape == actual[name].shape
        }
        is_strict = not all(map(self._allows_rounding, recorded.values()))
        far = closeness.beyond_tolerance(actual, recorded, are_gradients=True, is_strict=is_strict)
        # A wider tolerance holds for these too.
        far = {name: far[name] for name in far if not self._compare(actual[name], recorded[name]).matches}
        if far:
            summary = f"differs by up to {100 * max(far.values()):.3g}% for {summarize_keys(far)}"
        else:
            summary = f"matches for {count(len(recorded), 'parameter')}"
        return {"parameter_grad": Comparison(not far, summary, error=0.0)} if recorded else {}
