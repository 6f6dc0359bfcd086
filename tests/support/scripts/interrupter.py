"""Runs one command line again and again, and signals it at each of its file operations in turn.

    python interrupter.py SIGNAL TEMPLATE ARGUMENT...

Run N works in a copy of the folder TEMPLATE that is called runs/N. The last run is not interrupted.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress
from itertools import count

import numpy  # noqa: F401

import ckptcompat.cli.app
from ckptcompat.cli import main

EVENTS = {"open", "os.chmod", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "fcntl.flock"}


def run(number, step, arguments):
    def strike(event, details):
        nonlocal step
        is_code = str(details[0] if details else "").endswith((".py", ".pyc", ".so", ".toml"))
        if event in EVENTS and not is_code:
            step -= 1
            if step == -1:
                open("../struck", "w").close()  # noqa: PTH123
                os.kill(os.getpid(), number)

    sys.addaudithook(strike)
    sys.argv[1:] = arguments
    main()


if __name__ == "__main__":
    name, template, *arguments = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    ckptcompat.rules()  # What every run needs is loaded once, before the forks.
    with suppress(SystemExit):
        ckptcompat.cli.app.app(["--version"])
    for step in count():
        folder = shutil.copytree(template, f"runs/{step}")
        if not os.fork():
            os.chdir(folder)
            run(getattr(signal, name), step, arguments)
        os.wait()
        try:
            os.unlink("runs/struck")  # noqa: PTH108
        except FileNotFoundError:
            break
