"""One simulated node: the driver, the two stand-ins, and the real daemon between them."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import socket
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from testbed.apiserver import ApiServer, format_kubeconfig
from testbed.driver import PRESETS, PROJECT, Driver
from testbed.kubelet import AdmissionError, Kubelet
from testbed.process import MODULE, Process, until
from testbed.scheduler import LOCK, Ask, Json, format_lock, make_pod

NODE = "npu-node-a"


def fetch(url: str) -> tuple[int, str]:
    """The status and body of a local page; 0 if nothing listens."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def parse_register(annotations: Mapping[str, str]) -> list[Json]:
    """What the scheduler reads off the node."""
    return next((json.loads(text) for key, text in annotations.items() if "/node-register-" in key), [])


class Rig:
    """Owns a temporary folder and everything that runs in it."""

    def __init__(self, chips: Iterable[Mapping[str, Any]] = PRESETS["910B"], *, pod_resources: bool = True) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="npu-", dir="/tmp"))  # a socket's path must be short
        self.host = self.folder / "host"
        self.driver = Driver(self.host, self.folder / "dcmi", chips)
        self.ask = self.driver.ask
        self.api, self.kubelet = ApiServer(NODE), Kubelet(self.folder / "kubelet", pod_resources=pod_resources)
        self.config_file = Path(shutil.copy(PROJECT / "config.yaml", self.folder))
        self.node_config_file, self.assets = self.folder / "node-config.yaml", self.folder / "assets"
        self.kubeconfig = self.folder / "kubeconfig"
        self.kubeconfig.write_text(format_kubeconfig(self.api.url, self.api.authority, {"token": self.api.token}))
        self.command: Sequence[str] = MODULE
        self.environment = {
            **self.driver.environment,
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(PROJECT),
            "HOME": str(self.folder),
            "KUBECONFIG": str(self.kubeconfig),
            "NODE_NAME": NODE,
            "HAMI_VNPU_ASSETS_PATH": str(self.assets),
        }
        self.processes: list[Process] = []
        self._reservation = socket.socket()  # bound but not listening: the daemon can have its port, others cannot
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.metrics_endpoint = self._reservation.getsockname()
        self.metrics_address = "{}:{}".format(*self.metrics_endpoint)
        self.kubelet.start()

    def __enter__(self) -> Rig:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.stop(signal.SIGKILL)
        self.kubelet.stop()
        self.api.stop()
        self._reservation.close()
        shutil.rmtree(self.folder)

    def spawn(self, *arguments: str) -> Process:
        """Run the program with just these arguments."""
        log_file = self.folder / f"log-{len(self.processes)}"
        self.processes.append(Process([*self.command, *arguments], log_file, self.environment))
        return self.processes[-1]

    def launch_plugin(self, *flags: str) -> Process:
        """Run the program on this node. Later flags win."""
        files = [f"--config_file={self.config_file}", f"--node_config_file={self.node_config_file}"]
        roots = [f"--kubelet_root={self.kubelet.folder.parent}", f"--host_root={self.host}"]
        return self.spawn(*files, *roots, "--metrics_address=off", *flags)

    def start_plugin(self, *flags: str) -> Process:
        """Launch the daemon, and wait until kubelet and scheduler have its chips."""
        registrations = len(self.kubelet.registrations)
        self.plugin = self.launch_plugin(*flags)
        until(lambda: len(self.kubelet.registrations) > registrations and self.kubelet.devices and self.report())
        return self.plugin

    def start_with_metrics(self, *flags: str) -> Process:
        return self.start_plugin(f"--metrics_address={self.metrics_address}", *flags)

    def scrape(self, name: str, **labels: object) -> list[float]:
        """The values of the series that have this name and these labels."""
        series = re.findall(rf"^{name}({{.*}})? (\S+)$", fetch(f"http://{self.metrics_address}/metrics")[1], re.M)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return [float(value) for pairs, value in series if set(wanted) <= set(pairs.strip("{}").split(","))]

    def configure_node(self, **settings: object) -> None:
        scratch = self.folder / "node-config.new"
        entry = {"name": NODE, **{key.replace("_", "-"): value for key, value in settings.items()}}
        scratch.write_text(json.dumps({"nodes": [entry]}))
        scratch.rename(self.node_config_file)

    def enable_soft_slicing(self, **settings: object) -> None:
        """Any shared object of this machine will do for HAMi's library, since no container loads it here."""
        self.assets.mkdir(exist_ok=True)
        shutil.copy(next(self.host.rglob("libc_sec.so")), self.assets / "libvnpu.so")
        (self.assets / "ld.so.preload").write_text("/hami-vnpu-core/libvnpu.so\n")
        self.configure_node(hami_vnpu_core=True, **settings)

    def list_kubelet_mishaps(self) -> list[Callable[[], None]]:
        """After each of these the daemon must register again."""
        our_socket = self.kubelet.folder / self.kubelet.registrations[-1].endpoint
        hang_up_signal = partial(self.plugin.popen.send_signal, signal.SIGHUP)
        return [self.kubelet.restart, self.kubelet.hang_up, our_socket.unlink, hang_up_signal]

    def report(self) -> list[Json]:
        return parse_register(self.api.node_annotations())

    def offer(self, physical_id: int) -> tuple[set[str], bool | None, int | None]:
        """A chip's health for the kubelet, and its health and count for the scheduler."""
        uuid = self.driver.uuid(physical_id)
        entry = next((entry for entry in self.report() if entry["id"] == uuid), {})
        health = {health for device, health in self.kubelet.devices.items() if device.startswith(uuid)}
        return health, entry.get("health"), entry.get("count")

    def lock(self) -> str | None:
        return self.api.node_annotations().get(LOCK)

    def assign(self, name: str, *asks: Ask, lock: bool = True, assigned: bool = True) -> Json:
        """Do the scheduler's part."""
        if lock:
            self.api.annotate_node({LOCK: format_lock(name)})
        return self.api.create_pod(make_pod(name, NODE, self.report()[0]["type"], asks, assigned=assigned))

    def admit(self, pod: Json) -> dict[str, Any]:
        """Do the kubelet's part. Returns each container's reply."""
        path = self.api.pod_path(pod["metadata"]["name"])
        try:
            replies = self.kubelet.admit(pod)
        except AdmissionError as error:
            status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": str(error)}
            self.api.update(path, {"status": status})
            raise
        running = [{"name": c["name"], "state": {"running": {}}, "restartCount": 0} for c in pod["spec"]["containers"]]
        self.api.update(path, {"status": {"phase": "Running", "containerStatuses": running}})
        return replies

    def run_pod(self, name: str, *asks: Ask) -> list[dict[str, str]]:
        """Book and admit a pod. Returns each container's env once the lock is gone."""
        replies = self.admit(self.assign(name, *asks))
        until(lambda: not self.lock(), every=0.002)
        return [dict(reply.envs) for reply in replies.values()]

    def delete_pod(self, name: str) -> None:
        self.api.delete_pod(name)
        self.kubelet.held.pop(("default", name), None)
