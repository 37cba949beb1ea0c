"""Standalone mode on a cluster that has only the default scheduler."""

import os
import re
import stat
from pathlib import Path

import pytest

from testbed.cluster.cluster import NODE, PATIENCE_SECONDS
from testbed.cluster.live_schedulers import load_example_pod
from testbed.standins.driver import DRIVER_VERSION, PRESETS, PROJECT
from testbed.standins.process import until
from tests.e2e import procedures
from tests.e2e.daemonsets import list_plugin_pods, wait_for_rollout
from tests.e2e.procedures import follow

MANIFEST = PROJECT / "daemonset-standalone.yaml"
DAEMONSET = ["--namespace=kube-system", "daemonset/ascend-device-plugin-standalone"]
NODE_LABELS = {"node.kubernetes.io/npu.chip.name": "Ascend910", "huawei.com/driver.version": DRIVER_VERSION}


@pytest.fixture
def bare(cluster, images):
    """A node without the plugin's labels. The test applies the manifest."""
    cluster.kubectl("label", "node", NODE, *(f"{label}-" for label in NODE_LABELS))
    yield cluster
    print(cluster.kubectl("logs", "--namespace=kube-system", "--selector=hami.io/webhook", "--tail=-1"))
    cluster.kubectl("delete", "--cascade=foreground", "-f", MANIFEST)
    cluster.kubectl("uncordon", NODE)


@pytest.fixture
def installed(bare):
    """A 910C node after the one command that installs the plugin."""
    bare.driver.plug_in(PRESETS["910C"])
    bare.apply_manifest(MANIFEST)
    return bare


def submit(cluster, name, chip_count):
    pod = load_example_pod("pod-standalone.yaml", name)
    pod["spec"]["containers"][0]["resources"]["limits"] = {"huawei.com/Ascend910": str(chip_count)}
    pod["spec"]["terminationGracePeriodSeconds"] = 0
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
    until(lambda: f"/dev/davinci{min(two)}\n" in cluster.kubectl("logs", "two"), every=0.2)  # the example shows it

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


def test_plugin_that_starts_before_the_driver_restarts_and_then_gives_every_device_node(bare, request):
    """A container's /dev is fixed at its start, so only a new container sees what the driver has made since."""
    cluster = bare
    cluster.driver.set_loaded(False)
    shared = [Path("/dev/devmm_svm"), Path("/dev/hisi_hdc")]
    assert not any(path.exists() for path in shared)
    cluster.apply_manifest(MANIFEST)
    wait_for_rollout(cluster, name="ascend-device-plugin-standalone")
    assert cluster.allocatable("Ascend910") == 0

    for path in shared:
        os.mknod(path, stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
        request.addfinalizer(path.unlink)
    cluster.driver.set_loaded(True)
    wait_for_allocatable(cluster, 8)
    submit(cluster, "job", 1)
    (chip,) = read_chips(cluster, "job")
    device_files = set(cluster.kubectl("exec", "job", "--", "ls", "/dev").split())
    assert {"devmm_svm", "hisi_hdc", "davinci_manager", f"davinci{chip}"} <= device_files

    (status,) = list_plugin_pods(cluster)[0]["status"]["containerStatuses"]
    assert status["lastState"]["terminated"]["exitCode"] == 3
    assert "restarting to" in cluster.kubectl("logs", "--previous", *DAEMONSET)
    assert cluster.events("PluginRestarting")


def test_driver_upgrade_by_the_runbook(installed):
    cluster = installed
    wait_for_allocatable(cluster, 16)
    submit(cluster, "before", 2)
    read_chips(cluster, "before")

    follow(cluster, procedures.BEFORE_DRIVER_UPGRADE)
    assert (cluster.pod("before"), list_plugin_pods(cluster)) == ({}, [])
    cluster.driver.set_driver(version="26.0.1")
    assert "26.0.1" in follow(cluster, procedures.AFTER_DRIVER_UPGRADE)

    submit(cluster, "after", 2)
    assert len(read_chips(cluster, "after")) == 2
    until(lambda: cluster.node()["metadata"]["labels"]["huawei.com/driver.version"] == "26.0.1", every=0.2)


def test_host_process_without_credentials_serves_a_pod(cluster, tmp_path):
    requests_before = len(cluster.list_plugin_requests())
    plugin = cluster.start_plugin("--standalone", KUBECONFIG="", HOME=str(tmp_path))
    submit(cluster, "job", 2)

    chips = read_chips(cluster, "job")
    assert set(cluster.list_device_ids()["job"]) == {f"Ascend910-{physical_id}" for physical_id in chips}
    assert plugin.log().count("no credentials") == 1
    assert len(cluster.list_plugin_requests()) == requests_before
