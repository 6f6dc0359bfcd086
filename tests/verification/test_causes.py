"""Each finding on replicas names the true cause, and its advice makes the model pass.

The verdicts are model-labelled, from torch's source. The stage runs in this process, to be quick.
"""

import linecache
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import ckptcompat
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.checks import single
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder

from tests.support.faulty_models import FAULTY, changed
from tests.support.healthy_models import ROWS, SEQUENCES, Net, net
from tests.support.verifying import on_replicas

EVEN = ["6x4"]
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have")


@dataclass
class Case:
    faulty: object
    kind: str
    name: str
    # Words of the advice, and the model that follows it.
    advice: str
    mended: object
    inputs: object = field(default_factory=lambda: ROWS)
    # What else the advice changes in the call.
    options: dict = field(default_factory=dict)
    # A part of the line at fault.
    line: str = ""


def known(name, advice, mended, **more):
    factory, inputs, _, kind, culprit = FAULTY[name]
    return Case(factory, kind, culprit, advice, mended, inputs, **more)


class Sample(OrderedDict):
    def __init__(self, sample):
        super().__init__(sample=sample)


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __iter__(self):
        return iter((self.first, self.second))


class LayerDrop(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(4, 4) for _ in range(8))

    def forward(self, x):
        for layer in self:
            if not (self.training and torch.rand([]) < 0.4):
                x = x + layer(x)
        return x


def keeping_none(factory):
    def build():
        model = factory()
        ckptcompat.keep_unused_gradients_none(model)
        return model

    return build


def dtype_of(model):
    for parameter in model.parameters():
        dtype = parameter.dtype
    return dtype


