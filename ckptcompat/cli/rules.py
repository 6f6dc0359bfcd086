"""The command `rules`."""

from typing import Annotated

import typer

import ckptcompat
from ckptcompat.cli import views
from ckptcompat.cli.options import Json, Rules
from ckptcompat.cli.output import Output


def rules(
    rule_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The rule to explain.")] = None,
    files: Rules = None,
    as_json: Json = False,
) -> None:
    """List the rules, or explain one."""
    output = Output("rules", as_json)
    with output.working("Reading the rules"):
        found = ckptcompat.rules(rule_id, rules=files or ())
    lines = views.rule_list(found) if rule_id is None else views.rule(found[0])
    output.finish({"rules": [info.to_dict() for info in found]}, lines, 0)
