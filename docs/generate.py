"""Rewrite the generated sections of the docs from the code. `make docs` runs it.

`SECTIONS[NAME]` writes what lies between `<!-- generated: NAME [ARGUMENT] -->` and `<!-- end -->`.
Nothing is taken from `--help` or from the `repr` of a type, which vary with the terminal, typer and Python.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

import typer.main

import ckptcompat
from ckptcompat.cli.app import app
from ckptcompat.models.layers.classes import MOVES
from ckptcompat.models.layers.history import HISTORY
from ckptcompat.zoo.manifest.entries import Entry

DOCS = Path(__file__).resolve().parent
SECTION = re.compile(r"(<!-- generated: (\w+) ?(\S*) -->\n).*?(<!-- end -->)", re.DOTALL)
WIDTH = 110


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    titles = list(header)
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def prose(text: str) -> str:
    """Keep Markdown from reading plain text as emphasis."""
    return text.replace("*", "\\*")


def shown_default(value: object) -> str:
    """A sentence for a default that says more than "off" or "none"."""
    if isinstance(value, str):
        return f" Default: `{value}`."
    if type(value) in (int, float) and value:
        return f" Default: {value:g}."
    return ""


def command(name: str) -> str:
    """The usage and the options of one command, with the library's keyword for each option."""
    found = typer.main.get_command(app).commands[name]
    keywords = inspect.signature(getattr(ckptcompat, "check_zoo" if name == "zoo" else name)).parameters
    usage, rows = ["ckptcompat", name], []
    for parameter in found.params:
        if parameter.name == "as_json":  # Every command has it, so the page describes it once.
            continue
        if parameter.param_type_name == "argument":
            usage.append(parameter.metavar)
            rows.append((f"`{parameter.metavar}`", "", prose(parameter.help)))
            continue
        flags = ", ".join(sorted((*parameter.opts, *parameter.secondary_opts), key=len))
        spelled = f"{flags} {parameter.metavar or ''}".strip()
        if parameter.required:
            usage.append(f"{flags.partition(',')[0]} {parameter.metavar}")
        keyword = "factory" if parameter.name == "model" and "factory" in keywords else parameter.name
        if keyword not in keywords:
            in_python = ""
        elif parameter.secondary_opts:
            in_python = f"`{keyword}=False`"
        else:
            in_python = f"`{keyword}`"
        meaning = prose(parameter.help) + shown_default(parameter.default)
        rows.append((f"`{spelled}`", in_python, meaning + (" Repeatable." if parameter.multiple else "")))
    usage.insert(
        len(usage) if found.context_settings.get("allow_interspersed_args", True) else 2, "[OPTIONS]"
    )
    options = table(("Option", "In Python", "Meaning"), rows)
    return f"{prose(inspect.cleandoc(found.help))}\n\n    {' '.join(usage)}\n\n{options}"


def exported(wanted) -> dict[str, object]:
    members = {name: getattr(ckptcompat, name) for name in ckptcompat.__all__}
    return {name: member for name, member in members.items() if wanted(member)}


def split_docstring(member: object) -> tuple[str, dict[str, str]]:
    """The text of a docstring, and the help of each option that it lists."""
    text, _, options = inspect.getdoc(member).partition("\n\nOptions:\n")
    return text, dict(line.strip().split(": ", 1) for line in options.splitlines())


