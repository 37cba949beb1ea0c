"""The image and the manifests, used as their users do."""

import re
import shutil
from pathlib import Path

import pytest

from ascend_device_plugin import __version__
from testbed.cluster.cluster import DEVICE_PLUGINS, NODE, PATIENCE_SECONDS
from testbed.standins.driver import PROJECT
from testbed.standins.process import until
from tests.e2e import procedures
from tests.e2e.conftest import GO_MANIFEST, PLUGIN_IMAGE, WORD, identify
from tests.e2e.daemonsets import (
    EARLIER_RELEASE_IMAGE,
    EARLIER_VERSION,
    assert_serves_only_standalone,
    assert_update_is_held,
    assert_updates_surge,
    list_plugin_pods,
    load_earlier_release,
    read_plugin_logs,
    read_version,
    roll_out_and_run_a_pod,
    run_a_pod,
    wait_for_no_plugin,
    wait_for_plugin_log,
    wait_for_rollout,
)
from tests.e2e.procedures import follow

DAEMONSET = ["--namespace=kube-system", "daemonset/hami-ascend-device-plugin"]
STANDALONE = "ascend-device-plugin-standalone"
OPT_OUT = "ascend-device-plugin/standalone"
DEVICE_CONFIG = "hami-scheduler-device"
NODE_CONFIG = "hami-device-node-config"
EXAMPLES = PROJECT / "examples"


