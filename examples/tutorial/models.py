from torch import nn
from torch.nn.utils.parametrizations import weight_norm


class Vocoder(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.pre = weight_norm(nn.Conv1d(4, 6, 3, padding=1), dim=None)
        self.head = weight_norm(nn.ConvTranspose1d(6, channels, 4, 2, 1), dim=None)

    def forward(self, x):
        return self.head(self.pre(x).tanh())


def vocoder(channels=2):
    return Vocoder(channels)
