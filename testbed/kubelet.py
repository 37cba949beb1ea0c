"""A stand-in kubelet on real gRPC sockets. It follows what a real one was seen to do."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

import deviceplugin_pb2 as pb
import deviceplugin_pb2_grpc as rpc
from testbed.scheduler import Json


class AdmissionError(Exception):
    """The kubelet's UnexpectedAdmissionError."""


class Kubelet:
    """Owns the kubelet's sockets, the plugin's last device list, and who holds which device IDs."""

    def __init__(self, root: Path, *, pod_resources: bool = True) -> None:
        self.folder, self._pod_resources = root / "device-plugins", pod_resources and root / "pod-resources"
        self.registrations: list[Any] = []
        self.devices: dict[str, str] = {}
        self.started_at = self.listed_at = 0.0
        self.held: dict[tuple[str, str], dict[str, list[str]]] = {}  # namespace and name -> container -> IDs
        self.allocate_seconds = self.prefer_seconds = 0.0  # of the last calls
        self.plugin: Any = None
        self._server: Any = None
        self._channels: list[grpc.Channel] = []

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in self.folder.glob("*.sock"):
            path.unlink(missing_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(4))
        rpc.add_RegistrationServicer_to_server(self, self._server)
        if self._pod_resources:
            self._pod_resources.mkdir(exist_ok=True)
            handler: Any = grpc.unary_unary_rpc_method_handler(self._list_pod_resources)
            lister = grpc.method_handlers_generic_handler("v1.PodResourcesLister", {"List": handler})
            self._server.add_generic_rpc_handlers([lister])
            self._server.add_insecure_port(f"unix:{self._pod_resources}/kubelet.sock")
        self.started_at = time.monotonic()
        self._server.add_insecure_port(f"unix:{self.folder}/kubelet.sock")
        self._server.start()

    def stop(self) -> None:
        if self._server:
            self._server.stop(0).wait()
        self.hang_up()

    def restart(self) -> None:
        self.stop()
        self.start()

    def hang_up(self) -> None:
        """Drop the plugin, as the kubelet does when another one for the same resource exits."""
        channels, self._channels, self.devices = self._channels, [], {}
        for channel in channels:
            channel.close()

    def Register(self, request: Any, context: Any) -> Any:
        path = f"unix:{self.folder}/{request.endpoint}"
        channel = grpc.insecure_channel(path, [("grpc.use_local_subchannel_pool", 1)])
        self._channels.append(channel)
        self.plugin = plugin = rpc.DevicePluginStub(channel)
        self.options = plugin.GetDevicePluginOptions(pb.Empty(), timeout=10)
        self.registrations.append(request)
        threading.Thread(target=self._watch, args=[plugin, channel], daemon=True).start()
        return pb.Empty()

    def _watch(self, plugin: Any, channel: grpc.Channel) -> None:
        with suppress(grpc.RpcError, ValueError):
            for reply in plugin.ListAndWatch(pb.Empty()):
                self.listed_at, self.devices = time.monotonic(), {d.ID: d.health for d in reply.devices}
        if plugin is self.plugin:
            self.devices = {}
        channel.close()

    def _list_pod_resources(self, request: bytes, context: Any) -> Any:
        reply = pb.ListPodResourcesResponse()
        for (namespace, name), containers in list(self.held.items()):
            pod = reply.pod_resources.add(namespace=namespace, name=name)
            for container, ids in list(containers.items()):
                devices = pb.ContainerDevices(resource_name=self.registrations[-1].resource_name, device_ids=ids)
                pod.containers.add(name=container, devices=[devices])
        return reply.SerializeToString()

    def healthy(self) -> list[str]:
        return [device for device, health in self.devices.items() if health == "Healthy"]

    def allocate(self, ids: Sequence[str]) -> Any:
        request = pb.AllocateRequest(container_requests=[pb.ContainerAllocateRequest(devices_ids=ids)])
        started = time.perf_counter()
        try:
            return self.plugin.Allocate(request, timeout=60).container_responses[0]
        except (grpc.RpcError, ValueError) as error:
            raise AdmissionError(error.details() if isinstance(error, grpc.RpcError) else error) from error
        finally:
            self.allocate_seconds = time.perf_counter() - started

    def choose(self, count: int, reused: list[str]) -> list[str]:
        taken = {device for containers in self.held.values() for ids in containers.values() for device in ids}
        available = [device for device in self.healthy() if device not in taken]
        if len(reused) >= count:
            return reused[:count]
        if len(available) < count:
            raise AdmissionError("no healthy devices present")
        wish = pb.PreferredAllocationRequest()
        wish.container_requests.add(available_deviceIDs=available, must_include_deviceIDs=reused, allocation_size=count)
        started = time.perf_counter()
        try:
            preferred = self.plugin.GetPreferredAllocation(wish, timeout=60).container_responses[0].deviceIDs
        except (grpc.RpcError, ValueError) as error:
            raise AdmissionError(error) from error
        self.prefer_seconds = time.perf_counter() - started
        return list(dict.fromkeys([*reused, *preferred, *reversed(available)]))[:count]

    def admit(self, pod: Json) -> dict[str, Any]:
        """Make the calls for each container that asks, init containers first. Returns each one's reply."""
        key, resource = (pod["metadata"]["namespace"], pod["metadata"]["name"]), self.registrations[-1].resource_name
        self.held[key], replies, reusable = {}, {}, list[str]()
        try:
            for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]:
                if count := int(container.get("resources", {}).get("limits", {}).get(resource, 0)):
                    ids = self.choose(count, reusable)
                    replies[container["name"]] = self.allocate(ids)
                    reusable = [device for device in reusable if device not in ids]
                    if container in pod["spec"]["containers"] or container.get("restartPolicy") == "Always":
                        self.held[key][container["name"]] = ids
                    else:
                        reusable += ids
        except AdmissionError:
            del self.held[key]
            raise
        return replies
