"""What `inspect` and `diff` look like as text."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from ckptcompat.api.diff import Difference, DiffReport
from ckptcompat.api.inspect import InspectionReport, TensorInfo
from ckptcompat.cli.lines import Line
from ckptcompat.cli.views.migrate_views import change_list, graded
from ckptcompat.core.errors import JoinError
from ckptcompat.core.keys import join
from ckptcompat.core.options import spell
from ckptcompat.core.releases import NEWEST, describe_range
from ckptcompat.core.reports import Layout, with_fix
from ckptcompat.core.settings_summary import ANNOTATIONS
from ckptcompat.core.text import count, pattern_of, shortened, size, summarize_keys
from ckptcompat.formats.ranks import spell_ranks
from ckptcompat.formats.registry import label_of

T = TypeVar("T")

_MOST_LINES = 40
_FEW_LINES = 8
_ROW_WIDTH = 75


def inspection(report: InspectionReport, show_all: bool, show_source: bool) -> Iterator[Line]:
    distinct = [tensor for tensor in report.tensors if tensor.tied_to is None]
    total = size(sum(tensor.nbytes for tensor in distinct))
    yield Line(report.source, "bold")
    findings = [graded(x.severity, with_fix(x)) for x in report.findings]
    if report.exit_code == JoinError.exit_code:
        yield from (*_layout(report.layout), Line(), *findings)
        return
    yield Line(f"{label_of(report.container)}, {count(len(distinct), 'tensor')}, {total}", label="  ")
    yield from _layout(report.layout)

    origin = report.origin
    is_dated = origin.earliest or origin.latest
    written_by = describe_range(origin.earliest, origin.latest) if is_dated else "cannot be told"
    evidence = [Line(e.seen, label=f"  {describe_range(e.earliest, e.latest):<20}") for e in origin.evidence]
    if origin.rules:
        evidence.append(Line(f"migrated before, by {', '.join(origin.rules)}", label="  "))
    yield from _section(f"PyTorch release: {written_by}", evidence, show_all)
    parts = [
        Line(f"{part.path or '(the file itself)'}: {part.detail}", label=f"  {part.kind:<12}")
        for part in report.parts
    ]
    yield from _section("Contents", parts, show_all)
    yield from _section("Model", list(_models(report)), show_all)
    yield from _section(
        "Metadata", [Line(f"{k}: {shortened(v)}", label="  ") for k, v in report.metadata.items()], show_all
    )
    yield from _section("Tensors", list(_tensor_tree(report.tensors, show_all)), show_all, 2 * _MOST_LINES)
    yield from _section("Settings", list(_settings(report, show_all)), show_all, 2 * _MOST_LINES)
    groups = _grouped(report.layers, lambda layer: (pattern_of(layer.path), layer.type), show_all)
    layers = [
        Line(f"{_label([x.path for x in group]) or '(root)'}  {group[0].type}", label="  ")
        for group in groups
    ]
    yield from _section("Layers of the saved model", layers, show_all)
    yield from _code(report, show_all)
    yield from _sources(report, show_all, show_source)
    yield Line()
    yield from change_list(f"What migrate would do for PyTorch {NEWEST}", report.changes)
    yield Line()
    if not report.data_checked:
        yield Line("Tensor data was not read. --check-data looks for damage and NaN.", "dim")
    elif not report.findings:
        yield Line(
            "All tensor data was read: no NaN or infinity, and no CRC failed where there is one.", "green"
        )
    yield from findings


def _models(report: InspectionReport) -> Iterator[Line]:
    for found in report.recognised:
        place = f"{where}: " if (where := join(found.path, found.prefix)) else ""
        if found.model:
            named = spell(model=found.model, model_args=found.model_args)
            yield from (Line(f"{place}{named}", label="  "), Line(found.note, "dim", "    "))
        else:
            yield Line(f"{place}{found.note}", label="  ")


def _settings(report: InspectionReport, show_all: bool) -> Iterator[Line]:
    """The lone values, and then each table of them, such as the arguments, packed into a few lines."""
    # An annotation that is only text has its line under Metadata.
    annotations = {join(ANNOTATIONS, name) for name in report.metadata}
    names = [name for name in report.settings if name not in annotations]
    tables = _grouped(names, lambda name: name.partition(".")[0] if "." in name[1:-1] else None, False)
    tables.sort(key=lambda table: "." in table[0][1:-1])
    long = sum(len(table) > _FEW_LINES for table in tables) or 1
    for table in tables:
        texts = {name: _setting(report.settings[name], show_all) for name in table}
        if "." not in table[0][1:-1]:
            lone = [Line(f"{name}: {text}", label="  ") for name, text in texts.items()]
            yield from _first(lone, show_all, _MOST_LINES // 2)
            continue
        yield Line(f"{table[0].partition('.')[0]}.", "cyan", "  ")
        words = [f"{name.partition('.')[2]}={text}" for name, text in texts.items()]
        rows = [Line(row, label="    ") for row in (words if show_all else _packed(words))]
        yield from _first(rows, show_all, max(_MOST_LINES // long, _FEW_LINES // 2))


def _setting(value: object, show_all: bool) -> str:
    if isinstance(value, str):
        is_bare = re.fullmatch(r"<.*>|-?inf|nan", value)
        text = value if show_all else shortened(value)
        return text if is_bare else repr(text)
    if show_all:
        return str(value)
    return f"{value:.6}" if isinstance(value, float) else shortened(str(value))


def _packed(words: Iterable[str]) -> list[str]:
    rows: list[str] = []
    for word in words:
        if rows and len(rows[-1]) + len(word) < _ROW_WIDTH:
            rows[-1] += f"  {word}"
        else:
            rows.append(word)
    return rows


def _layout(layout: Layout | None) -> Iterator[Line]:
    if layout:
        world = f", {count(layout.world_size, 'rank')}" if layout.world_size else ""
        missing = f"; missing: {spell_ranks(layout.missing_ranks)}" if layout.missing_ranks else ""
        yield Line(f"{layout.name}{world}{missing}", label="  ")


def difference(report: DiffReport, show_all: bool) -> Iterator[Line]:
    yield Line(report.first, "bold", "A  ")
    yield Line(report.second, "bold", "B  ")
    for heading, names, colour in (
        ("Only in A", report.removed, "red"),
        ("Only in B", report.added, "green"),
    ):
        listed = [summarize_keys(names, limit=20)] if names and not show_all else names
        yield from _section(heading, [Line(name, colour, "  ") for name in listed], show_all)
    groups = _grouped(report.renamed, lambda pair: (pattern_of(pair.old), pattern_of(pair.new)), show_all)
    renames = [
        Line(f"{_common([pair.old for pair in group])} -> {_label([pair.new for pair in group])}", label="  ")
        for group in groups
    ]
    yield from _section("Renamed", renames, show_all)
    alike = _grouped(report.changed, _kind_of_difference, show_all)
    alike.sort(key=lambda group: -max(item.largest_difference or 0 for item in group))
    yield from _section("Changed, largest difference first", [_changed(group) for group in alike], show_all)
    yield Line()
    if report.is_same:
        yield Line(f"No difference in {count(report.equal, 'value')}.", "bold green")
    else:
        tally = {
            "only in A": report.removed,
            "only in B": report.added,
            "renamed": report.renamed,
            "changed": report.changed,
        }
        parts = [f"{len(items):,} {word}" for word, items in tally.items() if items]
        yield Line(f"{', '.join(parts)}; {report.equal:,} with equal contents.", "bold")


def _section(heading: str, lines: Sequence[Line], show_all: bool, most: int = _MOST_LINES) -> Iterator[Line]:
    if lines:
        yield from (Line(), Line(heading, "bold"), *_first(lines, show_all, most))


def _first(lines: Sequence[Line], show_all: bool, most: int) -> Iterator[Line]:
    if show_all or len(lines) <= most + 1:
        yield from lines
    else:
        indent = "    " if lines[0].label.startswith("    ") else "  "
        yield from lines[:most]
        yield Line(f"and {len(lines) - most:,} more lines, which --all shows", "dim", indent)


def _grouped(items: Iterable[T], likeness: Callable[[T], Hashable], show_all: bool) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for index, item in enumerate(items):
        groups.setdefault(index if show_all else likeness(item), []).append(item)
    return list(groups.values())


def _common(names: Sequence[str]) -> str:
    """The names as one, with a `*` for each segment in which they differ."""
    columns = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _label(names: Sequence[str]) -> str:
    return _common(names) + (f" ({len(names)})" if len(names) > 1 else "")


def _tensor_tree(tensors: Sequence[TensorInfo], show_all: bool) -> Iterator[Line]:
    """Two levels: each first segment with its size, and below it the rest of the names."""
    branches = _grouped(tensors, lambda tensor: tensor.name.partition(".")[0], show_all=False)
    # A long branch must not push the others out of sight.
    share = max(_MOST_LINES // (sum(len(branch) > _FEW_LINES for branch in branches) or 1), _FEW_LINES)
    for branch in branches:
        top = f"{branch[0].name.partition('.')[0]}." if len(branch) > 1 else ""
        if top:
            total = size(sum(tensor.nbytes for tensor in branch if tensor.tied_to is None))
            yield Line(f"{top}  {count(len(branch), 'tensor')}, {total}", "cyan", "  ")
        yield from _first(list(_branch(branch, top, show_all)), show_all, share)


def _branch(tensors: Sequence[TensorInfo], top: str, show_all: bool) -> Iterator[Line]:
    groups = _grouped(tensors, lambda t: (pattern_of(t.name), t.dtype, t.shape, t.tied_to), show_all)
    labels = [_label([t.name.removeprefix(top) for t in group]) or "(the file itself)" for group in groups]
    width = min(max(map(len, labels)), 56)
    for label, (first, *others) in zip(labels, groups, strict=True):
        kind = first.dtype if first.layout == "dense" else f"{first.layout} {first.dtype}"
        note = f"tied to {first.tied_to}" if first.tied_to else size(first.nbytes * (1 + len(others)))
        if first.shares_storage_with and not first.tied_to:
            note += f", in the storage of {first.shares_storage_with}"
        yield Line(f"{label:<{width}}  {kind} {list(first.shape)}  {note}", label="    " if top else "  ")


def _code(report: InspectionReport, show_all: bool) -> Iterator[Line]:
    lines = [
        Line(code.name, "" if code.routine else "yellow", "  ")
        for code in report.code
        if show_all or not code.routine
    ]
    if routine := not show_all and sum(code.routine for code in report.code):
        lead = "and" if lines else "only"
        lines.append(Line(f"{lead} {count(routine, 'routine name')} for tensors and containers", "dim", "  "))
    yield from _section("Code that an unrestricted torch.load would import or run", lines, show_all)


def _sources(report: InspectionReport, show_all: bool, show_source: bool) -> Iterator[Line]:
    if not show_source:
        names = [
            Line(f"{s.name} ({count(len(s.text.splitlines()), 'line')})", label="  ") for s in report.sources
        ]
        yield from _section("Embedded source, which --source prints", names, show_all, _FEW_LINES)
        return
    for source in report.sources:
        text = [Line(row.expandtabs(), label="  | ") for row in source.text.splitlines()]
        yield from _section(f"Embedded source of {source.name}", text, show_all=True)


def _kind_of_difference(item: Difference) -> Hashable:
    return pattern_of(item.name), item.old, item.new


def _changed(group: list[Difference]) -> Line:
    first = group[0]
    text = first.old if first.old == first.new else f"{first.old} -> {first.new}"
    if first.largest_difference is not None:
        largest = max(item.largest_difference or 0 for item in group)
        text += f", differs by up to {largest:.3g}" if largest else ", same values"
    return Line(f"{_label([item.name for item in group])}: {text}", label="  ")
