"""--trial changes nothing, and prints one report that can be attached to a bug and loaded as a simulated node."""

import json
import os
import re
import shutil

import pytest
import yaml

import deviceplugin_pb2 as pb
from testbed.driver import DRIVER_DIRECTORY, DRIVER_VERSION, PRESETS, PROJECT, make_chip
from testbed.process import until
from testbed.report import Call, load_report, parse_calls
from testbed.scheduler import LOCK, Ask, format_lock
from tests.allocation import LARGE, SMALL, SOFT_HOME, sliced, whole
from tests.checking import list_findings, update_allocatable
from tests.helpers import DATA

SECTIONS = ["Node", "Offer", "Containers", "vNPUs that would be destroyed", "Chips", "Findings"]  # in any order
QUICK_TRIAL = {"Trial.CHIP_SECONDS": 4}  # how long it waits for a call that hangs


def read_report(process):
    assert process.wait() == 0
    first, *others, last = re.findall("^== (.*) ==$", process.log(), re.MULTILINE)
    assert (first, sorted(others), last) == ("Driver calls", sorted(SECTIONS), "Verdict")
    return process.log()


def run_trial(rig, *flags):
    return read_report(rig.launch_plugin("--trial", *flags))


def read_section(report, title):
    return report.partition(f"== {title} ==\n")[2].partition("\n== ")[0]


def find_line(report, title, start):
    (line,) = [line for line in read_section(report, title).splitlines() if line.startswith(start)]
    return line


def list_missing_rows(text, *patterns):
    return [pattern for pattern in patterns if not re.search(f"^{pattern}$", text, re.MULTILINE)]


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
    update_allocatable(rig)
    rig.environment["CLOUD_KEY"] = "secret-of-the-trial"
    report = run_trial(rig)

    node = ["mode: +scheduler.*", "resource: +huawei.com/Ascend910B3", f"driver: +{DRIVER_VERSION}"]
    assert list_missing_rows(read_section(report, "Node"), *node) == []
    assert list_missing_rows(report, "node: +npu-node-a") == []
    assert not re.search(f"secret-of|DB_PASSWORD|LICENCE|{rig.api.token}|BEGIN ", report)
    for side in ("ours:", "running:"):
        assert "huawei.com/Ascend910B3" in read_section(report, "Offer").partition(side)[2]

    assert re.match(r"\S+ same; .*=[45],[45].*ours: .*=[45],[45]", find_line(report, "Containers", "default/right/c0:"))
    assert re.match(rf"\S+ same; .*{SMALL}.*ours: .*{SMALL}", find_line(report, "Containers", "default/split/c0:"))
    recorded, ours = find_line(report, "Containers", "default/wrong/c0: differs;").split("ours:")
    assert ("DEVICES=6" in recorded, LARGE in recorded, "DEVICES=3" in ours, SMALL in ours) == (True,) * 4
    assert "default/finished" not in read_section(report, "Containers")

    assert f"vNPU {owned} " not in read_section(report, "vNPUs that would be destroyed")
    assert re.search("^warn pods: .*default/wrong", read_section(report, "Findings"), re.MULTILINE)
    assert len(rig.kubelet.registrations) == 1
    assert "WARNING" not in plugin.log()


def test_report_has_the_cpu_the_kernel_and_the_versions_of_the_kubelet_and_the_runtime(rig):
    node_info = {"kubeletVersion": "v1.31.4+k3s1", "containerRuntimeVersion": "docker://20.10.8"}
    rig.api.update(rig.api.node_path, {"status": {"nodeInfo": node_info}})
    report = run_trial(rig)
    header = [r"version: +\d+\.\d+\.\d+", f"cpu: .*{os.uname().machine}.*"]
    header.append(f"kernel: .*{re.escape(os.uname().release)}.*")
    assert list_missing_rows(report.partition("== Driver calls ==")[0], *header) == []
    node = [r"kubelet: +v1\.31\.4\+k3s1", r"runtime: +docker://20\.10\.8.*"]
    assert list_missing_rows(read_section(report, "Node"), *node) == []


def test_only_a_vnpu_that_a_reply_fits_would_be_destroyed_and_any_other_withholds_its_chip(rig):
    rig.start_plugin("--check_idle_vnpu_interval=0")
    rig.run_pod("leaks", rig.ask(1, template=LARGE))
    rig.run_pod("other-size", rig.ask(2, template=SMALL))
    rig.plugin.stop()
    leak = rig.driver.create_vnpu(1, LARGE)
    others = [rig.driver.create_vnpu(2, LARGE), rig.driver.create_vnpu(3, LARGE)]
    others.append(rig.driver.create_vnpu(4, SMALL, used=1))
    rig.finish_pod("leaks")
    rig.finish_pod("other-size")
    report = run_trial(rig)

    assert re.findall(r"vNPU (\d+) ", read_section(report, "vNPUs that would be destroyed")) == [str(leak)]
    warnings = "\n".join(list_findings(report, "warn"))
    assert [vnpu for vnpu in others if not re.search(rf"\b{vnpu}\b", warnings)] == []
    ours = read_section(report, "Offer").partition("running:")[0]
    counts = {entry["id"]: entry["count"] for entry in map(json.loads, re.findall("{.*}", ours))}
    assert [counts[rig.driver.uuid(physical_id)] for physical_id in range(6)] == [4, 4, 0, 0, 0, 4]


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
        r"dcmi_get_device_temperature\(3, 0\) returned -8010 in ([3-9]\d\d|\d{4})\.\d+ ms: \[\]",
        r'dcmi_get_device_hbm_info\(7, 0\) returned 0 in [\d.]+ ms: \[{"memory_size": ?65536,.*',
    ]
    assert list_missing_rows(rows, *expected) == []
    hung = {(call.name, call.arguments) for call in parse_calls(rows) if call.code is None}
    assert hung == {("dcmi_get_device_chip_info_v2", (2, 0)), ("dcmi_get_device_power_info", (4, 0))}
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
    node = ["mode: +standalone", "resource: +huawei.com/Ascend910", "kubelet: +unknown.*", "runtime: +unknown.*"]
    assert list_missing_rows(read_section(report, "Node"), *node) == []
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


