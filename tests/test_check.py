"""--check finds the causes behind the usual reports."""

import re
import shutil
import sys

import pytest

import deviceplugin_pb2 as pb
from testbed.apiserver import Fault, merge_patch
from testbed.driver import DRIVER_VERSION, PRESETS, make_chip
from testbed.process import until
from testbed.scheduler import LOCK, format_lock
from tests.checking import check, find_row, list_findings, run_check, update_allocatable


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    return rig


def list_warnings(rig):
    return list_findings(run_check(rig, 0), "warn")


def change_container(pod, **fields):
    return merge_patch(pod, {"spec": {"containers": [merge_patch(pod["spec"]["containers"][0], fields)]}})


@pytest.mark.no_fork
def test_sound_node_passes_with_no_further_flags_and_nothing_is_written(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(2, template="vir05_1c_16g"))
    rig.driver.create_vnpu(2, "vir05_1c_16g")
    rig.run_pod("whole", rig.ask(3))
    update_allocatable(rig)
    del rig.environment["ASCEND_DOCKER_RUNTIME"], rig.environment["NODE_NAME"]  # only the daemon has these
    objects = dict(rig.api.objects)
    header = [
        "node: +npu-node-a$",
        "mode: +scheduler",
        "resource: +huawei.com/Ascend910B3$",
        f"driver: +{DRIVER_VERSION}$",
    ]
    row = f"2 +2/0 +2 +910B3 +{rig.driver.uuid(2)} +healthy +3002/65536 +1/4 +default/job/c0:vir05_1c_16g$"
    output = check(rig.spawn("--check"), 0, *header, row, "ok +soft slicing: disabled")
    assert "1/4" not in find_row(output, rig.driver.uuid(3))
    assert {line.split()[0] for line in output.partition("\n\n")[2].splitlines()} == {"ok"}
    assert rig.api.objects == objects
    assert (len(rig.kubelet.registrations), rig.driver.changes()) == (1, [])


@pytest.mark.parametrize(("handshake", "code"), [(None, 0), ("Requesting_2026-03-02 10:00:00", 0), ("Deleted_2026", 1)])
def test_only_a_deleted_handshake_is_a_fault(rig, handshake, code):
    rig.start_plugin()
    rig.annotate_node({"hami.io/node-handshake-Ascend910B3": handshake})
    assert len(list_findings(run_check(rig, code), "warn", "fail")) == code


def test_warnings_name_pods_and_ids_but_do_not_fail(rig):
    del rig.environment["ASCEND_DOCKER_RUNTIME"]
    rig.driver.set(7, hbm_mib=32768)
    rig.start_plugin("--check_idle_vnpu_interval=0")
    leak = rig.driver.create_vnpu(5, "vir10_3c_32g")
    rig.bind(change_container(rig.make_pod("root", rig.ask(0)), securityContext={"privileged": True}), lock=False)
    rebooted = rig.assign("rebooted", rig.ask(1), lock=False)
    rig.set_status(rebooted, phase="Failed", reason="UnexpectedAdmissionError", message="no healthy devices present")
    rig.api.forbidden.add("create events")
    run_check(
        rig,
        0,
        "warn chips: chip 7 .* has 32768 MiB, but memoryAllocatable is 65536",
        "warn api: no permission to create events.*events-role.yaml",
        "warn runtime: no sign of Ascend Docker Runtime",
        f"warn chips: vNPU {leak} .* on chip 5",
        "warn pods: pod default/root container c0 is privileged",
        "warn pods: pod default/rebooted was rejected .*no healthy devices",
    )


@pytest.mark.parametrize("setting", [{"value": "7"}, {"value": ""}, {}], ids=["other chip", "empty", "no value"])
def test_container_that_sets_its_own_visible_devices_is_named_here_and_at_allocate(rig, setting):
    plugin = rig.start_plugin()
    pod = change_container(rig.make_pod("picky", rig.ask(0)), env=[{"name": "ASCEND_VISIBLE_DEVICES", **setting}])
    rig.admit(rig.bind(pod, lock=False))
    assert "default/picky" in plugin.wait_for_log("WARNING .*ASCEND_VISIBLE_DEVICES")
    (warning,) = list_warnings(rig)
    assert re.search("default/picky.*ASCEND_VISIBLE_DEVICES", warning)


