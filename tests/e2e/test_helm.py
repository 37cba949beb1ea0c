"""The chart, installed, upgraded and rolled back by real Helm.

The Go plugin's own image cannot be had here, so ours under another name stands in for it.
"""

import json
import shutil
from functools import partial

import pytest
import yaml

from ascend_device_plugin import __version__
from testbed.cluster.cluster import NODE, PATIENCE_SECONDS
from testbed.standins.driver import PROJECT
from testbed.standins.process import until
from tests.e2e import procedures
from tests.e2e.conftest import PLUGIN_IMAGE, WORD, identify
from tests.e2e.daemonsets import (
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
    wait_for_rollout,
)
from tests.e2e.procedures import follow
from tests.helpers import stays

CHART = PROJECT / "charts/ascend-device-plugin"
GO_CHART = PROJECT / "tests/e2e/go-chart"
NAMESPACE = "npu-system"
GO_IMAGE = "--set-string=image.repository=localhost/earlier-plugin,image.tag=test"
OUR_IMAGE = "--set-string=image.repository=localhost/ascend-device-plugin,image.tag="
DEVICE_CONFIG = f"--set-file=deviceConfig={PROJECT}/config.yaml"
FILTER_CHIP_7 = f"nodes: [{{name: {NODE}, filterDevices: {{index: [7]}}}}]"


@pytest.fixture
def helm(cluster):
    """Runs a Helm command on the release `npu`, in a cluster that has nothing of daemonset.yaml."""

    def run_helm(command, *arguments, **values):
        options = [f"--namespace={NAMESPACE}"]
        if values:
            options.append("--values=-")
        return cluster.helm(command, "npu", *arguments, *options, stdin=json.dumps(values))

    cluster.kubectl("delete", "clusterrole,clusterrolebinding", "hami-ascend")
    cluster.kubectl("delete", "runtimeclass", "ascend", "--ignore-not-found")
    cluster.kubectl("delete", "daemonset", "-n", "kube-system", "hami-ascend-device-plugin")
    if not cluster.api("GET", f"/api/v1/namespaces/{NAMESPACE}"):
        cluster.kubectl("create", "namespace", NAMESPACE)
    yield run_helm
    run_helm("uninstall", "--ignore-not-found")
    cluster.kubectl("delete", "runtimeclass", "ascend", "--ignore-not-found")
    cluster.kubectl("delete", "configmap", "-n", NAMESPACE, "--ignore-not-found", "hami-scheduler-device")
    wait_for_no_plugin(cluster)


@pytest.fixture
def labelled(cluster, images, helm):
    cluster.kubectl("label", "node", NODE, "ascend=on")
    yield
    print(read_plugin_logs(cluster))
    cluster.kubectl("label", "node", NODE, "ascend-")
    cluster.kubectl("uncordon", NODE)


def read_config_maps(cluster):
    """The UID and content of the plugin's two."""
    found = cluster.api("GET", f"/api/v1/namespaces/{NAMESPACE}/configmaps")["items"]
    ours = [item for item in found if item["metadata"]["name"].startswith("hami-")]
    return {item["metadata"]["name"]: (item["metadata"]["uid"], item["data"]) for item in ours}


def read_container(cluster):
    (pod,) = list_plugin_pods(cluster)
    return pod["spec"]["containers"][0]


def test_release_in_another_namespace_serves_a_pod_and_leaves_what_others_use(cluster, helm, labelled):
    hamis_config = f"--from-file=device-config.yaml={PROJECT}/config.yaml"
    cluster.kubectl("create", "configmap", "-n", NAMESPACE, "hami-scheduler-device", hamis_config)
    notes = helm("install", CHART, nodeConfig=FILTER_CHIP_7, dashboard={"enabled": True})
    roll_out_and_run_a_pod(cluster, 0, NAMESPACE, devices=28)
    assert "ok   config" in cluster.kubectl(*notes.split("kubectl")[-1].split())
    cluster.driver.set(2, health=2)
    until(lambda: cluster.events("ChipFenced"), PATIENCE_SECONDS, every=0.2)

    helm("uninstall")
    assert list(read_config_maps(cluster)) == ["hami-scheduler-device"]
    assert "ascend" in cluster.kubectl("get", "runtimeclass")


