"""The node's labels: those of the Go plugin, and in standalone mode those of Huawei's."""

import re

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.driver import DRIVER_VERSION, PRESETS, make_chip
from testbed.standins.process import until
from tests.allocation import FOR_EVER
from tests.helpers import count_reports, stays

MEMORY_LABELS = ("mind-cluster/npu-chip-memory", "huawei.com/npu.chip.memory")


def test_labels_come_with_the_first_report(make_rig):
    rig = make_rig()
    rig.start_plugin()
    labels = {"node.kubernetes.io/npu.chip.name": "910B3", "huawei.com/driver.version": DRIVER_VERSION}
    assert rig.api.node_labels() == {"kubernetes.io/hostname": "npu-node-a", **labels}
    assert sum(request.startswith("PATCH") for request in rig.api.requests) == 1


@pytest.mark.parametrize("version", [{"fail_version": -8255}, {"version": "25.5.1 (beta+7)"}, {"version": "1" * 70}])
def test_driver_version_that_cannot_be_a_label_does_not_cost_the_report(rig, version):
    rig.driver.set_driver(**version)
    rig.start_plugin()
    label = rig.api.node_labels().get("huawei.com/driver.version", "")
    assert re.fullmatch(r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?", label)  # the API server's rule


@pytest.mark.parametrize(
    ("chips", "accelerator", "memory"),
    [
        (PRESETS["910"][:1], "huawei-Ascend910", "32G"),
        ([make_chip("910B3", 0, 0, hbm_mib=65535)], "huawei-Ascend910", "63G"),
        (PRESETS["910C"][:2], "huawei-Ascend910", "64G"),
        (PRESETS["310P Duo"], "huawei-Ascend310P", None),
        ([make_chip("310", 0, 0)], "huawei-Ascend310", None),
        (PRESETS["310B"], None, None),
        ([make_chip("Ascend950PR", 0, 0, hbm_mib=131072)], "huawei-npu", "128G"),
    ],
    ids=["910", "910B", "910C", "310P", "310", "310B", "950"],
)
def test_standalone_node_gets_the_labels_of_huaweis_plugin(make_rig, chips, accelerator, memory):
    rig = make_rig(chips)
    rig.start_plugin("--standalone", "--resource_name=example.com/chip")
    expected = {
        "kubernetes.io/hostname": "npu-node-a",
        "accelerator": accelerator,
        **dict.fromkeys(["node.kubernetes.io/npu.chip.name", "huawei.com/npu.chip.name"], chips[0]["name"]),
        **dict.fromkeys(["huawei.com/driver.version", "huawei.com/npu.driver.version"], DRIVER_VERSION),
        **dict.fromkeys(MEMORY_LABELS, memory),
    }
    expected = {key: value for key, value in expected.items() if value}
    until(lambda: rig.api.node_labels().keys() >= expected.keys())
    assert rig.api.node_labels() == expected


def wait_for_reports(rig, count):
    total = count_reports(rig) + count
    until(lambda: count_reports(rig) >= total)


def test_label_that_someone_else_sets_is_never_overwritten_but_ours_follow_the_driver(rig):
    rig.set_constants(REPORT_SECONDS=0.3, REPORT_JITTER_SECONDS=0)
    rig.api.label_node({"accelerator": "nvidia-a100"})
    rig.start_plugin("--standalone")
    until(lambda: rig.api.node_labels().get("huawei.com/npu.chip.name") == "910B3")
    rig.api.label_node({"huawei.com/npu.chip.name": "reserved"})  # between two of our reports
    wait_for_reports(rig, 3)
    rig.plugin.stop()

    rig.driver.set_driver(version="26.0.0")
    rig.start_plugin("--standalone")
    until(lambda: rig.api.node_labels()["huawei.com/npu.driver.version"] == "26.0.0")
    labels = rig.api.node_labels()
    assert (labels["accelerator"], labels["huawei.com/npu.chip.name"]) == ("nvidia-a100", "reserved")
    assert labels["huawei.com/driver.version"] == "26.0.0"

    rig.api.label_node({"accelerator": None})
    until(lambda: rig.api.node_labels().get("accelerator") == "huawei-Ascend910")


def test_chip_whose_memory_cannot_be_read_costs_no_other_label(make_rig):
    rig = make_rig([make_chip("910ProB", 0, 0, fail_hbm=-8010)])
    rig.start_plugin("--standalone")
    until(lambda: "accelerator" in rig.api.node_labels())
    assert rig.api.node_labels().keys().isdisjoint(MEMORY_LABELS)  # its DDR is not its memory


def test_label_that_a_policy_forbids_is_named_and_does_not_repeat_the_report(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.set_constants(RETRY_SECONDS=0.1)
    rig.api.faults += [Fault("PATCH .*/nodes/"), Fault("PATCH .*/nodes/", times=FOR_EVER, status=400)]
    rig.start_plugin("--standalone").wait_for_log("WARNING cannot set the node's labels accelerator")
    requests = len(rig.api.requests)
    assert stays(lambda: len(rig.api.requests) == requests, 1)


def test_labels_that_meet_a_conflict_are_set_without_waiting_for_the_next_report(make_rig):
    rig = make_rig()
    rig.set_constants(REPORT_SECONDS=60, RETRY_SECONDS=0.1)
    rig.driver.set(0, fail_hbm=-8010)  # or its size, which comes later, would cause a second report anyway
    rig.api.faults += [Fault("PATCH .*/nodes/"), Fault("PATCH .*/nodes/", status=409)]
    rig.start_plugin("--standalone")
    assert until(lambda: rig.api.node_labels().get("accelerator")) == "huawei-Ascend910"
