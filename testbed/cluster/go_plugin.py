"""A stand-in for HAMi's Go plugin, as a kubelet and a scheduler see it. It never registers a second time."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import grpc

import deviceplugin_pb2 as pb
import deviceplugin_pb2_grpc as rpc
from testbed.cluster.cluster import DEVICE_PLUGINS, PODS_PATH, Cluster
from testbed.standins.process import until
from testbed.standins.scheduler import LOCK

# Those of a 910B3.
COMMON_WORD = "Ascend910B3"
DEVICES_PER_CHIP = 4
REPORTED = {"count": DEVICES_PER_CHIP, "devmem": 65536, "devcore": 20, "type": COMMON_WORD, "health": True}


def give_first_chip() -> dict[str, str]:
    return {"ASCEND_VISIBLE_DEVICES": "0"}


class GoPlugin:
    """Serves <commonWord>.sock in this process until it is closed. `answer` gives the env of each reply."""

    def __init__(
        self, directory: Path, uuids: Sequence[str], answer: Callable[[], dict[str, str]] = give_first_chip
    ) -> None:
        self.answer = answer
        self.allocations = 0
        self._device_ids = [f"{uuid}-{number}" for uuid in uuids for number in range(DEVICES_PER_CHIP)]
        self._server = grpc.server(ThreadPoolExecutor(4))
        rpc.add_DevicePluginServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix:{directory}/{COMMON_WORD}.sock")
        self._server.start()
        resource = f"huawei.com/{COMMON_WORD}"
        request = pb.RegisterRequest(version="v1beta1", endpoint=f"{COMMON_WORD}.sock", resource_name=resource)
        with grpc.insecure_channel(f"unix:{directory}/kubelet.sock") as channel:
            rpc.RegistrationStub(channel).Register(request, timeout=60, wait_for_ready=True)

    def close(self) -> None:
        self._server.stop(0).wait()

    def GetDevicePluginOptions(self, request: Any, context: Any) -> Any:
        return pb.DevicePluginOptions()

    def ListAndWatch(self, request: Any, context: Any) -> Iterator[Any]:
        ended = threading.Event()
        if context.add_callback(ended.set):
            yield pb.ListAndWatchResponse(devices=[pb.Device(ID=each, health="Healthy") for each in self._device_ids])
            ended.wait()

    def GetPreferredAllocation(self, request: Any, context: Any) -> Any:
        return pb.PreferredAllocationResponse()

    def Allocate(self, request: Any, context: Any) -> Any:
        self.allocations += 1
        return pb.AllocateResponse(container_responses=[pb.ContainerAllocateResponse(envs=self.answer())])

    def PreStartContainer(self, request: Any, context: Any) -> Any:
        return pb.PreStartContainerResponse()


def serve_locked_pod(cluster: Cluster) -> dict[str, str]:
    """The assignment of the pod that the node lock names, which must have one NPU container. Releases the lock."""
    name = until(cluster.lock).rpartition(",")[2]
    devices = json.loads(cluster.pod(name)["metadata"]["annotations"][f"huawei.com/{COMMON_WORD}"])
    physical_ids = {chip["uuid"]: str(physical_id) for physical_id, chip in cluster.driver.chips.items()}
    env = {"ASCEND_VISIBLE_DEVICES": ",".join(physical_ids[device["UUID"]] for device in devices)}
    if "temp" in devices[0]:
        env["ASCEND_VNPU_SPECS"] = devices[0]["temp"]
    served = {"hami.io/bind-phase": "success", f"hami.io/{COMMON_WORD}-devices-to-allocate": ";;"}
    cluster.api("PATCH", f"{PODS_PATH}/{name}", {"metadata": {"annotations": served}})
    cluster.annotate_node({LOCK: None})
    return env


def start_go_plugin(cluster: Cluster) -> GoPlugin:
    """On a real cluster with 910B3 chips. Returns once the kubelet and the scheduler have them."""
    uuids = [cluster.driver.uuid(physical_id) for physical_id in cluster.driver.chips]
    plugin = GoPlugin(DEVICE_PLUGINS, uuids, partial(serve_locked_pod, cluster))
    report = [{"id": uuid, "index": index, **REPORTED} for index, uuid in enumerate(uuids)]
    cluster.annotate_node({f"hami.io/node-register-{COMMON_WORD}": json.dumps(report)})
    until(lambda: cluster.allocatable(COMMON_WORD) == DEVICES_PER_CHIP * len(uuids), every=0.1)
    return plugin
