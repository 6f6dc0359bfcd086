import io
import math
import os
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save as as_safetensors

import ckptcompat
from ckptcompat import Layer, Rename, UnreadableError
from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.core.options.flags import as_flags

from fixtures import models
from tests.support import samples
from tests.support.helpers import MAIN, cli, cli_json, fixture, migrated, python, saved, zipped
from tests.support.strategies import DTYPES, tensors, trees

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def inspected(data, **options):
    return ckptcompat.inspect(io.BytesIO(data), **options)


def test_inspect_describes_a_training_checkpoint():
    report = ckptcompat.inspect(fixture(MAIN))
    assert (report.container, report.origin.earliest, report.origin.latest) == ("legacy", "0.1.11", "0.3.1")
    assert [(part.path, part.kind) for part in report.parts] == [
        ("state_dict", "state dict"),
        ("optimizer", "optimizer"),
    ]
    assert {"argparse.Namespace", "numpy.dtype"} <= {code.name for code in report.code if not code.routine}
    assert report.changes == ckptcompat.migrate(fixture(MAIN), dry_run=True).changes
    # As stored: no rule has touched it.
    assert {tensor.name: tensor.shape for tensor in report.tensors}["state_dict.module.pre.weight_g"] == (1,)

    with spelled_by(as_flags):
        document = ckptcompat.inspect(fixture(MAIN)).to_dict()
    assert cli_json("inspect", fixture(MAIN)) == {
        "format": 1,
        "command": "inspect",
        "exit_code": 0,
        **document,
    }
    text = cli("inspect", fixture(MAIN)).stdout
    for expected in ("0.1.11 to 0.3.1", "argparse.Namespace", "module-prefix", "Tensor data was not read"):
        assert expected in text


def test_inspect_shows_sizes_ties_and_shared_storage():
    base = torch.ones(2, 3)
    report = ckptcompat.inspect({"a": base, "b": base.detach(), "c": base[1], "d": torch.ones(5).half()})
    assert [(t.name, t.nbytes, t.tied_to, t.shares_storage_with) for t in report.tensors] == [
        ("a", 24, None, None),
        ("b", 24, "a", None),
        ("c", 12, None, "a"),
        ("d", 10, None, None),
    ]


def test_inspect_shows_layers_and_source_as_text():
    Path("old.pth").write_bytes(saved(models.skip(), legacy=True))
    report = ckptcompat.inspect("old.pth")
    assert report.layers == tuple(
        Layer(name, f"{type(layer).__module__}.{type(layer).__name__}")
        for name, layer in models.skip().named_modules()
    )
    assert "class Skip(nn.Module):" not in cli("inspect", "old.pth").stdout
    assert "| class Skip(nn.Module):" in cli("inspect", "old.pth", "--source").stdout
    assert any(
        "def forward" in source.text for source in inspected(samples.scripted(samples.network())).sources
    )


def test_inspect_names_code_in_every_pickle_that_torch_would_run():
    payload = f"c{os.mkdir.__module__}\nmkdir\n(Vit-ran\ntR0".encode()
    version = pickle.dumps(1001, 2)

    def poisoned(value):
        return saved(value, legacy=True).replace(version, version[:2] + payload + version[2:], 1)

    class Embedded:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (poisoned(torch.ones(1).storage()),)

    for data in (poisoned(1), saved(Embedded())):
        assert f"{os.mkdir.__module__}.mkdir" in {
            code.name for code in inspected(data).code if not code.routine
        }
        assert not Path("it-ran").exists()
        torch.load(io.BytesIO(data), weights_only=False)
        Path("it-ran").rmdir()  # The payload must be one that works.


class Counting(io.BytesIO):
    total = 0

    def read(self, length=-1):
        data = super().read(length)
        self.total += len(data)
        return data


@pytest.mark.parametrize(
    "save",
    [
        saved,
        lambda state: saved(state, legacy=True),
        as_safetensors,
        lambda state: samples.tarred({"w": saved(state)}),
    ],
    ids=["zip", "legacy", "safetensors", "tar archive"],
)
def test_inspect_reads_tensor_data_only_when_asked(save):
    data = save({"w": torch.ones(1 << 20)})
    for check_data in (False, True):
        file = Counting(data)
        assert ckptcompat.inspect(file, check_data=check_data).data_checked == check_data
        assert file.total > 4 << 20 if check_data else file.total < 100_000


def test_inspect_and_a_diff_of_equal_files_import_neither_torch_nor_numpy():
    script = "import ckptcompat as c, sys; p = sys.argv[1]; c.inspect(p); c.diff(p, p); print(*sys.modules)"
    imported = set(python("-c", script, fixture(MAIN)).stdout.split())
    assert "ckptcompat.api.diff" in imported
    assert not imported & {"torch", "numpy"}


def test_checking_data_finds_nan_infinity_and_damage():
    state = {
        "nan": torch.tensor([1, math.nan]).bfloat16(),
        "mask": torch.tensor([-math.inf]),
        "n": torch.tensor([77]),
    }
    torch.save(state | samples.special_tensors(), "old.pth")
    assert cli("inspect", "old.pth").exit_code == 0
    document = cli_json("inspect", "old.pth", "--check-data")
    assert document["exit_code"] == 1
    assert [(f["names"], f["severity"]) for f in document["findings"]] == [
        (["nan"], "fail"),
        (["mask"], "warn"),
    ]

    flipped = saved(state).replace(b"M" + bytes(7), b"L" + bytes(7))
    inspected(flipped)
    with pytest.raises(UnreadableError, match="data of n fails its CRC"):
        inspected(flipped, check_data=True)


