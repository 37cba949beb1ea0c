"""A chip that keeps failing stays out, for longer each time."""

import time

import pytest

from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.scheduler import Ask
from tests.allocation import SMALL, expect_refusal, wait_for_outcome, whole
from tests.helpers import HEALTHY, QUICK_HEALTH, UNHEALTHY, stays

MAJOR = {"health": 2, "codes": "80E01801"}
SOUND = {"health": 0, "codes": "", "fail_health": 0}
DAY_SECONDS = 24 * 3600


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(**QUICK_HEALTH)
    return rig


def count_faults(rig, physical_id):
    labels = {"id": physical_id, "device_uuid": rig.driver.uuid(physical_id)}
    return rig.scrape("ascend_device_plugin_chip_faults_total", **labels)


def is_on_offer(rig, physical_id):
    if rig.standalone:
        return f"Ascend910-{physical_id}" in rig.kubelet.healthy()
    return rig.offer(physical_id) == HEALTHY


def begin_fault(rig, physical_id, fault=MAJOR):
    rig.driver.set(physical_id, **fault)
    if rig.standalone:
        until(lambda: not is_on_offer(rig, physical_id))
    else:
        until(lambda: rig.offer(physical_id) == UNHEALTHY)


def fail_and_come_back(rig, physical_id, fault=MAJOR):
    """Returns the seconds from the end of the fault until the chip is on offer."""
    begin_fault(rig, physical_id, fault)
    ended_at = time.monotonic()
    rig.driver.set(physical_id, **SOUND)
    until(lambda: is_on_offer(rig, physical_id))
    return time.monotonic() - ended_at


def isolate(rig, physical_id):
    """Returns the event."""
    fail_and_come_back(rig, physical_id)
    begin_fault(rig, physical_id)
    rig.driver.set(physical_id, **SOUND)
    (event,) = until(lambda: rig.events("ChipIsolated"))
    return event


def test_each_chip_comes_back_after_its_first_fault(rig):
    rig.start_with_metrics()
    assert count_faults(rig, 2) == [0]  # an alert can see the first fault only as a rise from 0
    for physical_id in (2, 3):
        fail_and_come_back(rig, physical_id)
    until(lambda: [count_faults(rig, physical_id) for physical_id in (2, 3, 4)] == [[1], [1], [0]])
    assert rig.run_pod("job", rig.ask(2)) == [whole(2)]
    assert rig.events("ChipIsolated") == []


def test_chip_takes_no_pod_after_its_second_fault_and_its_running_pod_keeps_its_device(rig):
    rig.start_with_metrics()
    rig.run_pod("holder", rig.ask(2, template=SMALL))
    (device,) = rig.kubelet.device_ids(rig.pod("holder"))["c0"]
    assert "chip 2 " in isolate(rig, 2)
    until(lambda: device in rig.kubelet.healthy())
    assert stays(lambda: rig.offer(2)[2] == 0, 1)
    expect_refusal(rig, rig.assign("late", rig.ask(2, template=SMALL)), "chip 2 ")
    wait_for_outcome(rig, "chip_unavailable")
    assert count_faults(rig, 2) == [2]
    assert rig.run_pod("other", rig.ask(3)) == [whole(3)]


def test_standalone_chip_that_is_isolated_is_healthy_only_while_a_pod_holds_it(rig):
    rig.start_with_metrics("--standalone")
    (env,) = rig.run_pod("holder", Ask(["any"]))
    physical_id = int(env["ASCEND_VISIBLE_DEVICES"])
    device = f"Ascend910-{physical_id}"
    isolate(rig, physical_id)
    until(lambda: device in rig.kubelet.healthy())
    with pytest.raises(AdmissionError, match=f"chip {physical_id} "):
        rig.kubelet.allocate([device])
    wait_for_outcome(rig, "chip_unavailable")
    rig.finish_pod("holder")
    until(lambda: rig.kubelet.devices.get(device) == "Unhealthy")


@pytest.mark.parametrize(
    ("constants", "seconds"),
    [({}, 600), ({"ISOLATION_SECONDS": 1.5 * DAY_SECONDS}, DAY_SECONDS)],
    ids=["ten-minutes", "a-day-at-most"],
)
def test_event_says_until_when_the_chip_stays_out(rig, constants, seconds):
    rig.set_constants(**QUICK_HEALTH, **constants)
    rig.start_plugin()
    earliest = int(time.time() + seconds)
    event = isolate(rig, 2)
    latest = int(time.time() + seconds) + 1
    assert any(time.strftime("%H:%M", time.gmtime(moment)) in event for moment in range(earliest, latest + 1))


def test_restart_of_the_plugin_releases_the_chip_as_the_event_says(rig):
    rig.start_plugin()
    assert "restart" in isolate(rig, 2).lower()
    rig.plugin.stop()
    rig.start_plugin()
    until(lambda: is_on_offer(rig, 2))


def test_isolation_outlasts_an_edit_of_the_config_and_a_restart_of_the_kubelet(rig):
    rig.start_plugin()
    isolate(rig, 2)
    rig.configure_node(vDeviceCount=2)
    until(lambda: rig.offer(3)[2] == 2)
    rig.restart_kubelet()
    assert stays(lambda: rig.offer(2)[2] == 0, 0.5)


@pytest.mark.slow
def test_time_out_doubles_with_each_further_fault(rig):
    rig.set_constants(**QUICK_HEALTH, ISOLATION_SECONDS=1)
    rig.start_plugin()
    fail_and_come_back(rig, 2)
    for seconds in (1, 2, 4):
        assert fail_and_come_back(rig, 2) >= seconds


def test_time_out_counts_from_the_end_of_the_fault(rig):
    rig.set_constants(**QUICK_HEALTH, ISOLATION_SECONDS=1.5)
    rig.start_plugin()
    fail_and_come_back(rig, 2)
    begin_fault(rig, 2)
    assert stays(lambda: rig.offer(2) == UNHEALTHY and not rig.events("ChipIsolated"), 2)
    assert fail_and_come_back(rig, 2) >= 1.5


def test_one_fault_whose_codes_and_level_change_counts_once(rig):
    rig.start_with_metrics()
    for health, code in [(2, "80E01801"), (3, "80CB8009"), (2, "80E01801")]:
        begin_fault(rig, 2, {"health": health, "codes": code})
        polls = rig.driver.count_calls()["health"] + 3 * len(rig.driver.chips)
        until(lambda polls=polls: rig.driver.count_calls()["health"] >= polls)
    fail_and_come_back(rig, 2)
    assert count_faults(rig, 2) == [1]
    assert rig.events("ChipIsolated") == []


@pytest.mark.parametrize("fault", [{"health": 2}, {"fail_health": -8010}], ids=["no-code", "failed-query"])
def test_fault_without_a_code_does_not_count_towards_isolation(rig, fault):
    rig.start_plugin()
    for each in (fault, MAJOR, fault):
        fail_and_come_back(rig, 2, each)
    assert rig.events("ChipIsolated") == []


def test_ignored_code_is_no_fault(rig):
    rig.start_with_metrics()
    for state in 2 * [{"health": 1, "codes": "81078603"}, SOUND]:
        rig.driver.set(2, **state)
        assert stays(lambda: is_on_offer(rig, 2), 0.5)
    fail_and_come_back(rig, 2)
    until(lambda: count_faults(rig, 2) == [1])
    assert rig.events("ChipIsolated") == []
