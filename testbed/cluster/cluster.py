"""A real one-node Kubernetes: etcd, API server, controller manager, scheduler, containerd and kubelet.

It runs only inside sandbox.sh. The NPUs are still simulated, and this module plays HAMi's scheduler.
With RUNTIME=docker, Docker stands between the kubelet and containerd.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import select
import shutil
import signal
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import trustme

import deviceplugin_pb2 as pb
from testbed.cluster.images import DOCKER_HOST, Images
from testbed.standins.apiserver import format_kubeconfig, inline_certificate
from testbed.standins.driver import PROJECT, Driver
from testbed.standins.process import SCRIPT, Process, run, until
from testbed.standins.rig import NODE, fetch, parse_register
from testbed.standins.scheduler import IMAGE, LOCK, Ask, Json, format_lock, make_pod

# sandbox.sh puts both addresses on lo.
NODE_IP = "10.250.0.1"
SERVICE_IP = "10.96.0.1"
API_URL = f"https://{SERVICE_IP}"
NODE_PATH = f"/api/v1/nodes/{NODE}"
PODS_PATH = "/api/v1/namespaces/default/pods"
PLUGIN_USER = "system:serviceaccount:kube-system:hami-ascend"
TRIAL_USER = "system:serviceaccount:kube-system:ascend-device-plugin-trial"
METRICS_URL = "http://127.0.0.1:9395/metrics"
DEVICE_PLUGINS = Path("/var/lib/kubelet/device-plugins")
CHECKPOINT = DEVICE_PLUGINS / "kubelet_internal_checkpoint"
PLUGIN_STATE = DEVICE_PLUGINS / "ascend-device-plugin"
POD_RESOURCES_SOCKET = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
STATIC_POD_UID = "kubernetes.io/config.mirror"  # an annotation of its copy in the API server
PATIENCE_SECONDS = 120  # a loaded machine takes that long to start a component or a pod
CONTAINERD = """
version = 2
root = "{directory}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{directory}/cni" }}
"""
# What restrict_oom_score_adj does for containerd, on hosts where root may not lower a process's OOM score.
RUNC_FOR_DOCKER = """#!/bin/sh
for argument; do
    [ "$previous" != --bundle ] || sed -i 's/"oomScoreAdj":-[0-9]*/"oomScoreAdj":0/' "$argument/config.json"
    previous=$argument
done
exec runc "$@"
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,  # if sandbox.sh missed a sysctl, stop instead of changing the host
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "nodeStatusUpdateFrequency": "1s",
    "eventRecordQPS": 1000,  # at an old kubelet's default of 5, a gang's events arrive many seconds late
    "eventBurst": 1000,
    "syncFrequency": "3s",  # how soon a ConfigMap's edit reaches a pod
    "authorization": {"mode": "AlwaysAllow"},
}


def read_kubernetes_version() -> tuple[int, int]:
    """The major and minor version of the kubelet on the PATH."""
    major, minor = re.findall(r"\d+", run("kubelet", "--version"))[:2]
    return int(major), int(minor)


def read_runtime(version: tuple[int, int]) -> str:
    """The container runtime that the environment asks for."""
    runtime = os.environ.get("RUNTIME") or "containerd"
    if runtime not in ("containerd", "docker"):
        raise RuntimeError(f"RUNTIME must be containerd or docker, not {runtime}")
    if runtime == "docker" and version >= (1, 24):
        raise RuntimeError("only a kubelet up to 1.23 can use Docker: set K8S=1.23")
    return runtime


def adapt_manifest(text: str, version: tuple[int, int]) -> str:
    """Make the edits that the manifests' comments ask for on an old cluster."""
    if version < (1, 22):
        text = re.sub(r".*maxSurge.*\n", "", text)
    if version < (1, 20):
        text = text.replace("node.k8s.io/v1", "node.k8s.io/v1beta1")
    return text


@contextmanager
def paused(process: Process) -> Iterator[None]:
    """Calls to the process wait meanwhile, so that a test can set up what they will meet."""
    process.popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.popen.send_signal(signal.SIGCONT)


