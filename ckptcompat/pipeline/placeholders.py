"""Weights that are empty because ZeRO held their values elsewhere. They are never written as weights."""

from ckptcompat.core import conversions
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Finding
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.engine.plan import Plan
from ckptcompat.formats.cluster.deepspeed import pieces

_ADVICE = (
    "Under ZeRO stage 3, state_dict() holds no values. Name the folder of the engine's save_checkpoint, "
    "or save with stage3_gather_16bit_weights_on_model_save."
)


def notes(plan: Plan) -> list[Change]:
    keys = _keys(plan)
    return (
        [conversions.PIECE.change("these weights are empty placeholders", *keys, hint=_ADVICE)]
        if keys
        else []
    )


def refuse(plan: Plan) -> None:
    if keys := _keys(plan):
        cause = f"it has empty placeholders for weights: {summarize_keys(keys)}"
        next_step = f"{_ADVICE} If they are meant to be empty, {spell('model')} shows that."
        raise IncompatibleError(cause, next_step, [Finding("placeholder-weight", tuple(keys), cause)])


def _keys(plan: Plan) -> list[str]:
    chosen = plan.selected
    found = [(chosen.path, chosen.node)] if plan.weights_only and chosen else plan.parts.state_dicts
    fitted = chosen.path if chosen and plan.fit else None  # The model has those shapes too.
    return [
        dotted((*path, key)) for path, node in found if path != fitted for key in pieces.placeholders(node)
    ]