def test_text_from_a_file_stays_text():
    text = "\x1b[2J[bold]\x9b"
    Path("a").write_bytes(as_safetensors({text: torch.ones(1)}, {text: text}))
    Path("b").write_bytes(zipped(f"\x80\x02]c{text}\n{text}\na.".encode().replace(b"\xc2\x80", b"\x80")))
    for arguments in (["inspect", "a"], ["inspect", "b", "--all"], ["diff", "a", "b"]):
        output = cli(*arguments).stdout
        assert "\\x1b[2J[bold]\\x9b" in output
        assert output.replace("\n", "").isprintable()


@given(tree=trees, legacy=st.booleans())
def test_a_tree_equals_itself_in_another_container(tree, legacy):
    assert ckptcompat.diff(io.BytesIO(saved(tree, legacy=legacy)), io.BytesIO(pickle.dumps(tree, 4))).is_same


@given(one=tensors(), dtype=st.sampled_from(DTYPES))
def test_the_largest_difference_is_the_one_that_torch_finds(one, dtype):
    other = (torch.randn(one.shape) * 50).to(dtype)
    differences = (one.detach().to(torch.complex128) - other.to(torch.complex128)).abs().flatten().tolist()
    changed = ckptcompat.diff({"w": one}, {"w": other}).changed
    found = changed[0].largest_difference if changed else 0
    assert found == pytest.approx(max(differences, default=0))


def test_diff_reports_every_kind_of_change():
    moved, large = torch.randn(3), torch.zeros(600_000)
    old = {
        "same": moved + 1,
        "gone": torch.ones(7),
        "a.w": moved,
        "shape": torch.ones(2),
        "dtype": torch.ones(2),
    }
    new = {
        "same": moved + 1,
        "come": torch.ones(8),
        "b.w": moved,
        "shape": torch.ones(3),
        "dtype": torch.ones(2).half(),
    }
    torch.save(old | {"large": large, "epoch": 1}, "a")
    large[-1] = 0.25
    Path("b").write_bytes(saved(new | {"large": large, "epoch": 2}, legacy=True))

    report = ckptcompat.diff("a", "b")
    assert (report.removed, report.added, report.renamed) == (("gone",), ("come",), (Rename("a.w", "b.w"),))
    assert [(item.name, item.kinds, item.largest_difference) for item in report.changed] == [
        ("shape", ("shape",), None),
        ("dtype", ("dtype",), 0),
        ("large", ("values",), 0.25),
        ("epoch", ("values",), None),
    ]
    assert cli_json("diff", "a", "b").items() >= (report.to_dict() | {"exit_code": 1, "equal": 2}).items()
    assert "large: float32 [600000], differs by up to 0.25" in cli("diff", "a", "b").stdout
    assert cli("diff", "a", "a").exit_code == 0


def test_diff_pairs_keys_across_a_wrapper_even_when_their_values_changed():
    report = ckptcompat.diff({"module._orig_mod.fc.w": torch.ones(2)}, {"fc.w": torch.zeros(2)})
    assert report.renamed == (Rename("module._orig_mod.fc.w", "fc.w"),)
    assert report.changed[0].largest_difference == 1


def test_diff_never_guesses_between_equal_tensors():
    old, new = ({f"{name}.bias": torch.zeros(2) for name in names} for names in (["a", "b"], ["c", "d"]))
    assert ckptcompat.diff(old, new).renamed == ()
    old, new = ({f"{top}.{n}.bias": torch.zeros(2) for n in range(2)} for top in ("a", "b"))
    assert ckptcompat.diff(old, new).renamed == (
        Rename("a.0.bias", "b.0.bias"),
        Rename("a.1.bias", "b.1.bias"),
    )


def test_diff_compares_a_selected_state_dict_with_bare_weights():
    migrated(fixture(MAIN))
    ckptcompat.migrate(fixture(MAIN), "weights.safetensors")
    assert cli("diff", "new.pth", "weights.safetensors", "--select", "state_dict").exit_code == 0
    assert cli("diff", "new.pth", "weights.safetensors", "--select", "wrong").exit_code == 2


def far_apart(value):
    return torch.sparse_coo_tensor([[0, 10**6 - value], [5, 5]], [1.0, value], (10**6, 10**6))


@pytest.mark.parametrize(
    ("one", "other", "largest"),
    [
        (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 3]), 2),
        (torch.tensor([math.nan]), torch.tensor([1.0]), math.inf),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), 1),
        (far_apart(2), far_apart(3), 3),
        (torch.eye(2).to_sparse(), torch.eye(2), 0),
        (torch.eye(2).to_sparse_bsr((1, 1)), (torch.eye(2).flip(0) * 3).to_sparse_bsr((1, 1)), 3),
        (*(torch.quantize_per_tensor(torch.tensor([s]), s, 0, torch.qint8) for s in (1.0, 0.5)), 0.5),
    ],
    ids=["both NaN", "one NaN", "large integers", "huge sparse", "sparse and dense", "blocks", "scales"],
)
def test_the_largest_difference_of_unusual_values(one, other, largest):
    assert ckptcompat.diff({"w": one}, {"w": other}).changed[0].largest_difference == largest


def test_diff_names_the_file_that_is_damaged():
    data = saved({"w": torch.tensor([77])})
    Path("sound").write_bytes(data)
    Path("damaged").write_bytes(data.replace(b"M" + bytes(7), b"L" + bytes(7)))
    for pair in (("sound", "damaged"), ("damaged", "sound")):
        with pytest.raises(UnreadableError, match=r"^damaged: .*CRC"):
            ckptcompat.diff(*pair)
