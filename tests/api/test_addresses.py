"""Every call takes an address. The server is on loopback, and also plays the hub."""

# ruff: noqa: F811 - fixtures are imported.

import json
import os
import re
import socket
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, file_download

import ckptcompat
from ckptcompat import MigrationWarning, UnreadableError, UsageError
from ckptcompat.cli import console
from ckptcompat.core.text import shown
from ckptcompat.pipeline.downloads.hub import CONFIGS
from ckptcompat.pipeline.opening import fetched, open_source

from tests.support.helpers import ROOT, cli, cli_json, python
from tests.support.servers import pauses, server  # noqa: F401
from tests.support.zoos import own_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("pauses")

REPOSITORY = "hf://owner/repo"


@pytest.fixture
def hub(server, monkeypatch):
    """huggingface_hub has read its variables already."""
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    settings |= {"HF_HUB_CACHE": str(Path("hub/hub").absolute()), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    settings["HF_HUB_DISABLE_TELEMETRY"] = True  # Its request would use up a mishap.
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    # Before 1.0 it keeps a copy.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    return server


@pytest.fixture(autouse=True)
def _only_loopback(server, monkeypatch):
    """No request leaves, even if a release of huggingface_hub overlooks the settings above."""
    resolve = socket.getaddrinfo

    def guarded(host, port, *more, **keywords):
        if (host, int(port)) != server.server_address:
            pytest.fail(f"a request was meant for {host}:{port}")
        return resolve(host, port, *more, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


def push(hub, files):
    hub.commits[commit := f"{len(hub.commits) + 1:040x}"] = files
    return commit


def weights(value=1.0):
    return safetensors.torch.save({"weight": torch.full((2, 2), value)})


def value_at(address):
    return ckptcompat.load(address)["weight"][0, 0].item()


def shards(value, stem="model"):
    names = {key: f"{stem}-0000{n}-of-00002.safetensors" for n, key in enumerate(("weight", "bias"), 1)}
    files = {name: safetensors.torch.save({key: torch.full((2, 2), value)}) for key, name in names.items()}
    index = {"weight_map": {key: Path(name).name for key, name in names.items()}}
    return files | {f"{stem}.safetensors.index.json": json.dumps(index).encode()}


def serve(files):
    for name, data in files.items():
        Path("served", name).write_bytes(data)


def secret(server, name="net.pth"):
    return f"{server.url.replace('//', '//me:hunter2@')}/{name}?key=hunter2"


def refusal(kind, call, *arguments, **keywords):
    with pytest.raises(kind) as caught:
        call(*arguments, **keywords)
    told = "".join(traceback.format_exception(caught.value.with_traceback(None)))
    assert "hunter2" not in told
    return caught.value


def test_each_call_reads_a_url_and_names_it_without_its_secrets(server):
    address, name, expected = secret(server), f"{server.url}/net.pth", torch.load("net.pth")
    model = torch.nn.ModuleDict({"fc1": torch.nn.Linear(6, 5), "fc2": torch.nn.Linear(5, 2)})
    assert ckptcompat.load_state_dict(model, address).migration.source == name
    for state in (ckptcompat.load(address), ckptcompat.torch_load(address), model.state_dict()):
        torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)
    for line in (("inspect", address), ("diff", address, "net.pth"), ("migrate", address)):
        text = json.dumps(document := cli_json(*line))
        assert (document["exit_code"], name in text, "hunter2" in text) == (0, True, False)
        assert "downloads-1" not in text
    torch.testing.assert_close(torch.load("net.migrated.pth"), expected, rtol=0, atol=0)
    assert b"hunter2" not in Path("net.migrated.pth").read_bytes()
    assert server.sent == ["net.pth"]


@pytest.mark.parametrize("call", [ckptcompat.inspect, ckptcompat.load, ckptcompat.torch_load])
@pytest.mark.parametrize("name", ["gone.pth", "junk.pth", "page.pth"])
def test_an_error_names_the_address(server, call, name):
    serve({"junk.pth": b"no checkpoint", "page.pth": b"<html>"})
    error = refusal(UnreadableError, call, secret(server, name))
    assert (error.file, error.exit_code, bool(error.next_step)) == (f"{server.url}/{name}", 3, True)


def test_an_error_in_a_shard_names_its_address(hub):
    push(hub, shards(1.0) | {"model-00002-of-00002.safetensors": weights()})
    error = refusal(UnreadableError, ckptcompat.load, REPOSITORY)
    assert error.file == f"{REPOSITORY}/model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://me:pw@host:8/a@b.pth?sig=1#x", "https://host:8/a@b.pth"),
        ("https://me:p@w@host/a.pth", "https://host/a.pth"),
        ("https://me:p/w@host/a.pth", "https://host/a.pth"),
        ("https://host:8/a@b.pth", "https://host:8/a@b.pth"),
        ("https://[::1]:8/a@b.pth", "https://[::1]:8/a@b.pth"),
        ("hf://me:token@owner/repo@v1/a.pth?token=x", "hf://owner/repo@v1/a.pth"),
        ("folder/a?b.pth", "folder/a?b.pth"),
    ],
)
def test_what_is_shown_of_an_address(address, expected):
    assert shown(address) == expected


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        ("https://huggingface.co/a/b/blob/main/c%20d.pth?x=hunter2", "hf://a/b/c d.pth"),
        ("https://hf.co/datasets/a/b/tree/refs%2Fpr%2F1/unet", "hf://datasets/a/b@refs%2Fpr%2F1/unet"),
        ("https://huggingface.co/a/b", "hf://a/b"),
        ("hf://gpt2", "hf://owner/repository"),
        ("hf://owner/repo/../other", "hf://owner/repository"),
        ("s3://me:hunter2@bucket/a.pth", "https://"),
        ("https://me:hunter2@[/a.pth", "Correct it"),
        (Path("https://me:hunter2@host/a.pth"), "as text"),
    ],
)
def test_a_wrong_address_gets_advice_without_a_request(monkeypatch, address, advice):
    monkeypatch.setattr("ckptcompat.pipeline.downloads.copies.fetch_here", None)
    assert advice in refusal(UsageError, ckptcompat.inspect, address).next_step


