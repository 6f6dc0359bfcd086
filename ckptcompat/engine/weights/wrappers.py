"""Removes and inserts the key segments that wrappers such as DataParallel add.

A real child may be called `module` too, so keys are never treated as text. The layers of the file and
of the model are two trees, and a segment is a wrapper's only where the trees differ by it.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import join, without_segments
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rules.rule import Rule
from ckptcompat.engine.settings import PlanSettings

WRAPPER_CLASSES = frozenset({"DataParallel", "DistributedDataParallel", "OptimizedModule", "AveragedModel"})
_DEEPEST = 100
_ALL_LAYERS = re.compile(r".*\.", re.DOTALL)

# The counter that an AveragedModel keeps beside its `module`.
AVERAGED = "n_averaged"


@dataclass(eq=False)
class _Layer:
    path: str
    leaves: dict[str, str] = field(default_factory=dict)
    children: dict[str, _Layer] = field(default_factory=dict)

    @classmethod
    def tree(cls, keys: Iterable[str], layer_pattern: re.Pattern[str] = _ALL_LAYERS) -> _Layer:
        """What follows the match of `layer_pattern` in a key counts as one leaf."""
        root = cls("")
        layers = {"": root}
        for key in keys:
            path = found[0] if (found := layer_pattern.match(key)) else ""
            if path not in layers:
                layers[path] = root._descend(path.split(".")[:-1])
            layers[path].leaves[key[len(path) :]] = key
        return root

    def _descend(self, segments: list[str]) -> _Layer:
        if len(segments) > _DEEPEST:
            start = ".".join(segments)[:60]
            raise IncompatibleError(f"the key {start}... is more than {_DEEPEST} layers deep")
        layer = self
        for segment in segments:
            if segment not in layer.children:
                layer.children[segment] = _Layer(join(layer.path, segment))
            layer = layer.children[segment]
        return layer

    @property
    def only_child(self) -> str | None:
        """A wrapper holds one child and nothing else, apart from an AveragedModel's counter."""
        is_bare = self.leaves.keys() <= {AVERAGED}
        return next(iter(self.children)) if len(self.children) == 1 and is_bare else None

    def all_keys(self) -> Iterator[str]:
        yield from self.leaves.values()
        for child in self.children.values():
            yield from child.all_keys()


class _Step(NamedTuple):
    """One segment removed from, or inserted above, the keys of a layer of the file."""

    segment: str
    layer: _Layer
    is_removal: bool
    is_certain: bool


@dataclass
class _Alignment:
    matched_keys: int = 0
    new_paths: dict[str, str] = field(default_factory=dict)
    steps: list[_Step] = field(default_factory=list)

    def include(self, other: _Alignment) -> _Alignment:
        self.matched_keys += other.matched_keys
        self.new_paths |= other.new_paths
        self.steps += other.steps
        return self

    def new_path(self, layer: str) -> str:
        known = layer
        while known not in self.new_paths:
            known = known.rpartition(".")[0]
        return join(self.new_paths[known], layer[len(known) :].removeprefix(".") if known else layer)


def fit_wrappers(draft: DictDraft, model: ModelSpec, settings: PlanSettings) -> None:
    """Remove and insert wrappers' segments, so that as many keys as possible are the model's."""
    rules = settings.rules.wrappers
    alignment = _Aligner(rules, model).align(_Layer.tree(draft.entries), _Layer.tree(model.entries))
    for step in alignment.steps:
        settings.mark_used(rules[step.segment].id, list(step.layer.all_keys()), draft)
    _carry_out(draft, alignment, rules)


def strip_wrappers(draft: DictDraft, settings: PlanSettings, *, is_unwrapped: bool = False) -> None:
    """Without a model, remove the segments that start every key, and ask about those further in.

    If the writer took its wrappers off, as Lightning does, a leading `module.` is the author's own.
    """
    rules, hidden = settings.rules.wrappers, settings.rules.hidden_wrappers
    alignment = _Alignment()
    doubtful: list[tuple[Rule, list[str]]] = []

    def visit(layer: _Layer, new_path: str, is_root: bool) -> None:
        alignment.new_paths[layer.path] = new_path
        for name, child in layer.children.items():
            # An AveragedModel stays one until its own rule is applied.
            if name in rules and AVERAGED not in layer.leaves:
                is_forced = settings.mark_used(rules[name].id, keys := list(child.all_keys()), draft)
                is_forced |= name in hidden  # No child of an author's has such a name.
                is_authors = is_unwrapped and is_root and name == "module"
                if is_forced or (is_root and layer.only_child and not is_authors):
                    alignment.steps.append(_Step(name, child, is_removal=True, is_certain=is_forced))
                    visit(child, new_path, is_root)
                    continue
                if (layer.only_child or is_root) and not is_authors:
                    doubtful.append((rules[name], keys))
            visit(child, join(new_path, name), is_root=False)

    if segments := [segment for segment in rules if draft.mentions(segment)]:
        # A stray `epoch` among the keys does not hide the wrapper.
        keys = [key for key, value in draft.entries.items() if "." in key or isinstance(value, Tensor)]
        last_wrapper = re.compile(rf"(.*\.)?({'|'.join(map(re.escape, segments))})\.", re.DOTALL)
        visit(_Layer.tree(keys, last_wrapper), "", is_root=True)
    _carry_out(draft, alignment, rules)
    for rule, keys in doubtful:
        hint = f"{spell('model')} decides it; {spell(apply=[rule.id])} removes it (:LAYER limits it)."
        draft.report(rule.id, Grade.UNDECIDED, rule.question, keys, hint)


