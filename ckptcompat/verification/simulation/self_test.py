"""A simulation that has stopped working would pass every model, so it is tried on known ones first."""

import torch
from torch import nn


class _Net(nn.Module):
    def __init__(self, is_sound: bool) -> None:
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.originals, self.is_sound = [self.layer], is_sound

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.layer(x) if self.is_sound else self.originals[0](x)
        return y + torch.ones(2, device=x.device)


def require_working() -> None:
    sound, faulty = (nn.DataParallel(_Net(is_sound).cuda(), [0, 1]) for is_sound in (True, False))
    with torch.inference_mode(False), torch.enable_grad():
        sound(torch.ones(4, 2)).sum().backward()
        gradient = sound.module.layer.bias.grad
        if gradient is None or gradient.tolist() != [4, 4]:
            raise RuntimeError("a sound model got a wrong gradient")
        try:
            faulty(torch.ones(4, 2))
        except RuntimeError as error:
            if "same device" in str(error) and "replica 1" in str(error):
                return
            raise
    raise RuntimeError("a model with a known fault passed")