def test_the_guide_lists_what_comes_with_the_weights():
    guide = (ROOT / "docs/guides/addresses.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`(\w+\.json)`", guide)) == set(CONFIGS)


def test_a_missing_huggingface_hub_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'ckptcompat[hub]'" in refusal(UsageError, ckptcompat.load, REPOSITORY).next_step


@pytest.mark.parametrize("has_listing", [True, False])
def test_configs_come_from_the_commit_of_the_weights_and_code_does_not(hub, has_listing):
    first = push(hub, {"model.safetensors": weights(), "config.json": b"1", "mine.py": b"1", "a.bin": b"1"})

    def serves(path):
        if hub.sent[-1:] == ["model.safetensors"] and len(hub.commits) == 1:
            push(hub, {"model.safetensors": weights(2.0), "config.json": b"2"})
        return has_listing or "/api/" not in path

    hub.serves, before = serves, (dict(os.environ), sys.modules["huggingface_hub"])
    with open_source(REPOSITORY) as opened:
        assert (opened.name, opened.source.revision) == (REPOSITORY, first)
        assert sorted(os.listdir(opened.path.parent)) == ["config.json", "model.safetensors"]  # noqa: PTH208
        assert opened.path.with_name("config.json").read_text() == "1"
    assert (dict(os.environ), sys.modules["huggingface_hub"]) == before
    assert (value_at(REPOSITORY), value_at(f"{REPOSITORY}@{first}")) == (2, 1)


def test_a_config_that_does_not_come_is_no_absent_config(hub):
    push(hub, {"model.safetensors": weights(), "config.json": b"1"})
    hub.serves = lambda path: "config.json" not in path
    assert "config.json" in refusal(UnreadableError, ckptcompat.load, REPOSITORY).cause


@pytest.mark.parametrize(
    ("place", "files", "output"),
    [
        ("", {"adapter_model.safetensors": weights(), "training_args.bin": b"1"}, "repo"),
        ("", {"model.safetensors": weights(), "pytorch_model.bin": b"1"}, "repo"),
        ("", {"best.safetensors": weights(), "optimizer.pt": b"1", "README.md": b"1"}, "repo"),
        ("", shards(1.0, "other"), "repo"),
        ("/unet/", {"unet/diffusion_pytorch_model.safetensors": weights(), "a.ckpt": b"1"}, "unet"),
        ("/unet", shards(1.0, "unet/diffusion_pytorch_model"), "unet"),
        ("@v1/a/b.safetensors", {"a/b.safetensors": weights(), "model.safetensors": b"1"}, "b"),
    ],
)
def test_the_weights_are_found_also_offline_and_migrate_into_the_working_folder(
    hub, monkeypatch, place, files, output
):
    push(hub, files)
    assert value_at(REPOSITORY + place) == 1
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    written = ckptcompat.migrate(REPOSITORY + place).destination
    assert (written, hub.requests) == (f"{output}.migrated.safetensors", [])
    assert safetensors.torch.load_file(written)["weight"].sum() == 4


