"""--check finds the causes behind the usual reports."""

import re
import shutil

import pytest

from testbed.standins.apiserver import Fault, merge_patch
from testbed.standins.driver import DRIVER_VERSION, PRESETS
from testbed.standins.process import until
from tests.checking import check, find_row, list_findings, list_warnings, run_check, update_allocatable
from tests.preludes import drop_capabilities


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    return rig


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
    row = f"2 +2/0 +2 +910B3 +{rig.driver.uuid(2)} +healthy +3002/65536 +- +default/job/c0:vir05_1c_16g$"
    output = check(rig.spawn("--check"), 0, *header, row)
    assert find_row(output, rig.driver.uuid(3)).endswith(" default/whole/c0:whole")
    assert {line.split()[0] for line in output.partition("\n\n")[2].splitlines()} == {"ok"}
    assert rig.api.objects == objects
    assert (len(rig.kubelet.registrations), rig.driver.changes()) == (1, [])


@pytest.mark.parametrize("handshake", [None, "Requesting_2026-03-02 10:00:00"])
def test_handshake_that_the_scheduler_has_changed_is_no_fault(rig, handshake):
    rig.start_plugin()
    rig.annotate_node({"hami.io/node-handshake-Ascend910B3": handshake})
    assert list_findings(run_check(rig, 0), "warn", "fail") == []


def test_warnings_name_pods_and_ids_but_do_not_fail(rig):
    del rig.environment["ASCEND_DOCKER_RUNTIME"]
    rig.driver.set(7, hbm_mib=32768)
    hand_made = rig.driver.create_vnpu(5, "vir10_3c_32g")
    rig.start_plugin()
    rig.bind(change_container(rig.make_pod("root", rig.ask(0)), securityContext={"privileged": True}), lock=False)
    rig.api.forbidden.add("create events")
    run_check(
        rig,
        0,
        "warn chips: chip 7 .*32768.*65536",
        "warn api: .*events.*events-role.yaml",
        "warn runtime: .*Ascend Docker Runtime",
        f"warn chips: vNPU {hand_made} .*chip 5",
        "warn pods: .*default/root.*privileged",
    )


@pytest.mark.parametrize("setting", [{"value": "7"}, {"value": ""}, {}], ids=["other chip", "empty", "no value"])
def test_container_that_sets_its_own_visible_devices_is_named_here_and_at_allocate(rig, setting):
    plugin = rig.start_plugin()
    pod = change_container(rig.make_pod("picky", rig.ask(0)), env=[{"name": "ASCEND_VISIBLE_DEVICES", **setting}])
    rig.admit(rig.bind(pod, lock=False))
    assert "default/picky" in plugin.wait_for_log("WARNING .*ASCEND_VISIBLE_DEVICES")
    (warning,) = list_warnings(rig)
    assert re.search("default/picky.*ASCEND_VISIBLE_DEVICES", warning)


