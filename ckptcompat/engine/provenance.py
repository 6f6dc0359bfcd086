"""The record of its origin that a migrated file carries, since migrating erases the signs of its age.

It holds no time, path or version of ckptcompat, so the same content always gives the same bytes.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from ckptcompat.errors import UnreadableError, damaged
from ckptcompat.reports import Evidence, Origin

FORMAT = 1


@dataclass(frozen=True)
class Provenance:
    origin: Origin
    # The state dicts that a model has settled. A later run without one does not second-guess them.
    fitted: tuple[str, ...] = ()

    def of_extracted(self, path: str) -> Provenance:
        return replace(self, fitted=("",) if path in self.fitted else ())

    def encode(self) -> bytes:
        record = {"format": FORMAT, **self.origin.to_dict(), "fitted": self.fitted}
        return json.dumps(record, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes) -> Provenance:
        try:
            record = json.loads(data)
            if record["format"] != FORMAT:
                raise UnreadableError("a newer ckptcompat wrote its record of origin", "Upgrade ckptcompat.")
            evidence = tuple(
                Evidence(
                    str(item["seen"]),
                    _release(item["earliest"]),
                    _release(item["latest"]),
                    str(item["about"]),
                )
                for item in record["evidence"]
            )
            rules, fitted = (tuple(map(str, record[name])) for name in ("rules", "fitted"))
            return cls(
                Origin(_release(record["earliest"]), _release(record["latest"]), evidence, rules), fitted
            )
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise damaged("its record of origin is malformed") from error


def _release(value: Any) -> str | None:
    return None if value is None else str(Version(str(value)))