def function(name: str) -> str:
    member = getattr(ckptcompat, name)
    signature = inspect.signature(member)
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    text = f"{name}{inspect.Signature(untyped)}".replace("'", '"')
    returned = signature.return_annotation
    if dataclasses.is_dataclass(returned):
        text += f" -> {returned.__name__}"
    wrapped = textwrap.fill(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{wrapped}\n```\n\n{split_docstring(member)[0]}"


def keywords() -> str:
    """The keywords that the command line's tables do not describe, with the functions that take them."""
    commands = typer.main.get_command(app).commands.values()
    described = {(parameter.name, parameter.help) for found in commands for parameter in found.params}
    takers: dict[tuple[str, str], list[str]] = {}
    for name, member in exported(inspect.isfunction).items():
        for keyword, meaning in split_docstring(member)[1].items():
            if (keyword, meaning) not in described:
                takers.setdefault((keyword, meaning), []).append(name)
    rows = [
        (f"`{keyword}`", prose(meaning), ", ".join(names)) for (keyword, meaning), names in takers.items()
    ]
    return table(("Keyword", "Meaning", "Taken by"), sorted(rows))


def attributes(report: type) -> Iterator[str]:
    """Each public field and property as its source declares it, a field with the comment above it."""
    source = inspect.getsource(report)
    lines = source.splitlines()
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            name, annotation = node.target.id, node.annotation
            above = (line.strip() for line in reversed(lines[: node.lineno - 1]))
            comment = list(takewhile(lambda line: line.startswith("# "), above))
            remark = " ".join(line.removeprefix("# ") for line in reversed(comment))
        elif isinstance(node, ast.FunctionDef) and isinstance(vars(report)[node.name], property):
            name, annotation = node.name, node.returns
            remark = "" if name in report._derived else "Not in to_dict()."
        else:
            continue
        if not name.startswith("_"):
            yield f"{name}: {ast.get_source_segment(source, annotation)}" + (
                f"  # {remark}" if remark else ""
            )


def reports() -> str:
    blocks = []
    members = exported(dataclasses.is_dataclass)
    for name in sorted(members, key=lambda name: (not name.endswith("Report"), name)):
        # From the source, since `dataclass` makes up a docstring for a class without one.
        docstring = ast.get_docstring(ast.parse(inspect.getsource(members[name])).body[0])
        summary = "  # " + " ".join(docstring.partition("\n\n")[0].split()) if docstring else ""
        blocks.append("\n    ".join([f"{name}{summary}", *attributes(members[name])]))
    return "```text\n" + "\n\n".join(blocks) + "\n```"


def manifest() -> str:
    """The keys of the manifest alone come first, then those that are options of `verify`."""
    of_verify = inspect.signature(ckptcompat.verify).parameters.keys() - {"factory"}
    keys = sorted(Entry.declared().items(), key=lambda item: item[0] in of_verify)
    rows = [(f"`{name}`", prose(key.help) + shown_default(key.default)) for name, key in keys]
    return table(("Key", "Meaning"), rows)


def rules() -> str:
    optional = [rule for rule in ckptcompat.rules() if rule.optional]
    rows = [
        (
            f"[`{rule.id}`](#{rule.id.replace('/', '')})",
            f"{rule.library} {rule.release}" if rule.release else "",
            rule.grade,
            prose(rule.title),
        )
        for rule in optional
    ]
    entries = [
        prose(f"### {rule.id}\n\n{rule.title}.\n\n{rule.explanation}\n\nSource: {rule.source}.")
        for rule in optional
    ]
    return "\n\n".join([table(("Id", "Since", "Grade", "Change"), rows), *entries])


def steps() -> str:
    rows = [
        (f"`{step.id}`", step.grade, prose(step.title)) for step in ckptcompat.rules() if not step.optional
    ]
    return table(("Id", "Grade", "Change"), rows)


def layer_history() -> str:
    rows = [
        (
            step.release,
            f"`{step.id}`",
            ", ".join(cls.__name__.lstrip("_") for cls in step.classes),
            step.summary,
        )
        for step in HISTORY
    ]
    return table(("Before", "Id", "Layers and their subclasses", "What they get"), rows)


def layer_moves() -> str:
    return table(
        ("Before", "Name in the file", "Today"), ((r, f"`{old}`", f"`{new}`") for r, old, new in MOVES)
    )


def include(path: str) -> str:
    """A Python file of the repository, whole."""
    return f"```python\n# {path}\n{(DOCS.parent / path).read_text(encoding='utf-8')}```"


SECTIONS = {
    section.__name__: section
    for section in (
        command,
        function,
        keywords,
        reports,
        manifest,
        rules,
        steps,
        include,
        layer_history,
        layer_moves,
    )
}


def regenerated(text: str) -> str:
    def fill(found: re.Match[str]) -> str:
        start, name, argument, end = found.groups()
        return f"{start}\n{SECTIONS[name](*argument.split())}\n\n{end}"

    return SECTION.sub(fill, text)


def main() -> None:
    for page in sorted(DOCS.rglob("*.md")):
        old = page.read_text(encoding="utf-8")
        if (new := regenerated(old)) != old:
            page.write_text(new, encoding="utf-8", newline="\n")
            print(f"Wrote {page.relative_to(DOCS.parent)}")


if __name__ == "__main__":
    main()
