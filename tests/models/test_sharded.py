"""`load_state_dict` into sharded models on four real ranks, judged by one process and by torch's loader."""

import pytest

from tests.support import ranks


@pytest.mark.slow
def test_on_every_rank(tmp_path):
    """One test, since pytest-xdist would start the ranks again in each worker that got one of many."""
    if (failure := ranks.first_failure("tests.support.sharded_checks", tmp_path)) is not None:
        pytest.fail(failure, pytrace=False)
