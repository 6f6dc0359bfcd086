"""Releases that cannot be installed: today's layers with fields taken away, judged by the formula."""

import copy
import io

import pytest
import torch
from packaging.version import Version
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.spectral_norm import SpectralNorm

import ckptcompat
from ckptcompat.core.reports import Origin
from ckptcompat.models.layers import layer_class, restore
from ckptcompat.models.layers.history import HISTORY

MARKS = {
    "_forward_pre_hooks": "0.2",
    "_state_dict_hooks": "1.0",
    "_non_persistent_buffers_set": "1.6",
    "_is_full_backward_hook": "1.8",
    "_load_state_dict_post_hooks": "1.12",
}
close = torch.testing.assert_close


def aged(layer, release, *absent, written_by=None, **present):
    """The layer as restored from that release's fields, and the grade of each change that is not exact."""
    absent = {*absent, *(name for name, first in MARKS.items() if Version(release) < Version(first))}
    fields = {name: value for name, value in vars(layer).items() if name not in absent} | present
    for name in ("_parameters", "_buffers"):
        fields[name] = {key: value for key, value in fields[name].items() if key not in absent}
    restored = type(layer).__new__(type(layer))
    changes = restore(restored, fields, Origin(written_by or release, written_by or release, ()))
    return restored, {change.rule: change.grade for change in changes if change.grade != "exact"}


def with_statistics(layer):
    layer.running_mean.normal_()
    layer.running_var.uniform_(1, 2)
    return layer.eval()


def test_the_table_is_in_order_of_release():
    releases = [Version(step.release) for step in HISTORY if step.release != "any"]
    assert releases == sorted(releases)


@pytest.mark.parametrize(
    ("layer", "release", "absent", "present"),
    [
        (nn.Upsample(scale_factor=2, mode="bilinear"), "0.3.1", [], {}),
        (nn.UpsamplingBilinear2d(scale_factor=2), "0.1.12", ["mode"], {"size": (None, None)}),
    ],
)
def test_bilinear_upsampling_aligned_corners(layer, release, absent, present):
    old, notes = aged(layer, release, "align_corners", "recompute_scale_factor", "name", *absent, **present)
    close(old(torch.tensor([[[[0.0, 3.0]]]]))[0, 0, 0], torch.tensor([0.0, 1, 2, 3]))
    assert not notes


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    ("layer", "absent", "inputs"),
    [
        (nn.Embedding(3, 2), ["sparse"], "labels"),
        (nn.EmbeddingBag(3, 2), ["sparse"], "bags"),
        (nn.CrossEntropyLoss(), ["ignore_index", "reduction"], "flat labels"),
        (nn.AvgPool3d(2), ["padding", "ceil_mode", "count_include_pad"], "volume"),
        (nn.LogSoftmax(), ["dim"], "flat"),
        (nn.ZeroPad2d(1), ["value"], "volume"),
        (nn.PoissonNLLLoss(log_input=False, eps=0), ["eps"], "flat flat"),
        (nn.PairwiseDistance(keepdim=True), ["keepdim"], "flat flat"),
        (nn.BCEWithLogitsLoss(), ["pos_weight"], "flat flat"),
        (nn.AlphaDropout(0), ["inplace"], "flat"),
    ],
)
def test_a_setting_that_came_before_1_0(layer, absent, inputs):
    values = {"flat": torch.rand(2, 3), "volume": torch.rand(1, 3, 3, 3), "labels": torch.tensor([0, 2])}
    given = [(values | {"bags": torch.tensor([[0, 2]])})[name] for name in inputs.split()]
    old, notes = aged(layer, "0.1.12", *absent)
    assert (repr(old), notes) == (repr(layer), {})
    assert torch.equal(old(*given), layer(*given))


def test_nearest_upsampling_has_no_corners_to_align():
    old, _ = aged(nn.Upsample(scale_factor=2), "0.3.1", "align_corners", "recompute_scale_factor")
    assert old(torch.tensor([[[0.0, 3.0]]])).tolist() == [[[0, 0, 3, 3]]]


def test_an_old_fractional_scale_in_a_newer_file_is_an_assumption():
    old, notes = aged(nn.Upsample(scale_factor=1.5), "1.4", "recompute_scale_factor", written_by="1.6")
    assert old.recompute_scale_factor
    assert notes == {"layer/scale-factor": "assumed"}


@pytest.mark.parametrize(
    ("release", "present", "uses_statistics", "grade"),
    [
        ("0.3.1", {}, False, "lossy"),
        ("0.3.1", {"use_running_stats": True}, True, "lossy"),
        ("0.1.12", {}, True, "assumed"),
    ],
)
def test_instance_norm(release, present, uses_statistics, grade):
    layer, x = with_statistics(nn.InstanceNorm1d(3, track_running_stats=True)), torch.randn(2, 3, 9)
    old, notes = aged(layer, release, "track_running_stats", "num_batches_tracked", **present)
    close(old(x), layer(x) if uses_statistics else F.instance_norm(x))
    nn.InstanceNorm1d(3, track_running_stats=uses_statistics).load_state_dict(old.state_dict())
    assert notes == {"layer/instance-norm-stats": grade}


