"""Clean-up of leaked vNPUs and of soft slices' directories, and every guard against destroying too much."""

import socket
import threading
import time
import uuid

import pytest

import deviceplugin_pb2 as pb
from testbed.apiserver import Fault
from testbed.driver import EVERY_VNPU
from testbed.process import until
from testbed.scheduler import Ask
from tests.allocation import FOR_EVER, LARGE, SMALL, SOFT_HOME, sliced, whole
from tests.checking import run_check
from tests.helpers import stays

EVERY_SECOND = "--check_idle_vnpu_interval=1"
THREE_PASSES_SECONDS = 3
LIST = "GET /api/v1/pods"


def count_lists(rig):
    return sum(request.startswith(LIST) for request in rig.api.requests)


def wait_for_passes(rig):
    """Leak a vNPU and see it destroyed, twice: by then clean-up has had its chance at everything older."""
    for _ in range(2):
        leak = rig.driver.create_vnpu(6, "vir03_1c_8g")
        until(lambda leak=leak: leak not in rig.driver.vnpus())


def make_directory(rig, name=None):
    directory = rig.host / SOFT_HOME / "containers" / (name or f"{uuid.uuid4()}_main")
    directory.mkdir(parents=True)
    return directory


# --- vNPUs ---


def test_only_the_unambiguous_leak_is_destroyed(rig):
    rig.configure_node(filterDevices={"index": [7]})
    daemon = rig.start_with_metrics(EVERY_SECOND)
    rig.run_pod("downloading", rig.ask(0, template=SMALL))
    rig.run_pod("one-of-two", rig.ask(1, template=SMALL))
    kept = {rig.driver.create_vnpu(n, SMALL) for n in (0, 1, 1, 7)}
    kept |= {rig.driver.create_vnpu(2, SMALL, used) for used in (1, 0xFFFFFFFF)}
    kept.add(rig.driver.create_vnpu(3, "garbled"))
    rig.api.requests.clear()
    leak = rig.driver.create_vnpu(0, LARGE)
    assert f"vNPU {leak} ({LARGE}) on chip 0" in until(lambda: rig.events("VNPUReclaimed"))[0]
    assert count_lists(rig) >= 2
    assert not any("resourceVersion" in request for request in rig.api.requests)
    daemon.wait_for_log("on chip 1 .*is kept: .*default/one-of-two")
    assert stays(lambda: rig.driver.vnpus() == kept, 2)
    assert rig.driver.changes() == [f"destroy {leak}"]
    assert rig.scrape("ascend_device_plugin_vnpus_reclaimed_total") == [1]


