from typing import Any

class Original:
    job: dict[str, Any]
    arrays: dict[str, Any]
    def __init__(self, job: dict[str, Any], arrays: dict[str, Any]) -> None: ...

def reseed(seed: int) -> None: ...
