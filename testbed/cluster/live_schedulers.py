"""HAMi's or Volcano's real scheduler beside the test cluster. The user supplies the program."""

from __future__ import annotations

import base64
import json
import os
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path

import yaml

from testbed.cluster.cluster import PODS_PATH, SERVICE_IP, Cluster
from testbed.standins.driver import PROJECT
from testbed.standins.process import Process, until
from testbed.standins.scheduler import IMAGE, Json

START_SECONDS = 120
RESOURCE = "huawei.com/Ascend910B3"

HAMI_NAME = "hami-scheduler"
HAMI_ADDRESS = "127.0.0.1:9443"
HAMI_METRICS_ADDRESS = "127.0.0.1:9444"  # its default port is the plugin's
WEBHOOKS_PATH = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"

VOLCANO_CONFIGMAP = PROJECT / "examples/volcano-configmap.yaml"
VOLCANO_API = "scheduling.volcano.sh/v1beta1"
QUEUES_PATH = f"/apis/{VOLCANO_API}/queues"
POD_GROUPS_PATH = f"/apis/{VOLCANO_API}/namespaces/default/podgroups"
SERVICE_ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")  # private to the sandbox
DEVICESHARE_ARGUMENTS = {
    "deviceshare.AscendHAMiVNPUEnable": True,
    "deviceshare.KnownGeometriesCMNamespace": "kube-system",
    "deviceshare.KnownGeometriesCMName": "hami-scheduler-device",
}


def load_example_pod(file_name: str, name: str = "") -> Json:
    """A pod of examples/, with the one image that the test cluster has."""
    pod: Json = yaml.safe_load((PROJECT / "examples" / file_name).read_text())
    if name:
        pod["metadata"]["name"] = name
    for container in pod["spec"]["containers"]:
        container["image"] = IMAGE
    return pod


def make_open_resource_definition(api_version: str, kind: str, plural: str, scope: str) -> Json:
    """A custom resource that accepts any content."""
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class Workspace:
    """Owns one scheduler's files and processes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._processes: list[Process] = []

    def write_json(self, name: str, content: object) -> Path:
        path = self.directory / name
        path.write_text(json.dumps(content))
        return path

    def spawn(self, command: list[str], environment: Mapping[str, str]) -> None:
        log_file = self.directory / f"log-{len(self._processes)}"
        self._processes.append(Process(command, log_file, {"PATH": os.environ["PATH"], **environment}))

    def kill_processes(self) -> None:
        for process in self._processes:
            process.stop(signal.SIGKILL)

    def read_log_ends(self) -> str:
        return "\n".join(process.log()[-5000:] for process in self._processes)


class Hami:
    """HAMi's webhook and extender, and a kube-scheduler that calls them. Owns the webhook's registration."""

    def __init__(self, cluster: Cluster, program: str, directory: Path) -> None:
        self._cluster = cluster
        self._program = program
        self.workspace = Workspace(directory)

    def install(self) -> None:
        """Returns once the webhook acts. HAMi then takes up to 15 s to read the node's chips."""
        self._start_extender()
        self._start_kube_scheduler()
        self._register_webhook()
        until(lambda: self._find_scheduler_of_new_pod() == HAMI_NAME, START_SECONDS, every=0.2)

    def uninstall(self) -> None:
        self._cluster.api("DELETE", f"{WEBHOOKS_PATH}/{HAMI_NAME}")
        self.workspace.kill_processes()
        until(lambda: self._find_scheduler_of_new_pod() == "default-scheduler", every=0.2)

    def submit(self, pod: Json) -> None:
        self._cluster.api("POST", PODS_PATH, pod)

    def _start_extender(self) -> None:
        certificate = self.workspace.directory / "hami.pem"
        self._cluster.authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(str(certificate))
        command = [
            self._program,
            "--enable-ascend=true",
            f"--device-config-file={PROJECT}/config.yaml",
            f"--scheduler-name={HAMI_NAME}",
            f"--cert_file={certificate}",
            f"--key_file={certificate}",
            f"--http_bind={HAMI_ADDRESS}",
            f"--metrics-bind-address={HAMI_METRICS_ADDRESS}",
        ]
        self.workspace.spawn(command, {"KUBECONFIG": self._cluster.kubeconfig})

    def _start_kube_scheduler(self) -> None:
        resources = [RESOURCE, f"{RESOURCE}-memory", f"{RESOURCE}-core"]
        extender = {
            "urlPrefix": f"https://{HAMI_ADDRESS}",
            "enableHTTPS": True,
            "tlsConfig": {"caData": self._encode_authority()},
            "httpTimeout": "30s",
            "filterVerb": "filter",
            "bindVerb": "bind",
            "nodeCacheCapable": True,
            "managedResources": [{"name": name, "ignoredByScheduler": True} for name in resources],
        }
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": self._cluster.kubeconfig},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": HAMI_NAME}],
            "extenders": [extender],
        }
        config_file = self.workspace.write_json("kube-scheduler.json", config)
        self.workspace.spawn(["kube-scheduler", f"--config={config_file}", "--secure-port=0"], {})

    def _register_webhook(self) -> None:
        webhook = {
            "name": "pods.hami.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://{HAMI_ADDRESS}/webhook", "caBundle": self._encode_authority()},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        }
        self._cluster.api("POST", WEBHOOKS_PATH, {"metadata": {"name": HAMI_NAME}, "webhooks": [webhook]})

    def _encode_authority(self) -> str:
        return base64.b64encode(self._cluster.authority.cert_pem.bytes()).decode()

    def _find_scheduler_of_new_pod(self) -> str | None:
        """None while the webhook is registered but does not answer."""
        try:
            pod = self._cluster.api("POST", f"{PODS_PATH}?dryRun=All", load_example_pod("pod-whole-chip.yaml"))
        except RuntimeError:
            return None
        return str(pod["spec"]["schedulerName"])


