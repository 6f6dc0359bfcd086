"""Says which classifier a sighting is, or what keeps it from being one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.keys import is_below, join
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change
from ckptcompat.core.text import summarize_keys
from ckptcompat.engine import steps
from ckptcompat.models.sources.clues import saved_architectures
from ckptcompat.models.sources.torchvision import doubts
from ckptcompat.models.sources.torchvision.matching import Match
from ckptcompat.models.sources.torchvision.registry import Registry


def decided(match: Match, settings: Mapping[str, Any], given: Mapping[str, Any]) -> Match:
    """The match with what the file's settings decide."""
    names, texts = (match.name, *match.rivals), saved_architectures(settings).values()
    name = next((name for text in texts for name in names if doubts.agrees(text, name)), match.name)
    arguments = match.arguments | doubts.saved_arguments(name, settings) | dict(given)
    return replace(match, name=name, arguments=arguments, rivals=tuple(x for x in names if x != name))


def obstacle(match: Match, registry: Registry, settings: Mapping[str, Any]) -> UsageError | None:
    """Why the model is not built, if it is not."""
    sighting, title = match.sighting, f"torchvision's {match.name}"
    top, name_it = sighting.family.top, spell(model="net.py:build")
    subject = f"the keys under {sighting.prefix}" if sighting.prefix else "its keys"
    if not match.has_body:
        misfits = "; ".join(finding.message for finding in match.fit.findings())
        return UsageError(
            f"{subject} are close to those of {title}, but {misfits}",
            f"Give the arguments that it was built with, by {spell('model_args')}. "
            f"If it was changed afterwards, name a function that does so, as in {name_it}.",
        )
    if not match.fit.is_exact:
        head = [join(sighting.prefix, key) for key in sighting.state if is_below(key, top)]
        state = f"a head of its own in {summarize_keys(head)}" if head else f"no {top}"
        if head and not (match.fit.missing or match.fit.unexpected):
            state = f"another head: {next(iter(match.fit.mismatched.values()))}"
        beside = f", beside {summarize_keys(sighting.others)}" if sighting.others else ""
        new = "that head" if head or beside else "torch.nn.Identity()"
        return UsageError(
            f"{subject} are those of {title} with {state}{beside}",
            f"Weights do not show a head's activations, or what was done with the features. Name a function "
            f"that builds torchvision.models.{match.name}() and sets its {top} to {new}, as in {name_it}.",
        )
    if sighting.others:
        return UsageError(
            f"{subject} are those of {title}, but the model also has {summarize_keys(sighting.others)}",
            f"Name the whole model, as in {spell(model='models/net.py:Net')}. To check that part alone, "
            f"give {options(match)}.",
        )
    for key, text in saved_architectures(settings).items():
        if doubts.agrees(text, match.name):
            break
        if doubts.names_a_variant(key, text, match.name, registry):
            return UsageError(
                f"{subject} and shapes are those of {title}, but its {key} is {text!r}",
                f"That may compute otherwise with the same weights. Name its code, as in "
                f"{spell(model='models/net.py:Net')}. If it is {match.name}, give {options(match)}.",
            )
    return None


def assumption(match: Match, settings: Mapping[str, Any], path: str) -> Change:
    message = f"took it for torchvision's {match.name}, by its keys and shapes"
    for key, text in [*saved_architectures(settings).items()][:1]:
        message += f", {'as' if doubts.agrees(text, match.name) else 'although'} {key} says {text!r}"
    saved = doubts.saved_arguments(match.name, settings)
    if taken := [name for name, value in saved.items() if match.arguments[name] == value]:
        message += f", with its saved {' and '.join(taken)}"
    if match.rivals:
        message += f". {' and '.join(match.rivals)} would fit as well"
    unseen = doubts.doubts_about(match.name) or ["whether a layer without weights was changed"]
    message += f". Weights do not show {'; or '.join(unseen)}"
    if match.heads:
        hint = f"No option builds it, since {' and '.join(match.heads)} kept another number of classes."
    else:
        hint = f"{options(match)} confirms it, and is the place to correct it."
    return replace(steps.RECOGNISED.change(message, hint=hint), path=path)


def options(match: Match) -> str:
    """The options that name the model, ready to be pasted."""
    return spell(model=match.spec, **({"model_args": match.arguments} if match.arguments else {}))
