"""`Module.load_state_dict` under the patch. Torch does the loading, and judges what it is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import summarize_keys
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting import scales
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.mismatch import flag_left_out, mismatch_error
from ckptcompat.engine.fitting.search import FitAttempt, Fitter
from ckptcompat.engine.provenance import Provenance
from ckptcompat.models import aliases, fsdp1
from ckptcompat.models.describe import describe, state_of
from ckptcompat.models.patching.files import SavedFile, SavedWeights, hollow, samples, shape_of
from ckptcompat.models.patching.session import Load, Session, dated, own_work
from ckptcompat.models.patching.trail import Trail, with_saved_metadata
from ckptcompat.models.values import check_values
from ckptcompat.tensors.bridge import Materializer, borrow

Shapes = dict[str, tuple[int, ...] | None]


class LastLoad(NamedTuple):
    """What a model was last given."""

    number: int
    # Of the model's keys and shapes at that time.
    layout: int
    # Of the whole call, if there was nothing to change. The same call again needs no second look.
    call: int | None
    trail: Trail | None
    # The dtypes of its weights after the first such call, and samples of them.
    values: tuple[str, str]

    def has_trained(self, model: nn.Module) -> bool:
        dtypes, values = _values_of(model)
        return dtypes == self.values[0] and values != self.values[1]  # A cast changes them too.


@dataclass
class _Verdict:
    # None if torch is to get the caller's own dict.
    migrated: Mapping[str, Any] | None = None
    changes: list[Change] = field(default_factory=list)
    trail: Trail | None = None
    # The closest that the rules came, if that does not fit.
    misfit: FitAttempt | None = None


class WeightLoads:
    def __init__(self, session: Session) -> None:
        self._session, self._numbers = session, count()
        self.last: Any = WeakIdKeyDictionary()

    def load(self, model: nn.Module, state: Mapping[str, Any], strict: bool, load: Load) -> Any:
        own, given = own_shapes(model), _shapes(state)
        is_named = all(isinstance(key, str) for key in given)
        found = self._session.files.weights_of(state) if is_named else None
        name, layout = found[0].file.name if found else type(model).__name__, layout_of(own)
        call = hash((layout, *given.items(), bool(strict), found and (found[0], *found[1].values())))
        last, verdict = self.last.get(model), _Verdict()
        if last and last.call == call:
            verdict.trail = last.trail
        elif is_named and (found or not _fits(own, given, state, strict) or _is_shuffled(own, state)):
            verdict = self._judge(model, state, strict, found)
        self._session.announce(name, verdict.changes)
        try:
            result = load(state if verdict.migrated is None else verdict.migrated)
        except RuntimeError as error:
            if diagnosis := _diagnosis(verdict):
                error.add_note(f"ckptcompat: {name}: {diagnosis}")
            raise
        missing, unexpected = (getattr(result, keys, []) for keys in ("missing_keys", "unexpected_keys"))
        is_empty = not strict and missing and given.keys() <= {*unexpected}
        if is_empty and verdict.migrated is None and not self._session.allows_empty_load:
            raise self._nothing_loaded(state, missing, verdict, name)
        if verdict.trail or given.keys() >= own.keys() or not last:
            settled = call if verdict.migrated is None else None
            if not (last and last.call == call):
                last = LastLoad(
                    0, layout, settled, verdict.trail, _values_of(model) if verdict.trail else ("", "")
                )
            self.last[model] = last._replace(number=next(self._numbers))
        return result

    def through_override(self, model: nn.Module, state: Mapping[str, Any], load: Load) -> Any:
        """A model that copies the values itself may expect the old keys, so it gets those first."""
        own, given = own_shapes(model), _shapes(state)
        if not all(isinstance(key, str) for key in given) or _fits(own, given, state, strict=False):
            return load(state)
        found = self._session.files.weights_of(state)
        verdict = self._judge(model, state, True, found)
        if (migrated := verdict.migrated) is None:
            return load(state)

        def held() -> list[object]:
            live = state_of(model)
            return [*samples({key: live.get(key) for key in migrated})]

        before = held()
        try:
            result = load(state)
        except (KeyError, RuntimeError):
            pass
        else:
            if held() != before or before == [*samples(migrated)]:
                return result
        self._session.announce(found[0].file.name if found else type(model).__name__, verdict.changes)
        result = load(migrated)
        self.last[model] = LastLoad(
            next(self._numbers), layout_of(own), None, verdict.trail, _values_of(model)
        )
        return result

    def foresee(self, model: nn.Module, candidates: list[SavedWeights]) -> Trail | None:
        """The trail that one of these will leave if the program loads it into the model as it is."""
        for saved in candidates:
            verdict = self._judge(model, saved.restored(), True, (saved, {key: key for key in saved.tensors}))
            if verdict.trail and not verdict.misfit:
                return verdict.trail
        return None

    def _judge(
        self,
        model: nn.Module,
        state: Mapping[str, Any],
        strict: bool,
        found: tuple[SavedWeights, dict[str, str]] | None,
    ) -> _Verdict:
        # Its `state_dict` gathers the weights from all ranks, which need not all be here.
        if fsdp1.wrappers_in(model):
            return _Verdict()
        try:
            with own_work():
                checkpoint = borrow(state)
                fits = _fits(own_shapes(model), _shapes(state), state, strict)
                found = found or _as_saved(checkpoint, type(model).__name__)
                saved, node = found[0], with_saved_metadata(checkpoint.root, *found)
                verdict, draft = self._verdict(model, (saved.path, node), saved.file.provenance, strict, fits)
                return replace(verdict, trail=Trail.of(draft, *found))
        except Exception:  # A model that cannot be described, or rules that refuse, leave it to torch.
            return _Verdict()

    def _verdict(
        self, model: nn.Module, given: DictAt, provenance: Provenance, strict: bool, fits: bool
    ) -> tuple[_Verdict, DictDraft]:
        """Also gives the draft of what torch is to get. `fits` says that torch takes it as it is."""
        spec, settings = describe(model), self._session.settings
        untouched = DictDraft(*given, spec)
        plain = Fit.of(untouched, spec, settings)

        # Only of an old file can the rules have something to say even so.
        if fits and provenance.age.latest is None:
            return _Verdict(None, _ruined(plain, model, untouched)), untouched

        def closest(spec: ModelSpec) -> FitAttempt:
            return Fitter(provenance, settings, spec).closest([given])[0]

        # Trying the model's own hooks runs them once more, so that waits until a rule has something to do.
        attempt = closest(replace(spec, dry_load=None))
        if spec.hooked and not fits and _is_gain(attempt, plain, strict):
            if plain.through_hooks(untouched, spec).is_exact:
                return _Verdict(), untouched
            attempt = closest(spec)
        draft, fit = attempt.draft, attempt.fit
        is_loadable = fit.is_exact if strict else fit.is_loadable
        if is_loadable and fit.unexpected:
            flag_left_out(draft, fit)
        if fits or not (is_loadable and _is_gain(attempt, plain, strict)):
            questions = [change for change in draft.changes if is_loadable and not change.applied]
            changes = [*questions, *_ruined(plain, model, untouched)]
            return _Verdict(None, changes, misfit=None if is_loadable else attempt), untouched

        result = DictDraft(draft.path, {})
        result.entries, result.metadata = draft.entries, draft.metadata
        migrated = Materializer().tree(result.commit())
        migrated.update(aliases.safe_copies(model, fit.matched))
        return _Verdict(migrated, [*draft.changes, *_ruined(fit, model, draft)]), draft

    def _nothing_loaded(
        self, state: Mapping[str, Any], missing: list[str], verdict: _Verdict, name: str
    ) -> IncompatibleError:
        keys = summarize_keys(map(str, state)) if state else "no keys"
        cause = f"strict=False loaded nothing: the dict has {keys}, and the model {summarize_keys(missing)}"
        with self._session.spelling():
            way_out = f"If that is intended, add {spell(allow_empty_load=True)}."
        next_step = f"{_diagnosis(verdict) if state else ''}\n{way_out}".lstrip()
        error = IncompatibleError(cause, next_step, [Finding("missing-keys", tuple(missing), cause)])
        error.file = name
        return error


def own_shapes(model: nn.Module) -> Shapes:
    """The keys that torch's loader looks for. Unlike `state_dict`, it is quick and runs no hook."""

    def walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, shape_of(tensor)
        if type(module).set_extra_state is not nn.Module.set_extra_state:
            yield f"{prefix}_extra_state", None
        for name, child in module._modules.items():
            if child is not None:
                yield from walk(child, f"{prefix}{name}.")

    return dict(walk(model, ""))


