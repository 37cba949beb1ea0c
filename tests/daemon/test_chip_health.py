"""Chips fail and recover. How quickly the plugin reacts is measured by the benchmark."""

import re
import signal
import time

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from testbed.standins.scheduler import Ask
from tests.checking import find_row, run_check
from tests.helpers import BOTH_MODES, HEALTHY, QUICK_HEALTH, UNHEALTHY, stays


def test_faulty_lost_and_mute_chips_are_unhealthy_until_they_recover(rig):
    plugin = rig.start_plugin()
    rig.driver.set(1, health=2, codes="80E01801 80CB8009")
    rig.driver.set(2, health=0xFFFFFFFF)
    rig.driver.set(3, fail_health=-8010)
    until(lambda: [rig.offer(n) for n in range(5)] == [HEALTHY, UNHEALTHY, UNHEALTHY, UNHEALTHY, HEALTHY])
    assert rig.report()[1]["devmem"] == 65536
    plugin.wait_for_log("chip 1 .* fault codes: 0x80CB8009 0x80E01801")
    plugin.wait_for_log("chip 2 .* 0xFFFFFFFF")
    plugin.wait_for_log("chip 3 .* -8010")
    for n in (1, 2, 3):
        rig.driver.set(n, health=0, fail_health=0)
    until(lambda: all(rig.offer(n) == HEALTHY for n in range(8)))
    until(lambda: len(rig.events("ChipRecovered")) == 3)
    assert len(rig.events("ChipFenced")) == 3


def test_events_of_a_chip_that_fails_again_and_again_are_few_and_end_on_unhealthy(rig):
    rig.set_constants(**QUICK_HEALTH)
    rig.start_plugin()
    for health in (2, 0, 2, 0, 2):
        rig.driver.set(0, health=health)
        until(lambda health=health: rig.offer(0) == (UNHEALTHY if health else HEALTHY))
    assert stays(lambda: [len(rig.events(reason)) for reason in ("ChipFenced", "ChipRecovered")] == [2, 1], 0.5)


def test_flapping_chip_stays_unhealthy_without_flooding_the_api(make_rig):
    """Each state lasts for two polls."""
    rig = make_rig(PRESETS["910B"][:1])
    rig.set_constants(REPORT_SECONDS=600, **{"Driver.HEALTH_POLL_SECONDS": 0.5})
    rig.start_plugin("--check_idle_vnpu_interval=0")
    rig.driver.set(0, health=2)
    until(lambda: rig.offer(0) == UNHEALTHY and rig.events("ChipFenced"))
    rig.api.requests.clear()
    for health in (0, 2, 0, 2):
        rig.driver.set(0, health=health)
        polls = rig.driver.count_calls()["health"]
        until(lambda polls=polls: rig.driver.count_calls()["health"] >= polls + 2)
        assert rig.offer(0) == UNHEALTHY
    assert rig.api.requests == []


@pytest.mark.slow
def test_hung_call_makes_its_chip_unhealthy_and_holds_up_nothing_else(rig):
    rig.set_constants(**QUICK_HEALTH, HANG_SECONDS=4, SLOW_POLL_SECONDS=1)
    plugin = rig.start_with_metrics()
    rig.run_pod("warm-up", rig.ask(3))
    threads = plugin.footprint()["threads"]
    rig.driver.set(0, hang="all")
    rig.driver.set(4, hang="health")
    rig.driver.set(1, health=3)
    until(lambda: rig.offer(1) == UNHEALTHY)
    assert rig.run_pod("job", rig.ask(2)) == [{"ASCEND_VISIBLE_DEVICES": "2"}]
    until(lambda: rig.offer(0) == rig.offer(4) == UNHEALTHY)
    until(lambda: rig.scrape("ascend_device_plugin_chip_healthy", id=0) == [0])
    until(lambda: not rig.scrape("hami_host_gpu_utilization_ratio", device_index=0))
    assert rig.scrape("hami_host_gpu_utilization_ratio", device_index=2) == [7]
    assert plugin.footprint()["threads"] <= threads + 8  # the pools may still have grown
    rig.driver.set(4, hang="")
    until(lambda: rig.offer(4) == HEALTHY)
    assert plugin.stop() == 0
    assert "overlap" not in rig.driver.log()


