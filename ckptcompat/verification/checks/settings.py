"""Whether the model's layers are those that a pickled model records."""

from torch import nn

from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.report_builder import ReportBuilder


def check(tested: ModelUnderTest, report: ReportBuilder, model: nn.Module) -> None:
    if tested.differences is None:
        return
    for finding in tested.differences:
        report.add("settings", finding)
    apart = ", apart from the warnings" if tested.differences else ""
    report.passed(
        "settings", f"found no difference from the classes and settings that the file records{apart}"
    )
