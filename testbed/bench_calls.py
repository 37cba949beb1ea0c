"""The parts of `make bench` that put the daemon between the real API server and the stand-in kubelet.

Unlike a real kubelet, the stand-in can time each of its calls alone.
"""

from __future__ import annotations

import ssl
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median, quantiles

import deviceplugin_pb2 as pb
from testbed.cluster import PODS_PATH, Client, Cluster
from testbed.driver import PROJECT
from testbed.kubelet import Kubelet
from testbed.process import MODULE, Process, run, until
from testbed.rig import NODE
from testbed.scheduler import LOCK, Json

PENDING_PODS = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{NODE}%2Cstatus.phase%3DPending&resourceVersion=0"
IMPORTS = "import os, time, grpc, yaml, google.protobuf.descriptor_pool, google.protobuf.internal.builder"
POLL_SECONDS = 0.002


def time_ms(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - started)


def show(figure: str, ours_ms: list[float], floor_ms: list[float]) -> None:
    ours = median(ours_ms)
    floor = median(floor_ms)
    p90 = quantiles(ours_ms, n=10, method="inclusive")[-1]
    print(f"{figure}: {ours:.2f} ms (p90 {p90:.2f}), floor {floor:.2f} ms, ratio {ours / floor:.2f}")


class CallTimer:
    """Owns the stand-in kubelet and the one plugin that is registered with it. The real kubelet must be stopped."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._kubelet = Kubelet(cluster.directory / "stand-in")
        self._kubelet.start()
        tls = ssl.create_default_context(cafile=cluster.directory / "ca.pem")
        self._bare_client = Client(tls, cluster.create_plugin_token())
        self._plugin: Process | None = None
        self._filler_count = 0

    def start_plugin(self, *flags: str, command: Sequence[str] = MODULE) -> Process:
        """Replace the plugin, and wait until the kubelet has its devices."""
        self.stop_plugin()
        environment = {**self._cluster.driver.environment, "PYTHONPATH": str(PROJECT)}
        root = f"--kubelet_root={self._kubelet.directory.parent}"
        self._plugin = self._cluster.launch_plugin(root, *flags, command=command, **environment)
        until(lambda: self._kubelet.devices)
        return self._plugin

    def stop_plugin(self) -> None:
        if self._plugin:
            self._plugin.stop()
        until(lambda: not self._kubelet.count_streams())

    def time_start(self, title: str, command: Sequence[str], rounds: int) -> None:
        ours_ms = []
        floor_ms = []
        for _ in range(rounds):
            self.stop_plugin()
            floor_ms.append(time_ms(partial(run, sys.executable, "-c", f"{IMPORTS}; os._exit(0)")))
            plugin = self.start_plugin(command=command)
            ours_ms.append(1000 * (self._kubelet.listed_at - plugin.started_at))
        show(f"start to first device list, {title}", ours_ms, floor_ms)

    def time_allocate(self, rounds: int) -> None:
        """In turns with the floor: a bare client that lists the Pending pods and patches one."""
        until(lambda: len(self._cluster.report()) == len(self._cluster.driver.chips))
        allocate_ms = []
        together_ms = []
        release_ms = []
        floor_ms = []
        for number in range(rounds):
            pod = self._assign(f"timed-{number}")
            self._kubelet.admit(pod)
            release_ms.append(time_ms(self._wait_for_release))
            allocate_ms.append(1000 * self._kubelet.allocate_seconds)
            together_ms.append(1000 * (self._kubelet.prefer_seconds + self._kubelet.allocate_seconds))
            self._delete(pod)

            pod = self._assign(f"bare-{number}")
            floor_ms.append(time_ms(self._list_and_patch))
            self._cluster.annotate_node({LOCK: None})
            self._delete(pod)
        show("GetPreferredAllocation and Allocate together", together_ms, floor_ms)
        print(f"  Allocate alone: {median(allocate_ms):.2f} ms; reply to lock seen gone: {median(release_ms):.1f} ms")

    def _assign(self, name: str) -> Json:
        pod = self._cluster.assign(name, self._cluster.ask(1))
        until(self._list_pending_pods, every=POLL_SECONDS)  # a kubelet learns of the pod from the same cache
        return pod

    def _delete(self, pod: Json) -> None:
        self._cluster.api("DELETE", f"{PODS_PATH}/{pod['metadata']['name']}?gracePeriodSeconds=0")
        self._kubelet.remove_pod(pod)
        until(lambda: not self._list_pending_pods(), every=POLL_SECONDS)

    def _list_pending_pods(self) -> list[Json]:
        return list(self._cluster.api("GET", PENDING_PODS)["items"])

    def _wait_for_release(self) -> None:
        until(lambda: not self._cluster.lock(), every=POLL_SECONDS)

    def _list_and_patch(self) -> None:
        metadata = self._bare_client("GET", PENDING_PODS)["items"][0]["metadata"]
        annotations = {
            "hami.io/bind-phase": "success",
            "hami.io/Ascend910B3-devices-to-allocate": ";",
            "hami.io/Ascend910B3-devices-served": f"{metadata['uid']},1,",
        }
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": annotations}}
        self._bare_client("PATCH", f"{PODS_PATH}/{metadata['name']}", patch)

    def time_standalone_allocate(self, rounds: int, *flags: str) -> None:
        """In turns with the floor: a call with no content, to the same server."""
        self.start_plugin("--standalone", *flags)
        get_options = partial(self._kubelet.plugin.GetDevicePluginOptions, pb.Empty(), timeout=10)
        prefer_ms = []
        allocate_ms = []
        floor_ms = []
        for _ in range(rounds):
            device_ids = self._kubelet.prefer(2, self._kubelet.healthy())
            floor_ms.append(time_ms(get_options))  # not just after Allocate, whose log line would slow it
            self._kubelet.allocate(device_ids)
            prefer_ms.append(1000 * self._kubelet.prefer_seconds)
            allocate_ms.append(1000 * self._kubelet.allocate_seconds)
        show(" ".join(["Allocate of 2 chips, --standalone", *flags]), allocate_ms, floor_ms)
        print(f"  GetPreferredAllocation: {median(prefer_ms):.2f} ms")

    def fill_node(self, pod_count: int) -> None:
        """Add running pods until there are this many. Of each 100, 48 hold a slice: three for each of 16 chips."""
        until(lambda: len(self._cluster.report()) == len(self._cluster.driver.chips))
        plain = self._cluster.make_pod("plain", self._cluster.ask())
        for number in range(self._filler_count, pod_count):
            name = f"filler-{number}"
            if number % 100 < 48:
                physical_id = 16 * (number // 100) + number % 16
                pod = self._cluster.assign(name, self._cluster.ask(physical_id, template="vir05_1c_16g"), lock=False)
                self._kubelet.record(pod, "c0", [self._find_free_device(physical_id)])
            else:
                self._kubelet.add_pod(self._cluster.create_pod({**plain, "metadata": {"name": name}}))
            self._cluster.api("PATCH", f"{PODS_PATH}/{name}/status", {"status": {"phase": "Running"}})
        self._filler_count = pod_count

    def _find_free_device(self, physical_id: int) -> str:
        uuid = self._cluster.driver.uuid(physical_id)
        taken = {device for entry in self._kubelet.checkpoint.entries for device in entry.device_ids}
        return next(device for device in self._kubelet.devices if device.startswith(uuid) and device not in taken)
