"""The steps of `migrate` that need a model, and so torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.core.errors import IncompatibleError, VerificationError
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options.groups import DEFAULT_TIMEOUT, CheckOptions, MigrateOptions
from ckptcompat.core.recorded import RecordedModel, name_of
from ckptcompat.core.reports import Finding, Verdict, VerificationReport, with_fix
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.rules.loading import builtin_rules
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.steps import LIBRARY_IDS
from ckptcompat.files.inputs import LocalCopy
from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.builder import Builder
from ckptcompat.pipeline.opening import OpenCheckpoint
from ckptcompat.verification.call import OutputCall
from ckptcompat.verification.runner import MODULES, run_verification
from ckptcompat.workers.launching import warm_up


def fitted_plan(
    opened: OpenCheckpoint,
    options: MigrateOptions,
    settings: PlanSettings,
    weights_only: bool,
    prepare: Callable[[ModelSpec], None] | None = None,
) -> tuple[Plan, str | None, str]:
    """The plan, what a search found, and how the model was built. Raises unless the weights fit.

    `prepare` may change the tree first.
    """
    assert options.model is not None
    if options.verify:
        warm_up(*MODULES)  # So that the verifying process imports torch while this one does.
    from torch import nn

    from ckptcompat.models.describe import describe
    from ckptcompat.models.values import check_values
    from ckptcompat.tensors.bridge import Materializer

    if isinstance(options.model, nn.Module):
        model, account, doubts = options.model, "", []
    else:
        saved = Saved(opened.source, options.select, options.classes, opened)
        builder = Builder(options.model, options.model_args, saved)
        model, account, doubts = builder(), builder.account, builder.findings
    if prepare:
        prepare(describe(model))
    try:
        if options.search:
            from ckptcompat.api.migrate_search import searched_plan

            plan, found = searched_plan(opened, model, options, settings, weights_only)
        else:
            plan = opened.plan(settings, describe(model), options.select, weights_only=weights_only)
            found = None
    except IncompatibleError as error:
        error.cause += "".join(f"\n  {with_fix(doubt)}" for doubt in doubts)
        raise
    account = "; ".join(filter(None, (account, *(doubt.message for doubt in doubts))))
    assert plan.fit is not None
    check_values(plan.fit.matched, model, lambda tensor: Materializer().tensor(tensor), "")
    return plan, found, account


def verified(
    opened: OpenCheckpoint,
    staged: Path,
    where: TreePath,
    options: MigrateOptions,
    saved: RecordedModel | None,
) -> VerificationReport:
    """Verify the written file, and raise unless it passes. The user's rules have done their work in it."""
    assert options.model is not None
    keywords: dict[str, Any] = options.values_of(CheckOptions) | {
        "select": where,
        "timeout": options.timeout or DEFAULT_TIMEOUT,
        "skip_rules": [id for id in options.skip_rules if id in LIBRARY_IDS or id in builtin_rules().by_id()],
        "allow_missing": options.allow_missing,
    }
    path = opened.source if isinstance(opened.source, LocalCopy) else str(opened.path)
    original = (path, options.select) if opened.path else (str(staged), where)
    result = run_verification(OutputCall(options.model, staged, original=original, **keywords))
    result = replace(result, migration=None, is_of_output=True)  # That of the temporary file.
    layers = saved.layers().items() if saved else ()
    if lost := [
        name_of(path, way) for path, layer in layers for way, x in layer.tensors.items() if not x.is_alias
    ]:
        message = f"the output lacks the pickled model's {summarize_keys(lost)}, which no state dict holds"
        fix = "Give the original file to load_state_dict, which restores them."
        finding = Finding("lost-attribute", tuple(lost), message, Verdict.WARN, fix=fix)
        result = replace(result, findings=(*result.findings, finding))
    if result.exit_code:
        outcome = "failed verification" if result.exit_code == 1 else "could not be verified"
        reasons = "; ".join(finding.message for finding in result.findings)
        raise VerificationError(f"it {outcome}: {reasons}", "Nothing was written.", result)
    return result