def test_memory_that_differs_from_the_config_by_over_2_percent_is_a_warning(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    for physical_id, memory_mib in {2: 44280, 3: 21525, 6: 21700, 7: 21000}.items():
        rig.driver.set(physical_id, ddr_mib=memory_mib)
    rig.start_plugin()
    larger, smaller = list_warnings(rig)
    assert re.search("chip 2 .*44280.*21527", larger)
    assert re.search("chip 7 .*21000.*21527", smaller)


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
    rig.api.forbidden.add("patch pods")
    check(
        rig.launch_plugin("--check"),
        1,
        "fail config: chip 6 .*910B9",
        "fail chips: chip 1 .* 0x80E01801",
        "fail chips: chip 3 .*device-share",
        "fail api: .*patch pods",
        "fail kubelet: .*device-plugins/kubelet.sock",
        "fail report: .*hami.io/node-register-Ascend910B3",
        "fail report: allocatable huawei.com/Ascend910B3 .*24",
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
        "warn config: .*libvnpu.so",
    )


def test_missing_driver_and_credentials_are_named(rig):
    shutil.rmtree(rig.host)
    rig.kubeconfig.unlink()
    patterns = ["fail driver: .*libdcmi.so", "fail api: .*credentials", "warn chips: skipped: "]
    output = check(rig.launch_plugin("--check"), 1, *patterns)
    assert {re.match("ok +([^:]+)", line)[1] for line in list_findings(output, "ok")} == {"runtime"}


def test_chip_without_a_config_entry_is_named(rig):
    rig.config_file.write_text(rig.config_file.read_text().replace("chipName: 910B3", "chipName: other"))
    check(rig.launch_plugin("--check"), 1, "fail config: .*chipName '910B3'")


def test_standalone_chip_that_does_not_list_its_vnpus_is_a_warning(rig):
    rig.driver.set(2, fail_vnpu=-8002)
    rig.start_plugin("--standalone")
    run_check(rig, 0, "warn chips: .*vNPUs.* chip 2 ")


@pytest.mark.parametrize("name", ["device-plugins/kubelet.sock", "pod-resources/kubelet.sock"])
def test_check_gives_the_systems_error_for_a_socket_of_the_kubelet(rig, name):
    drop_capabilities(rig)
    (rig.kubelet.directory.parent / name).chmod(0)
    check(rig.launch_plugin("--check"), 1, f"fail kubelet: (?=.*{name}).*Permission denied")


def test_check_names_the_pod_resources_socket_and_the_runtime_when_they_are_missing(make_rig):
    rig = make_rig(pod_resources=False)
    rig.start_plugin()
    run_check(rig, 0, "warn kubelet: .*pod-resources/kubelet.sock", "warn runtime: .*Ascend Docker Runtime")


def test_check_does_not_advise_to_start_a_plugin_that_would_conflict(rig):
    rig.start_plugin("--standalone")
    assert "start the plugin" not in check(rig.launch_plugin("--check"), 1, "fail kubelet: .*Ascend910.sock")


@pytest.mark.no_fork
def test_check_with_no_flags_does_not_take_a_running_trial_for_the_daemon(rig):
    rig.start_plugin()
    update_allocatable(rig)
    rig.environment["SIMULATED_DCMI"] = str(shutil.copytree(rig.driver.state, rig.directory / "slow"))
    (rig.directory / "slow/driver").write_text("load_ms 60000\n")
    rig.launch_plugin("--trial", "--standalone").wait_for_log("waiting for the driver")
    rig.environment |= rig.driver.environment
    check(rig.spawn("--check"), 0, "mode: +scheduler")


def test_check_says_that_a_chip_is_filtered(rig):
    rig.configure_node(filterDevices={"index": [3]})
    rig.start_plugin()
    output = run_check(rig, 0)
    assert ["filtered" in find_row(output, rig.driver.uuid(number)) for number in (2, 3)] == [False, True]


def test_check_blames_neither_the_chips_for_a_broken_config_nor_a_mount_for_a_dead_kubelet(rig):
    rig.config_file.write_text("vnpus: [")
    rig.kubelet.stop()
    patterns = ["fail config: ", "warn chips: skipped: .*config", "fail kubelet: .*kubelet.sock"]
    assert "--pod_resources_socket" not in check(rig.launch_plugin("--check"), 1, *patterns)


def test_check_names_the_missing_library_as_the_log_does(rig):
    rig.configure_node(hami_vnpu_core=True)
    rig.start_plugin()
    run_check(rig, 0, f"warn config: .*{rig.host}/usr/local/hami-vnpu-core/libvnpu.so")


def test_check_says_when_no_entry_of_the_node_config_applies(rig):
    rig.node_config_file.write_text("nodes: [{name: npu-nod-a, filterDevices: {index: [7]}}]")
    check(rig.launch_plugin("--check"), 1, "ok +config: .*no chip is filtered")
    rig.configure_node(filterDevices={"index": [7]})
    assert "no chip is filtered" not in check(rig.launch_plugin("--check"), 1)
