"""Finding chips: one init for each process, and one bad chip never costs the good ones."""

import re
import signal

import pytest

from testbed.standins.driver import PRESETS, make_chip, write_pci_device
from testbed.standins.process import until
from tests.checking import check, find_row, status_of
from tests.helpers import HEALTHY, UNHEALTHY, stays
from tests.restarts import (
    PATIENCE_SECONDS,
    QUICK_SEARCH,
    is_running,
    list_searches,
    restart_on_request,
    starts_no_search,
    wait_for_searches,
)

MISSING = "ascend_device_plugin_chips_missing"


def list_reported(rig):
    """The physical IDs of the chips that the scheduler knows."""
    uuids = {entry["id"] for entry in rig.report()}
    return [physical_id for physical_id in rig.driver.chips if rig.driver.uuid(physical_id) in uuids]


def assert_undisturbed(rig, physical_ids):
    """These chips were never out of service, and the daemon is still on its first init."""
    assert [rig.offer(physical_id) for physical_id in physical_ids] == [HEALTHY] * len(physical_ids)
    assert [n for n in physical_ids if any(rig.driver.uuid(n) in event for event in rig.events("ChipFenced"))] == []
    assert rig.driver.init_pids().count(rig.plugin.popen.pid) == 1
    assert set(rig.driver.log()) == {"init"}
    assert len(rig.kubelet.registrations) == 1


@pytest.mark.slow
def test_dead_chip_that_slows_every_init_costs_none_of_the_others(rig):
    rig.set_constants(**QUICK_SEARCH)
    rig.driver.set(3, dead=1)
    rig.start_with_metrics()
    rig.driver.set_driver(init_ms=5000)  # with the dead chip's 3 s, longer than any call on a chip may take
    wait_for_searches(rig, 1)
    assert rig.run_pod("job", rig.ask(4)) == [{"ASCEND_VISIBLE_DEVICES": "4"}]
    wait_for_searches(rig, 1)
    assert_undisturbed(rig, [0, 1, 2, 4, 5, 6, 7])
    assert 3 not in list_reported(rig)
    assert rig.scrape(MISSING) == [1]


@pytest.mark.slow
def test_card_that_is_down_is_counted_and_a_search_that_fails_costs_none_of_the_others(rig):
    rig.set_constants(**QUICK_SEARCH)
    rig.driver.set(6, down=1)
    plugin = rig.start_with_metrics()
    rig.driver.set_driver(fail_init=-8005)
    wait_for_searches(rig, 2)
    assert_undisturbed(rig, [0, 1, 2, 3, 4, 5, 7])
    assert rig.scrape(MISSING) == [1]
    (event,) = until(lambda: rig.events("ChipsMissing"))
    assert "1 of 8 chips" in event
    assert "privileged" not in plugin.wait_for_log("1 of 8 chips")


def test_search_that_hangs_costs_no_chip_and_does_not_outlive_the_daemon(rig):
    rig.set_constants(FIRST_SEARCH_SECONDS=2)
    rig.driver.set(7, down=1)
    plugin = rig.start_plugin()
    rig.driver.set_driver(hang="init")
    until(lambda: list_searches(rig) and is_running(rig.driver.init_pids()[-1]), PATIENCE_SECONDS)
    rig.driver.set(0, health=2)
    until(lambda: rig.offer(0) == UNHEALTHY)
    assert_undisturbed(rig, [1, 2, 3, 4, 5, 6])
    child = rig.driver.init_pids()[-1]
    assert plugin.stop() == 0
    until(lambda: not is_running(child), 10)


@pytest.mark.parametrize(
    ("preset", "late", "state"),
    [
        ("910B", 2, "absent"),
        ("310P Duo", 3, "down"),
        ("910C", 4, "down"),
        ("950", 2, "absent"),
    ],
)
def test_chip_that_comes_later_is_offered_and_running_pods_keep_theirs(make_rig, preset, late, state):
    rig = make_rig(PRESETS[preset])
    rig.set_constants(**QUICK_SEARCH)
    rig.driver.set(late, **{state: 1})
    rig.start_with_metrics()
    assert late not in list_reported(rig)
    rig.run_pod("early", rig.ask(6))
    early = rig.pod("early")
    device_ids = rig.kubelet.device_ids(early)["c0"]

    rig.driver.set(late, **{state: 0})
    restart_on_request(rig, f"--metrics_address={rig.metrics_address}")
    until(lambda: all(rig.offer(n)[:2] == ({"Healthy"}, True) for n in rig.driver.chips), PATIENCE_SECONDS)
    assert [entry["id"] for entry in rig.report()] == [chip["uuid"] for chip in PRESETS[preset]]
    assert rig.run_pod("job", rig.ask(7, late)) == [{"ASCEND_VISIBLE_DEVICES": f"7,{late}"}]
    assert set(device_ids) <= set(rig.kubelet.healthy())
    assert rig.pod("early") == early
    until(lambda: rig.scrape(MISSING) == [0])
    assert rig.events("ChipFenced") == []
    assert set(rig.driver.log()) == {"init"}
    assert rig.plugin.stop() == 0


