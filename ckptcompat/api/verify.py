"""`verify`: loads a checkpoint into a freshly built model, and runs it."""

from ckptcompat.api.signatures import public
from ckptcompat.core.reports import VerificationReport
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.runner import run_verification


@public(VerifyCall)
def verify(call: VerifyCall) -> VerificationReport:
    """Build a model, load `source` into it after migrating in memory, and run it alone and on replicas.

    `factory` is `package.module:factory`, `file.py:factory` or a callable that returns a new model; it is
    given `model_args`. `inputs` is a list of positional arguments or a mapping of keyword arguments, each
    a value or a shape such as `"5x3x8x8:float32"`; or a file or function that gives them. `reference` is
    an `.npz` with an input and what the original computed from it. `loss` turns the output into a number.

    A model that does not fit, does not match, hangs or crashes is a verdict, not an exception. Exceptions
    are for wrong arguments and unreadable files. The model runs in other processes, so the caller's
    objects, random state and torch stay as they were.
    """
    return run_verification(call)
