"""Optimizers, schedulers and layers as authors write them, with fields that only look like torch's."""

import bisect
import collections
import dataclasses
import math

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler


class _Own(optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        with torch.no_grad():
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        p.sub_(group["lr"] * self.direction(p.grad, self.state[p]))


class Signum(_Own):
    """Counts its steps in a Python integer, which it uses as an index."""

    def direction(self, grad, state):
        state["step"] = state.get("step", 0) + 1
        state["exp_avg"] = state.get("exp_avg", 0) * 0.9 + grad
        return state["exp_avg"].tanh() * (1.0, 0.5, 0.25)[state["step"] % 3]


class OneNorm(_Own):
    """Keeps one number for each parameter."""

    def direction(self, grad, state):
        state["sum"] = state.get("sum", 1) + grad.pow(2).sum()
        return grad / state["sum"].sqrt()


class Factored(_Own):
    """Keeps a vector for the rows and one for the columns of a matrix."""

    def direction(self, grad, state):
        if grad.dim() != 2:
            state["v"] = state.get("v", 1) + grad**2
            return grad / state["v"].sqrt()
        state["rows"] = state.get("rows", 1) + grad.pow(2).mean(1)
        state["columns"] = state.get("columns", 1) + grad.pow(2).mean(0)
        return grad / state["rows"].outer(state["columns"]).sqrt()


class Steps(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.milestones, self.gamma = [2, 5], 0.5
        super().__init__(optimizer)

    def get_lr(self):
        return [
            rate * self.gamma ** bisect.bisect(self.milestones, self.last_epoch) for rate in self.base_lrs
        ]


class Smoothed(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.recent, self.seen = collections.deque(maxlen=2), collections.defaultdict(int)
        super().__init__(optimizer)

    def get_lr(self):
        self.seen[self.last_epoch] += 1
        self.recent.append(1 / (1 + self.last_epoch))
        return [rate * sum(self.recent) / len(self.recent) for rate in self.base_lrs]


class Tabled(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.table, self.factor = np.linspace(1, 0.1, 20), np.float32(0.9)
        super().__init__(optimizer)

    def get_lr(self):
        self.factor = self.factor * self.factor
        return [
            rate * float(self.table.astype("f4")[self.last_epoch] * self.factor) for rate in self.base_lrs
        ]


class WarmUp(lr_scheduler.LRScheduler):
    """Holds another scheduler, a function, and an attribute that appears only later."""

    def __init__(self, optimizer):
        self.after, self.ramp = lr_scheduler.CosineAnnealingLR(optimizer, 10), math.sqrt
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * self.ramp(0.5 + self.last_epoch / 2) for rate in self.base_lrs]
        self.after.last_epoch += 1
        return [rate * self.ramp(0.81) for rate in self.after._get_closed_form_lr()]


class Noam:
    """Not a subclass of torch's, and without `last_epoch`."""

    def __init__(self, optimizer):
        self.optimizer, self.updates = optimizer, 0

    def step(self):
        self.updates += 1
        for group in self.optimizer.param_groups:
            group["lr"] = 0.02 / math.sqrt(self.updates)

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


@dataclasses.dataclass
class Annealing:
    scale: float = 0.1


class Noise(nn.Module):
    """Has a random state and an object as its extra state."""

    def __init__(self):
        super().__init__()
        self.random, self.annealing = np.random.RandomState(0), Annealing()

    def forward(self, x):
        self.annealing.scale *= 0.9
        return x + self.annealing.scale * self.random.rand()

    def get_extra_state(self):
        return {"random": self.random.get_state(), "annealing": dataclasses.replace(self.annealing)}

    def set_extra_state(self, state):
        self.random.set_state(state["random"])
        self.annealing = state["annealing"]
