"""A real Prometheus scrapes several simulated nodes, and answers the alerts, the dashboard and HAMi-WebUI."""

import json
import re
import shutil
import signal
import subprocess
import urllib.parse
from contextlib import ExitStack

import pytest
import yaml

from testbed.standins.driver import PROJECT
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import Process, run, until
from testbed.standins.rig import Rig, fetch
from tests.gates import allocate_unrecorded, expect_held_back
from tests.helpers import HEALTHY, UNHEALTHY

RULES = PROJECT / "examples/alerts.yaml"
DASHBOARD = json.loads((PROJECT / "examples/dashboard.json").read_text())
ADDRESS = "127.0.0.1:9090"
NOBODY = "127.0.0.1:9"  # nothing listens there, in the sandbox's own network
JOB = "hami-ascend-device-plugin-metrics"
SECONDS = 120
MIB = 1 << 20


def ask(route, **parameters):
    status, body = fetch(f"http://{ADDRESS}/api/v1/{route}?{urllib.parse.urlencode(parameters)}")
    assert status in (0, 200, 503), body  # the other two while it starts
    return json.loads(body)["data"] if status == 200 else {}


def query(expression):
    return ask("query", query=expression).get("result", [])


def start_troubled_node(rig):
    """Chip 3 runs a pod, chip 4 has a vNPU made by hand, chip 7 is missing, and a config edit was rejected."""
    rig.driver.create_vnpu(4, "vir05_1c_16g")
    rig.driver.set(3, used_mib=12345, utilization=66, celsius=58, deciwatts=1234)
    rig.driver.set(7, down=1)
    rig.set_constants(RECOVERY_SECONDS=0.2)
    rig.start_with_metrics("--npu_exporter_metrics")
    rig.run_pod("job", rig.ask(3, template="vir05_1c_16g"))
    rig.config_file.write_text("vnpus: [")


def block_a_start(rig):
    """The kubelet stores one pod's reply under another pod."""
    ids, reply, _ = allocate_unrecorded(rig, rig.assign("decoy", rig.ask(0), lock=False))
    rig.delete_pod("decoy")
    pod = rig.assign("blocked", rig.ask(1), lock=False)
    rig.kubelet.record(pod, "c0", ids, reply)
    expect_held_back(rig, pod)
    until(lambda: rig.events("StartBlocked"))
    rig.delete_pod("blocked")


def fail_twice(rig, physical_id):
    """The second fault lasts."""
    for health, codes, offer in [(2, "80E01801", UNHEALTHY), (0, "", HEALTHY), (2, "80E01801", UNHEALTHY)]:
        rig.driver.set(physical_id, health=health, codes=codes)
        until(lambda offer=offer: rig.offer(physical_id) == offer)


def start_standalone_node(rig):
    """Two of its chips have one UUID, which must not break the joins of the whole fleet. Chip 6 is cordoned."""
    rig.annotate_node({"ascend-device-plugin/cordon": "6"})
    rig.driver.set(5, uuid=rig.driver.uuid(4))
    rig.start_with_metrics("--standalone")
    rig.run_pod("training", rig.ask(0, 1))


def start_standalone_node_without_a_driver(rig):
    rig.driver.plug_in([])
    shutil.rmtree(rig.host / "usr/local/Ascend")
    rig.launch_plugin("--standalone", f"--metrics_address={rig.metrics_address}").wait_for_log("no Ascend driver")


def start_node_that_will_lose_its_driver(rig):
    rig.start_with_metrics("--standalone")


def lose_driver(rig):
    """As in a reboot into a kernel that lacks the driver's modules."""
    rig.plugin.stop(signal.SIGKILL)
    rig.driver.set_loaded(False)
    rig.launch_plugin("--standalone", f"--metrics_address={rig.metrics_address}")


def start_node_without_chips(rig):
    rig.driver.plug_in([])
    rig.launch_plugin(f"--metrics_address={rig.metrics_address}")


