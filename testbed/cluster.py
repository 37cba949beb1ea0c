"""A real one-node Kubernetes: etcd, API server, controller manager, scheduler, containerd and kubelet.

It runs only inside sandbox.sh. The NPUs are still simulated, and this module plays HAMi's scheduler.
"""

from __future__ import annotations

import http.client
import json
import os
import select
import signal
import ssl
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import trustme

import deviceplugin_pb2 as pb
from testbed.apiserver import format_kubeconfig, inline_certificate
from testbed.driver import PROJECT, Driver
from testbed.images import Images
from testbed.process import SCRIPT, Process, run, until
from testbed.rig import NODE, parse_register
from testbed.scheduler import IMAGE, LOCK, Ask, Json, format_lock, make_pod

NODE_IP, SERVICE_IP = "10.250.0.1", "10.96.0.1"  # sandbox.sh puts both on lo
NODE_PATH, PODS_PATH = f"/api/v1/nodes/{NODE}", "/api/v1/namespaces/default/pods"
PLUGIN_USER = "system:serviceaccount:kube-system:hami-ascend"
CONTAINERD = """
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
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
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,  # if sandbox.sh missed a sysctl, stop instead of changing the host
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "nodeStatusUpdateFrequency": "1s",
    "syncFrequency": "3s",  # how soon a ConfigMap's edit reaches a pod
    "authorization": {"mode": "AlwaysAllow"},
}


class Client:
    """One kept connection to the API server, with nothing on top."""

    def __init__(self, tls: ssl.SSLContext, token: str = "") -> None:
        self._connection = http.client.HTTPSConnection(SERVICE_IP, context=tls, timeout=30)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._lock = threading.Lock()

    def __call__(self, method: str, path: str, body: object = None) -> Json:
        """The reply; empty if the server is down or the object is missing."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self._lock:
            if self._connection.sock and select.select([self._connection.sock], [], [], 0)[0]:
                self._connection.close()  # the server has closed its end
            try:
                content = None if body is None else json.dumps(body).encode()
                self._connection.request(method, path, content, {**self._headers, "Content-Type": kind})
                response = self._connection.getresponse()
                reply: Json = json.loads(response.read())
            except (OSError, http.client.HTTPException):
                self._connection.close()
                return {}
        if response.status >= 400 and method != "GET" and response.status != 404:
            raise RuntimeError(reply)
        return reply if response.status < 400 else {}


