"""Accounts for every tensor of a model."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError, PartialLoadError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import count, summarize_keys
from ckptcompat.engine import steps
from ckptcompat.models.describe import state_of
from ckptcompat.models.load import PreparedLoad
from ckptcompat.models.sources.builder import Builder
from ckptcompat.tensors.blocks import equal_elements
from ckptcompat.tensors.bridge import is_lazy, tie_of
from ckptcompat.verification import idle_keys
from ckptcompat.verification.attributes import Holder, holders
from ckptcompat.verification.check_table import BUILDING
from ckptcompat.verification.checks import plausibility
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import non_finite, plain_values
from ckptcompat.verification.report_builder import ReportBuilder


def check(tested: ModelUnderTest, report: ReportBuilder, earlier: None) -> nn.Module | None:
    """Build and load the model, and return it unless the checkpoint does not fit."""
    model = tested.build()
    _report_building(tested.builder, report)
    _ = tested.given, tested.loss_function  # So that a mistake in them is told before any verdict.
    if tested.call.source is None:
        report.passed("weights", "no checkpoint was given, so these are the freshly built weights")
    elif not _load(tested, model, report):
        return None
    with tested.devices.paused():
        _check_finite(model, report)
        if tested.call.source is not None:
            plausibility.check(model, report)
    return model


def _report_building(builder: Builder, report: ReportBuilder) -> None:
    report.model = builder.name
    if builder.account:
        report.passed(BUILDING, builder.account)
    for finding in builder.findings:
        report.add(BUILDING, finding)


def _load(tested: ModelUnderTest, model: nn.Module, report: ReportBuilder) -> bool:
    try:
        prepared = _load_despite_idle_keys(tested, model)
    except IncompatibleError as error:
        *others, last = error.findings or [Finding("incompatible", (), error.cause)]
        for finding in others:
            report.failed("weights", finding.kind, finding.names, finding.message)
        fix = last.fix if last.kind == "undecided-change" else error.next_step  # Those findings are advice.
        if error.proposal:
            fix += f" `migrate` offers it as a rule file, to check and give to {spell('rules')}."
        report.failed("weights", last.kind, last.names, last.message, fix=fix)
        return False
    except PartialLoadError as error:
        tested.note_error(error.__cause__)
        report.failed("weights", "model-error", ["load_state_dict"], error.cause)
        return False
    with tested.devices.paused():
        _check_loaded(model, prepared, report)
    for change in prepared.report.changes:
        if change.rule == steps.LOST_ATTRIBUTE.id:
            message = f"{change.message}: {summarize_keys(change.keys)}"
            report.warn("lost-attribute", change.keys, message, fix=change.hint)
        elif not change.applied and change.rule != steps.SETTING.id:  # That has a check of its own.
            report.warn("undecided-change", change.keys, str(change))
    assumed = tested.builder.blueprint.changes if tested.builder.is_auto else ()
    if keys := tested.traits.idle_keys:
        idle = idle_keys.change(keys)
        report.warn("idle-key", keys, f"{idle.message}: {summarize_keys(keys)}", fix=idle.hint)
        assumed += (idle,)
    if tested.builder.is_auto and (keys := _excused_by_transformers(model, prepared)):
        message = f"transformers lets the file lack these, so they are untrained: {summarize_keys(keys)}"
        report.warn(
            "idle-key", keys, message, fix=f"If that is meant, name them in {spell('allow_missing')}."
        )
    changes = prepared.report.changes
    changes = tested.builder.blueprint.holding(changes) if tested.builder.is_auto else changes
    report.migration = replace(prepared.report.migration, changes=(*assumed, *changes))
    return True


def _load_despite_idle_keys(tested: ModelUnderTest, model: nn.Module) -> PreparedLoad:
    try:
        return tested.load(model)
    except IncompatibleError as error:
        with tested.devices.paused():
            tested.traits.idle_keys = idle_keys.find(tested.builder, tested.call, error)
        if not tested.traits.idle_keys:
            raise
    return tested.load(model)


def _excused_by_transformers(model: nn.Module, prepared: PreparedLoad) -> tuple[str, ...]:
    """The trainable parameters among them. A buffer or a frozen table is computed, and not drawn."""
    own = (x for x in prepared.report.changes if x.rule == steps.LIBRARIES["transformers"].id)
    excused = {key for change in own for key in change.keys} & set(prepared.report.missing_keys)
    return tuple(key for key, tensor in model.named_parameters() if key in excused and tensor.requires_grad)


def _check_loaded(model: nn.Module, prepared: PreparedLoad, report: ReportBuilder) -> None:
    """Compare the model with the file, since a model's own loading code may keep other values."""
    state = {key: value for key, value in state_of(model).items() if isinstance(value, torch.Tensor)}
    loaded, converted = prepared.state, set(prepared.handled_by_model) & state.keys()
    from_file = [key for key in state if key not in converted and isinstance(loaded.get(key), torch.Tensor)]
    if altered := [key for key in from_file if not _holds(state[key], loaded[key])]:
        message = f"after loading, the model does not hold the file's values for {summarize_keys(altered)}"
        report.failed("weights", "not-loaded", altered, message)

    saved = {tie_of(value) for value in state.values()}
    restored = [assignment.name for assignment in prepared.recovered.assignments]
    if unsaved := [name for name, parameter in model.named_parameters() if tie_of(parameter) not in saved]:
        message = f"not in the model's state dict, so still as it was built: {summarize_keys(unsaved)}"
        report.warn("unsaved-parameter", unsaved, message)
    if hidden := [h.name for h in holders(model) if _is_unsaved_weight(h, saved)]:
        names = list(dict.fromkeys(hidden))
        message = f"{summarize_keys(names)} holds weights that are not registered, so no file can set them"
        report.warn("unsaved-parameter", names, message, fix="Hold layers in nn.ModuleList or nn.ModuleDict.")
    transient = [
        n for n, buffer in model.named_buffers() if tie_of(buffer) not in saved and n not in restored
    ]
    detail = f"{count(len(from_file) + len(converted), 'tensor')} loaded"
    waived = prepared.report.missing_keys
    asked = (key for change in prepared.report.changes if change.rule == steps.DROP.id for key in change.keys)
    # The option also names a pickled model's plain tensors, which are not among the file's keys.
    dropped = prepared.left_out or list(asked)
    if not (waived or dropped):
        detail += ", none missing or left over"
    if waived:
        detail += f"; not in the file, so still as built: {summarize_keys(waived)}"
    if dropped:
        detail += f"; in the file, but left out: {summarize_keys(dropped)}"
    if converted:
        detail += f"; the model's own hooks fill {summarize_keys(sorted(converted))}"
    if restored:
        detail += f"; restored the attributes {summarize_keys(restored)}"
    if transient:
        detail += f"; the model makes {summarize_keys(transient)} itself"
    report.passed("weights", detail)