@pytest.fixture
def empty(cluster, images):
    """A cluster without a DaemonSet of the plugin."""
    cluster.kubectl("delete", *DAEMONSET)
    yield cluster
    print(read_plugin_logs(cluster))
    cluster.kubectl("delete", "daemonset", "--namespace=kube-system", "--all")
    cluster.api("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {"ascend": None, OPT_OUT: None}}})
    cluster.kubectl("uncordon", NODE)
    cluster.kubectl("delete", "configmap", "--namespace=kube-system", "--ignore-not-found", DEVICE_CONFIG, NODE_CONFIG)
    wait_for_no_plugin(cluster)


@pytest.fixture
def labelled(empty):
    empty.kubectl("label", "node", NODE, "ascend=on")
    return empty


@pytest.fixture
def no_driver(cluster):
    cluster.driver.plug_in([])
    home = Path("/usr/local/Ascend")
    away = home.rename(f"{home}.away")
    yield
    shutil.rmtree(home, ignore_errors=True)  # the runtime has made the empty mount point
    away.rename(home)


def read_container_status(cluster):
    (pod,) = list_plugin_pods(cluster)
    (status,) = pod["status"]["containerStatuses"]
    return status


def test_apply_before_hami_then_update_reconfigure_and_check(labelled):
    cluster = labelled
    cluster.apply_manifest(PROJECT / "daemonset.yaml")
    wait_for_plugin_log(cluster, "daemonset-standalone.yaml")
    assert re.search("HAMi.*ConfigMap.*daemonset-standalone.yaml", read_plugin_logs(cluster))
    assert not read_container_status(cluster)["ready"]

    key_of_hami_240 = f"--from-file=ascend-config.yaml={PROJECT}/config.yaml"
    cluster.kubectl("create", "configmap", "--namespace=kube-system", DEVICE_CONFIG, key_of_hami_240)
    first = roll_out_and_run_a_pod(cluster, 0)
    assert read_container_status(cluster)["restartCount"] == 0
    cluster.kubectl("rollout", "restart", *DAEMONSET)
    roll_out_and_run_a_pod(cluster, 1)

    report = cluster.kubectl("exec", *DAEMONSET, "--", "ascend-device-plugin", "--check")
    assert re.search(r"^1 .* healthy .* default/on-1/c0", report, re.MULTILINE)
    problems = set(re.findall(r"^(?:warn|fail) (\w+)", report, re.MULTILINE))
    assert problems - {"scheduler"} == {"runtime"}, report  # the missing scheduler shows only after a while

    node_config = (EXAMPLES / "node-config.yaml").read_text()
    cluster.kubectl("apply", "-f", "-", stdin=node_config)
    until(lambda: cluster.allocatable(WORD) == 80, PATIENCE_SECONDS, every=0.1)
    cluster.kubectl("apply", "-f", "-", stdin=node_config.replace("vDeviceCount: 10", "vDeviceCount: ten"))
    until(lambda: cluster.events("ConfigRejected"), PATIENCE_SECONDS, every=0.5)
    assert (cluster.allocatable(WORD), identify(cluster, "on-0")) == (80, first)


def test_image_swap_then_our_manifest_then_rollback_disturb_no_pod(labelled):
    """The Go plugin's own image cannot be had here, so ours under another name stands in for it."""
    cluster = labelled
    filter_chip_7 = f"--from-literal=node-config.yaml=nodes: [{{name: {NODE}, filterDevices: {{index: [7]}}}}]"
    create_node_config = ["create", "configmap", "--namespace=kube-system", NODE_CONFIG, filter_chip_7]
    cluster.kubectl(*create_node_config)
    cluster.kubectl("apply", "-f", EXAMPLES / "volcano-configmap.yaml", "-f", GO_MANIFEST)
    first = roll_out_and_run_a_pod(cluster, 0, devices=28)
    cluster.kubectl("set", "image", *DAEMONSET, f"device-plugin={PLUGIN_IMAGE}")
    roll_out_and_run_a_pod(cluster, 1, devices=28)  # that manifest mounts the node config, but passes no flag for it
    report = cluster.kubectl("exec", *DAEMONSET, "--", "ascend-device-plugin", "--check")
    assert not re.search("^(warn|fail) config", report, re.MULTILINE)
    cluster.kubectl("delete", "configmap", "--namespace=kube-system", NODE_CONFIG)
    cluster.apply_manifest(PROJECT / "daemonset.yaml")
    roll_out_and_run_a_pod(cluster, 2)
    cluster.kubectl(*create_node_config)
    cluster.kubectl("apply", "-f", GO_MANIFEST)
    roll_out_and_run_a_pod(cluster, 3, devices=28)
    assert identify(cluster, "on-0") == first


def test_canary_is_undone_and_then_goes_on(labelled):
    cluster = labelled
    load_earlier_release(cluster)
    cluster.kubectl("apply", "-f", EXAMPLES / "volcano-configmap.yaml")
    earlier_manifest = (PROJECT / "daemonset.yaml").read_text().replace(PLUGIN_IMAGE, EARLIER_RELEASE_IMAGE)
    cluster.kubectl("apply", "-f", "-", stdin=earlier_manifest)
    first = roll_out_and_run_a_pod(cluster, 0)

    follow(cluster, procedures.HOLD_MANIFEST)
    assert_update_is_held(cluster)
    follow(cluster, procedures.UPDATE_ONE_NODE)
    assert read_version(cluster) == __version__
    second = run_a_pod(cluster, 1)

    follow(cluster, procedures.UNDO_MANIFEST)
    roll_out_and_run_a_pod(cluster, 2)
    assert read_version(cluster) == EARLIER_VERSION
    assert_updates_surge(cluster)

    follow(cluster, procedures.HOLD_MANIFEST)
    assert_update_is_held(cluster)
    follow(cluster, procedures.CONTINUE_MANIFEST)
    roll_out_and_run_a_pod(cluster, 3)
    assert read_version(cluster) == __version__
    assert_updates_surge(cluster)
    assert (identify(cluster, "on-0"), identify(cluster, "on-1")) == (first, second)


def test_node_moves_to_standalone_mode_and_back(labelled):
    cluster = labelled
    cluster.kubectl("label", "node", NODE, f"{OPT_OUT}=off")
    cluster.kubectl("apply", "-f", EXAMPLES / "volcano-configmap.yaml")
    cluster.apply_manifest(PROJECT / "daemonset.yaml")
    cluster.apply_manifest(PROJECT / "daemonset-standalone.yaml")
    roll_out_and_run_a_pod(cluster, 0)

    follow(cluster, procedures.NODE_TO_STANDALONE)
    assert not cluster.pod("on-0")
    assert_serves_only_standalone(cluster, "job")

    follow(cluster, procedures.NODE_TO_SCHEDULER)
    assert not cluster.pod("job")
    roll_out_and_run_a_pod(cluster, 1)
    assert cluster.allocatable("Ascend910") == 0


@pytest.mark.parametrize(
    ("manifest", "name"), [("daemonset.yaml", "hami-ascend-device-plugin"), ("daemonset-standalone.yaml", STANDALONE)]
)
def test_rollout_goes_past_a_node_with_the_library_and_no_chip(labelled, manifest, name):
    cluster = labelled
    cluster.driver.plug_in([])
    cluster.kubectl("apply", "-f", EXAMPLES / "volcano-configmap.yaml")
    cluster.apply_manifest(PROJECT / manifest)
    wait_for_rollout(cluster, name=name)
    before = read_container_status(cluster)
    cluster.kubectl("rollout", "restart", "--namespace=kube-system", f"daemonset/{name}")
    wait_for_rollout(cluster, name=name)
    after = read_container_status(cluster)
    assert after["containerID"] != before["containerID"]
    assert (after["ready"], after["restartCount"]) == (True, 0)


def is_unschedulable(pod):
    return any(condition.get("reason") == "Unschedulable" for condition in pod["status"].get("conditions", []))


def test_standalone_plugin_waits_until_the_other_is_uninstalled_which_leaves_the_runtime_class(labelled):
    cluster = labelled
    cluster.apply_manifest(EXAMPLES / "runtimeclass.yaml")
    cluster.apply_manifest(PROJECT / "daemonset.yaml")
    wait_for_plugin_log(cluster, "daemonset-standalone.yaml")
    cluster.apply_manifest(PROJECT / "daemonset-standalone.yaml")
    until(lambda: any(map(is_unschedulable, list_plugin_pods(cluster))), PATIENCE_SECONDS, every=0.2)

    kinds = "daemonset,serviceaccount,clusterrole,clusterrolebinding,runtimeclass"
    cluster.kubectl("delete", "-f", PROJECT / "daemonset.yaml")
    until(lambda: cluster.allocatable("Ascend910") == 8, PATIENCE_SECONDS, every=0.1)
    left = cluster.kubectl("get", kinds, "--namespace=kube-system", "--output=name")
    assert "hami-ascend" not in left
    assert "runtimeclass.node.k8s.io/ascend" in left


def test_standalone_plugin_idles_on_a_node_without_the_driver(no_driver, empty):
    cluster = empty
    cluster.apply_manifest(PROJECT / "daemonset-standalone.yaml")
    wait_for_plugin_log(cluster, "no Ascend driver")
    wait_for_rollout(cluster, name=STANDALONE)
    assert read_container_status(cluster)["restartCount"] == 0

    cluster.kubectl("label", "node", NODE, f"{OPT_OUT}=off")
    wait_for_no_plugin(cluster)


def describe_installation(cluster):
    """Everything that the plugin or its manifests could leave behind, but for the sockets."""
    metadata = cluster.node()["metadata"]
    kinds = "daemonset,serviceaccount,clusterrole,clusterrolebinding,runtimeclass,configmap"
    objects = cluster.kubectl("get", kinds, "--namespace=kube-system", "--output=name").split()
    ours = [name for name in objects if "ascend" in name or NODE_CONFIG in name]
    return ours, metadata["labels"], metadata["annotations"], sorted(Path("/usr/local").iterdir())


@pytest.mark.parametrize("manifest", ["daemonset.yaml", "daemonset-standalone.yaml"])
def test_uninstall_and_the_commands_after_it_leave_nothing(empty, manifest):
    cluster = empty
    remove_all = procedures.UNINSTALL + procedures.REMOVE_FROM_NODE + procedures.REMOVE_FROM_HOST
    remove_all += procedures.AFTER_THE_LAST_NODE
    follow(cluster, remove_all)  # of earlier tests
    before = describe_installation(cluster)
    sockets = set(DEVICE_PLUGINS.glob("*.sock"))

    cluster.kubectl("label", "node", NODE, "ascend=on")
    cluster.kubectl("annotate", "node", NODE, "ascend-device-plugin/cordon=7")
    cluster.kubectl("apply", "-f", EXAMPLES / "volcano-configmap.yaml", "-f", EXAMPLES / "node-config.yaml")
    cluster.apply_manifest(EXAMPLES / "runtimeclass.yaml")
    cluster.apply_manifest(PROJECT / manifest)
    until(lambda: "huawei.com/driver.version" in cluster.node()["metadata"]["labels"], PATIENCE_SECONDS, every=0.2)
    until(lambda: cluster.allocatable(WORD) or cluster.allocatable("Ascend910"), PATIENCE_SECONDS, every=0.2)
    follow(cluster, remove_all)
    assert describe_installation(cluster) == before
    assert before[0] == []
    assert set(DEVICE_PLUGINS.glob("*.sock")) <= sockets
    assert [key for key in before[1] if re.search("ascend|npu|huawei|accelerator", key)] == []


def test_api_server_accepts_each_example(cluster):
    built_in = re.compile(r"^apiVersion: (v1|rbac|apps|batch|node)", re.MULTILINE)
    paths = [path for path in sorted(EXAMPLES.glob("*.yaml")) if built_in.search(path.read_text())]
    assert len(paths) >= 10
    for path in paths:
        assert "server dry run" in cluster.kubectl("apply", "--dry-run=server", "--validate=true", "-f", path)
