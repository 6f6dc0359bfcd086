"""Small checkpoints of every kind, written by stock torch. They also seed the fuzzers."""

import argparse
import collections
import io
import pathlib
import tarfile
import warnings
import zipfile

import numpy as np
import torch
from torch import nn

from tests.support.helpers import jit


def named(report, rule):
    """The places at which a report says that a step changed something."""
    return {key for change in report.changes if change.rule == rule for key in change.keys}


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Sequential(nn.Linear(3, 1, bias=False)))


def trained(optimizer_class=torch.optim.Adam):
    """A model, its optimizer and a scheduler, after one step."""
    model = network()
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    model(torch.randn(4, 2)).pow(2).sum().backward()
    optimizer.step()
    scheduler.step()
    return model, optimizer, scheduler


def special_tensors():
    matrix = torch.tensor([[0.0, 1.5, 0, 0], [2, 0, 0, -3]])
    scales, zero_points = torch.tensor([0.1, 0.2]), torch.tensor([1, 2])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some are in beta, and some deprecated.
        return {
            "coo": matrix.to_sparse(),
            "uncoalesced": torch.sparse_coo_tensor([[0, 0]], [[1.0, 2], [3, 4]], (3, 2)),
            "csr": matrix.to_sparse_csr(),
            "csc": matrix.to_sparse_csc(),
            "bsr": matrix.to_sparse_bsr((1, 2)),
            "bsc": matrix.to_sparse_bsc((2, 2)),
            "per_tensor": torch.quantize_per_tensor(matrix, 0.1, 3, torch.quint8),
            "transposed": torch.quantize_per_tensor(matrix, 0.1, -3, torch.qint32).t(),
            "packed": torch.quantize_per_tensor(matrix, 0.5, 7, torch.quint4x2),
            "per_channel": torch.quantize_per_channel(matrix, scales, zero_points, 0, torch.qint8),
            "float_qparams": torch.quantize_per_channel(matrix, scales, zero_points.float(), 0, torch.quint8),
        }


def values():
    """One of each kind of thing that people save."""
    model, optimizer, scheduler = trained()
    base = torch.arange(6.0)
    yield nn.DataParallel(model).state_dict()
    yield nn.Sequential(nn.Linear(1, 1))
    yield {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    yield {"scheduler": scheduler}
    yield {"a": base, "tied": base, "view": base.view(2, 3).t(), "empty": torch.ones(0, 2)}
    yield [torch.ones(2, dtype=torch.complex64).conj(), torch.ones(2, device="meta"), nn.Parameter(base)]
    yield [torch.float16, torch.device("cuda", 1), torch.Size([2]), torch.strided, torch.__version__]
    yield [np.float32(1), np.arange(4).reshape(2, 2).T, np.array(["ab"]), np.array([None, 1])]
    yield [argparse.Namespace(a=1), pathlib.PurePosixPath("a/b"), range(3), {1}, b"\xff", bytearray(b"a"), 1j]
    yield [collections.Counter("aab"), collections.deque([1]), collections.defaultdict(list, {(1, "a"): [2]})]
    yield from ({name: tensor} for name, tensor in special_tensors().items())


def scripted(module):
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        jit().save(module if isinstance(module, torch.jit.ScriptModule) else torch.jit.script(module), buffer)
    return buffer.getvalue()


def tarred(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def archived(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def early_torchscript():
    """The records of the layout that PyTorch 1.1 writes, for a layer with a parameter and a buffer."""
    model = """{"mainModule": {"name": "m", "submodules": [{"name": "layer",
        "parameters": [{"isBuffer": false, "tensorId": "0", "name": "weight"}],
        "attributes": [{"type": "Tensor", "name": "mean", "id": "0"}]}]},
        "tensors": [
        {"dims": ["2", "1"], "offset": "1", "strides": ["1", "1"], "dataType": "FLOAT",
         "data": {"key": "tensors/0"}, "device": "cpu"},
        {"offset": "0", "dataType": "INT64", "data": {"key": "tensors/1"}, "device": "cpu"}]}"""
    return {
        "m/version": b"1\n",
        "m/tensors/0": np.float32([1, 2, 3]).tobytes(),
        "m/tensors/1": np.int64(7).tobytes(),
        "m/attributes.pkl": b"\x80\x02](c__main__\nTensorID\nq\x00)\x81K\x01be.",
        "m/model.json": model.encode(),
    }


def numpy_file(save, *values, **named):
    save(file := io.BytesIO(), *values, **named)
    return file.getvalue()


def numpy_archive():
    columns = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    return numpy_file(np.savez_compressed, w=columns, names=np.array(["a", "bc"]), more={"b": np.ones(2)})
