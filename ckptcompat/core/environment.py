"""How `run` reaches the interpreters that a program starts, and not those that ckptcompat starts."""

import os

# The start-up file of `run` spells it too, since that cannot import us.
RUN_VARIABLE = "CKPTCOMPAT_RUN"


def outside_run() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != RUN_VARIABLE}