def test_batch_norm_trains_and_counts():
    layer, x = with_statistics(nn.BatchNorm1d(3)), torch.randn(5, 3)
    old, notes = aged(copy.deepcopy(layer), "0.3.1", "track_running_stats", "num_batches_tracked")
    close(old.train()(x), layer.train()(x))
    close(old.state_dict(), layer.state_dict())
    assert not notes


class Frozen(nn.BatchNorm1d):
    def forward(self, x):
        return x - self.running_mean


class Padded(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(F.pad(x, (1, 1), self.padding_mode), self.weight)


def test_an_author_s_forward_keeps_the_fields_that_it_may_read():
    frozen, x = with_statistics(Frozen(3)), torch.randn(2, 3, 3)
    old, notes = aged(frozen, "1.4", track_running_stats=False)
    assert torch.equal(old(x), frozen(x))
    assert notes == {"layer/batch-norm-untracked": "undecided"}
    padded = Padded(3, 1, 3, padding_mode="reflect")
    old, notes = aged(padded, "1.4", "_reversed_padding_repeated_twice")
    assert torch.equal(old(x), padded(x))
    assert notes == {"layer/padding-mode": "undecided"}


def test_release_1_5_0_padded_the_other_axis():
    layer = nn.Conv2d(6, 1, 3, padding=(0, 1), padding_mode="circular")
    old, _ = aged(layer, "1.5", "_reversed_padding_repeated_twice", _padding_repeated_twice=(0, 0, 1, 1))
    assert old(torch.zeros(1, 6, 20, 10)).shape == (1, 1, 20, 8)


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        ({"size_average": True}, 2.5),
        ({"size_average": False}, 5),
        ({"size_average": False, "reduce": False}, [1, 4]),
        ({"reduction": "elementwise_mean"}, 2.5),
    ],
)
def test_losses_reduce_as_they_did(present, expected):
    old, _ = aged(nn.MSELoss(), "0.4.0", "reduction", **present)
    assert old(torch.tensor([1.0, 2.0]), torch.zeros(2)).tolist() == expected


@pytest.mark.parametrize(
    ("reduction", "notes"), [("sum", {"layer/multi-label-loss": "undecided"}), ("mean", {})]
)
def test_the_multi_label_loss_changed_unless_it_is_a_mean(reduction, notes):
    assert aged(nn.MultiLabelSoftMarginLoss(reduction=reduction), "0.4.1")[1] == notes


@pytest.mark.parametrize(
    ("release", "is_open"), [("1.7", False), ("1.10", False), ("1.11", True), ("1.12", False)]
)
def test_only_1_11_leaves_dropout_2d_open(release, is_open):
    assert bool(aged(nn.Dropout2d(), release)[1]) == is_open


def test_an_rnn_that_held_its_weights_in_a_list():
    layer, x = nn.GRU(4, 3, 2, bias=False, batch_first=True, bidirectional=True), torch.randn(2, 5, 4)
    absent = "_all_weights", "_flat_weights", "_flat_weights_names", "_flat_weight_refs", "proj_size"
    old, notes = aged(layer, "0.1.8", *absent, all_weights=layer.all_weights, batch_first=1)
    close(old(x), layer(x))
    assert not notes


def test_attention_of_1_1():
    layer, x = nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    old, notes = aged(layer, "1.1", "kdim", "vdim", "_qkv_same_embed_dim", "batch_first", "q_proj_weight")
    close(old(x, x, x), layer(x, x, x))
    assert not notes


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("settings", [{}, {"norm_first": True}, {"activation": F.silu}, {"nhead": 1}])
@pytest.mark.parametrize("enabled", [True, False])
@torch.no_grad()
def test_an_encoder_gives_the_same_at_padded_positions(settings, enabled):
    block = nn.TransformerEncoderLayer(
        4, **{"nhead": 2, "dim_feedforward": 6, "batch_first": True} | settings
    )
    layer = nn.TransformerEncoder(block, 1, enable_nested_tensor=enabled).eval()
    x, mask = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    old, _ = aged(layer, "1.13", "use_nested_tensor")
    close(old(x, src_key_padding_mask=mask), layer(x, src_key_padding_mask=mask))


def test_a_decoder_layer_keeps_an_activation_that_is_a_module():
    layer, x = nn.TransformerDecoderLayer(4, 2, 6, activation=nn.Tanh()).eval(), torch.randn(3, 2, 4)
    old, _ = aged(layer, "2.0")
    close(old(x, x), layer(x, x))
    close(copy.deepcopy(old)(x, x), layer(x, x))