def test_alternating_fault_codes_give_one_event_each(rig):
    plugin = rig.start_plugin()
    for number, code in enumerate(["80E01801", "80CB8009"] * 2, 1):
        rig.driver.set(0, health=2, codes=code)
        until(lambda number=number: plugin.log().count("fault codes: 0x") == number)
    assert stays(lambda: sum("0x" in event for event in rig.events("ChipFenced")) == 2, 0.3)


def test_call_for_fault_codes_that_hangs_does_not_hide_a_major_fault(rig):
    rig.set_constants(HANG_SECONDS=1000)  # or the hang itself would make the chip unhealthy
    rig.start_plugin()
    rig.driver.set(0, health=2, hang="errorcode")
    until(lambda: rig.offer(0) == UNHEALTHY)
    assert "major" in until(lambda: rig.events("ChipFenced"))[0]


@pytest.mark.slow
def test_readings_that_take_3_seconds_to_fail_cost_neither_health_nor_the_scrape(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    for call in ("power", "temperature", "utilization"):
        rig.driver.set(2, **{f"slow_{call}": 3000, f"fail_{call}": -8010})
    rig.start_with_metrics("--npu_exporter_metrics")

    def scrape():
        started = time.monotonic()
        assert rig.scrape("ascend_device_plugin_chip_healthy") == [1] * 4
        assert time.monotonic() - started < 9  # Prometheus gives up after 10 s
        return time.monotonic() > end

    end = time.monotonic() + 11
    until(scrape, 60, every=1)
    assert rig.scrape("npu_chip_info_temperature", id=6) == [41]
    assert rig.scrape("npu_chip_info_temperature", id=2) == rig.events("ChipFenced") == []


@pytest.mark.slow
@BOTH_MODES
def test_only_the_health_query_decides_health_while_other_calls_hang(rig, mode):
    rig.set_constants(HANG_SECONDS=4, SLOW_POLL_SECONDS=1)
    rig.enable_soft_slicing()
    rig.start_with_metrics(*mode)
    for physical_id, call in enumerate(["hbm", "temperature", "vnpu", "share"]):
        rig.driver.set(physical_id, hang=call)
    assert stays(lambda: rig.scrape("ascend_device_plugin_chip_healthy") == [1] * 8, 7)
    assert rig.events("ChipFenced") == []
    for physical_id in range(4):
        rig.driver.set(physical_id, health=2)
    until(lambda: sum("major" in event for event in rig.events("ChipFenced")) == 4)


def test_standalone_chip_whose_list_of_vnpus_hangs_from_the_start_is_named(rig):
    rig.set_constants(HANG_SECONDS=3)
    rig.driver.set(2, hang="vnpu")
    rig.start_plugin("--standalone").wait_for_log("WARNING .*(chip 2 .*vNPU|vNPU.*chip 2 )")


def test_driver_is_asked_for_no_metric_while_metrics_are_off(rig):
    rig.start_plugin()
    until(lambda: rig.driver.count_calls()["health"] >= 3 * 8)
    readings = ["hbm", "ddr", "utilization", "temperature", "power", "errorcode"]
    assert rig.driver.count_calls().keys().isdisjoint(readings)


def test_failed_reading_of_device_share_keeps_the_last_known_value(rig):
    rig.set_constants(SLOW_POLL_SECONDS=0.1)
    rig.enable_soft_slicing()
    rig.start_plugin()
    until(lambda: rig.offer(0) == HEALTHY)
    rig.driver.set(0, fail_share=-8010)
    assert stays(lambda: rig.offer(0) == HEALTHY, 2)
    assert rig.run_pod("job", rig.ask(0, quota_mib=1000))[0]["NPU_MEM_QUOTA"] == "1000"


def test_call_that_hangs_after_a_stall_of_the_process_is_seen_and_not_repeated(make_rig):
    rig = make_rig(PRESETS["910B"][:1])
    rig.set_constants(HANG_SECONDS=2, **{"Driver.HEALTH_POLL_SECONDS": 0.1})
    daemon = rig.start_plugin()
    daemon.popen.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    rig.driver.set(0, hang="health")
    polls = rig.driver.count_calls()["health"]
    daemon.popen.send_signal(signal.SIGCONT)
    until(lambda: rig.offer(0) == UNHEALTHY)
    assert rig.driver.count_calls()["health"] <= polls + 1


def test_hung_list_of_vnpus_stops_the_clean_up_of_that_chip_alone(rig):
    rig.set_constants(HANG_SECONDS=2)
    daemon = rig.start_plugin("--check_idle_vnpu_interval=1")
    rig.driver.set(1, hang="vnpu")
    rig.run_pod("job", rig.ask(2, template="vir05_1c_16g"))
    leak = rig.driver.create_vnpu(2, "vir05_1c_16g")
    rig.delete_pod("job")
    until(lambda: leak not in rig.driver.vnpus())
    daemon.wait_for_log("WARNING .*chip 1 .* hangs")


@pytest.mark.parametrize("standalone", [False, True], ids=["scheduler", "standalone"])
def test_fault_names_the_pods_that_hold_the_chip(make_rig, standalone):
    rig = make_rig(PRESETS["910B"][:2])
    plugin = rig.start_plugin(*["--standalone"] * standalone)
    if standalone:
        (env,) = rig.run_pod("victim-0", Ask(["any"]))
        faulty = int(env["ASCEND_VISIBLE_DEVICES"])
        victims = ["victim-0"]
    else:
        faulty = 0
        victims = ["victim-0", "victim-1"]
        for name in [*victims, "finished"]:
            rig.run_pod(name, rig.ask(faulty, template="vir05_1c_16g"))
        rig.finish_pod("finished")
    rig.run_pod("bystander", rig.ask(1 - faulty))
    rig.driver.set(faulty, health=2, codes="80E01801")

    for name in victims:
        event = until(lambda name=name: rig.api.pod_events("ChipFenced", name))[-1]
        assert event["type"] == "Warning"
        assert f"chip {faulty} " in event["message"]
        assert f"chip {faulty} " in plugin.wait_for_log(f"WARNING .*default/{name}")
    row = find_row(run_check(rig, 1, f"fail chips: chip {faulty} .*0x80E01801"), rig.driver.uuid(faulty))
    assert re.findall(r"default/([\w-]+)", row) == victims
    assert rig.api.pod_events("ChipFenced", "bystander") == []
    assert not re.search("WARNING .*(bystander|default/finished)", plugin.log())


def test_fault_is_announced_although_the_pods_cannot_be_listed(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(0))
    rig.api.forbidden.add("list pods")
    rig.driver.set(0, health=2)
    until(lambda: rig.offer(0) == UNHEALTHY and rig.events("ChipFenced"))
    assert rig.api.pod_events("ChipFenced", "job") == []


@pytest.mark.slow
def test_chip_that_fails_and_recovers_during_an_api_outage_leaves_both_events(rig):
    rig.start_plugin()
    rig.api.faults.append(Fault(times=float("inf"), status=503))
    rig.driver.set(3, health=2, codes="80E01801")
    until(lambda: rig.offer(3)[0] == {"Unhealthy"})
    rig.driver.set(3, health=0, codes="")
    until(lambda: rig.offer(3)[0] == {"Healthy"})
    rig.api.faults.clear()
    until(lambda: rig.events("ChipFenced") and rig.events("ChipRecovered"), 60)
    assert all(rig.driver.uuid(3) in event for event in rig.events("ChipFenced") + rig.events("ChipRecovered"))


def test_messages_give_the_card_beside_the_physical_id(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    plugin = rig.start_plugin()
    rig.driver.set(7, health=2)
    name = f"chip 7 (card 49152, {rig.driver.uuid(7)})"
    assert name in plugin.wait_for_log("is unhealthy")
    assert name in until(lambda: rig.events("ChipFenced"))[0]


@pytest.mark.slow
def test_chip_that_hangs_at_its_first_poll_shows_as_unhealthy(rig):
    rig.driver.set(3, hang="health")
    rig.start_plugin()
    until(lambda: (rig.offer(3), rig.offer(4)) == (UNHEALTHY, HEALTHY))
    assert "a driver call hangs" in until(lambda: rig.events("ChipFenced"))[0]


def test_last_chip_is_still_polled_while_all_the_others_hang(rig):
    rig.set_constants(HANG_SECONDS=600)
    rig.start_plugin()
    for number in range(7):
        rig.driver.set(number, hang="health")
    polls = rig.driver.count_calls()["health"]
    until(lambda: rig.driver.count_calls()["health"] >= polls + 9)
    rig.driver.set(7, health=2)
    until(lambda: rig.offer(7) == UNHEALTHY)