class Client:
    """One kept connection to the API server, with nothing on top."""

    def __init__(self, tls: ssl.SSLContext, token: str = "") -> None:
        self._connection = http.client.HTTPSConnection(SERVICE_IP, context=tls, timeout=30)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._lock = threading.Lock()

    def _request(self, method: str, path: str, body: object = None) -> tuple[int, bytes]:
        """The status and the body; 0 if the server is down."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        content = None if body is None else json.dumps(body).encode()
        with self._lock:
            if self._connection.sock and select.select([self._connection.sock], [], [], 0)[0]:
                self._connection.close()  # the server has closed its end
            try:
                self._connection.request(method, path, content, {**self._headers, "Content-Type": kind})
                response = self._connection.getresponse()
                return response.status, response.read()
            except (OSError, http.client.HTTPException):
                self._connection.close()
                return 0, b""

    def __call__(self, method: str, path: str, body: object = None) -> Json:
        """The reply; empty if the server is down or the object is missing."""
        status, reply = self._request(method, path, body)
        if 200 <= status < 300:
            return dict(json.loads(reply))
        if method == "GET" or status in (0, 404):
            return {}
        raise RuntimeError(reply.decode())

    def read_text(self, path: str) -> str:
        """The same for a reply that is not JSON."""
        status, reply = self._request("GET", path)
        return reply.decode() if status == 200 else ""


class Cluster:
    """Owns the cluster's processes and files. They all end with the sandbox."""

    def __init__(self) -> None:
        if "NPU_SANDBOX" not in os.environ:
            raise RuntimeError("a kubelet would change this host: use make e2e or make bench")
        self.directory = Path(os.environ["NPU_SANDBOX"], "cluster")
        (self.directory / "cni").mkdir(parents=True)
        self._static_pods = self.directory / "static-pods"
        self._static_pods.mkdir()
        self.version = read_kubernetes_version()
        self.runtime = read_runtime(self.version)
        self._containerd_namespace = "moby" if self.runtime == "docker" else "k8s.io"
        self.authority = trustme.CA()
        self.images = Images(self.directory / "images", self.runtime)
        self.driver = Driver(Path("/"), DEVICE_PLUGINS / "simulated-dcmi", [])
        self.ask = self.driver.ask
        self.processes: dict[str, Process] = {}
        self._commands = self._configure()
        self.start("etcd", "containerd", "kube-apiserver")
        self.images.build_busybox(IMAGE)
        until(lambda: os.path.exists(CONTAINERD_SOCKET), PATIENCE_SECONDS)
        if self.runtime == "docker":
            self.start("dockerd")
            until(lambda: "API listen on" in self.processes["dockerd"].log(), PATIENCE_SECONDS, every=0.1)
        self.images.load(IMAGE)
        self.wait_for_api()
        self.start("kubelet", "kube-controller-manager", "kube-scheduler")
        until(lambda: self.node() and not self.node()["spec"].get("taints"), PATIENCE_SECONDS, every=0.1)
        until(lambda: self.api("GET", "/api/v1/namespaces/default/serviceaccounts/default"), PATIENCE_SECONDS)

    # --- The components ---

    def _write(self, name: str, content: object) -> str:
        path = self.directory / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    def _write_pem(self, name: str, certificate: trustme.LeafCert) -> str:
        return self._write(name, certificate.private_key_and_cert_chain_pem.bytes().decode())

    def _configure(self) -> dict[str, list[str]]:
        """Write the components' files. Returns their command lines."""
        admin = self.authority.issue_cert("admin", common_name="admin", organization_name="system:masters")
        admin_pem = self._write_pem("admin.pem", admin)
        server = self._write_pem("server.pem", self.authority.issue_cert(NODE_IP, SERVICE_IP))
        ca = self._write("ca.pem", self.authority.cert_pem.bytes().decode())
        tls = ssl.create_default_context(cafile=ca)
        tls.load_cert_chain(admin_pem)
        self.api = Client(tls)
        self.kubeconfig = self.write_kubeconfig("admin", inline_certificate(admin))
        self._write("cni/10-pods.conf", NETWORK)
        containerd = self._write("containerd.toml", CONTAINERD.format(directory=self.directory, pause=IMAGE))
        rule = {"level": "Metadata", "users": [PLUGIN_USER, TRIAL_USER], "omitStages": ["RequestReceived"]}
        audit = self._write("audit.json", {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]})
        controller = f"--kubeconfig={self.kubeconfig} --leader-elect=false --secure-port=0"
        commands = {
            "etcd": f"--data-dir={self.directory}/etcd --heartbeat-interval=20 --election-timeout=100",
            "containerd": f"--config={containerd}",
            "dockerd": self._configure_docker(),
            "kube-apiserver": f"""
                --etcd-servers=http://127.0.0.1:2379 --secure-port=443 --advertise-address={NODE_IP}
                --tls-cert-file={server} --tls-private-key-file={server} --client-ca-file={ca}
                --service-cluster-ip-range=10.96.0.0/24 --authorization-mode=Node,RBAC --allow-privileged
                --service-account-issuer=https://kubernetes.default.svc --service-account-key-file={server}
                --service-account-signing-key-file={server} --kubelet-preferred-address-types=InternalIP
                --kubelet-client-certificate={admin_pem} --kubelet-client-key={admin_pem}
                --audit-log-path={self.directory}/audit.log --audit-policy-file={audit}""",
            "kube-controller-manager": f"{controller} --root-ca-file={ca} --service-account-private-key-file={server}",
            "kube-scheduler": controller,
            "kubelet": self._configure_kubelet(ca),
        }
        return {name: [name, *arguments.split()] for name, arguments in commands.items()}

    def _configure_docker(self) -> str:
        runc = self._write("runc-for-docker", RUNC_FOR_DOCKER)
        os.chmod(runc, 0o755)
        return f"""
            --config-file={self._write("docker.json", {})} --host={DOCKER_HOST}
            --containerd={CONTAINERD_SOCKET} --data-root={self.directory}/docker --storage-driver=overlay2
            --bridge=none --iptables=false --ip-masq=false --oom-score-adjust=0
            --exec-opt=native.cgroupdriver=cgroupfs --add-runtime=wrapped={runc} --default-runtime=wrapped"""

    def _configure_kubelet(self, ca: str) -> str:
        config: Json = {**KUBELET, "authentication": {"x509": {"clientCAFile": ca}}}
        config["staticPodPath"] = str(self._static_pods)
        node = self.authority.issue_cert(NODE, common_name=f"system:node:{NODE}", organization_name="system:nodes")
        flags = f"--node-ip={NODE_IP} --kubeconfig={self.write_kubeconfig('node', inline_certificate(node))}"
        if self.runtime == "docker":
            flags += f" --network-plugin=cni --cni-bin-dir=/usr/lib/cni --cni-conf-dir={self.directory}/cni"
            flags += f" --pod-infra-container-image={IMAGE} --docker-endpoint={DOCKER_HOST}"
        elif self.version < (1, 27):
            flags += f" --container-runtime=remote --container-runtime-endpoint=unix://{CONTAINERD_SOCKET}"
        else:
            config["containerRuntimeEndpoint"] = f"unix://{CONTAINERD_SOCKET}"
        if self.version < (1, 20):
            # This is also its time limit for a heartbeat. On a busy machine, one that has missed 1 s never recovers.
            config["nodeStatusUpdateFrequency"] = "4s"
        if self.version >= (1, 31):
            config["failCgroupV1"] = False
        return f"{flags} --config={self._write('kubelet.json', config)}"

    def write_kubeconfig(self, name: str, user: Json, server: str = API_URL) -> str:
        return self._write(f"{name}.kubeconfig", format_kubeconfig(server, self.authority, user))

    def start(self, *names: str, flags: Sequence[str] = ()) -> None:
        for name in names:
            self.processes[name] = Process([*self._commands[name], *flags], self.directory / f"{name}.log")

    def stop(self, *names: str) -> None:
        for name in names:
            self.processes[name].stop(signal.SIGKILL)

    def restart_kubelet(self, *flags: str) -> None:
        """The flags last until the next restart. This does not wait for the new kubelet."""
        self.stop("kubelet")
        self.start("kubelet", flags=flags)

    def wait_for_api(self) -> None:
        role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node"
        until(lambda: self.api("GET", role), PATIENCE_SECONDS, every=0.1)
        until(lambda: self.api("GET", "/api/v1/namespaces/kube-system"), PATIENCE_SECONDS)
        until(self._is_api_healthy, PATIENCE_SECONDS, every=0.2)  # the controller manager waits only 10 s for that

    def _is_api_healthy(self) -> bool:
        try:
            return self.kubectl("get", "--raw", "/healthz") == "ok"
        except RuntimeError:
            return False

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        options = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory}/kube"]
        return run("kubectl", *options, *arguments, stdin=stdin)

    def apply_manifest(self, path: Path) -> str:
        return self.kubectl("apply", "-f", "-", stdin=adapt_manifest(path.read_text(), self.version))

    def helm(self, *arguments: str | Path, stdin: str = "") -> str:
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.directory), "KUBECONFIG": self.kubeconfig}
        return run("helm", *arguments, stdin=stdin, env=environment)

    def reset(self) -> None:
        """Remove the pods, the host's plugins and what those wrote on the node, and leave the usual kubelet running."""
        for path in self._static_pods.iterdir():
            path.unlink()
        self.api("DELETE", f"{PODS_PATH}?gracePeriodSeconds=0")  # an old kubelet takes 10 s over a graceful one
        kubelet = self.processes["kubelet"].popen
        if kubelet.poll() is not None or kubelet.args != self._commands["kubelet"]:
            self.restart_kubelet()
        until(lambda: not self.list_device_ids(), PATIENCE_SECONDS, every=0.1)
        for name, process in self.processes.items():
            if name.startswith("plugin-"):
                process.stop()
        shutil.rmtree(PLUGIN_STATE, ignore_errors=True)
        ours = [key for key in self.node_annotations() if key.startswith(("hami", "ascend-device-plugin/"))]
        self.annotate_node(dict.fromkeys(ours))
        self.api("DELETE", "/api/v1/namespaces/default/events")
        try:
            until(lambda: not self._count_npus(), 15, every=0.1)
        except TimeoutError:  # a kubelet misses the exit of a plugin that registered just as another one left
            self.restart_kubelet()
            until(lambda: not self._count_npus(), PATIENCE_SECONDS, every=0.1)

    # --- The plugin ---

    def create_plugin_token(self) -> str:
        path = "/api/v1/namespaces/kube-system/serviceaccounts/hami-ascend/token"
        return str(self.api("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"])

    def list_plugin_requests(self) -> list[Json]:
        return [json.loads(line) for line in (self.directory / "audit.log").read_text().splitlines()]

    def write_plugin_kubeconfig(self, server: str = API_URL) -> str:
        return self.write_kubeconfig(f"plugin-{len(self.processes)}", {"token": self.create_plugin_token()}, server)

    def launch_plugin(self, *flags: str, command: Sequence[str] = SCRIPT, **environment: str) -> Process:
        """Run the daemon on the host with its service account's permissions. It finds driver and node name itself."""
        name = f"plugin-{len(self.processes)}"
        if "KUBECONFIG" not in environment:
            environment["KUBECONFIG"] = self.write_plugin_kubeconfig()
        config = [] if "--standalone" in flags else [f"--config_file={PROJECT}/config.yaml"]
        self.processes[name] = Process(
            [*command, *config, *flags],
            self.directory / f"{name}.log",
            {"PATH": os.environ["PATH"], **environment},
        )
        return self.processes[name]

    def start_plugin(self, *flags: str, command: Sequence[str] = SCRIPT, **environment: str) -> Process:
        """Launch the daemon, and wait until the kubelet has its chips, and the scheduler too unless there is none."""
        self.plugin = self.launch_plugin(*flags, command=command, **environment)
        until(lambda: "registered" in self.plugin.log(), PATIENCE_SECONDS)
        until(self._count_npus, PATIENCE_SECONDS, every=0.1)
        if "--standalone" not in flags:
            until(self.report, PATIENCE_SECONDS)
        return self.plugin

    def scrape(self, name: str, **labels: object) -> list[float]:
        """The values of the series that have this name and these labels."""
        series = re.findall(rf"^{name}({{.*}})? (\S+)$", fetch(METRICS_URL)[1], re.MULTILINE)
        wanted = {f'{key}="{value}"' for key, value in labels.items()}
        return [float(value) for pairs, value in series if wanted <= set(pairs.strip("{}").split(","))]

    # --- The node ---

    def node(self) -> Json:
        return self.api("GET", NODE_PATH)

    def node_annotations(self) -> dict[str, str]:
        return dict(self.node().get("metadata", {}).get("annotations", {}))

    def annotate_node(self, annotations: Json) -> None:
        self.api("PATCH", NODE_PATH, {"metadata": {"annotations": annotations}})

    def lock(self) -> str | None:
        return self.node_annotations().get(LOCK)

    def report(self) -> list[Json]:
        return parse_register(self.node_annotations())

    def events(self, reason: str, about: str = "") -> list[str]:
        """The messages of the events that have this reason, on any object or on the pod with that name."""
        selector = f"reason={reason},involvedObject.name={about}" if about else f"reason={reason}"
        metadata = self.pod(about).get("metadata") if about else None
        if metadata:  # the events of an earlier pod with this name can arrive after the test that it belonged to
            uid = metadata.get("annotations", {}).get(STATIC_POD_UID, metadata["uid"])
            selector += f",involvedObject.uid={uid}"
        found = self.api("GET", f"/api/v1/events?fieldSelector={selector}")
        return [event["message"] for event in found.get("items", [])]

    def _read_allocatable(self) -> dict[str, int]:
        """The node's free and used NPU devices, by the last part of their resource's name."""
        allocatable = self.node().get("status", {}).get("allocatable", {})
        ours = [name for name in allocatable if name.startswith("huawei.com/")]
        return {name.removeprefix("huawei.com/"): int(allocatable[name]) for name in ours}

    def _count_npus(self) -> int:
        return sum(self._read_allocatable().values())

    def allocatable(self, common_word: str) -> int:
        return self._read_allocatable().get(common_word, 0)

    # --- Pods ---

    def pod(self, name: str) -> Json:
        return self.api("GET", f"{PODS_PATH}/{name}")

    def list_device_ids(self) -> dict[str, list[str]]:
        """Of each pod of the default namespace that the kubelet has admitted or is admitting. Waits for a kubelet."""
        api = "v1" if self.version >= (1, 20) else "v1alpha1"
        with grpc.insecure_channel(f"unix:{POD_RESOURCES_SOCKET}", [("grpc.max_reconnect_backoff_ms", 200)]) as channel:
            call: Any = channel.unary_unary(f"/{api}.PodResourcesLister/List")
            reply = pb.ListPodResourcesResponse.FromString(call(b"", timeout=PATIENCE_SECONDS, wait_for_ready=True))
        pods = [pod for pod in reply.pod_resources if pod.namespace == "default"]
        device_ids: dict[str, list[str]] = {pod.name: [] for pod in pods}
        for pod in pods:
            for container in pod.containers:
                for devices in container.devices:
                    device_ids[pod.name] += devices.device_ids
        return device_ids

    def _find_common_word(self) -> str:
        """From the scheduler's report. A standalone plugin writes none, so then from what the kubelet offers."""
        if report := self.report():
            return str(report[0]["type"])
        allocatable = self._read_allocatable()
        return max(allocatable, key=allocatable.__getitem__)

    def make_pod(self, name: str, *asks: Ask, assigned: bool = True) -> Json:
        pod = make_pod(name, NODE, self._find_common_word(), asks, assigned=assigned)
        pod["spec"]["automountServiceAccountToken"] = False  # before 1.21 the pod would need the token's Secret
        return pod

    def create_pod(self, pod: Json, *, lock: bool = False) -> Json:
        """With `lock`, as HAMi does: wait for the node lock, take it, and bind."""
        if lock:
            until(lambda: not self.lock(), 60, every=0.005)
            self.annotate_node({LOCK: format_lock(pod["metadata"]["name"])})
        return self.api("POST", PODS_PATH, pod)

    def create_static_pod(self, pod: Json) -> str:
        """Returns the name that the kubelet gives it. The API server learns of it only if it is admitted."""
        name = pod["metadata"]["name"]
        Path(self._write("static-pod.json", pod)).rename(self._static_pods / f"{name}.json")
        return f"{name}-{NODE}"

    def assign(self, name: str, *asks: Ask, lock: bool = True, assigned: bool = True) -> Json:
        """Do the scheduler's part."""
        return self.create_pod(self.make_pod(name, *asks, assigned=assigned), lock=lock)

    def run_pod(self, name: str, *asks: Ask) -> list[dict[str, str]]:
        """Assign a pod and let it start. Returns each NPU container's env once the lock is gone."""
        self.assign(name, *asks)
        envs = [self.read_env(name, f"c{index}") for index, ask in enumerate(asks) if ask.uuids]
        until(lambda: not self.lock())
        return envs

    def phase(self, name: str) -> str:
        return str(self.pod(name).get("status", {}).get("phase", "Pending"))

    def wait_for_pod(self, name: str) -> Json:
        """The pod's status, once it is past Pending."""
        until(lambda: self.phase(name) != "Pending", PATIENCE_SECONDS, every=0.1)
        return dict(self.pod(name)["status"])

    def read_env(self, name: str, container: str = "c0") -> dict[str, str]:
        """The NPU variables of a container, whose pod must come to run."""
        status = self.wait_for_pod(name)
        if status["phase"] not in ("Running", "Succeeded"):
            raise RuntimeError(f"pod {name} does not run: {status}")
        return self.read_printed_env(name, container)

    def read_printed_env(self, name: str, container: str) -> dict[str, str]:
        path = f"{PODS_PATH}/{name}/log?container={container}"
        lines = until(lambda: self.api.read_text(path), PATIENCE_SECONDS, every=0.1).splitlines()
        return dict(line.split("=", 1) for line in lines if line.startswith(("ASCEND_", "NPU_")))

    def delete_pod(self, name: str) -> None:
        """Delete a pod, and wait until the kubelet has let go of its devices."""
        self.api("DELETE", f"{PODS_PATH}/{name}?gracePeriodSeconds=1")
        until(lambda: not self.pod(name), PATIENCE_SECONDS, every=0.1)

    def delete_pods(self) -> None:
        """The same for all pods of the default namespace."""
        self.api("DELETE", f"{PODS_PATH}?gracePeriodSeconds=1")
        until(lambda: self.api("GET", PODS_PATH).get("items") == [], PATIENCE_SECONDS, every=0.2)

    def container_status(self, name: str, container: str = "c0") -> Json:
        """Empty until the kubelet has reported on it."""
        statuses = self.pod(name).get("status", {}).get("containerStatuses", [])
        return next((status for status in statuses if status["name"] == container), {})

    def find_task(self, name: str, container: str = "c0") -> str:
        """containerd's name for a container, which outlives its pod in the API server."""
        return str(self.container_status(name, container)["containerID"]).removeprefix(f"{self.runtime}://")

    def _run_on_tasks(self, *arguments: str) -> str:
        return run("ctr", "-n", self._containerd_namespace, "tasks", *arguments)

    def is_task_running(self, task: str) -> bool:
        return bool(re.search(f"^{task} .* RUNNING", self._run_on_tasks("list"), re.MULTILINE))

    def kill_task(self, task: str) -> None:
        self._run_on_tasks("kill", "--signal=KILL", task)

    def kill_container(self, name: str, container: str) -> None:
        """As a crash would."""
        self.kill_task(self.find_task(name, container))

    def kill_containers(self) -> None:
        """What a reboot does to them."""
        for task in self._run_on_tasks("list", "-q").split():
            with suppress(RuntimeError):  # it may have ended with its sandbox
                self.kill_task(task)
        until(lambda: "RUNNING" not in self._run_on_tasks("list"))
