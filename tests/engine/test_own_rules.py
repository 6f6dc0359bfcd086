"""Users' rule files, Python transforms, and the options for quick cases."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UsageError

from fixtures import models
from fixtures.models import Named
from tests.support.helpers import assert_same, cli, grades, migrated, quietly, train_step

W = torch.arange(6.0).view(2, 3)


def rule(*transforms, name="mine.toml"):
    Path(name).write_text(
        "".join(f"[[cases]]\ntransforms = [{{ {transform} }}]\n" for transform in transforms)
    )
    return name


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ('verb = "rename", key = "*.w", to = "net.*.weight"', {"net.a.weight": W}),
        (
            'verb = "add", key = "a.b", shape = [2], value = 1.5 }, { verb = "drop", key = "a.w"',
            {"a.b": torch.full((2,), 1.5)},
        ),
        ('verb = "reshape", key = "a.w", to = [-1, 2]', {"a.w": W.reshape(3, 2)}),
        ('verb = "transpose", key = "a.w"', {"a.w": W.t()}),
        (
            'verb = "split", key = "a.w", to = ["a.x", "a.y"], axis = -1, sizes = [1, 2]',
            {"a.x": W[:, :1], "a.y": W[:, 1:]},
        ),
        (
            'verb = "tie", key = "a.v", to = "a.w" }, {verb = "concatenate", keys = ["a.w", "a.v"], to = "b"',
            {"b": torch.cat([W, W])},
        ),
        ('verb = "cast", key = "**.w", to = "bfloat16"', {"a.w": W.bfloat16()}),
    ],
    ids=lambda value: value[8:12] if isinstance(value, str) else "",
)
@pytest.mark.parametrize("prefix", ["", "module."])
def test_each_verb_on_a_file_and_on_a_mapping(transform, expected, prefix):
    state = {f"{prefix}a.w": W.t().contiguous().t()}
    assert_same(migrated(state, rules=rule(transform))[0], expected)
    assert_same(quietly(ckptcompat.migrate_state_dict, state, rules=[Path("mine.toml")]), expected)


def test_a_cast_that_overflows_is_refused():
    with pytest.raises(IncompatibleError, match="do not fit float16"):
        migrated({"a.w": W * 1e6}, rules=rule('verb = "cast", key = "a.w", to = "float16"'))
    assert not Path("new.pth").exists()


def test_a_square_matrix_is_transposed_for_a_model_but_only_once():
    model, file = nn.Linear(3, 3), rule('verb = "transpose", key = "weight"')
    once, _ = migrated(model.state_dict(), rules=file, model=model)
    assert once["weight"].equal(model.weight.t())
    again = ckptcompat.migrate("new.pth", dry_run=True, rules=file, model=model)
    assert grades(again) == {("mine", "undecided")}


def test_a_rule_spares_keys_that_the_model_takes_as_they_are():
    model = Named(
        ("norm", nn.LayerNorm(2, bias=False)), ("scale", nn.ParameterDict({"gamma": torch.ones(2)}))
    )
    state = {"norm.gamma": torch.ones(2), "scale.gamma": torch.ones(2)}
    file = rule('verb = "rename", key = "**.gamma", to = "**.weight"')
    assert list(ckptcompat.migrate_state_dict(state, model=model, rules=file)) == [
        "norm.weight",
        "scale.gamma",
    ]


def test_a_rule_that_finds_its_key_but_cannot_be_applied_says_so():
    with pytest.warns(MigrationWarning, match=r"do not fit the keys or shapes there: a\.w"):
        ckptcompat.load({"a.w": W}, rules=rule('verb = "split", key = "a.w", to = ["x", "y"], axis = 1'))


def test_a_users_rule_runs_backwards_for_an_older_release_and_can_be_skipped():
    Path("mine.toml").write_text('release = "2.0"\n[[transforms]]\nverb = "rename"\nkey = "old"\nto = "new"')
    assert list(ckptcompat.load({"new": W}, to="1.13", rules="mine.toml")) == ["old"]
    assert list(ckptcompat.load({"old": W}, rules=".", skip_rules="mine")) == ["old"]
    assert "mine" in cli("rules", "--rules", "mine.toml").stdout


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.kv, self.out = nn.Linear(6, 12), nn.Linear(6, 2)

    def forward(self, x):
        k, v = self.kv(x).chunk(2, -1)
        return self.out(k.tanh() * v)


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.k, self.v = nn.Linear(6, 2), nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.out(self.k(x).tanh() * self.v(x))


@pytest.mark.parametrize(
    ("old", "new", "transform"),
    [
        (Fused, Apart, 'verb = "split", key = "kv.*", to = ["k.*", "v.*"]'),
        (Apart, Fused, 'verb = "concatenate", keys = ["k.*", "v.*"], to = "kv.*"'),
    ],
    ids=["split", "concatenate"],
)
def test_training_goes_on_as_before_through_a_split_or_a_concatenation(old, new, transform):
    old, new, x = old(), new(), torch.randn(5, 6)
    old_optimizer, optimizer = optim.Adam(old.parameters(), lr=0.1), optim.Adam(new.parameters())
    train_step(old, old_optimizer, x)
    checkpoint = copy.deepcopy({"model": old.state_dict(), "optimizer": old_optimizer.state_dict()})
    result, _ = migrated(checkpoint, model=new, rules=rule(transform))
    new.load_state_dict(result["model"])
    optimizer.load_state_dict(result["optimizer"])
    for model, its_optimizer in ((old, old_optimizer), (new, optimizer)) * 2:
        train_step(model, its_optimizer, x)
    torch.testing.assert_close(new(x), old(x))


@pytest.mark.parametrize(
    ("renames", "expected"),
    [
        (["a=b", "b=a"], ["b.w", "ab.w", "a.c.w"]),
        (["b.c="], ["a.w", "ab.w", "w"]),
        (["=net."], ["net.a.w", "net.ab.w", "net.b.c.w"]),
        (["**.w=**.weight"], ["a.weight", "ab.weight", "b.c.weight"]),
        (["a{x}.w=layer.{x}"], ["a.w", "layer.b", "b.c.w"]),
    ],
)
def test_rename_takes_whole_segments_and_acts_all_at_once(renames, expected):
    state = {key: torch.full((1,), index) for index, key in enumerate(["a.w", "ab.w", "b.c.w"])}
    assert_same(ckptcompat.load(state, rename=renames), dict(zip(expected, state.values(), strict=True)))


def test_metadata_follows_a_renamed_layer():
    state = ckptcompat.load(models.critic().state_dict(), rename="norm=body.bn")
    assert state._metadata["body.bn"] == {"version": 2}


def test_a_rename_never_overwrites():
    with pytest.raises(IncompatibleError, match=r"would both become b\.w"):
        ckptcompat.load({"a.w": W, "b.w": W}, rename="a=b")


@pytest.mark.parametrize("text", ["a", "a=b=c", "a=*.b", "a..b=c"])
def test_a_malformed_rename_is_a_usage_error(text):
    with pytest.raises(UsageError, match="rename="):
        ckptcompat.load({"a.w": W}, rename=text)


def test_what_is_dropped_for_one_model_stays_in_the_others():
    checkpoint = {"g": models.mlp().state_dict() | {"extra": W}, "d": {"extra": W, "w": W}}
    assert list(quietly(ckptcompat.load, checkpoint, model=models.mlp(), drop="extra")["d"]) == ["extra", "w"]


@pytest.fixture
def _installed_transform(monkeypatch):
    Path("site/shifts-1.0.dist-info").mkdir(parents=True)
    Path("site/shifts-1.0.dist-info/METADATA").write_text("Name: shifts\nVersion: 1.0\n")
    Path("site/shifts-1.0.dist-info/entry_points.txt").write_text(
        "[ckptcompat.transforms]\nshift = shifts:shift\n"
    )
    Path("site/shifts.py").write_text("def shift(weight, *, by):\n    return weight.add_(by), weight.sum()\n")
    monkeypatch.syspath_prepend("site")


@pytest.mark.usefixtures("_installed_transform")
def test_a_python_transform_comes_through_an_entry_point():
    state = {"a.w": W.clone()}
    file = rule('verb = "shift", keys = ["*.w"], to = ["*.w", "*.total"], by = 1')
    assert_same(ckptcompat.load(state, rules=file), {"a.w": W + 1, "a.total": (W + 1).sum()})
    assert state["a.w"].equal(W)
    with pytest.raises(UsageError, match="shift raised TypeError"):
        ckptcompat.load(state, rules=rule('verb = "shift", keys = "*.w", to = "*.w", bye = 1'))
    with pytest.raises(UsageError, match="Did you mean 'shift'"):
        ckptcompat.load(state, rules=rule('verb = "shfit"'))


@pytest.mark.parametrize("as_file", [False, True])
def test_one_rename_does_not_feed_another(as_file):
    cases = 'verb = "rename", key = "1.*", to = "2.*"', 'verb = "rename", key = "0.*", to = "1.*"'
    options = {"rules": rule(*cases)} if as_file else {"rename": ["0=1", "1=2"]}
    with pytest.warns(MigrationWarning, match="matched nothing"):
        assert list(ckptcompat.load({"0.w": W}, **options)) == ["1.w"]


@pytest.mark.parametrize("model", [None, nn.Linear(3, 3)])
def test_a_typo_in_a_pattern_is_flagged(model):
    with pytest.warns(MigrationWarning, match="wieght matched nothing"):
        ckptcompat.load(
            nn.Linear(3, 3).state_dict(), model=model, rules=rule('verb = "transpose", key = "wieght"')
        )


def test_a_square_matrix_is_spared_when_its_neighbours_are_converted_already():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    with pytest.warns(MigrationWarning, match="as the model needs them already"):
        state = ckptcompat.load(
            model.state_dict(), model=model, rules=rule('verb = "transpose", key = "*.weight"')
        )
    assert state["0.weight"].equal(model[0].weight)


def test_an_average_of_the_parameters_alone_follows_the_weights():
    model = models.critic()
    checkpoint = {"model": model.state_dict(), "ema": dict(model.named_parameters())}
    renamed = Named(*((name.replace("embed", "first"), layer) for name, layer in model.named_children()))
    result = ckptcompat.load(checkpoint, model=renamed, rename="embed=first")
    assert list(result["ema"]) == [name for name, _ in renamed.named_parameters()]
