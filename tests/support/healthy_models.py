"""Idioms that work under DataParallel. The verdicts are model-labelled, from torch's source."""

from collections import OrderedDict, namedtuple
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import jit

ROWS, SEQUENCES, IMAGES, WORDS = ["5x4"], ["5x3x4"], ["5x3x8x8"], ["5x6:int64"]
Heads = namedtuple("Heads", "main extra")


class Net(nn.Module):
    """`forward(self, ...)` is given as a function, and so is what else the model holds."""

    def __init__(self, forward, buffers=(), **members):
        super().__init__()
        self.fc, self.function = nn.Linear(4, 4), forward
        for name, member in members.items():
            setattr(self, name, member() if callable(member) else member)
        for name, buffer in dict(buffers).items():
            self.register_buffer(name, buffer())

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def net(forward, **members):
    return partial(Net, forward, **members)


def chain(*layers):
    return lambda: nn.Sequential(*(layer() for layer in layers))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -torch.ones(4, device=gradient.device)


class Block(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(channels, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)),
        )
        self.skip = nn.Conv2d(channels, width, 1, stride) if channels != width else nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.skip(x)
        return y.relu()


def resnet(width=4):
    blocks = [
        Block(width * a, width * b, b // a) for a, b in ((1, 1), (1, 1), (1, 2), (2, 2), (2, 4), (4, 4))
    ]
    stem = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.core = (
            nn.Embedding(20, 8, padding_idx=0),
            nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        )

    def forward(self, source, target):
        mask = self.core.generate_square_subsequent_mask(target.size(1), device=target.device)
        return self.core(self.embed(source), self.embed(target), tgt_mask=mask) @ self.embed.weight.T


def _packed(self, x, lengths):
    packed = rnn.pack_padded_sequence(self.fc(x), lengths.cpu(), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True, total_length=x.size(1))[0]


def _cached_table(self, x):
    if self.table is None or self.table.device != x.device:
        self.table = torch.arange(4, device=x.device).cos()
    return self.fc(x) * self.table


def _filled_by_rows(self, x):
    out = torch.zeros(len(x), 4)
    for row in range(len(x)):
        out[row] = self.fc(x[row])
    return out.to(x.device)


def _masked_assignment(self, x):
    y = self.fc(x).clone()
    y[y < 0] = 0.5
    y[:, [0, 2]] = y[:, [2, 0]]
    return y


def _own_device(self, x):
    with torch.cuda.device_of(x):
        return self.fc(x) + torch.ones(4).cuda()


def _slope(self, x):
    with torch.enable_grad():
        x = x if x.grad_fn else x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.fc(x).tanh().sum(), x, create_graph=True)
    return slope


def _in_place_average(self, x):
    if self.training:
        self.average.lerp_(x.detach().mean(0), 0.1)
    return self.fc(x)


def _doubling_hook():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(lambda layer, _, y: y * 2 + layer.bias)
    return model


def _hooked_by_device():
    model = Net(lambda self, x: self.fc(x) + self.seen[x.device], seen={})
    model.fc.register_forward_hook(lambda layer, inputs, output: model.seen.update({output.device: output}))
    return model


def _inner_wrapper():
    return nn.Sequential(nn.DataParallel(nn.Linear(4, 4)), nn.Linear(4, 2))


def _pruned():
    return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)


def _nested_inputs():
    return {
        "batch": {"x": torch.randn(5, 4), "more": [torch.randn(5, 4)]},
        "scale": 2.0,
        "none": ([], {}, ()),
    }


def _automatic_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