def _shapes(state: Mapping[str, Any]) -> Shapes:
    return {key: shape_of(value) for key, value in state.items()}


def layout_of(shapes: Shapes) -> int:
    return hash(tuple(shapes.items()))


def _values_of(model: nn.Module) -> tuple[str, str]:
    parameters = dict(model.named_parameters())
    return repr([parameter.dtype for parameter in parameters.values()]), repr([*samples(parameters)])


def _as_saved(checkpoint: Checkpoint, name: str) -> tuple[SavedWeights, dict[str, str]]:
    """A dict from no known file stands for its own."""
    node = hollow(checkpoint.root)
    return SavedWeights(SavedFile(name, dated(checkpoint)), (), node, {}), {key: key for key in node}


def _is_shuffled(own: Shapes, state: Mapping[str, Any]) -> bool:
    """Whether it is the state dict of a model that had its parameters in another order."""
    return hasattr(state, "_metadata") and len(own) == len(state) and [*own] != [*state]


def _fits(own: Shapes, given: Shapes, state: Mapping[str, Any], strict: bool) -> bool:
    """Whether torch takes every entry, and asks for no other."""
    if not all(key in own and own[key] in (None, shape) for key, shape in given.items()):
        return False
    metadata = getattr(state, "_metadata", None)
    return not strict or all(_is_supplied(key, metadata) for key in own.keys() - given.keys())


