"""Finds out, by running a checkpoint's own model, whether the keys that the file lacks matter to it.

A key is idle if the eval output stays the same, bit for bit, when it holds NaN.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import layer_of, layers_above
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.reports import Change, Finding
from ckptcompat.engine import steps
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.describe import describe, state_of
from ckptcompat.models.load import installed_release
from ckptcompat.models.sources.builder import Builder
from ckptcompat.verification.arguments import ModelInput, Tensors
from ckptcompat.verification.guessing.search import work_out
from ckptcompat.verification.guessing.trials import Trials
from ckptcompat.verification.inputs import drawn, read_inputs
from ckptcompat.verification.passes import MODEL_ERRORS, forward, reseed

Options = TypeVar("Options", bound=RuleOptions)


def find(builder: Builder, options: RuleOptions, error: IncompatibleError | None = None) -> tuple[str, ...]:
    """All keys that the file lacks, if all are idle and nothing else is amiss. Otherwise none.

    `error` is the refusal of a load, if one was tried. This seeds the random generators.
    """
    if not builder.is_auto or not (keys := _only_lacking(error or _refusal(builder, options))):
        return ()
    with suppress(*MODEL_ERRORS):  # Then nothing is proved, and the refusal stands.
        if _are_idle(builder, keys):
            return keys
    return ()


def allowing(options: Options, keys: Sequence[str]) -> Options:
    return replace(options, allow_missing=(*options.allow_missing, *keys)) if keys else options


def change(keys: Sequence[str]) -> Change:
    message = (
        "the file lacks these, which stay as they were built; in a trial the eval output did not use them"
    )
    return steps.IDLE.change(
        message, *keys, hint="Training, or an optional argument of the model, may use them."
    )


def _refusal(builder: Builder, options: RuleOptions) -> IncompatibleError | None:
    assert builder.saved is not None
    model, settings = describe(builder()), PlanSettings.parse(installed_release(), options)
    try:
        with builder.saved.opened() as opened:
            opened.plan(settings, model, builder.saved.select, weights_only=True)
    except IncompatibleError as error:
        return error
    return None


def _only_lacking(error: IncompatibleError | None) -> tuple[str, ...]:
    faults = [x for x in error.findings if x.kind != "undecided-change"] if error else []
    return faults[0].names if [fault.kind for fault in faults] == ["missing-keys"] else ()


def _are_idle(builder: Builder, keys: Sequence[str]) -> bool:
    reseed()
    model = builder().eval()
    if isinstance(guess := work_out(Trials(lambda: model, "cpu", lambda _: False)), Finding):
        return False
    arguments, ran = drawn(read_inputs(guess.inputs), model, None), set[nn.Module]()
    if guess.is_batch:  # Two rows show as much as more.
        dim = guess.batch_dim
        arguments = arguments.map(lambda _, t: t.narrow(dim, 0, min(2, t.shape[dim])) if t.ndim > dim else t)
    before = _outputs(model.eval(), arguments, ran)
    if not before or any(output.isnan().any() for output in before.values()):
        return False
    tensors = [state_of(model)[key].detach() for key in keys]
    kept = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.copy_(torch.nan if tensor.is_floating_point() else tensor.logical_not())
    after = _outputs(model, arguments, ran)
    if before.keys() != after.keys() or not all(torch.equal(before[name], after[name]) for name in before):
        return False
    if any(_may_run_on_other_inputs(model, path) for path in _passed_by(model, keys, ran)):
        for tensor, value in zip(tensors, kept, strict=True):
            tensor.copy_(value)
        # What this input reaches in train mode alone is an auxiliary head.
        _outputs(model.train(), arguments, ran)
    return not any(_may_run_on_other_inputs(model, path) for path in _passed_by(model, keys, ran))


def _outputs(model: nn.Module, arguments: ModelInput, ran: set[nn.Module]) -> Tensors:
    with ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: ran.add(layer)))
        return forward(model, arguments, "none", "cpu").outputs


def _passed_by(model: nn.Module, keys: Sequence[str], ran: set[nn.Module]) -> Iterator[str]:
    """For each key of a layer that never ran, the largest part around it of which nothing ran."""
    for key in keys:
        around = sorted(layers_above(key), key=len)
        yield from [path for path in around if ran.isdisjoint(model.get_submodule(path).modules())][:1]


def _may_run_on_other_inputs(model: nn.Module, path: str) -> bool:
    """One input proves nothing about an expert that it was not routed to, or about another modality."""
    holder, part = model.get_submodule(layer_of(path)), model.get_submodule(path)
    modalities = getattr(model, "input_modalities", ())
    is_choice = isinstance(holder, nn.ModuleList | nn.ModuleDict) or isinstance(part, nn.Embedding)
    is_model = any(hasattr(layer, "config") for layer in part.modules())
    return is_choice or is_model or (not isinstance(modalities, str) and len(modalities) > 1)
