"""Small models in the styles of old repositories, none of which says what input it takes."""

import torch
import torch.nn.functional as F
from torch import nn


class Mnist(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.one, self.two = nn.Linear(320, 10), nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)

    def forward(self, x):
        x = F.max_pool2d(self.two(F.max_pool2d(self.one(x), 2).relu()), 2)
        return self.fc(x.view(-1, 320)).log_softmax(1)


class Folding(nn.Module):
    """On an image of twice the size it runs too, and gives four rows for each."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 2, 4, 4), nn.Linear(128, 3)

    def forward(self, x):
        return self.fc(self.conv(x).view(-1, 128))


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.rnn, self.decoder = nn.Embedding(30, 6), nn.LSTM(6, 7, 2), nn.Linear(7, 30)

    def forward(self, words, hidden):
        output, hidden = self.rnn(self.encoder(words), hidden)
        return self.decoder(output).view(-1, 30), hidden


class DetachingWordModel(WordModel):
    def forward(self, words, hidden):
        return super().forward(words, tuple(part.detach() for part in hidden))


class NameClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.out = nn.Linear(57 + 16, 16), nn.Linear(16, 4)

    def forward(self, letter, hidden):
        hidden = self.step(torch.cat((letter, hidden), 1))
        return self.out(hidden), hidden


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(784, 8), nn.Linear(4, 784)

    def forward(self, x):
        mean, spread = self.encode(x.view(-1, 784)).chunk(2, 1)
        return self.decode(mean + torch.randn_like(mean) * spread.exp()).sigmoid(), mean, spread


class Gcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(33, 8)), nn.Parameter(torch.randn(8, 3))

    def forward(self, x, adj):
        return torch.spmm(adj, torch.spmm(adj, x.mm(self.first)).relu().mm(self.second))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = nn.Embedding(20, 4), nn.Embedding(9, 4)
        self.encoder, self.decoder, self.out = nn.GRU(4, 6), nn.GRU(4, 6), nn.Linear(6, 9)

    def forward(self, src, src_len, trg, teacher_forcing_ratio):
        _, hidden = self.encoder(nn.utils.rnn.pack_padded_sequence(self.source(src), src_len.cpu()))
        outputs = []
        for word in trg if teacher_forcing_ratio > 0 else trg[:1]:
            output, hidden = self.decoder(self.target(word.unsqueeze(0)), hidden)
            outputs.append(self.out(output))
        return torch.cat(outputs)


class Atari(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(nn.Conv2d(4, 2, 8, 4), nn.Conv2d(2, 2, 4, 2), nn.Conv2d(2, 4, 3))
        self.head = nn.Linear(4 * 7 * 7, 6)

    def forward(self, x):
        return self.head(self.convs(x / 255).view(x.size(0), -1))


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.cell, self.actor = nn.Conv2d(1, 2, 14, 14), nn.LSTMCell(18, 7), nn.Linear(7, 3)

    def forward(self, inputs):
        frames, (hx, cx) = inputs
        hx, cx = self.cell(self.conv(frames).view(-1, 18), (hx, cx))
        return self.actor(hx), (hx, cx)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(17 + 6, 1)

    def forward(self, state, action):
        return self.value(torch.cat([state, action], 1))


class LateCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.value = nn.Linear(11, 40), nn.Linear(40 + 3, 1)

    def forward(self, state, action):
        return self.value(torch.cat([self.first(state), action], 1))


class ConditionalGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.draw = nn.Embedding(10, 10), nn.Linear(110, 16)

    def forward(self, noise, labels):
        return self.draw(torch.cat((self.classes(labels), noise), -1)).view(-1, 1, 4, 4)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.score = nn.Embedding(20, 4), nn.Linear(4, 1)

    def forward(self, tokens, mask):
        x = self.words(tokens)
        return (self.score(x).squeeze(2).masked_fill(mask, -torch.inf).softmax(1).unsqueeze(2) * x).sum(1)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.words, self.head = nn.Embedding(6, 4), nn.Embedding(20, 4), nn.Linear(4, 20)

    def forward(self, idx, targets=None):
        length = idx.size(1)
        assert length <= 6, f"cannot take {length} tokens, the block size is 6"
        return self.head(self.words(idx) + self.places(torch.arange(length, device=idx.device)))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.embed = nn.Parameter(torch.zeros(1, 36, 4)), nn.Conv2d(3, 4, 16, 16)

    def forward(self, x):
        return self.embed(x).flatten(2).transpose(1, 2) + self.places


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.conv = nn.Linear(1, 2), nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x, t, *, steps: int):
        for _ in range(steps):
            x = self.conv(x) + self.time(t[:, None].float())[:, :, None, None]
        return x


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)

    def forward(self, x):
        hidden = None
        for step in x:
            hidden = self.cell(step, hidden)
        return hidden


class EmbeddedSequence(nn.Module):
    """On two dimensions it runs too, and takes the rows for steps."""

    def __init__(self):
        super().__init__()
        self.project, self.rnn = nn.Linear(3, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.rnn(self.project(x))[0]


class FixedBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.hidden = nn.GRU(3, 4), torch.zeros(1, 32, 4)

    def forward(self, x):
        output, self.hidden = self.rnn(x, self.hidden)
        return output


class Remembering(nn.Module):
    """It keeps a table of the size of its first input."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc, self.table = nn.Conv2d(3, 1, 1), nn.Linear(100, 2), None

    def forward(self, x):
        self.table = torch.ones_like(x[0]) if self.table is None else self.table
        return self.fc(self.conv(x * self.table).flatten(1))


class Hooking(nn.Linear):
    """It installs a hook in its first call."""

    def __init__(self):
        super().__init__(3, 2)
        self.inner, self.is_hooked = nn.Identity(), False

    def forward(self, x):
        if not self.is_hooked:
            self.inner.register_forward_hook(lambda _layer, _args, y: y[:, 1:])
            self.is_hooked = True
        return super().forward(self.inner(x))


class Logarithm(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        return super().forward(x.log())


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.out = nn.Embedding(9, 4), nn.Embedding(30, 4), nn.Linear(8, 1)

    def forward(self, user, item):
        return self.out(torch.cat([self.users(user), self.items(item)], 1))


class TextCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.conv = nn.Embedding(30, 6), nn.Conv2d(1, 2, (15, 6))

    def forward(self, x):
        return self.conv(self.words(x).unsqueeze(1)).amax((2, 3))


def dcgan():
    return nn.Sequential(nn.ConvTranspose2d(100, 4, 4), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 3, 4, 2, 1))


def super_resolution():
    return nn.Sequential(nn.Conv2d(1, 9, 5, padding=2), nn.PixelShuffle(3))


def oblong():
    return nn.Sequential(nn.Conv2d(3, 1, 10, 10), nn.Flatten(), nn.Linear(21 * 16, 2))


def signal():
    return nn.Sequential(nn.Conv1d(2, 3, 80, 4), nn.Flatten(), nn.Linear(3 * 231, 2))


def volume():
    return nn.Sequential(nn.Conv3d(1, 2, 4, 4), nn.Flatten(), nn.Linear(2 * 7**3, 2))


def lazy():
    return nn.Sequential(nn.LazyConv2d(2, 3), nn.Flatten(), nn.LazyLinear(2))


def scripted():
    return torch.jit.script(
        nn.Sequential(nn.Conv2d(1, 2, 5), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 3))
    )
