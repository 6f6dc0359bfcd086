"""The stage that runs a model under `nn.DataParallel`."""

from contextlib import ExitStack

import torch

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Verdict
from ckptcompat.core.text import count, describe_exception
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.devices import exhausted_gpu
from ckptcompat.verification.gpus import troubles
from ckptcompat.verification.model_under_test import ModelUnderTest, use_devices
from ckptcompat.verification.replicas.checks import ReplicaChecks
from ckptcompat.verification.replicas.runs import ReplicaRuns
from ckptcompat.verification.report_builder import ReportBuilder


def check(call: VerifyCall, report: ReportBuilder, is_simulated: bool, indices: list[int]) -> None:
    """Compare replicas on the GPUs with these numbers with one device."""
    names = [f"{'sim' if is_simulated else 'cuda'}:{index}" for index in indices]
    where = f"on {count(len(indices), 'simulated GPU') if is_simulated else ', '.join(names)}"
    with ExitStack() as stack:
        try:
            devices = stack.enter_context(use_devices(indices, is_simulated, call.package))
        except Exception as error:
            cause = describe_exception(error)
            if not is_simulated:
                report.add("replicas", troubles.unusable(indices, cause))
                return
            message = f"replicas do not work {where} with torch {torch.__version__}: {cause}"
            fix = f"Run the other checks with {spell(devices='cpu')}."
            report.undecided("replicas", "replicas-unavailable", names, message, fix=fix)
            return
        report.devices += names
        tested = ModelUnderTest(call, report.traits, devices)
        checks, earlier = ReplicaChecks(ReplicaRuns(tested)), report.check("replicas")
        with tested.running():
            findings = checks.findings()
    if not is_simulated and (exhausted := exhausted_gpu(indices)):
        findings = [f for f in findings if troubles.is_trouble(f)] or [troubles.out_of_memory(exhausted)]
    for finding in findings:
        report.add("replicas", finding, where)
    if all(finding.severity is Verdict.WARN for finding in findings):
        detail = f"{where}, {checks.summary()}"
        report.passed("replicas", f"{earlier.detail}; {detail}" if earlier else detail)
