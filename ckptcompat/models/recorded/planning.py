"""Follows a plan, so that whichever state dict it chooses has its model's attributes and settings at hand."""

from dataclasses import dataclass, field, replace

from torch import nn

from ckptcompat.core.recorded import RecordedModel
from ckptcompat.core.reports import Change, Finding, Grade, Verdict
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.recorded.attributes import Assignment, Attributes
from ckptcompat.models.recorded.pairing import Pairing
from ckptcompat.models.recorded.settings import differences
from ckptcompat.tensors.bridge import Materializer

_MOST_SHOWN = 3


@dataclass
class Recovered:
    """What the chosen state dict's model adds to a load."""

    changes: tuple[Change, ...]
    assignments: list[Assignment] = field(default_factory=list)
    # None if the file records no layers.
    differences: list[Finding] | None = None


class Recovery:
    def __init__(self, recorded: dict[int, RecordedModel], model: nn.Module) -> None:
        self._recorded, self._model = recorded, model
        self._tried: dict[DictDraft, tuple[Attributes, list[Finding]]] = {}

    def complete(self, draft: DictDraft, settings: PlanSettings) -> None:
        """For the planner to call once the keys of a draft are the model's."""
        if saved := self._recorded.get(id(draft.node)):
            pairing = Pairing(saved.layers(), self._model, draft, settings)
            self._tried[draft] = Attributes(pairing, draft), list(differences(pairing))

    def read(self, chosen: DictDraft, changes: tuple[Change, ...], reader: Materializer) -> Recovered:
        """Read the attributes of the chosen draft, and bring the report's `changes` up to date."""
        if chosen not in self._tried:
            return Recovered(changes)
        attributes, found = self._tried[chosen]
        assignments, made = attributes.read(self._model, reader)
        found = _grouped(found)
        for finding in found:
            made.append(
                Change(
                    steps.SETTING.id,
                    Grade.UNDECIDED,
                    finding.message,
                    chosen.name,
                    finding.names,
                    finding.fix,
                )
            )
        return Recovered((*attributes.without_settled(changes), *made), assignments, found)


def _grouped(findings: list[Finding]) -> list[Finding]:
    """One finding of each kind and severity, since a changed eps shows in every block."""
    groups: dict[tuple[str, Verdict], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        groups.setdefault((finding.kind, finding.severity), []).append(finding)
    merged = []
    for group in groups.values():
        messages = [finding.message for finding in group[:_MOST_SHOWN]]
        messages += [f"and {len(group) - _MOST_SHOWN:,} more"] if group[_MOST_SHOWN:] else []
        names = tuple(name for finding in group for name in finding.names)
        merged.append(replace(group[0], names=names, message="; ".join(messages)))
    return merged
