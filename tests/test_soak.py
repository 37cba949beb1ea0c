"""The short form of `make soak`."""

import pytest

from testbed.soak import soak


@pytest.mark.slow
def test_faults_cause_no_wrong_grant_no_lost_lock_and_no_growth(rig):
    assert soak(rig, allocations=250, seed=1, kills=1) == []
