import errno
import io
import os
import stat
import struct
import zipfile
from pathlib import Path

import pytest
import torch

import ckptcompat
from ckptcompat import UsageError, WriteError
from ckptcompat.files.zip import writer

from tests.support.helpers import MAIN, assert_same, fixture, migrated, old_file, rezipped, saved


def data_offsets(path):
    data = Path(path).read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert {info.compress_type for info in archive.infolist()} == {zipfile.ZIP_STORED}
        starts = [info.header_offset for info in archive.infolist()]
    return [start + 30 + sum(struct.unpack_from("<HH", data, start + 26)) for start in starts]


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("zip64", [False, True])
def test_records_are_stored_and_aligned(zip64, monkeypatch):
    if zip64:
        monkeypatch.setattr(writer, "_ZIP64_FROM", 1000)
    tensors = [torch.arange(length, dtype=torch.uint8) for length in (*range(0, 200, 7), 3 << 20)]
    migrated(saved(tensors))
    assert {offset % 64 for offset in data_offsets("new.pth")} == {0}
    assert (b"PK\x06\x06" in Path("new.pth").read_bytes()) == zip64
    assert_same(torch.load("new.pth", mmap=True, weights_only=True), tensors)


def test_the_same_content_gives_the_same_bytes():
    outputs = set()
    for name in ("a", "another name"):
        text = "".join(["sa", "me"])
        torch.save(
            {"w": torch.ones(3), "set": set("abcdef"), "x": [text, text if name == "a" else "same"]}, name
        )
        outputs.add(Path(ckptcompat.migrate(name).destination).read_bytes())
    assert len(outputs) == 1


def test_a_mapping_can_be_the_source():
    result, _ = migrated({"module.w": torch.ones(2)})
    assert_same(result, {"w": torch.ones(2)})


def test_an_existing_output_is_replaced_only_on_request():
    Path("new.pth").write_text("precious")
    with pytest.raises(WriteError, match="overwrite=True"):
        ckptcompat.migrate(fixture(MAIN), "new.pth")
    assert Path("new.pth").read_text() == "precious"
    assert migrated(fixture(MAIN))[0]["epoch"] == 5


def test_an_output_that_appears_meanwhile_is_not_replaced():
    with pytest.raises(WriteError, match="already exists"):
        ckptcompat.migrate(fixture(MAIN), "new.pth", progress=lambda *_: Path("new.pth").write_text("theirs"))
    assert Path("new.pth").read_text() == "theirs"
    assert files() == ["new.pth"]


@pytest.mark.parametrize("link", [os.link, os.symlink, None])
def test_the_input_is_never_the_output(link):
    source = old_file()
    if link:
        link(source, "alias.pth")
    with pytest.raises(UsageError, match="replace the input"):
        ckptcompat.migrate(source, "alias.pth" if link else source.resolve(), overwrite=True)
    with source.open("rb") as stream, pytest.raises(UsageError, match="replace the input"):
        ckptcompat.migrate(stream, source, overwrite=True)
    assert source.read_bytes() == fixture(MAIN).read_bytes()


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), WriteError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_midway_keeps_the_old_output(fault, raised):
    def fail(done, total):
        raise fault

    Path("new.pth").write_text("precious")
    with pytest.raises(raised):
        ckptcompat.migrate(fixture(MAIN), "new.pth", overwrite=True, progress=fail)
    assert files() == ["new.pth"]
    assert Path("new.pth").read_text() == "precious"


@pytest.mark.parametrize("zeros_after", [0, 5_000_000], ids=["at the end", "while writing"])
def test_data_that_does_not_read_back_is_not_kept(monkeypatch, zeros_after):
    marker = torch.full((4,), 1234.5)

    def corrupt_on_sync(descriptor):
        (temporary,) = Path().glob("*/*/new.pth")
        with temporary.open("r+b") as file:
            if (place := file.read(4096).find(marker.numpy().tobytes())) >= 0:
                file.seek(place)
                file.write(bytes(16))

    monkeypatch.setattr(os, "fsync", corrupt_on_sync)
    with pytest.raises(WriteError, match="does not read back"):
        migrated(saved([marker, torch.zeros(zeros_after)]))
    assert files() == []


def test_progress_runs_up_to_its_total():
    calls = []
    ckptcompat.migrate(fixture(MAIN), "new.pth", progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > 0


def test_the_output_has_ordinary_permissions():
    Path("ordinary").touch()
    migrated(fixture(MAIN))
    assert stat.S_IMODE(Path("new.pth").stat().st_mode) == stat.S_IMODE(Path("ordinary").stat().st_mode)


def test_a_newer_record_of_origin_is_not_misread():
    migrated(fixture(MAIN))
    newer = rezipped(
        Path("new.pth").read_bytes(), lambda _, record: record.replace(b'"format": 1', b'"format": 2')
    )
    with pytest.raises(ckptcompat.UnreadableError, match="Upgrade"):
        migrated(newer)


def test_more_tensors_than_a_plain_zip_can_count():
    buffer = io.BytesIO()
    archive = writer.ZipWriter(buffer, lambda _: None)
    for number in range(70_000):
        archive.add(b"%d" % number, 1, [b"x"])
    archive.close()
    assert zipfile.ZipFile(buffer).read("69999") == b"x"
