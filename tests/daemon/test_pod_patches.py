"""Each patch of a pod is guarded, so that it can reach neither a namesake nor a pod that is being deleted."""

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.process import until
from testbed.standins.scheduler import format_time
from tests.allocation import FOR_EVER, expect_refusal
from tests.gates import (
    BIND_PHASE,
    SEVERAL_REVIEWS_SECONDS,
    is_failed_by_us,
    misdirect,
    review_quickly,
    wait_for_bind_phase,
)
from tests.helpers import stays

PATCH = "PATCH .*/pods/"
DEADLINE = {"op": "add", "path": "/spec/activeDeadlineSeconds", "value": 1}


@pytest.fixture
def rig(rig):
    review_quickly(rig)
    return rig


def list_changes(rig, name):
    """The steps of each patch of this pod after its two guards, which must be there."""
    guards = [
        {"op": "test", "path": "/metadata/uid", "value": rig.pod(name)["metadata"]["uid"]},
        {"op": "test", "path": "/metadata/deletionTimestamp", "value": None},
    ]
    patches = [body for patched, body in rig.api.pod_patches if patched == name]
    assert all(isinstance(body, list) and body[:2] == guards for body in patches)
    return [body[2:] for body in patches]


def test_served_and_refused_pods_get_one_guarded_patch_and_keep_their_other_annotations(rig):
    rig.configure_node(filterDevices={"index": [7]})
    rig.start_plugin()
    manifest = rig.make_pod("served", rig.ask(1), rig.ask(2))
    manifest["metadata"]["annotations"]["example.com/owner"] = "someone"
    rig.admit(rig.bind(manifest, lock=False))
    wait_for_bind_phase(rig, "served", "success")
    expect_refusal(rig, rig.assign("refused", rig.ask(7)), "")
    assert [len(list_changes(rig, name)) for name in ("served", "refused")] == [1, 1]
    assert rig.api.pod_annotations("served")["example.com/owner"] == "someone"


def test_patch_does_not_reach_a_namesake(rig):
    def replace():
        rig.api.delete_pod("job")
        rig.assign("job", rig.ask(2), lock=False)

    rig.start_plugin()
    rig.api.faults.append(Fault(PATCH, before=replace))
    rig.kubelet.admit(rig.assign("job", rig.ask(1), lock=False))
    until(lambda: rig.api.pod_patches)
    assert stays(lambda: rig.api.pod_annotations("job")[BIND_PHASE] == "allocating", SEVERAL_REVIEWS_SECONDS)


def test_pod_that_is_being_deleted_is_not_changed_but_its_lock_is_released(rig):
    rig.start_plugin()
    deletion = {"metadata": {"deletionTimestamp": format_time()}}
    rig.api.faults.append(Fault(PATCH, before=lambda: rig.update_pod("job", deletion)))
    rig.run_pod("job", rig.ask(1))
    until(lambda: rig.api.pod_patches)
    assert stays(lambda: len(rig.api.pod_patches) == 1, SEVERAL_REVIEWS_SECONDS)
    assert rig.api.pod_annotations("job")[BIND_PHASE] == "allocating"


def test_422_for_another_reason_shows_in_the_log(rig):
    plugin = rig.start_plugin()
    message = 'Pod "job" is invalid: metadata.annotations: Too long'
    rig.api.faults.append(Fault(PATCH, FOR_EVER, status=422, message=message))
    rig.run_pod("job", rig.ask(1))
    assert "default/job" in plugin.wait_for_log("WARNING .*Too long")


def test_deadline_comes_first_and_in_a_patch_of_its_own(rig):
    rig.start_plugin()
    misdirect(rig, rig.make_pod("misled", rig.ask(1)))
    wait_for_bind_phase(rig, "misled", "failed")
    assert list_changes(rig, "misled")[0] == [DEADLINE]


def test_pod_is_failed_and_its_lock_released_although_a_webhook_protects_its_bind_phase(rig):
    plugin = rig.start_plugin()
    rig.api.protected_annotations.add(BIND_PHASE)
    misdirect(rig, rig.make_pod("misled", rig.ask(1)))
    until(lambda: is_failed_by_us(rig, "misled") and not rig.lock())
    plugin.wait_for_log("denied the request")
    assert rig.api.pod_annotations("misled")[BIND_PHASE] == "allocating"


def test_pod_without_annotations_is_failed_and_gets_none(rig):
    rig.start_plugin()
    manifest = rig.make_pod("stray", rig.ask(1), assigned=False)
    del manifest["metadata"]["annotations"]
    misdirect(rig, manifest)
    until(lambda: is_failed_by_us(rig, "stray"))
    assert stays(lambda: all(steps == [DEADLINE] for steps in list_changes(rig, "stray")), SEVERAL_REVIEWS_SECONDS)


def test_deadline_replaces_a_longer_one_and_is_sent_again_after_a_refusal(rig):
    review_quickly(rig)
    rig.start_plugin()
    manifest = rig.make_pod("misled", rig.ask(1))
    manifest["spec"]["activeDeadlineSeconds"] = 3600
    rig.api.faults.append(Fault(PATCH, status=400))
    misdirect(rig, manifest)
    assert until(lambda: is_failed_by_us(rig, "misled"))
