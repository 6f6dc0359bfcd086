from typing import Any

class RecorderError(Exception):
    facts: dict[str, Any]