# --- Device nodes and mounts ---

BOTH_MODES = pytest.mark.parametrize("mode", [[], ["--standalone"]], ids=["scheduler", "standalone"])
ONLY_ENV = ["--pass_device_specs=false"]
ONLY_NODES = ["--pass_device_specs", "--mount_driver=false"]
NODES_AND_MOUNTS = ["--pass_device_specs", "--mount_driver=true"]
LIBRARIES = f"/{DRIVER_DIRECTORY}/lib64"


@BOTH_MODES
@pytest.mark.parametrize(
    ("running", "ours", "paths"),
    [
        (ONLY_ENV, NODES_AND_MOUNTS, ["/dev/davinci_manager", LIBRARIES]),
        (NODES_AND_MOUNTS, ONLY_ENV, ["/dev/davinci_manager", LIBRARIES]),
        (ONLY_ENV, ONLY_NODES, ["/dev/davinci_manager"]),
        (ONLY_NODES, NODES_AND_MOUNTS, [LIBRARIES]),
    ],
    ids=["we add both", "we drop both", "we add device nodes", "we add mounts"],
)
def test_container_differs_if_its_device_nodes_or_mounts_would_and_they_are_named(rig, mode, running, ours, paths):
    rig.start_plugin(*mode, *running)
    rig.run_pod("job", rig.ask(5))
    line = find_line(run_trial(rig, *mode, *ours), "Containers", "default/job/c0: differs; ")
    assert [path for path in paths if path not in line] == []


@BOTH_MODES
def test_container_with_our_device_nodes_and_mounts_is_the_same_and_the_report_says_what_that_leaves_open(rig, mode):
    rig.start_plugin(*mode, *NODES_AND_MOUNTS)
    rig.run_pod("job", rig.ask(5, 4))
    report = run_trial(rig, *mode, *NODES_AND_MOUNTS)
    assert ".ascend-gate" not in find_line(report, "Containers", "default/job/c0: same; ")
    assert re.search(r"^(?!default/).*\bsame\b.*\bnot\b", report, re.MULTILINE | re.IGNORECASE)


def test_soft_slices_mounts_are_compared_without_making_its_directory(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    rig.run_pod("job", rig.ask(5, quota_mib=1000))
    rig.plugin.stop()
    shutil.rmtree(rig.host / SOFT_HOME / "containers")
    files = read_files(rig)
    assert find_line(run_trial(rig), "Containers", "default/job/c0: same; ")
    assert read_files(rig) == files


# --- The verdict ---


def read_verdict(report):
    """Its first line, and all of it."""
    verdict = read_section(report, "Verdict").strip()
    assert len(verdict.splitlines()) <= 15
    return verdict.splitlines()[0], verdict


def start_sound_node(rig):
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.start_plugin()
    rig.run_pod("job", rig.ask(5))
    update_allocatable(rig)


def test_sound_node_can_switch(rig):
    start_sound_node(rig)
    first, _ = read_verdict(run_trial(rig))
    assert re.match("this node can switch(?! after)", first)


def test_node_can_switch_after_a_vnpu_that_would_withhold_its_chip_is_dealt_with(rig):
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.driver.create_vnpu(3, SMALL)
    first, verdict = read_verdict(run_trial(rig))
    assert first.startswith("this node can switch after")
    assert "vnpu" in verdict.lower()


def test_verdict_is_no_plain_yes_while_a_container_differs(rig):
    start_sound_node(rig)
    first, verdict = read_verdict(run_trial(rig, *NODES_AND_MOUNTS))
    assert first.startswith(("this node can switch after", "this node cannot switch yet"))
    assert re.search("differ|default/job", verdict)


def test_node_whose_driver_does_not_start_cannot_switch_yet(rig):
    rig.driver.set_driver(fail_init=-8020)
    first, verdict = read_verdict(run_trial(rig))
    assert first.startswith("this node cannot switch yet")
    assert re.search("driver|dcmi_init", verdict)


def test_node_whose_chips_the_config_lacks_cannot_switch_yet(make_rig):
    first, verdict = read_verdict(run_trial(make_rig([make_chip("910B9", 0, 0)])))
    assert first.startswith("this node cannot switch yet")
    assert re.search("config|910B9", verdict)


def test_verdict_stays_short_however_many_findings_there_are(make_rig):
    rig = make_rig([make_chip("910B3", n, n, health=2, codes="80E01801") for n in range(16)])
    report = run_trial(rig)
    assert len(list_findings(report, "fail", "warn")) >= 16
    assert read_verdict(report)[0].startswith(("this node can switch after", "this node cannot switch yet"))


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
