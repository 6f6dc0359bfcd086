import pytest
import torch

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0

needs_one = pytest.mark.skipif(GPUS < 1, reason="needs a real GPU")
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two real GPUs")
needs_three = pytest.mark.skipif(GPUS < 3, reason="needs three real GPUs")

# The best that this machine has for two replicas, and what a report then lists.
PAIR = "cuda:0,cuda:1" if GPUS > 1 else "cuda:0,cuda:0"
USED = tuple(dict.fromkeys(PAIR.split(",")))
