"""Real GPUs give the simulation's verdicts."""

import pytest

from fixtures import models
from tests.gpu.machine import GPUS, PAIR, USED, needs_one, needs_three, needs_two
from tests.support.faulty_models import FAULTY
from tests.support.healthy_models import HEALTHY
from tests.support.helpers import MAIN, fixture, jit, reference
from tests.support.verifying import check, summary, verified

pytestmark = [pytest.mark.slow, needs_one]

# Their replicas write into one object, so in threads the order of those writes decides what happens.
RACING = {"shared cache", "hook into a dict", "stack of skips", "moved in forward", "unregistered and moved"}
RACING_ON_ONE_GPU = {"hook by device"}
# Real kernels round too differently from run to run to show these.
TOO_SMALL = {"small penalty", "integer output"}
# One GPU cannot show a tensor on the wrong one.
BETWEEN_GPUS = {"shared-across-replicas", "hard-coded-device"}


@pytest.fixture
def both(record_property):
    """Gives a model's report on simulated GPUs and on real ones, and notes the two for the table."""

    def described(report):
        verdict, kinds = summary(report)
        return " ".join([verdict.value, *sorted(kinds)])

    def verify(name, devices, *arguments, **options):
        simulated = verified(*arguments, devices=f"sim:{devices.count('cuda')}", **options)
        real = verified(*arguments, devices=devices, **options)
        record_property("verdicts", (name, devices, described(simulated), described(real)))
        assert set(devices.split(",")) <= set(real.devices), real.findings
        return simulated, real

    return verify


@pytest.mark.parametrize("devices", ["cuda:0,cuda:0", pytest.param("cuda:1,cuda:0", marks=needs_two)])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes(name, devices, both):
    if name == "scripted":
        jit()  # Its skip would not get out of the model's process.
    factory, inputs, *options = HEALTHY[name]
    options = {key: value for key, value in dict(*options).items() if key != "devices"}
    _, real = both(name, devices, factory, inputs=inputs, **options)
    if not (name in RACING_ON_ONE_GPU and devices == "cuda:0,cuda:0"):
        assert (real.findings, check(real, "replicas").status) == ((), "passed")


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_gets_the_verdict_of_the_simulation(name, both):
    """The kind may be a more general one. What real GPUs need not show, `auto` must still find."""
    factory, inputs, verdict, kind, *_ = FAULTY[name]
    simulated, real = both(name, PAIR, factory, inputs=inputs)
    assert simulated.verdict == verdict
    if name in RACING | TOO_SMALL or (GPUS < 2 and kind in BETWEEN_GPUS):
        assert kind in summary(verified(factory, inputs=inputs, devices="auto"))[1]
    else:
        assert real.verdict == verdict


@pytest.mark.parametrize("factory", [models.vocoder, models.vocoder_parametrized])
def test_a_migrated_weight_norm_without_a_dim_trains_on_replicas(factory, both):
    _, real = both(factory.__name__, PAIR, factory, fixture(MAIN), reference=reference(MAIN))
    assert summary(real) == ("pass", set())


@needs_three
@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_every_gpu_gets_a_replica(name, both):
    factory, inputs = HEALTHY[name]
    _, real = both(name, ",".join(f"cuda:{index}" for index in range(GPUS)), factory, inputs=inputs)
    assert summary(real) == ("pass", set())


def test_auto_uses_both_kinds():
    report = verified(models.mlp, inputs=["5x6"], devices="auto")
    assert (summary(report), report.devices) == (("pass", set()), ("cpu", "sim:0", "sim:1", *USED))
