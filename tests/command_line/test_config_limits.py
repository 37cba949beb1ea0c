"""A config past a limit is refused with one line. Any other is read, however large it is, and however it was saved."""

import json
import textwrap

import pytest

from testbed.standins.driver import PROJECT
from testbed.standins.process import until

DEVICES = (PROJECT / "config.yaml").read_text()
OWN_ENTRY = "- name: npu-node-a\n  filterDevices: {index: [6, 7]}\n"
NODES = f"nodes:\n{OWN_ENTRY}"


def format_keys(count, indent="  "):
    return "".join(f"{indent}x{number}: 1\n" for number in range(count))


def format_merges(count):
    return f"  <<: [{', '.join(['{}'] * count)}]\n"


def wrap_in_configmap(key, text):
    """As `kubectl get -o yaml` prints one that was applied."""
    applied = json.dumps({"kind": "ConfigMap", "data": {key: text}})
    metadata = f"metadata:\n  annotations:\n    kubectl.kubernetes.io/last-applied-configuration: |\n      {applied}\n"
    return f"apiVersion: v1\ndata:\n  {key}: |\n{textwrap.indent(text, '    ')}kind: ConfigMap\n{metadata}"


def launch_until_decided(rig):
    plugin = rig.launch_plugin()
    until(lambda: plugin.popen.poll() is not None or rig.report())
    return plugin


def assert_refused(rig, file):
    plugin = launch_until_decided(rig)
    assert plugin.popen.poll() == 1
    (line,) = plugin.log().splitlines()
    assert str(file) in line and "limit" in line
    assert len(line) < 1000
    assert rig.kubelet.registrations == []


def list_offered(rig):
    counts = {entry["id"]: entry["count"] for entry in rig.report()}
    return [physical_id for physical_id in rig.driver.chips if counts.get(rig.driver.uuid(physical_id))]


def assert_filter_is_honored(rig):
    launch_until_decided(rig)
    assert list_offered(rig) == [0, 1, 2, 3, 4, 5]


# Each is a function, so that only the test that needs a text builds it.
NODES_PAST_A_LIMIT = {
    "20,000 keys in our entry": lambda: NODES + format_keys(20_000),
    "1,001 keys in another entry": lambda: f"{NODES}- name: other\n{format_keys(1000)}",
    "1,001 keys at the top": lambda: NODES + format_keys(1000, indent=""),
    "40,000 keys with as many merges": lambda: NODES + format_keys(40_000) + format_merges(40_000),
    "name of 30,000 brackets": lambda: f"{NODES}- name: '{'[' * 30_000}'\n",
    "name of 254 characters": lambda: f"{NODES}- name: {'n' * 254}\n",
    "UUID of 254 characters": lambda: f"nodes:\n- name: npu-node-a\n  filterDevices: {{uuid: [{'A' * 254}]}}\n",
    "5,000 aliases of a long name": lambda: f"{NODES}- name: &n {'n' * 200_000}\n" + "- name: *n\n" * 5000,
    "20 MB of aliases that we do not read": lambda: f"a: &a {'n' * 200_000}\nb: [{'*a, ' * 100}]\n{NODES}",
    "inside a ConfigMap": lambda: wrap_in_configmap("node-config.yaml", NODES + format_keys(2000)),
    "4 MiB": lambda: NODES + "#" * (4 << 20),
    "65 levels": lambda: f"{NODES}a: {'[' * 65}{']' * 65}\n",
    "200,000 values": lambda: f"a: &a [{'1, ' * 1000}]\nb: [{'*a, ' * 200}]\n{NODES}",
}
DEVICES_PAST_A_LIMIT = {
    "1,001 keys": lambda: DEVICES + format_keys(1000, indent=""),
    "template name of 254 characters": lambda: DEVICES.replace("vir05_1c_16g", "v" * 254),
    "20 MB of aliases": lambda: f"{DEVICES}a: &a {'n' * 200_000}\nb: [{'*a, ' * 100}]\n",
}


