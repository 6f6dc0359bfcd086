"""Against a server on loopback, which also plays the hub. CKPTCOMPAT_HUB_TESTS=1 adds the real one."""

# ruff: noqa: F811 - fixtures are imported.

import hashlib
import os
from email.utils import formatdate
from pathlib import Path

import pytest
import urllib3

import ckptcompat
from ckptcompat.pipeline.downloads import fetching
from ckptcompat.pipeline.downloads.addresses import hub_readings
from ckptcompat.workers.launching import warm_up

from tests.support import zoos
from tests.support.helpers import cli
from tests.support.servers import pauses, server  # noqa: F401
from tests.support.zoos import checked, kinds, levels, manifest, model, own_cache  # noqa: F401

pytestmark = pytest.mark.slow


def digest(path="served/net.pth"):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_a_pinned_file_is_fetched_once_and_again_if_its_copy_rots(server):
    tables = [model(name, checkpoint=f"{server.url}/net.pth", sha256=digest()) for name in ("a", "b")]
    assert checked(*tables, jobs=2).exit_code == checked(*tables).exit_code == 0
    assert server.requests == ["net.pth"]
    next(Path("cache").rglob("net.pth")).write_bytes(b"rot")
    assert checked(tables[0]).exit_code == 0
    assert kinds(checked(tables[0] | {"sha256": "0" * 64})["a"]) == ["sha256-mismatch"]


def test_an_unpinned_file_follows_the_server_and_serves_offline(server):
    table = model(checkpoint=f"{server.url}/net.pth")
    assert kinds(checked(table, offline=True)["net"]) == ["download-failed"]
    assert checked(table).exit_code == 0
    assert (checked(table)["net"].cached, server.sent) == (True, ["net.pth"])
    assert (checked(table, offline=True).verdict, len(server.requests)) == ("pass", 2)
    server.mishaps = [503] * 3
    assert kinds(checked(table)["net"]) == ["cached-download"]
    zoos.corrupt("served/net.pth")
    assert kinds(checked(table)["net"]) == ["unreadable"]
    Path("served/net.pth").unlink()
    assert kinds(checked(table)["net"]) == ["download-failed"]


def test_retries_are_bounded(server):
    table = model(checkpoint=f"{server.url}/net.pth", download_timeout=0.5)
    server.mishaps = [500, "cut", "silence", "cut"]
    (finding,) = checked(table)["net"].findings
    assert (len(server.requests), "silent for 0.5 s, in 3 attempts" in finding.message) == (3, True)
    assert checked(table | {"download_timeout": 30}).exit_code == 0


def fetched(address):
    """Download in this process, and return the path."""
    outcome = fetching.fetch(None, fetching.Download(address, None, Path("cache"), False, 30))
    assert not outcome.trouble
    return Path(outcome.path)


def test_a_cut_transfer_is_noticed_where_urllib3_lets_it_pass(server, pauses, monkeypatch):
    init = urllib3.HTTPResponse.__init__

    def as_in_urllib3_1(*arguments, **options):
        init(*arguments, **options | {"enforce_content_length": False})

    monkeypatch.setattr(urllib3.HTTPResponse, "__init__", as_in_urllib3_1)
    server.mishaps = ["cut"]
    assert digest(fetched(f"{server.url}/net.pth")) == digest()


def test_a_transfer_of_unknown_length_is_not_trusted_by_its_etag(server):
    server.mishaps = ["cut without a length"]
    assert [digest(fetched(f"{server.url}/net.pth")) == digest() for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("7", [7, 7]),
        ("1", [1, 2]),
        ("86400", [60, 60]),
        (formatdate(2**32, usegmt=True), [60, 60]),
        (formatdate(0, usegmt=True), [0.5, 2]),
        ("soon", [0.5, 2]),
    ],
)
def test_a_server_may_ask_for_a_longer_pause(server, pauses, header, expected):
    server.mishaps, server.extra_headers = [429, 503], {"Retry-After": header}
    assert (digest(fetched(f"{server.url}/net.pth")), pauses) == (digest(), expected)


@pytest.mark.parametrize(
    "is_signed", [lambda path: True, lambda path: ".json" in path], ids=["folder", "index"]
)
def test_shards_are_fetched_whatever_the_query_signs(server, is_signed):
    ckptcompat.migrate("net.pth", "served/model.safetensors", max_shard_size=100)
    server.serves = lambda path: path.endswith("?sig=a%2Bb") == is_signed(path)
    index = fetched(f"{server.url}/model.safetensors.index.json?sig=a%2Bb")
    assert ckptcompat.diff("net.pth", index).is_same


