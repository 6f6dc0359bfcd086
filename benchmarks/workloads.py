"""What the benchmarks time, one process for each call. Each imports only what its own work needs."""

import os
import sys


def make(path: str, tensors: str, nbytes: str, kind: str) -> None:
    import torch

    rows = int(nbytes) // int(tensors) // 4 // 16
    noise = torch.randn(rows, 16)
    state = {}
    for index in range(int(tensors)):
        # A storage of its own over the same memory, so that a file may be larger than the machine's memory.
        weight = torch.from_numpy(noise.numpy())
        state[f"module.{index}.weight{'_v' * (kind == 'normed')}"] = weight
        if kind == "normed":
            state[f"module.{index}.weight_g"] = torch.ones(1, 16)
    torch.save(state, path, _use_new_zipfile_serialization=kind != "legacy")


def make_zero(path: str, tensors: str, nbytes: str, ranks: str) -> None:
    """A ZeRO-3 checkpoint of Adam, with two groups whose parameters alternate in the model."""
    import runpy
    from pathlib import Path

    import torch

    writer = runpy.run_path(str(Path(__file__).parents[1] / "fixtures" / "write_zero.py"))
    count = int(tensors)
    rows = int(nbytes) // (count - count // 4) // 4 // 1024
    noise = torch.randn(rows + 3 * count, 1024)
    groups: list[dict] = [{}, {}]
    for index in range(count):
        is_norm = index % 4 == 3
        views = (noise[start : start + rows] for start in range(3 * index, 3 * index + 3))
        values = (view[0] if is_norm else view for view in views)
        groups[is_norm][f"layers.{index}.weight"] = dict(
            zip(("master", *writer["MOMENTS"]), values, strict=True)
        )
    writer["write"](path, groups, 3, int(ranks), order=lambda name: int(name.split(".")[1]))


def with_torch(path: str) -> None:
    import torch

    state = torch.load(path, weights_only=True)
    torch.save({key.removeprefix("module."): value for key, value in state.items()}, "out/x.pth")
    os.sync()


def with_pt_safe_loader(path: str) -> None:
    from pt_loader import PtCheckpoint

    PtCheckpoint.load(path).export(format="safetensors", dir="out")
    os.sync()


def bare_copy(path: str) -> None:
    import shutil

    import typer  # noqa: F401

    shutil.copyfile(path, "out/x")
    os.sync()


def with_library(path: str) -> None:
    import ckptcompat

    ckptcompat.migrate(path, "out/x.pth")


def torch_load(path: str) -> None:
    import torch

    torch.load(path, weights_only=True)


def library_load(path: str) -> None:
    import ckptcompat

    ckptcompat.torch_load(path)


def model(_: str, dtype: str = "float32"):
    import torch

    options = {"bias": False, "device": "meta", "dtype": getattr(torch, dtype)}
    layers = (torch.nn.Linear(16, 1 << 18, **options) for _ in range(128))
    built = torch.nn.DataParallel(torch.nn.Sequential(*layers).to_empty(device="cpu"))
    for parameter in built.parameters():
        parameter.data.zero_()
    return built


def torch_into_model(path: str, *dtype: str) -> None:
    import torch

    model(path, *dtype).load_state_dict(torch.load(path, weights_only=True))


def library_into_model(path: str, *dtype: str) -> None:
    import warnings

    import ckptcompat

    warnings.simplefilter("ignore", ckptcompat.MigrationWarning)
    ckptcompat.load_state_dict(model(path, *dtype), path)


if __name__ == "__main__":
    {
        "make": make,
        "make-zero": make_zero,
        "torch": with_torch,
        "pt-safe-loader": with_pt_safe_loader,
        "copy": bare_copy,
        "library": with_library,
        "torch-load": torch_load,
        "library-load": library_load,
        "model": model,
        "torch-into-model": torch_into_model,
        "library-into-model": library_into_model,
    }[sys.argv[1]](*sys.argv[2:])