@pytest.mark.parametrize(
    ("place", "names", "listed"),
    [
        ("", "a.safetensors b.pth", "a.safetensors, b.pth"),
        ("", "all.safetensors unet/diffusion_pytorch_model.bin", "all.safetensors, unet/diffusion"),
        ("", "model.onnx 2_Dense/model.safetensors", "2_Dense/model.safetensors"),
        ("", "model.gguf", "model.gguf"),
        ("/gone.pth", "a.pth README.md", "a.pth"),
    ],
)
def test_a_repository_without_one_checkpoint_is_refused_with_its_files(
    hub, monkeypatch, place, names, listed
):
    push(hub, dict.fromkeys(names.split(), weights()))
    assert listed in refusal(UnreadableError, ckptcompat.load, REPOSITORY + place).cause
    assert value_at(f"{REPOSITORY}/{names.split()[0]}") == 1
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The one file in the cache is not the repository's only one.
    assert listed in refusal(UnreadableError, ckptcompat.load, REPOSITORY + place).cause


def test_a_hub_out_of_reach_leaves_the_cached_copy_and_a_warning(hub, monkeypatch):
    commit = push(hub, {"model.safetensors": weights()})
    hub.mishaps = [503] * 3
    assert "503" in refusal(UnreadableError, ckptcompat.load, REPOSITORY).cause
    assert value_at(REPOSITORY) == 1
    push(hub, {"model.safetensors": weights(2.0)})
    hub.mishaps = [503] * 3
    with pytest.warns(MigrationWarning, match=f"cached copy of {REPOSITORY}.*503") as caught:
        assert value_at(REPOSITORY) == 1
    assert caught[0].filename == __file__
    hub.requests.clear()
    assert (value_at(f"{REPOSITORY}@{commit}"), hub.requests) == (1, [])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "offline" in refusal(UnreadableError, ckptcompat.load, "hf://owner/other").cause


def test_the_hubs_client_cannot_pass_off_an_old_copy(hub):
    push(hub, {"model.safetensors": weights()})
    assert value_at(REPOSITORY) == 1
    push(hub, {"model.safetensors": weights(2.0)})
    hub.mishaps = [None, 503]  # After the listing.
    assert value_at(REPOSITORY) == 2


@pytest.mark.filterwarnings("always::ckptcompat.MigrationWarning")
def test_the_command_line_tells_of_a_cached_copy_on_stderr(server):
    ckptcompat.load(secret(server))
    server.mishaps = [503] * 3
    result = cli("inspect", secret(server), "--json")
    assert json.loads(result.stdout)["exit_code"] == 0
    assert result.stderr.startswith(f"warning: used the cached copy of {server.url}/net.pth, ")


