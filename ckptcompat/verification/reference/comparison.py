"""One run on a reference's input, compared with what was recorded."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from ckptcompat.core.reports import LayerComparison
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.models.describe import state_of
from ckptcompat.verification import closeness
from ckptcompat.verification.arguments import Tensors
from ckptcompat.verification.closeness import Comparison, tolerances
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, random_weights, weighted_sum
from ckptcompat.verification.portable.sampling import sample_step
from ckptcompat.verification.portable.tracing import Trace, bare_names, cosine_weights, trainable
from ckptcompat.verification.reference import coverage, rounding
from ckptcompat.verification.reference.coverage import disturbed
from ckptcompat.verification.reference.known_changes import ChangesMet, KnownChange, OldBehaviour
from ckptcompat.verification.reference.layers import FirstDifference, compare_layers
from ckptcompat.verification.reference.rounding import Allowance, Observed
from ckptcompat.verification.reference_file import events_from, samples_from

# However sensitive a gradient is, it may not be further than this from the recorded one.
_MOST_DISTANCE = 0.05

# For some keys of a model, how to make other values from their own.
_Edits = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]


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
    observed: Observed = field(default_factory=dict)
    # After a match: the parameters to which the recorded outputs give no gradient, those of them whose
    # layer was never called, the rows read of each embedding, and the stacked experts that were not reached.
    unreached: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    rows: dict[str, tuple[int, int]] = field(default_factory=dict)
    experts: list[str] = field(default_factory=list)

    @property
    def matches(self) -> bool:
        return not self.error and all(comparison.matches for comparison in self.comparisons.values())


class ReferenceComparer:
    """Runs a fresh model on the reference's input, with `changes` turned back, and compares."""

    def __init__(
        self, tested: ModelUnderTest, changes: Sequence[KnownChange] = (), allowance: Allowance | None = None
    ) -> None:
        assert tested.reference is not None
        self.tested, self.reference = tested, tested.reference
        self.changes, self.allowance = changes, allowance
        self._observed: Observed = {}

    def run(self, edits: _Edits | None = None, *, observes_all: bool = False) -> ReferenceRun:
        """With `observes_all` the gradients are taken even after a mismatch, and only observed."""
        run, model = ReferenceRun(), self.tested.fresh()
        trace = Trace(model, bool(self.reference.events), max(self.reference.layout, 2))
        old = OldBehaviour(self.changes, trace.open_layers)
        run.met, self._observed = old.met, run.observed
        try:
            with _edited(model, edits or {}):
                with old if self.changes else nullcontext():
                    result = self.tested.forward(model, self.tested.arguments(model))
                events = events_from(trace.events, trace.arrays)
                run.layers, run.first = compare_layers(events, self.reference.events, self._compare)
                paired = set(map(id, self._recorded_outputs(result).values()))
                run.unrecorded = [name for name, output in result.outputs.items() if id(output) not in paired]
                run.comparisons = self._compare_outputs(result)
                if self.reference.input_grads:
                    run.comparisons |= self._compare_input_grads(result, run.matches and not observes_all)
                if run.matches or observes_all:
                    gradients = self._parameter_grads(model, result)
                    run.comparisons |= self._compare_parameter_grads(model, trace)
                    run.unreached = [
                        name
                        for name, parameter in model.named_parameters()
                        if parameter.numel() and not (name in gradients and gradients[name].to_dense().any())
                    ]
                    run.idle = _idle(model, {event.layer for event in events})
                    run.experts = coverage.unreached_experts(model, gradients)
                    run.rows = coverage.rows_read(model, gradients)
        except MODEL_ERRORS as error:
            run.error = error
        return run

    def measure_rounding(self, weights: Mapping[str, torch.dtype]) -> Allowance:
        """How far each tensor of a run moves with the rounding of these weights."""
        generator = torch.Generator().manual_seed(0)
        edits = {key: partial(rounding.unrounded, dtype=x, generator=generator) for key, x in weights.items()}
        base, draws = self.run(observes_all=True).observed, []
        for _ in range(rounding.DRAWS):
            moved = self.run(edits, observes_all=True).observed
            places = (x for x in base if x in moved and moved[x].shape == base[x].shape)
            draws.append({place: rounding.errors(moved[place], base[place]) for place in places})
        return Allowance.of(weights, draws)

    def still_matches(self, parameters: list[str]) -> bool:
        """Whether the outputs match with other values for these parameters."""
        model = self.tested.fresh()
        with suppress(*MODEL_ERRORS), _edited(model, dict.fromkeys(parameters, disturbed)):
            result = self.tested.forward(model, self.tested.arguments(model))
            return all(comparison.matches for comparison in self._compare_outputs(result).values())
        return False

    def _compare_outputs(self, result: Pass) -> dict[str, Comparison]:
        outputs, absent = (
            self._recorded_outputs(result),
            Comparison(False, "is not among the model's outputs"),
        )
        return {
            name: self._compare(name, outputs[name], recorded) if name in outputs else absent
            for name, recorded in self.reference.outputs.items()
        }

    def _compare(self, place: Hashable, actual: torch.Tensor, recorded: torch.Tensor) -> Comparison:
        self._observed[place] = actual.detach()
        comparison = closeness.compare(actual, recorded, self.tested.call.rtol, self.tested.call.atol)
        return self.allowance.applied(comparison, place, actual, recorded) if self.allowance else comparison

    def _recorded_outputs(self, result: Pass) -> Tensors:
        return self.reference.paired(result.outputs)

    def _input_grads(self, result: Pass) -> Tensors:
        total = weighted_sum(self._recorded_outputs(result), lambda *_: torch.ones(()))
        found = result.backward(total, [], keep=True)
        gradients = {}
        for name, recorded in self.reference.input_grads.items():
            whole = found.get(name, torch.zeros(recorded.shape))
            step = sample_step(whole.numel(), "input_grad", max(self.reference.layout, 2))
            gradients[name] = whole if step == 1 or whole.shape == recorded.shape else whole.flatten()[::step]
        return gradients

    def _compare_input_grads(self, result: Pass, do_outputs_match: bool) -> dict[str, Comparison]:
        comparisons = {}
        for name, actual in self._input_grads(result).items():
            recorded = self.reference.input_grads[name]
            comparison = self._compare(("input_grad", name), actual, recorded)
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

    def _parameter_grads(self, model: nn.Module, result: Pass) -> Tensors:
        outputs = self._recorded_outputs(result)
        # A reference without gradients does not promise that the model has a backward pass.
        with suppress(*() if self.reference.parameter_grads else MODEL_ERRORS):
            loss = weighted_sum(outputs, lambda _, shape: torch.tensor(cosine_weights(shape)))
            return result.backward(loss, [model])
        return {}

    def _compare_parameter_grads(self, model: nn.Module, trace: Trace) -> dict[str, Comparison]:
        """Compare the gradients of the parameters that still have their name and size, and still train."""
        gradients = (
            (key, torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            for key, parameter in trainable(model)
            if key in self.reference.parameter_grads
        )
        samples = samples_from(trace.sample(gradients, "parameter_grad"), trace.arrays)
        actual = {name: sample.values for name, sample in samples.items()}
        recorded = {
            name: sample.values
            for name, sample in self.reference.parameter_grads.items()
            if name in actual and sample.values.shape == actual[name].shape
        }
        is_strict = not all(map(self._allows_rounding, recorded.values()))
        far = closeness.beyond_tolerance(actual, recorded, are_gradients=True, is_strict=is_strict)
        # A wider tolerance holds for these too.
        near = {
            name for name, x in recorded.items() if self._compare(("grad", name), actual[name], x).matches
        }
        far = {name: far[name] for name in far if name not in near}
        if far:
            summary = f"differs by up to {100 * max(far.values()):.3g}% for {summarize_keys(far)}"
        else:
            summary = f"matches for {count(len(recorded), 'parameter')}"
        return {"parameter_grad": Comparison(not far, summary, error=0.0)} if recorded else {}


def _idle(model: nn.Module, called: set[str]) -> list[str]:
    used = {id(p) for name, layer in bare_names(model) if name in called for p in layer.parameters(False)}
    return [name for name, parameter in model.named_parameters() if id(parameter) not in used]


@contextmanager
def _edited(model: nn.Module, edits: _Edits) -> Iterator[None]:
    tensors = state_of(model) | dict(model.named_parameters()) if edits else {}
    with ExitStack() as stack:
        # Once for all the keys of a tie.
        for tensor, edit in {tensors[key]: edit for key, edit in edits.items()}.items():
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = edit(tensor.data)
        yield
