"""Classes that `torch_load` is told to trust, with code that no file may get called."""

import argparse
import collections
import copy
import datetime
import enum
import fractions
import functools
import random
import sys
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import nn

_calls = []
_FORBIDDEN = "os.system", "os.mkdir", "os.remove", "subprocess.Popen", "socket.connect", "pickle.find_class"
sys.addaudithook(lambda event, _: _calls.append(event) if event in _FORBIDDEN else None)


class Bait:
    def __init__(self, *_, **__):
        _calls.append("Bait()")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(2, 2), functools.partial(nn.functional.elu, alpha=2)

    def forward(self, x):
        return self.fc(x)

    def export(self, *_):
        _calls.append("Net.export()")


class Mode(enum.Enum):
    FAST = 1


class Config(dict):
    def __setitem__(self, key, value):
        vars(self)[key] = value


Point = collections.namedtuple("Point", "x y")
CLASSES = Bait, Net, Mode, Config, Point


def values():
    """Each names the bait in a harmless place, from which a mutation can move it."""
    model = Net()
    model.register_forward_pre_hook(torch.relu)
    optimizer = torch.optim.Adam(model.parameters())
    model.fc(torch.ones(2)).sum().backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.1, 1, cycle_momentum=False)
    layers = nn.utils.spectral_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2), nn.GRU(2, 1)
    for value in (
        [model, model.export],
        [optimizer, scheduler],
        [model, argparse.Namespace(to=Bait, detach=Bait, float=Bait, is_floating_point=Bait)],
        nn.Sequential(*layers),
        [Mode.FAST, Config(a=1), Point(1, 2), argparse.Namespace(a=torch.tanh), Bait.__new__(Bait)],
        [np.zeros(1, [("a", "O"), ("b", "M8[s]")]), np.random.default_rng(0), np.float16(1), random.Random],
        [
            datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
            fractions.Fraction(1, 2),
            torch.ones(1).storage(),
        ],
    ):
        yield [Bait, value]


@contextmanager
def watched():
    _calls.clear()
    yield
    assert not _calls, _calls


def use(value):
    """What a program does with a checkpoint. It may fail, since the file may hold nonsense."""
    for part in value[:8] if type(value) is list else [value]:
        for member in part[:8] if type(part) is list else [part]:
            actions = [copy.deepcopy]
            if isinstance(member, nn.Module):
                actions += nn.Module.state_dict, lambda x: x.eval().float(), lambda x: x(torch.ones(2, 2))
            elif isinstance(member, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
                actions.append(lambda x: x.step())
            for action in actions:
                with suppress(Exception):
                    action(member)