def _is_supplied(key: str, metadata: Any) -> bool:
    """Whether torch itself makes up for this key, with the value that the model has."""
    version = (metadata or {}).get(layer_of(key), {}).get("version", 1)
    return leaf_of(key) == "num_batches_tracked" and version < 2


def _is_gain(attempt: FitAttempt, plain: Fit, strict: bool) -> bool:
    """Whether the rules' result loads where the dict as it is would fail, or would leave weights out."""
    draft, origins = attempt.draft, attempt.origins
    if not any(change.applied for change in draft.changes):
        return False
    if strict or plain.mismatched:
        return not plain.is_exact
    if not all(key in origins.get(key, ()) for key in plain.matched):
        return False
    placed = {origin for found in origins.values() for origin in found}
    assert draft.model is not None
    layers = (draft.model.layer(layer_of(key)) for key in plain.unexpected if key not in draft.entries)
    # Torch raises for the statistics of an old InstanceNorm even so.
    is_refused = any("torch._InstanceNorm" in layer.classes for layer in layers)
    return is_refused or not placed.isdisjoint(plain.unexpected)


def _ruined(fit: Fit, model: nn.Module, draft: DictDraft) -> list[Change]:
    """What torch does to the values without a word. A program may count on it, so none is refused."""
    path = draft.name
    if keys := scales.unscaled(draft, fit):
        message = "these 8-bit weights are loaded without their scales"
        return [Change(steps.CAST.id, Grade.LOSSY, message, path, tuple(keys))]
    try:
        check_values(fit.matched, model, lambda tensor: Materializer().tensor(tensor), path)
    except IncompatibleError as error:
        faults = (finding for finding in error.findings if finding.kind != "layout-mismatch")
        return [Change(steps.CAST.id, Grade.LOSSY, finding.message, path) for finding in faults]
    return []  # Rounding is what the program asked for with the model's dtype.


def _diagnosis(verdict: _Verdict) -> str:
    if verdict.misfit is None:
        return ""
    with own_work():
        error = mismatch_error(verdict.misfit.draft, verdict.misfit.fit, 1)
    return f"{error.cause}\n{error.next_step}".rstrip()
