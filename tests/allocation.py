"""Shorthands for the tests of allocation and clean-up."""

import struct

import pytest

from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until

SMALL = "vir05_1c_16g"
LARGE = "vir10_3c_32g"
FOR_EVER = float("inf")
SOFT_HOME = "usr/local/hami-vnpu-core"


def whole(*physical_ids):
    """The env of a container with these chips."""
    return {"ASCEND_VISIBLE_DEVICES": ",".join(map(str, physical_ids))}


def sliced(physical_id, template):
    return {"ASCEND_VISIBLE_DEVICES": str(physical_id), "ASCEND_VNPU_SPECS": template}


def envs_of(replies):
    return [dict(reply.envs) for reply in replies.values()]


def mounts_of(reply):
    """But for the gate."""
    mounts = [mount for mount in reply.mounts if mount.container_path != "/.ascend-gate"]
    return {mount.container_path: (mount.host_path, mount.read_only) for mount in mounts}


def expect_refusal(rig, pod, pattern):
    """The pod is refused for this reason and marked as failed, and the node's lock goes."""
    name = pod["metadata"]["name"]
    with pytest.raises(AdmissionError, match=f"pod default/{name}.*{pattern}"):
        rig.admit(pod)
    until(lambda: rig.api.pod_annotations(name)["hami.io/bind-phase"] == "failed" and not rig.lock())


def wait_for_outcome(rig, outcome, count=1):
    until(lambda: rig.scrape("ascend_device_plugin_allocations_total", outcome=outcome) == [count])


def format_usage(used_bytes):
    """The first generation's vnpu_local_shmem, with one process on the container's first chip."""
    content = bytearray(6200)
    struct.pack_into("<iiQ", content, 1080, 7, 7007, used_bytes)
    struct.pack_into("<I", content, 1080 + 72, 1)
    return bytes(content)


def read_chips(reply):
    return sorted(map(int, reply.envs["ASCEND_VISIBLE_DEVICES"].split(",")))


def allocate(rig, name="job", chips=(0,), **ask):
    """The reply for a new pod. In standalone mode the kubelet chooses as many chips."""
    return rig.admit(rig.assign(name, rig.ask(*chips, **ask), lock=False))["c0"]
