"""Whether training can go on from the optimizer state in the file."""

from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import CheckpointError, IncompatibleError
from ckptcompat.core.parts import DictAt, find_parts
from ckptcompat.core.text import count, describe_exception, dotted, summarize_keys
from ckptcompat.models.load import Training
from ckptcompat.pipeline.opening import open_source
from ckptcompat.verification.checks.optimizers import class_of, groupings
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, non_finite
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.workers import locations


def check(subject: ModelUnderTest, log: ReportBuilder, _: object) -> None:
    """A file may hold the optimizers of other models too, so one that fits is enough."""
    with subject.unobserved(), open_source(subject.source) as opened:
        saved_states = find_parts(opened.checkpoint.root).optimizers
    if not saved_states:
        log.skipped("resume", "the file holds no optimizer state")
        return
    if (backward := log.check("backward")) and backward.status != "passed":
        log.skipped("resume", "there is no gradient to take a step with")
        return
    stepped, misfits, unknown = [], {}, []
    for located in saved_states:
        name = dotted(located[0])
        if class_of(located[1]) is None:
            unknown.append(name)
            continue
        try:
            model, optimizer = _rebuild(subject, located)
        except IncompatibleError as error:
            misfits[name] = error.cause
            continue
        except CheckpointError as error:
            log.failed("resume", "resume-error", [name], f"loading {name} failed: {error.cause}")
            continue
        if any(parameter.dtype is torch.float16 for parameter in model.parameters()):
            log.skipped("resume", "the model is in float16, in which an optimizer's step underflows")
            return
        stepped.append(_step(subject, model, optimizer, name, log))
    if stepped:
        others = f"; not tried: {summarize_keys([*misfits, *unknown])}" if misfits or unknown else ""
        log.passed("resume", "; ".join(stepped) + others)
    elif misfits:
        log.skipped("resume", "no optimizer state in the file fits this model")
        fix = "If it is this model's, list the parameters as the training run did, or start a new optimizer."
        log.warn("optimizer-mismatch", misfits, "; ".join(misfits.values()), fix=fix)
    else:
        log.skipped("resume", f"{summarize_keys(unknown)} is not the state of one of torch's own optimizers")


def _rebuild(subject: ModelUnderTest, located: DictAt) -> tuple[nn.Module, torch.optim.Optimizer]:
    (path, saved), model = located, subject.fresh(training=subject.facts.trains)
    kind: Any = class_of(saved)
    refusals = []
    for groups in groupings(saved, model):
        try:
            with subject.unobserved():
                optimizer = kind([{"params": group} for group in groups], lr=1e-3)
        except ValueError:  # It does not take such parameters.
            continue
        try:
            subject.load(model, Training(optimizer, select_optimizer=path))
        except IncompatibleError as error:
            refusals.append(error)
        else:
            return model, optimizer
    cause = f"the moments in {dotted(path)} do not have the shapes of the model's parameters, in their order"
    raise refusals[0] if refusals else IncompatibleError(cause)


def _step(
    subject: ModelUnderTest, model: nn.Module, optimizer: torch.optim.Optimizer, name: str, log: ReportBuilder
) -> str:
    arguments, kind = subject.arguments(model), type(optimizer).__name__
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    parameters = {key: parameter for key, parameter in model.named_parameters() if id(parameter) in own}
    before = {key: parameter.detach().clone() for key, parameter in parameters.items()}

    def evaluate() -> Any:
        result = subject.forward(model, arguments)
        loss = subject.loss(result)
        result.backward(loss, [model])
        return loss

    for group in optimizer.param_groups:
        # The kernels that the training run chose may need a GPU. LBFGS would follow our loss to infinity.
        group.update(
            {
                key: value
                for key, value in (("capturable", False), ("fused", None), ("max_iter", 1))
                if key in group
            }
        )
    try:
        optimizer.step(evaluate)
    except MODEL_ERRORS as error:
        message = f"a step of {kind} from {name} raised {describe_exception(error)}"
        log.failed("resume", "resume-error", [name], message, location=locations.of_error(error))
        return ""
    if broken := [key for key in non_finite(parameters) if key not in non_finite({key: before[key]})]:
        message = (
            f"after a step of {kind} from {name} there is NaN or an infinity in {summarize_keys(broken)}"
        )
        log.failed(
            "resume", "non-finite-step", broken, message, fix="Start a new optimizer from these weights."
        )
    moved = sum(not torch.equal(parameter, before[key]) for key, parameter in parameters.items())
    return (
        f"a step of {kind} from {name} is finite and moves {moved} of {count(len(parameters), 'parameter')}"
    )
