"""Shorthands for the tests of the pure core."""

import time
from pathlib import Path

import ascend_device_plugin as plugin
from testbed.apiserver import merge_patch
from testbed.driver import PROJECT
from testbed.scheduler import make_pod

DATA = Path(__file__).parent / "data"
HEALTHY, UNHEALTHY = ({"Healthy"}, True, 4), ({"Unhealthy"}, False, 0)  # Rig.offer of a 910B3


def load_config(text=None, nodes="", node_name="npu-node-a"):
    text = (PROJECT / "config.yaml").read_text() if text is None else text
    vnpus = plugin.find_section(text, "devices.yaml", "vnpus", plugin.DEVICE_CONFIG_KEYS)
    return plugin.parse_config(
        vnpus, plugin.find_section(nodes, "nodes.yaml", "nodes", ["node-config.yaml"]), node_name
    )


MODEL = plugin.choose_model(load_config(), ["910B3"])


def chip(number, name="910B3", place=None):
    return plugin.Chip(place or (number, 0), number, number, number, f"U{number}", name, f"{name}-Ascend-V1", "")


def view_of(chips, nodes=""):
    config = load_config(nodes=nodes)
    return plugin.build_view(config, plugin.choose_model(config, [chips[0].name]), [*map(plugin.Status, chips)])[0]


def pod(name, *asks, assigned=True, **patch):
    raw = merge_patch(make_pod(name, "npu-node-a", "Ascend910B3", asks, assigned=assigned), {"metadata": {"uid": name}})
    return plugin.Pod(merge_patch(raw, patch))


def stays(condition, seconds):
    """Whether the condition holds throughout: the only way to see that something does not happen."""
    end = time.monotonic() + seconds
    while time.monotonic() < end and condition():
        time.sleep(0.02)
    return condition()
