"""Recognises torchvision's classifiers by their keys and shapes. Only such keys make it import torch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ckptcompat.core import selection
from ckptcompat.core.errors import CheckpointError, UsageError
from ckptcompat.core.keys import is_below
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts, DictAt, find_parts
from ckptcompat.core.reports import Record
from ckptcompat.core.settings_summary import summarize_settings
from ckptcompat.core.text import describe_exception, dotted
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.rules.loading import builtin_rules
from ckptcompat.models.sources.blueprint import Blueprint, Recipe, Saved
from ckptcompat.models.sources.torchvision.families import Sighting, sightings
from ckptcompat.pipeline.opening import OpenCheckpoint

if TYPE_CHECKING:
    from ckptcompat.models.sources.torchvision.matching import Match
    from ckptcompat.models.sources.torchvision.registry import Registry

# A file may hold a copy of the weights for each epoch.
_MOST_SIGHTINGS = 8


@dataclass(frozen=True)
class RecognisedModel(Record):
    """A model of torchvision's whose keys and shapes a state dict has."""

    # Of the state dict, and of the model within it.
    path: str
    prefix: str
    # What `model` and `model_args` would be given. None if none fits, or torchvision cannot be asked.
    model: str | None
    model_args: dict[str, Any]
    # What was assumed, or why that model alone will not do.
    note: str


def find(saved: Saved, opened: OpenCheckpoint, model_args: Mapping[str, Any]) -> Blueprint | None:
    root, parts = opened.checkpoint.root, find_parts(opened.checkpoint.root)
    with opened.selecting(saved.select) as select:
        chosen = parts.state_dicts if select is None else [selection.locate(root, select, parts)]
        if not (seen := [*_sighted(chosen)][:_MOST_SIGHTINGS]):
            return None
        registry = _registry(seen[0][1])
        from ckptcompat.models.sources.torchvision import recognition

        settings = summarize_settings(root, parts, opened.checkpoint.annotations)
        if not (matches := [*_matched(seen, registry, opened, parts, settings, model_args)]):
            return None
        # Rather a whole model than the parameters alone, as an average keeps them.
        matches = [pair for pair in matches if pair[1].fit.is_exact] or matches
        (path, _), match = matches[0]
        if len(places := [*{id(place[1]): place for place, _ in matches}.values()]) > 1:
            raise UsageError("it holds the weights of several models", selection.how_to_select(places))
    if error := recognition.obstacle(match, registry, settings):
        raise error
    return Blueprint(
        f"torchvision.models.{match.name}",
        partial(registry.build, match.name, match.arguments, match.heads),
        "from the keys and shapes of its weights",
        (recognition.assumption(match, settings, dotted(path)),),
        None if match.heads else Recipe(match.spec, match.arguments),
    )


def recognised(
    opened: OpenCheckpoint, parts: CheckpointParts, settings: Mapping[str, Any]
) -> Iterator[RecognisedModel]:
    """For `inspect`, which does not wait for torch to learn the name of a larger model's backbone."""
    # A pickled model says what it is.
    plain = [found for found in parts.state_dicts if id(found[1]) not in opened.checkpoint.recorded]
    seen = [(place, x) for place, x in _sighted(plain) if _has_head(x) or not x.others][:_MOST_SIGHTINGS]
    if not seen:
        return
    try:
        registry = _registry(seen[0][1])
        matches = [*_matched(seen, registry, opened, parts, settings, {})]
    except CheckpointError as error:
        yield RecognisedModel(dotted(seen[0][0][0]), seen[0][1].prefix, None, {}, error.cause)
        return
    from ckptcompat.models.sources.torchvision import recognition

    for (path, _), match in matches:
        obstacle = recognition.obstacle(match, registry, settings)
        note = obstacle.cause if obstacle else recognition.assumption(match, settings, "").message
        spec, arguments = (match.spec, match.arguments) if match.has_body else (None, {})
        yield RecognisedModel(dotted(path), match.sighting.prefix, spec, arguments, note)


def _sighted(state_dicts: list[DictAt]) -> Iterator[tuple[DictAt, Sighting]]:
    wrappers = builtin_rules().wrappers
    return ((place, sighting) for place in state_dicts for sighting in sightings(place[1], wrappers))


def _has_head(sighting: Sighting) -> bool:
    return any(is_below(key, sighting.family.top) for key in sighting.state)


def _registry(sighting: Sighting) -> Registry:
    family = re.split(r"\||_$", sighting.family.names)[0]
    looks = f"its keys look like those of a {family} of torchvision"
    name_it = f"or name the model's class, as in {spell(model='models/net.py:Net')}."
    try:
        if find_spec("torchvision"):  # Without it, torch is imported for nothing.
            from ckptcompat.models.sources.torchvision.registry import Registry

            return Registry()
    except Exception as error:  # One that was built for another torch raises all sorts.
        cause = f"{looks}, but importing that raised {describe_exception(error)}"
        raise UsageError(cause, f"Install the torchvision that goes with this torch, {name_it}") from error
    raise UsageError(f"{looks}, which is not installed", f"Install torchvision, {name_it}")


def _matched(
    seen: list[tuple[DictAt, Sighting]],
    registry: Registry,
    opened: OpenCheckpoint,
    parts: CheckpointParts,
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Iterator[tuple[DictAt, Match]]:
    from ckptcompat.models.sources.torchvision.matching import best_match
    from ckptcompat.models.sources.torchvision.recognition import decided

    provenance = Provenance.of(opened.checkpoint, parts)
    for place, sighting in seen:
        if match := best_match(sighting, registry, provenance, given):
            yield place, decided(match, settings, given)
