"""Reads the folder of DeepSpeed's `save_checkpoint`, or that of one tag in it."""

import re
from collections.abc import Collection

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.formats.candidate import Candidate, Clues, Confidence

# The files that name a tag, in the order in which they are followed, and the script that lies beside them.
POINTERS = "latest", "latest_universal"
SCRIPT = "zero_to_fp32.py"
RANK_FILE = re.compile(
    r"(?:bf16_)?zero_pp_rank_([0-9]{1,9})_?mp_rank_([0-9]{1,9})_?(model|optim)_states\.pt", re.ASCII
)
_MODEL_PARALLEL = {
    "expert": r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt|expp_rank_.*_optim_states\.pt",
    "pipeline": r"layer_\d+(-model_\d+)?-model_states\.pt",
    "tensor": r"(.*_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt",
}


def model_parallelism(names: Collection[str]) -> str | None:
    """The kind of parallelism that cut up the model, if the name of any of these files shows one."""
    kinds = (kind for kind, own in _MODEL_PARALLEL.items() if any(re.fullmatch(own, x) for x in names))
    return next(kinds, None)


def confidence(clues: Clues) -> Confidence:
    if clues.file_name in POINTERS:
        return Confidence.POSSIBLE
    has_model = any(name.endswith("model_states.pt") for name in clues.names)
    if any(map(RANK_FILE.fullmatch, clues.names)) or (has_model and "zero" in clues.names):
        return Confidence.LIKELY
    is_possible = has_model or not {*POINTERS, SCRIPT}.isdisjoint(clues.names)
    return Confidence.POSSIBLE if is_possible else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint | None:
    from ckptcompat.formats.cluster.deepspeed.joining import read_folder  # Too rare to slow every start.

    return read_folder(candidate)