def start_prometheus(addresses, directory):
    """As the ServiceMonitor sets it up, except that the node called `plain` gets no label."""
    targets = [
        {"targets": [address], "labels": {} if node == "plain" else {"node": node}}
        for node, address in addresses.items()
    ]
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": JOB, "honor_labels": True, "static_configs": targets}],
    }
    (directory / "config.json").write_text(json.dumps(config))
    flags = ["--config.file=config.json", "--storage.tsdb.path=data", f"--web.listen-address={ADDRESS}"]
    return Process(["prometheus", *flags], directory / "log")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The nodes by name, once Prometheus has seen all that is wrong with them."""
    starters = {
        "troubled": start_troubled_node,
        "standalone": start_standalone_node,
        "cpu": start_standalone_node_without_a_driver,
        "lost": start_node_that_will_lose_its_driver,
        "plain": start_node_without_chips,
    }
    with ExitStack() as stack:
        rigs = {node: stack.enter_context(Rig()) for node in starters}
        for node, start in starters.items():
            start(rigs[node])
        addresses = {node: rig.metrics_address for node, rig in rigs.items()}
        stack.callback(start_prometheus({**addresses, "down": NOBODY}, tmp_path_factory.mktemp("prometheus")).stop)

        # A rate needs two scrapes.
        until(lambda: len(query("rate(ascend_device_plugin_build_info[10m])")) == len(rigs), SECONDS, every=0.5)
        until(lambda: query('ascend_device_plugin_chips{node="lost"} == 8'), SECONDS, every=0.5)
        lose_driver(rigs["lost"])
        until(lambda: query('ascend_device_plugin_chips{node="lost"} == 0'), SECONDS, every=0.5)
        troubled = rigs["troubled"]
        with pytest.raises(AdmissionError):
            troubled.admit(troubled.assign("stray", troubled.ask(0), lock=False, assigned=False))
        block_a_start(troubled)
        fail_twice(troubled, 5)
        until(lambda: len(query("count by (alertname) (ALERTS)")) == len(read_rules()), SECONDS, every=0.5)
        until(lambda: not query('ALERTS{alertname="AscendPluginDown", node="lost"}'), SECONDS, every=0.5)
        for name in ("hami_vgpu_memory_limit_bytes", "hami_host_gpu_utilization_ratio"):
            until(lambda name=name: len(query(f"count by (node) ({name})")) == 2, SECONDS, every=0.5)
        yield rigs


def read_rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


def test_promtool_accepts_the_rules_and_each_exposition(fleet):
    assert f"SUCCESS: {len(read_rules())} rules found" in run("promtool", "check", "rules", RULES)
    for rig in fleet.values():
        exposition = fetch(f"http://{rig.metrics_address}/metrics")[1]
        lint = subprocess.run(["promtool", "check", "metrics"], input=exposition, capture_output=True, text=True)
        assert (lint.returncode, lint.stderr) == (0, "")


def test_nodes_count_their_chips_in_both_modes_also_when_they_have_none(fleet):
    counts = {
        series["metric"].get("node", "plain"): series["value"][1] for series in query("ascend_device_plugin_chips")
    }
    assert counts == {"troubled": "7", "plain": "0", "standalone": "8", "lost": "0", "cpu": "0"}


def test_hami_webuis_queries_give_the_simulated_figures(fleet):
    driver = fleet["troubled"].driver
    health = query('npu_chip_info_health_status{node="npu-node-a"}')
    found = {int(series["metric"]["id"]): (series["metric"]["vdie_id"], series["value"][1]) for series in health}
    assert found == {chip: (driver.uuid(chip), "0" if chip == 5 else "1") for chip in range(7)}
    figures = {"hbm_used_memory": 12345, "hbm_total_memory": 65536, "utilization": 66, "temperature": 58}
    for name, value in {**figures, "power": 123.4}.items():
        (series,) = query(f'avg(npu_chip_info_{name}{{vdie_id="{driver.uuid(3)}"}})')
        assert series["value"][1] == str(value)


def test_each_alert_names_its_trouble_and_none_is_for_a_sound_node(fleet):
    plain = fleet["plain"].metrics_address
    alerts = ask("alerts")["alerts"]
    first_sentences = [(item["labels"]["alertname"], item["annotations"]["summary"].split(". ")[0]) for item in alerts]
    assert sorted(first_sentences) == [
        ("AscendChipFenced", "Chip 5 on troubled is unhealthy and takes no pods"),
        ("AscendChipKeepsFailing", "Chip 5 on troubled has failed 2 times within a day"),
        ("AscendChipWithheld", "Chip 4 on troubled takes no new pods (has_vnpu)"),
        ("AscendChipsMissing", "The driver on troubled does not list 1 of its chips"),
        ("AscendConfigInvalid", "The config on troubled is missing or has a mistake, which the plugin's log names"),
        ("AscendNodeLostAllChips", "The node lost had NPUs, and now has none"),
        ("AscendNodeNotReporting", f"The scheduler hears nothing from {plain}"),
        ("AscendPluginDown", "The device plugin on down does not answer, so new NPU pods fail there."),
        ("AscendPodsRefused", "Pods on troubled are refused (no_pending_pod)"),
        ("AscendStartsBlocked", "The plugin on troubled kept a container from starting with another one's NPUs"),
    ]


@pytest.mark.parametrize("rule", read_rules(), ids=lambda rule: rule["alert"])
def test_alert_text_uses_only_labels_that_exist_without_relabelling(fleet, rule):
    text = rule["annotations"]["summary"].replace("or $labels.node $labels.instance", "$labels.instance")
    (series,) = query(rule["expr"])
    assert set(re.findall(r"\$labels\.(\w+)", text)) <= series["metric"].keys() - {"node"}


def read_panel(title, node=".*"):
    """What a panel shows: a stat's number, a table's rows, or a graph's values by legend."""
    (panel,) = [panel for panel in DASHBOARD["panels"] if panel["title"] == title]
    (target,) = panel["targets"]
    results = query(target["expr"].replace("$node", node))
    if panel["type"] == "stat":
        (series,) = results
        return float(series["value"][1])
    if panel["type"] == "table":
        columns = panel["transformations"][0]["options"]["include"]["names"]
        rows = [{**series["metric"], "Value": series["value"][1]} for series in results]
        return sorted([row[column] for column in columns] for row in rows)
    legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
    return {legend.format_map({"node": "", **series["metric"]}): float(series["value"][1]) for series in results}


