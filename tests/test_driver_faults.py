"""Chips and the driver fail and recover. How quickly the plugin reacts is measured by the benchmark."""

import time

import pytest

from testbed.driver import PRESETS, make_chip
from testbed.process import until
from tests.helpers import HEALTHY, UNHEALTHY, stays


def test_sick_lost_and_mute_chips_are_fenced_and_offered_again(rig):
    daemon = rig.start_plugin()
    rig.driver.set(1, health=2, codes="80E01801 80CB8009")
    rig.driver.set(2, health=0xFFFFFFFF)
    rig.driver.set(3, fail_health=-8010)
    until(lambda: [rig.offer(n) for n in range(5)] == [HEALTHY, UNHEALTHY, UNHEALTHY, UNHEALTHY, HEALTHY])
    assert rig.report()[1]["devmem"] == 65536
    daemon.wait_for_log("chip 1 .* fault codes: 0x80CB8009 0x80E01801")
    daemon.wait_for_log("chip 2 .* 0xFFFFFFFF")
    daemon.wait_for_log("chip 3 .* -8010")
    for n in (1, 2, 3):
        rig.driver.set(n, health=0, fail_health=0)
    until(lambda: all(rig.offer(n) == HEALTHY for n in range(8)))
    until(lambda: len(rig.api.events("ChipRecovered")) == 3)
    assert len(rig.api.events("ChipFenced")) == 3


@pytest.mark.slow
def test_events_of_a_chip_that_fails_again_and_again_are_few_and_end_on_fenced(rig):
    rig.start_plugin()
    for health in (2, 0, 2, 0, 2):
        rig.driver.set(0, health=health)
        until(lambda health=health: rig.offer(0) == (UNHEALTHY if health else HEALTHY))
    assert stays(lambda: [len(rig.api.events(reason)) for reason in ("ChipFenced", "ChipRecovered")] == [2, 1], 0.5)


def test_flapping_chip_stays_fenced_without_flooding_the_api(rig):
    rig.start_plugin()
    rig.driver.set(0, health=2)
    until(lambda: rig.offer(0) == UNHEALTHY and rig.api.events("ChipFenced"))
    rig.api.requests.clear()
    for health, seconds in [(0, 1), (2, 2.2)] * 2:
        rig.driver.set(0, health=health)
        assert stays(lambda: rig.offer(0) == UNHEALTHY, seconds)
    assert rig.api.requests == []


@pytest.mark.slow
def test_hung_call_fences_its_chip_and_holds_up_nothing_else(rig):
    daemon = rig.start_with_metrics()
    rig.run_pod("warm-up", rig.ask(3))
    threads = daemon.footprint()["threads"]
    rig.driver.set(0, hang="all")
    rig.driver.set(4, hang="health")
    rig.driver.set(1, health=3)
    until(lambda: rig.offer(1) == UNHEALTHY)
    assert rig.run_pod("job", rig.ask(2)) == [{"ASCEND_VISIBLE_DEVICES": "2"}]
    until(lambda: rig.offer(0) == rig.offer(4) == UNHEALTHY)
    until(lambda: rig.scrape("ascend_device_plugin_chip_healthy", id=0) == [0])
    until(lambda: not rig.scrape("hami_host_gpu_utilization_ratio", device_index=0))
    assert rig.scrape("hami_host_gpu_utilization_ratio", device_index=2) == [7]
    assert daemon.footprint()["threads"] <= threads + 8  # the pools may still have grown
    rig.driver.set(4, hang="")
    until(lambda: rig.offer(4) == HEALTHY)
    assert daemon.stop() == 0
    assert "overlap" not in rig.driver.log()


def test_driver_that_is_not_ready_is_tried_again(rig):
    rig.driver.set_driver(fail_init=-8005)
    daemon = rig.launch_plugin()
    daemon.wait_for_log("driver is not ready: dcmi_init returned -8005")
    assert not rig.report()
    rig.driver.set_driver()
    until(lambda: rig.offer(7) == HEALTHY)
    assert daemon.log().count("not ready") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "late"), [("910B", 2), ("310P Duo", 3)])
