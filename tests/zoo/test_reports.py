"""Names and messages stay text in every format, as each format's own parser sees it."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ckptcompat import Change, Check, Finding, Grade, LayerComparison, ModelResult, Verdict, ZooReport
from ckptcompat.cli.views import zoo_views
from ckptcompat.core.text import printable
from ckptcompat.verification.check_table import LEVELS
from ckptcompat.zoo.reporting.documents import render

AWKWARD = '</title></script><b id="x">\'&amp; ]]> `a``|\\|[b](c) @me\n# [red]\x1b[2J\0\udc80é'
TEXTS = st.text(st.sampled_from(AWKWARD), min_size=1, max_size=30).filter(lambda text: text == text.strip())


def row(name, message=None, fix=None, **fields):
    status = "failed" if message else "passed"
    return ModelResult(
        name,
        checkpoint=name,
        factory=name,
        levels=tuple(Check(level, status, message or "") for level in LEVELS),
        findings=(Finding("model-error", (name,), message, location=name, fix=fix or message),)
        if message
        else (),
        changes=(Change(name, Grade.EXACT, name, keys=(name,)),),
        layers=tuple(
            LayerComparison(name, name, error, error, error < 1) for error in (0, 1e-7, float("inf"))
        ),
        output=name,
        **fields,
    )


def report_of(*rows):
    return ZooReport(rows[0].name, rows, ("2.13.0",), 1.0)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.outline, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.outline.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.texts.append(data)


@given(TEXTS)
@example(AWKWARD)
@pytest.mark.slow
def test_text_stays_text(text):
    report, plain = report_of(row(text, text)), report_of(row("a", "a"))

    case = ElementTree.fromstring(render("junit", report).encode()).find("testsuite/testcase")
    assert (case.get("name"), case.find("failure").get("message")) == (
        printable(text),
        f"model-error: {printable(text)}",
    )

    page = Page(render("html", report))
    assert page.outline == Page(render("html", plain)).outline
    assert printable(text, keep="\n") in page.texts

    markdown = MarkdownIt("commonmark").enable("table")
    # Each line of a fix is an item there, which the next test covers.
    summary = Page(markdown.render(render("markdown", report_of(row(text, text, printable(text))))))
    assert summary.outline == Page(markdown.render(render("markdown", plain))).outline
    # The text may be one of the page's own words.
    own = Page(markdown.render(render("markdown", report_of(row("other", "other"))))).texts
    assert summary.texts.count(printable(text)) == 6 + (text != "other") * own.count(printable(text))


def test_each_line_of_a_fix_is_an_item_and_stays_text():
    summary, plain = (
        Page(
            MarkdownIt("commonmark").enable("table").render(render("markdown", report_of(row("a", "a", fix))))
        )
        for fix in (AWKWARD, "one\ntwo")
    )
    assert summary.outline == plain.outline
    assert {*map(printable, AWKWARD.splitlines())} <= {*summary.texts}


def test_junit_tells_failures_errors_and_known_failures_apart():
    unchecked = replace(row("c"), findings=(Finding("download-failed", (), "404", Verdict.INCONCLUSIVE),))
    report = report_of(row("a"), row("b", "no"), unchecked, row("d", "no", baseline="known"))
    suite = ElementTree.fromstring(render("junit", report).encode()).find("testsuite")
    assert [case[0].tag for case in suite] == ["system-out", "failure", "error", "skipped"]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]


def test_markdown_fits_a_comment_and_starts_with_the_failures():
    text = render("markdown", report_of(*(row(f"m{i}", "x" * 300 * (i > 999)) for i in range(2000))))
    assert len(text) < 65_536
    assert "| `m1000` | failed |" in text
    assert "more models" in text


def test_the_live_table_fits_the_terminal_and_keeps_failures_in_view(monkeypatch):
    monkeypatch.setenv("LINES", "12")
    lines = [
        line.plain for line in zoo_views._table([row(AWKWARD, "no"), *(row(f"m{i}") for i in range(50))])
    ]
    assert len(lines) == 9
    assert lines[-2].endswith("m49")
    assert lines[-1].endswith(printable(AWKWARD))


def test_the_page_needs_no_network():
    assert not re.search(
        r"\b(src|href)=|url\(|@import", render("html", report_of(row("a"), row("b", "broken")))
    )


def test_a_report_is_a_collection_of_its_models():
    report = report_of(first := row("a"), second := row("b"))
    assert (list(report), list(reversed(report)), len(report)) == ([first, second], [second, first], 2)
    assert [item in report for item in ("a", second, "c", 0)] == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_filters_work_in_a_browser():
    page = render("html", report_of(row("alpha"), row("beta", "broken arm"), row(AWKWARD, "broken leg")))
    probe = """<script>
      const tries = [["search", "broken"], ["search", "ARM be"], ["standing", "passed"], ["level", "finite"]];
      const counts = tries.map(([id, value]) => {
          const field = document.getElementById(id);
          field.value = value;
          field.dispatchEvent(new Event("input", {bubbles: true}));
          const visible = [...document.querySelectorAll("tbody")].filter((body) => body.offsetHeight).length;
          field.value = "";
          return visible;
        });
      document.title = counts.join(" ");
    </script>"""
    Path("page.html").write_text(page.replace("</body>", f"{probe}</body>"), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-background-networking --disable-component-update"
    command = ["chromium", *flags.split(), f"--user-data-dir={Path('profile').absolute()}", "--dump-dom"]
    command.append("--host-resolver-rules=MAP * ~NOTFOUND")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    done = subprocess.run([*command, Path("page.html").absolute().as_uri()], capture_output=True, timeout=120)
    assert b"<title>2 1 1 2</title>" in done.stdout
