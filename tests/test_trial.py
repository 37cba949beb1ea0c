"""--trial changes nothing, and prints one report that can be attached to a bug and loaded as a simulated node."""

import json
import re
import shutil

import pytest

import deviceplugin_pb2 as pb
from testbed.driver import DRIVER_DIRECTORY, DRIVER_VERSION, PRESETS, make_chip
from testbed.process import until
from testbed.report import load_report, parse_calls
from testbed.scheduler import LOCK, Ask, format_lock
from tests.allocation import LARGE, SMALL, sliced, whole
from tests.checking import list_findings, update_allocatable
from tests.helpers import DATA

SECTIONS = ["Driver calls", "Offer", "Containers", "vNPUs that would be destroyed", "Chips", "Findings"]
QUICK_TRIAL = {"Trial.CHIP_SECONDS": 4}  # how long it waits for a call that hangs


def read_report(process):
    assert process.wait() == 0
    assert re.findall("^== (.*) ==$", process.log(), re.MULTILINE) == SECTIONS
    return process.log()


def run_trial(rig, *flags):
    return read_report(rig.launch_plugin("--trial", *flags))


def read_section(report, title):
    return report.partition(f"== {title} ==\n")[2].partition("\n== ")[0]


def find_line(report, title, start):
    (line,) = [line for line in read_section(report, title).splitlines() if line.startswith(start)]
    return line


def read_files(rig):
    """All that the node holds, but for our own logs and the simulated driver's records of calls."""
    paths = [path for path in rig.directory.rglob("*") if not re.fullmatch(r"log(-\d+)?|calls|mcu", path.name)]
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths if path != rig.driver.state}


def record_reply(rig, name, ask, envs, **spec):
    """A running pod that another plugin has served."""
    pod = rig.make_pod(name, ask)
    pod["spec"]["containers"][0].update(spec)
    pod = rig.bind(pod, lock=False)
    rig.kubelet.record(pod, "c0", rig.kubelet.choose(len(ask.uuids)), pb.ContainerAllocateResponse(envs=envs))
    rig.admit(pod)


def test_trial_writes_nothing_where_the_daemon_would_write_all_it_can(rig):
    rig.enable_soft_slicing()
    leak = rig.driver.create_vnpu(5, LARGE)
    rig.driver.set(1, health=2)
    rig.annotate_node({LOCK: format_lock("gone", age_seconds=100)})
    (rig.host / "usr/local/hami-vnpu-core/containers/0b9a8561-00c0-24b1-4f0d-a29382528485_c0").mkdir(parents=True)
    files = read_files(rig)
    objects = dict(rig.api.objects)

    report = run_trial(rig, "--check_idle_vnpu_interval=1")
    assert list_findings(report, "fail")  # and yet its exit code is 0
    assert read_files(rig) == files
    assert rig.api.objects == objects
    assert {request.split()[0] for request in rig.api.requests} == {"GET"}
    assert (rig.kubelet.registrations, rig.driver.changes(), rig.driver.vnpus()) == ([], [], {leak})
    assert rig.driver.log() == ["init"]


