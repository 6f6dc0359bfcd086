"""Finds out which checkpoints say what their model is, for a new manifest."""

from collections.abc import Callable, Sequence

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.core.options.groups import DEFAULT_TIMEOUT
from ckptcompat.workers.confinement import Confinement
from ckptcompat.workers.jobs import Job
from ckptcompat.zoo.cache import machine
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.keys import as_keys


def obstacles_to_auto(entries: Sequence[Entry]) -> list[str]:
    """For each entry, why `auto` has no model for it; or nothing. They share a process, and its imports."""
    paths, obstacles = [str(entry.folder / entry.checkpoint) for entry in entries], list[str]()
    while pending := paths[len(obstacles) :]:
        confinement = Confinement(DEFAULT_TIMEOUT, (), machine.memory(), lambda: False)
        with spelled_by(as_keys):
            (outcome,) = confinement.run(Job(_probe, (pending,)))
        obstacles += outcome.value or ()
        # One that others have left too little time gets another try.
        if outcome.ending and not (outcome.ending == "timeout" and outcome.value):
            obstacles.append(f"the process that looked for its model {outcome.cause}.")
    return obstacles[: len(paths)]


def _probe(publish: Callable[[list[str]], object], paths: list[str]) -> list[str]:
    from ckptcompat.models.sources.auto import blueprint_of
    from ckptcompat.models.sources.blueprint import Saved

    obstacles = []
    for path in paths:
        try:
            blueprint_of(Saved(path), {})
            obstacles.append("")
        except CheckpointError as error:
            obstacles.append(f"{error.cause}. {error.next_step}")
        publish(obstacles)
    return obstacles
