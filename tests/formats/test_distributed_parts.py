"""Reading part of a distributed checkpoint's tensor, and an optimizer that was saved flattened."""

import copy
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed._tensor import Shard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError
from ckptcompat.core.errors import JoinError
from ckptcompat.files.zip import reader as zip_reader
from ckptcompat.formats.multi import assembly
from ckptcompat.pipeline.opening import open_source

from tests.support import cluster
from tests.support.helpers import migrated
from tests.support.simulated_ranks import save_as_ranks

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch cannot shard without communicating"),
]
FLATTENED = "fsdp2-dcp-flattened-w2"


def save(tensor, mesh, axes, folder="folder"):
    placements = [Shard(axis) for axis in axes]
    save_as_ranks({"w": tensor}, mesh, lambda *_: placements, lambda: dcp.FileSystemWriter(folder))


def test_any_range_of_any_grid():
    rng = random.Random(0)
    for number in range(8):
        tensor = torch.randn([rng.randint(1, 9) for _ in range(3)])
        mesh = rng.randint(1, 3), rng.randint(1, 2)
        save(tensor, mesh, rng.sample(range(3), 2), f"folder{number}")
        with open_source(f"folder{number}") as opened:
            storage, expected = opened.checkpoint.root["w"].storage, tensor.numpy().tobytes()
            for start, end in (sorted(rng.choices(range(len(expected) + 1), k=2)) for _ in range(20)):
                assert b"".join(storage.part(start, end - start)) == expected[start:end]


def test_a_range_of_a_chunk_that_is_not_in_row_order():
    tensor = torch.randn(5, 7).t()
    dcp.save({"w": tensor}, checkpoint_id="folder", no_dist=True)
    with open_source("folder") as opened:
        assert b"".join(opened.checkpoint.root["w"].storage.part(22, 50)) == tensor.numpy().tobytes()[22:72]


def test_only_the_chunks_of_a_part_are_read_and_trust_skips_their_check():
    tensor = torch.randn(4, 2000)
    save(tensor, (4,), [0])
    data, damaged = tensor.numpy().tobytes(), Path("folder/__3_0.distcp")
    damaged.write_bytes(damaged.read_bytes().replace(data[-8:], bytes(8)))
    with open_source("folder") as opened:
        assert opened.checkpoint.layout.world_size == 4
        storage = opened.checkpoint.root["w"].storage
        assert b"".join(storage.part(8000, 16000)) == data[8000:24000]
        with pytest.raises(UnreadableError, match=r"__3_0\.distcp.*CRC"):
            b"".join(storage.part(24000, 4))
        for source in storage.sources():
            source.trust()
        assert b"".join(storage.part(24000, 4)) == data[24000:24004]


def test_no_crc_is_checked_twice_though_few_chunks_stay_parsed(monkeypatch):
    save(torch.randn(6, 6000), (3,), [1])
    checked, crc32 = [], zip_reader.crc32
    monkeypatch.setattr(
        zip_reader, "crc32", lambda data, *crc: checked.append(len(data)) or crc32(data, *crc)
    )
    monkeypatch.setattr(assembly, "_MOST_PARSED", 1)
    with open_source("folder") as opened:
        storage = opened.checkpoint.root["w"].storage
        for row in range(6):
            b"".join(storage.part(row * 24000, 24000))
        storage.check()
    assert sum(length for length in checked if length > 4096) == storage.nbytes


def test_a_missing_file_is_refused_by_its_rank():
    save(torch.randn(6), (3,), [0])
    Path("folder/__2_0.distcp").unlink()
    with pytest.raises(JoinError, match="rank 2") as caught:
        migrated("folder")
    assert (caught.value.layout.world_size, caught.value.layout.missing_ranks) == (3, (2,))


def test_a_flattened_optimizer_is_renamed_and_resumes():
    result, report = migrated(cluster.source(FLATTENED), rename={"blocks": "layers"})
    assert "blocks" not in repr(result)
    assert "layers.0.up.weight" in result["optimizer"]["state"]
    assert "read/ranks" not in [change.rule for change in report.changes]  # The scheduler counts the groups.

    optimizer = cluster.optimizer_for(model := cluster.tiny())
    ckptcompat.load_state_dict(model, cluster.source(FLATTENED), optimizer=optimizer)
    cluster.assert_moments(model, optimizer, FLATTENED)
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [(0.0025, 0.1), (0.005, 0.0)]