def test_report_beside_a_running_plugin(rig):
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    plugin = rig.start_plugin("--check_idle_vnpu_interval=0")
    rig.run_pod("right", rig.ask(5, 4))
    rig.run_pod("split", rig.ask(2, template=SMALL))
    record_reply(rig, "wrong", rig.ask(3, template=SMALL), sliced(6, LARGE))
    private = {"env": [{"name": "DB_PASSWORD", "value": "secret-of-the-pod"}], "args": ["--key=secret-of-the-pod"]}
    record_reply(rig, "private", rig.ask(0), {**whole(0), "LICENCE": "secret-of-the-reply"}, **private)
    rig.run_pod("finished", rig.ask(7))
    rig.finish_pod("finished")
    owned = rig.driver.create_vnpu(2, SMALL)
    leak = rig.driver.create_vnpu(1, LARGE)
    bound = rig.driver.create_vnpu(1, SMALL, used=1)
    update_allocatable(rig)
    rig.environment["CLOUD_KEY"] = "secret-of-the-trial"
    report = run_trial(rig)

    header = [r"version: +\d+\.\d+\.\d+$", "node: +npu-node-a$", "mode: +scheduler", f"driver: +{DRIVER_VERSION}$"]
    assert [pattern for pattern in header if not re.search(f"^{pattern}", report, re.MULTILINE)] == []
    assert not re.search(f"secret-of|DB_PASSWORD|LICENCE|{rig.api.token}|BEGIN ", report)
    for side in ("ours:", "running:"):
        assert "huawei.com/Ascend910B3" in read_section(report, "Offer").partition(side)[2]

    assert re.match(r"\S+ same; .*=[45],[45].*ours: .*=[45],[45]", find_line(report, "Containers", "default/right/c0:"))
    assert re.match(rf"\S+ same; .*{SMALL}.*ours: .*{SMALL}", find_line(report, "Containers", "default/split/c0:"))
    recorded, ours = find_line(report, "Containers", "default/wrong/c0: differs;").split("ours:")
    assert ("DEVICES=6" in recorded, LARGE in recorded, "DEVICES=3" in ours, SMALL in ours) == (True,) * 4
    assert "default/finished" not in read_section(report, "Containers")

    doomed = read_section(report, "vNPUs that would be destroyed")
    assert [vnpu for vnpu in (owned, leak, bound) if f"vNPU {vnpu} " in doomed] == [leak]
    assert re.search("^warn pods: .*default/wrong", read_section(report, "Findings"), re.MULTILINE)
    assert len(rig.kubelet.registrations) == 1
    assert "WARNING" not in plugin.log()


def test_offer_shows_where_the_running_plugin_differs(rig):
    rig.start_plugin()
    rig.plugin.stop()
    rig.configure_node(vDeviceCount=7)
    key = "hami.io/node-register-Ascend910B3"
    rig.annotate_node({key: rig.node_annotations()[key].replace("65536", "61111")})
    ours, _, running = read_section(run_trial(rig), "Offer").partition("running:")
    assert ours.startswith("ours: 56 ") and "65536" in ours and "61111" not in ours
    assert running.startswith(" 32 ") and "61111" in running


def test_standalone_trial_compares_replies_and_would_destroy_nothing(rig):
    rig.start_plugin("--standalone")
    rig.run_pod("right", Ask(["any"] * 2))
    record_reply(rig, "wrong", Ask(["any"]), whole(99))
    huaweis = {**whole(rig.kubelet.choose(1)[0].rpartition("-")[2]), "ASCEND_RUNTIME_OPTIONS": ""}
    record_reply(rig, "from-huaweis-plugin", Ask(["any"]), huaweis)
    vnpu = rig.driver.create_vnpu(7, SMALL)
    report = run_trial(rig, "--standalone")
    assert " same; " in find_line(report, "Containers", "default/right/c0:")
    assert " differs; " in find_line(report, "Containers", "default/wrong/c0:")
    assert " same; " in find_line(report, "Containers", "default/from-huaweis-plugin/c0:")
    assert f"vNPU {vnpu} " not in read_section(report, "vNPUs that would be destroyed")


@pytest.mark.slow
def test_each_call_has_its_code_time_and_value_and_a_hung_chip_keeps_its_row(rig):
    rig.set_constants(**QUICK_TRIAL)
    rig.driver.set(1, health=2, codes="80E01801")
    rig.driver.set(2, hang="all")
    rig.driver.set(3, slow_temperature=300, fail_temperature=-8010)
    rig.driver.set(4, hang="power")
    report = run_trial(rig)
    rows = read_section(report, "Driver calls")
    expected = [
        r"dcmi_init\(\) returned 0 in [\d.]+ ms: \[\]",
        rf'dcmi_get_driver_version\(\d+\) returned 0 in [\d.]+ ms: \["{DRIVER_VERSION}"\]',
        r"dcmi_get_device_health\(1, 0\) returned 0 in [\d.]+ ms: \[2\]",
        rf"dcmi_get_device_errorcode_v2\(1, 0, 128\) returned 0 in [\d.]+ ms: \[1, ?\[{0x80E01801}\]\]",
        r"dcmi_get_device_chip_info_v2\(2, 0\) has not returned after [\d.]+ s",
        r"dcmi_get_device_temperature\(3, 0\) returned -8010 in ([3-9]\d\d|\d{4})\.\d+ ms: \[\]",
        r"dcmi_get_device_power_info\(4, 0\) has not returned after [\d.]+ s",
        r'dcmi_get_device_hbm_info\(7, 0\) returned 0 in [\d.]+ ms: \[{"memory_size": ?65536,.*',
    ]
    assert [row for row in expected if not re.search(f"^{row}$", rows, re.MULTILINE)] == []
    assert re.findall(r"^\d+", read_section(report, "Chips"), re.MULTILINE) == list("01234567")
    assert " healthy " in find_line(report, "Chips", "4 ")


