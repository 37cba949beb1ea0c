"""The Ascend 950, which has a driver interface of its own and is served as whole chips."""

import re
import time

import pytest

from testbed.standins.driver import DRIVER_VERSION, make_chip
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from tests.checking import find_row, list_findings, run_check

HEALTHY = ({"Healthy"}, True, 1)
UNHEALTHY = ({"Unhealthy"}, False, 0)
UUID = "DDIE-0b9a8561-00c024b1-4f0da293-82528485-f04301e3"


@pytest.fixture
def rig(make_rig):
    """The second half of a server: physical IDs 4 to 7 are logic IDs 0 to 3, in slots 14 to 17."""
    rig = make_rig([make_chip("Ascend950DT", n, 10 + n) for n in range(4, 8)])
    rig.driver.set(4, uuid=UUID)
    return rig


def test_chips_are_reported_whole_and_containers_get_logic_ids(rig):
    plugin = rig.start_plugin()
    assert rig.kubelet.resource == "huawei.com/Ascend950DT"
    assert len(rig.kubelet.devices) == 4
    entry = rig.report()[0]
    expected = {"id": UUID, "count": 1, "devmem": 98304, "devcore": 32, "type": "Ascend950DT", "health": True}
    assert {key: entry[key] for key in expected} == expected
    assert "custominfo" not in entry
    assert rig.run_pod("job", rig.ask(7, 5)) == [{"ASCEND_VISIBLE_DEVICES": "3,1"}]
    assert rig.driver.changes() == []
    assert "WARNING" not in plugin.log()


def test_device_node_whose_minor_number_tells_nothing_is_chosen_by_logic_id(rig):
    (rig.host / "dev/hisi_hdc").touch()
    rig.start_plugin("--pass_device_specs")
    reply = rig.admit(rig.assign("job", rig.ask(6)))["c0"]
    assert {device.host_path for device in reply.devices} == {"/dev/davinci2", "/dev/davinci_manager", "/dev/hisi_hdc"}


@pytest.mark.parametrize("part", [{"template": "vir05_1c_16g"}, {"quota_mib": 4096}], ids=["template", "soft slice"])
def test_part_of_a_chip_is_refused_even_on_a_node_with_soft_slicing(rig, part):
    rig.enable_soft_slicing()
    rig.start_plugin()
    with pytest.raises(AdmissionError):
        rig.admit(rig.assign("part", rig.ask(5, **part)))
    until(lambda: rig.offer(6) == HEALTHY)
    assert rig.run_pod("whole", rig.ask(6)) == [{"ASCEND_VISIBLE_DEVICES": "2"}]


@pytest.mark.slow
def test_faults_are_found_without_asking_the_mcu_more_than_every_5_seconds(rig):
    started = time.monotonic()
    plugin = rig.start_with_metrics()
    rig.driver.set(4, health=2, codes="80E01801")
    rig.driver.set(5, fail_health=-8010)
    until(lambda: [rig.offer(n) for n in (4, 5, 6)] == [UNHEALTHY, UNHEALTHY, HEALTHY])
    plugin.wait_for_log(rf"chip 4 \(card 14, NPU ID 0, {UUID}\) is unhealthy.*0x80E01801")
    assert rig.scrape("ascend_device_plugin_chip_fault", id=4, code="0x80E01801") == [1]
    rig.driver.set(4, health=0, codes="")
    until(lambda: rig.offer(4) == HEALTHY)
    assert rig.driver.count_mcu_messages(plugin.popen.pid, 6) <= 1 + (time.monotonic() - started) / 5
    assert not any(rig.driver.uuid(6) in event for event in rig.events("ChipFenced"))


def test_metrics_and_labels(rig):
    rig.start_with_metrics("--npu_exporter_metrics")
    used = until(lambda: rig.scrape("hami_host_gpu_memory_used_bytes", device_index=0, device_uuid=UUID))
    assert used == [3004 << 20]
    figures = {"hbm_total_memory": 98304, "utilization": 7, "temperature": 41, "power": 93.5}
    assert {name: rig.scrape(f"npu_chip_info_{name}", id=4)[0] for name in figures} == figures
    assert rig.scrape("ascend_device_plugin_chip_info", id=4, card=14, driver_version=DRIVER_VERSION) == [1]
    assert rig.api.node_labels()["node.kubernetes.io/npu.chip.name"] == "Ascend950DT"


def test_check_passes_and_lists_the_chips(rig):
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.start_plugin()
    rig.run_pod("job", rig.ask(4))
    output = run_check(rig, 0, f"driver: +{DRIVER_VERSION}")
    assert re.match(r"4 +14/0 +0 +Ascend950DT .* healthy +3004/98304 .*default/job", find_row(output, UUID))
    assert list_findings(output, "warn", "fail") == []


def test_filter_takes_the_slot_and_unusable_uuids_are_left_out(rig):
    rig.configure_node(filterDevices={"index": [15]})
    rig.driver.set(6, uuid="DDIE-0-0-0-0-0")
    rig.start_plugin().wait_for_log("chip 6 .* all zeros")
    assert [entry["id"] for entry in rig.report()] == [UUID, rig.driver.uuid(7)]


def test_chips_that_report_the_same_slot_are_all_served(make_rig):
    rig = make_rig([make_chip("Ascend950DT", n, 0) for n in range(4)])
    rig.start_plugin()
    until(lambda: [rig.offer(n) for n in range(4)] == [HEALTHY] * 4)
    assert rig.run_pod("job", rig.ask(1, 3)) == [{"ASCEND_VISIBLE_DEVICES": "1,3"}]


@pytest.fixture
def renumbered_rig(make_rig):
    """Chips 3, 5 and 7 in slots 23, 25 and 27. We see them as logic IDs 0 to 2; the host has them as 11, 0 and 12."""
    rig = make_rig([make_chip("Ascend950DT", n, 20 + n) for n in (3, 5, 7)])
    for logic_id in range(3):
        (rig.host / f"dev/davinci{logic_id}").unlink()
    for number, device in {11: "/dev/null", 0: "/dev/zero", 12: "/dev/full"}.items():  # minor numbers 3, 5 and 7
        (rig.host / f"dev/davinci{number}").symlink_to(device)
    (rig.host / "dev/davinci_manager").unlink()
    (rig.host / "dev/davinci_manager").symlink_to("/dev/null")  # its minor number is no chip's
    return rig


def test_device_node_is_found_by_its_minor_number(renumbered_rig):
    rig = renumbered_rig
    rig.start_plugin("--pass_device_specs")
    reply = rig.admit(rig.assign("job", rig.ask(3, 5)))["c0"]
    assert dict(reply.envs) == {"ASCEND_VISIBLE_DEVICES": "11,0"}
    assert {device.host_path for device in reply.devices} == {"/dev/davinci11", "/dev/davinci0", "/dev/davinci_manager"}


def test_advice_gives_npu_smi_the_hosts_number_and_not_the_slot(renumbered_rig):
    rig = renumbered_rig
    rig.driver.set(7, health=2)
    rig.start_plugin("--standalone")
    assert dict(rig.kubelet.allocate(["npu-3"]).envs) == {"ASCEND_VISIBLE_DEVICES": "11"}
    run_check(rig, 1, r"fail chips: chip 7 .*npu-smi .*-i 12\b(?! -c)")
