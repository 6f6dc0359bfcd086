"""Writes reference/rules.md from the rule files. A test fails while that page is out of date."""

from pathlib import Path

import ckptcompat

PAGE = Path(__file__).parent / "reference/rules.md"


def since(rule: ckptcompat.RuleInfo) -> str:
    return f"{rule.library} {rule.release}" if rule.release else ""


def page() -> str:
    rules = [rule for rule in ckptcompat.rules() if rule.optional]
    lines = [
        "# Rule reference",
        "",
        "`make docs` writes this page from `rules/`.",
        "`ckptcompat rules ID` adds an example. Rules of the grade undecided are advice, and change nothing.",
        "",
        "| Id | Since | Grade | Change |",
        "|---|---|---|---|",
        *(f"| [`{r.id}`](#{r.id}) | {since(r)} | {r.grade} | {r.title} |" for r in rules),
    ]
    for rule in rules:
        lines += [
            "",
            f"## {rule.id}",
            "",
            f"{rule.title}.",
            "",
            rule.explanation,
            "",
            f"Source: {rule.source}.",
        ]
    return "\n".join(lines).replace("*", "\\*") + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
