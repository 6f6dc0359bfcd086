"""Bounds the release that wrote a checkpoint. No file states it, so every bound keeps its evidence."""

from collections.abc import Iterable, Iterator
from typing import Any

from packaging.version import Version

from ckptcompat.core.keys import leaf_of
from ckptcompat.core.parts import CheckpointParts, is_optimizer
from ckptcompat.core.reports import Evidence, Origin
from ckptcompat.engine.rules.rule import Age


def _of_contents(seen: str, earliest: str | None = None, latest: str | None = None) -> Evidence:
    return Evidence(seen, earliest, latest, about="contents")


_METADATA = _of_contents("a state dict has _metadata", "0.4.0")
_COUNTER = _of_contents("a state dict has num_batches_tracked", "0.4.1")
_COMPILED = _of_contents("keys come from torch.compile", "2.0")
_ADDRESSES = _of_contents("an optimizer names parameters by memory address", latest="1.5")
_INDICES = _of_contents("an optimizer numbers its parameters", "1.6")
_NO_COUNTER = Evidence("norm layers have no num_batches_tracked", latest="0.4.0")
_SMALLEST_ADDRESS = 1 << 20
_FIRST_WITH_ADDRESSES = "0.1.7"
# The release from which the base class of the schedulers keeps each field.
_SCHEDULER_FIELDS = {"_step_count": "1.2", "_last_lr": "1.4", "_is_initial": "2.8"}


def date(of_container: Iterable[Evidence], parts: CheckpointParts, has_pickled_optimizer: bool) -> Origin:
    """The range of releases that the container and the contents allow."""
    evidence = list(dict.fromkeys([*of_container, *_content_evidence(parts)]))
    if has_pickled_optimizer and _INDICES in evidence:  # Reading gave it those numbers.
        evidence.remove(_INDICES)
    earliest, latest = _bounds(evidence)
    leaves = (leaf_of(key) for _, node in parts.state_dicts for key in node)
    # Only within 0.4: in later files, frozen BatchNorm classes of authors' own look the same.
    if (earliest, latest) == ("0.4.0", "0.4.1") and "running_mean" in leaves:
        evidence.append(_NO_COUNTER)
    return Origin(*_bounds(evidence), tuple(evidence))


def age_of(node: dict[Any, Any], origin: Origin, release: Version | None) -> Age:
    """Whether one state dict of a file is older or newer than a release."""
    if release is None:
        return Age.UNDATED
    if origin.latest and Version(origin.latest) < release:
        return Age.OLDER
    # A new container proves nothing here: old weights are often loaded and saved again.
    floors = (seen.earliest for seen in _state_dict_evidence(node))
    return Age.NEWER if reaches(floors, release) else Age.UNDATED


def training_age_of(node: dict[Any, Any], origin: Origin, release: Version | None, was_undone: bool) -> Age:
    """The same for an optimizer or a scheduler. `was_undone` says that a downgrade may have run the rule."""
    if release is None:
        return Age.UNDATED
    is_older = origin.latest and Version(origin.latest) < release
    floors = [first for name, first in _SCHEDULER_FIELDS.items() if name in node]
    # Training state is as new as its file, unless addresses show that it may have been saved again.
    floors.append(_FIRST_WITH_ADDRESSES if _ADDRESSES in origin.evidence else origin.earliest or "")
    # Its numbers count only if dating kept them.
    if is_optimizer(node) and _INDICES in origin.evidence and _INDICES in _optimizer_evidence(node):
        floors.append(_INDICES.earliest or "")
    if reaches(floors, release) and not (is_older and was_undone):
        return Age.NEWER
    return Age.OLDER if is_older else Age.UNDATED


def reaches(floors: Iterable[str | None], release: Version) -> bool:
    """Whether any of these lower bounds is that release or a later one."""
    return any(floor and Version(floor) >= release for floor in floors)


def _bounds(evidence: list[Evidence]) -> tuple[str | None, str | None]:
    earliest = max((seen.earliest for seen in evidence if seen.earliest), key=Version, default=None)
    # Old contents may sit in a new container, so only the container bounds the writer from above.
    ceilings = (seen.latest for seen in evidence if seen.latest and seen.about == "container")
    latest = min(ceilings, key=Version, default=None)
    if earliest and latest and Version(earliest) > Version(latest):
        return None, None  # Another tool wrote it, and its habits say nothing about the contents.
    return earliest, latest


def _content_evidence(parts: CheckpointParts) -> Iterator[Evidence]:
    for _, node in parts.state_dicts:
        yield from _state_dict_evidence(node)
    for _, node in parts.optimizers:
        yield from _optimizer_evidence(node)


def _optimizer_evidence(node: dict[Any, Any]) -> Iterator[Evidence]:
    ids = [param for group in node["param_groups"] for param in group["params"]]
    if ids and all(isinstance(param, int) for param in ids):
        if min(ids) >= _SMALLEST_ADDRESS:
            yield _ADDRESSES
        elif ids == list(range(len(ids))):
            yield _INDICES


def _state_dict_evidence(node: dict[Any, Any]) -> Iterator[Evidence]:
    keys = "".join([f"{key}\n" for key in node if isinstance(key, str)])
    if hasattr(node, "_metadata"):
        yield _METADATA
    if "num_batches_tracked\n" in keys:
        yield _COUNTER
    if "_orig_mod." in keys:
        yield _COMPILED