def test_dead_chip_that_comes_back_is_offered_without_a_restart(rig):
    rig.set_constants(FIRST_SEARCH_SECONDS=PATIENCE_SECONDS)
    rig.driver.set(2, dead=1)
    rig.start_plugin()
    assert 2 not in list_reported(rig)
    rig.driver.set(2, dead=0)
    until(lambda: rig.offer(2) == HEALTHY)
    assert_undisturbed(rig, range(8))


@pytest.mark.parametrize("die", [1, 4, 5])
def test_910c_die_that_is_down_poses_as_chip_0_but_costs_only_itself(make_rig, die):
    rig = make_rig(PRESETS["910C"][:8])
    rig.driver.set_driver(single_die=1)
    rig.driver.set(die, down=1)
    plugin = rig.start_with_metrics()
    others = [n for n in range(8) if n != die]
    until(lambda: list_reported(rig) == others)
    assert [entry["index"] // 2 for entry in rig.report()] == [n // 2 for n in others]
    assert rig.run_pod("first", rig.ask(0)) == [{"ASCEND_VISIBLE_DEVICES": "0"}]
    rig.finish_pod("first")
    assert rig.run_pod("neighbour", rig.ask(die ^ 1)) == [{"ASCEND_VISIBLE_DEVICES": str(die ^ 1)}]
    assert rig.scrape("ascend_device_plugin_chip_info", id=0, card=0) == [1]
    assert rig.scrape(MISSING) == [1]
    assert "duplicate" not in plugin.log()


def test_910c_module_that_is_down_counts_twice_and_the_others_stay_paired(make_rig):
    rig = make_rig(PRESETS["910C"][:8])
    rig.driver.set(3, down=1)
    rig.start_with_metrics().wait_for_log("2 of 8 chips")
    assert list_reported(rig) == [0, 1, 4, 5, 6, 7]
    modules = [entry["index"] // 2 for entry in rig.report()]
    assert modules[0::2] == modules[1::2]
    assert len(set(modules)) == 3
    assert rig.scrape(MISSING) == [2]
    assert rig.run_pod("job", rig.ask(6, 7)) == [{"ASCEND_VISIBLE_DEVICES": "6,7"}]


@pytest.mark.parametrize(
    ("preset", "down", "networks"),
    [("910B", 6, "0000111"), ("910B Box16", None, "0000000011111111"), ("910B Box16", 12, "000000001111111")],
)
def test_network_id_halves_the_server_whichever_card_is_down(make_rig, preset, down, networks):
    rig = make_rig(PRESETS[preset])
    if down is not None:
        rig.driver.set(down, down=1)
    rig.start_plugin()
    assert "".join(str(entry["custominfo"]["NetworkID"]) for entry in rig.report()) == networks


@pytest.mark.parametrize("step", ["load", "init"])
def test_driver_that_blocks_at_start_is_named_and_the_probes_answer(rig, step):
    rig.driver.set_driver(hang=step)
    plugin = rig.launch_plugin(f"--metrics_address={rig.metrics_address}")
    plugin.wait_for_log("waiting for .*(driver|libdcmi|dcmi_init)")
    until(lambda: status_of(rig, "/healthz") == 200)
    assert stays(lambda: status_of(rig, "/healthz") == status_of(rig, "/metrics") == 200, 1)
    assert status_of(rig, "/readyz") == 503
    rig.driver.set_driver()
    until(lambda: rig.offer(7) == HEALTHY, PATIENCE_SECONDS)


@pytest.mark.parametrize("step", ["load", "init"])
def test_sigterm_does_not_wait_for_a_driver_that_blocks_at_start(rig, step):
    rig.driver.set_driver(hang=step)
    plugin = rig.launch_plugin()
    plugin.wait_for_log("waiting for .*(driver|libdcmi|dcmi_init)")
    plugin.popen.send_signal(signal.SIGTERM)
    assert plugin.popen.wait(20) == 0  # the driver would block for 60 s


@pytest.mark.slow
def test_check_says_that_it_waits_for_a_slow_init_and_then_lists_the_chips(rig):
    rig.driver.set_driver(hang="init")
    process = rig.launch_plugin("--check")
    process.wait_for_log("waiting .*60 s")
    assert stays(lambda: process.popen.poll() is None, 5)
    rig.driver.set_driver()
    output = check(process, 1, "ok +driver", "fail kubelet: .*plugin")
    assert all(" healthy " in find_row(output, rig.driver.uuid(n)) for n in range(8))


def test_check_says_how_many_chips_are_missing(rig):
    rig.driver.set(6, down=1)
    check(rig.launch_plugin("--check"), 1, "fail driver: .*1 of 8 chips")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["init", "list"])
def test_driver_that_is_not_ready_is_tried_again_but_not_in_the_same_process(rig, call):
    rig.set_constants(**QUICK_SEARCH)
    rig.driver.set_driver(**{f"fail_{call}": -8005})
    plugin = rig.plugin = rig.launch_plugin()
    plugin.wait_for_log("driver is not ready: .*-8005")
    until(lambda: len(rig.driver.init_pids()) >= 2, PATIENCE_SECONDS)
    assert not rig.report()
    rig.driver.set_driver()
    restart_on_request(rig)
    until(lambda: rig.offer(7) == HEALTHY, PATIENCE_SECONDS)
    assert plugin.log().count("not ready") == 1
    assert set(rig.driver.log()) == {"init"}


def test_unusable_uuids_and_a_second_model_are_reported_and_left_out(make_rig):
    rig = make_rig([*PRESETS["910B"][:6], make_chip("910B4", 6, 6)])
    rig.driver.set(0, uuid="0-0-0-0-0")
    rig.driver.set(2, uuid=rig.driver.uuid(1))
    rig.driver.set(3, fail_chip_info_v2=-8255)
    rig.driver.set(5, fail_die=-8006)
    rig.set_constants(FIRST_SEARCH_SECONDS=PATIENCE_SECONDS)
    plugin = rig.start_plugin()
    assert [(entry["id"], entry["index"]) for entry in rig.report()] == [(rig.driver.uuid(n), n - 3) for n in (3, 4)]
    assert len(rig.kubelet.devices) == 8
    for line in ("chip 0 .* all zeros", "chip 1 .* duplicate", "chip 2 .* duplicate", "chip 6 .* it is a 910B4"):
        plugin.wait_for_log(line)
    plugin.wait_for_log("card 5. cannot be identified")
    rig.driver.set(5, fail_die=0)
    until(lambda: rig.offer(5) == HEALTHY, PATIENCE_SECONDS)


def test_chips_that_are_left_out_cause_no_search(make_rig):
    rig = make_rig([*PRESETS["910B"][:4], make_chip("910B4", 4, 4)])
    rig.set_constants(**QUICK_SEARCH)
    rig.driver.set(0, uuid="0-0-0-0-0")
    rig.configure_node(filterDevices={"index": [1]})
    rig.start_plugin()
    assert starts_no_search(rig, 2)
    assert_undisturbed(rig, [2, 3])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"absent": 1, "health": 0xFFFFFFFF}, {"dead": 1}], ids=["lost", "dead"])
