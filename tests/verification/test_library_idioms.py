"""Small models that do what RWKV, SegFormer and fused experts do."""

import pytest
import torch
from torch import nn

import ckptcompat

from tests.support.verifying import check, on_replicas, summary, verified


class Recurrent(nn.Linear):
    """In eval mode it writes its state in place."""

    def forward(self, x):
        y = super().forward(x).tanh()
        if not self.training:
            y[:, 0] = 0
        return y


def recurrent():
    return Recurrent(4, 3)


@pytest.mark.slow
def test_a_backward_pass_that_only_eval_mode_lacks():
    with pytest.raises(RuntimeError, match="inplace"):
        recurrent().eval()(torch.ones(2, 4)).sum().backward()
    torch.save(state := recurrent().state_dict(), "a.pth")
    ckptcompat.record(recurrent, "a.pth", "a.npz", inputs=["5x4"])
    report = verified(recurrent, "a.pth", reference="a.npz", devices="sim:2")
    assert summary(report) == ("warn", {"eval-backward-error"})
    assert [check(report, name).status for name in ("backward", "reference", "replicas")] == ["passed"] * 3
    assert verified(recurrent, state | {"bias": -state["bias"]}, reference="a.npz").verdict == "fail"


class Hooked(nn.Module):
    """Its first call hooks a layer, whose table of hooks the replicas share."""

    def __init__(self, unpacks, is_called=False):
        super().__init__()
        self.fc, self.unpacks, self.is_hooked = nn.Linear(4, 3), unpacks, False
        if is_called:
            self(torch.ones(1, 4))

    def forward(self, x):
        if not self.is_hooked:
            self.fc.register_forward_hook(lambda _, __, y: y[None] if self.unpacks else y + 1)
            self.is_hooked = True
        return torch.einsum("aij->ij", self.fc(x)) if self.unpacks else self.fc(x)


@pytest.mark.parametrize("unpacks", [True, False])
def test_hooks_that_each_replica_installs_again(unpacks):
    (finding,) = on_replicas(lambda: Hooked(unpacks), ["6x4"])
    assert (finding.kind, "Call the model once" in finding.fix) == ("set-up-in-forward", True)
    assert not on_replicas(lambda: Hooked(unpacks, is_called=True), ["6x4"])


class Linearised(nn.Linear):
    """A replica gives the same square and the same slope, but another curvature."""

    def forward(self, x):
        y = super().forward(x)
        return 2 * y * y.detach() - (y * y).detach() if getattr(self, "_is_replica", False) else y * y


def test_a_mismatch_of_the_second_order_is_not_laid_to_the_first_call():
    (finding,) = on_replicas(lambda: Linearised(4, 3), ["6x4"])
    assert finding.kind == "replica-mismatch"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 4, 2))

    def forward(self, x):
        return x @ self.up[0] + x @ self.up[2]


@pytest.mark.slow
def test_a_stacked_expert_that_the_input_does_not_reach():
    torch.save(Experts().state_dict(), "a.pth")
    ckptcompat.record(Experts, "a.pth", "a.npz", inputs=["5x4"])
    (finding,) = verified(Experts, "a.pth", reference="a.npz", devices="cpu").findings
    assert (finding.kind, finding.names) == ("not-covered", ("up[1]",))
