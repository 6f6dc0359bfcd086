"""The weights of torch.export archives and torch.package files."""

import copy
import io
import json
import random
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.package import PackageExporter, PackageImporter

import ckptcompat
from ckptcompat import UnreadableError, UsageError

from tests.support import cluster
from tests.support.helpers import assert_same, cli, migrated, rezipped, saved

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
needs_pt2 = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch writes an older .pt2")
SOURCE = """
import pathlib, torch
pathlib.Path("ran").touch()
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.norm = torch.nn.BatchNorm1d(2)
    def forward(self, x):
        return self.norm(self.second(self.first(x)))
"""


def assert_weights(actual, expected):
    def plain(state):
        return {key: state[key].detach() for key in sorted(state)}

    assert_same(plain(actual), plain(expected))


def left_out(report):
    return {key for change in report.changes if change.rule == "read/left-out" for key in change.keys}


def zip_of(records):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return file.getvalue()


class Various(nn.Module):
    def __init__(self):
        super().__init__()
        from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE

        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        for dtype in _TORCH_TO_SERIALIZE_DTYPE:
            data = torch.randint(2 if dtype == torch.bool else 100, (3 * dtype.itemsize,), dtype=torch.uint8)
            self.register_buffer(f"of_{str(dtype)[6:]}", data.view(dtype))
        self.register_buffer("base", base := torch.randn(4, 6))
        self.register_buffer("view", base[1:, ::2].t())
        self.register_buffer("empty", torch.ones(0, 3))
        self.register_buffer("cache", torch.randn(2), persistent=False)
        self.scale = torch.randn(2)

    def forward(self, x):
        return self.second(self.first(x)) * self.scale + self.cache


@pytest.fixture(scope="module")
def exported():
    model = Various()
    program = torch.export.export(model, (torch.ones(2),))
    torch.export.save(program, file := io.BytesIO(), extra_files={"notes": "text"})
    return model, program, file.getvalue()


@pytest.mark.parametrize("case", ["export", "export-torch2.6"])
def test_archives_of_other_releases(case):
    ckptcompat.load_state_dict(model := cluster.tiny(), cluster.source(case) / "model.pt2")
    cluster.assert_weights(model.state_dict(), case)


@needs_pt2
def test_every_dtype_tie_and_view(exported):
    model, _, data = exported
    for each in (data, rezipped(data, compression=zipfile.ZIP_DEFLATED)):
        result, report = migrated(each)
        assert_weights(result, model.state_dict())
    assert result["first.weight"].data_ptr() == result["second.weight"].data_ptr()
    assert (report.container, left_out(report)) == ("export", {"cache", "scale", "extra/notes"})
    assert_weights(migrated(data, select="constants")[0], {"cache": model.cache, "scale": model.scale})


@needs_pt2
def test_several_programs(exported):
    from torch.export.pt2_archive._package import package_pt2

    model, program, _ = exported
    other = torch.export.export(layer := nn.Linear(2, 3), (torch.ones(2),))
    package_pt2("both.pt2", exported_programs={"encoder": program, "head": other})
    result = ckptcompat.load("both.pt2")
    assert_weights(result["encoder"], model.state_dict())
    ckptcompat.load_state_dict(fresh := nn.Linear(2, 3), "both.pt2", select="head")
    assert_weights(fresh.state_dict(), layer.state_dict())


@needs_pt2
def test_weights_that_were_never_there_do_not_become_zeros(exported):
    data = rezipped(exported[2], lambda name, record: b"" if "/weight_" in name else record)
    assert ckptcompat.load(io.BytesIO(data))["first.weight"].is_meta
    with pytest.raises(UnreadableError, match="outside its storage"):
        migrated(rezipped(exported[2], lambda name, record: record[:1] if "/weight_" in name else record))


def test_the_layout_of_2_8_and_a_pickled_weight():
    state, start = {"w": torch.randn(2, 3)}, {"m/archive_format": "pt2", "m/models/model.json": "{}"}
    files = {"m/data/weights/model.pt": saved(state), "m/data/constants/model.pt": saved({})}
    assert_weights(migrated(zip_of(start | files))[0], state)
    config = {"config": {"w": {"path_name": "weight_0", "use_pickle": True, "tensor_meta": {}}}}
    files["m/data/weights/model_weights_config.json"] = json.dumps(config)
    files["m/data/weights/weight_0"] = saved(state["w"])
    del files["m/data/weights/model.pt"]
    assert_weights(migrated(zip_of(start | files))[0], state)


