"""The manifests, the examples and the chart agree with each other and with the program."""

import configparser
import re
import shlex

import pytest
import yaml

from ascend_device_plugin import __version__
from testbed.standins.driver import PROJECT, make_chip
from testbed.standins.process import run, until

CHART = PROJECT / "charts/ascend-device-plugin"
MANIFESTS = ["daemonset.yaml", "daemonset-standalone.yaml"]
EVENTS = {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}


def read_objects(name):
    documents = yaml.safe_load_all((PROJECT / name).read_text())
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def read_pod_template(manifest):
    (daemonset,) = [item for item in read_objects(manifest).values() if item["kind"] == "DaemonSet"]
    return daemonset["spec"]["template"]


def list_permissions(role):
    return {f"{verb} {kind}" for rule in role["rules"] for verb in rule["verbs"] for kind in rule["resources"]}


def test_chart_has_the_programs_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, f"v{__version__}")


def test_manifests_name_the_image_of_this_version():
    paths = [*PROJECT.glob("daemonset*.yaml"), *PROJECT.glob("examples/*.yaml")]
    tags = {tag for path in paths for tag in re.findall(r"localhost/ascend-device-plugin:([\w.]+)", path.read_text())}
    assert tags == {f"v{__version__}"}


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ([], [f"localhost/ascend-device-plugin:v{__version__}"]),
        (["IMAGE=registry.example/plugin:1"], ["registry.example/plugin:1"]),
    ],
)
def test_make_image_gives_the_names_that_manifests_use(variables, names):
    assert re.findall(r"-t (\S+)", run("make", "--dry-run", "image", *variables, cwd=PROJECT)) == names


def test_manifest_adds_only_the_events_role_to_the_go_plugins_permissions():
    ours = read_objects("daemonset.yaml")
    role = ("ClusterRole", "hami-ascend")
    assert ours[role]["rules"] == read_objects("tests/e2e/go-plugin.yaml")[role]["rules"]
    events = read_objects("examples/events-role.yaml")
    assert events == {key: item for key, item in ours.items() if key[1] == "hami-ascend-events"}
    assert events["ClusterRole", "hami-ascend-events"]["rules"] == [EVENTS]


def test_standalone_manifest_grants_no_change_to_pods():
    role = read_objects("daemonset-standalone.yaml")["ClusterRole", "ascend-device-plugin-standalone"]
    assert list_permissions(role) == {"list pods", "get nodes", "patch nodes", "create events"}


def test_trial_can_only_read_and_creates_no_directory():
    objects = read_objects("examples/trial.yaml")
    assert list_permissions(objects["ClusterRole", "ascend-device-plugin-trial"]) == {"get nodes", "list pods"}
    pod = objects["Job", "ascend-device-plugin-trial"]["spec"]["template"]["spec"]
    assert {mount.get("readOnly") for mount in pod["containers"][0]["volumeMounts"]} == {True}
    assert {volume["hostPath"].get("type") for volume in pod["volumes"] if "hostPath" in volume} == {"Directory"}
    assert objects.keys().isdisjoint({**read_objects("daemonset.yaml"), **read_objects("daemonset-standalone.yaml")})


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_deleting_a_manifest_leaves_the_runtime_class(manifest):
    assert "RuntimeClass" not in {kind for kind, _ in read_objects(manifest)}
    assert read_objects("examples/runtimeclass.yaml")["RuntimeClass", "ascend"]["handler"] == "ascend"


def test_plugin_requests_enough_cpu_to_serve_pods_during_an_update():
    containers = [read_pod_template(manifest)["spec"]["containers"][0] for manifest in MANIFESTS]
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert [each["resources"]["requests"]["cpu"] for each in [*containers, values]] == 3 * ["100m"]


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_plugin_can_read_the_hosts_usr_without_hiding_its_own(manifest):
    pod = read_pod_template(manifest)["spec"]
    (name,) = [volume["name"] for volume in pod["volumes"] if volume.get("hostPath") == {"path": "/usr"}]
    mounts = [mount for mount in pod["containers"][0]["volumeMounts"] if mount["name"] == name]
    assert mounts == [{"name": name, "mountPath": "/host/usr", "readOnly": True}]


