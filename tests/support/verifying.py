import ckptcompat
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.replicas import stage
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder


def verified(factory, source=None, *, devices="cpu", **options):
    return ckptcompat.verify(factory, source, devices=devices, **options)


def summary(report):
    return report.verdict, {finding.kind for finding in report.findings}


def outcome(*arguments, **options):
    return summary(verified(*arguments, **options))


def check(report, name):
    return next(check for check in report.checks if check.name == name)


def on_replicas(factory, inputs, **options):
    """The findings of the stage on two simulated GPUs, run in this process."""
    report = ReportBuilder("model", ModelTraits(trains=True))
    stage.check(VerifyCall(factory, inputs=inputs, **options), report, True, [0, 1])
    return report.findings
