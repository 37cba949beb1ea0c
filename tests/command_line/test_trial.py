"""--trial changes nothing, and prints one report with a verdict."""

import json
import os
import re
import shutil

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.driver import DRIVER_DIRECTORY, DRIVER_VERSION, PRESETS, make_chip
from testbed.standins.report import parse_calls
from testbed.standins.scheduler import LOCK, Ask, format_lock
from tests.allocation import LARGE, SMALL, SOFT_HOME, sliced, whole
from tests.checking import (
    QUICK_TRIAL,
    check,
    list_findings,
    list_missing_rows,
    read_report,
    read_section,
    run_trial,
    update_allocatable,
)
from tests.helpers import BOTH_MODES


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
def test_each_call_has_its_code_time_and_value_and_a_hung_chip_is_named(rig):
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
    assert re.findall(r"^\d+", read_section(report, "Chips"), re.MULTILINE) == list("0134567")
    assert "chip 2 " in find_line(report, "Findings", "fail driver: ")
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


def test_verdict_is_no_plain_yes_while_a_container_cannot_be_compared(rig):
    start_sound_node(rig)
    rig.kubeconfig.unlink()
    first, verdict = read_verdict(run_trial(rig))
    assert first.startswith("this node can switch after")
    assert "warn report: for 1 containers" in verdict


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


# --- What each container got ---


@pytest.mark.parametrize(
    ("ask", "envs"),
    [
        ({}, {"ASCEND_VISIBLE_DEVICES": "3"}),
        ({"template": "vir05_1c_16g"}, {"ASCEND_VISIBLE_DEVICES": "2"}),
        ({"template": "vir05_1c_16g"}, {"ASCEND_VISIBLE_DEVICES": "2", "ASCEND_VNPU_SPECS": "vir10_3c_32g"}),
    ],
    ids=["other chip", "whole chip", "other template"],
)
def test_container_that_an_earlier_plugin_served_wrongly_differs(rig, ask, envs):
    rig.start_plugin()
    rig.run_pod("right", rig.ask(5, 4))
    record_reply(rig, "wrong", rig.ask(2, **ask), envs)
    check(rig.launch_plugin("--trial"), 0, "default/wrong/c0: differs; ", "default/right/c0: same; ")


def test_trial_compares_each_container_with_its_own_assignment(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(1), rig.ask(2))
    assert rig.launch_plugin("--trial").wait_for_log("default/job/c1: ").startswith("default/job/c1: same")


def test_trial_does_not_judge_a_container_of_the_other_mode_under_the_same_resource_name(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.start_plugin("--standalone")
    rig.run_pod("job", rig.ask(2))
    rig.plugin.stop()
    assert "it holds huawei.com/Ascend310P" in rig.launch_plugin("--trial").wait_for_log("default/job/c0: ")


def test_trial_does_not_judge_a_container_of_another_model(rig):
    rig.start_plugin()
    job = rig.assign("job", rig.ask(0), lock=False)
    rig.kubelet.record(job, "c0", [f"{rig.driver.uuid(0)}-0"], resource="huawei.com/Ascend910B")
    rig.kubelet.make_sandbox(job)
    assert "it holds huawei.com/Ascend910B;" in rig.launch_plugin("--trial").wait_for_log("default/job/c0: ")


# --- The running plugin ---


def test_trial_in_the_wrong_mode_says_so_and_does_not_blame_the_running_plugin(rig):
    rig.start_plugin()
    report = check(rig.launch_plugin("--trial", "--standalone"), 0, "warn kubelet: .*another mode.*--config_file")
    assert list_findings(report, "fail") == []


def test_trial_on_a_sound_node_without_a_plugin_or_the_runtime_has_no_complaint(rig):
    roots = [f"--kubelet_root={rig.kubelet.directory.parent}", f"--host_root={rig.host}"]
    report = check(rig.spawn("--trial", *roots), 0, "ok +kubelet", "ok +runtime")
    assert list_findings(report, "fail") == []
