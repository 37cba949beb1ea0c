"""The short form of `make soak`."""

import pytest

from testbed.standins.soak import KUBELET_VERSION, soak, soak_with_guesses


@pytest.mark.slow
def test_faults_cause_no_wrong_slice_no_held_pod_no_lost_lock_and_no_growth(make_rig):
    assert soak(make_rig(kubelet_version=KUBELET_VERSION), allocations=250, seed=1, kills=1) == []


@pytest.mark.slow
def test_random_choice_of_pod_starts_no_container_with_a_wrong_slice(rig):
    assert soak_with_guesses(rig, allocations=200, seed=1) == []
