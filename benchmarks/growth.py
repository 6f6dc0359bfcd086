"""Times awkward shapes of checkpoint at 1 and 10 times their size. Linear work has a ratio near 10.

    python benchmarks/growth.py [SHAPE ...] [--scale X] [--runs N]

A figure is the least CPU time of the runs. All run in this process, so that no start-up hides the growth.
"""

import argparse
import gc
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ckptcompat

SOURCE = "in.pth"
Weights = dict[str, torch.Tensor]


def model_like(weights: Weights, dtype: torch.dtype = torch.float32) -> nn.Module:
    layers = {
        key.removesuffix(".w"): nn.ParameterDict({"w": torch.zeros_like(value, dtype=dtype)})
        for key, value in weights.items()
    }
    return nn.ModuleDict(layers)


def named(tensors: Any) -> Weights:
    return {f"l{index}.w": tensor for index, tensor in enumerate(tensors)}


def stepped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def flat(count: int) -> tuple[Any, Weights]:
    *views, rest = torch.randn(count + 1, 50_000)
    return {"model": (weights := named(views)), "rest": [rest]}, weights


def columns(count: int) -> tuple[Any, Weights]:
    return {"model": (weights := named(torch.randn(20_000, count).unbind(1)))}, weights


def transposes(count: int) -> tuple[Any, Weights]:
    return {"model": (weights := named(torch.randn(count, 200, 250).transpose(1, 2)))}, weights


def channels_last(count: int) -> tuple[Any, Weights]:
    return {"model": (weights := named(torch.randn(count, 64, 3, 3, 64).permute(0, 1, 4, 2, 3)))}, weights


def history(entry: Callable[[int], dict[str, Any]], count: int) -> tuple[Any, Weights]:
    weights = named(torch.zeros(2) for _ in range(count // 5))
    model = model_like(weights)
    optimizer = stepped(torch.optim.Adam(model.parameters()))
    entries = [entry(step) for step in range(count)]
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": entries}, weights


def groups(count: int) -> tuple[Any, Weights]:
    model = nn.DataParallel(model_like(weights := named(torch.zeros(2) for _ in range(count))))
    optimizer = stepped(torch.optim.SGD([{"params": [p]} for p in model.parameters()], momentum=0.9))
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, weights


def migrate(output: str = "out.pth", **options: Any) -> Callable[[], object]:
    return partial(ckptcompat.migrate, SOURCE, output, overwrite=True, **options)


def resume(model: nn.Module) -> Callable[[], object]:
    return partial(ckptcompat.load_state_dict, model, SOURCE, optimizer=torch.optim.Adam(model.parameters()))


# Each makes its call ready, so that building a model is not timed.
WORK: dict[str, Callable[[Weights], Callable[[], object]]] = {
    "into a model": lambda w: partial(ckptcompat.load_state_dict, model_like(w), SOURCE),
    "into a half model": lambda w: partial(ckptcompat.load_state_dict, model_like(w, torch.half), SOURCE),
    "cast": lambda _: migrate(dtype="float16"),
    "extract": lambda _: migrate(extract=True),
    "safetensors": lambda _: migrate("out.safetensors"),
    "cast to safetensors": lambda _: migrate("out.safetensors", dtype="float16"),
    "diff": lambda _: partial(ckptcompat.diff, SOURCE, SOURCE),
    "resume": lambda w: resume(model_like(w)),
    "load": lambda _: partial(ckptcompat.load, SOURCE),
    "load for a model": lambda w: partial(ckptcompat.load, SOURCE, model=model_like(w)),
    "migrate": lambda _: migrate(),
    "migrate for a model": lambda w: migrate(model=model_like(w)),
    "load for a reversed model": lambda w: partial(
        ckptcompat.load, SOURCE, model=model_like(dict(reversed(w.items())))
    ),
}
ON_VIEWS = tuple(WORK)[:7]
ON_HISTORY = "into a model", *tuple(WORK)[7:12]


@dataclass(frozen=True)
class Shape:
    # Gives the checkpoint and its weights, for a number of views, entries or groups.
    make: Callable[[int], tuple[Any, Weights]]
    count: int
    work: tuple[str, ...]
    is_compressed: bool = False


SHAPES = {
    "flat": Shape(flat, 50, ON_VIEWS),
    "compressed-flat": Shape(flat, 10, ("into a half model", "safetensors"), is_compressed=True),
    "columns": Shape(columns, 50, ON_VIEWS),
    "transposes": Shape(transposes, 25, ON_VIEWS),
    "channels-last": Shape(channels_last, 25, ON_VIEWS),
    "history": Shape(partial(history, lambda i: {"step": i, "loss": 0.1}), 500, ON_HISTORY),
    "tensor-history": Shape(partial(history, lambda i: {"step": i, "loss": torch.ones(())}), 200, ON_HISTORY),
    "groups": Shape(groups, 200, ("migrate", "migrate for a model", "load for a reversed model")),
}


def compress(path: str) -> None:
    with zipfile.ZipFile(path) as old, zipfile.ZipFile("packed", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), compresslevel=1)
    Path("packed").replace(path)


def cpu_seconds(call: Callable[[], object]) -> float:
    gc.collect()
    gc.freeze()  # One pass over torch's own objects takes longer than the smaller workloads.
    start = time.process_time()
    call()
    seconds = time.process_time() - start
    gc.unfreeze()
    return seconds


def measure(shape: Shape, count: int, runs: int) -> list[float]:
    checkpoint, weights = shape.make(count)
    torch.save(checkpoint, SOURCE)
    if shape.is_compressed:
        compress(SOURCE)
    return [min(cpu_seconds(WORK[name](weights)) for _ in range(runs)) for name in shape.work]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies both sizes")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.shapes) - SHAPES.keys():
        parser.error(f"unknown shape: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore", ckptcompat.MigrationWarning)
    torch.set_num_threads(1)  # Idle threads spin, which counts as CPU time.
    print("| Shape | Work | Size 1 | Size 10 | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in options.shapes or SHAPES:
            shape = SHAPES[name]
            count = max(5, round(shape.count * options.scale))
            measure(shape, 5, 1)  # So that imports and the parsing of rules are done.
            small, large = (measure(shape, size, options.runs) for size in (count, 10 * count))
            for work, one, ten in zip(shape.work, small, large, strict=True):
                print(f"| {name} | {work} | {one:.3f} s | {ten:.3f} s | {ten / one:.1f} |", flush=True)


if __name__ == "__main__":
    main()
