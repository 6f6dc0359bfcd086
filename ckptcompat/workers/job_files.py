"""A job is a folder. The caller writes the call into it, and reads what the process leaves there."""

CALL, STARTED, PROGRESS, RESULT, STATUS, OUTPUT, STACK = (
    "call",
    "started",
    "progress",
    "result",
    "status",
    "output",
    "stack",
)
