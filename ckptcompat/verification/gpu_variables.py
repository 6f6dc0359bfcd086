"""The environment variables that decide which GPUs a process sees, and how they compute."""

import os

Environment = dict[str, str]

# On ROCm the first overrides the second.
VISIBILITY = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
# NVIDIA's libraries obey this whatever the model's code sets. TF32 rounds by as much as replicas may differ.
FULL_PRECISION = {"NVIDIA_TF32_OVERRIDE": "0"}


def gpu_names(found: int) -> list[str]:
    """What the driver calls each GPU that this process sees: a number or a UUID."""
    listed = [name.strip() for name in os.environ.get(_variable(), "").split(",") if name.strip()]
    return listed[:found] if len(listed) >= found else list(map(str, range(found)))


def showing(names: list[str]) -> Environment:
    """The environment of a process that is to see these GPUs only."""
    return {_variable(): ",".join(names) or "-1"}  # Windows drops an empty value.


def _variable() -> str:
    return VISIBILITY[0] if VISIBILITY[0] in os.environ else VISIBILITY[1]
