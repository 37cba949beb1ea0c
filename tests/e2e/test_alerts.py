"""When the alerts that look back in time begin and end, by promtool. These tests start no cluster."""

import json

import pytest

from testbed.standins.driver import PROJECT
from testbed.standins.process import run

BLOCKED = 'ascend_device_plugin_starts_blocked_total{node="a", instance="pod-1"}'
FIRST_POD = 'ascend_device_plugin_chips{node="a", instance="pod-1"}'
SECOND_POD = 'ascend_device_plugin_chips{node="a", instance="pod-2"}'
OTHER_NODE = 'ascend_device_plugin_chips{node="b", instance="pod-3"}'
NO_NODE_LABEL = 'ascend_device_plugin_chips{instance="pod-4"}'
OTHER_WITHOUT_LABEL = 'ascend_device_plugin_chips{instance="pod-5"}'


def replay(directory, alert, series, firing):
    """`series` has a value for each minute, in promtool's notation. `firing` gives the number of alerts by minute."""
    count = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
    test = {
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "interval": "1m",
        "promql_expr_test": [
            {"expr": count, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": number}]}
            for minute, number in firing.items()
        ],
    }
    path = directory / "test.json"
    path.write_text(json.dumps({"rule_files": [str(PROJECT / "examples/alerts.yaml")], "tests": [test]}))
    return run("promtool", "test", "rules", path)


@pytest.mark.parametrize(
    ("values", "firing"),
    [("0x4 1x30", {4: 0, 5: 1, 13: 1, 16: 0}), ("3x4 0x30", {4: 0, 6: 0})],
    ids=["one blocked start", "the plugin restarts"],
)
def test_starts_blocked(tmp_path, values, firing):
    assert "SUCCESS" in replay(tmp_path, "AscendStartsBlocked", {BLOCKED: values}, firing)


@pytest.mark.parametrize(
    ("series", "firing"),
    [
        pytest.param({FIRST_POD: "8x9 0x19 8x9"}, {9: 0, 14: 0, 16: 1, 29: 1, 31: 0}, id="lost and back"),
        pytest.param({FIRST_POD: "8x9 stale", SECOND_POD: "_x20 0x99"}, {24: 0, 26: 1, 110: 1}, id="in a new pod"),
        pytest.param({FIRST_POD: "8x9 0x2 8x19"}, {12: 0, 16: 0}, id="a late driver"),
        pytest.param({FIRST_POD: "8x30", OTHER_NODE: "0x30"}, {30: 0}, id="a node that never had any"),
        pytest.param({NO_NODE_LABEL: "8x9 0x19", OTHER_WITHOUT_LABEL: "0x29"}, {9: 0, 16: 1}, id="no node label"),
    ],
)
def test_node_lost_all_chips(tmp_path, series, firing):
    assert "SUCCESS" in replay(tmp_path, "AscendNodeLostAllChips", series, firing)
