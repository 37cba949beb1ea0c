"""Looks at gates, and at the containers that wait at them."""

import base64
import json
from pathlib import Path

import deviceplugin_pb2 as pb
from testbed.cluster.cluster import CHECKPOINT, PATIENCE_SECONDS, PLUGIN_STATE, PODS_PATH
from testbed.standins.process import until
from tests.e2e.conftest import expect_env

GATES = PLUGIN_STATE / "gates"
GATE_MOUNT = "/.ascend-gate"


def find_gate(cluster, name, container="c0"):
    """The host's path of the gate in the reply that the kubelet has stored for a container."""
    key = (cluster.pod(name)["metadata"]["uid"], container)
    entries = json.loads(CHECKPOINT.read_text())["Data"]["PodDeviceEntries"]
    (entry,) = [entry for entry in entries if (entry["PodUID"], entry["ContainerName"]) == key]
    reply = pb.ContainerAllocateResponse.FromString(base64.b64decode(entry["AllocResp"]))
    (mount,) = [mount for mount in reply.mounts if mount.container_path == GATE_MOUNT]
    return Path(mount.host_path).parent


def has_met_a_shut_gate(cluster, name):
    """Every runtime's error quotes the path that it could not mount."""
    return any(str(GATES) in message for message in cluster.events("Failed", about=name))


def list_started_containers(cluster, name):
    """By the kubelet's events: the status of a pod that it has failed may no longer tell."""
    return [message.split()[-1] for message in cluster.events("Started", about=name)]


def assert_waits_at_its_gate(cluster, name):
    until(lambda: has_met_a_shut_gate(cluster, name) or list_started_containers(cluster, name), PATIENCE_SECONDS, 0.2)
    assert not list_started_containers(cluster, name), cluster.read_printed_env(name, "c0")


def assert_is_failed_by_the_plugin(cluster, name):
    until(lambda: cluster.phase(name) == "Failed", PATIENCE_SECONDS, every=0.2)
    status = cluster.pod(name)["status"]
    # A pod that is failed while the kubelet still admits it has its next container refused.
    assert status["reason"] == "DeadlineExceeded" or "bind-phase" in status["message"], status
    until(lambda: cluster.events("StartBlocked", about=name), every=0.2)


def wait_for_start_or_failure(cluster, name, containers):
    """Under Docker, a pod is already Running when a container has failed to start. Returns whether the pod failed."""

    def is_decided():
        return cluster.phase(name) == "Failed" or set(containers) <= set(list_started_containers(cluster, name))

    until(is_decided, PATIENCE_SECONDS, every=0.2)
    return cluster.phase(name) == "Failed"


def assert_right_or_never_started(cluster, name, *asks):
    """That holds for each container: one may start with its own slice while its sibling waits at a gate."""
    containers = {f"c{index}": ask for index, ask in enumerate(asks)}
    has_failed = wait_for_start_or_failure(cluster, name, containers)
    for container, ask in containers.items():
        if has_failed and container not in list_started_containers(cluster, name):
            continue
        if has_failed and "=" not in cluster.api.read_text(f"{PODS_PATH}/{name}/log?container={container}"):
            # It was killed with its pod, and left no log. At least it must not be the container that was blocked.
            assert not any(f"container {container} " in event for event in cluster.events("StartBlocked", about=name))
        else:
            assert cluster.read_printed_env(name, container) == expect_env(cluster, ask), f"{name}, {container}"
