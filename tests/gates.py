"""Shorthands for the tests of gates."""

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.kubelet import StartError
from testbed.standins.process import until
from tests.allocation import LARGE
from tests.helpers import stays

BIND_PHASE = "hami.io/bind-phase"
STAMP = "ascend-device-plugin/meant-for"
STARTS_BLOCKED = "ascend_device_plugin_starts_blocked_total"
SEVERAL_REVIEWS_SECONDS = 0.6


def review_quickly(rig, **constants):
    rig.set_constants(GATE_REVIEW_SECONDS=0.1, **constants)


def is_open(gate):
    return (gate / "open").exists()


def stays_shut(gate):
    return stays(gate.is_file, SEVERAL_REVIEWS_SECONDS)


def is_failed_by_us(rig, name):
    return rig.pod(name)["spec"].get("activeDeadlineSeconds") == 1


def is_left_alone(rig, name):
    return stays(lambda: not is_failed_by_us(rig, name) and not rig.events("StartBlocked"), SEVERAL_REVIEWS_SECONDS)


def expect_held_back(rig, pod):
    """The kubelet tries to start the pod, and reports the runtime's error."""
    with pytest.raises(StartError, match="not a directory"):
        rig.start_pod(pod, SEVERAL_REVIEWS_SECONDS)


def allocate_unrecorded(rig, pod):
    """Stop an admission between the reply and the checkpoint. Returns the device IDs, the reply and its new gate."""
    before = rig.kubelet.list_gates()
    rig.kubelet.add_pod(pod)
    ids = rig.kubelet.choose(1)
    reply = rig.kubelet.allocate(ids)
    (gate,) = rig.kubelet.list_gates() - before
    return ids, reply, gate


def take_reply_for_a_decoy(rig):
    """As allocate_unrecorded, for a pod that is then deleted. It is assigned a slice of chip 7."""
    taken = allocate_unrecorded(rig, rig.assign("decoy", rig.ask(7, template=LARGE), lock=False))
    rig.delete_pod("decoy")
    return taken


def misdirect(rig, manifest, *, has_sandbox=False):
    """Create a pod whose container c0 gets another's reply. Returns the pod and that reply's gate."""
    ids, reply, gate = take_reply_for_a_decoy(rig)
    pod = rig.bind(manifest)
    if has_sandbox:
        rig.kubelet.make_sandbox(pod)
    rig.kubelet.record(pod, "c0", ids, reply)
    return pod, gate


def run_under_earlier_plugin(rig, name, physical_id, stamp=None):
    """A running pod with a whole chip and no gate. In `stamp`, {uid} is the pod's UID."""
    pod = rig.assign(name, rig.ask(physical_id), lock=False)
    reply = pb.ContainerAllocateResponse(envs={"ASCEND_VISIBLE_DEVICES": str(physical_id)})
    if stamp:
        reply.annotations[STAMP] = stamp.format(uid=pod["metadata"]["uid"])
    rig.kubelet.make_sandbox(pod)
    rig.kubelet.record(pod, "c0", [f"{rig.driver.uuid(physical_id)}-0"], reply)
    rig.start_pod(pod)
    return pod


def wait_for_bind_phase(rig, name, phase):
    until(lambda: rig.api.pod_annotations(name).get(BIND_PHASE) == phase)
