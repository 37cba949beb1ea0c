"""A trial's report names a call that crashes, and can be loaded as a simulated node."""

import re

import pytest
import yaml

from testbed.standins.driver import PRESETS, PROJECT, make_chip
from testbed.standins.process import until
from testbed.standins.report import Call, load_report, parse_calls
from tests.allocation import LARGE, SMALL
from tests.checking import (
    QUICK_TRIAL,
    list_missing_rows,
    read_report,
    read_section,
    run_trial,
)
from tests.helpers import DATA

# --- A crash in the driver ---

# By the simulated driver's name for a call: the start of its row.
CRASHES_OF_THE_DRIVER = {
    "init": "dcmi_init(",
    "version": "dcmi_get_driver_version(",
    "list": "dcmi_get_card_list(",
    "chip_count": "dcmi_get_device_num_in_card(0",
    "logic_id": "dcmi_get_device_logic_id(0, 0",
    "physical_id": "dcmi_get_device_phyid_from_logicid(0",
    "die_policy": "dcmi_get_multi_die_policy(",
}
CRASHES_OF_A_CHIP = {
    "chip_info_v2": "dcmi_get_device_chip_info_v2(1, 0",
    "die": "dcmi_get_device_die_v2(1, 0",
    "pcie": "dcmi_get_device_pcie_info_v2(1, 0",
    "product": "dcmi_get_product_type(1, 0",
    "health": "dcmi_get_device_health(1, 0",
    "errorcode": "dcmi_get_device_errorcode_v2(1, 0",
    "hbm": "dcmi_get_device_hbm_info(1, 0",
    "utilization": "dcmi_get_device_utilization_rate(1, 0",
    "temperature": "dcmi_get_device_temperature(1, 0",
    "power": "dcmi_get_device_power_info(1, 0",
    "vnpu": "dcmi_get_device_info(1, 0, 52",
    "share": "dcmi_get_device_info(1, 0, 32769",
}


def run_crashing_trial(rig):
    """What it has printed, which must have the header, and the place of the crash in our code."""
    process = rig.launch_plugin("--trial")
    assert process.wait() != 0
    report = process.log()
    assert list_missing_rows(report, "version: .+", "cpu: .+", "kernel: .+") == []
    assert re.search(r"Fatal Python error.*ascend_device_plugin\.py", report, re.DOTALL)
    assert "== Verdict ==" not in report
    return report


def assert_never_returned(report, start):
    lines = report.splitlines()
    assert any(line.startswith(f"calling {start}") for line in lines)
    assert not any(line.startswith(start) for line in lines)


@pytest.mark.parametrize("call", CRASHES_OF_THE_DRIVER)
def test_report_names_the_call_on_the_driver_that_aborts(make_rig, call):
    rig = make_rig(PRESETS["910C"][:2])
    rig.driver.set_driver(abort=call)
    assert_never_returned(run_crashing_trial(rig), CRASHES_OF_THE_DRIVER[call])


@pytest.mark.parametrize("call", CRASHES_OF_A_CHIP)
def test_report_names_the_call_on_a_chip_that_aborts_and_keeps_the_earlier_answers(make_rig, call):
    rig = make_rig(PRESETS["910B"][:2])
    rig.driver.set(1, abort=call)
    report = run_crashing_trial(rig)
    assert_never_returned(report, CRASHES_OF_A_CHIP[call])
    assert Call("dcmi_get_card_list", (64,), 0, [2, [0, 1]]) in parse_calls(report)


def test_report_names_the_call_of_a_950_that_writes_where_it_may_not(make_rig):
    rig = make_rig(PRESETS["950"][:2])
    rig.driver.set(1, segfault="hbm")
    report = run_crashing_trial(rig)
    assert_never_returned(report, "dcmiv2_get_device_hbm_info(1")
    assert "Segmentation fault" in report


@pytest.mark.no_fork
def test_library_that_aborts_as_it_is_loaded_still_gives_a_report(rig):
    rig.driver.set_driver(abort="load")
    assert parse_calls(run_crashing_trial(rig)) == []


def test_each_call_is_announced_before_its_answer(rig):
    under_way = []
    rows = re.findall(r"^(calling )?(dcmi\w+\(.*?\))", read_section(run_trial(rig), "Driver calls"), re.MULTILINE)
    for is_start, call in rows:
        if is_start:
            under_way.append(call)
        else:
            assert call in under_way
            under_way.remove(call)
    assert rows and not under_way


def test_job_keeps_the_pod_of_a_crash_and_its_commands_do_not_wait_for_success():
    text = (PROJECT / "examples/trial.yaml").read_text()
    (job,) = [document["spec"] for document in yaml.safe_load_all(text) if document["kind"] == "Job"]
    assert (job["backoffLimit"], job["template"]["spec"]["restartPolicy"]) == (0, "Never")
    assert job.keys().isdisjoint(["activeDeadlineSeconds", "ttlSecondsAfterFinished"])  # each deletes the pod
    assert ".status.failed" in text and "condition=complete" not in text


# --- A report as a simulated node ---

SAVED_REPORTS = sorted([*DATA.glob("reports/*.txt"), *DATA.glob("*/trial.txt")])