def packing(self, x, lengths, place=torch.Tensor.cpu, total=3):
    packed = rnn.pack_padded_sequence(self.fc(x), place(lengths), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(packed, batch_first=True, total_length=total)[0]


def sequences():
    return torch.randn(6, 3, 4), torch.tensor([3, 1, 2, 2, 1, 1])


def counting(self, x):
    self.calls = self.calls + 1
    return self.fc(x)


def counting_in_place(self, x):
    self.calls.add_(1)
    return self.fc(x)


def collecting(self, x):
    self.maps = []
    self.maps.append(self.fc(x))
    return self.fc(x)


def by_device(self, x):
    self.skips[x.device] = x
    return self.fc(x) + self.skips[x.device]


def images():
    return ([torch.randn(4, 2) for _ in range(5)],)


def stacked_images():
    return torch.stack(*images())


PLAIN = net(lambda s, x: s.fc(x))
IN_A_DICT = net(lambda s, x: {"y": s.fc(x)})
EACH_IMAGE = net(lambda s, batch: torch.stack([s.fc(image.sum(1)) for image in batch]))
MASKED = net(lambda s, x, mask: s.fc(x) * mask)
CONTRASTIVE = net(lambda s, x: {"rows": s.fc(x), "logits": s.fc(x) @ x.T})
PER_ROW = net(lambda s, x: [{"box": row} for row in s.fc(x)])
GRU = partial(nn.GRU, 4, 3, batch_first=True)
TURNED = net(lambda s, x: s.rnn(s.fc(x))[1].transpose(0, 1), rnn=GRU)
UNGATHERABLE = "output-not-gatherable"

CASES = {
    "list": known(
        "list",
        "nn.ModuleList",
        net(lambda s, x: s.stack[0](s.fc(x)), stack=lambda: nn.ModuleList([nn.Tanh()])),
        line="self.stack[0]",
    ),
    "unregistered layer": known(
        "unregistered layer",
        "nn.ModuleList",
        net(lambda s, x: s.extra[0](s.fc(x)), extra=lambda: nn.ModuleList([nn.Linear(4, 4)])),
        line="s.extra[0]",
    ),
    "unregistered tensor": known(
        "unregistered tensor",
        "register_buffer",
        net(lambda s, x: s.fc(x) * s.mask[:4].float(), buffers={"mask": lambda: torch.ones(9).bool()}),
        line="s.mask",
    ),
    "on the CPU": known(
        "arange",
        "device=x.device",
        net(lambda s, x: s.fc(x) + torch.arange(4, device=x.device)),
        line="arange",
    ),
    "cuda:0": known(
        "cuda:0", "x.device", net(lambda s, x: s.fc(x) + torch.ones(4).to(x.device)), line="cuda:0"
    ),
    "numpy": known(
        "numpy()", ".cpu()", net(lambda s, x: s.fc(x) * x.detach().cpu().numpy().ndim), line="numpy"
    ),
    "parameters in a helper": Case(
        net(lambda s, x: s.fc(x.to(dtype_of(s)))),
        "parameters-in-forward",
        "parameters",
        "a weight by its name",
        net(lambda s, x: s.fc(x.to(s.fc.weight.dtype))),
        line="in model.parameters()",
    ),
    "a default for no parameters": Case(
        net(lambda s, x: s.fc(x.to(next(s.parameters(), torch.ones(1)).device))),
        "parameters-in-forward",
        "parameters",
        "from the input",
        net(lambda s, x: s.fc(x.to(x.device))),
        line="s.parameters()",
    ),
    "penalty": known(
        "silent penalty",
        "by its name",
        net(lambda s, x: s.fc(x) + s.fc.weight.square().sum()),
        line="self.parameters()",
    ),
    "GPU's number": Case(
        net(lambda s, x: s.fc(x) + max(x.get_device(), 0)),
        "replica-mismatch",
        "output",
        "GPU's number",
        PLAIN,
    ),
    "fixed batch": known(
        "fixed batch", "any number of rows", net(lambda s, x: s.fc(x).view(-1, 4)), line="view(5, 4)"
    ),
    "lengths": Case(
        net(partial(packing, place=lambda lengths: lengths)),
        "lengths-on-gpu",
        "lengths",
        "lengths.cpu()",
        net(packing),
        sequences,
        line="pack_padded_sequence",
    ),
    "no total length": Case(
        net(partial(packing, total=None)), UNGATHERABLE, "output", "total_length", net(packing), sequences
    ),
    "dataclass": known("dataclass", "plain dict", IN_A_DICT),
    "number": known("number", "as a tensor", net(lambda s, x: (s.fc(x), x.new_full([len(x)], 7)))),
    "text": known("text", "Leave it out", IN_A_DICT),
    "output on the CPU": known(
        "output on the CPU", ".to(x.device)", net(lambda s, x: s.fc(x).cpu().to(x.device))
    ),
    "dict that garbles": Case(
        net(lambda s, x: Sample(s.fc(x))), UNGATHERABLE, "Sample", "plain dict", IN_A_DICT
    ),
    "dict that raises": Case(
        net(lambda s, x: (x, defaultdict(list, y=s.fc(x)))),
        UNGATHERABLE,
        "output.1",
        "plain dict",
        net(lambda s, x: (x, {"y": s.fc(x)})),
    ),
    "iterable that raises": Case(
        net(lambda s, x: (s.fc(x), Pair(x, x))),
        UNGATHERABLE,
        "Pair",
        "tuple",
        net(lambda s, x: (s.fc(x), (x, x))),
    ),
    "rows by rows": Case(CONTRASTIVE, UNGATHERABLE, "output.logits", "pair the rows outside", IN_A_DICT),
    "rows by rows, split evenly": Case(
        CONTRASTIVE, UNGATHERABLE, "output.logits", "pair the rows outside", IN_A_DICT, EVEN
    ),
    "item for each row": Case(PER_ROW, "output-keys-differ", "output", "Stack", IN_A_DICT),
    "item for each row, split evenly": Case(
        PER_ROW, "output-keys-differ", "output", "Stack", IN_A_DICT, EVEN
    ),
    "uneven keys": known("uneven keys", "same structure", IN_A_DICT),
    "hidden state": known("hidden state", ".transpose(0, 1)", TURNED),
    "hidden state, split unevenly": Case(
        FAULTY["hidden state"][0], "output-not-batched", "output.1", ".transpose(0, 1)", TURNED, SEQUENCES
    ),
    "weights as output": known(
        "weights as output", "expand it", net(lambda s, x: (s.fc(x), s.fc.weight.expand(len(x), 4, 4)))
    ),
    "time first": known("time first", "dim=1", FAULTY["time first"][0], options={"batch_dim": 1}),
    "list of images": Case(
        EACH_IMAGE, "input-not-batched", "input", "Stack", EACH_IMAGE, images, {"inputs": stacked_images}
    ),
    "shared mask": Case(
        MASKED, "input-not-batched", "input.1", "Repeat", MASKED, ["5x4", "4"], {"inputs": ["5x4", "5x4"]}
    ),
    "mask of one row": Case(
        MASKED, "input-not-batched", "input.1", "Repeat", MASKED, ["5x4", "1x4"], {"inputs": ["5x4", "5x4"]}
    ),
    "batch statistics": known("batch statistics", "outside the replicas", PLAIN),
    "scalar": known("scalar", "a value for each row", net(lambda s, x: s.fc(x).mean(1))),
    "unused": known(
        "unused",
        "requires_grad_(False)",
        net(lambda s, x: s.fc(x), pooler=lambda: nn.Linear(4, 4).requires_grad_(False)),
    ),
    "unused, and kept": known("unused", "keep_unused_gradients_none", keeping_none(FAULTY["unused"][0])),
    "layer drop": Case(
        LayerDrop, "skipped-parameter", "", "keep_unused_gradients_none", keeping_none(LayerDrop)
    ),
    "counter": Case(
        net(counting, calls=0),
        "state-lost",
        "calls",
        "buffer",
        net(counting_in_place, buffers={"calls": lambda: torch.zeros(())}),
        line="self.calls =",
    ),
    "collected maps": Case(
        net(collecting),
        "state-lost",
        "maps",
        "Return",
        net(lambda s, x: (s.fc(x), [s.fc(x)])),
        line="self.maps = []",
    ),
    "stack of skips": known(
        "stack of skips", "by device", changed(by_device, lambda model: setattr(model, "skips", {}))
    ),
    "zero_grad": known("zero_grad", "on the optimizer", PLAIN),
}


@pytest.mark.parametrize("name", CASES)
def test_the_cause_is_named_and_its_fix_works(name):
    case = CASES[name]
    (finding,) = on_replicas(case.faulty, case.inputs)
    assert finding.kind == case.kind, finding
    assert not case.name or case.name in finding.names
    assert case.advice in finding.fix
    if case.line:
        file, _, line = finding.location.rpartition(":")
        assert case.line in linecache.getline(file, int(line))
    assert on_replicas(case.mended, **{"inputs": case.inputs, **case.options}) == []


def test_listing_parameters_is_not_blamed_for_another_error():
    def forward(self, x):
        return self.fc(x).view(5, 4) + 0 * len(list(self.parameters()))

    assert [finding.kind for finding in on_replicas(net(forward), ROWS)] == ["replica-error"]


@pytest.mark.parametrize(("devices", "severity"), [("sim:2", "fail"), ("cpu", "inconclusive")])
def test_lengths_are_named_for_a_model_that_insists_on_a_gpu(devices, severity):
    report = ReportBuilder("model", ModelTraits(needs_gpu=True))
    single.check(VerifyCall(CASES["lengths"].faulty, inputs=sequences, devices=devices), report)
    assert [(finding.kind, finding.severity) for finding in report.findings] == [("lengths-on-gpu", severity)]


def test_an_unused_layer_is_told_from_skipped_ones():
    def factory():
        return Net(lambda s, x: s.layers(s.fc(x)), layers=LayerDrop, spare=partial(nn.Linear, 4, 4))

    unused, skipped = on_replicas(factory, ROWS)
    assert (unused.kind, unused.names) == ("unused-parameter", ("spare.weight", "spare.bias"))
    assert skipped.kind == "skipped-parameter"
    assert all(name.startswith("layers.") for name in skipped.names)


@pytest.mark.parametrize(
    ("given", "weight", "kind"),
    [
        ("torch.cuda.FloatTensor", "torch.FloatTensor", "device-mismatch"),
        ("torch.FloatTensor", "torch.cuda.FloatTensor", "device-mismatch"),
        ("torch.cuda.HalfTensor", "torch.cuda.FloatTensor", "replica-error"),
        ("c10::Half", "float", "replica-error"),
    ],
)
def test_a_convolution_of_two_dtypes_is_not_on_two_devices(given, weight, kind):
    def forward(self, x):
        if getattr(self, "_is_replica", False):
            raise RuntimeError(f"Input type ({given}) and weight type ({weight}) should be the same")
        return self.fc(x)

    assert [finding.kind for finding in on_replicas(net(forward), ROWS)] == [kind]
