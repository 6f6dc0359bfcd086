"""A simulation that has stopped working would pass every model, so it is tried on known ones first."""

import torch
from torch import nn

from ckptcompat.verification.simulation.patches import simulated_gpus


class _Net(nn.Module):
    def __init__(self, is_sound: bool) -> None:
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.originals, self.is_sound = [self.layer], is_sound

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.layer(x) if self.is_sound else self.originals[0](x)
        return y + torch.ones(2, device=x.device)


def require_working() -> None:
    """Raise unless a sound model passes on simulated GPUs, and a faulty one fails."""
    with simulated_gpus(2) as gpus, torch.inference_mode(False), torch.enable_grad():
        sound, faulty = (nn.DataParallel(_Net(is_sound).cuda(), [0, 1]) for is_sound in (True, False))
        sound(torch.ones(4, 2)).sum().backward()
        gradient = sound.module.layer.bias.grad
        if gradient is None or gradient.tolist() != [4, 4]:
            raise RuntimeError("a sound model got a wrong gradient")
        try:
            faulty(torch.ones(4, 2))
        except RuntimeError:
            if {tag.index for tag in gpus.last_clash} == {0, 1}:
                return
            raise
    raise RuntimeError("a model with a known fault passed")
