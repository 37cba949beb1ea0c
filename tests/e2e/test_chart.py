"""What real Helm renders from the chart. These tests start no cluster."""

import json
import shutil

import pytest
import yaml

from ascend_device_plugin import __version__
from testbed.standins.driver import PROJECT
from testbed.standins.process import run, until

CHART = PROJECT / "charts/ascend-device-plugin"
GO_VALUES = PROJECT / "tests/e2e/go-chart/values.yaml"
DEVICE_CONFIG = (PROJECT / "config.yaml").read_text()
LIST_CONFIG = yaml.safe_dump({"vnpus": yaml.safe_load(DEVICE_CONFIG)["vnpus"]["configs"]})
# The default of the Go plugin's newest chart refers to these values, and to this template.
NEWEST_GO_CONFIG = """
vnpus:
  configs: [{chipName: 910B3, commonWord: Ascend910B3, resourceName: huawei.com/Ascend910B3, memoryAllocatable: 65536}]
  deviceCoreScaling: {{ .Values.hamiVnpuCore.deviceCoreScaling }}
  deviceSplitCount: {{ int64 .Values.deviceSplitCount }}
  enpuPolicy: {{ quote .Values.enpu.defaultPolicy }}
  hamiCorePolicy: {{ quote .Values.hamiVnpuCore.defaultPolicy }}
  hamiVnpuMode: {{ quote (include "ascend-device-plugin.vnpuMode" .) }}
"""
MONITORING = {name: {"enabled": True} for name in ("serviceMonitor", "prometheusRule", "dashboard")}


def parse(text):
    return [document for document in yaml.safe_load_all(text) if document]


def render(values, *, kubernetes="1.34.0", chart=CHART):
    options = ["--namespace=kube-system", f"--kube-version={kubernetes}", "--values=-"]
    return parse(run("helm", "template", "npu", chart, *options, stdin=json.dumps(values)))


