"""The edges of --check and --trial, each of which one condition guards."""

import shutil

import pytest

import ascend_device_plugin as plugin
from testbed.driver import PRESETS
from tests.checking import check, find_row, run_check, update_allocatable
from tests.helpers import chip, load_config, snapshot_of


@pytest.mark.parametrize(("own_labels", "warnings"), [(set(), 1), ({"accelerator"}, 0)])
def test_outdated_label_is_a_finding_only_if_someone_else_set_it(own_labels, warnings):
    snapshot = snapshot_of([chip(0)], load_config(standalone=True))
    raw = {"metadata": {"labels": {"accelerator": "old"}}, "status": {"allocatable": {snapshot.model.resource: "1"}}}
    node = plugin.parse_node(raw)._replace(own_labels=own_labels)
    assert len(list(plugin.check_node(snapshot, node))) == warnings


def test_check_says_when_it_cannot_see_the_cgroups(rig):
    rig.start_plugin()
    shutil.rmtree(rig.host / "sys/fs/cgroup")
    assert "cannot see which pods still run" in run_check(rig, 0)


@pytest.mark.parametrize(("preset", "is_reported"), [("910B", True), ("310B", False)])
def test_npu_smi_may_be_a_link_only_on_a_310b(make_rig, preset, is_reported):
    rig = make_rig(PRESETS[preset])
    for path in (plugin.RUNTIME_FILES[0], "/usr/local/sbin/npu-smi"):
        (rig.host / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (rig.host / path[1:]).touch()
    (rig.host / "usr/local/bin").mkdir(exist_ok=True)
    (rig.host / "usr/local/bin/npu-smi").symlink_to("../sbin/npu-smi")
    process = rig.launch_plugin("--check", "--standalone")
    process.wait()
    assert ("npu-smi is a symbolic link" in process.log()) == is_reported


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


def test_check_names_the_pod_resources_socket_and_the_runtime_when_they_are_missing(make_rig):
    rig = make_rig(pod_resources=False)
    rig.start_plugin()
    output = run_check(rig, 0)
    assert "which tells pods apart" in output
    assert "no sign of Ascend Docker Runtime" in output


def test_trial_does_not_judge_a_container_of_another_model(rig):
    rig.start_plugin()
    job = rig.assign("job", rig.ask(0), lock=False)
    rig.kubelet.record(job, "c0", [f"{rig.driver.uuid(0)}-0"], resource="huawei.com/Ascend910B")
    rig.kubelet.make_sandbox(job)
    assert "it holds huawei.com/Ascend910B;" in rig.launch_plugin("--trial").wait_for_log("default/job/c0: ")


def test_check_does_not_advise_to_start_a_plugin_that_would_conflict(rig):
    rig.start_plugin("--standalone")
    assert "start the plugin" not in check(rig.launch_plugin("--check"), 1, "fail kubelet: another device plugin")


@pytest.mark.no_fork
def test_check_with_no_flags_does_not_take_a_running_trial_for_the_daemon(rig):
    rig.start_plugin()
    update_allocatable(rig)
    rig.environment["SIMULATED_DCMI"] = str(shutil.copytree(rig.driver.state, rig.directory / "slow"))
    (rig.directory / "slow/driver").write_text("load_ms 60000\n")
    rig.launch_plugin("--trial", "--standalone").wait_for_log("waiting for the driver")
    rig.environment |= rig.driver.environment
    check(rig.spawn("--check"), 0, "mode: +scheduler")


@pytest.mark.parametrize(
    ("running", "kubelet", "report"),
    [
        (None, "ok +kubelet: no Ascend plugin runs yet", "warn report: skipped: no Ascend plugin runs yet"),
        ([], "ok +kubelet: the kubelet and the plugin are listening", "ok +report"),
        (["--standalone"], "warn kubelet: .* another mode", "warn report: skipped: .* another mode"),
    ],
    ids=["no plugin", "same mode", "other mode"],
)
def test_trial_compares_the_node_object_only_with_a_plugin_of_its_own_mode(rig, running, kubelet, report):
    if running is not None:
        rig.start_plugin(*running)
        update_allocatable(rig)
    check(rig.launch_plugin("--trial"), 0, kubelet, report)


def test_trial_knows_a_plugin_of_the_other_mode_even_if_the_checkpoint_is_broken(rig):
    rig.start_plugin()
    update_allocatable(rig)
    rig.kubelet.checkpoint.path.write_text("broken")
    report = check(rig.launch_plugin("--trial", "--standalone"), 0, "warn report: skipped: .* another mode")
    assert "remove that plugin" not in report


def test_check_says_that_a_chip_is_filtered(rig):
    rig.configure_node(filterDevices={"index": [3]})
    rig.start_plugin()
    output = run_check(rig, 0)
    assert ["filtered" in find_row(output, rig.driver.uuid(number)) for number in (2, 3)] == [False, True]


def test_check_blames_neither_the_chips_for_a_broken_config_nor_a_mount_for_a_dead_kubelet(rig):
    rig.config_file.write_text("vnpus: [")
    rig.kubelet.stop()
    patterns = ["fail config: ", "warn chips: skipped: cannot read the config", "fail kubelet: .*start the kubelet"]
    assert "--pod_resources_socket" not in check(rig.launch_plugin("--check"), 1, *patterns)


def test_check_names_the_missing_library_as_the_log_does(rig):
    rig.configure_node(hami_vnpu_core=True)
    rig.start_plugin()
    run_check(rig, 0, f"warn soft slicing: .*there is no {rig.host}/usr/local/hami-vnpu-core/libvnpu.so")
