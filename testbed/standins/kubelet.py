"""A stand-in kubelet on real gRPC sockets.

It follows what real ones, from 1.18 to 1.34, were seen to do. Its rules for later versions come from their source.
"""

from __future__ import annotations

import math
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import grpc

import deviceplugin_pb2 as pb
import deviceplugin_pb2_grpc as rpc
from testbed.standins.checkpoint import Checkpoint, Entry
from testbed.standins.scheduler import Json

NEWEST_VERSION = "1.34.3"
CALL_SECONDS = 60
SANDBOX_SECONDS = 3.0  # a real one takes less, but a busy machine must not hold a sound pod back
SUFFIXES = {"": Decimal(1), "m": Decimal("0.001"), "k": Decimal(1000)}


class AdmissionError(Exception):
    """The kubelet's UnexpectedAdmissionError."""


class StartError(Exception):
    """The kubelet's CreateContainerError, in containerd's words."""

    def __init__(self, container: str, source: Path) -> None:
        super().__init__(f'failed to generate spec: failed to stat "{source}": stat {source}: not a directory')
        self.container = container


@dataclass(eq=False)
class Client:
    """One registration's connection to a plugin."""

    request: Any
    channel: grpc.Channel
    plugin: Any
    options: Any
    inode: int  # of the plugin's socket


@dataclass
class KnownPod:
    """A pod that the kubelet has been told of, and whose deletion it has not yet handled."""

    manifest: Json
    ended: bool = False  # finished or rejected


def read_limit(container: Json, resource: str) -> int:
    quantity = str(container.get("resources", {}).get("limits", {}).get(resource, 0))
    number = re.sub("[mk]$", "", quantity)
    return math.ceil(Decimal(number) * SUFFIXES[quantity[len(number) :]])


def list_lasting_containers(pod: Json) -> list[str]:
    """Sidecars and app containers. Ordinary init containers pass their devices on."""
    sidecars = [c for c in pod["spec"].get("initContainers", []) if c.get("restartPolicy") == "Always"]
    return [container["name"] for container in sidecars + pod["spec"]["containers"]]