def select(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def pod_spec(objects):
    return select(objects, "DaemonSet")[0]["spec"]["template"]["spec"]


def list_rules(objects):
    return [rule for role in select(objects, "ClusterRole") for rule in role["rules"]]


def config_maps(objects):
    return {item["metadata"]["name"]: item["data"] for item in select(objects, "ConfigMap")}


@pytest.fixture
def chart_with_go_values(tmp_path):
    """What --reuse-values makes of the chart: the old release's values stand in place of its own."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(GO_VALUES, chart)
    return chart


def test_chart_passes_lint():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART)


@pytest.mark.parametrize(
    ("manifest", "values", "differences"),
    [
        ("daemonset.yaml", {}, []),
        ("daemonset-standalone.yaml", {"standalone": True}, ["serviceAccountName", "nodeSelector", "affinity"]),
    ],
)
def test_manifest_is_in_step_with_the_chart(manifest, values, differences):
    plain = parse((PROJECT / manifest).read_text())
    rendered = render(values)
    for key in differences:
        pod_spec(plain).pop(key)
        pod_spec(rendered).pop(key, None)
    assert pod_spec(rendered) == pod_spec(plain)
    assert list_rules(rendered) == list_rules(plain)
    strategies = [select(objects, "DaemonSet")[0]["spec"]["updateStrategy"] for objects in (plain, rendered)]
    assert strategies == 2 * [{"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}]


def test_monitoring_objects_are_in_step_with_the_examples():
    objects = render(MONITORING)
    examples = PROJECT / "examples"
    monitor = select(objects, "ServiceMonitor")[0]["spec"]
    service = select(objects, "Service")[0]
    pod_labels = select(objects, "DaemonSet")[0]["spec"]["template"]["metadata"]["labels"]
    assert monitor["endpoints"] == parse((examples / "metrics-servicemonitor.yaml").read_text())[0]["spec"]["endpoints"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod_labels.items()
    assert select(objects, "PrometheusRule")[0]["spec"] == yaml.safe_load((examples / "alerts.yaml").read_text())
    (dashboard,) = select(objects, "ConfigMap")
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert list(dashboard["data"].values()) == [(examples / "dashboard.json").read_text()]


@pytest.mark.parametrize(
    ("kubernetes", "api", "surges"),
    [
        ("1.18.8", "node.k8s.io/v1beta1", False),
        ("1.19.16-eks-1", "node.k8s.io/v1beta1", False),
        ("1.20.0", "node.k8s.io/v1", False),
        ("1.21.14+k3s1", "node.k8s.io/v1", False),
        ("1.22.0-r0", "node.k8s.io/v1", True),
        ("1.34.3", "node.k8s.io/v1", True),
    ],
)
def test_runtime_class_and_update_strategy_suit_the_cluster(kubernetes, api, surges):
    objects = render({}, kubernetes=kubernetes)
    assert select(objects, "RuntimeClass")[0]["apiVersion"] == api
    assert ("updateStrategy" in select(objects, "DaemonSet")[0]["spec"]) == surges


def test_values_reach_the_pod():
    placement = {
        "imagePullSecrets": [{"name": "registry"}],
        "tolerations": [{"key": "npu", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {}},
        "nodeSelector": {"ascend": "on", "pool": "a"},
    }
    values = {
        "image": {"repository": "registry.example/plugin", "tag": "", "pullPolicy": "Always"},
        "extraArgs": ["--check_idle_vnpu_interval", 0],
        "podResourcesPath": "/data/kubelet/pod-resources",
        "config": {"existingDeviceConfigMapName": "devices"},
    }
    pod = pod_spec(render({**placement, **values}))
    container = pod["containers"][0]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert {key: pod[key] for key in placement} == placement
    assert (container["image"], container["imagePullPolicy"]) == (f"registry.example/plugin:v{__version__}", "Always")
    assert container["args"][2:] == ["--check_idle_vnpu_interval", "0"]
    assert volumes["pod-resource"]["hostPath"]["path"] == "/data/kubelet/pod-resources"
    assert volumes["ascend-config"]["configMap"]["name"] == "devices"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, {}),
        ({"config": {"create": True}}, {"hami-scheduler-device": {"device-config.yaml": DEVICE_CONFIG}}),
        ({"hamiVnpuMode": "hami-core", "config": {"create": False}}, {}),
        ({"hamiVnpuMode": "hami-core", "config": {"existingDeviceConfigMapName": "theirs"}}, {}),
        ({"deviceSplitCount": 10, "standalone": True}, {}),
        ({"deviceConfig": "vnpus: []"}, {"hami-scheduler-device": {"device-config.yaml": "vnpus: []"}}),
        ({"deviceConfig": "vnpus: []", "config": {"create": False}}, {}),
        ({"nodeConfig": "nodes: [{name: a}]"}, {"hami-device-node-config": {"node-config.yaml": "nodes: [{name: a}]"}}),
        ({"nodeConfigMap": {"create": True, "name": "nodes"}}, {"nodes": {"node-config.yaml": "nodes: []"}}),
    ],
)
def test_config_maps_are_made_only_when_asked_for(values, expected):
    assert config_maps(render(values)) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {"tag": 1}}, "image.tag"),
        ({"standalone": "yes"}, "standalone"),
        ({"updateStrategy": {"type": "Never"}}, "updateStrategy.type"),
        ({"extraArgs": "--v=5"}, "extraArgs"),
        ({"nodeSelector": {"ascend": True}}, "nodeSelector.ascend"),
        ({"podResourcesPath": "/data/kubelet/pod-resources/kubelet.sock"}, "podResourcesPath"),
        ({"serviceMonitor": {"enable": True}}, "serviceMonitor"),
        ({"resourceName": "huawei.com/ascend-1980"}, "needs standalone=true"),
        ({"standalone": True, "resourceName": "ascend-1980"}, "resourceName"),
        ({"mountDriver": "no"}, "mountDriver"),
        ({"hamiVnpuMode": "soft"}, "must be template, hami-core or enpu"),
        ({"hamiVnpuMode": "template", "deviceConfig": "vnpus: ["}, "need a valid device config"),
        ({"nodeConfig": "nodes: ["}, "nodeConfig"),
        ({"nodeConfig": "nodes:\n- name: a\n filterDevices: {}", "standalone": True}, "nodeConfig"),
        ({"deviceSplitCount": -1}, "deviceSplitCount"),
        ({"image": {"repository": "docker.io/projecthami/ascend-device-plugin"}}, "still names the Go plugin"),
    ],
)
def test_mistakes_in_the_values_are_refused(values, message):
    with pytest.raises(RuntimeError, match=f"(?s)Error:.*{message}"):
        render(values)


@pytest.mark.parametrize("more", [{}, {"standalone": True, **MONITORING}], ids=["alone", "with our switches"])
def test_go_charts_values_are_enough(chart_with_go_values, more):
    flags = ["--config_file", "/device-config.yaml", "-node_config_file=/node-config.yaml", "--v", "4"]
    values = {
        "image": {"repository": "registry.example/plugin"},
        "daemonSet": {"args": flags},
        "hamiVnpuCore": {"enabled": True},
        "keyOfALaterGoChart": {"enabled": False},
    }
    objects = render({**values, **more}, chart=chart_with_go_values)
    usual = pod_spec(render(more))
    assert pod_spec(objects)["volumes"] == usual["volumes"]
    assert pod_spec(objects)["containers"][0]["args"] == [*usual["containers"][0]["args"], "--v", "4"]
    assert "hamiVnpuCore: true" in config_maps(objects)["hami-scheduler-device"]["device-config.yaml"]


def test_standalone_values_become_flags():
    values = {"standalone": True, "resourceName": "huawei.com/ascend-1980", "mountDriver": False}
    flags = pod_spec(render(values))["containers"][0]["args"]
    assert flags[3:] == ["--resource_name=huawei.com/ascend-1980", "--mount_driver=false"]


@pytest.mark.parametrize(
    ("values", "soft_slicing", "containers_per_chip"),
    [
        ({"hamiVnpuMode": "hami-core"}, "true", 10),
        ({"hamiVnpuMode": " hamiCore ", "deviceSplitCount": 20}, "true", 20),
        ({"hamiVnpuMode": "template", "deviceSplitCount": 20}, "false", 4),
        ({"hamiVnpuMode": "hami-core", "deviceSplitCount": 3, "deviceConfig": DEVICE_CONFIG}, "true", 3),
        ({"hamiVnpuMode": "hami-core", "deviceSplitCount": 3, "deviceConfig": LIST_CONFIG}, "true", 3),
        ({"deviceConfig": NEWEST_GO_CONFIG}, "false", 1),
        ({"deviceConfig": NEWEST_GO_CONFIG, "hamiVnpuCore": {"enabled": True}}, "true", 10),
        ({"deviceConfig": NEWEST_GO_CONFIG, "hamiVnpuCore": {"enabled": True}, "hamiVnpuMode": "template"}, "false", 1),
        ({"deviceConfig": NEWEST_GO_CONFIG, "hamiVnpuMode": "HAMi-core", "deviceSplitCount": 7}, "true", 7),
    ],
)
def test_values_of_the_newest_go_chart_reach_the_node(rig, values, soft_slicing, containers_per_chip):
    rig.config_file.write_text(config_maps(render(values))["hami-scheduler-device"]["device-config.yaml"])
    rig.enable_soft_slicing()  # for its library
    rig.node_config_file.write_text("nodes: []")
    rig.start_plugin()
    assert until(lambda: rig.node_annotations().get("hami-vnpu-core")) == soft_slicing
    assert {entry["count"] for entry in rig.report()} == {containers_per_chip}
