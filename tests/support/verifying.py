"""Most tests verify in their own process, which is quicker. test_isolation.py covers the other processes."""

from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.runner import verify_here


def verified(factory, source=None, *, devices="cpu", **options):
    return verify_here(VerifyCall(factory, source, devices=devices, **options))


def summary(report):
    return report.verdict, {finding.kind for finding in report.findings}


def outcome(*arguments, **options):
    return summary(verified(*arguments, **options))


def check(report, name):
    return next(check for check in report.checks if check.name == name)
