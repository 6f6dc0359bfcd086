"""Fuzzes one group of parsers: `python fuzz/run.py TARGET FOLDER [libFuzzer options]`.

FOLDER keeps the corpus, and under `findings/` the first input that shows each kind of fault.
"""

import sys
import traceback
import warnings
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT)]

with atheris.instrument_imports(include=["ckptcompat"]):
    import ckptcompat

    # Most modules are imported only as they are needed, which would be too late to instrument them.
    for package in ("api", "core", "engine", "files", "formats", "models/rebuilding", "pipeline"):
        for file in sorted((ROOT / "ckptcompat" / package).rglob("*.py")):
            import_module(".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
    from ckptcompat.cli.views import content_views


def exercise(source, folder):
    """Only a refusal or a valid result will do. Failing to read one's own output is neither."""
    with suppress(ckptcompat.UnreadableError, ckptcompat.IncompatibleError, ckptcompat.UsageError):
        list(content_views.inspection(report := ckptcompat.inspect(source, check_data=True), False, True))
        for part in report.parts[:1]:  # It may be in a member of an archive, or in bytes.
            with suppress(ckptcompat.IncompatibleError, ckptcompat.UsageError):
                ckptcompat.migrate(source, folder / "part.pth", select=part.path)
        ckptcompat.migrate(source, folder / "new.pth")
        torch.load(folder / "new.pth", weights_only=True)
        list(content_views.difference(ckptcompat.diff(source, folder / "new.pth"), False))
        ckptcompat.migrate(source, folder / "new.safetensors")


def exercise_merge(inputs, folder):
    for name, options in (("new.pth", {}), ("new.safetensors", {"dtype": "bfloat16"})):
        try:
            ckptcompat.migrate(inputs / "base.pth", folder / name, adapter=inputs / "adapter", **options)
        except (ckptcompat.UnreadableError, ckptcompat.IncompatibleError, ckptcompat.UsageError):
            return
        ckptcompat.load(folder / name)
    torch.load(folder / "new.pth", weights_only=True)


def exercise_live(source):
    """`torch_load` must refuse or rebuild, and neither it nor the use of its result may call the bait."""
    from bait import CLASSES, use, watched

    with watched(), suppress(ckptcompat.CheckpointError):
        use(ckptcompat.torch_load(source, classes=CLASSES))


def attempt(target, findings, data):
    from targets import Adapters, Objects

    with TemporaryDirectory() as inputs, TemporaryDirectory() as outputs:
        source = target.place(data, Path(inputs))
        try:
            if isinstance(target, Adapters):
                exercise_merge(source, Path(outputs))
                return
            exercise_live(source)
            if not isinstance(target, Objects):
                exercise(source, Path(outputs))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            finding = findings / f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not finding.exists():
                finding.write_bytes(data)
                finding.with_suffix(".txt").write_text(traceback.format_exc(), errors="replace")


def main(name, folder, *options):
    from mutations import mutate
    from targets import TARGETS

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    corpus, findings = Path(folder, "corpus"), Path(folder, "findings")
    for made in (corpus, findings):
        made.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = [
        "-max_total_time=600",
        "-timeout=30",
        "-rss_limit_mb=2048",
        "-len_control=0",
        "-print_final_stats=1",
    ]
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={findings}/", *limits, *options]
    atheris.Setup(arguments, partial(attempt, TARGETS[name], findings), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
