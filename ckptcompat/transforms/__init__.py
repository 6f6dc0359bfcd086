"""The verbs that rules are made of. They edit the lazy tree, and any arithmetic waits for the bytes."""

# Defining a verb enters it in `Transform.by_verb`, so every module of verbs is imported here.
from ckptcompat.transforms.general import dequantizing, entries, guards, resizing, tensors  # noqa: F401
from ckptcompat.transforms.torch_history import (  # noqa: F401
    layers,
    lbfgs,
    quantization,
    reparametrizations,
    schedulers,
    spectral_norm,
)