def test_chip_that_comes_is_offered_although_another_has_gone(rig, fault):
    rig.set_constants(**QUICK_SEARCH, LOST_CHIP_SECONDS=3)
    rig.driver.set(2, absent=1)
    rig.start_plugin()
    rig.driver.set(5, **fault)
    rig.driver.set(2, absent=0)
    restart_on_request(rig)
    until(lambda: rig.offer(2) == HEALTHY, PATIENCE_SECONDS)
    assert rig.run_pod("job", rig.ask(2, 6)) == [{"ASCEND_VISIBLE_DEVICES": "2,6"}]


@pytest.mark.slow
def test_no_restart_trades_a_chip_in_service_for_another(rig):
    rig.set_constants(**QUICK_SEARCH)
    rig.driver.set(2, absent=1)
    rig.start_plugin()
    rig.driver.set(5, fail_die=-8010)  # it serves on, but a new process could not identify it
    rig.driver.set(2, absent=0)
    wait_for_searches(rig, 2)
    assert_undisturbed(rig, [4, 5])


@pytest.mark.parametrize("preset", ["910B", "310P Duo", "950"])
def test_complete_node_starts_no_child_whatever_else_its_bus_and_dev_hold(make_rig, preset):
    rig = make_rig(PRESETS[preset])
    rig.set_constants(FIRST_SEARCH_SECONDS=0.2)
    bus = rig.host / "sys/bus/pci/devices"
    for number in range(4):
        write_pci_device(bus / f"0000:7{number}:00.0", 0x19E5, 0xA250, 0x120000)  # a Kunpeng CPU's ZIP engine
        write_pci_device(bus / f"0000:7{number}:01.0", 0x19E5, 0xA222, 0x020000)  # its network card
        write_pci_device(bus / f"0000:7{number}:02.0", 0x1DA3, 0x1020, 0x120000)  # another vendor's accelerator
        (rig.host / f"dev/vdavinci10{number}").touch()  # a vNPU
    rig.start_plugin()
    assert starts_no_search(rig, 2)


