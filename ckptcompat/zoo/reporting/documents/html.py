"""One page that needs no other file and no network."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ckptcompat.core.reports import LayerComparison
from ckptcompat.core.text import printable, summarize_keys
from ckptcompat.verification.check_table import LEVELS
from ckptcompat.zoo.reporting import wording
from ckptcompat.zoo.results import ZooReport

# The plot's axis, in powers of ten. An exact match lies below it, and an unbounded error above.
_LOWEST, _HIGHEST = -9, 0
_MOST_POINTS = 400


def render(report: ZooReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    return environment.get_template("page.html").render(
        report=report,
        wording=wording,
        levels={name: level.title for name, level in LEVELS.items()},
        numbers=Counter(map(wording.status, report.models)),
        plot=_plot,
        summarize_keys=summarize_keys,
    )


def _visible(value: object) -> object:
    return (
        printable(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value
    )


def _plot(layers: Sequence[LayerComparison]) -> dict[str, Any]:
    """Positions are shares of the plot's width and height."""
    first = next((layer for layer in layers if not layer.matches), None)
    step = math.ceil(len(layers) / _MOST_POINTS)
    runs = (layers[start : start + step] for start in range(0, len(layers), step))
    shown = [
        max(run, key=lambda one: (one is first, not one.matches, _height(one.relative_error))) for run in runs
    ]
    return {
        "points": [
            ((i + 0.5) / len(shown), _height(layer.relative_error), layer) for i, layer in enumerate(shown)
        ],
        "ticks": [
            (0.0, "0"),
            *((_height(10.0**p), f"1e{p}" if p else "1") for p in range(_LOWEST, _HIGHEST + 1, 3)),
        ],
        "first": first,
    }


def _height(error: float) -> float:
    if not 0 < error < math.inf:
        return float(error != 0)
    return (min(max(math.log10(error), _LOWEST), _HIGHEST + 1) - _LOWEST + 1.5) / (_HIGHEST - _LOWEST + 2.5)
