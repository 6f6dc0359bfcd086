"""Adapters and bases that are odd or wrong, and the options beside `adapter`."""

import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError, UsageError
from ckptcompat.tensors import blocks

from tests.support.adapters import written
from tests.support.helpers import cli, grades, migrated


def factors(layer="fc", rows=3, columns=4, rank=2):
    return {
        f"{layer}.lora_A.weight": torch.randn(rank, columns),
        f"{layer}.lora_B.weight": torch.randn(rows, rank),
    }


def base(layer="fc", **more):
    return {f"{layer}.weight": torch.randn(3, 4), f"{layer}.bias": torch.randn(3), **more}


@settings(max_examples=25)
@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.integers(1, 40),
)
def test_any_shape_in_any_blocks(rows, columns, rank, is_turned, is_dora, is_strided, block):
    weight, tensors = torch.randn(rows, columns, dtype=torch.float64), factors("fc", rows, columns, rank)
    a, b = (tensor.double() for tensor in tensors.values())
    expected = weight + 3 / rank * b @ a
    if is_dora:
        tensors["fc.lora_magnitude_vector"] = magnitude = torch.rand(rows)
        expected = torch.nn.functional.normalize(expected) * magnitude[:, None]
    stored = weight.T if is_turned else weight
    stored = stored.T.contiguous().T if is_strided else stored.contiguous()
    witness = {"other.weight": torch.ones(2, 3), "other.bias": torch.ones(2 + is_turned)}
    adapter = written(tensors, r=rank, use_dora=is_dora, fan_in_fan_out=is_turned)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_ELEMENTS", block)
        state, _ = migrated({"fc.weight": stored, **witness}, adapter=adapter)
    torch.testing.assert_close(state["fc.weight"], expected.T if is_turned else expected)


def test_a_large_weight_is_never_held_whole():
    torch.save({"fc.weight": torch.zeros(8192, 1024)}, "base.pth")
    adapter = written(
        factors("fc", 8192, 1024) | {"fc.lora_magnitude_vector": torch.ones(8192)}, use_dora=True
    )
    tracemalloc.start()
    ckptcompat.migrate("base.pth", "out", adapter=adapter, format="dcp")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


@pytest.mark.parametrize(
    "options",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "loftq"},
        {"layer_replication": [[0, 2]]},
        {"target_parameters": ["experts.up"]},
        {"alora_invocation_tokens": [3]},
        {"of_a_later_release": 0},
    ],
)
def test_an_option_that_is_not_implemented(options):
    with pytest.raises(IncompatibleError, match=next(iter(options))):
        migrated(base(), adapter=written(factors(), **options))


def test_an_unknown_option_that_is_off():
    assert migrated(base(), adapter=written(factors(), one=None, other=False, third=[]))[1].destination


@pytest.mark.parametrize(
    "options",
    [{"r": 0}, {"r": None}, {"lora_alpha": float("nan")}, {"lora_alpha": 10**400}, {"use_dora": "no"},
     {"rank_pattern": {"(": 2}}, {"alpha_pattern": {"fc": "1"}}, {"modules_to_save": "fc"}],
)  # fmt: skip
def test_a_malformed_config(options):
    with pytest.raises(UnreadableError, match=next(iter(options))):
        migrated(base(), adapter=written(factors(), **options))


@pytest.mark.parametrize("text", ["", "[]", '{"r": 1, "r": 2}', "[" * 5000, " " * 10_000_001], ids=len)
def test_a_config_that_is_none(text):
    (written(factors()) / "adapter_config.json").write_text(text)
    with pytest.raises(UnreadableError, match=r"adapter_config\.json"):
        migrated(base(), adapter="adapter")


def test_a_pattern_that_would_take_years(monkeypatch):
    monkeypatch.setattr("ckptcompat.core.limits.PATTERN_SECONDS", 0.3)
    layer = "a" * 60
    with pytest.raises(UnreadableError, match="seconds"):
        migrated(base(layer), adapter=written(factors(layer), alpha_pattern={"(a+)+b": 1}))


def test_patterns_that_disagree_are_flagged():
    _, report = migrated(base(), adapter=written(factors(), alpha_pattern={"f.": 1, "fc": 2}))
    assert ("write/adapter", "assumed") in grades(report)


