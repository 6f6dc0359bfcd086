"""`inspect`: what a checkpoint holds, without changing or running it."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core import releases, secrets, sparse
from ckptcompat.core.dtypes import BY_STORAGE_NAME
from ckptcompat.core.errors import IncompatibleError, JoinError, UnreadableError
from ckptcompat.core.optimizer_kinds import state_names
from ckptcompat.core.options.groups import InspectOptions
from ckptcompat.core.parts import CheckpointParts, find_parts
from ckptcompat.core.reports import (
    Change,
    EmbeddedSource,
    Finding,
    Grade,
    Layer,
    Layout,
    Origin,
    Record,
    Verdict,
)
from ckptcompat.core.settings_summary import parsed, summarize_settings
from ckptcompat.core.text import count, dotted, summarize_keys
from ckptcompat.core.tree import SparseTensor, Storage, Tensor, leaves
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files.inputs import source_name
from ckptcompat.formats.candidate import Everything
from ckptcompat.formats.output.write import Progress
from ckptcompat.formats.pickles.builders.torch_objects import CONSTANTS
from ckptcompat.models.sources.torchvision import RecognisedModel as RecognisedModel
from ckptcompat.models.sources.torchvision import recognised
from ckptcompat.pipeline.opening import Source, fetched, open_source

# What any checkpoint needs in order to rebuild its tensors and containers.
_ROUTINE = {
    *CONSTANTS,
    *(f"torch.{name}Storage" for name in (*BY_STORAGE_NAME, "storage.Untyped")),
    *(f"torch._utils._rebuild_{name}" for name in ("tensor", "tensor_v2", "tensor_v3")),
    *(f"torch._utils._rebuild_{name}" for name in ("parameter", "qtensor", "sparse_tensor")),
    *("torch.serialization._get_layout", "torch.Size", "torch.device"),
    *("collections.OrderedDict", "collections.Counter", "builtins.set"),
}


@dataclass(frozen=True)
class Part(Record):
    """A state dict, or the state of an optimizer or scheduler."""

    path: str
    kind: str
    detail: str


@dataclass(frozen=True)
class TensorInfo(Record):
    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: str
    nbytes: int
    # The first name of the same tensor, if this is not it.
    tied_to: str | None = None
    # The first other tensor that is a view of the same storage.
    shares_storage_with: str | None = None


@dataclass(frozen=True)
class CodeName(Record):
    """A name that an unrestricted `torch.load` would import, and could call."""

    name: str
    routine: bool


@dataclass(frozen=True)
class InspectionReport(Record):
    source: str
    container: str
    origin: Origin
    parts: tuple[Part, ...]
    tensors: tuple[TensorInfo, ...]
    code: tuple[CodeName, ...]
    layers: tuple[Layer, ...]
    sources: tuple[EmbeddedSource, ...]
    metadata: dict[str, str]
    # What `migrate` would do without a model.
    changes: tuple[Change, ...]
    data_checked: bool
    findings: tuple[Finding, ...]
    # How a training run spread it over ranks, if it did.
    layout: Layout | None = None
    # What was saved beside the weights, as JSON values by dotted name. What is left out is described in <>.
    settings: dict[str, Any] = field(default_factory=dict)
    recognised: tuple[RecognisedModel, ...] = ()

    @property
    def exit_code(self) -> int:
        if any(finding.kind == "unreadable" for finding in self.findings):
            return JoinError.exit_code
        return int(any(finding.severity is Verdict.FAIL for finding in self.findings))


class InspectCall(InspectOptions, kw_only=False):
    source: Source
    _: KW_ONLY
    progress: Progress | None = None


@public(InspectCall)
def inspect(call: InspectCall) -> InspectionReport:
    """Describe `source` from its index alone. `progress` is given the bytes done and in all."""
    call = replace(call, source=fetched(call.source, call.progress))
    try:
        return _inspect(call)
    except JoinError as error:
        finding = Finding("unreadable", (), error.cause, fix=error.next_step)
        origin = Origin(None, None, ())
        return InspectionReport(
            source_name(call.source),
            "ranks",
            origin,
            (),
            (),
            (),
            (),
            (),
            {},
            (),
            False,
            (finding,),
            error.layout,
        )


def _inspect(call: InspectCall) -> InspectionReport:
    with open_source(call.source, Everything(), as_file=True) as opened:
        checkpoint = opened.checkpoint
        named = _by_name(checkpoint.root)
        contents = find_parts(checkpoint.root)
        parts = tuple(_parts(contents))
        findings = tuple(_check_data(named, call.progress)) if call.check_data else ()
        origin = Provenance.of(checkpoint, contents).origin
        settings = summarize_settings(checkpoint.root, contents, checkpoint.annotations)
        models = tuple(recognised(opened, contents, settings))
        try:
            changes = opened.report(opened.plan(PlanSettings.parse(releases.NEWEST), None, None)).changes
        except IncompatibleError as error:
            cause = f"would refuse: {error.cause}"
            changes = (Change("migrate", Grade.UNDECIDED, cause, hint=error.next_step),)
    report = InspectionReport(
        source=opened.name,
        container=checkpoint.container,
        origin=origin,
        parts=parts,
        tensors=tuple(_describe(named)),
        code=_code(checkpoint.names),
        layers=tuple(checkpoint.layers),
        sources=tuple(checkpoint.sources),
        metadata={name: _annotation(name, text) for name, text in checkpoint.annotations.items()},
        changes=changes,
        data_checked=call.check_data,
        findings=findings,
        layout=checkpoint.layout,
        settings=settings,
        recognised=models,
    )
    return _with_training(report, call) if checkpoint.unread else report


def _with_training(report: InspectionReport, call: InspectCall) -> InspectionReport:
    """Add what lies beside the weights in a Trainer or Accelerate folder. `tensors` stay the weights."""
    try:
        with open_source(call.source, with_training=True) as opened:
            whole = opened.checkpoint
            # Only DeepSpeed has a second copy of the weights.
            others = {key: value for key, value in whole.root.items() if key != "model" or whole.layout}
            settings = summarize_settings(others, find_parts(others), {})
            findings = tuple(_check_data(_by_name(others), call.progress)) if call.check_data else ()
    except UnreadableError as error:
        message = f"{error.file}: {error.cause}"
        finding = Finding("unreadable-training-state", (), message, Verdict.WARN, fix=error.next_step)
        return replace(report, findings=(*report.findings, finding), layout=getattr(error, "layout", None))
    return replace(
        report,
        parts=(*report.parts, *_parts(find_parts(others))),
        code=_code(whole.names.union(code.name for code in report.code)),
        findings=(*report.findings, *findings),
        layout=whole.layout,
        settings=settings | report.settings,
    )


def _annotation(name: str, text: str) -> str:
    return secrets.HIDDEN if secrets.holds_secret({name: parsed(text)}) else secrets.masked(text)


def _by_name(root: Any) -> dict[str, Tensor]:
    return {name: value for name, value in leaves(root).items() if isinstance(value, Tensor)}


def _code(names: set[str]) -> tuple[CodeName, ...]:
    return tuple(CodeName(name, name in _ROUTINE) for name in sorted(names))


def _parts(contents: CheckpointParts) -> Iterator[Part]:
    for path, node in contents.state_dicts:
        distinct = {value.identity: value.numel for value in node.values() if isinstance(value, Tensor)}
        detail = f"{count(len(node), 'key')}, {count(sum(distinct.values()), 'value')}"
        yield Part(dotted(path), "state dict", detail)
    for path, node in contents.optimizers:
        groups = node["param_groups"]
        kept = {name for name in state_names(node) if isinstance(name, str)}
        parameters = sum(len(group["params"]) for group in groups)
        detail = f"{count(parameters, 'parameter')} in {count(len(groups), 'group')}"
        yield Part(dotted(path), "optimizer", f"{detail}; keeps {', '.join(sorted(kept)[:8]) or 'no state'}")
    for path, node in contents.schedulers:
        epoch = node.get("last_epoch")
        detail = f"at epoch {epoch}" if isinstance(epoch, int | float) else "chained"
        yield Part(dotted(path), "scheduler", detail)


def _describe(named: dict[str, Tensor]) -> Iterator[TensorInfo]:
    first_of_tie: dict[Hashable, str] = {}
    first_of_storage: dict[Any, str] = {}
    for name, tensor in named.items():
        tie = first_of_tie.setdefault(tensor.identity if tensor.numel else name, name)
        storage = tensor.parts[0].storage if tensor.parts and tensor.numel else name
        neighbour = first_of_storage.setdefault(storage, name)
        yield TensorInfo(
            name=name,
            dtype=tensor.dtype.name,
            shape=tensor.shape,
            layout=tensor.layout,
            nbytes=sum(part.nbytes for part in tensor.parts),
            tied_to=None if tie == name else tie,
            shares_storage_with=None if neighbour == tie else neighbour,
        )


def _check_data(named: dict[str, Tensor], progress: Progress | None) -> Iterator[Finding]:
    from ckptcompat.tensors.blocks import blocks, widened

    distinct = {tensor.identity: (name, tensor) for name, tensor in reversed(named.items())}
    done, total = 0, sum(part.nbytes for _, tensor in distinct.values() for part in tensor.parts)
    checked: set[Storage] = set()
    with_nan: dict[str, None] = {}
    with_infinity: dict[str, None] = {}
    for name, tensor in reversed(distinct.values()):
        values = tensor
        if isinstance(tensor, SparseTensor):
            sparse.check_indices(tensor)
            values = tensor.values
        if values.dtype.is_floating or values.dtype.is_complex:
            for block in map(widened, blocks(values)):
                checked.update(part.storage for part in values.parts)
                if block.isnan().any():
                    with_nan[name] = None
                elif block.isinf().any():
                    with_infinity[name] = None
        for part in tensor.parts:
            if part.storage not in checked:
                checked.add(part.storage)
                deque(part.storage.chunks(), maxlen=0)
            done += part.nbytes
        if progress:
            progress(done, total)
    if with_nan:
        yield Finding("non-finite-weight", (*with_nan,), f"there is NaN in {summarize_keys(with_nan)}")
    if with_infinity:  # Masks and unused observers hold infinities on purpose.
        message = f"there is an infinity in {summarize_keys(with_infinity)}"
        yield Finding("non-finite-weight", (*with_infinity,), message, Verdict.WARN)