def test_the_two_manifests_share_no_object():
    assert read_objects("daemonset.yaml").keys().isdisjoint(read_objects("daemonset-standalone.yaml"))


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_service_monitor_reaches_the_pods_through_one_service(manifest):
    (monitor,) = read_objects("examples/metrics-servicemonitor.yaml").values()
    services = read_objects("examples/metrics-service.yaml").values()
    labels = read_pod_template(manifest)["metadata"]["labels"]
    (service,) = [item for item in services if item["spec"]["selector"].items() <= labels.items()]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()


@pytest.mark.parametrize(("node", "devices"), [("npu-node-a", 80), ("npu-node-b", 28), ("npu-infer-3", 80)])
def test_node_config_example_does_what_it_says(make_rig, node, devices):
    rig = make_rig()
    rig.enable_soft_slicing()
    rig.launch_plugin(f"--node_name={node}", f"--node_config_file={PROJECT}/examples/node-config.yaml")
    assert len(until(lambda: rig.kubelet.devices)) == devices


@pytest.mark.parametrize("path", ["config.yaml", "examples/alerts.yaml", "examples/dashboard.json"])
def test_file_that_the_chart_also_has_is_kept_only_once(path):
    assert (PROJECT / path).samefile(CHART / "files" / (PROJECT / path).name)


@pytest.mark.parametrize("config", ["config.yaml", "examples/volcano-configmap.yaml"])
@pytest.mark.parametrize(
    ("name", "common_word", "memory_mib"),
    [("910B1", "Ascend910B1", 65536), ("910B2C", "Ascend910B2C", 65536), ("Ascend950PR", "Ascend950PR", 131072)],
)
def test_chips_that_hami_has_no_entry_for_are_offered_whole(make_rig, config, name, common_word, memory_mib):
    rig = make_rig([make_chip(name, number, number, hbm_mib=memory_mib) for number in range(2)])
    rig.start_plugin(f"--config_file={PROJECT / config}")
    assert rig.kubelet.resource == f"huawei.com/{common_word}"
    assert [(entry["type"], entry["count"], entry["devmem"]) for entry in rig.report()] == 2 * [
        (common_word, 1, memory_mib)
    ]
    assert rig.run_pod("job", rig.ask(1, quota_mib=memory_mib), hami="2.11") == [{"ASCEND_VISIBLE_DEVICES": "1"}]


def test_systemd_unit_serves_a_pod_with_the_settings_that_it_suggests(rig):
    text = (PROJECT / "examples/ascend-device-plugin.service").read_text()
    text = text.replace("/etc/ascend-device-plugin", str(rig.directory / "etc"))
    run("sh", "-ec", "\n".join(re.findall(r"^#   \$ (.*)", text, re.MULTILINE)))
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(text)
    variables = dict(setting.split("=", 1) for setting in shlex.split(unit["Service"]["Environment"]))
    variables.update(re.findall(r"^#   (\w+)=(.*)", text, re.MULTILINE))
    command = re.sub(r"\$(\w+)", lambda match: variables[match[1]], unit["Service"]["ExecStart"])
    command = command.replace("/data/kubelet", str(rig.kubelet.directory.parent))
    rig.environment["KUBECONFIG"] = str(rig.directory / "no-kubeconfig")
    rig.start_with_metrics(*command.split()[1:])
    (env,) = rig.run_pod("job", rig.ask(0))
    assert env["ASCEND_VISIBLE_DEVICES"].isdigit()
    assert (rig.directory / "etc/node-config.yaml").exists()
    assert rig.scrape("ascend_device_plugin_config_valid") == [1]