def list_answers(report):
    """The driver's answers, without their times or their order."""
    return sorted({repr(call) for call in parse_calls(report)})


def assert_round_trip(make_rig, rig):
    copy = make_rig([])
    rig.set_constants(**QUICK_TRIAL)
    copy.set_constants(**QUICK_TRIAL)
    report = run_trial(rig)
    load_report(copy.driver, report)
    again = run_trial(copy)
    assert list_answers(again) == list_answers(report)
    assert read_section(again, "Chips") == read_section(report, "Chips")
    assert (copy.driver.vnpus(), copy.driver.shared()) == (rig.driver.vnpus(), rig.driver.shared())
    return copy


@pytest.mark.parametrize("preset", PRESETS)
def test_report_of_each_kind_of_node_round_trips(make_rig, preset):
    rig = make_rig(PRESETS[preset])
    rig.driver.set_driver(version="24.1.rc3")
    last = max(rig.driver.chips)
    rig.driver.set(last, health=1, codes="80E01801 81078603", used_mib=77, utilization=0, celsius=-3, deciwatts=1)
    copy = assert_round_trip(make_rig, rig)
    assert list(map(copy.driver.uuid, copy.driver.chips)) == list(map(rig.driver.uuid, rig.driver.chips))


@pytest.mark.slow
def test_report_of_a_broken_node_round_trips(make_rig, rig):
    rig.driver.set(0, down=1)
    rig.driver.set(1, hang="temperature")
    rig.driver.set(2, fail_health=-8012)
    rig.driver.set(3, fail_chip_info_v2=-8255, fail_hbm=-8010)
    rig.driver.set(4, hang="all")
    rig.driver.set(7, down=1)
    rig.driver.create_vnpu(5, SMALL, vnpu_id=183)
    rig.driver.create_vnpu(5, LARGE, used=1)
    rig.driver.turn_share_on(6)
    assert assert_round_trip(make_rig, rig).driver.vnpus() == {180, 183}


@pytest.mark.parametrize("single_die", [0, 1])
def test_report_of_a_910c_with_a_die_down_round_trips(make_rig, single_die):
    rig = make_rig(PRESETS["910C"][:6])
    rig.driver.set_driver(single_die=single_die)
    rig.driver.set(3, down=1)
    assert assert_round_trip(make_rig, rig).driver.chips[3]["down"]


def test_report_of_part_of_a_server_round_trips(make_rig):
    rig = make_rig([make_chip("Ascend950PR", n, 10 + n, pcie="") for n in (3, 4)])
    assert list(assert_round_trip(make_rig, rig).driver.chips) == [3, 4]


def test_report_of_a_crash_gives_the_chips_and_the_call_that_never_returned(make_rig):
    rig = make_rig([make_chip("910B4", 3, 3, abort="temperature")])
    copy = make_rig([])
    load_report(copy.driver, run_crashing_trial(rig))
    (chip,) = copy.driver.chips.values()
    assert (chip["name"], chip["uuid"]) == ("910B4", rig.driver.uuid(3))
    assert "temperature" in chip["hang"].split()


def test_calls_are_read_from_rows_that_overlap():
    rows = [
        "calling dcmi_get_device_health(0, 0)",
        "calling dcmi_get_device_health(1, 0)",
        "calling dcmi_get_multi_die_policy()",
        "dcmi_get_device_health(1, 0) returned 0 in 0.1 ms: [2]",
        "dcmi_get_multi_die_policy() is not in this driver",
        "calling dcmi_get_device_health(1, 0)",
        "Fatal Python error: Aborted",
    ]
    answers = [(call.arguments, call.code, call.values) for call in parse_calls("\n".join(rows))]
    assert answers == [((1, 0), 0, [2]), ((0, 0), None, []), ((1, 0), None, [])]


def test_text_that_is_no_report_is_refused(rig):
    with pytest.raises(ValueError, match="no driver call"):
        load_report(rig.driver, "ok   driver: it loads, and every chip answers\n")


@pytest.mark.parametrize("path", SAVED_REPORTS, ids=lambda path: str(path.relative_to(DATA)))
def test_saved_report_gives_the_same_answers_and_its_healthy_chips_are_served(make_rig, path):
    """To make a report from real hardware a test, save it in tests/data/reports."""
    report = path.read_text()
    rig = make_rig([])
    load_report(rig.driver, report)
    rig.set_constants(**QUICK_TRIAL)
    trial = rig.launch_plugin("--trial", "--standalone")
    codes = {(call.name, call.arguments): call.code for call in parse_calls(read_report(trial))}
    saved = {(call.name, call.arguments): call.code for call in parse_calls(report)}
    common = codes.keys() & saved.keys()  # another version may make other calls
    assert common
    assert [call for call in common if codes[call] != saved[call]] == []

    healthy = set(map(int, re.findall(r"^(\d+) .* healthy ", read_section(report, "Chips"), re.MULTILINE)))
    has_vnpus = {(vnpu - 100) // 16 for vnpu in rig.driver.vnpus()}
    rig.start_plugin("--standalone")
    until(lambda: {int(device.rpartition("-")[2]) for device in rig.kubelet.healthy()} == healthy - has_vnpus)
