"""What this machine has, and what it contributes to a result."""

import importlib.metadata
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ckptcompat.files.digests import digest
from ckptcompat.zoo.cache.fingerprints import fingerprint_of

# Native code reads these out of sight.
_VARIABLES = re.compile(
    r"(PY)?TORCH|ATEN_|CU(DA|BLAS|DNN)|NVIDIA_|NCCL_|GLOO_|HIP_|ROCR_|K?OMP_|MKL|ONEDNN_|DNNL_|OPENBLAS_"
    r"|(DY)?LD_|PYTHON(?!UNBUFFERED|IOENCODING)"
)
_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int:
    """In bytes. A container may have less than its host."""
    limits = [int(text) for text in map(_text, _CGROUP_LIMITS) if text.strip().isdecimal()]
    return min([psutil.virtual_memory().total, *limits])


def torch_release() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def own_code() -> str:
    """A checkout changes without changing its version."""
    package = Path(__file__).parents[2]
    return digest([fingerprint_of(f"file:{path}") for path in sorted(package.rglob("*.py"))])


def fingerprint() -> str:
    """Changes with Python, any installed package, ckptcompat, the processor or the GPUs."""
    package = Path(__file__).parents[2]
    folders = [Path(entry).absolute() for entry in sys.path]
    # A RECORD has the hash of every file, so it also tells two builds of one version apart.
    patterns = "*.dist-info/RECORD", "*.egg-info/PKG-INFO", "torch/version.py"
    files = [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
    files += sorted(package.glob("builtin_rules/**/*.toml"))
    processor = re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", _text("/proc/cpuinfo"))
    gpus = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return digest(
        [
            (sys.version, sys.platform, platform.machine(), sorted(set(processor))),
            (
                own_code(),
                list(map(str, folders)),
                [(str(path), fingerprint_of(f"file:{path}")) for path in files],
            ),
            sorted(item for item in os.environ.items() if _VARIABLES.match(item[0])),
            [re.findall(r"Model:.*", _text(path)) for path in gpus],
            _text("/proc/driver/nvidia/version"),
            sorted(path.name for name in ("nvidia*", "kfd", "dxg") for path in Path("/dev").glob(name)),
        ]
    )


def _text(path: str | Path) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""
