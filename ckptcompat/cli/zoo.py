"""The command `zoo`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli.lines import Line
from ckptcompat.cli.options import Json
from ckptcompat.cli.output import Output
from ckptcompat.errors import UsageError
from ckptcompat.text import count

_WHICH, _HOW, _VERDICT, _WRITES, _CACHE = (
    "Which models",
    "How they run",
    "What fails",
    "What is written",
    "Cache",
)


def _option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


def zoo(
    source: Annotated[
        str, typer.Argument(metavar="MANIFEST", help="A manifest, or a folder of checkpoints.")
    ],
    only: Annotated[
        list[str] | None,
        _option(_WHICH, "Only names that contain this, or match it as a glob.", "-k", metavar="TEXT"),
    ] = None,
    shard: Annotated[str | None, _option(_WHICH, "Only the I-th of N parts, from 1.", metavar="I/N")] = None,
    names_only: Annotated[bool, _option(_WHICH, "Print their names, and check nothing.", "--list")] = False,
    jobs: Annotated[
        int | None, _option(_HOW, "How many models at a time.", "--jobs", "-j", metavar="N")
    ] = None,
    scheduler: Annotated[str | None, _option(_HOW, "Run on this Dask cluster.", metavar="ADDRESS")] = None,
    devices: Annotated[str | None, _option(_HOW, "auto, cpu, sim:N or cuda:0,cuda:1.", metavar="D")] = None,
    require_gpus: Annotated[int | None, _option(_HOW, "Insist on N real GPUs.", metavar="N")] = None,
    timeout: Annotated[float | None, _option(_HOW, "Each model's time limit.", metavar="SECONDS")] = None,
    memory: Annotated[
        str | None, _option(_HOW, "Each model's memory limit, such as 8GB.", metavar="SIZE")
    ] = None,
    fail_on_migration: Annotated[
        bool, _option(_VERDICT, "Fail a checkpoint that needs migrating.", "--fail-on-migration")
    ] = False,
    baseline: Annotated[
        str | None, _option(_VERDICT, "Excuse the failures listed here.", metavar="FILE")
    ] = None,
    update_baseline: Annotated[
        bool, _option(_VERDICT, "Write today's failures to the baseline.", "--update-baseline")
    ] = False,
    junit: Annotated[
        str | None, _option(_WRITES, "JUnit XML, a test case per model.", metavar="FILE")
    ] = None,
    markdown: Annotated[str | None, _option(_WRITES, "A summary for pull requests.", metavar="FILE")] = None,
    html: Annotated[str | None, _option(_WRITES, "A self-contained page.", metavar="FILE")] = None,
    destination: Annotated[
        str | None,
        _option(_WRITES, "The migrated zoo, with its manifest.", "--output", "-o", metavar="FOLDER"),
    ] = None,
    init: Annotated[
        str | None, _option(_WRITES, "A starting manifest for a folder; checks nothing.", metavar="FILE")
    ] = None,
    force: Annotated[bool, _option(_WRITES, "Let --output or --init replace files.", "--force")] = False,
    no_cache: Annotated[bool, _option(_CACHE, "Check every model again.", "--no-cache")] = False,
    cache_dir: Annotated[
        str | None,
        _option(_CACHE, "For results and downloads; by default ~/.cache/ckptcompat.", metavar="FOLDER"),
    ] = None,
    offline: Annotated[
        bool, _option(_CACHE, "Use only files that were downloaded before.", "--offline")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check every model of a zoo, each in a process of its own."""
    from ckptcompat.cli import zoo_views

    output = Output("zoo", as_json)
    if init is not None or names_only:
        with output.working("Searching"):
            if only or shard or names_only or junit or markdown or html or destination:
                _refuse_with("--init", init is not None)
            _refuse_with("--list", bool(junit or markdown or html or destination))
            if init is None:
                names = ckptcompat.list_zoo(source, only=only or (), shard=shard)
            else:
                names = ckptcompat.init_zoo(source, init, overwrite=force)
        wrote = Line(f"Wrote {init}, which lists {count(len(names), 'checkpoint')}.", "bold green")
        output.finish({"names": names}, map(Line, names) if init is None else [wrote], 0)

    try:
        with output.working(None), _ending_like_ctrl_c(), zoo_views.live() as on_result:
            report = ckptcompat.check_zoo(
                source,
                only=only or (),
                shard=shard,
                jobs=jobs,
                scheduler=scheduler,
                devices=devices,
                require_gpus=require_gpus,
                timeout=timeout,
                memory=memory,
                fail_on_migration=fail_on_migration,
                output=destination,
                overwrite=force,
                baseline=baseline,
                update_baseline=update_baseline,
                cache=not no_cache,
                cache_dir=cache_dir,
                offline=offline,
                junit=junit,
                markdown=markdown,
                html=html,
                on_result=on_result,
            )
    except ckptcompat.ZooInterrupted as interruption:
        report = interruption.report
    output.finish(report, zoo_views.zoo(report), report.exit_code)


def _refuse_with(option: str, is_misused: bool) -> None:
    if is_misused:
        raise UsageError(
            f"{option} checks nothing, so it does not go with these options", "Run it by itself."
        )


@contextmanager
def _ending_like_ctrl_c() -> Iterator[None]:
    """A CI service cancels a job with SIGTERM."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