class Kubelet:
    """Owns the kubelet's sockets and checkpoint, the plugin's last device list, and the pods that it knows."""

    def __init__(self, root: Path, *, pod_resources: bool = True, version: str = NEWEST_VERSION) -> None:
        self.version = version
        self._minor = int(version.split(".")[1])
        self.directory = root / "device-plugins"
        self.gates = self.directory / "ascend-device-plugin/gates"
        self._node_directory = root.parent
        self.cgroups = root.parent / "host/sys/fs/cgroup/kubepods/burstable"
        self.cgroups.mkdir(parents=True, exist_ok=True)
        self.pod_resources_socket = root / "pod-resources/kubelet.sock" if pod_resources else None
        self.checkpoint = Checkpoint(self.directory / "kubelet_internal_checkpoint", by_numa_node=self._minor >= 20)
        self.pods: dict[str, KnownPod] = {}  # by UID, so two may have one name
        self.registrations: list[Any] = []
        self.plugin: Any = None
        self.options: Any = None
        self.devices: dict[str, str] = {}  # the health of each device ID
        self.topology: dict[str, list[int]] = {}  # the NUMA nodes of each device ID
        self.list_delay_seconds = 0.0
        self.list_error: grpc.StatusCode | None = None
        self.list_calls: list[str] = []  # for each List, the call to the plugin that was in progress, or ""
        self.started_at = 0.0
        self.listed_at = 0.0
        self.allocate_seconds = 0.0  # of the last call
        self.prefer_seconds = 0.0
        self.starts_held_back = 0  # by a shut gate
        self._call_in_progress = ""
        self._server: Any = None
        self._lock = threading.RLock()
        self._clients: list[Client] = []  # one for each open stream
        self._serving: dict[str, Client] = {}  # by resource
        self.blocked_endpoints: set[str] = set()  # after 1.36: those that were registered while still connected
        self.outages = 0  # how often a resource has lost its devices

    def start(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        for path in self.directory.glob("*.sock"):
            path.unlink(missing_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(8))
        rpc.add_RegistrationServicer_to_server(self, self._server)
        if self.pod_resources_socket:
            self._serve_pod_resources(self.pod_resources_socket)
        self.started_at = time.monotonic()
        self._server.add_insecure_port(f"unix:{self.directory}/kubelet.sock")
        self._server.start()

    def _serve_pod_resources(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler: Any = grpc.unary_unary_rpc_method_handler(self._list_pod_resources)
        for api in ["v1alpha1", "v1"] if self._minor >= 20 else ["v1alpha1"]:
            lister = grpc.method_handlers_generic_handler(f"{api}.PodResourcesLister", {"List": handler})
            self._server.add_generic_rpc_handlers([lister])
        self._server.add_insecure_port(f"unix:{path}")

    def stop(self) -> None:
        if self._server:
            self._server.stop(0).wait()
        with self._lock:
            for client in list(self._clients):
                self._close(client)
            self._serving = {}
            self.blocked_endpoints = set()
            self.devices = {}

    def restart(self) -> None:
        self.stop()
        self.start()

    # --- Registration and device lists ---

    @property
    def resource(self) -> str:
        return str(self.registrations[-1].resource_name)

    def count_streams(self) -> int:
        return len(self._clients)

    def is_settled(self) -> bool:
        """Whether it has devices, and no plugin has a second stream whose end would take them away again."""
        with self._lock:
            return bool(self.devices) and len({client.inode for client in self._clients}) == len(self._clients)

    def hang_up(self) -> None:
        """Drop the latest registration, as when another plugin for the resource exits. Earlier streams stay open."""
        if self.registrations:
            self._drop(self.resource)

    def _drop(self, resource: str) -> None:
        with self._lock:
            if resource == self.resource:
                self.devices = {}
                self.outages += 1
            if resource in self._serving:
                self._close(self._serving.pop(resource))

    def _close(self, client: Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            client.channel.close()

    def _serve_through(self, client: Client) -> None:
        self._serving[client.request.resource_name] = client
        self.plugin = client.plugin
        self.options = client.options

    def Register(self, request: Any, context: Any) -> Any:
        if self._minor > 36 and any(client.request.endpoint == request.endpoint for client in self._clients):
            self.blocked_endpoints.add(request.endpoint)
        if request.endpoint in self.blocked_endpoints:
            context.abort(grpc.StatusCode.UNKNOWN, "device plugin already connected")
        path = self.directory / request.endpoint
        channel = grpc.insecure_channel(f"unix:{path}", [("grpc.use_local_subchannel_pool", 1)])
        plugin = rpc.DevicePluginStub(channel)
        options = plugin.GetDevicePluginOptions(pb.Empty(), timeout=10)
        client = Client(request, channel, plugin, options, path.stat().st_ino)
        with self._lock:
            self._clients.append(client)
            self._serve_through(client)
            self.registrations.append(request)
        threading.Thread(target=self._watch, args=[client], daemon=True).start()
        return pb.Empty()

    def _watch(self, client: Client) -> None:
        with suppress(grpc.RpcError, ValueError):
            for reply in client.plugin.ListAndWatch(pb.Empty()):
                with self._lock:
                    if client in self._clients and client.request.resource_name == self.resource:
                        self._take_devices(reply.devices)
        with self._lock:
            if client in self._clients:
                self._close(client)
                self._handle_end_of_stream(client)

    def _handle_end_of_stream(self, client: Client) -> None:
        resource = client.request.resource_name
        others = [other for other in self._clients if other.request.resource_name == resource]
        if self._minor > 36 and others:  # the resource lives while any of its clients does
            self._serve_through(others[-1])
        elif self._minor >= 25 or self._serving.get(resource) is client:  # from 1.25, the end of any stream counts
            self._drop(resource)

    def _take_devices(self, devices: Sequence[Any]) -> None:
        self.listed_at = time.monotonic()
        self.checkpoint.registered[self.resource] = [device.ID for device in devices if device.health == "Healthy"]
        self.checkpoint.write()
        self.topology = {device.ID: [node.ID for node in device.topology.nodes] for device in devices}
        self.devices = {device.ID: device.health for device in devices}

    def healthy(self) -> list[str]:
        return [device for device, health in self.devices.items() if health == "Healthy"]

    # --- Pods ---

    def _list_pod_resources(self, request: bytes, context: Any) -> Any:
        self.list_calls.append(self._call_in_progress)
        time.sleep(self.list_delay_seconds)
        if self.list_error:
            context.abort(self.list_error, "planted failure")
        entries = defaultdict(list)
        for entry in self.checkpoint.entries:
            entries[entry.pod_uid, entry.container].append(entry)
        reply = pb.ListPodResourcesResponse()
        for uid, pod in list(self.pods.items()):
            if pod.ended and self._minor >= 34:
                continue
            metadata = pod.manifest["metadata"]
            listed = reply.pod_resources.add(namespace=metadata["namespace"], name=metadata["name"])
            for name in list_lasting_containers(pod.manifest):
                container = listed.containers.add(name=name)
                if not pod.ended:
                    for entry in entries[uid, name]:
                        container.devices.add(resource_name=entry.resource, device_ids=entry.device_ids)
        return reply.SerializeToString()

    def add_pod(self, pod: Json) -> None:
        """Begin a pod's admission: from now on List shows it."""
        self.pods[pod["metadata"]["uid"]] = KnownPod(pod)

    def end_pod(self, pod: Json) -> None:
        """The pod has finished, or was rejected. Before 1.34, List goes on showing it, without devices."""
        self.pods[pod["metadata"]["uid"]] = KnownPod(pod, ended=True)
        self.stop_containers(pod)

    def remove_pod(self, pod: Json, *, still_running: bool = False) -> None:
        """Handle a pod's deletion. Its checkpoint entries linger until the next allocation."""
        self.pods.pop(pod["metadata"]["uid"], None)
        if not still_running:
            self.stop_containers(pod)

    def empty_cgroup(self, pod: Json) -> None:
        """The pod's processes end, but its cgroup stays, as it does while a volume is stuck."""
        for path in (self.cgroups / f"pod{pod['metadata']['uid']}").rglob("cgroup.procs"):
            path.write_text("")

    def stop_containers(self, pod: Json) -> None:
        shutil.rmtree(self.cgroups / f"pod{pod['metadata']['uid']}", ignore_errors=True)

    def record(self, pod: Json, container: str, ids: Sequence[str], reply: Any = None, resource: str = "") -> None:
        """Note that a container of an active pod was served."""
        self.add_pod(pod)
        content = reply.SerializeToString() if reply else b""
        self.checkpoint.add(Entry(pod["metadata"]["uid"], container, resource or self.resource, ids, content))

    def device_ids(self, pod: Json) -> dict[str, list[str]]:
        return self.checkpoint.device_ids(pod["metadata"]["uid"])

    # --- Admission ---

    def _call(self, method: str, request: Any) -> Any:
        self._call_in_progress = method
        try:
            return getattr(self.plugin, method)(request, timeout=CALL_SECONDS).container_responses[0]
        except grpc.RpcError as error:
            raise AdmissionError(error.details()) from error
        except ValueError as error:  # the channel is closed
            raise AdmissionError(error) from error
        finally:
            self._call_in_progress = ""

    def allocate(self, ids: Sequence[str]) -> Any:
        """One Allocate call. Nothing is recorded."""
        request = pb.AllocateRequest(container_requests=[pb.ContainerAllocateRequest(devices_ids=ids)])
        started = time.perf_counter()
        try:
            return self._call("Allocate", request)
        finally:
            self.allocate_seconds = time.perf_counter() - started

    def prefer(self, count: int, available: Sequence[str], required: Sequence[str] = ()) -> list[str]:
        """One GetPreferredAllocation call."""
        request = pb.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=required, allocation_size=count
        )
        started = time.perf_counter()
        reply = self._call("GetPreferredAllocation", request)
        self.prefer_seconds = time.perf_counter() - started
        return list(reply.deviceIDs)

    def choose(self, count: int, reusable: Sequence[str] = ()) -> list[str]:
        """Device IDs for one container: first those that init containers are done with, then the plugin's choice."""
        if len(reusable) >= count:
            return list(reusable[:count])
        self.checkpoint.keep_only({uid for uid, pod in list(self.pods.items()) if not pod.ended})
        taken = {device for entry in self.checkpoint.entries for device in entry.device_ids}
        available = [device for device in self.healthy() if device not in taken]
        if len(reusable) + len(available) < count:
            raise AdmissionError("no healthy devices present")
        preferred = []
        if self._minor >= 19 and self.options.get_preferred_allocation_available:
            preferred = self.prefer(count, [*reusable, *available], reusable)
        return list(dict.fromkeys([*reusable, *preferred, *reversed(available)]))[:count]

    def admit(self, pod: Json) -> dict[str, Any]:
        """Make the calls for each NPU container that the checkpoint lacks, init containers first.

        Returns their replies by name.
        """
        self.add_pod(pod)
        replies = {}
        reusable: list[str] = []
        for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]:
            name = container["name"]
            count = read_limit(container, self.resource)
            if count and name not in self.device_ids(pod):
                try:
                    ids = self.choose(count, reusable)
                    replies[name] = self.allocate(ids)
                except AdmissionError:
                    self.end_pod(pod)
                    raise
                self.record(pod, name, ids, replies[name])
            ids = self.device_ids(pod).get(name, [])
            reusable = [device for device in reusable if device not in ids]
            if name not in list_lasting_containers(pod):
                reusable += ids
        return replies

    # --- Starting containers ---

    def find_gate(self, pod: Json, container: str = "c0") -> Path | None:
        return self.checkpoint.find_gate(pod["metadata"]["uid"], container)

    def list_gates(self) -> set[Path]:
        """Open and shut."""
        return set(self.gates.glob("[0-9]*-*"))

    def make_sandbox(self, pod: Json) -> None:
        sandbox = self.cgroups / f"pod{pod['metadata']['uid']}/sandbox"
        sandbox.mkdir(parents=True, exist_ok=True)
        (sandbox / "cgroup.procs").write_text("4321\n")

    def start_container(self, pod: Json, container: str, seconds: float = SANDBOX_SECONDS) -> None:
        """One try at the gate's mount, after at most `seconds` for it to open. A missing source is created."""
        gate = self.find_gate(pod, container)
        if gate is None:
            return
        if not gate.is_relative_to(self._node_directory):
            raise RuntimeError(f"the gate {gate} is not on the simulated node")
        end = time.monotonic() + seconds
        while gate.is_file() and time.monotonic() < end:
            time.sleep(0.001)
        source = gate / "open"
        try:
            if not source.exists():
                source.mkdir(parents=True, exist_ok=True)
        except NotADirectoryError as error:
            self.starts_held_back += 1
            raise StartError(container, source) from error

    def start_containers(self, pod: Json, seconds: float = SANDBOX_SECONDS) -> None:
        """Make the pod's sandbox, and start its NPU containers in order, up to the first that fails."""
        self.make_sandbox(pod)
        for container in self.device_ids(pod):
            self.start_container(pod, container, seconds)
