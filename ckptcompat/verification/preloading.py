"""Imports a model's libraries once, for all the stages that run without real GPUs.

An installed library sees no GPU in any of them, since simulated ones are shown only to the model's own code.
That code is still imported by each stage.
"""

import gc
import os
import threading
from typing import Any
from unittest.mock import patch

import torch

from ckptcompat.models.sources.factory import importable
from ckptcompat.models.sources.libraries import Import
from ckptcompat.verification.devices import HOST, DeviceTag, hidden_gpus
from ckptcompat.verification.simulation.fake_gpus import set_tag


def preload(factory: str, imports: list[Import]) -> bool:
    """Import them. False if a fork of this process would then differ from one that imports them itself."""
    threads, compile_ = torch.get_num_threads(), torch.compile
    whole_graphs = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        whole_graphs.append(kwargs.get("fullgraph"))  # The simulation has to turn that off.
        return compile_(*args, **kwargs)

    torch.set_num_threads(1)  # Once OpenMP has started its threads, it hangs in a fork.
    os.environ["USE_HUB_KERNELS"] = "NO"  # As in the simulation. transformers reads it as it is imported.
    with importable(factory), hidden_gpus(), patch.object(torch, "compile", watched):
        for module, names in imports:
            found = __import__(module, fromlist=names)
            for name in names:
                getattr(found, name, None)
    torch.set_num_threads(threads)
    _mark_constants()
    return not (any(whole_graphs) or torch.cuda.is_initialized() or threading.active_count() > 1)


def _mark_constants() -> None:
    """Put the libraries' tensors on the host, as the simulation would have when they were made."""
    for value in gc.get_objects():
        if issubclass(type(value), torch.Tensor):
            set_tag(value, DeviceTag(HOST, "import"))