@pytest.mark.parametrize(
    ("state", "tensors", "options", "cause"),
    [
        (base(), factors() | factors("gone"), {}, "no tensor for.*gone"),
        (base(), factors() | {"norm.bias": torch.ones(3)}, {}, "no tensor for.*norm"),
        (base(), factors() | {"fc.lora_E": torch.ones(3)}, {}, "lora_E"),
        (base(), {"fc.lora_A.weight": torch.ones(2, 4)}, {}, "lacks.*lora_B"),
        (base(), {"fc.bias": torch.ones(3)}, {}, "no LoRA factors"),
        (base(), factors(), {"use_dora": True}, "lacks.*magnitude"),
        (base(), factors() | {"fc.lora_magnitude_vector": torch.ones(3)}, {}, "rules out"),
        (base(), factors(), {"r": 4}, "rank 4"),
        (base(), factors(rows=5), {}, "the base has"),
        (base(), factors() | {"fc.base_layer.bias": torch.ones(5)}, {}, "the base has"),
        (base(), factors() | {"fc.lora_B.weight": torch.full((3, 2), torch.nan)}, {}, "NaN"),
        ({"fc.weight": torch.ones(3, 4).half()}, factors(), {"lora_alpha": 1e9}, "does not fit float16"),
        ({"fc.weight": torch.ones(3, 4, dtype=torch.int8)}, factors(), {}, "quantized"),
        ({"fc.weight": torch.ones(3, 4).to(torch.float8_e4m3fn)}, factors(), {}, "quantized"),
        ({"fc.qweight": torch.ones(3, 1, dtype=torch.int32)}, factors(), {}, "qweight"),
        (base("one") | {"fc.weight": torch.ones(4, 4)}, factors(rows=4), {"fan_in_fan_out": True}, "square"),
        (base("teacher.fc") | base("student.fc"), factors(), {}, "several places"),
    ],
)
def test_what_does_not_fit_is_refused(state, tensors, options, cause):
    with pytest.raises(IncompatibleError, match=cause):
        migrated(state, adapter=written(tensors, **options))
    assert not Path("new.pth").exists()


def test_heads_that_old_releases_saved_without_listing_them():
    heads = {f"{layer}.weight": torch.randn(2, 3) for layer in ("pre_classifier", "classifier")}
    state, _ = migrated(base(), adapter=written(factors() | heads, task_type="SEQ_CLS"))
    torch.testing.assert_close({key: state[key] for key in heads}, heads)


def test_a_tie_that_was_ensured_is_never_broken():
    state = base()
    state["head.weight"] = state["fc.weight"]
    with pytest.raises(IncompatibleError, match="ensure_weight_tying"):
        migrated(state, adapter=written(factors(), ensure_weight_tying=True))


def test_a_weight_that_a_rule_turns_leaves_it_open():
    turn = '{ verb = "transpose", key = "fc.weight", axes = [1, 0] }'
    Path("turn.toml").write_text(f"format = 1\n[[cases]]\ntransforms = [{turn}]")
    with pytest.raises(IncompatibleError, match="before or after the rules"):
        migrated({"fc.weight": torch.randn(4, 4)}, adapter=written(factors(rows=4)), rules="turn.toml")


def test_a_rename_that_swaps_layers_leaves_it_open():
    state = base("one") | base("other")
    with pytest.raises(IncompatibleError, match="several places"):
        migrated(state, adapter=written(factors("one")), rename=["one=third", "other=one"])


def test_a_training_checkpoint():
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 3)})
    state, adapter = model.state_dict(), written(factors())
    whole = {
        "model": state,
        "ema": dict(state),
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
    }
    with pytest.raises(UsageError, match='select="ema"'):
        migrated(whole, adapter=adapter)
    result, report = migrated(whole, adapter=adapter, select="ema")
    assert torch.equal(result["model"]["fc.weight"], state["fc.weight"])
    assert not torch.equal(result["ema"]["fc.weight"], state["fc.weight"])
    assert [c.path for c in report.changes if c.grade == "undecided"] == ["optimizer"]


def test_the_options_beside_it():
    torch.save(base(), "base.pth")
    adapter = written(factors())
    assert ckptcompat.migrate("base.pth", adapter=adapter, dry_run=True).needs_migration
    assert not Path("base.migrated.pth").exists()
    first = ckptcompat.migrate("base.pth", adapter=adapter)
    assert ("write/adapter", "assumed") in grades(migrated(first.destination, adapter=adapter)[1]) - grades(
        first
    )
    assert cli("migrate", "base.pth", "--adapter", adapter, "--in-place").exit_code == 2
    assert cli("migrate", "base.pth", first.destination, "--adapter", adapter, "-o", "out/").exit_code == 2
    assert cli("migrate", "base.pth", "--adapter", "nowhere", "--force").exit_code == 3
    for file in adapter.iterdir():
        with pytest.raises(UsageError, match="replace the input"):
            ckptcompat.migrate("base.pth", file, adapter=adapter, overwrite=True)
    assert len(ckptcompat.load(adapter)) == 2
