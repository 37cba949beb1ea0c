"""Mistakes of an operator, and odd nodes, that must cost neither a chip nor a flood of requests."""

import pytest

import ascend_device_plugin as plugin
from testbed.apiserver import Fault
from testbed.driver import PRESETS, write_pci_device
from testbed.process import until
from testbed.scheduler import Ask
from tests.allocation import FOR_EVER, mounts_of
from tests.checking import check, list_findings, run_check
from tests.helpers import stays


def test_pod_that_holds_a_chip_under_a_name_of_any_domain_keeps_it_from_being_offered_again(rig):
    rig.start_plugin("--standalone", "--resource_name=example.com/chip")
    pod = rig.make_pod("job", Ask(["any"]))
    pod["spec"]["containers"][0]["resources"] = {"limits": {"example.com/chip": "1"}}
    rig.admit(rig.bind(pod))
    rig.plugin.stop()
    rig.launch_plugin("--standalone").wait_for_log("offering no chips: .*example.com/chip")
    assert len(rig.kubelet.registrations) == 1


@pytest.mark.parametrize(("link", "target"), [("physfn", "../0000:a0:00.0"), ("driver", "../../drivers/vfio-pci")])
def test_virtual_function_or_chip_of_a_virtual_machine_is_no_missing_chip(rig, link, target):
    device = rig.host / "sys/bus/pci/devices/0000:01:00.1"
    write_pci_device(device, 0x19E5, 0xD802, 0x120000)
    assert plugin.read_chip_signs(str(rig.host)).chip_count == 9
    (device / link).symlink_to(target)
    assert plugin.read_chip_signs(str(rig.host)).chip_count == 8


def test_label_that_a_policy_forbids_is_named_and_does_not_repeat_the_report(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.set_constants(RETRY_SECONDS=0.1)
    rig.api.faults += [Fault("PATCH .*/nodes/"), Fault("PATCH .*/nodes/", times=FOR_EVER, status=400)]
    rig.start_plugin("--standalone").wait_for_log("WARNING cannot set the node's labels accelerator")
    requests = len(rig.api.requests)
    assert stays(lambda: len(rig.api.requests) == requests, 1)


def test_check_names_a_label_of_someone_else_that_keeps_pods_pending(rig):
    rig.api.label_node({"accelerator": "nvidia-a100"})
    rig.start_plugin("--standalone")
    until(lambda: "huawei.com/npu.chip.name" in rig.api.node_labels())
    run_check(rig, 0, "warn report: .*accelerator=nvidia-a100.*huawei-Ascend910")


def test_trial_in_the_wrong_mode_says_so_and_does_not_blame_the_running_plugin(rig):
    rig.start_plugin()
    report = check(rig.launch_plugin("--trial", "--standalone"), 0, "warn kubelet: .*another mode.*--config_file")
    assert list_findings(report, "fail") == []


def test_driver_that_fails_on_a_node_with_ub_devices_brings_up_liburma(rig):
    (rig.host / "dev/uburma").mkdir()
    rig.driver.set_driver(fail_init=-8005)
    check(rig.launch_plugin("--check", "--pass_device_specs"), 1, "warn runtime: .*liburma")


def test_npu_smi_that_is_a_link_is_named_under_ascend_docker_runtime(rig):
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    (rig.host / "usr/local/bin").mkdir()
    (rig.host / "usr/local/bin/npu-smi").symlink_to("../sbin/npu-smi")
    check(rig.launch_plugin("--check"), 1, "warn runtime: .*npu-smi is a symbolic link")


def test_trial_on_a_sound_node_without_a_plugin_or_the_runtime_has_no_complaint(rig):
    roots = [f"--kubelet_root={rig.kubelet.directory.parent}", f"--host_root={rig.host}"]
    report = check(rig.spawn("--trial", *roots), 0, "ok +kubelet: no Ascend plugin runs yet", "ok +runtime")
    assert list_findings(report, "fail") == []


def test_check_says_when_no_entry_of_the_node_config_applies(rig):
    rig.node_config_file.write_text("nodes: [{name: npu-nod-a, filterDevices: {index: [7]}}]")
    check(rig.launch_plugin("--check"), 1, "ok +config: .*no chip is filtered")
    rig.configure_node(filterDevices={"index": [7]})
    assert "no chip is filtered" not in check(rig.launch_plugin("--check"), 1)


def test_file_that_only_our_own_container_still_has_is_not_mounted(rig):
    for directory in ("usr/local/dcmi", "host/usr/local"):
        (rig.host / directory).mkdir(parents=True)
    rig.start_plugin("--standalone", "--pass_device_specs")
    assert "/usr/local/dcmi" not in mounts_of(rig.kubelet.allocate(["Ascend910-0"]))
    (rig.host / "host/usr/local/dcmi").mkdir()
    assert "/usr/local/dcmi" in mounts_of(rig.kubelet.allocate(["Ascend910-0"]))
