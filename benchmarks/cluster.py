"""Times joining a ZeRO-3 checkpoint, beside `cp` of the result and DeepSpeed's own zero_to_fp32.

    python benchmarks/cluster.py [ROW ...] [--folder DIR] [--runs N]

zero_to_fp32 takes part if DeepSpeed is installed, and its result must then equal ours. The row `ten-times`
needs 55 GB of disk, and the others 12 GB.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

from migrate import COMMAND, GIB, WORK, Command, Row, copy, main, ours

RESULT = "out/x.safetensors"


def zero(name: str, nbytes: int, ranks: int, tensors: int = 256) -> dict[str, Command]:
    return {
        name: (*WORK, "make-zero", name, str(tensors), str(nbytes), str(ranks)),
        f"{name}.safetensors": ours(name, f"{name}.safetensors"),
    }


def with_few_files(command: Command) -> Command:
    return "sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *command


def zero_to_fp32(source: str) -> dict[str, Command]:
    if not (spec := importlib.util.find_spec("deepspeed")):
        return {}
    script = Path(spec.origin).parent / "utils" / "zero_to_fp32.py"
    options = "--safe_serialization", "--max_shard_size", "100GB"
    command = sys.executable, "-P", str(script), source, "out", *options  # A types.py lies beside the script.
    return {"zero_to_fp32": ("sh", "-c", '"$@" 2>/dev/null && sync out/*', "sh", *command)}


def require_same_result() -> None:
    for command in zero_to_fp32("usual").values():
        subprocess.run(command, check=True, capture_output=True)
        subprocess.run([COMMAND, "diff", "out/model.safetensors", "usual.safetensors"], check=True)


ROWS = {
    "usual": Row(
        zero("usual", GIB, 8),
        {
            "cp and sync": copy("usual.safetensors"),
            "to safetensors": ours("usual", RESULT),
            **zero_to_fp32("usual"),
        },
        require_same_result,
    ),
    "others": Row(
        zero("usual", GIB, 8),
        {
            "with --dtype bfloat16": ours("usual", RESULT, "--dtype", "bfloat16"),
            "to .pth, with the moments": ours("usual"),
        },
    ),
    "ranks": Row(
        {key: command for n in (8, 64, 256) for key, command in zero(f"ranks-{n}", GIB, n).items()},
        {f"{n} ranks": with_few_files(ours(f"ranks-{n}", RESULT)) for n in (8, 64, 256)},
    ),
    "pieces": Row(
        zero("pieces", GIB, 512, tensors=723),
        {"512 ranks, 723 tensors": with_few_files(ours("pieces", RESULT))},
    ),
    "ten-times": Row(
        zero("ten-times", 10 * GIB, 8),
        {"cp and sync": copy("ten-times.safetensors"), "to safetensors": ours("ten-times", RESULT)},
    ),
}

if __name__ == "__main__":
    main(ROWS, ["ten-times"], __doc__)