def seen_through_wrappers(model: ModelSpec, settings: PlanSettings) -> ModelSpec:
    """The model with its layers also under the paths that its keys have."""
    hidden = settings.rules.hidden_wrappers
    if not any(segment in path for path in model.layers for segment in hidden):
        return model
    return replace(
        model,
        layers={**model.layers, **{without_segments(p, hidden): x for p, x in model.layers.items()}},
        reparametrizations={without_segments(k, hidden): x for k, x in model.reparametrizations.items()},
        hooked=frozenset(without_segments(path, hidden) for path in model.hooked),
        owners=tuple(owner._replace(path=without_segments(owner.path, hidden)) for owner in model.owners),
    )


def reveal_metadata(draft: DictDraft, settings: PlanSettings) -> list[Change]:
    """Give the layers in `_metadata` the paths that their keys have. Return the changes that say so."""
    changes = []
    for segment, rule in settings.rules.hidden_wrappers.items():
        layers = tuple(path for path in draft.metadata or () if isinstance(path, str) and segment in path)
        if layers and not draft.mentions(segment):
            draft.move_metadata(partial(without_segments, segments={segment}))
            draft.report(rule.id, Grade.EXACT, "removed the wrapper's segment from _metadata", layers)
            changes.append(draft.changes[-1])
    return changes


def hide_metadata(draft: DictDraft, model: ModelSpec, settings: PlanSettings) -> bool:
    """Add a wrapped model's real paths, by which torch looks versions up. Return whether it has any."""
    hidden = settings.rules.hidden_wrappers
    real = {path: clean for path in model.layers if (clean := without_segments(path, hidden)) != path}
    if not real or draft.metadata is None:
        return False
    inner = {path: draft.metadata[clean] for path, clean in real.items() if clean in draft.metadata}
    draft.metadata = OrderedDict(draft.metadata | inner)
    return True


def _carry_out(draft: DictDraft, alignment: _Alignment, rules: dict[str, Rule]) -> None:
    if alignment.steps:
        draft.move_layers(alignment.new_path)
    for step in alignment.steps:
        rule, keys = rules[step.segment], step.layer.all_keys()
        message = f"{'removed' if step.is_removal else 'inserted'} the segment '{step.segment}.'"
        if step.is_certain:
            draft.report(rule.id, Grade.EXACT, message, keys)
        else:
            check = "" if draft.model else f"; {spell('model')} checks it"
            hint = f"{spell(skip_rules=[rule.id])} turns this off{check}."
            draft.report(rule.id, rule.grade, message, keys, hint)


class _Aligner:
    """Lays the file's tree of layers over the model's."""

    def __init__(self, segments: Iterable[str], spec: ModelSpec) -> None:
        self.segments, self.spec = set(segments), spec
        self._known: dict[tuple[_Layer, _Layer], _Alignment] = {}

    def align(self, file: _Layer, model: _Layer) -> _Alignment:
        """The reading that matches the most keys. A tie goes to the one that leaves names alone."""
        if (file, model) not in self._known:
            self._known[file, model] = max(self._readings(file, model), key=lambda found: found.matched_keys)
        return self._known[file, model]

    def _readings(self, file: _Layer, model: _Layer) -> Iterator[_Alignment]:
        file_wrapper = file.only_child if file.only_child in self.segments else None
        model_wrapper = model.only_child if model.only_child in self.segments else None
        if not model_wrapper or model_wrapper in file.children or file_wrapper:
            yield self._side_by_side(file, model)
        if file_wrapper and file_wrapper in model.children:
            yield _Alignment(0, {file.path: model.path}).include(self._remove(file, file_wrapper, model))
        if model_wrapper and model_wrapper != file_wrapper:
            # Around a real child the model may compute more than the file's author did.
            is_wrapper = bool(self.spec.layer(model.path).classes & WRAPPER_CLASSES)
            step = _Step(model_wrapper, file, is_removal=False, is_certain=is_wrapper)
            yield _Alignment(steps=[step]).include(self.align(file, model.children[model_wrapper]))

    def _side_by_side(self, file: _Layer, model: _Layer) -> _Alignment:
        alignment = _Alignment(len(file.leaves.keys() & model.leaves.keys()), {file.path: model.path})
        for name, child in file.children.items():
            if name in model.children:
                alignment.include(self.align(child, model.children[name]))
            elif name in self.segments:
                alignment.include(self._remove(file, name, model))
        return alignment

    def _remove(self, file: _Layer, segment: str, model: _Layer) -> _Alignment:
        step = _Step(segment, file.children[segment], is_removal=True, is_certain=file.only_child is not None)
        return _Alignment(steps=[step]).include(self.align(step.layer, model))
