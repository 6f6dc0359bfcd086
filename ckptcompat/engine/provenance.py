"""The record of its origin that a migrated file carries, since migrating erases the signs of its age.

It holds no time, path or version of ckptcompat, so the same content always gives the same bytes.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, NamedTuple

from packaging.version import Version

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Evidence, Origin
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.dating import date

FORMAT = 1


class Provenance(NamedTuple):
    origin: Origin
    # The state dicts that a model has settled. A later run without one does not second-guess them.
    fitted: tuple[str, ...] = ()
    # The oldest release that it was ever rewritten for, if not the newest.
    lowered_to: str | None = None
    # The state dicts whose first segments are the author's own. Stored only for one that was extracted.
    unwrapped: frozenset[TreePath] = frozenset()

    @classmethod
    def of(cls, checkpoint: Checkpoint, parts: CheckpointParts) -> Provenance:
        """The record that a checkpoint carries, or else what dating it shows. Ask before rules change it."""
        unwrapped = frozenset(parts.unwrapped)
        if checkpoint.origin_record:
            stored = cls.decode(checkpoint.origin_record)
            return stored._replace(unwrapped=stored.unwrapped | unwrapped)
        is_pickled = any(change.rule == conversions.OPTIMIZER.id for change in checkpoint.conversions)
        return cls(date(checkpoint.evidence, parts, has_pickled_optimizer=is_pickled), unwrapped=unwrapped)

    @property
    def age(self) -> Origin:
        """The origin as rules should see it: a downgrade leaves the contents as old as its release."""
        ceilings = filter(None, (self.origin.latest, self.lowered_to))
        return replace(self.origin, latest=min(ceilings, key=Version, default=None))

    def after(self, rules: list[str], fitted: list[str], lowered_to: Version | None) -> Provenance:
        """The record once a migration has applied these rules."""
        targets = filter(None, (self.lowered_to, str(lowered_to or "")))
        return Provenance(
            replace(self.origin, rules=tuple(dict.fromkeys([*self.origin.rules, *rules]))),
            tuple(dict.fromkeys([*self.fitted, *fitted])),
            min(targets, key=Version, default=None),
            self.unwrapped,
        )

    def of_extracted(self, path: str) -> Provenance:
        unwrapped = frozenset(() for place in self.unwrapped if dotted(place) == path)
        return self._replace(fitted=("",) if path in self.fitted else (), unwrapped=unwrapped)

    def encode(self) -> bytes:
        history: dict[str, Any] = {"fitted": self.fitted, "lowered_to": self.lowered_to}
        if () in self.unwrapped:
            history["unwrapped"] = True
        return json.dumps({"format": FORMAT, **self.origin.to_dict(), **history}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes) -> Provenance:
        try:
            record = json.loads(data)
            if record["format"] != FORMAT:
                raise UnreadableError("a newer ckptcompat wrote its record of origin", "Upgrade ckptcompat.")
            evidence = tuple(map(_evidence, record["evidence"]))
            rules, fitted = (tuple(map(str, record[name])) for name in ("rules", "fitted"))
            origin = Origin(_release(record["earliest"]), _release(record["latest"]), evidence, rules)
            unwrapped = frozenset([()] if record.get("unwrapped") else [])
            return cls(origin, fitted, _release(record.get("lowered_to")), unwrapped)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise damaged("its record of origin is malformed") from error


def _evidence(item: Any) -> Evidence:
    bounds = _release(item["earliest"]), _release(item["latest"])
    return Evidence(str(item["seen"]), *bounds, str(item["about"]))


def _release(value: Any) -> str | None:
    return None if value is None else str(Version(str(value)))
