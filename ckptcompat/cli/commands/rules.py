"""The command `rules`."""

from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli.commands.splicing import command
from ckptcompat.cli.console import Console
from ckptcompat.cli.views import rule_views
from ckptcompat.core.options.groups import OwnRules


@command(OwnRules)
def rules(
    console: Console,
    rule_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The rule to explain.")] = None,
    **keywords: Any,
) -> None:
    """List the rules, or explain one."""
    with console.working("Reading the rules"):
        found = ckptcompat.rules(rule_id, **keywords)
    lines = rule_views.rule_list(found) if rule_id is None else rule_views.rule(found[0])
    console.finish({"rules": [info.to_dict() for info in found]}, lines, 0)
