"""Members of an Enum, which become their values.

A member is saved as a call of its class with its value, and nothing else marks it. So only a known class
proves one. Any other is a guess, which is made only where the value is all the data that the call has.
"""

import re
import sys
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.tree import TreePath
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import Call, Global

_KNOWN = re.compile(
    r"transformers\.(trainer_utils\.(\w+Strategy|SchedulerType|\w+Option)|training_args\.OptimizerNames)"
    r"|accelerate\.utils\.dataclasses\.DistributedType|peft\.utils\.\w+\.(Peft|Task)Type"
    r"|torchvision\.transforms\.functional\.InterpolationMode|http\.HTTP(Status|Method)|signal\.Signals"
    r"|re\.RegexFlag"
)
# By convention a class, and no exception, which is saved in the same way.
_CLASS = re.compile(r".*\._*[A-Z]\w*(?<!Error)(?<!Exception)(?<!Warning)")


def may_be_enum(name: str) -> bool:
    return bool(_CLASS.fullmatch(name)) and name.partition(".")[0] not in sys.stdlib_module_names


def build(reader: ReadContext, call: Call, path: TreePath) -> Any:
    """The value of a member, or None if the record is something else."""
    match call:
        case Call(Global(name), (value,), is_instance=False, kwargs=None, state=None, items=[], entries=[]):
            parts = value if isinstance(value, tuple) else (value,)
        case _:
            return None
    reader.spend(len(parts) // 2)
    # A truth value is an option of some other class, such as a lazy parameter's `requires_grad`.
    if isinstance(value, bool) or not (parts and all(isinstance(part, str | int | float) for part in parts)):
        return None
    if _KNOWN.fullmatch(name):
        message = f"turned a member of the Enum {name} into its value"
    elif may_be_enum(name):
        message = f"took {name} for an Enum, which the file cannot prove, and kept its value"
    else:
        return None
    # A new tuple, since the same one may stand for itself elsewhere.
    plain = tuple(reader.convert_items(value, path)) if parts is value else reader.convert(value, path)
    reader.note(conversions.PLAIN, message, path)
    return plain
