import io
import json
import pickle
import shutil
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import ckptcompat
from ckptcompat.cli.app import app

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
MAIN = "0.3.1/train_adam_weight_norm_dim_none"


def jit():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch can no longer make TorchScript")
    return torch.jit


def fixture(name):
    return FIXTURES / f"{name}.pth"


def reference(name):
    return FIXTURES / f"{name}.npz"


def spec(factory):
    return f"{FIXTURES / 'models.py'}:{factory}"


def old_file(name=MAIN):
    return Path(shutil.copyfile(fixture(name), "old.pth"))


def saved(value, *, legacy=False, **options):
    """The bytes that stock torch writes."""
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=not legacy, **options)
    return buffer.getvalue()


def migrated(source, **options):
    """Migrate, and read the result with stock torch's safe loader."""
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    report = ckptcompat.migrate(source, "new.pth", overwrite=True, **options)
    return torch.load("new.pth", weights_only=True), report


def quietly(call, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptcompat.MigrationWarning)
        return call(*args, **options)


def grades(report):
    return {(change.rule, change.grade) for change in report.changes}


def zipped(index, storages=(), **records):
    """A zip checkpoint around a pickle that the test spells out."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        index = index if isinstance(index, bytes) else pickle.dumps(index, 2)
        records = {"data.pkl": index, "version": "3", **records}
        for name, data in (*records.items(), *((f"data/{key}", data) for key, data in enumerate(storages))):
            archive.writestr(f"archive/{name}", data)
    return buffer.getvalue()


def rezipped(data, edit=lambda name, record: record, compression=zipfile.ZIP_STORED):
    """A zip with each record passed through `edit`; None leaves the record out."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w", compression) as new:
        for name in old.namelist():
            if (record := edit(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, record)
    return buffer.getvalue()


def cli(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert "Traceback" not in result.stderr
    return result


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    document = json.loads(result.stdout)
    assert document["exit_code"] == result.exit_code
    return document


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.requires_grad == expected.requires_grad
        assert _bytes(actual) == _bytes(expected)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    else:
        assert actual == expected or (actual != actual and expected != expected)


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_computes_as_recorded(model, name):
    recorded = np.load(reference(name))
    x = torch.tensor(recorded["input"])
    output = model.eval()(x.requires_grad_(x.is_floating_point()))
    np.testing.assert_allclose(output.detach(), recorded["output"], atol=1e-5)
    if "input_grad" in recorded:
        np.testing.assert_allclose(torch.autograd.grad(output.sum(), x)[0], recorded["input_grad"], atol=1e-5)


def train_step(model, optimizer, x):
    def loss():
        optimizer.zero_grad()
        value = model.train()(x).pow(2).mean()
        value.backward()
        return value

    optimizer.step(loss)


def assert_resumes_as_recorded(model, optimizer, scheduler, name):
    recorded = np.load(reference(name))
    x = torch.tensor(recorded["input"])
    train_step(model, optimizer, x)
    np.testing.assert_allclose(model.eval()(x).detach(), recorded["output_after_step"], atol=1e-5)
    for rate in recorded["lr_after_step"] if scheduler else ():
        scheduler.step()
        np.testing.assert_allclose(optimizer.param_groups[0]["lr"], rate, rtol=1e-6)
