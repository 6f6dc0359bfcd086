"""What the rules look like as text."""

from collections.abc import Iterator, Sequence

from ckptcompat.api.rules import RuleInfo
from ckptcompat.cli.lines import Line
from ckptcompat.cli.views.migrate_views import INDENT


def rule_list(rules: Sequence[RuleInfo]) -> Iterator[Line]:
    width = max(len(info.id) for info in rules) + 2
    for heading, is_optional in (("Rules", True), ("Steps of reading, writing and loading", False)):
        yield Line(heading, "bold")
        for info in rules:
            if info.optional == is_optional:
                yield Line(
                    info.title,
                    label=f"  {info.id:<{width}}{info.release or '':<7}{info.grade:<11}",
                    label_style="cyan",
                )
        yield Line()
    yield Line("`ckptcompat rules ID` explains one.", "dim")


def rule(info: RuleInfo) -> Iterator[Line]:
    yield Line(f"{info.id}: {info.title}", "bold")
    yield Line()
    for paragraph in filter(None, info.explanation.split("\n\n")):
        yield Line(paragraph)
        yield Line()
    facts = {
        "since": info.release and f"{info.library} {info.release}",
        "grade": info.grade.value,
        "reversible": "yes" if info.reversible else "no",
        "turn off": f"--skip-rule {info.id}" if info.optional else "not possible",
        "source": info.source,
    }
    for name, value in facts.items():
        if value:
            yield Line(value, label=f"{name:<{len(INDENT)}}", label_style="dim")
    for name, entries in info.example.items():
        for index, (key, value) in enumerate(entries.items()):
            yield Line(f"{key}  {value}", label=f"{'' if index else name:<{len(INDENT)}}", label_style="dim")