def test_lists_and_dicts_of_parameters():
    one, two = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))
    assert list(aged(nn.ParameterList([one, two]), "1.8", "_size")[0]) == [one, two]
    assert dict(aged(nn.ParameterDict({"a": one}), "1.8", "_keys")[0].items()) == {"a": one}


def test_plain_tensors_become_parameters_and_stay_tied():
    weight = torch.ones(2, 2, requires_grad=True)
    old, _ = aged(nn.Linear(2, 2), "0.4.0", _parameters={"weight": weight, "bias": None})
    assert old.weight is weight
    assert type(weight) is nn.Parameter
    assert weight.requires_grad


def test_names_with_dots():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    old, notes = aged(nn.Sequential(), "0.3.1", _modules={"fc.1": first, "fc2": second})
    old.load_state_dict(old.state_dict())
    assert list(old.named_children()) == [("fc1", first), ("fc2", second)]
    assert notes == {"layer/dotted-names": "assumed"}
    old, notes = aged(nn.Sequential(), "0.3.1", _modules={"fc.1": first, "fc1": second})
    assert list(old) == [first, second]
    assert notes == {"layer/dotted-names": "undecided"}


@pytest.mark.parametrize(("dim", "saved"), [(None, None), (2, -1), (None, -1), (0, 0)])
def test_the_axis_of_weight_norm(dim, saved):
    layer, x = nn.utils.weight_norm(nn.Conv1d(2, 3, 4), dim=dim), torch.randn(1, 2, 6)
    expected = layer(x)
    next(iter(layer._forward_pre_hooks.values())).dim = saved
    close(aged(layer, "0.3.1")[0](x), expected)


@pytest.mark.parametrize("was_stepped", [False, True])
def test_spectral_norm_without_v(was_stepped):
    original, u, x = nn.Parameter(torch.randn(3, 4)), F.normalize(torch.randn(3), dim=0), torch.randn(2, 4)
    original.data[0, 0] = 0
    weight = original.detach() / 1.7
    original.data += was_stepped * torch.randn(3, 4) / 100
    fields = {
        "_parameters": {"weight_orig": original, "bias": None},
        "_buffers": {"weight": weight, "weight_u": u},
    }
    layer = nn.Linear(4, 3).eval()
    layer._forward_pre_hooks[0] = SpectralNorm()
    old, notes = aged(layer, "0.4.1", **fields)
    old.load_state_dict(old.state_dict())
    close(old(x), x @ weight.T)
    assert old.weight_orig is original
    assert notes == ({"layer/spectral-norm-v": "lossy"} if was_stepped else {})
    matrix = original.detach()
    v = F.normalize(u @ matrix, dim=0)
    close(old.train()(x), x @ matrix.T / (matrix @ v).norm())


@pytest.mark.filterwarnings("ignore:.*non-full backward hook")
def test_an_old_backward_hook_is_still_called():
    calls = []
    old, _ = aged(nn.Tanh(), "1.4", _backward_hooks={0: lambda *_: calls.append(1)})
    old(torch.ones(1, requires_grad=True)).backward()
    assert calls == [1]


@pytest.mark.parametrize(
    ("saved", "count", "left", "output"),
    [([0, 1], 0, [], 1), ([0, 1], 1, [0], 0), ([0, 1], 2, [0, 1], 1), ([1, 0], 1, [], 1)],
)
def test_data_parallel_keeps_the_gpus_that_are_there(monkeypatch, saved, count, left, output):
    layer = nn.DataParallel(nn.Linear(2, 2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    old, notes = aged(layer, "0.1.9", "dim", "src_device_obj", device_ids=saved, output_device=1)
    assert (old.device_ids, old.output_device, old.dim, bool(notes)) == (left, output, 0, left != saved)
    assert not left or old.src_device_obj == torch.device("cuda:0")


def test_distributed_data_parallel_comes_back_without_a_process_group(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model, x = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), torch.randn(3, 2)
        torch.save(model, "ddp.pth")
    finally:
        torch.distributed.destroy_process_group()
    with pytest.warns(ckptcompat.MigrationWarning, match="layer/distributed"):
        loaded = ckptcompat.torch_load("ddp.pth")
    close(loaded(x), model.module(x))
    close(torch.load(saved(loaded), weights_only=False).state_dict(), model.state_dict())


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def test_a_setting_that_no_step_gives_is_named():
    assert aged(nn.Conv2d(1, 1, 1), "0.1.5", "stride")[1] == {"layer/unknown-form": "undecided"}


def test_a_module_that_moved():
    assert layer_class("torch.quantization.stubs.QuantStub") is torch.ao.quantization.QuantStub