def test_chip_that_was_down_at_init_is_picked_up(make_rig, preset, late):
    rig = make_rig(PRESETS[preset])
    rig.driver.set(late, down=1)
    rig.driver.set_driver(init_ms=200)
    rig.start_plugin()
    assert [entry["index"] for entry in rig.report()] == list(range(len(rig.driver.chips) - 1))
    rig.driver.set(late, down=0)
    until(lambda: [entry["id"] for entry in rig.report()] == [chip["uuid"] for chip in PRESETS[preset]])
    until(lambda: all(rig.offer(n)[:2] == ({"Healthy"}, True) for n in rig.driver.chips))
    assert rig.run_pod("job", rig.ask(7, late)) == [{"ASCEND_VISIBLE_DEVICES": f"7,{late}"}]
    assert "overlap" not in rig.driver.log()


@pytest.mark.parametrize("comes", [0, 1], ids=["goes", "comes"])
def test_chip_that_comes_or_goes_during_an_init_does_not_shift_its_neighbours_ids(rig, comes):
    rig.driver.set(2, down=comes)
    rig.driver.set_driver(init_ms=1000)
    rig.launch_plugin()
    until(rig.driver.log)
    time.sleep(0.2)  # past its snapshot
    rig.driver.set(2, down=1 - comes)
    until(lambda: rig.offer(4) == HEALTHY)
    assert rig.run_pod("job", rig.ask(4, 7)) == [{"ASCEND_VISIBLE_DEVICES": "4,7"}]


@pytest.mark.slow
def test_slow_init_fences_no_chip(rig):
    rig.driver.set(7, down=1)
    daemon = rig.start_plugin()
    rig.driver.set_driver(init_ms=9000)
    rig.driver.set(7, down=0)
    until(lambda: rig.offer(7) == HEALTHY, 60)
    assert "fenced" not in daemon.log()


@pytest.mark.slow
def test_hung_init_is_named_and_in_the_end_fences_the_chips_that_it_hides(rig):
    rig.driver.set(7, down=1)
    daemon = rig.start_plugin()
    rig.driver.set_driver(hang="init")
    until(lambda: rig.offer(0) == UNHEALTHY, 60)
    daemon.wait_for_log("dcmi_init hangs")
    rig.driver.set_driver()
    until(lambda: rig.offer(0) == HEALTHY)


def test_alternating_fault_codes_give_one_event_each(rig):
    daemon = rig.start_plugin()
    for number, code in enumerate(["80E01801", "80CB8009"] * 2, 1):
        rig.driver.set(0, health=2, codes=code)
        until(lambda number=number: daemon.log().count("fault codes: 0x") == number)
    assert stays(lambda: sum("0x" in event for event in rig.api.events("ChipFenced")) == 2, 0.3)


def test_chip_that_drops_out_of_a_later_init_stays_listed_and_modules_stay_paired(make_rig):
    rig = make_rig(PRESETS["910C"][:8])
    for die in (0, 1):
        rig.driver.set(die, down=1)
    rig.start_plugin()
    for die in (4, 5):
        rig.driver.set(die, down=1)
    until(lambda: rig.offer(4) == rig.offer(5) == UNHEALTHY)
    modules = {n: entry["index"] // 2 for n in range(8) for entry in rig.report() if entry["id"] == rig.driver.uuid(n)}
    assert modules == {2: 0, 3: 0, 4: 1, 5: 1, 6: 2, 7: 2}
    until(lambda: rig.offer(6) == HEALTHY)
    assert rig.run_pod("job", rig.ask(6, 7)) == [{"ASCEND_VISIBLE_DEVICES": "6,7"}]


def test_unusable_uuids_and_a_second_model_are_reported_and_left_out(make_rig):
    rig = make_rig([*PRESETS["910B"][:6], make_chip("910B4", 6, 6)])
    rig.driver.set(0, uuid="0-0-0-0-0")
    rig.driver.set(2, uuid=rig.driver.uuid(1))
    rig.driver.set(3, fail_chip_info_v2=-8255)
    rig.driver.set(5, fail_die=-8006)
    daemon = rig.start_plugin()
    assert [(entry["id"], entry["index"]) for entry in rig.report()] == [(rig.driver.uuid(n), n - 3) for n in (3, 4)]
    assert len(rig.kubelet.devices) == 8
    for line in ("chip 0 .* all zeros", "chip 1 .* duplicate", "chip 2 .* duplicate", "chip 6 .* it is a 910B4"):
        daemon.wait_for_log(line)
    daemon.wait_for_log("card 5 device 0 cannot be identified")
    rig.driver.set(5, fail_die=0)
    until(lambda: rig.offer(5) == HEALTHY)
