"""Reads `job.json` in a folder, and leaves `result.json` there."""

import json
import os

from .failures import RecorderError, described


def main(folder, *more):
    with open(os.path.join(folder, "job.json")) as file:
        job = _native(json.load(file))
    try:
        result = _record(job, folder, more)
    except RecorderError as error:
        result = dict(error.facts, error=error.args)
    with open(os.path.join(folder, "result.json"), "w") as file:
        json.dump(result, file)


def _record(job, folder, more):
    try:
        from .running import record
    except Exception as error:
        cause = "the old interpreter cannot import torch and NumPy: " + described(error)
        raise RecorderError("usage", cause, "Name the interpreter of the old environment.")
    return record(job, folder, *more)


def _native(value):
    """Turn the `unicode` of Python 2's json into the `str` that models and old releases expect."""
    if isinstance(value, dict):
        return {_native(key): _native(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_native(item) for item in value]
    return value.encode("utf-8") if str is bytes and hasattr(value, "encode") else value
