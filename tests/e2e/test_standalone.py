"""Standalone mode on a cluster that has only the default scheduler."""

import re

import pytest

from testbed.cluster import NODE, PATIENCE_SECONDS
from testbed.driver import DRIVER_VERSION, PRESETS, PROJECT
from testbed.live_schedulers import load_example_pod
from testbed.process import until

MANIFEST = PROJECT / "daemonset-standalone.yaml"
DAEMONSET = ["--namespace=kube-system", "daemonset/ascend-device-plugin-standalone"]
NODE_LABELS = {"node.kubernetes.io/npu.chip.name": "Ascend910", "huawei.com/driver.version": DRIVER_VERSION}


@pytest.fixture
def installed(cluster, images, device_nodes):
    """A 910C node after the one command that installs the plugin."""
    cluster.driver.plug_in(PRESETS["910C"])
    cluster.kubectl("label", "node", NODE, *(f"{label}-" for label in NODE_LABELS))
    cluster.apply_manifest(MANIFEST)
    yield cluster
    print(cluster.kubectl("logs", "--namespace=kube-system", "--selector=hami.io/webhook", "--tail=-1"))
    cluster.kubectl("delete", "--cascade=foreground", "-f", MANIFEST)


def submit(cluster, name, chip_count):
    pod = load_example_pod("pod-standalone.yaml", name)
    pod["spec"]["containers"][0]["resources"]["limits"] = {"huawei.com/Ascend910": str(chip_count)}
    cluster.create_pod(pod)


def read_chips(cluster, name):
    visible = cluster.read_env(name, "main")["ASCEND_VISIBLE_DEVICES"]
    return {int(physical_id) for physical_id in visible.split(",")}


def find_modules(chips):
    """A 910C module holds the chips 2n and 2n + 1."""
    return {physical_id // 2 for physical_id in chips}


def wait_for_allocatable(cluster, chip_count):
    until(lambda: cluster.allocatable("Ascend910") == chip_count, PATIENCE_SECONDS, every=0.1)


def explain_pending(cluster, name):
    conditions = cluster.pod(name)["status"].get("conditions", [])
    return "".join(condition["message"] for condition in conditions if condition.get("reason") == "Unschedulable")


def test_manifest_alone_serves_whole_modules_and_only_healthy_chips(installed):
    cluster = installed
    wait_for_allocatable(cluster, 16)
    submit(cluster, "one", 1)
    submit(cluster, "two", 2)
    submit(cluster, "four", 4)
    one = read_chips(cluster, "one")
    two = read_chips(cluster, "two")
    four = read_chips(cluster, "four")
    assert [len(one), len(two), len(four)] == [1, 2, 4]
    assert [len(find_modules(two)), len(find_modules(four))] == [1, 2]
    taken = one | two | four
    assert len(taken) == 7
    device_files = cluster.kubectl("exec", "two", "--", "ls", "/dev")
    assert {int(number) for number in re.findall(r"davinci(\d+)", device_files)} == two

    free_modules = set(range(8)) - find_modules(taken)
    unhealthy = 2 * min(free_modules)
    cluster.driver.set(unhealthy, health=2)
    wait_for_allocatable(cluster, 15)
    submit(cluster, "the-rest", 8)
    assert read_chips(cluster, "the-rest") == set(range(16)) - taken - {unhealthy}

    submit(cluster, "one-too-many", 1)
    assert "Insufficient huawei.com/Ascend910" in until(lambda: explain_pending(cluster, "one-too-many"))
    assert cluster.phase("one-too-many") == "Pending"
    cluster.driver.set(unhealthy, health=0)
    assert read_chips(cluster, "one-too-many") == {unhealthy}

    report = cluster.kubectl("exec", *DAEMONSET, "--", "ascend-device-plugin", "--check")
    assert re.search(rf"^{unhealthy} .* default/one-too-many", report, re.MULTILINE)
    assert NODE_LABELS.items() <= cluster.node()["metadata"]["labels"].items()
    assert [key for key in cluster.node_annotations() if key.startswith("hami")] == []


def test_host_process_without_credentials_serves_a_pod(cluster, tmp_path):
    requests_before = len(cluster.list_plugin_requests())
    plugin = cluster.start_plugin("--standalone", KUBECONFIG="", HOME=str(tmp_path))
    cluster.create_pod(load_example_pod("pod-standalone.yaml", "job"))

    chips = read_chips(cluster, "job")
    assert set(cluster.list_device_ids()["job"]) == {f"Ascend910-{physical_id}" for physical_id in chips}
    assert plugin.log().count("no credentials") == 1
    assert len(cluster.list_plugin_requests()) == requests_before