def test_each_panel_of_the_dashboard_shows_the_simulated_state(fleet):
    shown = {panel["title"]: read_panel(panel["title"]) for panel in DASHBOARD["panels"]}
    memory = shown.pop("Memory in use")
    use = shown.pop("AI Core use")
    assert (memory["troubled chip 3"], memory["standalone chip 7"]) == (12345 * MIB, 3007 * MIB)
    assert (use["troubled chip 3"], use["standalone chip 7"]) == (66, 7)
    assert list(shown.pop("Refusals")) == ["troubled no_pending_pod"]
    assert shown.pop("Containers served").keys() >= {"troubled", "standalone"}
    assert shown.pop("Blocked starts") > 0
    assert shown == {
        "Nodes with chips": 2,
        "Healthy chips": 13,
        "Cordoned chips": 1,
        "Chips in use": 3,
        "Unhealthy chips": 1,
        "Missing chips": 1,
        "Invalid configs": 1,
        "Not reporting": 1,
        "Plugins down": 1,
        "Unhealthy chips by node": [["troubled", "5", "5", "910B3", "25.5.1", fleet["troubled"].driver.uuid(5)]],
        "Active faults": [["troubled", "5", "5", "0x80E01801"]],
        "Faults by code": {"0x80E01801": 1},
        "Pods on chips": [
            ["standalone", "0", "0", "910B3", "default", "training", "c0", str(65536 * MIB)],
            ["standalone", "1", "1", "910B3", "default", "training", "c0", str(65536 * MIB)],
            ["troubled", "3", "3", "910B3", "default", "job", "c0", str(16384 * MIB)],
        ],
    }


def test_dashboards_variable_lists_the_nodes_and_narrows_every_panel(fleet):
    (variable,) = [item for item in DASHBOARD["templating"]["list"] if item["name"] == "node"]
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    assert ask(f"label/{label}/values", **{"match[]": selector}) == ["cpu", "down", "lost", "standalone", "troubled"]
    assert [panel["title"] for panel in DASHBOARD["panels"] if read_panel(panel["title"], "down")] == ["Plugins down"]