class Run:
    """Three layers of one shape, so that no mix-up shows by shape. `groups` has layers and their rate."""

    def __init__(self, groups, is_named=False, has_scheduler=True):
        self.model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
        named = list(self.model.named_parameters())
        listed = [
            {"params": [x if is_named else x[1] for x in named if x[0][0] in layers], "lr": rate}
            for layers, rate in groups
        ]
        self.optimizer = torch.optim.AdamW(listed)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.9**step)
        self.live = {"optimizer": self.optimizer} | ({"scheduler": self.scheduler} if has_scheduler else {})

    def train(self):
        for _ in range(2):
            self.optimizer.zero_grad()
            self.model(torch.ones(3)).square().sum().backward()
            self.optimizer.step()
            self.scheduler.step()
        return self.model.state_dict()

    def save(self):
        self.train()
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        weights, flat = copy.deepcopy(get_state_dict(self.model, self.optimizer, options=options))
        state = {"model": weights, "optimizer": flat}
        if "scheduler" in self.live:
            state["scheduler"] = self.scheduler.state_dict()
        dcp.save(state, checkpoint_id="folder", no_dist=True)


@pytest.mark.parametrize(
    ("groups", "options", "expected", "is_assumed"),
    [
        ([("0", 0.1), ("1", 0.2), ("2", 0.1)], {}, ["0", "1", "2"], False),
        ([("2", 0.1), ("01", 0.2)], {"has_scheduler": False}, ["2", "01"], True),
        ([("0", 0.1), ("12", 0.1)], {}, ["012"], True),
        ([("0", 0.1), ("12", 0.1)], {"is_named": True}, ["0", "12"], False),
        ([("0", torch.tensor(0.1)), ("12", torch.tensor(0.2))], {}, ["0", "12"], False),
    ],
)
def test_groups_are_rebuilt(groups, options, expected, is_assumed):
    Run(groups, **options).save()
    result, report = migrated("folder")
    names = [[f"{n}.{leaf}" for n in layers for leaf in ("weight", "bias")] for layers in expected]
    assert [group["params"] for group in result["optimizer"]["param_groups"]] == names
    assert any(change.rule == "read/ranks" for change in report.changes) == is_assumed


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ([("02", 0.1), ("1", 0.1)], [("02", 0.1), ("1", 0.1)]),
        ([("0", 0.1), ("1", 0.1), ("2", 0.3)], [("0", 0.1), ("1", 0.1), ("2", 0.3)]),
        ([("0", 0.1), ("1", 0.2), ("2", 0.3)], [("2", 0.5), ("0", 0.5), ("1", 0.5)]),
        ([("0", 0.1), ("1", 0.2), ("2", 0.1)], [("02", 0.5), ("1", 0.5)]),
    ],
)
def test_training_goes_on_as_it_would_have_in_the_live_groups(saved, live):
    (first := Run(saved)).save()
    second = Run(live)
    report = ckptcompat.load_state_dict(second.model, "folder", **second.live)
    assert ("optimizer/order", "assumed") in [(change.rule, change.grade) for change in report.changes]
    torch.testing.assert_close(second.train(), first.train(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ([("0", 0.1), ("12", 0.2)], [("01", 0.1), ("2", 0.2)]),
        # The scheduler's three rates go by position, and two of the groups cannot be told apart.
        ([("0", 0.1), ("1", 0.1), ("2", 0.3)], [("2", 0.3), ("0", 0.1), ("1", 0.1)]),
    ],
)
def test_groups_that_would_change_a_rate_are_refused(saved, live):
    Run(saved).save()
    second = Run(live)
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(second.model, "folder", **second.live)


def test_nested_state_is_restored_and_weights_with_such_names_are_not():
    flat = {"state.a.w.factors.0": torch.ones(2), "state.a.w.step": 3, "param_groups.a.w.lr": 0.1}
    weights = {"state.0.weight": torch.ones(1), "param_groups.0.weight": torch.ones(1)}
    dcp.save({"optimizer": flat, "model": weights}, checkpoint_id="folder", no_dist=True)
    result = migrated("folder")[0]
    torch.testing.assert_close(
        result["optimizer"]["state"], {"a.w": {"factors": {"0": torch.ones(2)}, "step": 3}}
    )
    assert result["model"].keys() == weights.keys()