# By name: the factory, the inputs, and other arguments of `verify`.
HEALTHY = {
    "resnet": (resnet, IMAGES),
    "transformer": (Translator, ["5x6:int64", "5x4:int64"]),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
        SEQUENCES,
    ),
    "sequence first": (
        net(lambda s, x: s.rnn(s.fc(x))[0], rnn=partial(nn.LSTM, 4, 3)),
        ["3x5x4"],
        {"batch_dim": 1},
    ),
    "hidden state": (
        net(lambda s, x: s.rnn(s.fc(x))[1].transpose(0, 1), rnn=partial(nn.GRU, 4, 3, 2, batch_first=True)),
        SEQUENCES,
    ),
    "packed sequences": (
        net(_packed, gru=partial(nn.GRU, 4, 3, batch_first=True)),
        ["5x3x4", "5:int64:1..3"],
    ),
    "fused attention": (
        net(lambda s, x: functional.scaled_dot_product_attention(s.fc(x), x, x, is_causal=True)),
        SEQUENCES,
    ),
    "embedding bag": (partial(nn.EmbeddingBag, 7, 3), WORDS),
    "sparse gradients": (partial(nn.Embedding, 7, 3, sparse=True), WORDS),
    "sparse buffer": (
        net(lambda s, x: (s.graph @ s.fc(x).T).T, buffers={"graph": lambda: torch.eye(4).to_sparse()}),
        ROWS,
    ),
    "norms": (
        chain(partial(nn.Conv2d, 3, 4, 3), partial(nn.GroupNorm, 2, 4), partial(nn.InstanceNorm2d, 4)),
        IMAGES,
    ),
    "softmax": (chain(partial(nn.Linear, 4, 4), partial(nn.LayerNorm, 4), partial(nn.Softmax, -1)), ROWS),
    "one row": (chain(partial(nn.Conv2d, 3, 4, 3), partial(nn.BatchNorm2d, 4)), ["1x3x8x8"]),
    "three rows": (chain(partial(nn.Linear, 4, 4), partial(nn.BatchNorm1d, 4)), ["3x4"]),
    "four replicas": (
        chain(partial(nn.Linear, 4, 4), partial(nn.BatchNorm1d, 4)),
        ROWS,
        {"devices": "sim:4"},
    ),
    "in place on the input": (chain(partial(nn.ReLU, inplace=True), partial(nn.Linear, 4, 2)), ROWS),
    "lazy": (chain(partial(nn.LazyLinear, 3), nn.LazyBatchNorm1d), ROWS),
    "double": (lambda: nn.Linear(4, 2).double(), ROWS),
    "half": (lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).half(), ROWS),
    "bfloat16": (lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).bfloat16(), ROWS),
    "fourier": (net(lambda s, x: torch.fft.irfft(torch.fft.rfft(s.fc(x)) * 2j)), ROWS),
    "pruned": (_pruned, ROWS),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 4)), ROWS),
    "no parameters": (nn.Tanh, ROWS),
    "frozen": (lambda: nn.Linear(4, 2).requires_grad_(False), ROWS),
    "scripted": (lambda: jit().script(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), ROWS),
    "wrapped": (lambda: nn.DataParallel(nn.Linear(4, 2)), ROWS),
    "inner wrapper": (_inner_wrapper, ROWS),
    "functional wrapper": (net(lambda s, x: nn.parallel.data_parallel(s.fc, x, [0, 1])), ROWS),
    "vmap": (net(lambda s, x: torch.vmap(lambda row: row * torch.ones(4).to(row.device))(s.fc(x))), ROWS),
    "forward hook": (_doubling_hook, ROWS),
    "custom derivative": (net(lambda s, x: ReverseGradient.apply(s.fc(x))), ROWS),
    "checkpointing": (net(lambda s, x: checkpoint(s.fc, x, use_reentrant=False).tanh()), ROWS),
    "reentrant checkpointing": (net(lambda s, x: checkpoint(s.fc, x, use_reentrant=True).tanh()), ROWS),
    "gradient in forward": (net(_slope), ROWS),
    "sampling": (net(lambda s, x: torch.distributions.Normal(s.fc(x), 1.0).rsample()), ROWS),
    "categorical": (net(lambda s, x: torch.distributions.Categorical(logits=s.fc(x)).entropy()), ROWS),
    "noise from NumPy": (net(lambda s, x: s.fc(x) + torch.from_numpy(np.random.rand(4)).to(x)), ROWS),
    "a trip to NumPy": (net(lambda s, x: s.fc(x) + x.new_tensor(np.sign(x.detach().cpu().numpy()))), ROWS),
    "gumbel softmax": (net(lambda s, x: functional.gumbel_softmax(s.fc(x), hard=True)), ROWS),
    "one hot": (net(lambda s, x: s.fc(x) * functional.one_hot(x.argmax(1), 4)), ROWS),
    "like": (net(lambda s, x: s.fc(x) + torch.zeros_like(x) + x.new(len(x), 4).fill_(1)), ROWS),
    "as_tensor": (
        net(lambda s, x: s.fc(x) * torch.as_tensor(s.gain, device=x.device), gain=torch.ones(4)),
        ROWS,
    ),
    "type of the input": (net(lambda s, x: s.fc(x) + torch.ones(4).type(x.type())), ROWS),
    "is_cuda": (net(lambda s, x: s.fc(x) + (torch.ones(4).cuda(x.get_device()) if x.is_cuda else 1)), ROWS),
    "automatic device": (net(lambda s, x: s.fc(x) + torch.ones(4, device=_automatic_device())), ROWS),
    "cuda() in forward": (net(_own_device), ROWS),
    "cuda() in the factory": (lambda: nn.Linear(4, 2).cuda(), ROWS),
    "legacy type": (net(lambda s, x: s.fc(x) + torch.cuda.FloatTensor(4).fill_(1)), ROWS),
    "traced graph": (lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), ROWS),
    "hook by device": (_hooked_by_device, ROWS),
    "cached table": (net(_cached_table, table=None), ROWS),
    "filled on the CPU": (net(_filled_by_rows), ROWS),
    "masked assignment": (net(_masked_assignment), ROWS),
    "buffer updated in place": (net(_in_place_average, buffers={"average": lambda: torch.zeros(4)}), ROWS),
    "buffer with a gradient": (
        net(lambda s, x: s.fc(x) * s.gain, buffers={"gain": lambda: torch.ones(4, requires_grad=True)}),
        ROWS,
    ),
    "loss for each replica": (
        net(lambda s, x, y: functional.cross_entropy(s.fc(x), y)[None]),
        ["5x4", "5:int64"],
    ),
    "keywords only": (net(lambda s, *, x, mask: s.fc(x) * mask), ["x=5x4", "mask=5x4:bool"]),
    "nested inputs": (
        net(lambda s, batch, scale, none: s.fc(batch["x"] + batch["more"][0]) * scale),
        _nested_inputs,
    ),
    "nested outputs": (
        net(lambda s, x: Heads(s.fc(x), OrderedDict(best=[x.topk(2)[1]], nothing=None))),
        ROWS,
    ),
    "own loss": (net(lambda s, x: (s.fc(x), x)), ROWS, {"loss": lambda output: output[0].square()}),
}