def stop(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_on_hub", [True, False])
def test_progress_is_told_and_an_interrupted_download_leaves_nothing(hub, capfd, is_on_hub):
    address = REPOSITORY if is_on_hub else f"{hub.url}/resolve/main/model.safetensors"
    push(hub, {"model.safetensors": weights()})
    with pytest.raises(KeyboardInterrupt):
        ckptcompat.load(address, progress=stop)
    with pytest.raises(ZeroDivisionError):
        ckptcompat.load(address, progress=lambda *_: 1 / 0)
    assert not [
        x for x in (*Path("hub").rglob("*"), *Path("cache").rglob("*")) if x.stat().st_size == len(weights())
    ]
    seen = []
    ckptcompat.load(address, progress=lambda *both: seen.append(both))
    assert (seen[-1], capfd.readouterr()) == ((len(weights()),) * 2, ("", ""))


def test_shards_of_two_versions_are_never_taken_for_one(server):
    address = f"{server.url}/model.safetensors.index.json"
    serve(shards(1.0))
    assert value_at(address) == 1
    serve(shards(2.0))
    with pytest.raises(KeyboardInterrupt):
        ckptcompat.load(address, progress=lambda *_: "00002-of" in server.requests[-1] and stop())
    server.mishaps = [503] * 9
    assert "two versions" in refusal(UnreadableError, ckptcompat.load, address).cause
    assert [x.sum() for x in ckptcompat.load(address).values()] == [8, 8]


def test_a_terminal_shows_the_download_on_stderr(server, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    serve({"big.pth": bytes(3 << 20)})
    with pytest.raises(KeyboardInterrupt), console._progress_bar("Reading"):  # noqa: PT012
        server.mishaps = ["cut without a length"]
        fetched(f"{server.url}/big.pth")
        stop()
    out, err = capsys.readouterr()
    assert (out, "Downloading big.pth" in err) == ("", True)


def test_no_output_goes_into_a_cache_or_to_an_address(hub):
    push(hub, {"model.safetensors": weights()})
    url = f"{hub.url}/resolve/main/model.safetensors"
    assert "address" in refusal(UsageError, ckptcompat.migrate, url, in_place=True).cause
    assert "address" in refusal(UsageError, ckptcompat.migrate, "net.pth", url).cause
    assert hub.requests == []
    for cached in (Path(fetched(url)), Path(fetched(REPOSITORY))):
        for output in (cached, cached.with_name("new.pth"), cached.resolve()):
            assert "cache" in refusal(UsageError, ckptcompat.migrate, url, output, overwrite=True).cause
        refusal(UsageError, ckptcompat.record, "nets.py:net", url, cached.with_name("a.npz"), inputs=["3x6"])
        assert cached.read_bytes() == weights()


def test_addresses_among_many(server):
    serve({"a.safetensors": weights()})
    sources = secret(server, "a.safetensors"), secret(server, "gone.pth"), "net.pth"
    document = cli_json("migrate", *sources, "-o", "out")
    assert [x["source"] for x in document["migrations"]] == [f"{server.url}/a.safetensors", "net.pth"]
    assert [(x["source"], x["exit_code"]) for x in document["refusals"]] == [(f"{server.url}/gone.pth", 3)]
    assert sorted(x.name for x in Path("out").iterdir()) == ["a.safetensors", "net.pth"]
    assert server.requests == ["a.safetensors", "gone.pth"]
    error = refusal(UsageError, ckptcompat.migrate_all, [secret(server), "net.pth"], "other")
    assert error.cause.startswith(f"{server.url}/net.pth and net.pth")


@pytest.mark.parametrize("address", [REPOSITORY, "{}/resolve/main?sig=1"])
def test_an_adapter_by_its_address(hub, address):
    a, b, prefix = torch.randn(1, 6), torch.randn(5, 1), "base_model.model.fc1.lora_"
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["fc1"]}
    files = {"adapter_config.json": json.dumps(config).encode(), "model.safetensors": weights()}
    lora = safetensors.torch.save({f"{prefix}A.weight": a, f"{prefix}B.weight": b})
    push(hub, files)
    refusal(UnreadableError, ckptcompat.migrate, "net.pth", "out.pth", adapter=address.format(hub.url))
    push(hub, files | {"adapter_model.safetensors": lora})
    assert cli("migrate", "net.pth", "-o", "out.pth", "--adapter", address.format(hub.url)).exit_code == 0
    expected = torch.load("net.pth")["fc1.weight"] + 2 * b @ a
    torch.testing.assert_close(torch.load("out.pth")["fc1.weight"], expected)


def test_a_patched_torch_downloads_nothing(server):
    with pytest.raises(FileNotFoundError):
        torch.load(secret(server))
    with ckptcompat.patch_torch():
        refusal(FileNotFoundError, torch.load, secret(server))
    assert server.requests == []


@pytest.mark.slow
def test_record_and_verify_fetch_once(server):
    name = f"{server.url}/net.pth"
    assert ckptcompat.record("nets.py:net", secret(server), "served/a.npz", inputs=["3x6"]).source == name
    assert server.requests == ["net.pth"]
    with np.load("served/a.npz") as archive:
        assert not any(b"hunter2" in archive[key].tobytes() for key in archive)
    server.mishaps = [503] * 3
    report = ckptcompat.verify(
        "nets.py:net", secret(server), reference=secret(server, "a.npz"), devices="cpu"
    )
    assert server.requests == ["net.pth"] * 4 + ["a.npz"]
    assert (report.migration.source, [x.kind for x in report.findings]) == (name, ["cached-download"])
    assert "reference" in [check.name for check in report.checks if check.status == "passed"]
    assert "hunter2" not in json.dumps(report.to_dict())
    options = {"model": "nets.py:net", "verify": True, "reference": secret(server)}
    assert refusal(UnreadableError, ckptcompat.migrate, "net.pth", **options).file == name


@pytest.mark.slow
def test_a_local_path_imports_nothing_for_downloads(server):
    code = "import sys, ckptcompat as c; c.migrate('net.pth'); c.inspect('net.pth'); print(*sys.modules)"
    imported = python("-c", code, check=True).stdout.split()
    assert not {"ckptcompat.pipeline.downloads", "requests", "huggingface_hub"} & set(imported)
