"""Models that compute with tensors outside their state dicts."""

import numpy as np
import torch
from torch import nn


class Moments:
    def __init__(self):
        self.mean, self.var = np.zeros(4), np.ones(4)


class Normaliser(nn.Module):
    def __init__(self, kept):
        super().__init__()
        if kept in ("buffer", "transient"):
            self.register_buffer("mean", torch.zeros(4), persistent=kept == "buffer")
        else:
            self.mean = {"plain": torch.zeros(4), "number": 0, "none": None}[kept]

    def forward(self, x):
        return x if self.mean is None else x - self.mean


class Policy(nn.Module):
    def __init__(self, kept="plain"):
        super().__init__()
        self.norm, self.fc, self.moments = Normaliser(kept), nn.Linear(4, 2), Moments()
        self.bounds, self.gains = (torch.zeros(2), torch.zeros(2)), {"out": [torch.ones(2)]}

    def forward(self, x):
        x = self.norm(x) / torch.from_numpy(self.moments.var).float()
        return self.fc(x) * self.gains["out"][0] + self.bounds[0] - self.bounds[1]


def trained(kept="plain"):
    model = Policy(kept)
    model.norm.mean, model.moments.var = torch.arange(4.0), np.arange(1.0, 5)
    model.bounds, model.gains["out"][0] = (torch.ones(2), torch.tensor([3.0, 4])), torch.tensor([5.0, 6])
    return model