def test_standalone_release_serves_a_pod_and_leaves_an_existing_runtime_class(cluster, helm, labelled):
    api = "node.k8s.io/v1" if cluster.version >= (1, 20) else "node.k8s.io/v1beta1"
    cluster.api("POST", f"/apis/{api}/runtimeclasses", {"metadata": {"name": "ascend"}, "handler": "theirs"})
    helm("install", CHART, standalone=True)
    wait_for_rollout(cluster, NAMESPACE)
    until(lambda: cluster.allocatable("Ascend910") == 8, PATIENCE_SECONDS, every=0.1)
    cluster.assign("job", cluster.ask(0, 1), lock=False, assigned=False)
    assert len(cluster.read_env("job")["ASCEND_VISIBLE_DEVICES"].split(",")) == 2
    assert "theirs" in cluster.kubectl("get", "runtimeclass")


def test_upgrade_from_the_go_chart_and_rollback_keep_pods_and_config_maps(cluster, helm, labelled):
    flags = ["--config_file", "/device-config.yaml", "--check_idle_vnpu_interval=0"]
    helm("install", GO_CHART, GO_IMAGE, daemonSet={"args": flags}, nodeConfig=FILTER_CHIP_7)
    first = roll_out_and_run_a_pod(cluster, 0, NAMESPACE, devices=28)
    config_maps = read_config_maps(cluster)
    assert len(config_maps) == 2

    helm("upgrade", CHART, "--reuse-values", OUR_IMAGE)
    roll_out_and_run_a_pod(cluster, 1, NAMESPACE, devices=28)
    assert read_container(cluster)["image"] == PLUGIN_IMAGE
    assert "--check_idle_vnpu_interval=0" in read_container(cluster)["args"]
    assert read_config_maps(cluster) == config_maps

    helm("rollback")
    roll_out_and_run_a_pod(cluster, 2, NAMESPACE, devices=28)
    assert read_container(cluster)["args"] == flags
    assert read_config_maps(cluster) == config_maps
    assert identify(cluster, "on-0") == first


@pytest.mark.parametrize("values", ["--reset-then-reuse-values", "--reset-values"])
def test_upgrade_without_the_go_charts_defaults_keeps_its_config_maps_too(cluster, helm, values):
    helm("install", GO_CHART, GO_IMAGE, hamiVnpuCore={"enabled": True}, nodeConfig=FILTER_CHIP_7)
    config_maps = read_config_maps(cluster)
    assert len(config_maps) == 2
    for _ in range(2):  # the second upgrade starts from what our chart rendered
        helm("upgrade", CHART, values, OUR_IMAGE)
        assert read_config_maps(cluster) == config_maps


@pytest.mark.parametrize("installed", [[CHART], [GO_CHART, GO_IMAGE]], ids=["our chart", "the Go chart"])
@pytest.mark.parametrize("values", [{}, {"standalone": True}, {"runtimeClass": {"create": False}}], ids=str)
def test_upgrade_and_uninstall_keep_the_runtime_class(cluster, helm, installed, values):
    read_uid = partial(cluster.kubectl, "get", "runtimeclass", "ascend", "--output=jsonpath={.metadata.uid}")
    helm("install", *installed)
    uid = read_uid()
    helm("upgrade", CHART, "--reset-values", **values)
    assert read_uid() == uid
    helm("uninstall")
    assert read_uid() == uid


def test_upgrade_with_a_node_config_that_does_not_parse_is_refused_and_changes_nothing(cluster, helm):
    helm("install", CHART, nodeConfig=FILTER_CHIP_7)
    before = read_config_maps(cluster)
    with pytest.raises(RuntimeError, match=r"(?s)Error:.*nodeConfig"):
        helm("upgrade", CHART, nodeConfig=FILTER_CHIP_7.removesuffix("]"))
    assert read_config_maps(cluster) == before