def test_aotinductor_packages():
    records = {"m/archive_format": "pt2", "m/data/aotinductor/model/code.wrapper.so": "ELF"}
    with pytest.raises(UnreadableError, match="AOTInductor"):
        migrated(zip_of(records))
    records["m/data/weights/weight_0"] = saved(base := torch.randn(6))
    records["m/data/aotinductor/model/weights_config.json"] = json.dumps({"w": ["weight_0", [2], [2], 1]})
    assert_weights(migrated(zip_of(records))[0], {"w": base[1:4:2]})


def test_the_output_is_not_named_as_a_program_nor_takes_its_place():
    Path("models").mkdir()
    Path("models/net.pt2").write_bytes((cluster.source("export") / "model.pt2").read_bytes())
    torch.save({"w": torch.ones(1)}, "models/other.pt")
    assert cli("migrate", "models", "-o", "out").exit_code == 0
    assert {path.name for path in Path("out").iterdir()} == {"net.pth", "other.pt"}
    assert Path(ckptcompat.migrate("models/net.pt2").destination).name == "net.migrated.pth"
    with pytest.raises(UsageError):
        ckptcompat.migrate("models/net.pt2", in_place=True)


@pytest.fixture
def net(monkeypatch):
    Path("packed_net.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("packed_net").Net().eval()
    del sys.modules["packed_net"]


def package(name, resources, **options):
    with PackageExporter(name, **options) as exporter:
        exporter.intern("packed_net")
        exporter.extern("**")
        for resource, value in resources.items():
            (exporter.save_binary if isinstance(value, bytes) else exporter.save_pickle)("m", resource, value)
    return name


def test_a_packaged_module_is_read_and_its_source_only_listed(net):
    package("first.pt", {"model.pkl": net, "labels.txt": b"cat"})
    importer = PackageImporter("first.pt")
    again = {"model.pkl": importer.load_pickle("m", "model.pkl")}
    package("second.pt", again, importer=(importer, torch.package.sys_importer))
    first = Path("first.pt").read_bytes()
    mangled = rezipped(
        first, lambda _, data: data.replace(b"cpacked_net\n", b"c<torch_package_0>.packed_net\n")
    )
    Path("mangled.pt").write_bytes(mangled)
    Path("ran").unlink()
    for name in ("first.pt", "second.pt", "mangled.pt"):
        assert_weights(migrated(name)[0], net.state_dict())
        report = ckptcompat.inspect(name)
        assert [(x.name, x.text) for x in report.sources] == [("packed_net.py", SOURCE)]
        assert report.layers[0].type == "packed_net.Net"
    assert left_out(migrated("first.pt")[1]) == {"m/labels.txt"}
    assert not Path("ran").exists()


def test_several_resources(net):
    other = {"w": torch.randn(3).bfloat16()}
    resources = {"model.pkl": net, "state.pkl": net.state_dict(), "other.pt": saved(other)}
    result = migrated(package("all.pt", resources))[0]
    for name, expected in zip(resources, (net.state_dict(), net.state_dict(), other), strict=True):
        assert_weights(result[f"m/{name}"], expected)
    ckptcompat.load_state_dict(fresh := type(net)(), "all.pt", select="m/model.pkl")
    assert_weights(fresh.state_dict(), net.state_dict())


def test_scripted_and_traced_modules_inside(net, monkeypatch):
    monkeypatch.setattr(torch.package.package_exporter, "_gate_torchscript_serialization", False)
    script, graph = torch.jit.trace(net, torch.ones(1, 2)), torch.fx.symbolic_trace(copy.deepcopy(net))
    for index, model in enumerate((script, graph, nn.Sequential(nn.Linear(2, 2), script, graph, script))):
        result, report = migrated(package(f"{index}.pt", {"model.pkl": model}))
        assert_weights(result, model.state_dict())
        assert not left_out(report)
    net.hidden = (torch.jit.trace(nn.Linear(2, 2), torch.ones(2)),)
    assert left_out(migrated(package("hidden.pt", {"model.pkl": net}))[1])


def test_a_package_without_a_pickle_is_refused():
    with pytest.raises(UnreadableError, match="no weights"):
        migrated(package("text.pt", {"notes.txt": b"text"}))


def test_damage_never_changes_the_weights(net):
    files = [Path(package("net.pt", {"model.pkl": net, "more.pkl": {"w": torch.ones(1)}}))]
    files += [cluster.source(case) / "model.pt2" for case in ("export", "export-torch2.6")]
    rng = random.Random(0)
    for file in files:
        sound, expected = file.read_bytes(), ckptcompat.load(file)
        for _ in range(100):
            data = bytearray(sound)
            data[rng.choice([rng.randrange(len(data)), -rng.randrange(1, 2000)])] ^= 1 << rng.randrange(8)
            with suppress(UnreadableError):
                assert_same(ckptcompat.load(io.BytesIO(data)), expected)
