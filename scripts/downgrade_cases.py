"""The cases of check_downgrades.py. Run under an old release, it holds them to today's results.

It keeps to Python 2.7 and torch 1.0.
"""

import sys
import warnings

import models
import numpy as np
import torch
from torch import nn, optim


def normed(kind, newest=True, **options):
    """Parametrized if `newest`, and if this release has that form."""
    form = getattr(
        getattr(nn.utils, "parametrizations", None) if newest else None, kind, getattr(nn.utils, kind)
    )
    return lambda layer: form(layer, **options)


# For each name: the model; the optimizer and its options; the input's shape.
CASES = {
    "batch_norm_sgd": (models.conv_net, optim.SGD, {"momentum": 0.9}, (5, 3, 8, 8)),
    "weight_norm_adam": (
        lambda: models.plain_vocoder(normed("weight_norm", dim=None)),
        optim.Adam,
        {},
        (2, 4, 5),
    ),
    "reordered_adam": (lambda: normed("weight_norm")(models.Mixer(6)), optim.Adam, {}, (5, 6)),
    "spectral_norm_rmsprop": (
        lambda: models.discriminator(normed("spectral_norm", newest=False)),
        optim.RMSprop,
        {},
        (2, 3, 8, 8),
    ),
    "parametrized_spectral_norm": (
        lambda: models.discriminator(normed("spectral_norm")),
        optim.SGD,
        {"lr": 0.0},  # The two forms update u and v in opposite orders, so only eval mode can agree.
        (2, 3, 8, 8),
    ),
    "adagrad": (models.mlp, optim.Adagrad, {}, (5, 6)),
    "asgd": (models.mlp, optim.ASGD, {}, (5, 6)),
    "lbfgs": (models.mlp, optim.LBFGS, {"max_iter": 2}, (5, 6)),
}


def build(name, is_today):
    make, optimizer_class, options, shape = CASES[name]
    model = make()
    if name == "parametrized_spectral_norm":
        model.train = lambda mode=True: nn.Module.train(model, False)
    optimizer = optimizer_class(model.parameters(), **dict({"lr": 0.01}, **options))
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 7] if is_today else [99], gamma=0.5)
    x = torch.linspace(0, 50, int(np.prod(shape))).sin().reshape(shape)
    return model, optimizer, scheduler, x


def step(model, optimizer, scheduler, x):
    def loss():
        optimizer.zero_grad()
        value = model.train()(x).pow(2).mean()
        value.backward()
        return value

    optimizer.step(loss)
    scheduler.step()


def results(model, optimizer, scheduler, x):
    found = {"output": model.eval()(x).tolist()}
    step(model, optimizer, scheduler, x)
    found["output_after_step"], found["rates"] = model.eval()(x).tolist(), []
    for _ in range(5):
        scheduler.step()
        found["rates"].append(optimizer.param_groups[0]["lr"])
    return found


def main(release, folder):
    if torch.__version__.split("+")[0] != release:
        sys.exit("expected torch %s, found %s" % (release, torch.__version__))
    warnings.simplefilter("ignore")
    failures = 0
    for name in sorted(CASES):
        model, optimizer, scheduler, x = build(name, is_today=False)
        checkpoint, expected = torch.load("%s/%s.pth" % (folder, name)), np.load("%s/%s.npz" % (folder, name))
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        scheduler.load_state_dict(checkpoint["scheduler"])
        found = results(model, optimizer, scheduler, x)
        error = max(np.abs(np.array(found[key]) - expected[key]).max() for key in found)
        failures += not error < 1e-5
        print("%s  %-28s largest error %.1e  %s" % (release, name, error, "ok" if error < 1e-5 else "FAILED"))
    sys.exit(int(failures > 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
