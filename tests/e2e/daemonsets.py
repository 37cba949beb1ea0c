"""Looks at the plugin's pods, whether a manifest or a chart made them."""

from testbed.cluster import PATIENCE_SECONDS
from testbed.process import until
from tests.e2e.conftest import WORD, identify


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
    """Returns what identifies the pod's containers."""
    wait_for_rollout(cluster, namespace)
    wait_for_plugin_log(cluster, "registered")
    until(lambda: cluster.allocatable(WORD) == devices and cluster.report(), PATIENCE_SECONDS, every=0.1)
    name = f"on-{physical_id}"
    assert cluster.run_pod(name, cluster.ask(physical_id)) == [{"ASCEND_VISIBLE_DEVICES": str(physical_id)}]
    return identify(cluster, name)
