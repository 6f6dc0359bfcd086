"""JUnit XML, with one test case for each model."""

from collections.abc import Iterator
from xml.etree import ElementTree

from ckptcompat.core.text import printable
from ckptcompat.verification.check_table import LEVELS
from ckptcompat.zoo.reporting import wording
from ckptcompat.zoo.results import ModelResult, ZooReport

_TAGS = {"failed": "failure", "not checked": "error", "known": "skipped"}


def render(report: ZooReport) -> str:
    tags = [_TAGS.get(wording.status(model)) for model in report.models]
    totals = {
        "tests": str(len(tags)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "time": f"{report.seconds:.3f}",
    }
    root = ElementTree.Element("testsuites", totals, name="ckptcompat zoo")
    suite = _add(root, "testsuite", name=report.source, skipped=str(tags.count("skipped")), **totals)
    for model, tag in zip(report.models, tags, strict=True):
        case = _add(suite, "testcase", name=model.name, classname="zoo", time=f"{model.seconds:.3f}")
        if tag:
            first = wording.findings(model)[0]
            message, kind = f"{first.kind}: {first.message}", {"type": first.kind}
            if tag == "skipped":
                message, kind = f"known failure: {message}", {}
            _add(case, tag, "\n".join(_findings(model)), message=message, **kind)
        _add(case, "system-out", "\n".join(_details(model)))
        if model.output:
            _add(case, "system-err", model.output)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add(parent: ElementTree.Element, tag: str, /, text: str = "", **attributes: str) -> ElementTree.Element:
    """XML has no way to spell most control characters."""
    element = ElementTree.SubElement(
        parent, tag, {key: printable(value) for key, value in attributes.items()}
    )
    element.text = printable(text, keep="\n\t") or None
    return element


def _findings(model: ModelResult) -> Iterator[str]:
    for finding in wording.findings(model):
        yield f"{finding.severity} {finding.kind}: {finding.message}"
        yield from (
            f"  {line}" for line in (finding.location and f"at {finding.location}", finding.fix) if line
        )
    if changed := wording.since_pinned(model):
        yield changed


def _details(model: ModelResult) -> Iterator[str]:
    yield f"checkpoint: {model.checkpoint}"
    if versions := wording.versions(model):
        yield f"versions: {versions}"
    yield from (f"{LEVELS[level.name].title}: {level.status} ({level.detail})" for level in model.levels)
    if model.baseline == "fixed":
        yield "fixed: the baseline still lists it"
    yield from _findings(model)
    yield from (f"accepted {finding.kind}: {finding.message}" for finding in model.accepted)
