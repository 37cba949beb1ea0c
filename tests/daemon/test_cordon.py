"""Cordoning a chip with an annotation on the node."""

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from tests.checking import find_row, list_findings, run_check
from tests.helpers import stays

CORDON = "ascend-device-plugin/cordon"


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(REPORT_SECONDS=0.5, REPORT_JITTER_SECONDS=0)
    return rig


def list_closed(rig):
    """The chips on which the scheduler can place nothing."""
    return [physical_id for physical_id in rig.driver.chips if not rig.offer(physical_id)[2]]


def test_cordon_stops_new_pods_and_leaves_running_ones_and_their_metrics(rig):
    rig.start_with_metrics()
    rig.run_pod("running", rig.ask(2, template="vir05_1c_16g"))
    rig.annotate_node({CORDON: f"2, {rig.driver.uuid(5)}"})
    until(lambda: list_closed(rig) == [2, 5])
    with pytest.raises(AdmissionError, match="chip 5 .*cordoned"):
        rig.admit(rig.assign("late", rig.ask(5)))
    until(lambda: not rig.lock())
    assert rig.run_pod("other", rig.ask(3)) == [{"ASCEND_VISIBLE_DEVICES": "3"}]
    rig.restart_kubelet()
    assert len(rig.kubelet.healthy()) == 32  # a kubelet that restarts fails a pod whose devices are unhealthy
    until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", pod="running", device_uuid=rig.driver.uuid(2)))
    assert rig.scrape("ascend_device_plugin_chip_healthy", id=2) == [1]
    until(lambda: all(any(rig.driver.uuid(n) in event for event in rig.events("ChipCordoned")) for n in (2, 5)))
    assert rig.events("ChipFenced") == []

    rig.annotate_node({CORDON: None})
    until(lambda: list_closed(rig) == [] and rig.events("ChipUncordoned"))
    assert rig.run_pod("after", rig.ask(5)) == [{"ASCEND_VISIBLE_DEVICES": "5"}]


def test_plugin_that_starts_on_a_cordoned_chip_never_offers_it(rig):
    rig.annotate_node({CORDON: "4"})
    rig.start_plugin()
    assert list_closed(rig) == [4]


@pytest.mark.slow
def test_standalone_plugin_offers_no_chip_until_a_late_api_server_has_told_it_the_cordon(rig):
    rig.annotate_node({CORDON: "4"})
    rig.api.stop()
    rig.launch_plugin("--standalone")
    until(rig.driver.init_pids)
    assert stays(lambda: not rig.kubelet.healthy(), 7)
    rig.api.start()
    assert until(lambda: rig.kubelet.devices)["Ascend910-4"] == "Unhealthy"


@pytest.mark.slow
def test_standalone_plugin_waits_only_so_long_for_the_cordon_and_applies_it_later(rig):
    rig.set_constants(CORDON_WAIT_SECONDS=1)
    rig.annotate_node({CORDON: "4"})
    rig.api.stop()
    rig.start_plugin("--standalone").wait_for_log("WARNING .*cordon")
    assert len(rig.kubelet.healthy()) == 8
    rig.api.start()
    until(lambda: rig.kubelet.devices["Ascend910-4"] == "Unhealthy")


def test_sigterm_does_not_wait_for_the_cordon(rig):
    rig.set_constants(CORDON_WAIT_SECONDS=1000)
    rig.api.faults.append(Fault(times=float("inf"), status=503))
    plugin = rig.launch_plugin("--standalone")
    until(lambda: rig.driver.count_calls()["health"] >= 2 * 8)
    assert plugin.stop() == 0
    assert rig.kubelet.registrations == []


def test_cordon_holds_through_an_api_outage(rig):
    rig.annotate_node({CORDON: "4"})
    rig.start_plugin("--standalone")
    until(lambda: rig.kubelet.devices["Ascend910-4"] == "Unhealthy")
    rig.api.stop()
    assert stays(lambda: rig.kubelet.devices["Ascend910-4"] == "Unhealthy", 2)


def test_standalone_cordon_shows_the_chip_as_unhealthy(rig):
    rig.start_plugin("--standalone")
    rig.annotate_node({CORDON: "2,5"})
    until(lambda: set(rig.kubelet.devices) - set(rig.kubelet.healthy()) == {"Ascend910-2", "Ascend910-5"})
    until(lambda: rig.events("ChipCordoned"))
    rig.annotate_node({CORDON: ""})
    until(lambda: len(rig.kubelet.healthy()) == 8)


@pytest.mark.parametrize("bad", ["9", "two", "1-3", "二"])
def test_bad_cordon_value_is_a_warning_and_the_good_ones_count(rig, bad):
    plugin = rig.start_plugin()
    rig.annotate_node({CORDON: f"6,{bad}"})
    until(lambda: list_closed(rig) == [6])
    assert bad.upper() in plugin.wait_for_log("WARNING .*ascend-device-plugin/cordon")
    (event,) = until(lambda: rig.events("ConfigWarning"))
    assert bad.upper() in event


def test_check_shows_a_cordon_and_does_not_take_it_for_a_fault(rig):
    rig.annotate_node({CORDON: "2"})
    rig.start_plugin()
    until(lambda: list_closed(rig) == [2])
    output = run_check(rig, 0, "warn chips: chip 2 ")
    assert "cordoned" in find_row(output, rig.driver.uuid(2))
    assert list_findings(output, "fail") == []
