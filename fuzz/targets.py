"""Each target turns a fuzzer's bytes into a checkpoint in an empty folder, and has its own first inputs."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import re
import shutil
import tarfile
import zipfile
import zlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import bait
import dill
import torch
from safetensors.torch import save as as_safetensors
from torch.distributed import checkpoint as dcp
from torch.package import PackageExporter

import ckptcompat

from tests.support import cluster, samples
from tests.support.helpers import FIXTURES, saved

# Offsets and checksums stop most mutations of an archive, so an input may list the members instead.
SEPARATOR = b"\n--member--\n"


def listed(members):
    return b"".join(SEPARATOR + name.encode() + b"\n" + data for name, data in members.items())


def members_of(data):
    pairs = (part.partition(b"\n") for part in data.split(SEPARATOR)[1:])
    return {name[:90].decode("latin-1"): content for name, _, content in pairs}


def as_file(data, folder):
    (folder / "input").write_bytes(data)
    return folder / "input"


def fixtures(signature):
    contents = (path.read_bytes() for path in sorted(FIXTURES.glob("*/*.pth")))
    return [data for data in contents if re.match(signature, data, re.DOTALL)]


def written_by_libraries(*patterns):
    return [
        path.read_bytes() for pattern in patterns for path in sorted(FIXTURES.glob(f"libraries/{pattern}"))
    ]


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def write_files(files, folder):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


class Pickles:
    place = staticmethod(as_file)

    def seeds(self):
        for value in samples.values():
            yield from (pickle.dumps(value, protocol) for protocol in (0, 2, 5))
        yield dill.dumps({"f": lambda x: x, "cls": type("Local", (), {})(), "array": samples.np.ones(2)})
        yield from written_by_libraries("*.pkl", "plain.joblib")
        yield samples.numpy_file(samples.np.save, {"a.w": samples.np.ones(2), "b": {"c": 1}})
        for data in written_by_libraries("configs.pt", "interpolations.pt"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                yield archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))


class Streams:
    """The legacy stream, the tar container, other tars and compression."""

    def place(self, data, folder):
        return as_file(samples.tarred(members_of(data)) if data.startswith(SEPARATOR) else data, folder)

    def seeds(self):
        yield from (saved(value, legacy=True) for value in samples.values())
        yield from fixtures(rb"\x80")
        small = saved({"w": torch.ones(2)}, legacy=True, pickle_protocol=1)
        yield from (module.compress(small) for module in (gzip, bz2, lzma, zlib))
        yield from written_by_libraries("*.joblib")
        yield listed({"a.pt": small, "b.pt": pickle.dumps({"inner": small})})
        yield samples.tarred({"a/weights": small, "long" * 30: b"text"}).rstrip(b"\0") + bytes(1024)
        for data in fixtures(rb".{257}ustar"):
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                yield from (data, listed({info.name: archive.extractfile(info).read() for info in archive}))


class Zips:
    """The zip container, both TorchScript layouts, exports, packages, and other zips."""

    def place(self, data, folder):
        if data.startswith(SEPARATOR):
            members = {name.replace("\0", "0"): content for name, content in members_of(data).items()}
            return as_file(samples.archived(members), folder)
        return as_file(re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", data), folder)  # No CRCs.

    def seeds(self):
        model = samples.network().eval()
        scripts = samples.scripted(model), samples.scripted(torch.jit.freeze(torch.jit.script(model)))
        with TemporaryDirectory() as folder:
            ckptcompat.migrate({"module.w": torch.ones(1)}, Path(folder, "w.pth"))
            own = Path(folder, "w.pth").read_bytes()
        others = *scripts, own, *self.programs(), *written_by_libraries("*.zip", "*.ckpt")
        for data in (*map(saved, samples.values()), *others):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                yield listed({name: archive.read(name) for name in archive.namelist() if "debug" not in name})
        yield saved({"inner": saved({"a.weight": torch.ones(1)})}, pickle_protocol=4)
        arrays = samples.numpy_archive()
        with zipfile.ZipFile(io.BytesIO(arrays)) as archive:
            yield from (arrays, listed({name: archive.read(name) for name in archive.namelist()}))
        yield from (own, listed(samples.early_torchscript()))
        yield samples.archived(samples.early_torchscript(), zipfile.ZIP_DEFLATED)
        yield samples.archived({"a/model.pth": saved(torch.ones(1)), "notes": b"text"}, zipfile.ZIP_DEFLATED)

    @staticmethod
    def programs():
        yield from ((cluster.source(case) / "model.pt2").read_bytes() for case in cluster.cases("export*"))
        # A small one, in which more mutations meet the tables of weights and constants.
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        model.register_buffer("cache", torch.ones(2, 3).t(), persistent=False)
        torch.export.save(torch.export.export(model, (torch.ones(2),)), file := io.BytesIO())
        yield file.getvalue()
        for resources in ([model], [model.state_dict(), {"epoch": 1}]):
            with PackageExporter(file := io.BytesIO()) as package:
                package.extern("**")
                for number, value in enumerate(resources):
                    package.save_pickle("run", f"{number}.pkl", value)
            yield file.getvalue()


class Safetensors:
    """A file, a header whose length is filled in, or the index of some sound shards."""

    def place(self, data, folder):
        if data.startswith(b"{"):
            return write_files(self.written(20) | {"model.safetensors.index.json": data}, folder)
        if data.startswith(SEPARATOR):
            header, _, rest = data.removeprefix(SEPARATOR).partition(SEPARATOR)
            data = len(header).to_bytes(8, "little") + header + rest
        return as_file(data, folder)

    @staticmethod
    @cache
    def written(max_shard_size):
        weights = samples.network().state_dict()
        weights["tied.weight"] = weights["0.weight"]
        with TemporaryDirectory() as folder:
            ckptcompat.migrate(weights, Path(folder, "model.safetensors"), max_shard_size=max_shard_size)
            return files_in(folder)

    def seeds(self):
        yield self.written(20)["model.safetensors.index.json"]
        dtypes = torch.bool, torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.uint64
        small = [as_safetensors({"a.w": torch.ones(1, 2).to(dtype)}, {"b.w": "a.w"}) for dtype in dtypes]
        for data in (*small, self.written(None)["model.safetensors"]):
            end = 8 + int.from_bytes(data[:8], "little")
            yield from (data, SEPARATOR + data[8:end] + SEPARATOR + data[end:])


class Distributed:
    """The `.metadata` of a folder with sound data."""

    def place(self, data, folder):
        return write_files(self.written() | {".metadata": data}, folder)

    @staticmethod
    @cache
    def written():
        halves = {"left": torch.ones(2, 1), "right": torch.zeros(2, 1)}
        optimizer = {"state": {0: {"step": torch.tensor(1.0)}}, "param_groups": [{"params": [0], "lr": 1}]}
        with TemporaryDirectory() as folder:
            dcp.save(halves | {"optimizer": optimizer}, checkpoint_id=folder, no_dist=True)
            return files_in(folder)

    def seeds(self):
        metadata = pickle.loads(self.written()[".metadata"])
        yield from (pickle.dumps(metadata, protocol) for protocol in (0, 2, 4))
        # The two halves as chunks of one tensor.
        left, right = metadata.state_dict_metadata["left"], metadata.state_dict_metadata.pop("right")
        left.size, right.chunks[0].offsets = torch.Size([2, 2]), torch.Size([0, 1])
        left.chunks += right.chunks
        index = dcp.metadata.MetadataIndex
        metadata.storage_data[index("left", [0, 1])] = metadata.storage_data.pop(index("right", [0, 0]))
        yield from (pickle.dumps(metadata, protocol) for protocol in (0, 2, 4))


class Cluster:
    """One file of a real cluster checkpoint: its path, and then its bytes or, of a zip, its pickle."""

    def place(self, data, folder):
        name, _, content = data.partition(b"\n")
        files = self.files()
        path = files.get(name) or list(files.values())[zlib.crc32(name) % len(files)]
        source = cluster.source(path.relative_to(cluster.FOLDER).parts[0])
        shutil.copytree(source, folder / "input")
        if members := self.members(path):
            content = samples.archived(
                {k: content if k.endswith("/data.pkl") else v for k, v in members.items()}
            )
        (folder / "input" / path.relative_to(source)).write_bytes(content)
        return folder / "input"

    @staticmethod
    @cache
    def files():
        sources = (cluster.source(case) for case in cluster.cases("*-w[0-9]*"))
        paths = (path for source in sources for path in sorted(source.rglob("*")) if path.is_file())
        chosen = (
            path for path in paths if not re.search(r"rank_[2-9]|distcp|/(blocks|norm)\.|\.json", str(path))
        )
        return {path.relative_to(cluster.FOLDER).as_posix().encode(): path for path in chosen}

    @staticmethod
    @cache
    def members(path):
        if not path.read_bytes().startswith(b"PK"):
            return {}
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def seeds(self):
        for name, path in self.files().items():
            pickles = (data for member, data in self.members(path).items() if member.endswith("/data.pkl"))
            yield name + b"\n" + next(pickles, path.read_bytes())


class Adapters:
    """An adapter for a sound base: its config, then a file of torch's, or a safetensors header and data."""

    def place(self, data, folder):
        config, weights, *rest = *data.split(SEPARATOR, 2), b""
        if rest[1:]:
            files = {"adapter_model.safetensors": len(weights).to_bytes(8, "little") + weights + rest[0]}
        else:
            files = {"adapter_model.bin": weights}
        (folder / "adapter").mkdir()
        write_files(files | {"adapter_config.json": config}, folder / "adapter")
        return write_files({"base.pth": self.base()}, folder)

    @staticmethod
    @cache
    def base():
        nn = torch.nn
        layers = {
            "wte": nn.Embedding(5, 4),
            "conv": nn.Conv2d(2, 3, 2),
            "attend": nn.MultiheadAttention(4, 2),
        }
        model = nn.ModuleDict(layers | {"fc": nn.Linear(4, 3), "lm_head": nn.Linear(4, 5, bias=False)})
        model["lm_head"].weight = model["wte"].weight
        return saved(model.state_dict())

    def seeds(self):
        def lora(layer, a, b):
            return {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}

        linear = lora("fc", (2, 4), (3, 2))
        embedding = {"wte.lora_embedding_A": (2, 5), "wte.lora_embedding_B": (4, 2)}
        attention = lora("attend", (2, 4), (12, 2)) | lora("attend.base_layer.out_proj", (2, 4), (4, 2))
        for shapes, options in (
            (linear | {"fc.lora_B.bias": (3,)}, {"lora_bias": True, "use_rslora": True}),
            (linear | {"fc.lora_magnitude_vector": (3,)}, {"use_dora": True, "init_lora_weights": "eva"}),
            (lora("fc", (1, 4), (3, 1)), {"rank_pattern": {"f.*": 1}, "alpha_pattern": {"^fc": 0.5}}),
            (lora("fc", (2, 3), (4, 2)), {"fan_in_fan_out": True}),
            (lora("conv", (2, 2, 2, 2), (3, 2, 1, 1)) | {"conv.base_layer.bias": (3,)}, {"bias": "all"}),
            (attention, {"auto_mapping": {"base_model_class": "GPT2LMHeadModel"}}),
            (embedding | {"wte.base_layer.weight": (5, 4)}, {"task_type": "CAUSAL_LM"}),
            (linear | {"wte.weight": (6, 4)}, {"modules_to_save": ["wte"], "ensure_weight_tying": False}),
            (linear | {"score.weight": (2, 4)}, {"task_type": "SEQ_CLS"}),
        ):
            config = json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 3} | options).encode()
            weights = {f"base_model.model.{name}": torch.randn(shape) for name, shape in shapes.items()}
            end = 8 + int.from_bytes((data := as_safetensors(weights))[:8], "little")
            yield SEPARATOR.join([config, data[8:end], data[end:]])
            yield SEPARATOR.join([config, saved(weights, legacy=True)])


class Objects:
    """Whole models, optimizers and trusted classes, for `torch_load` alone."""

    place = staticmethod(as_file)

    def seeds(self):
        for value in (*bait.values(), *samples.values()):
            yield from (saved(value, legacy=True, pickle_protocol=protocol) for protocol in (2, 4))
        yield from written_by_libraries("*.pkl")


TARGETS = {
    cls.__name__.lower(): cls()
    for cls in (Objects, Pickles, Streams, Zips, Safetensors, Distributed, Cluster, Adapters)
}
