"""Applies the rules to a whole checkpoint. Only names, shapes and dtypes are looked at."""

from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from ckptcompat.engine import releases
from ckptcompat.engine.contents import Contents, Located, survey
from ckptcompat.engine.dating import date
from ckptcompat.engine.optimizers import Rewritten, follow_parameters
from ckptcompat.engine.options import Options
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.rewrite import Rewriter
from ckptcompat.engine.rules import Scope
from ckptcompat.engine.section import Section
from ckptcompat.engine.selection import Select, Trial, choose, locate, only
from ckptcompat.engine.target import Fit, Target
from ckptcompat.reports import Change, Evidence, Grade, Origin
from ckptcompat.text import dotted


@dataclass
class Plan:
    root: Any
    to: Version
    origin: Origin
    changes: list[Change]
    # What to store in the output.
    provenance: Provenance
    contents: Contents
    weights_only: bool
    # The state dict that was selected or fitted, and how well it fits the model, if there is one.
    selected: Section | None = None
    fit: Fit | None = None


class Planner:
    """Rewrites the tree in place, once. The tree is the reader's own copy, never the caller's data."""

    def __init__(
        self, root: Any, evidence: list[Evidence], origin_record: bytes | None, options: Options
    ) -> None:
        self.root, self.options = root, options
        self.contents: Contents = survey(root)
        self.is_migrated = origin_record is not None
        self.provenance = (
            Provenance.decode(origin_record) if origin_record else Provenance(date(evidence, self.contents))
        )

    def plan(
        self, target: Target | None, select: Select | None, strict: bool, weights_only: bool = False
    ) -> Plan:
        """With `weights_only`, everything but one state dict is ignored."""
        candidates = (
            self.contents.state_dicts if select is None else [locate(self.root, select, self.contents)]
        )
        if not candidates and isinstance(self.root, dict) and not self.root:
            candidates = [((), self.root)]  # The state dict of a model that has no tensors.
        if target is None:
            state_dicts = [
                self._rewrite(located) for located in ([only(candidates)] if weights_only else candidates)
            ]
            plan = self._finish(state_dicts, weights_only)
            return (
                replace(plan, selected=state_dicts[0].section) if weights_only or select is not None else plan
            )

        trial = choose(candidates, lambda located: self._try(located, target), strict)
        chosen = trial.rewritten.section
        is_downgrade = not all(rule.holds_in(self.options.to) for rule in self.options.rules)
        state_dicts = [self._rewrite((chosen.path, chosen.node), target) if is_downgrade else trial.rewritten]
        for path, node in () if weights_only else self.contents.state_dicts:
            if node is not chosen.node:
                # An EMA or best-so-far copy must end up with the same keys.
                is_copy = node.keys() == chosen.node.keys()
                state_dicts.append(self._rewrite((path, node), target if is_copy else None))
        return replace(
            self._finish(state_dicts, weights_only), selected=state_dicts[0].section, fit=trial.fit
        )

    def _try(self, located: Located, target: Target) -> Trial:
        """The model is today's, so the fit is judged before any downgrade."""
        rewritten = self._rewrite(
            located, target, replace(self.options, to=max(self.options.to, releases.NEWEST))
        )
        return Trial(rewritten, Fit.of(rewritten.section.entries, target))

    def _rewrite(
        self, located: Located, target: Target | None = None, options: Options | None = None
    ) -> Rewritten:
        section = Section(*located)
        is_settled = section.name in self.provenance.fitted
        rewriter = Rewriter(
            section, Scope.WEIGHTS, self.provenance.origin, options or self.options, target, is_settled
        )
        return Rewritten(section, rewriter.run(), target)

    def _finish(self, state_dicts: list[Rewritten], weights_only: bool) -> Plan:
        origin = self.provenance.origin
        sections = [done.section for done in state_dicts]
        changes = [change for done in state_dicts for change in done.changes]
        if not weights_only:
            # Untouched state dicts count too: an optimizer may be theirs.
            rewritten = {id(done.section.node): done for done in state_dicts}
            everything = [
                rewritten.pop(id(node)) if id(node) in rewritten else Rewritten(Section(path, node), [])
                for path, node in self.contents.state_dicts
            ]
            changes += follow_parameters(self.contents.optimizers, [*everything, *rewritten.values()])
            for located in self.contents.schedulers:
                sections.append(Section(*located))
                changes += Rewriter(sections[-1], Scope.SCHEDULER, origin, self.options).run()
        for section in sections:
            section.commit()
        changes += [
            Change(unused.rule.id, Grade.UNDECIDED, f"--apply matched nothing in {unused.where.text}")
            for unused in self.options.decisions
            if not unused.was_used
        ]
        provenance = self._provenance_after(changes, state_dicts)
        return Plan(self.root, self.options.to, origin, changes, provenance, self.contents, weights_only)

    def _provenance_after(self, changes: list[Change], state_dicts: list[Rewritten]) -> Provenance:
        applied = [change.rule for change in changes if change.applied]
        if self.is_migrated and not applied:
            return self.provenance  # So that migrating again gives the same bytes.
        fitted = [dotted(done.section.path) for done in state_dicts if done.target]
        origin = self.provenance.origin
        return Provenance(
            replace(origin, rules=tuple(dict.fromkeys([*origin.rules, *applied]))),
            tuple(dict.fromkeys([*self.provenance.fitted, *fitted])),
        )
