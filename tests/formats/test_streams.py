"""Open files as sources. Stock torch judges each, from a second stream of the same kind."""

import bz2
import gzip
import io
import lzma
import mmap
import os
import tarfile
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path

import fsspec
import pytest
import torch

import ckptcompat
from ckptcompat import UnreadableError, UsageError

from tests.support.helpers import assert_same, migrated, saved

STATE = {f"w{number}": torch.full((3000,), float(number)) for number in range(12)}


class Bare:
    """No more than torch.load asks for."""

    def __init__(self, data):
        stream = io.BytesIO(data)
        self.read, self.readline, self.seek, self.tell = (
            stream.read,
            stream.readline,
            stream.seek,
            stream.tell,
        )


class Misleading(Bare):
    """Its name and its descriptor are those of another checkpoint."""

    name = "decoy.pth"

    def __init__(self, data, stack):
        super().__init__(data)
        torch.save({"decoy": torch.ones(1)}, self.name)
        self.fileno = stack.enter_context(Path(self.name).open("rb")).fileno  # noqa: SIM115


class Remote(io.BytesIO):
    name = "bucket/model.pth"

    def fileno(self):
        raise AttributeError("fileno")


def zip_member(data, stack, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("outer.bin", "w", compression) as archive:
        archive.writestr("notes.txt", "first")
        archive.writestr("run/model.pth", data)
    return stack.enter_context(zipfile.ZipFile("outer.bin")).open("run/model.pth")


def tar_member(data, stack, mode=":"):
    Path("model.pth").write_bytes(data)
    with tarfile.open("outer.bin", f"w{mode}") as archive:
        archive.add("model.pth")
    archive = stack.enter_context(tarfile.open("outer.bin", f"r{mode}"))  # noqa: SIM115
    return archive.extractfile(archive.next())


def on_disk(data, stack, opener=open):
    with opener("outer.bin", "wb") as file:
        file.write(data)
    return stack.enter_context(opener("outer.bin", "rb"))


def spooled(data, stack, max_size):
    file = stack.enter_context(tempfile.SpooledTemporaryFile(max_size))  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def in_fsspec(data, stack):
    system = fsspec.filesystem("memory")
    system.pipe("model.pth", data)
    stack.callback(system.store.clear)
    return fsspec.spec.AbstractBufferedFile(system, "model.pth", "rb")


OVER_A_FILE = {
    "file": on_disk,
    "zip": zip_member,
    "deflated zip": lambda *given: zip_member(*given, zipfile.ZIP_DEFLATED),
    "tar": tar_member,
    "tar.gz": lambda *given: tar_member(*given, ":gz"),
    "gzip": lambda *given: on_disk(*given, gzip.open),
    "bz2": lambda *given: on_disk(*given, bz2.open),
    "xz": lambda *given: on_disk(*given, lzma.open),
}
STREAMS = OVER_A_FILE | {
    "gzip in memory": lambda data, _: gzip.open(io.BytesIO(gzip.compress(data))),  # noqa: SIM115
    "mmap": lambda *given: mmap.mmap(on_disk(*given).fileno(), 0, access=mmap.ACCESS_READ),
    "spooled": lambda *given: spooled(*given, 1 << 30),
    "rolled over": lambda *given: spooled(*given, 1),
    "fsspec": in_fsspec,
    "bytes": lambda data, _: io.BytesIO(data),
    "bare": lambda data, _: Bare(data),
    "remote": lambda data, _: Remote(data),
    "misleading": Misleading,
}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("header", [b"", b"a header of the author's"])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_gives_what_torch_load_gives(kind, header, stack):
    file = STREAMS[kind](header + saved(STATE), stack)
    file.read(len(header))
    ours, written = ckptcompat.load(file), migrated(file)[0]
    assert file.tell() == len(header)
    theirs = torch.load(file, weights_only=True)
    assert_same(ours, theirs)
    assert_same(written, theirs)


@pytest.mark.parametrize("kind", STREAMS)
def test_a_legacy_checkpoint_in_a_stream(kind, stack):
    assert_same(ckptcompat.load(STREAMS[kind](saved(STATE, legacy=True), stack)), STATE)


def test_streams_that_can_do_less_than_torch_needs(stack):
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 100))

    class Endless(io.BytesIO):
        def seek(self, position):
            return super().seek(position)

    data = saved(STATE)
    for file in (Trickle(data), Endless(data), tar_member(data, stack, "|gz")):
        assert_same(ckptcompat.load(file), STATE)


def test_a_spooled_file_stays_in_memory(stack):
    ckptcompat.load(file := spooled(saved(STATE), stack, 1 << 30))
    assert file.name is None


def test_a_compressed_stream_is_unpacked_once():
    class Counting(io.BytesIO):
        total = 0

        def read(self, size=-1):
            self.total += len(data := super().read(size))
            return data

    packed = Counting(gzip.compress(saved({str(n): torch.randn(9000) for n in range(30)}, legacy=True)))
    with gzip.open(packed) as file:
        ckptcompat.load(file)
    assert packed.total == len(packed.getvalue())


@pytest.mark.parametrize("kind", OVER_A_FILE)
def test_the_file_under_a_stream_is_never_replaced(kind, stack):
    file = STREAMS[kind](saved(STATE), stack)
    before = Path("outer.bin").read_bytes()
    with pytest.raises(UsageError, match="would replace the input"):
        ckptcompat.migrate(file, "outer.bin", overwrite=True)
    assert Path("outer.bin").read_bytes() == before


@pytest.mark.parametrize("kind", [kind for kind in OVER_A_FILE if kind != "file"])
def test_a_stream_that_breaks_is_unreadable(kind, stack):
    file = STREAMS[kind](saved({"w": torch.randn(50_000)}), stack)
    os.truncate("outer.bin", 100_000)
    with pytest.raises(UnreadableError, match="cannot read it"):
        ckptcompat.load(file)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tar", "bare"])
def test_verify_takes_a_stream_to_its_process(kind, stack):
    file = STREAMS[kind](saved(torch.nn.Linear(2, 3).state_dict()), stack)
    report = ckptcompat.verify(lambda: torch.nn.Linear(2, 3), file, inputs=["4x2"], devices="cpu")
    assert (report.verdict, file.tell()) == ("pass", 0)
