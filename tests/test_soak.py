"""The short form of `make soak`."""

import pytest

from testbed.soak import KUBELET_VERSION, soak


@pytest.mark.slow
def test_faults_cause_no_wrong_slice_no_lost_lock_and_no_growth(make_rig):
    assert soak(make_rig(kubelet_version=KUBELET_VERSION), allocations=250, seed=1, kills=1) == []