class Volcano:
    """Volcano's scheduler, with this class in place of its controllers. Owns the objects that it needs."""

    def __init__(self, cluster: Cluster, program: str, directory: Path) -> None:
        self._cluster = cluster
        self._program = program
        self.workspace = Workspace(directory)
        self._objects = self.workspace.write_json("objects.json", self._list_objects())

    def install(self) -> None:
        """Returns once Volcano knows the chips, which the node must already offer."""
        self._cluster.kubectl("apply", "-f", self._objects, "-f", VOLCANO_CONFIGMAP)
        until(lambda: self._cluster.api("GET", QUEUES_PATH) and self._cluster.api("GET", POD_GROUPS_PATH))
        queue = {"metadata": {"name": "default"}, "spec": {"weight": 1}, "status": {"state": "Open"}}
        self._cluster.api("POST", QUEUES_PATH, {"apiVersion": VOLCANO_API, "kind": "Queue", **queue})
        self._write_service_account()
        self.start()
        self.wait_for_cycle()
        # Volcano reads its config in the first cycle, and a node's chips when the node next changes.
        self._cluster.annotate_node({"changed": "true"})
        self._cluster.annotate_node({"changed": None})
        self.wait_for_cycle()

    def uninstall(self) -> None:
        self.kill()
        shutil.rmtree(SERVICE_ACCOUNT_DIRECTORY, ignore_errors=True)
        self._cluster.kubectl("delete", "--ignore-not-found", "-f", self._objects, "-f", VOLCANO_CONFIGMAP)

    def start(self) -> None:
        plugins = [
            {"name": "gang"},
            {"name": "predicates"},
            {"name": "deviceshare", "arguments": DEVICESHARE_ARGUMENTS},
        ]
        config = {"actions": "enqueue, allocate, backfill", "tiers": [{"plugins": plugins}]}
        command = [
            self._program,
            f"--kubeconfig={self._cluster.kubeconfig}",
            f"--scheduler-conf={self.workspace.write_json('volcano.json', config)}",
            "--leader-elect=false",
            "--cache-dumper=false",
            "--listen-address=127.0.0.1:9445",
            "--healthz-address=127.0.0.1:9446",
        ]
        environment = {
            "KUBERNETES_SERVICE_HOST": SERVICE_IP,
            "KUBERNETES_SERVICE_PORT": "443",
            "DEBUG_SOCKET_DIR": "sockets",  # in its working directory, instead of the host's /tmp
        }
        self.workspace.spawn(command, environment)

    def kill(self) -> None:
        self.workspace.kill_processes()

    def submit(self, pod: Json) -> None:
        name = pod["metadata"]["name"]
        self._create_pod_group(name)
        pod["metadata"].setdefault("annotations", {})["scheduling.k8s.io/group-name"] = name
        pod["spec"]["schedulerName"] = "volcano"
        self._cluster.api("POST", PODS_PATH, pod)

    def wait_for_cycle(self) -> None:
        """Each scheduling cycle gives new pod groups a phase."""
        path = f"{POD_GROUPS_PATH}/probe"
        self._create_pod_group("probe")
        until(lambda: self._cluster.api("GET", path).get("status", {}).get("phase"), START_SECONDS, every=0.1)
        self._cluster.api("DELETE", path)

    def _create_pod_group(self, name: str) -> None:
        group = {"metadata": {"name": name}, "spec": {"minMember": 1, "queue": "default"}}
        self._cluster.api("POST", POD_GROUPS_PATH, {"apiVersion": VOLCANO_API, "kind": "PodGroup", **group})

    def _write_service_account(self) -> None:
        """The deviceshare plugin ignores --kubeconfig, and logs in as a pod does."""
        reply = self._cluster.api("POST", "/api/v1/namespaces/kube-system/serviceaccounts/volcano/token", {"spec": {}})
        SERVICE_ACCOUNT_DIRECTORY.mkdir(parents=True)
        (SERVICE_ACCOUNT_DIRECTORY / "token").write_text(reply["status"]["token"])
        (SERVICE_ACCOUNT_DIRECTORY / "ca.crt").write_bytes(self._cluster.authority.cert_pem.bytes())

    @staticmethod
    def _list_objects() -> Json:
        account = {"name": "volcano", "namespace": "kube-system"}
        binding = {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "volcano"},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", **account}],
        }
        items = [
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
            binding,
            make_open_resource_definition(VOLCANO_API, "PodGroup", "podgroups", "Namespaced"),
            make_open_resource_definition(VOLCANO_API, "Queue", "queues", "Cluster"),
            make_open_resource_definition("nodeinfo.volcano.sh/v1alpha1", "Numatopology", "numatopologies", "Cluster"),
            make_open_resource_definition("topology.volcano.sh/v1alpha1", "HyperNode", "hypernodes", "Cluster"),
        ]
        return {"apiVersion": "v1", "kind": "List", "items": items}
