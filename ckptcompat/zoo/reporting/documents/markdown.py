"""A summary for a pull request or a CI job's page, with what needs attention first."""

import re
from collections.abc import Iterable, Iterator

from ckptcompat.core.text import count, printable, shortened
from ckptcompat.verification.check_table import LEVELS
from ckptcompat.zoo.reporting import wording
from ckptcompat.zoo.results import ModelResult, ZooReport

# GitHub takes 65,536 characters in a comment.
_FINDINGS_CHARACTERS, _TABLE_CHARACTERS = 35_000, 25_000
_FINDINGS_PER_MODEL = 3


def render(report: ZooReport) -> str:
    models = wording.worst_first(report)
    lines = [
        f"## Model zoo: {report.verdict}",
        "",
        " ".join((f"**{wording.tally(report)}.**", *wording.remarks(report))),
        "",
        f"{_code(report.source)}; {wording.run_details(report)}",
        "",
    ]
    if notable := [model for model in models if wording.status(model) != "passed" or model.accepted]:
        lines += [*_within(_FINDINGS_CHARACTERS, map(_entry, notable)), ""]
    lines += [
        "<details><summary>Levels</summary>",
        "",
        _row(["model", "result", *(level.column for level in LEVELS.values())]),
        _row(["---"] * (2 + len(LEVELS))),
        *_within(_TABLE_CHARACTERS, map(_levels, models)),
        "",
        wording.LEGEND,
        "",
        "</details>",
    ]
    return "\n".join(lines) + "\n"


def _entry(model: ModelResult) -> str:
    lines = [f"- **{wording.status(model)}** {_code(model.name)}"]
    for finding in wording.findings(model)[:_FINDINGS_PER_MODEL]:
        place = f" at {_code(finding.location)}" if finding.location else ""
        lines.append(f"  - {finding.kind}: {_code(finding.message)}{place}")
        lines += [f"    - {_code(step)}" for step in finding.fix.splitlines()]
    if hidden := model.findings[_FINDINGS_PER_MODEL:]:
        lines.append(f"  - {count(len(hidden), 'more finding')}")
    if changed := wording.since_pinned(model):
        lines.append(f"  - {_code(changed)}")
    if model.accepted:
        lines.append(f"  - accepted: {', '.join(dict.fromkeys(finding.kind for finding in model.accepted))}")
    return "\n".join(lines)


def _levels(model: ModelResult) -> str:
    cells = (wording.CELLS[level.status] for level in model.levels)
    return _row([_code(model.name).replace("|", "\\|"), wording.status(model), *cells])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _within(budget: int, texts: Iterable[str]) -> Iterator[str]:
    listed = list(texts)
    for index, text in enumerate(listed):
        if (budget := budget - len(text) - 1) < 0:
            yield f"\nAnd {count(len(listed) - index, 'more model')}, which the other reports list."
            return
        yield text


def _code(text: str) -> str:
    """Escaping would not do: GitHub finds mentions, issue numbers and links in any text but code."""
    text = printable(shortened(text, 700))
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
