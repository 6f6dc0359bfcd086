"""Random training runs are interrupted and resumed. The judge is the run that was not interrupted."""

import random
import warnings
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import ckptcompat

from tests.support import own_training as own

WIDTH = 4
LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    nn.PReLU,
    lambda: nn.Sequential(nn.Linear(WIDTH, 3), nn.Tanh(), nn.Linear(3, WIDTH)),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH), dim=None),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), own.Noise()),
]
OPTIMIZERS = [
    *(optim.SGD, partial(optim.SGD, momentum=0.9), optim.Adam, optim.AdamW, optim.NAdam, optim.RMSprop),
    *(
        optim.Adagrad,
        optim.ASGD,
        getattr(optim, "Adafactor", optim.Rprop),
        own.Signum,
        own.OneNorm,
        own.Factored,
    ),
]
SCHEDULERS = [
    lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12, cycle_momentum=False),
    lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.StepLR(optimizer, 2), lr_scheduler.LinearLR(optimizer)]
    ),
    *(own.Steps, own.Smoothed, own.Tabled, own.WarmUp, own.Noam),
]
GROUPINGS = {
    "all": lambda model: [list(model.named_parameters())],
    "trainable": lambda model: [[pair for pair in model.named_parameters() if pair[1].requires_grad]],
    "by rank": lambda model: [
        [pair for pair in model.named_parameters() if (pair[1].dim() > 1) is is_matrix]
        for is_matrix in (True, False)
    ],
    "by layer": lambda model: [list(layer.named_parameters(name)) for name, layer in model.named_children()],
    "one child": lambda model: [list(model.get_submodule(model.calls[-1]).named_parameters())],
    "sorted": lambda model: [sorted(model.named_parameters())],
    "reversed": lambda model: [list(model.named_parameters())[::-1]],
}
SAVING = {
    "as it is": lambda state: state,
    "copied": dict,
    "sorted": lambda state: OrderedDict(sorted(state.items())),
}
X = torch.linspace(-2, 2, 6 * WIDTH).view(6, WIDTH).sin()


class Model(nn.Module):
    def __init__(self, layers, order):
        super().__init__()
        self.calls = list(layers)
        for name in order:
            self.add_module(name, layers[name]())

    def forward(self, x):
        for name in self.calls:
            x = self.get_submodule(name)(x).sin()
        return x


class Recipe:
    def __init__(self, seed):
        pick = random.Random(seed)
        names = pick.sample(["stem", "body", "neck", "block2", "block10", "head"], pick.randint(2, 5))
        self.layers = {name: pick.choice(LAYERS) for name in names}
        self.other_order = pick.sample(names, len(names))
        self.frozen = names[0] if pick.random() < 0.3 else None
        self.grouping, self.saving = pick.choice(list(GROUPINGS)), pick.choice(list(SAVING))
        self.optimizer, self.scheduler = pick.choice(OPTIMIZERS), pick.choice(SCHEDULERS)
        self.is_named = pick.random() < 0.4 and torch.__version__ >= "2.6"
        self.is_pruned = pick.random() < 0.25

    def build(self, order=None):
        model = Model(self.layers, order or self.layers)
        if self.frozen:
            model.get_submodule(self.frozen).requires_grad_(False)
        groups = [
            # The rate goes with the layer, wherever that stands.
            {"params": [x if self.is_named else x[1] for x in group], "lr": self._rate(group, index)}
            for index, group in enumerate(GROUPINGS[self.grouping](model))
            if group
        ]
        optimizer = self.optimizer(groups, lr=0.01)
        return model, optimizer, self.scheduler(optimizer)

    def _rate(self, group, index):
        place = (
            list(self.layers).index(group[0][0].partition(".")[0]) if self.grouping == "by layer" else index
        )
        return 0.01 * (1 + place)

    def interrupt(self, path):
        """Save a run halfway, and return the weights with which it ends."""
        model, optimizer, scheduler = run = self.build()
        train(*run)
        for layer in model.modules() if self.is_pruned else ():
            if type(layer) in (nn.Linear, nn.LayerNorm):
                prune.remove(prune.l1_unstructured(layer, "weight", 0.3), "weight")
        weights = SAVING[self.saving](model.state_dict())
        torch.save({"net": weights, "opt": optimizer.state_dict(), "sched": scheduler.state_dict()}, path)
        return train(*run)


def train(model, optimizer, scheduler):
    def closure():
        model.zero_grad()
        (model(X) - X).pow(2).mean().backward()

    for _ in range(3):
        optimizer.step(closure)
        scheduler.step()
    return dict(model.named_parameters())


def hand_over(run, checkpoint):
    for holder, state in zip(run, checkpoint.values(), strict=True):
        holder.load_state_dict(state)


def by_stock_torch(run, path):
    hand_over(run, torch.load(path, weights_only=False))


def by_load_state_dict(run, path):
    ckptcompat.load_state_dict(run[0], path, optimizer=run[1], scheduler=run[2])


def by_load(run, path):
    hand_over(run, ckptcompat.load(path, model=run[0]))


def by_migrate(run, path):
    for change in ckptcompat.migrate(path, "new.pth", model=run[0], overwrite=True).changes:
        if change.grade != "exact":
            warnings.warn(str(change), ckptcompat.MigrationWarning, stacklevel=1)
    hand_over(run, torch.load("new.pth", weights_only=False))


def outcome(resume, run, expected):
    """Whether the run ends bit for bit as expected, and whether there was a warning or a refusal."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            resume(run, "run.pth")
            is_right = all(torch.equal(value, expected[name]) for name, value in train(*run).items())
        except ckptcompat.CheckpointError:
            return False, True
        except Exception:  # From a state that does not fit.
            is_right = False
    return is_right, any(warning.category is ckptcompat.MigrationWarning for warning in caught)


@pytest.mark.parametrize("seed", range(60))
def test_where_stock_torch_resumes_every_call_does_or_says_why_not(seed):
    torch.manual_seed(seed)
    recipe = Recipe(seed)
    expected = recipe.interrupt("run.pth")
    assert outcome(by_stock_torch, recipe.build(), expected) == (True, False)
    assert any(outcome(by_load, recipe.build(), expected))
    assert any(outcome(by_migrate, recipe.build(), expected))
    # With the live objects at hand, a warning is no excuse.
    assert outcome(by_load_state_dict, recipe.build(), expected)[0]


@pytest.mark.parametrize("seed", range(60))
def test_a_model_whose_layers_changed_places_never_resumes_wrongly_in_silence(seed):
    torch.manual_seed(seed)
    recipe = Recipe(seed)
    if recipe.saving == "sorted":  # Nothing is left in such a file to show that the model has changed.
        recipe.saving = "copied"
    expected = recipe.interrupt("run.pth")
    for resume in (by_load, by_migrate, by_load_state_dict):
        assert any(outcome(resume, recipe.build(recipe.other_order), expected)), resume.__name__
