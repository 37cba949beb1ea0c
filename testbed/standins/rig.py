"""One simulated node: the driver, the two stand-ins, and the real daemon between them."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from testbed.standins.apiserver import ApiServer, format_kubeconfig
from testbed.standins.driver import PRESETS, PROJECT, Driver
from testbed.standins.kubelet import NEWEST_VERSION, SANDBOX_SECONDS, AdmissionError, Kubelet, StartError
from testbed.standins.process import MODULE, Process, run, until
from testbed.standins.scheduler import LOCK, Ask, Json, format_lock, format_time, make_pod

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


def format_container_statuses(pod: Json, error: StartError | None = None) -> Json:
    """Containers start in order, up to the one that has the error."""
    statuses: Json = {}
    is_reached = True
    for kind, field in (("initContainers", "initContainerStatuses"), ("containers", "containerStatuses")):
        for container in pod["spec"].get(kind, []):
            state: Json = {"running": {}}
            if not is_reached:
                state = {"waiting": {"reason": "ContainerCreating"}}
            elif error and error.container == container["name"]:
                state = {"waiting": {"reason": "CreateContainerError", "message": str(error)}}
                is_reached = False
            elif kind == "initContainers" and container.get("restartPolicy") != "Always":
                state = {"terminated": {"exitCode": 0, "reason": "Completed"}}
            statuses.setdefault(field, []).append({"name": container["name"], "state": state, "restartCount": 0})
    return statuses


class Rig:
    """Owns a temporary directory and everything that runs in it."""

    def __init__(
        self,
        chips: Iterable[Mapping[str, Any]] = PRESETS["910B"],
        *,
        pod_resources: bool = True,
        kubelet_version: str = NEWEST_VERSION,
    ) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="npu-", dir="/tmp"))  # a socket's path must be short
        self.host = self.directory / "host"
        self.driver = Driver(self.host, self.directory / "dcmi", chips)
        self.ask = self.driver.ask
        self.api = ApiServer(NODE, kubelet_version)
        self.kubelet = Kubelet(self.directory / "kubelet", pod_resources=pod_resources, version=kubelet_version)
        self.standalone = False  # the mode of the last launch
        self.config_file = Path(shutil.copy(PROJECT / "config.yaml", self.directory))
        self.node_config_file = self.directory / "node-config.yaml"
        self.node_config_file.write_text("nodes: []")
        self.assets = self.directory / "assets"
        self.kubeconfig = self.directory / "kubeconfig"
        self.kubeconfig.write_text(format_kubeconfig(self.api.url, self.api.authority, {"token": self.api.token}))
        self.command: Sequence[str] = MODULE
        self.may_fork = False  # for a command of the form `python -c`: see forking.py
        self.environment = {
            **self.driver.environment,
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(PROJECT),
            "HOME": str(self.directory),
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
        # A daemon's child, or a stand-in's thread, may still be writing. After the rename, its paths lead nowhere.
        shutil.rmtree(self.directory.rename(f"{self.directory}.ended"))

    def spawn(self, *arguments: str) -> Process:
        """Run the program with just these arguments."""
        log_file = self.directory / f"log-{len(self.processes)}"
        fork = self.may_fork and list(self.command[:2]) == [sys.executable, "-c"]
        self.processes.append(Process([*self.command, *arguments], log_file, self.environment, fork=fork))
        return self.processes[-1]

    def set_constants(self, **constants: float | str) -> None:
        """Run the daemon with other values of its module's constants, to shorten a long timer. Strings need repr()."""
        lines = ["import ascend_device_plugin as plugin"]
        for name, value in constants.items():
            lines += [f"plugin.{name}", f"plugin.{name} = {value}"]  # the first fails if there is no such constant
        self.command = [sys.executable, "-c", "\n".join([*lines, "plugin.run()"])]

    def launch_plugin(self, *flags: str) -> Process:
        """Run the program on this node. Later flags win."""
        self.standalone = "--standalone" in flags
        files = [f"--node_config_file={self.node_config_file}"]
        if not self.standalone:
            files.append(f"--config_file={self.config_file}")
        roots = [f"--kubelet_root={self.kubelet.directory.parent}", f"--host_root={self.host}"]
        return self.spawn(*files, *roots, "--metrics_address=off", *flags)

    def start_plugin(self, *flags: str) -> Process:
        """Launch the daemon, and wait until the kubelet and, unless it is standalone, the scheduler have its chips."""
        registrations = len(self.kubelet.registrations)
        self.plugin = self.launch_plugin(*flags)
        self.wait_for_registration(registrations + 1)
        if not self.standalone:
            until(self.report)
        return self.plugin

    def wait_for_registration(self, number: int) -> None:
        until(lambda: len(self.kubelet.registrations) >= number and self.kubelet.is_settled())

    def restart_kubelet(self) -> None:
        """Restart it, and wait until the daemon has registered again."""
        registrations = len(self.kubelet.registrations)
        self.kubelet.restart()
        self.wait_for_registration(registrations + 1)

    def start_with_metrics(self, *flags: str) -> Process:
        return self.start_plugin(f"--metrics_address={self.metrics_address}", *flags)

    def scrape(self, name: str, **labels: object) -> list[float]:
        """The values of the series that have this name and these labels."""
        series = re.findall(rf"^{name}({{.*}})? (\S+)$", fetch(f"http://{self.metrics_address}/metrics")[1], re.M)
        wanted = {f'{key}="{value}"' for key, value in labels.items()}
        return [float(value) for pairs, value in series if wanted <= set(re.findall(r'\w+="[^"]*"', pairs))]

    def configure_node(self, **settings: object) -> None:
        scratch = self.directory / "node-config.new"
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

        def delete_endpoint() -> None:
            (self.kubelet.directory / self.kubelet.registrations[-1].endpoint).unlink()

        def delete_well_known_socket() -> None:
            (self.kubelet.directory / self.kubelet.registrations[-1].endpoint.split("-", 2)[2]).unlink()

        return [self.kubelet.restart, self.kubelet.hang_up, delete_endpoint, delete_well_known_socket]

    def list_plugin_sockets(self) -> list[str]:
        names = (path.name for path in self.kubelet.directory.iterdir() if path.is_socket())
        return sorted(name for name in names if name != "kubelet.sock")

    def check_out(self, commit: str) -> Sequence[str]:
        """The command that runs the daemon of an earlier commit."""
        source = run(
            "git", "-c", f"safe.directory={PROJECT}", "-C", PROJECT, "show", f"{commit}:ascend_device_plugin.py"
        )
        script = self.directory / f"{commit}.py"
        script.write_text(source)
        return [sys.executable, str(script)]

    def node_annotations(self) -> dict[str, str]:
        return self.api.node_annotations()

    def annotate_node(self, annotations: Json) -> None:
        self.api.annotate_node(annotations)

    def events(self, reason: str) -> list[str]:
        return self.api.events(reason)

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

    def pod(self, name: str) -> Json:
        """As the API server has it; empty if there is none."""
        return self.api.objects.get(self.api.pod_path(name), {})

    def update_pod(self, name: str, patch: Json) -> Json:
        return self.api.update(self.api.pod_path(name), patch)

    def make_pod(self, name: str, *asks: Ask, assigned: bool = True, **options: Any) -> Json:
        """In standalone mode no pod is assigned, and only the number of chips in each ask counts."""
        common_word = self.kubelet.resource.partition("/")[2] if self.standalone else self.report()[0]["type"]
        return make_pod(name, NODE, common_word, asks, assigned=assigned and not self.standalone, **options)

    def bind(self, pod: Json, *, lock: bool = True) -> Json:
        if lock and not self.standalone:
            self.annotate_node({LOCK: format_lock(pod["metadata"]["name"])})
        return self.api.create_pod(pod)

    def assign(self, name: str, *asks: Ask, lock: bool = True, **options: Any) -> Json:
        """Do the scheduler's part."""
        return self.bind(self.make_pod(name, *asks, **options), lock=lock)

    def admit(self, pod: Json) -> dict[str, Any]:
        """Do the kubelet's part. Returns each container's reply."""
        try:
            replies = self.kubelet.admit(pod)
        except AdmissionError as error:
            self.set_status(pod, phase="Failed", reason="UnexpectedAdmissionError", message=str(error))
            raise
        self.start_pod(pod)
        return replies

    def start_pod(self, pod: Json, seconds: float = SANDBOX_SECONDS) -> None:
        """One try at starting an admitted pod, whose gates have `seconds` to open. Its status tells how that went."""
        try:
            self.kubelet.start_containers(pod, seconds)
        except StartError as error:
            self.set_status(pod, **format_container_statuses(pod, error))
            raise
        self.set_status(pod, phase="Running", **format_container_statuses(pod))

    def set_status(self, pod: Json, **status: object) -> None:
        """As the kubelet does: its first status has a start time, and none reaches a namesake."""
        name = pod["metadata"]["name"]
        if self.pod(name).get("metadata", {}).get("uid") == pod["metadata"]["uid"]:
            self.update_pod(name, {"status": {"startTime": format_time(), **status}})

    def run_pod(self, name: str, *asks: Ask, **options: Any) -> list[dict[str, str]]:
        """Assign and admit a pod. Returns each NPU container's env once the lock is gone."""
        replies = self.admit(self.assign(name, *asks, **options))
        until(lambda: not self.lock(), every=0.002)
        return [dict(reply.envs) for reply in replies.values()]

    def finish_pod(self, name: str, phase: str = "Succeeded") -> None:
        pod = self.pod(name)
        self.kubelet.end_pod(pod)
        state = {"terminated": {"exitCode": int(phase == "Failed")}}
        ended = [{"name": c["name"], "state": state, "restartCount": 0} for c in pod["spec"]["containers"]]
        self.set_status(pod, phase=phase, containerStatuses=ended)

    def delete_pod(self, name: str) -> None:
        """Delete it, and let the kubelet handle that. After api.delete_pod alone, the kubelet still lists it."""
        self.kubelet.remove_pod(self.pod(name))
        self.api.delete_pod(name)
