"""`migrate(search=True)`: plans with the rule file that the reference decides."""

from torch import nn

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import MigrateOptions
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Finding
from ckptcompat.core.selection import how_to_select, locate
from ckptcompat.core.text import summarize_keys
from ckptcompat.engine import steps
from ckptcompat.engine.fitting.mismatch import mismatch_error
from ckptcompat.engine.fitting.search import Fitter
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.rules.loading import with_rule_text
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights.wrappers import seen_through_wrappers
from ckptcompat.models.describe import describe
from ckptcompat.models.sources.factory import importable
from ckptcompat.models.values import check_values
from ckptcompat.pipeline.opening import OpenCheckpoint
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import Materializer
from ckptcompat.verification.search.puzzle import Puzzle, digest
from ckptcompat.verification.search.verdict import Found, search


@torch_defaults()
def searched_plan(
    opened: OpenCheckpoint,
    model: nn.Module,
    options: MigrateOptions,
    settings: PlanSettings,
    weights_only: bool,
) -> tuple[Plan, str | None]:
    spec, root = describe(model), opened.checkpoint.root
    parts = find_parts(root)
    provenance = Provenance.of(opened.checkpoint, parts)
    candidates = parts.state_dicts if options.select is None else [locate(root, options.select, parts)]
    attempts = Fitter(provenance, settings, seen_through_wrappers(spec, settings)).closest(candidates)
    puzzles = [puzzle for attempt in attempts if (puzzle := Puzzle(attempt, provenance.age)).is_complete]
    if not puzzles:
        error = mismatch_error(attempts[0].draft, attempts[0].fit, len(candidates))
        error.cause += (
            "\n  there was no search, since the file lacks tensors of the shapes that the model needs"
        )
        raise error
    if puzzles[1:]:
        choices = how_to_select([(puzzle.draft.path, puzzle.draft.node) for puzzle in puzzles])
        raise UsageError("several state dicts could fit the model", choices)
    check_values(puzzles[0].fit.matched, model, lambda tensor: Materializer().tensor(tensor), "")
    with importable(options.model):
        found = search(puzzles[0], model, options)
    if found.rule_file:
        settings = settings._replace(rules=with_rule_text(settings.rules, found.rule_file, steps.SEARCH.id))
    try:
        plan = opened.plan(settings, spec, puzzles[0].draft.path, weights_only=weights_only)
    except IncompatibleError as error:  # The file holds more than the model.
        if found.rule_file:
            error.cause += "\n  the search paired the other keys, and the outputs match the reference"
            error.proposal = error.proposal or found.rule_file
        raise
    _require_as_found(plan, found)
    return plan, found.rule_file


def _require_as_found(plan: Plan, found: Found) -> None:
    """The output is written by rules, and has to hold exactly what was held to the reference."""
    assert plan.fit is not None
    planned = ((key, Materializer().tensor(plan.fit.matched[key]).detach()) for key in found.values)
    if keys := tuple(key for key, value in planned if digest([value]) != digest([found.values[key]])):
        cause = f"other rules get in the way of what the search found for {summarize_keys(keys)}"
        step = f"Migrate in two steps: first without {spell('model')}, and then search in the result."
        raise IncompatibleError(cause, step, [Finding("search-no-match", keys, cause)])
