"""Lines of a report, which print with colour and wrapping on a terminal and as plain text elsewhere."""

from collections.abc import Iterable
from typing import NamedTuple, TextIO

from ckptcompat.core.text import printable


class Line(NamedTuple):
    """`text`, after a `label` of fixed width. Wrapped text hangs under its own first column."""

    text: str = ""
    style: str = ""
    label: str = ""
    label_style: str = ""


def show(lines: Iterable[Line], stream: TextIO) -> None:
    if not stream.isatty():
        text = "".join(printable(line.label + line.text).rstrip() + "\n" for line in lines)
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return

    # Importing rich takes as long as migrating a small file, so a pipe does without it.
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream)
    for line in lines:
        width = max(console.width - len(line.label), 20)
        for index, row in enumerate(
            Text(printable(line.text), line.style).wrap(console, width, overflow="fold")
        ):
            row.rstrip()
            label = Text(" " * len(line.label)) if index else Text(printable(line.label), line.label_style)
            console.print(Text.assemble(label, row), soft_wrap=True)