def test_every_call_that_the_daemon_relies_on_is_tried_on_every_chip(rig):
    rig.driver.create_vnpu(0, SMALL)
    calls = parse_calls(run_trial(rig))
    names = "chip_info_v2 die_v2 pcie_info_v2 health errorcode_v2 hbm_info utilization_rate temperature power_info info"
    for card in range(8):
        tried = {call.name for call in calls if call.arguments[:2] == (card, 0)}
        assert tried >= {f"dcmi_get_device_{name}" for name in names.split()}
    commands = {call.arguments[2:] for call in calls if call.name == "dcmi_get_device_info"}
    assert commands == {(52, 0), (52, 1), (0x8001, 0)}


def test_on_a_host_with_no_kubeconfig_and_no_config_it_tries_standalone_mode(rig):
    del rig.environment["KUBECONFIG"]
    roots = [f"--kubelet_root={rig.kubelet.directory.parent}", f"--host_root={rig.host}"]
    empty = rig.directory / "no-configmap"
    empty.mkdir()
    report = read_report(rig.spawn("--trial", f"--config_file={empty}", *roots))
    assert re.search("^mode: +standalone\nresource: +huawei.com/Ascend910$", report, re.MULTILINE)
    assert len(re.findall(r"^\d.* healthy ", read_section(report, "Chips"), re.MULTILINE)) == 8
    assert rig.api.requests == []


def test_without_a_kubeconfig_the_recorded_replies_are_still_shown(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(5))
    del rig.environment["KUBECONFIG"]
    report = run_trial(rig)
    assert re.search("/c0: unknown; recorded: ASCEND_VISIBLE_DEVICES=5", read_section(report, "Containers"))
    assert "vNPU 1" not in read_section(report, "vNPUs that would be destroyed")


def test_standalone_trial_on_a_schedulers_node_asks_for_the_config_and_blames_no_pod(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(5))
    line = find_line(run_trial(rig, "--standalone"), "Containers", "default/job/c0: unknown; ")
    assert "--config_file" in line and "recreate" not in line


def test_credentials_that_do_not_work_stay_out_of_the_report(rig):
    config = json.loads(rig.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = "secret-token"
    rig.kubeconfig.write_text(json.dumps(config))
    rig.driver.create_vnpu(1, SMALL)
    report = run_trial(rig, "--v=5")
    assert "401" in report
    assert "secret-token" not in report
    assert "vNPU 116" not in read_section(report, "vNPUs that would be destroyed")  # its owner could be any pod


def test_node_without_the_drivers_library_still_gives_a_report(rig):
    shutil.rmtree(rig.host / DRIVER_DIRECTORY)
    assert "libdcmi.so" in find_line(run_trial(rig, "--standalone"), "Findings", "fail driver: ")


def test_driver_that_does_not_start_still_gives_a_report(rig):
    rig.driver.set_driver(fail_init=-8020)
    report = run_trial(rig)
    assert find_line(report, "Driver calls", "dcmi_init() returned -8020 ")
    assert find_line(report, "Findings", "fail driver: ")


# --- A report as a simulated node ---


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


def test_text_that_is_no_report_is_refused(rig):
    with pytest.raises(ValueError, match="no driver call"):
        load_report(rig.driver, "ok   driver: it loads, and every chip answers\n")


@pytest.mark.parametrize("path", sorted((DATA / "reports").glob("*.txt")), ids=lambda path: path.stem)
def test_saved_report_gives_the_same_answers_and_its_healthy_chips_are_served(make_rig, path):
    """To make a report from real hardware a test, save it in that directory."""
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
