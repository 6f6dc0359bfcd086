"""Whether training can go on from the optimizer state in the file."""

from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import CheckpointError, IncompatibleError, UnreadableError
from ckptcompat.core.parts import DictAt, find_parts
from ckptcompat.core.text import count, dotted, summarize_keys
from ckptcompat.models.load import Training
from ckptcompat.pipeline.opening import open_source
from ckptcompat.verification.checks.optimizers import class_of, groupings
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, non_finite, raised
from ckptcompat.verification.report_builder import ReportBuilder

# The kernels that the training run chose may need a GPU. LBFGS would follow our loss to infinity.
_SAFE_OPTIONS = {"capturable": False, "fused": None, "max_iter": 1}


def check(tested: ModelUnderTest, report: ReportBuilder, _: object) -> None:
    """Take a step with each saved optimizer. One that fits is enough: others may be other models'."""
    try:
        with (
            tested.devices.paused(),
            open_source(tested.source, tested.call.select, with_training=True) as opened,
        ):
            saved_states = find_parts(opened.checkpoint.root).optimizers
    except UnreadableError as error:  # The weights have been read, so it is a file beside them.
        report.skipped("resume", "the training state beside the weights cannot be read")
        report.warn("unreadable-training-state", (), f"{error.file}: {error.cause}", fix=error.next_step)
        return
    if not saved_states:
        report.skipped("resume", "the file holds no optimizer state")
        return
    if (backward := report.check("backward")) and backward.status != "passed":
        report.skipped("resume", "there is no gradient to take a step with")
        return
    stepped, mismatches, unknown = [], {}, []
    for located in saved_states:
        name = dotted(located[0])
        if class_of(located[1]) is None:
            unknown.append(name)
            continue
        try:
            model, optimizer = _rebuild(tested, located)
        except IncompatibleError as error:
            mismatches[name] = error.cause
            continue
        except CheckpointError as error:
            report.failed("resume", "resume-error", [name], f"loading {name} failed: {error.cause}")
            continue
        if any(parameter.dtype is torch.float16 for parameter in model.parameters()):
            report.skipped("resume", "the model is in float16, in which an optimizer's step underflows")
            return
        stepped.append(_step(tested, model, optimizer, name, report))
    if stepped:
        others = f"; not tried: {summarize_keys([*mismatches, *unknown])}" if mismatches or unknown else ""
        report.passed("resume", "; ".join(stepped) + others)
    elif mismatches:
        report.skipped("resume", "no optimizer state in the file fits this model")
        fix = "If it is this model's, list the parameters as the training run did, or start a new optimizer."
        report.warn("optimizer-mismatch", mismatches, "; ".join(mismatches.values()), fix=fix)
    else:
        report.skipped(
            "resume", f"{summarize_keys(unknown)} is not the state of one of torch's own optimizers"
        )


def _rebuild(tested: ModelUnderTest, located: DictAt) -> tuple[nn.Module, torch.optim.Optimizer]:
    (path, saved), model = located, tested.fresh(training=tested.traits.trains)
    kind: Any = class_of(saved)
    errors = []
    for groups in groupings(saved, model):
        try:
            with tested.devices.paused():
                optimizer = kind([{"params": group} for group in groups], lr=1e-3)
        except ValueError:  # It does not take such parameters.
            continue
        try:
            tested.load(model, Training(optimizer, select_optimizer=path))
        except IncompatibleError as error:
            errors.append(error)
        else:
            return model, optimizer
    cause = f"the moments in {dotted(path)} do not have the shapes of the model's parameters, in their order"
    raise errors[0] if errors else IncompatibleError(cause)


def _step(
    tested: ModelUnderTest,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    name: str,
    report: ReportBuilder,
) -> str:
    """Take one step, report what goes wrong, and describe it."""
    arguments = tested.arguments(model)
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    parameters = {key: parameter for key, parameter in model.named_parameters() if id(parameter) in own}
    before = {key: parameter.detach().clone() for key, parameter in parameters.items()}

    def evaluate() -> Any:
        result = tested.forward(model, arguments)
        loss = tested.loss(result)
        result.backward(loss, [model])
        return loss

    for group in optimizer.param_groups:
        group.update({key: value for key, value in _SAFE_OPTIONS.items() if key in group})
    step = f"a step of {type(optimizer).__name__} from {name}"
    try:
        optimizer.step(evaluate)
    except MODEL_ERRORS as error:
        report.add("resume", raised(step, error, "resume-error", name))
        return ""
    if broken := [key for key in non_finite(parameters) if key not in non_finite({key: before[key]})]:
        message = f"after {step} there is NaN or an infinity in {summarize_keys(broken)}"
        fix = "Start a new optimizer from these weights."
        report.failed("resume", "non-finite-step", broken, message, fix=fix)
    moved = sum(not torch.equal(parameter, before[key]) for key, parameter in parameters.items())
    why = ", at a learning rate of 0" * all(group.get("lr") == 0 for group in optimizer.param_groups)
    return f"{step} is finite and moves {moved} of {count(len(parameters), 'parameter')}{why}"