@pytest.mark.parametrize("case", NODES_PAST_A_LIMIT)
def test_node_config_past_a_limit_is_refused(rig, case):
    rig.node_config_file.write_text(NODES_PAST_A_LIMIT[case]())
    assert_refused(rig, rig.node_config_file)


@pytest.mark.parametrize("case", DEVICES_PAST_A_LIMIT)
def test_device_config_past_a_limit_is_refused(rig, case):
    rig.config_file.write_text(DEVICES_PAST_A_LIMIT[case]())
    assert_refused(rig, rig.config_file)


def test_edit_past_a_limit_is_rejected_and_the_filter_stays(rig):
    rig.node_config_file.write_text(NODES)
    rig.start_plugin()
    rig.configure_node(filterDevices={"uuid": ["A" * 254]})
    until(lambda: rig.events("ConfigRejected") or len(list_offered(rig)) != 6)
    assert ["limit" in message for message in rig.events("ConfigRejected")] == [True]
    assert list_offered(rig) == [0, 1, 2, 3, 4, 5]


def format_cluster(entry):
    """5,000 nodes, with ours last."""
    return "nodes:\n" + "".join(entry.replace("NUMBER", str(number)) for number in range(4999)) + OWN_ENTRY


FULL_ENTRY = "- name: npu-NUMBER.corp.example\n  vDeviceCount: 4\n  filterDevices:\n    index: [0, 1]\n"
SHARED = "shared: &shared {vDeviceCount: 4, hami-vnpu-core: false, filterDevices: {index: [0]}}\n"
NODES_WITHIN_THE_LIMITS = {
    "5,000 nodes": lambda: format_cluster(FULL_ENTRY),
    "5,000 nodes that share settings": lambda: SHARED + format_cluster("- {<<: *shared, name: npu-NUMBER}\n"),
    "5,000 patterns": lambda: format_cluster("- name: 'rack-NUMBER-[a-f]*'\n"),
    "5,000 nodes in a ConfigMap": lambda: wrap_in_configmap("node-config.yaml", format_cluster(FULL_ENTRY)),
    "1,000 keys in another entry": lambda: f"{NODES}- name: other\n{format_keys(999)}",
    "900 keys with 40,000 merges": lambda: f"{NODES}- name: other\n{format_keys(900)}{format_merges(40_000)}",
    "names of 253 characters": lambda: f"{NODES}- name: {'n' * 253}\n- name: '{'[' * 253}'\n",
    "long text that we do not read": lambda: f"# {'c' * 5000}\ndescription: {'d' * 5000}\n{NODES}",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", NODES_WITHIN_THE_LIMITS)
def test_large_node_config_within_the_limits_is_read(rig, case):
    rig.node_config_file.write_text(NODES_WITHIN_THE_LIMITS[case]())
    assert_filter_is_honored(rig)


COMMENT = "# 昇腾芯片配置\n"
SAVED = {
    "Notepad": lambda key, text: (COMMENT + text).replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda key, text: (COMMENT + text).replace("\n", "\r\n").encode("utf-16"),
    "GBK": lambda key, text: (COMMENT + text).encode("gbk"),
    "cp1252": lambda key, text: f"# caf\xe9\n{text}".encode("cp1252"),
    "full-width": lambda key, text: text.replace(": ", "：").replace(", ", "，").replace("6", "６").encode(),
    "web page": lambda key, text: text.replace("  ", "\xa0\xa0").encode(),
    "kubectl get": lambda key, text: wrap_in_configmap(key, text).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_both_files_as_people_save_them_read_as_clean_ones(rig, form):
    rig.config_file.write_bytes(SAVED[form]("device-config.yaml", DEVICES))
    rig.node_config_file.write_bytes(SAVED[form]("node-config.yaml", NODES))
    assert_filter_is_honored(rig)
    first = rig.report()[0]
    assert (first["type"], first["devmem"], first["count"]) == ("Ascend910B3", 65536, 4)
