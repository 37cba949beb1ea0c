"""Looks at the plugin's pods, whether a manifest or a chart made them."""

from ascend_device_plugin import __version__
from testbed.cluster.cluster import PATIENCE_SECONDS
from testbed.standins.driver import PROJECT
from testbed.standins.process import until
from tests.e2e.conftest import WORD, identify

EARLIER_VERSION = "0.0.1"
EARLIER_RELEASE_IMAGE = f"localhost/ascend-device-plugin:v{EARLIER_VERSION}"


def load_earlier_release(cluster):
    """Today's program under an earlier version's number: enough to tell which image a procedure has left running."""
    if EARLIER_RELEASE_IMAGE not in cluster.images.loaded:
        source = (PROJECT / "ascend_device_plugin.py").read_text()
        program = cluster.directory / "ascend_device_plugin.py"
        program.write_text(source.replace(f'__version__ = "{__version__}"', f'__version__ = "{EARLIER_VERSION}"'))
        program.chmod(0o755)
        cluster.images.build_variant(EARLIER_RELEASE_IMAGE, [program])
        program.unlink()
        cluster.images.load(EARLIER_RELEASE_IMAGE)


def list_plugin_pods(cluster):
    return cluster.api("GET", "/api/v1/pods?labelSelector=hami.io/webhook").get("items", [])


def read_plugin_logs(cluster):
    """Of the plugins that have started."""
    logs = []
    for pod in list_plugin_pods(cluster):
        try:
            logs.append(cluster.kubectl("logs", "-n", pod["metadata"]["namespace"], pod["metadata"]["name"]))
        except RuntimeError:
            continue  # it has not started yet, or has just ended
    return "".join(logs)


def wait_for_plugin_log(cluster, text):
    until(lambda: text in read_plugin_logs(cluster), PATIENCE_SECONDS, every=0.5)


def wait_for_no_plugin(cluster):
    until(lambda: not list_plugin_pods(cluster), PATIENCE_SECONDS, every=0.2)


def wait_for_rollout(cluster, namespace="kube-system", name="hami-ascend-device-plugin"):
    """Until only the new plugin is left."""
    cluster.kubectl("rollout", "status", f"--timeout={PATIENCE_SECONDS}s", "-n", namespace, f"daemonset/{name}")
    until(lambda: len(list_plugin_pods(cluster)) == 1, PATIENCE_SECONDS, every=0.2)


def roll_out_and_run_a_pod(cluster, physical_id, namespace="kube-system", devices=32):
    wait_for_rollout(cluster, namespace)
    return run_a_pod(cluster, physical_id, devices)


def run_a_pod(cluster, physical_id, devices=32):
    """Returns what identifies the pod's containers."""
    wait_for_plugin_log(cluster, "registered")
    until(lambda: cluster.allocatable(WORD) == devices and cluster.report(), PATIENCE_SECONDS, every=0.1)
    name = f"on-{physical_id}"
    assert cluster.run_pod(name, cluster.ask(physical_id)) == [{"ASCEND_VISIBLE_DEVICES": str(physical_id)}]
    return identify(cluster, name)


def read_version(cluster):
    """Of the program in the one plugin's pod."""
    (pod,) = list_plugin_pods(cluster)
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    return cluster.kubectl("exec", "-n", namespace, name, "--", "ascend-device-plugin", "--version").split()[-1]


def assert_update_is_held(cluster, namespace="kube-system"):
    """The controller has seen the new template, and has left the node's pod alone."""
    path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/hami-ascend-device-plugin"
    generation = cluster.api("GET", path)["metadata"]["generation"]
    until(lambda: cluster.api("GET", path)["status"]["observedGeneration"] == generation, every=0.1)
    assert not cluster.api("GET", path)["status"].get("updatedNumberScheduled")
    assert read_version(cluster) == EARLIER_VERSION


def assert_updates_surge(cluster, namespace="kube-system"):
    daemonset = cluster.api("GET", f"/apis/apps/v1/namespaces/{namespace}/daemonsets/hami-ascend-device-plugin")
    surge = {"maxSurge": 1, "maxUnavailable": 0}
    assert daemonset["spec"]["updateStrategy"] == {"type": "RollingUpdate", "rollingUpdate": surge}


def assert_serves_only_standalone(cluster, name):
    until(lambda: (cluster.allocatable("Ascend910"), cluster.allocatable(WORD)) == (8, 0), PATIENCE_SECONDS, every=0.1)
    assert [key for key in cluster.node_annotations() if key.startswith("hami")] == []
    cluster.assign(name, cluster.ask(0, 1), lock=False, assigned=False)
    assert len(cluster.read_env(name)["ASCEND_VISIBLE_DEVICES"].split(",")) == 2