def test_canary_is_rolled_back_and_then_goes_on(cluster, helm, labelled, tmp_path):
    """No value names the image: it follows the chart's version."""
    load_earlier_release(cluster)
    earlier_chart = shutil.copytree(CHART, tmp_path / "chart")
    (earlier_chart / "Chart.yaml").write_text((CHART / "Chart.yaml").read_text().replace(__version__, EARLIER_VERSION))
    helm("install", earlier_chart, DEVICE_CONFIG)
    first = roll_out_and_run_a_pod(cluster, 0, NAMESPACE)

    follow(cluster, procedures.HOLD_RELEASE, NAMESPACE)
    assert_update_is_held(cluster, NAMESPACE)
    follow(cluster, procedures.UPDATE_ONE_NODE, NAMESPACE)
    assert read_version(cluster) == __version__
    second = run_a_pod(cluster, 1)

    follow(cluster, procedures.UNDO_RELEASE, NAMESPACE)
    roll_out_and_run_a_pod(cluster, 2, NAMESPACE)
    assert read_version(cluster) == EARLIER_VERSION
    assert_updates_surge(cluster, NAMESPACE)

    follow(cluster, procedures.HOLD_RELEASE, NAMESPACE)
    assert_update_is_held(cluster, NAMESPACE)
    follow(cluster, procedures.CONTINUE_RELEASE, NAMESPACE)
    roll_out_and_run_a_pod(cluster, 3, NAMESPACE)
    assert read_version(cluster) == __version__
    assert_updates_surge(cluster, NAMESPACE)
    assert (identify(cluster, "on-0"), identify(cluster, "on-1")) == (first, second)


def test_standalone_release_offers_no_chip_until_the_go_plugin_has_gone(cluster, go_plugin, helm, labelled):
    helm("install", CHART, standalone=True)
    (message, *_) = until(lambda: cluster.events("PluginConflict"), PATIENCE_SECONDS, every=0.2)
    assert WORD in message
    assert "remove" in message.lower()
    assert cluster.run_pod("job", cluster.ask(3)) == [{"ASCEND_VISIBLE_DEVICES": "3"}]
    assert stays(lambda: cluster.allocatable("Ascend910") == 0, 3)
    assert not list_plugin_pods(cluster)[0]["status"]["containerStatuses"][0]["ready"]

    cluster.delete_pod("job")
    go_plugin.close()
    follow(cluster, procedures.REMOVE_REPORT)
    assert_serves_only_standalone(cluster, "whole")


def test_release_moves_to_standalone_mode(cluster, helm, labelled):
    helm("install", CHART, DEVICE_CONFIG)
    roll_out_and_run_a_pod(cluster, 0, NAMESPACE)
    follow(cluster, procedures.RELEASE_TO_STANDALONE, NAMESPACE)
    assert not cluster.pod("on-0")
    assert_serves_only_standalone(cluster, "job")


def test_slice_settings_change_the_releases_own_config_map_and_no_other(cluster, helm):
    def read_vnpus():
        return yaml.safe_load(read_config_maps(cluster)["hami-scheduler-device"][1]["device-config.yaml"])["vnpus"]

    helm("install", GO_CHART, GO_IMAGE)
    before = read_vnpus()
    helm("upgrade", CHART, "--reset-values", hamiVnpuMode="hami-core", deviceSplitCount=20)
    assert read_vnpus() == {**before, "hamiVnpuMode": "hami-core", "deviceSplitCount": 20}

    helm("uninstall")
    cluster.kubectl("create", "configmap", "-n", NAMESPACE, "hami-scheduler-device")
    with pytest.raises(RuntimeError, match="cannot reach the ConfigMap hami-scheduler-device"):
        helm("install", CHART, hamiVnpuMode="hami-core")
