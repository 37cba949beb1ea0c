"""The kubelet's checkpoint: its own record of which container got which devices."""

from __future__ import annotations

import base64
import json
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deviceplugin_pb2 as pb
from testbed.standins.scheduler import Json

NO_NUMA_NODE = "-1"
GATE_MOUNT = "/.ascend-gate"


@dataclass(frozen=True)
class Entry:
    pod_uid: str
    container: str
    resource: str
    device_ids: Sequence[str]
    reply: bytes  # a serialized ContainerAllocateResponse

    def decode_reply(self) -> Any:
        return pb.ContainerAllocateResponse.FromString(self.reply)

    def find_gate(self) -> Path | None:
        """On the host. The mount's source is `open` in it, so no container can start while it is a regular file."""
        sources = (mount.host_path for mount in self.decode_reply().mounts if mount.container_path == GATE_MOUNT)
        return next((Path(source).parent for source in sources), None)


class Checkpoint:
    """Owns the entries and their file. As in the kubelet, the file lags behind until the next write."""

    def __init__(self, path: Path, *, by_numa_node: bool) -> None:
        self.path = path
        self.entries: list[Entry] = []
        self.odd_entries: list[object] = []  # written as they are, before the others
        self.registered: dict[str, list[str]] = {}  # the healthy device IDs of each resource
        self._by_numa_node = by_numa_node
        self._lock = threading.RLock()

    def add(self, entry: Entry) -> None:
        with self._lock:
            self.entries = [*self.entries, entry]
            self.write()

    def keep_only(self, pod_uids: Collection[str]) -> None:
        with self._lock:
            self.entries = [entry for entry in self.entries if entry.pod_uid in pod_uids]

    def device_ids(self, pod_uid: str) -> dict[str, list[str]]:
        """Of each of the pod's containers that was served."""
        return {entry.container: list(entry.device_ids) for entry in self.entries if entry.pod_uid == pod_uid}

    def find_gate(self, pod_uid: str, container: str) -> Path | None:
        entries = (entry for entry in self.entries if (entry.pod_uid, entry.container) == (pod_uid, container))
        return next((entry.find_gate() for entry in entries), None)

    def lose(self) -> None:
        with self._lock:
            self.entries = []
            self.path.unlink(missing_ok=True)

    def write(self) -> None:
        with self._lock:
            entries = [*self.odd_entries, *(self._format(entry) for entry in self.entries)]
            scratch = self.path.with_name(".checkpoint")
            data = {"PodDeviceEntries": entries or None, "RegisteredDevices": self.registered}
            scratch.write_text(json.dumps({"Data": data, "Checksum": 1}))
            scratch.rename(self.path)

    def _format(self, entry: Entry) -> Json:
        device_ids = list(entry.device_ids)
        return {
            "PodUID": entry.pod_uid,
            "ContainerName": entry.container,
            "ResourceName": entry.resource,
            "DeviceIDs": {NO_NUMA_NODE: device_ids} if self._by_numa_node else device_ids,
            "AllocResp": base64.b64encode(entry.reply).decode(),
        }