def test_vnpu_whose_id_would_destroy_all_on_its_chip_is_kept(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("downloading", rig.ask(0, template=SMALL))
    kept = {rig.driver.create_vnpu(0, SMALL), rig.driver.create_vnpu(0, LARGE, vnpu_id=EVERY_VNPU)}
    wait_for_passes(rig)
    assert rig.driver.vnpus() == kept


def test_vnpu_is_read_again_just_before_it_is_destroyed(rig):
    rig.start_plugin(EVERY_SECOND)

    def pass_the_id_on():
        rig.assign("job", rig.ask(0, template=LARGE), lock=False)
        rig.driver.create_vnpu(0, LARGE, vnpu_id=100)

    second_list = Fault(LIST, after=pass_the_id_on)
    rig.api.faults += [Fault(LIST), second_list]
    rig.driver.create_vnpu(0, SMALL, vnpu_id=100)
    until(lambda: second_list.times == 0)
    wait_for_passes(rig)
    assert rig.driver.vnpus() == {100}


def test_failed_list_starts_the_passes_again(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    rig.api.faults += [Fault(LIST), Fault(LIST, status=400)]
    rig.driver.create_vnpu(0, SMALL)
    until(lambda: not rig.driver.vnpus())
    assert count_lists(rig) == 1 + 1 + 2
    daemon.wait_for_log("clean-up is paused.*400")


def test_container_whose_status_is_stale_keeps_its_vnpu_and_a_surplus_names_the_pod(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    rig.run_pod("crashing", rig.ask(0, template=SMALL))
    status = {"name": "c0", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    rig.set_status(rig.pod("crashing"), containerStatuses=[status])
    kept = {rig.driver.create_vnpu(0, SMALL)}
    wait_for_passes(rig)
    assert "is kept" not in daemon.log()
    kept.add(rig.driver.create_vnpu(0, SMALL))
    daemon.wait_for_log("is kept: .*delete pod default/crashing")
    assert rig.driver.vnpus() == kept


@pytest.mark.parametrize("ending", ["force-deleted", "evicted"])
def test_pod_that_still_runs_keeps_its_vnpu_and_directory_whatever_the_api_server_says(rig, ending):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    old = rig.pod("job")
    directory = make_directory(rig, f"{old['metadata']['uid']}_c0")
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.kubelet.remove_pod(old, still_running=True)
    if ending == "evicted":
        rig.set_status(old, phase="Failed")
    else:
        rig.api.delete_pod("job")
    rig.run_pod("other" if ending == "evicted" else "job", rig.ask(1))  # now the checkpoint has forgotten the old pod
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and directory.exists(), THREE_PASSES_SECONDS)
    rig.kubelet.stop_containers(old)
    until(lambda: not rig.driver.vnpus() and not directory.exists())


def test_static_pod_without_an_npu_holds_up_no_clean_up(rig):
    (rig.kubelet.cgroups / f"pod{uuid.uuid4().hex}/sandbox").mkdir(parents=True)
    rig.start_plugin(EVERY_SECOND)
    rig.driver.create_vnpu(0, SMALL)
    assert until(lambda: rig.events("VNPUReclaimed"))


def test_ephemeral_container_and_a_chip_id_of_go_1_0_protect_their_templates(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("debugged", rig.ask(0))
    env = [{"name": "ASCEND_VISIBLE_DEVICES", "value": "1"}, {"name": "ASCEND_VNPU_SPECS", "value": LARGE}]
    status = {"ephemeralContainerStatuses": [{"name": "debugger", "state": {"running": {}}}]}
    rig.update_pod("debugged", {"spec": {"ephemeralContainers": [{"name": "debugger", "env": env}]}, "status": status})
    debuggers = rig.driver.create_vnpu(1, LARGE)
    rig.api.requests.clear()
    until(lambda: count_lists(rig) >= 4 or not rig.driver.vnpus())
    assert rig.driver.vnpus() == {debuggers}

    migrated = rig.assign("migrated", Ask(["Ascend910B3-3"], SMALL), lock=False)
    rig.set_status(migrated, phase="Running", containerStatuses=[{"name": "c0", "state": {"running": {}}}])
    kept = {rig.driver.create_vnpu(physical_id, SMALL) for physical_id in (3, 4)}
    rig.delete_pod("debugged")
    wait_for_passes(rig)
    assert rig.driver.vnpus() == kept


def test_pods_that_an_earlier_plugin_served_wrongly_keep_their_vnpus(rig):
    rig.start_plugin(EVERY_SECOND)
    swapped = rig.assign("swapped", rig.ask(0, template=SMALL), lock=False)
    reply = pb.ContainerAllocateResponse(envs=sliced(1, LARGE))
    rig.kubelet.record(swapped, "c0", rig.kubelet.healthy()[:1], reply)
    unrecorded = rig.assign("unrecorded", rig.ask(2, template=SMALL), rig.ask(3, template=LARGE), lock=False)
    statuses = [{"name": "c1", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]
    rig.set_status(unrecorded, containerStatuses=statuses)
    kept = {rig.driver.create_vnpu(1, LARGE), rig.driver.create_vnpu(3, LARGE)}
    wait_for_passes(rig)
    assert rig.driver.vnpus() == kept


@pytest.mark.slow
def test_thousands_of_finished_pods_are_never_listed_and_hide_no_owner(rig):
    daemon = rig.start_with_metrics(EVERY_SECOND)
    finished = rig.make_pod("finished", rig.ask(0, template=LARGE))
    finished["spec"]["containers"][0]["env"] = [{"name": f"SETTING_{n}", "value": "x" * 2400} for n in range(10)]
    finished["status"] = {"phase": "Succeeded"}
    for number in range(500):
        rig.api.create_pod({**finished, "metadata": {**finished["metadata"], "name": f"finished-{number}"}})
    rig.api.freeze_cache()  # so that Allocate needs a consistent list
    assert rig.run_pod("whole", rig.ask(1)) == [whole(1)]
    rig.api.stale_cache = None
    rig.run_pod("last-in-the-list", rig.ask(0, template=SMALL))
    owned = rig.driver.create_vnpu(0, SMALL)
    leak = rig.driver.create_vnpu(0, LARGE)
    until(lambda: leak not in rig.driver.vnpus(), 90, every=0.5)  # a busy loop would slow the stand-in's threads
    assert rig.driver.vnpus() == {owned}
    until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", pod="whole"), every=0.5)
    assert daemon.footprint()["peak_mib"] < 150
    assert all("status.phase" in request for request in rig.api.requests if request.startswith(LIST))


# --- When clean-up stands still ---


def test_nothing_is_cleaned_up_before_the_nodes_name_is_confirmed(rig):
    rig.enable_soft_slicing()
    vnpu = rig.driver.create_vnpu(0, SMALL)
    directory = make_directory(rig)
    daemon = rig.launch_plugin(EVERY_SECOND, "--node_name=misspelt")
    daemon.wait_for_log("misspelt.*knows no node")
    rig.wait_for_registration(1)
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and directory.exists(), THREE_PASSES_SECONDS)


def test_nothing_is_cleaned_up_while_another_plugin_lives(rig):
    old = rig.start_plugin(EVERY_SECOND)
    new = rig.start_plugin(EVERY_SECOND)
    new.wait_for_log("clean-up is paused while another device plugin is running")
    assert stays(lambda: len(rig.kubelet.registrations) == 2, 1)  # a pass that began before has ended
    vnpu = rig.driver.create_vnpu(0, SMALL)
    directory = make_directory(rig)
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and directory.exists(), THREE_PASSES_SECONDS + 1)
    old.stop()
    until(lambda: not rig.driver.vnpus() and not directory.exists())


def test_plugin_under_another_common_word_counts_as_another_plugin(rig):
    vnpu = rig.driver.create_vnpu(0, SMALL)
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(rig.kubelet.directory / "Ascend910B.sock"))
        other.listen()
        rig.launch_plugin(EVERY_SECOND).wait_for_log("WARNING .*Ascend910B.sock")
        assert stays(lambda: rig.driver.vnpus() == {vnpu}, THREE_PASSES_SECONDS)
    until(lambda: not rig.driver.vnpus())


SLIPS = {
    "no-dash": ("nodes:\n- name: npu-node-a\n  filterDevices: {index: [7]}\n  name: npu-node-b\n", 4),
    "no-name": ("nodes:\n- nodeName: npu-node-a\n  filterDevices: {index: [7]}\n", 2),
    "node-twice": ("nodes:\n- name: npu-node-a\n- name: npu-node-a\n  filterDevices: {index: [7]}\n", 3),
    "wrong-place": ("nodes:\n- name: npu-node-a\nfilterDevices: {index: [7]}\n", 3),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_slip_in_the_node_config_is_reported_and_nothing_is_destroyed_until_it_is_fixed(rig, slip):
    text, line = SLIPS[slip]
    rig.node_config_file.write_text(text)
    hand_made = rig.driver.create_vnpu(7, SMALL)
    rig.driver.create_vnpu(0, SMALL)
    daemon = rig.start_with_metrics(EVERY_SECOND)
    assert len(rig.report()) == 8
    place = f"node-config.yaml: line {line}"
    daemon.wait_for_log(f"WARNING .*{place}")
    until(lambda: any(place in event for event in rig.events("ConfigWarning")))
    assert rig.scrape("ascend_device_plugin_config_valid") == [0]
    assert stays(lambda: not rig.driver.changes(), THREE_PASSES_SECONDS)

    rig.configure_node(filterDevices={"index": [7]})
    until(lambda: rig.events("VNPUReclaimed"))
    assert rig.driver.vnpus() == {hand_made}
    until(lambda: rig.scrape("ascend_device_plugin_config_valid") == [1])


def filter_the_chip(rig):
    rig.configure_node(filterDevices={"index": [0]})
    until(lambda: len(rig.kubelet.devices) == 28)


def break_the_config(rig):
    rig.node_config_file.write_text("nodes: [")
    until(lambda: rig.scrape("ascend_device_plugin_config_valid") == [0])


def start_another_plugin(rig):
    rig.start_plugin("--check_idle_vnpu_interval=0")


@pytest.mark.parametrize("change", [filter_the_chip, break_the_config, start_another_plugin])
def test_change_during_the_last_pass_saves_the_vnpu(rig, change):
    rig.set_constants(API_SECONDS=60, ALLOCATE_SECONDS=60)
    rig.start_with_metrics(EVERY_SECOND)
    answered = threading.Event()
    rig.api.faults += [Fault(LIST), Fault(LIST, before=lambda: change(rig), after=answered.set)]
    vnpu = rig.driver.create_vnpu(0, SMALL)
    until(answered.is_set, 60)
    assert stays(lambda: rig.driver.vnpus() == {vnpu}, 2)


def test_pod_that_starts_after_the_pods_were_listed_keeps_the_vnpu_whose_id_it_took(rig):
    rig.start_plugin(EVERY_SECOND)
    pod = rig.make_pod("job", rig.ask(0, template=SMALL))
    pod["metadata"]["uid"] = str(uuid.uuid4())
    second_list = Fault(LIST, after=lambda: rig.kubelet.start_containers(rig.bind(pod, lock=False)))
    rig.api.faults += [Fault(LIST), second_list]
    vnpu = rig.driver.create_vnpu(0, SMALL)
    until(lambda: count_lists(rig) >= 3 or not rig.driver.vnpus())
    assert rig.driver.vnpus() == {vnpu}


def test_misspelt_node_config_path_is_named_and_nothing_is_destroyed(rig):
    hand_made = rig.driver.create_vnpu(7, SMALL)
    daemon = rig.start_plugin(EVERY_SECOND, "--node_config_file=node-confg.yaml")
    daemon.wait_for_log("WARNING node-confg.yaml: No such file")
    run_check(rig, 0, "warn config: node-confg.yaml: No such file", flags=["--node_config_file=node-confg.yaml"])
    assert stays(lambda: rig.driver.vnpus() == {hand_made}, THREE_PASSES_SECONDS)


@pytest.mark.parametrize("as_configmap", [False, True], ids=["file", "configmap"])
def test_node_config_that_vanishes_keeps_its_filter_and_nothing_is_destroyed(rig, as_configmap):
    flags = []
    if as_configmap:
        rig.node_config_file = rig.directory / "nodes/node-config.yaml"
        rig.node_config_file.parent.mkdir()
        flags = [f"--node_config_file={rig.node_config_file.parent}"]
    rig.configure_node(filterDevices={"index": [7]})
    rig.start_plugin(EVERY_SECOND, *flags)
    rig.node_config_file.unlink()
    assert "node-config.yaml" in until(lambda: rig.events("ConfigRejected"))[0]
    kept = {rig.driver.create_vnpu(physical_id, SMALL) for physical_id in (0, 7)}
    assert stays(lambda: rig.driver.vnpus() == kept and len(rig.report()) == 7, THREE_PASSES_SECONDS)


@pytest.mark.parametrize(
    "entry",
    ["name: npu-node-a, notes: rack 4", "name: b, filterDevice: {}", "name: b}, {name: b"],
)
def test_harmless_key_or_another_nodes_slip_is_a_warning_and_stops_no_clean_up(rig, entry):
    rig.node_config_file.write_text(f"nodes: [{{{entry}}}]")
    rig.driver.create_vnpu(0, SMALL)
    rig.start_plugin(EVERY_SECOND).wait_for_log("WARNING .*node-config.yaml: line 1")
    until(lambda: not rig.driver.vnpus())


@pytest.mark.parametrize(
    ("flags", "used"),
    [
        (["--check_idle_vnpu_interval=0"], 0),
        ([EVERY_SECOND, "--enable_periodic_idle_vnpu_cleanup=false"], 0),
        ([EVERY_SECOND], 1),
    ],
    ids=["no-interval", "disabled", "none-unbound"],
)
def test_pass_with_nothing_to_do_asks_nothing(rig, flags, used):
    vnpu = rig.driver.create_vnpu(0, SMALL, used)
    rig.start_plugin(*flags)
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and not count_lists(rig), THREE_PASSES_SECONDS)


@pytest.mark.parametrize(
    ("flags", "passes", "seconds"),
    [
        (["--idle_vnpu_cleanup_confirmations=4"], 4, 3),
        (["--idle_vnpu_cleanup_grace_period=0.05m1s"], 2, 4),
        (["--idle_vnpu_cleanup_confirmations=1"], 2, 1),
    ],
    ids=["confirmations", "grace-period", "never-sooner"],
)
def test_go_plugins_flags_can_only_make_clean_up_wait_longer(rig, flags, passes, seconds):
    rig.start_plugin(EVERY_SECOND, *flags)
    created_at = time.monotonic()
    rig.driver.create_vnpu(0, SMALL)
    until(lambda: not rig.driver.vnpus())
    assert count_lists(rig) >= passes
    assert time.monotonic() - created_at >= seconds


# --- Directories ---


def test_only_the_directories_of_ended_pods_are_removed(rig):
    rig.enable_soft_slicing()
    foreign = [make_directory(rig, name) for name in ("my_backup", "lost+found", f"old-{uuid.uuid4()}_main")]
    foreign.append(foreign[0].with_name(f"{uuid.uuid4()}_link"))
    foreign[-1].symlink_to(rig.assets)
    daemon = rig.start_plugin(EVERY_SECOND)
    directories = {}
    for name in ("ends", "stays"):
        rig.run_pod(name, rig.ask(0, quota_mib=1000))
        directories[name] = rig.host / SOFT_HOME / "containers" / f"{rig.pod(name)['metadata']['uid']}_c0"
    (directories["ends"] / "link").symlink_to(rig.assets)
    rig.finish_pod("ends")
    daemon.wait_for_log(f"INFO .*{directories['ends'].name}")
    assert not directories["ends"].exists()
    assert stays(lambda: all(path.exists() for path in [*foreign, directories["stays"]]), 0.5)
    assert (rig.assets / "libvnpu.so").exists()
    assert "WARNING" not in daemon.log()


def test_stale_or_failed_list_removes_no_directory(rig):
    rig.enable_soft_slicing()
    daemon = rig.start_plugin(EVERY_SECOND)
    rig.api.freeze_cache()
    pod = rig.assign("job", rig.ask(0, quota_mib=1000), lock=False)
    in_use = make_directory(rig, f"{pod['metadata']['uid']}_c0")
    rig.api.faults.append(Fault(f"{LIST}(?!.*resourceVersion=0)", times=FOR_EVER, status=400))
    abandoned = make_directory(rig)
    daemon.wait_for_log("WARNING .*400")
    assert abandoned.exists()
    rig.api.faults.clear()
    until(lambda: not abandoned.exists())
    assert stays(in_use.exists, 0.5)
