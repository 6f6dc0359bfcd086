import ckptcompat


def verified(factory, source=None, *, devices="cpu", **options):
    return ckptcompat.verify(factory, source, devices=devices, **options)


def summary(report):
    return report.verdict, {finding.kind for finding in report.findings}


def outcome(*arguments, **options):
    return summary(verified(*arguments, **options))


def check(report, name):
    return next(check for check in report.checks if check.name == name)
