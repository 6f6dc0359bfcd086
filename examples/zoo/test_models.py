"""The example zoo as tests: `pytest examples/zoo`."""

from pathlib import Path

import pytest

import ckptcompat

MANIFEST, BASELINE = Path(__file__).with_name("zoo.toml"), Path(__file__).with_name("baseline.json")


@pytest.fixture(scope="module")
def report():
    return ckptcompat.check_zoo(MANIFEST, baseline=BASELINE)


@pytest.mark.parametrize("name", ckptcompat.list_zoo(MANIFEST))
def test_model(report, name):
    result = report[name]
    if result.baseline == "known":
        pytest.xfail("listed in the baseline")
    assert result.exit_code == 0, [finding.message for finding in result.findings]