def test_running_template_pod_without_a_vnpu_is_named(rig):
    rig.start_plugin()
    rig.run_pod("split", rig.ask(1, template="vir05_1c_16g"))
    rig.driver.create_vnpu(1, "vir05_1c_16g")
    rig.run_pod("unsplit", rig.ask(2, template="vir05_1c_16g"))
    rig.assign("pending", rig.ask(3, template="vir05_1c_16g"), lock=False)
    (warning,) = list_warnings(rig)
    assert re.search("default/unsplit.*vNPU", warning)


def test_resource_of_another_plugin_is_named_unless_it_is_only_a_leftover(rig):
    rig.start_plugin()
    resources = {"huawei.com/Ascend910": "8", "huawei.com/Ascend310P": "0", "nvidia.com/gpu": "2", "cpu": "96"}
    rig.api.update(rig.api.node_path, {"status": {"capacity": resources, "allocatable": resources}})
    (warning,) = list_warnings(rig)
    assert re.search(r"huawei.com/Ascend910\b", warning)
    assert "Ascend310P" not in warning


def test_memory_that_differs_from_the_config_by_over_2_percent_is_a_warning(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    for physical_id, memory_mib in {2: 44280, 3: 21525, 6: 21700, 7: 21000}.items():
        rig.driver.set(physical_id, ddr_mib=memory_mib)
    rig.start_plugin()
    larger, smaller = list_warnings(rig)
    assert re.search("chip 2 .*44280.*21527", larger)
    assert re.search("chip 7 .*21000.*21527", smaller)


def test_two_config_entries_for_one_chip_name_are_a_warning(rig):
    rig.config_file.write_text(rig.config_file.read_text().replace("chipName: 910B4-1", "chipName: 910B3"))
    rig.start_plugin()
    (warning,) = list_warnings(rig)
    assert re.match("warn config: .*910B3", warning)


def test_memory_in_use_on_a_chip_that_no_pod_holds_is_a_warning(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(1))
    rig.driver.set(1, used_mib=60000)
    rig.driver.set(2, used_mib=60000)
    (warning,) = list_warnings(rig)
    assert re.search("chip 2 .*60000", warning)


def test_chip_that_is_assigned_twice_over_names_its_pods_and_volcano(rig):
    rig.start_plugin()
    for name in ("first", "second", "third"):
        rig.run_pod(name, rig.ask(0, template="vir10_3c_32g"))
    rig.driver.create_vnpu(0, "vir10_3c_32g", used=1)
    rig.run_pod("init-and-app", rig.ask(1, init=True), rig.ask(1))
    (warning,) = list_warnings(rig)
    assert re.search("chip 0 .*default/first.*default/second.*Volcano", warning)


@pytest.mark.parametrize(
    ("name", "refused", "accepted"),
    [
        ("910B2", ["vir03_1c_8g"], ["vir06_1c_16g"]),
        ("Ascend910", ["vir05_1c_16g", "vir10_3c_32g"], []),
        ("910B4-1", ["vir05_1c_16g", "vir10_3c_32g"], []),
        ("910B4", [], ["vir05_1c_8g"]),
    ],
)
def test_templates_that_the_driver_is_known_to_refuse_are_named(make_rig, name, refused, accepted):
    rig = make_rig([make_chip(name, 0, 0)])
    rig.start_plugin()
    warnings = "\n".join(list_warnings(rig))
    assert [template for template in refused + accepted if template in warnings] == refused


@pytest.mark.parametrize(
    ("ask", "envs"),
    [
        ({}, {"ASCEND_VISIBLE_DEVICES": "3"}),
        ({"template": "vir05_1c_16g"}, {"ASCEND_VISIBLE_DEVICES": "2"}),
        ({"template": "vir05_1c_16g"}, {"ASCEND_VISIBLE_DEVICES": "2", "ASCEND_VNPU_SPECS": "vir10_3c_32g"}),
    ],
    ids=["other chip", "whole chip", "other template"],
)
def test_container_that_an_earlier_plugin_served_wrongly_is_named(rig, ask, envs):
    rig.start_plugin()
    rig.run_pod("right", rig.ask(5, 4))
    wrong = rig.assign("wrong", rig.ask(2, **ask), lock=False)
    rig.kubelet.record(wrong, "c0", rig.kubelet.choose(1), pb.ContainerAllocateResponse(envs=envs))
    rig.admit(wrong)
    update_allocatable(rig)
    process = rig.launch_plugin("--check")
    process.wait()
    findings = list_findings(process.log(), "warn", "fail")
    assert any(re.search("default/wrong.*c0.*assign", finding) for finding in findings)
    assert not any("default/right" in finding for finding in findings)


@pytest.mark.parametrize("content", ['{"Data": {"PodDeviceEntries": [{"PodUID"', '{"Data": {"PodDeviceEntries": [7]}}'])
def test_checkpoint_that_cannot_be_read_fails(rig, content):
    rig.start_plugin()
    rig.kubelet.checkpoint.path.write_text(content)
    run_check(rig, 1, "fail .*kubelet_internal_checkpoint")


def test_what_takes_chips_out_of_service_fails(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    until(lambda: len(rig.driver.shared()) == 8)
    rig.plugin.stop()
    rig.kubelet.stop()
    (rig.driver.state / "share3").unlink()
    rig.driver.set(1, health=3, codes="80E01801")
    rig.driver.set(6, name="910B9")
    rig.annotate_node({LOCK: format_lock("vanished", age_seconds=100)})
    rig.api.forbidden.add("patch pods")
    check(
        rig.launch_plugin("--check"),
        1,
        "fail config: chip 6 .* is a 910B9",
        "fail chips: chip 1 .* 0x80E01801",
        "fail chips: chip 3 .* device-share is off",
        "fail api: no permission to patch pods",
        "fail kubelet: .*device-plugins/kubelet.sock",
        f"fail report: annotation .* disagree on .*{rig.driver.uuid(1)}",
        "fail report: allocatable huawei.com/Ascend910B3 is 0, but the chips give 24; check again in 15 s",
        "warn report: the node lock .*default,vanished",
    )
    assert 3 not in rig.driver.shared()


def test_hung_driver_and_api_are_named_and_the_rest_is_still_checked(rig):
    rig.configure_node(hami_vnpu_core=True)
    rig.driver.set(2, hang="all")
    rig.api.faults.append(Fault(times=float("inf"), delay=60))
    patterns = [
        r"fail driver: .*chip 2 \(card 2\).* no answer",
        "fail api: .*(no answer|timed out)",
        "warn pods: skipped: ",
    ]
    check(
        rig.launch_plugin("--check"),
        1,
        *patterns,
        r"0 .* healthy ",
        "warn soft slicing: .*there is no .*libvnpu.so",
    )


def test_missing_driver_and_credentials_are_named(rig):
    shutil.rmtree(rig.host)
    rig.kubeconfig.unlink()
    patterns = ["fail driver: cannot load libdcmi.so", "fail api: no credentials", "warn chips: skipped: "]
    output = check(rig.launch_plugin("--check"), 1, *patterns)
    topics_that_need_neither = {"runtime", "soft slicing"}
    assert {re.match("ok +([^:]+)", line)[1] for line in list_findings(output, "ok")} == topics_that_need_neither


def test_chip_without_a_config_entry_is_named(rig):
    rig.config_file.write_text(rig.config_file.read_text().replace("chipName: 910B3", "chipName: other"))
    check(rig.launch_plugin("--check"), 1, "fail config: .* no chipName '910B3'")


BUGGY_PLUGIN = """
import ascend_device_plugin as plugin
plugin.check_chips = lambda *_: {}["planted"]
plugin.log.disabled = True  # no test may leave a traceback
plugin.run()
"""


def test_bug_in_one_check_fails_and_the_others_still_run(rig):
    rig.start_plugin()
    rig.command = [sys.executable, "-c", BUGGY_PLUGIN]
    output = run_check(rig, 1, "fail chips: .*KeyError.*planted", "ok +pods")
    assert len(list_findings(output, "warn", "fail")) == 1


def test_what_cannot_be_read_is_skipped_and_not_ok(rig):
    rig.driver.set(1, fail_hbm=-8010)
    rig.start_plugin()
    rig.annotate_node({LOCK: "a later form"})
    run_check(rig, 0, "warn memory: skipped: .* chip 1 ", "warn report: .*lock")


def test_standalone_chip_that_does_not_list_its_vnpus_is_skipped(rig):
    rig.driver.set(2, fail_vnpu=-8002)
    rig.start_plugin("--standalone")
    run_check(rig, 0, "warn chips: skipped: cannot list the vNPUs of chip 2 ")