@pytest.mark.parametrize("sign", ["dev/davinci7", "host/dev/davinci7", "sys/class/devdrv-class/davinci7", "the bus"])
def test_each_cheap_sign_of_a_chip_starts_the_search_and_the_search_ends_with_it(rig, sign):
    rig.set_constants(FIRST_SEARCH_SECONDS=0.2, MAX_SEARCH_SECONDS=0.2)
    rig.driver.set(7, absent=1)
    rig.start_plugin()
    assert list_searches(rig) == []
    if sign == "the bus":
        rig.driver.set(7, on_bus=1)
    else:
        directory = (rig.host / sign).parent
        directory.mkdir(parents=True, exist_ok=True)
        for number in range(8):
            (directory / f"davinci{number}").touch()
    wait_for_searches(rig, 1)

    rig.driver.set(7, on_bus=0)
    (rig.host / sign).unlink(missing_ok=True)
    until(lambda: starts_no_search(rig, 2))
    assert_undisturbed(rig, range(7))


def test_chip_that_is_lost_for_long_starts_the_search(rig):
    rig.set_constants(**QUICK_SEARCH, LOST_CHIP_SECONDS=1)
    rig.start_plugin()
    rig.driver.set(5, fail_health=-8012)
    wait_for_searches(rig, 1)
    assert_undisturbed(rig, [4, 6])


def test_chip_that_answers_at_last_is_not_blamed_for_its_earlier_silence(rig):
    rig.set_constants(FIRST_SEARCH_SECONDS=PATIENCE_SECONDS)
    rig.driver.set(2, fail_die=-8010)
    plugin = rig.start_plugin()
    plugin.wait_for_log("1 of 8 chips are missing")
    rig.driver.set(2, fail_die=0, hang="health")  # it is identified, and its first health reading is slow
    plugin.wait_for_log("no chip is missing now")
    rig.driver.set(2, hang="")
    until(lambda: rig.offer(2) == HEALTHY)
    assert not re.search("is unhealthy.*-8010", plugin.log())


@pytest.mark.parametrize(("link", "target"), [("physfn", "../0000:a0:00.0"), ("driver", "../../drivers/vfio-pci")])
def test_virtual_function_or_chip_of_a_virtual_machine_is_no_missing_chip(rig, link, target):
    device = rig.host / "sys/bus/pci/devices/0000:01:00.1"
    write_pci_device(device, 0x19E5, 0xD802, 0x120000)
    (device / link).symlink_to(target)
    rig.set_constants(**QUICK_SEARCH)
    rig.start_plugin()
    assert starts_no_search(rig, 2)
    (device / link).unlink()
    wait_for_searches(rig, 1)


def test_first_device_list_waits_for_a_slow_chip_and_no_longer(rig):
    rig.set_constants(FIRST_READINGS_SECONDS=600)
    rig.driver.set(3, slow_health=1500)
    daemon = rig.start_plugin()
    assert "chips [0, 1, 2, 3, 4, 5, 6, 7] as" in daemon.wait_for_log(" offers ")