def test_a_failed_download_is_no_verdict_on_the_model(server):
    Path("served/login.pth").write_text("<!DOCTYPE html><p>Sign in")
    address = server.url.replace("//", "//me:hunter2@")
    path = manifest(
        *(model(name, checkpoint=f"{address}/{name}.pth?key=hunter2") for name in ("gone", "login"))
    )
    result = cli("zoo", path, "--baseline", "known.json", "--update-baseline", *zoos.REPORTS)
    assert (result.exit_code, sorted(server.requests)) == (4, ["gone.pth", "login.pth"])
    assert Path("out/zoo.xml").read_text().count('<error message="download-failed') == 2
    assert "gone" not in Path("known.json").read_text()
    assert "hunter2" not in result.output + "".join(file.read_text() for file in Path("out").iterdir())


@pytest.mark.parametrize("address", ["{}/model.safetensors.index.json", "hf://owner/repository"])
def test_an_index_brings_its_shards(server, address):
    ckptcompat.migrate("net.pth", "served/model.safetensors", max_shard_size=100)
    table = model(checkpoint=address.format(server.url))
    assert levels(checked(table)["net"])["finite"] == "passed"
    assert len(server.sent) > 2
    server.requests.clear()
    assert (checked(table, offline=True, cache=False).exit_code, server.requests) == (0, [])


def test_a_file_on_the_hub(server):
    warm_up("huggingface_hub.constants")  # As the compiler of an old torch does.
    report = checked(
        *(model(name, checkpoint=f"hf://owner/repository@v1/{name}.pth") for name in ("net", "gone"))
    )
    assert [kinds(result) for result in report.models] == [[], ["download-failed"]]


@pytest.mark.parametrize("kind", ["", "models/", "datasets/", "spaces/", "kernels/"])
def test_an_address_means_first_what_it_means_to_huggingface_hub(kind):
    from huggingface_hub.utils import parse_hf_uri

    revisions = (
        "",
        "@v1",
        "@refs/pr/12",
        "@refs/convert/par-quet.1",
        "@refs%2Fpr%2F1",
        "@a%2Fb",
        "@refs/heads",
    )
    for revision in revisions:
        for file in ("", "/", "/w.bin", "/sub/w@2.bin", "/w 1.bin/"):
            uri = parse_hf_uri(address := f"hf://{kind}own.er/na-me{revision}{file}")
            assert hub_readings(address)[0] == (uri.type, uri.id, uri.revision, uri.path_in_repo)


@pytest.mark.parametrize(
    ("address", "path"),
    [
        ("hf://spaces/a/b@refs/pr/3/net.pth", "/spaces/a/b/resolve/refs%2Fpr%2F3/net.pth"),
        ("hf://datasets/ownerless/net.pth", "/datasets/ownerless/resolve/main/net.pth"),
    ],
)
def test_the_hub_is_asked_for_the_right_path(server, address, path):
    server.serves = path.__eq__
    assert checked(model(checkpoint=address)).exit_code == 0


@pytest.mark.skipif(
    not os.environ.get("CKPTCOMPAT_HUB_TESTS"), reason="downloads 47 MB; set CKPTCOMPAT_HUB_TESTS=1"
)
def test_a_real_model_from_the_hub():
    Path("resnet.py").write_text(RESNET)
    table = {"name": "resnet", "checkpoint": "hf://timm/resnet18.a1_in1k/model.safetensors"}
    table |= {"factory": "resnet.py:resnet18", "inputs": ["2x3x64x64"], "devices": "cpu"}
    result = checked(table)["resnet"]
    assert (result.verdict, levels(result)["as-is"], levels(result)["gradients"]) == (
        "pass",
        "passed",
        "passed",
    )
    assert checked(table, offline=True)["resnet"].cached


RESNET = """
from collections import OrderedDict
from torch import nn

def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)

class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs, 3, outputs // inputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3)
        self.downsample = nn.Sequential(*(conv(inputs, outputs, 1, 2) if inputs != outputs else ()))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

def resnet18():
    layers = OrderedDict(zip(("conv1", "bn1"), conv(3, 64, 7, 2)), relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for index, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{index}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)
"""