class Cluster:
    """Owns the cluster's processes and files. They all end with the sandbox."""

    def __init__(self) -> None:
        if "NPU_SANDBOX" not in os.environ:
            raise RuntimeError("a kubelet would change this host: use make e2e or make bench")
        self.folder = Path(os.environ["NPU_SANDBOX"], "cluster")
        (self.folder / "cni").mkdir(parents=True)
        self.authority, self.images = trustme.CA(), Images(self.folder / "images")
        self.driver = Driver(Path("/"), Path("/var/lib/kubelet/device-plugins/simulated-dcmi"), [])
        self.processes: dict[str, Process] = {}
        self._commands = self._configure()
        self.start("etcd", "containerd", "kube-apiserver")
        self.images.build_busybox(IMAGE)
        until(lambda: os.path.exists("/run/containerd/containerd.sock"))
        self.images.load(IMAGE)
        self.wait_for_api()
        self.start("kubelet", "kube-controller-manager", "kube-scheduler")
        until(lambda: self.node() and not self.node()["spec"].get("taints"), 120)
        until(lambda: self.api("GET", "/api/v1/namespaces/default/serviceaccounts/default"), 120)

    def _write(self, name: str, content: object) -> str:
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(self.folder / name)

    def _configure(self) -> dict[str, list[str]]:
        def write_pem(name: str, certificate: trustme.LeafCert) -> str:
            return self._write(name, certificate.private_key_and_cert_chain_pem.bytes().decode())

        admin = self.authority.issue_cert("admin", common_name="admin", organization_name="system:masters")
        node = self.authority.issue_cert(NODE, common_name=f"system:node:{NODE}", organization_name="system:nodes")
        ca, admin_pem = self._write("ca.pem", self.authority.cert_pem.bytes().decode()), write_pem("admin.pem", admin)
        server = write_pem("server.pem", self.authority.issue_cert(NODE_IP, SERVICE_IP))
        tls = ssl.create_default_context(cafile=ca)
        tls.load_cert_chain(admin_pem)
        self.api, self.kubeconfig = Client(tls), self.write_kubeconfig("admin", inline_certificate(admin))
        self._write("cni/10-pods.conf", NETWORK)
        rule = {"level": "Metadata", "users": [PLUGIN_USER], "omitStages": ["RequestReceived"]}
        audit = self._write("audit.json", {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]})
        kubelet = self._write("kubelet.json", {**KUBELET, "authentication": {"x509": {"clientCAFile": ca}}})
        controller = f"--kubeconfig={self.kubeconfig} --leader-elect=false --secure-port=0"
        commands = {
            "etcd": f"--data-dir={self.folder}/etcd --heartbeat-interval=20 --election-timeout=100",
            "containerd": "--config " + self._write("cd.toml", CONTAINERD.format(folder=self.folder, pause=IMAGE)),
            "kube-apiserver": f"""
                --etcd-servers=http://127.0.0.1:2379 --secure-port=443 --advertise-address={NODE_IP}
                --tls-cert-file={server} --tls-private-key-file={server} --client-ca-file={ca}
                --service-cluster-ip-range=10.96.0.0/24 --authorization-mode=Node,RBAC --allow-privileged
                --service-account-issuer=https://kubernetes.default.svc --service-account-key-file={server}
                --service-account-signing-key-file={server} --kubelet-preferred-address-types=InternalIP
                --kubelet-client-certificate={admin_pem} --kubelet-client-key={admin_pem}
                --audit-log-path={self.folder}/audit.log --audit-policy-file={audit}""",
            "kube-controller-manager": f"{controller} --root-ca-file={ca}",
            "kube-scheduler": controller,
            "kubelet": f"""--config={kubelet} --node-ip={NODE_IP}
                --kubeconfig={self.write_kubeconfig("node", inline_certificate(node))}""",
        }
        return {name: [name, *arguments.split()] for name, arguments in commands.items()}

    def write_kubeconfig(self, name: str, user: Json) -> str:
        return self._write(f"{name}.kubeconfig", format_kubeconfig(f"https://{SERVICE_IP}", self.authority, user))

    def start(self, *names: str) -> None:
        for name in names:
            self.processes[name] = Process(self._commands[name], self.folder / f"{name}.log")

    def stop(self, *names: str) -> None:
        for name in names:
            self.processes[name].stop(signal.SIGKILL)

    def wait_for_api(self) -> None:
        until(lambda: self.api("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node"), 120)
        until(lambda: self.api("GET", "/api/v1/namespaces/kube-system"), 120)

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return run(
            "kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/kube", *arguments, stdin=stdin
        )

    def create_plugin_token(self) -> str:
        path = "/api/v1/namespaces/kube-system/serviceaccounts/hami-ascend/token"
        return str(self.api("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"])

    def list_plugin_requests(self) -> list[Json]:
        return [json.loads(line) for line in (self.folder / "audit.log").read_text().splitlines()]

    def launch_plugin(self, *flags: str, command: Sequence[str] = SCRIPT, **environment: str) -> Process:
        """Run the daemon on the host with its service account's rights. It finds driver and node name by itself."""
        kubeconfig = self.write_kubeconfig("plugin", {"token": self.create_plugin_token()})
        name = f"plugin-{len(self.processes)}"
        self.processes[name] = Process(
            [*command, f"--config_file={PROJECT}/config.yaml", *flags],
            self.folder / f"{name}.log",
            {"KUBECONFIG": kubeconfig, "PATH": os.environ["PATH"], **environment},
        )
        return self.processes[name]

    def reset(self) -> None:
        """Remove the pods, the host's plugins, and what those wrote on the node."""
        self.delete_pods()
        for name in (name for name in self.processes if name.startswith("plugin-")):
            self.processes[name].stop()
        self.annotate_node({key: None for key in self.node_annotations() if key.startswith("hami")})
        until(lambda: not any(map(self.allocatable, ("Ascend910B3", "Ascend310P"))))

    def node(self) -> Json:
        return self.api("GET", NODE_PATH)

    def node_annotations(self) -> dict[str, str]:
        return dict(self.node().get("metadata", {}).get("annotations", {}))

    def annotate_node(self, annotations: Json) -> None:
        self.api("PATCH", NODE_PATH, {"metadata": {"annotations": annotations}})

    def allocatable(self, word: str) -> int:
        return int(self.node().get("status", {}).get("allocatable", {}).get(f"huawei.com/{word}", 0))

    def pod(self, name: str) -> Json:
        return self.api("GET", f"{PODS_PATH}/{name}")

    def list_device_ids(self) -> dict[str, list[str]]:
        """Of each pod that the kubelet has admitted."""
        with grpc.insecure_channel("unix:/var/lib/kubelet/pod-resources/kubelet.sock") as channel:
            call: Any = channel.unary_unary("/v1.PodResourcesLister/List", None, pb.ListPodResourcesResponse.FromString)
            pods = call(b"").pod_resources
        return {pod.name: [i for c in pod.containers for d in c.devices for i in d.device_ids] for pod in pods}

    def make_pod(self, name: str, *asks: Ask, **options: Any) -> Json:
        return make_pod(name, NODE, parse_register(self.node_annotations())[0]["type"], asks, **options)

    def assign(self, name: str, *asks: Ask) -> None:
        """As HAMi does: wait for the lock, take it, and bind."""
        until(lambda: LOCK not in self.node_annotations(), 60, every=0.005)
        pod = self.make_pod(name, *asks)
        self.annotate_node({LOCK: format_lock(name)})
        self.api("POST", PODS_PATH, pod)

    def wait_for_pod(self, name: str) -> Json:
        """The pod's status, once it is past Pending."""
        until(lambda: self.pod(name).get("status", {}).get("phase", "Pending") != "Pending", 120, every=0.1)
        return dict(self.pod(name)["status"])

    def read_env(self, name: str, container: str = "c0") -> dict[str, str]:
        """The NPU variables that a container printed."""
        status = self.wait_for_pod(name)
        if status["phase"] != "Running":
            raise RuntimeError(f"pod {name} does not run: {status}")
        lines = until(lambda: self.kubectl("logs", name, "-c", container)).splitlines()
        return dict(line.split("=", 1) for line in lines if line.startswith(("ASCEND_", "NPU_")))

    def delete_pods(self) -> None:
        """Delete the pods of the default namespace, and wait until the kubelet has let go of their devices."""
        self.api("DELETE", f"{PODS_PATH}?gracePeriodSeconds=1")
        until(lambda: self.api("GET", PODS_PATH).get("items") == [], 120, every=0.2)

    def kill_containers(self) -> None:
        """What a reboot does to them."""
        for task in run("ctr", "-n", "k8s.io", "tasks", "list", "-q").split():
            with suppress(RuntimeError):  # it may have ended with its sandbox
                run("ctr", "-n", "k8s.io", "tasks", "kill", "--signal=KILL", task)
        until(lambda: "RUNNING" not in run("ctr", "-n", "k8s.io", "tasks", "list"))
