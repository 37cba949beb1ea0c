"""What --check and the trial tell an operator whose node, or whose command, is not quite as expected."""

from testbed.process import until
from tests.checking import check, list_findings, run_check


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
