"""The options that several commands share."""

from typing import Annotated

import typer

MODEL_HELP = "The target model: package.module:factory or path/to/file.py:factory."

Select = Annotated[
    str | None, typer.Option(metavar="KEY", help="The dotted path of the state dict, if several fit.")
]
Apply = Annotated[
    list[str] | None, typer.Option(metavar="RULE[:LAYER]", help="Apply a rule that would be left undecided.")
]
SkipRule = Annotated[list[str] | None, typer.Option("--skip-rule", metavar="RULE", help="Turn a rule off.")]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rules", metavar="FILE", help="A rule file of your own, or a folder of them."),
]
Renames = Annotated[
    list[str] | None, typer.Option("--rename", metavar="OLD=NEW", help="Rename a key or a layer of the file.")
]
Drop = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Leave out these keys of the file.")]
AllowMissing = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Let these keys of the model stay as they were built."),
]
All = Annotated[bool, typer.Option("--all", help="List every entry, without grouping.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
