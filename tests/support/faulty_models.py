"""Idioms that go wrong under DataParallel. The verdicts are model-labelled, from torch's source."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.support.healthy_models import ROWS, SEQUENCES, Net, net


def changed(forward, change):
    def factory():
        model = Net(forward)
        change(model)
        return model

    return factory


def listed():
    model = Net(lambda self, x: self.stack[0](x))
    model.stack, model.for_optimizer = [model.fc], [model.fc]
    return model


@dataclass
class Result:
    scores: torch.Tensor


class Helper:
    def __init__(self, layer):
        self.layer = layer


class WrongDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.ones(4)


def _penalised(self, x):
    return self.fc(x) + (sum(p.square().sum() for p in self.parameters()) if self.training else 0)


def _gradient_only(self, x):
    size = sum(p.sum() for p in self.parameters()) + 0 * x.sum()
    return self.fc(x) + size - size.detach()


def _keeping(self, x):
    self.features = features = self.fc(x)
    return features.tanh()


def _refusing(self, x):
    if len(x) == 2:
        raise KeyError("two rows")
    return self.fc(x)


def _initialising(self, x):
    if self.training and not self.is_ready:
        self.fc.bias.data.copy_(-x.mean(0))
        self.is_ready = True
    return self.fc(x)


def _clearing(self, x):
    self.zero_grad()
    return self.fc(x)


def _only_with_grad(self, x):
    return self.fc(x) if torch.is_grad_enabled() else self.stack[0](x)


def _stacking(model):
    model.stack = [model.fc]


def _stacked_skip(self, x):
    self.skips.append(x)
    return self.fc(x) + self.skips.pop()


def _hooking(model):
    model.seen = {}
    model.fc.register_forward_hook(lambda layer, inputs, output: model.seen.update(fc=output))


def _cached(self, x):
    if not self.cache:
        self.cache["mask"] = torch.ones(4, device=x.device)
    return self.fc(x) * self.cache["mask"]


def _remembering(self, x):
    self.history = [*self.history, len(x)]
    return self.fc(x)


def _moving(self, x):
    return self.stack[0].to(x.device)(self.fc(x))


def _first_weight(self, x):
    weights = list(self.parameters())
    return self.fc(x.to(weights[0].dtype))


def holding(forward, **members):
    """For members that no two models may share."""
    return changed(forward, lambda model: vars(model).update((k, make()) for k, make in members.items()))


NO_PARAMETERS = "fail", "parameters-in-forward", "parameters"
SHARED = "fail", "shared-across-replicas"
ON_CPU = "fail", "created-on-cpu"
UNGATHERABLE = "fail", "output-not-gatherable"

# By name: the factory, the inputs, the verdict, the kind, and a name that the finding must have.
FAULTY = {
    "list": (listed, ROWS, *SHARED, "stack"),
    "list under no_grad": (changed(_only_with_grad, _stacking), ROWS, *SHARED, "stack"),
    "bound method": (
        changed(lambda s, x: s.call(x), lambda m: setattr(m, "call", m.fc.forward)),
        ROWS,
        *SHARED,
        "call",
    ),
    "lambda": (
        changed(lambda s, x: s.shift(s.fc(x)), lambda m: setattr(m, "shift", lambda y: y + m.fc.bias.exp())),
        ROWS,
        *SHARED,
        "shift",
    ),
    "partial": (
        changed(
            lambda s, x: s.apply_to(x),
            lambda m: setattr(m, "apply_to", partial(torch.matmul, other=m.fc.weight)),
        ),
        ROWS,
        *SHARED,
        "apply_to",
    ),
    "helper object": (
        changed(lambda s, x: s.helper.layer(x), lambda m: setattr(m, "helper", Helper(m.fc))),
        ROWS,
        *SHARED,
        "helper",
    ),
    "hook": (
        changed(lambda s, x: s.fc(x), lambda m: m.fc.register_forward_hook(lambda *a: a[2] + m.fc.bias)),
        ROWS,
        *SHARED,
        "fc._forward_hooks",
    ),
    "attribute on GPU 0": (
        net(lambda s, x: s.fc(x) + s.offset, offset=lambda: torch.ones(4).cuda()),
        ROWS,
        *SHARED,
        "offset",
    ),
    "unregistered layer": (
        net(lambda s, x: s.extra[0](s.fc(x)), extra=lambda: (nn.Linear(4, 4),)),
        ROWS,
        "fail",
        "unregistered-module",
        "extra",
    ),
    "unregistered tensor": (
        net(lambda s, x: s.fc(x) * s.mask[: x.size(1)].float(), mask=lambda: torch.ones(9).bool()),
        ROWS,
        "fail",
        "unregistered-tensor",
        "mask",
    ),
    "arange": (net(lambda s, x: s.fc(x) + torch.arange(4).cos()), ROWS, *ON_CPU, "arange"),
    "from NumPy": (
        net(lambda s, x: s.fc(x) + torch.from_numpy(np.ones(4, "float32"))),
        ROWS,
        *ON_CPU,
        "from_numpy",
    ),
    "legacy constructor": (net(lambda s, x: s.fc(x) + torch.FloatTensor(4).zero_()), ROWS, *ON_CPU, "Tensor"),
    "legacy cast": (net(lambda s, x: s.fc(x.type(torch.FloatTensor))), ROWS, *ON_CPU, "type"),
    "in train mode only": (
        net(lambda s, x: s.fc(x) + (torch.randn(4) if s.training else 0)),
        ROWS,
        *ON_CPU,
        "randn",
    ),
    "in a derivative": (net(lambda s, x: WrongDerivative.apply(s.fc(x))), ROWS, *ON_CPU, "ones"),
    "GPU index": (net(lambda s, x: s.fc(x) + torch.eye(4)[x.argmax(1)].to(x.device)), ROWS, *ON_CPU, "eye"),
    "cuda:0": (
        net(lambda s, x: s.fc(x) + torch.ones(4).to("cuda:0")),
        ROWS,
        "fail",
        "hard-coded-device",
        "to",
    ),
    "numpy()": (
        net(lambda s, x: s.fc(x) * float(x.detach().numpy().ndim)),
        ROWS,
        "fail",
        "numpy-on-gpu",
        "numpy",
    ),
    "parameters()": (
        net(lambda s, x: s.fc(x.to(next(s.parameters()).device))),
        ROWS,
        "fail",
        "parameters-in-forward",
        "parameters",
    ),
    "list of parameters": (net(_first_weight), ROWS, *NO_PARAMETERS),
    "unpacked parameters": (net(lambda s, x: functional.linear(x, *s.fc.parameters())), ROWS, *NO_PARAMETERS),
    "state dict": (net(lambda s, x: s.fc(x) + s.state_dict()["fc.bias"]), ROWS, *NO_PARAMETERS),
    "small penalty": (
        net(lambda s, x: s.fc(x) + 1e-4 * sum(p.square().sum() for p in s.parameters())),
        ROWS,
        "fail",
        "replica-mismatch",
        "output",
    ),
    "integer output": (
        net(lambda s, x: (s.fc(x), x.argmax(1) + len([*s.parameters()]))),
        ROWS,
        "fail",
        "replica-mismatch",
        "output.1",
    ),
    "shared cache": (holding(_cached, cache=dict), ROWS, *SHARED, "cache"),
    "moved in forward": (changed(_moving, _stacking), ROWS, *SHARED, "stack"),
    "unregistered and moved": (
        holding(_moving, stack=lambda: deque([nn.Linear(4, 4)])),
        ROWS,
        "fail",
        "unregistered-module",
        "stack",
    ),
    "hook into a dict": (
        changed(lambda s, x: s.fc(x) + s.seen["fc"], _hooking),
        ROWS,
        "warn",
        "shared-state",
        "seen",
    ),
    "stack of skips": (holding(_stacked_skip, skips=list), ROWS, "warn", "shared-state", "skips"),
    "history": (holding(_remembering, history=list), ROWS, "warn", "state-lost", "history"),
    "namespace": (net(lambda s, x: SimpleNamespace(y=s.fc(x))), ROWS, *UNGATHERABLE, "SimpleNamespace"),
    "silent penalty": (net(_penalised), ROWS, "fail", "replica-mismatch", "output"),
    "silent gradient": (net(_gradient_only), ROWS, "fail", "replica-mismatch", "fc.weight"),
    "exception": (net(_refusing), ROWS, "fail", "replica-error", "forward"),
    "fixed batch": (net(lambda s, x: s.fc(x).view(5, 4)), ROWS, "fail", "replica-error", "forward"),
    "dataclass": (net(lambda s, x: Result(s.fc(x))), ROWS, *UNGATHERABLE, "Result"),
    "number": (net(lambda s, x: (s.fc(x), len(x))), ROWS, *UNGATHERABLE, "int"),
    "text": (net(lambda s, x: {"y": s.fc(x), "name": "net"}), ROWS, *UNGATHERABLE, "output.name"),
    "output on the CPU": (net(lambda s, x: s.fc(x).cpu()), ROWS, *UNGATHERABLE, "output"),
    "square output": (net(lambda s, x: s.fc(x) @ x.T), ROWS, *UNGATHERABLE, "output"),
    "uneven keys": (
        net(lambda s, x: {f"rows{len(x)}": s.fc(x)}),
        ROWS,
        "fail",
        "output-keys-differ",
        "rows2",
    ),
    "list of rows": (net(lambda s, x: list(s.fc(x))), ROWS, "fail", "output-keys-differ", "output"),
    "weights as output": (
        net(lambda s, x: (s.fc(x), s.fc.weight * 1)),
        ROWS,
        "fail",
        "output-not-batched",
        "output.1",
    ),
    "hidden state": (
        net(lambda s, x: s.rnn(s.fc(x)), rnn=partial(nn.GRU, 4, 3, batch_first=True)),
        ["6x3x4"],
        "fail",
        "output-not-batched",
        "output.1",
    ),
    "time first": (
        net(lambda s, x: s.mix(s.fc(x), x, x)[0], mix=partial(nn.MultiheadAttention, 4, 2)),
        SEQUENCES,
        "fail",
        "wrong-batch-dimension",
        "mix",
    ),
    "batch statistics": (net(lambda s, x: s.fc(x - x.mean(0))), ROWS, "warn", "batch-dependent", "output"),
    "scalar": (net(lambda s, x: s.fc(x).mean()), ROWS, "warn", "scalar-output", "output"),
    "unused": (
        net(lambda s, x: s.fc(x), pooler=partial(nn.Linear, 4, 4)),
        ROWS,
        "warn",
        "unused-parameter",
        "pooler.bias",
    ),
    "kept features": (net(_keeping), ROWS, "warn", "state-lost", "features"),
    "initialised once": (net(_initialising, is_ready=False), ROWS, "warn", "state-lost", "is_ready"),
    "zero_grad": (net(_clearing), ROWS, "warn", "zero-grad-in-forward", "zero_grad"),
}