def _check_finite(model: nn.Module, report: ReportBuilder) -> None:
    parameters = dict(model.named_parameters())
    values = {
        name: plain_values(tensor)
        for name, tensor in (*parameters.items(), *model.named_buffers())
        if not is_lazy(tensor) and not tensor.is_meta
    }
    broken = non_finite(values)
    if with_nan := [name for name in broken if values[name].isnan().any()]:
        report.failed("weights", "non-finite-weight", with_nan, f"there is NaN in {summarize_keys(with_nan)}")
    if negative := [name for name in values if name.endswith("running_var") and (values[name] < 0).any()]:
        message = f"a variance is negative in {summarize_keys(negative)}"
        report.failed("weights", "negative-variance", negative, message)
    # Masks and unused observers hold infinities on purpose, so other buffers are left alone.
    suspects = (key for key in broken if key in parameters or key.endswith(("running_mean", "running_var")))
    if infinite := [name for name in suspects if name not in with_nan and values[name].isinf().any()]:
        report.warn("non-finite-weight", infinite, f"there is an infinity in {summarize_keys(infinite)}")


def _is_unsaved_weight(holder: Holder, saved: set[Any]) -> bool:
    """Whether it trains, yet no file holds it. A frozen one may be hidden on purpose."""
    tensor = holder.tensor
    is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad and not is_lazy(tensor)
    return is_trained and not holder.via_function and tie_of(tensor) not in saved


def _holds(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    held = plain_values(tensor).cpu()
    expected = plain_values(value if value.is_quantized else value.to("cpu", tensor.dtype))
    if held.shape != expected.shape:
        return False
    return torch.equal(held, expected) or bool(equal_elements(held, expected).all())
