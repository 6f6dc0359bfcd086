"""How a failure gets back to the caller."""

import os
import sys
import traceback


class RecorderError(Exception):
    """A failure to report to the caller. Its arguments are its kind, its cause and the next step."""

    def __init__(self, *args, **facts):
        super(RecorderError, self).__init__(*args)
        self.facts = facts


def described(error):
    text = " ".join("".join(traceback.format_exception_only(type(error), error)).split())[:400]
    return text.decode("utf-8", "replace").encode("utf-8") if str is bytes else text


def attempt(kind, doing, next_step, function, *args):
    """Call `function`, and turn what it raises into a `RecorderError` with the user's line."""
    try:
        return function(*args)
    except RecorderError:
        raise
    except (Exception, SystemExit) as error:
        modules = sys.modules[__name__], sys.modules["torch"]
        foreign = tuple(os.path.dirname(module.__file__) + os.sep for module in modules)
        frames = [f for f in traceback.extract_tb(sys.exc_info()[2]) if not f[0].startswith(foreign + ("<",))]
        place = " at %s:%d" % (frames[-1][0], frames[-1][1]) if frames else ""
        raise RecorderError(kind, "%s raised %s%s" % (doing, described(error), place), next_step)
