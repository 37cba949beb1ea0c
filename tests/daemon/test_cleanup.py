"""Clean-up of leaked vNPUs and of soft slices' directories, and every guard against destroying too much.

Each vNPU here was made for a pod. test_vnpu_ownership.py has those that were not.
"""

import re
import shutil
import threading
import time
import uuid

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.apiserver import Fault
from testbed.standins.driver import EVERY_VNPU
from testbed.standins.process import until
from testbed.standins.scheduler import Ask
from tests.allocation import FOR_EVER, LARGE, SMALL, SOFT_HOME, sliced, whole
from tests.helpers import HEALTHY, listening, stays
from tests.vnpus import (
    EVERY_SECOND,
    QUICK_LISTINGS,
    THREE_PASSES_SECONDS,
    leak,
    outlast_a_leak,
    set_idle,
    wait_for_listings,
    wait_until_destroyed,
)

LIST = "GET /api/v1/pods"
CONSISTENT_LIST = f"{LIST}(?!.*resourceVersion)"  # clean-up must not go by the API server's cache


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(**QUICK_LISTINGS)
    return rig


def count_lists(rig):
    return sum(bool(re.match(CONSISTENT_LIST, request)) for request in rig.api.requests)


def make_directory(rig, name=None):
    directory = rig.host / SOFT_HOME / "containers" / (name or f"{uuid.uuid4()}_main")
    directory.mkdir(parents=True)
    return directory


def after_the_last_list(rig, action):
    """Act when the pass that would destroy a new leak has listed the pods. Returns an event that is set then."""
    done = threading.Event()

    def act():
        action()
        done.set()

    rig.api.faults += [Fault(CONSISTENT_LIST), Fault(CONSISTENT_LIST, after=act)]
    return done


def start_behind_the_plugins_back(rig, name, ask):
    """The pod has an assignment and a process, but the checkpoint has no reply for it."""
    rig.kubelet.start_containers(rig.assign(name, ask, lock=False))


# --- vNPUs ---


def test_only_the_unambiguous_leak_is_destroyed(rig):
    rig.start_with_metrics(EVERY_SECOND)
    rig.run_pod("downloading", rig.ask(0, template=SMALL))
    rig.run_pod("one-of-two", rig.ask(1, template=SMALL))
    kept = {rig.driver.create_vnpu(0, SMALL), rig.driver.create_vnpu(1, SMALL), leak(rig, 1)}
    kept |= {leak(rig, 2, used=used) for used in (1, 0xFFFFFFFF)}
    leaked = leak(rig, 0, LARGE)
    assert f"vNPU {leaked} ({LARGE}) on chip 0" in until(lambda: rig.events("VNPUReclaimed"))[0]
    assert stays(lambda: rig.driver.vnpus() == kept, 2)
    assert rig.driver.changes() == [f"destroy {leaked}"]
    assert rig.scrape("ascend_device_plugin_vnpus_reclaimed_total") == [1]


def test_vnpu_whose_id_would_destroy_all_on_its_chip_is_kept(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("downloading", rig.ask(0, template=SMALL))
    kept = {rig.driver.create_vnpu(0, SMALL), leak(rig, 0, LARGE, vnpu_id=EVERY_VNPU)}
    assert outlast_a_leak(rig, kept)


def test_filtered_chip_keeps_its_leak_until_the_filter_goes(rig):
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 7, used=1)
    rig.configure_node(filterDevices={"index": [7]})
    until(lambda: not rig.offer(7)[2])
    set_idle(rig, vnpu)
    assert outlast_a_leak(rig, {vnpu})
    rig.configure_node()
    wait_until_destroyed(rig, vnpu)


@pytest.mark.parametrize(("template", "used"), [(LARGE, 0), (SMALL, 1)], ids=["another-template", "in-use"])
def test_vnpu_is_read_again_just_before_it_is_destroyed(rig, template, used):
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    changed = after_the_last_list(rig, lambda: rig.driver.create_vnpu(0, template, used, vnpu))
    set_idle(rig, vnpu)
    until(changed.is_set)
    assert outlast_a_leak(rig, {vnpu})
    assert f"destroy {vnpu}" not in rig.driver.changes()


def test_pod_that_starts_after_the_pods_were_listed_keeps_the_vnpu_whose_id_it_took(rig):
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    ask = rig.ask(0, template=SMALL)
    started = after_the_last_list(rig, lambda: start_behind_the_plugins_back(rig, "job", ask))
    set_idle(rig, vnpu)
    until(started.is_set)
    assert outlast_a_leak(rig, {vnpu})


def test_failed_list_starts_the_passes_again(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    rig.api.requests.clear()
    rig.api.faults += [Fault(CONSISTENT_LIST), Fault(CONSISTENT_LIST, status=400)]
    set_idle(rig, vnpu)
    wait_until_destroyed(rig, vnpu)
    assert count_lists(rig) >= 1 + 1 + 2
    daemon.wait_for_log("WARNING .*400")


def test_container_whose_status_is_stale_keeps_its_vnpu_and_a_surplus_names_the_pod(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    rig.run_pod("crashing", rig.ask(0, template=SMALL))
    status = {"name": "c0", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    rig.set_status(rig.pod("crashing"), containerStatuses=[status])
    kept = {rig.driver.create_vnpu(0, SMALL)}
    assert outlast_a_leak(rig, kept)
    assert "default/crashing" not in "".join(re.findall("WARNING .*", daemon.log()))
    kept.add(rig.driver.create_vnpu(0, SMALL))
    daemon.wait_for_log("WARNING .*kept.*default/crashing")
    assert rig.driver.vnpus() == kept


def test_static_pod_without_an_npu_holds_up_no_clean_up(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.kubelet.start_containers({"metadata": {"uid": uuid.uuid4().hex}})
    leak(rig, 0)
    assert until(lambda: rig.events("VNPUReclaimed"))


def test_ephemeral_container_protects_its_template(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("debugged", rig.ask(0))
    env = [{"name": "ASCEND_VISIBLE_DEVICES", "value": "1"}, {"name": "ASCEND_VNPU_SPECS", "value": SMALL}]
    status = {"ephemeralContainerStatuses": [{"name": "debugger", "state": {"running": {}}}]}
    rig.update_pod("debugged", {"spec": {"ephemeralContainers": [{"name": "debugger", "env": env}]}, "status": status})
    vnpu = leak(rig, 1)
    assert stays(lambda: rig.driver.vnpus() == {vnpu}, THREE_PASSES_SECONDS)
    rig.delete_pod("debugged")
    wait_until_destroyed(rig, vnpu)


def test_assignment_with_a_chip_id_of_go_1_0_protects_its_template_on_every_chip(rig):
    rig.start_plugin(EVERY_SECOND)
    migrated = rig.assign("migrated", Ask(["Ascend910B3-3"], SMALL), lock=False)
    rig.set_status(migrated, phase="Running", containerStatuses=[{"name": "c0", "state": {"running": {}}}])
    assert outlast_a_leak(rig, {leak(rig, 3), leak(rig, 4)})


def test_pods_that_an_earlier_plugin_served_wrongly_keep_their_vnpus(rig):
    rig.start_plugin(EVERY_SECOND)
    on_unrecorded_chip = leak(rig, 3, LARGE, used=1)
    swapped = rig.assign("swapped", rig.ask(0, template=SMALL), lock=False)
    rig.kubelet.record(swapped, "c0", rig.kubelet.healthy()[:1], pb.ContainerAllocateResponse(envs=sliced(1, LARGE)))
    unrecorded = rig.assign("unrecorded", rig.ask(2, template=SMALL), rig.ask(3, template=LARGE), lock=False)
    statuses = [{"name": "c1", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]
    rig.set_status(unrecorded, containerStatuses=statuses)
    set_idle(rig, on_unrecorded_chip, LARGE)
    assert outlast_a_leak(rig, {rig.driver.create_vnpu(1, LARGE), on_unrecorded_chip})


@pytest.mark.slow
def test_hundreds_of_finished_pods_are_never_listed_and_hide_no_owner(rig):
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
    leaked = leak(rig, 0, LARGE)
    until(lambda: leaked not in rig.driver.vnpus(), 90, every=0.5)  # a busy loop would slow the stand-in's threads
    assert rig.driver.vnpus() == {owned}
    until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", pod="whole"), every=0.5)
    assert daemon.footprint()["peak_mib"] < 150
    assert all("status.phase" in request for request in rig.api.requests if request.startswith(LIST))


# --- Which pods still run ---


@pytest.mark.parametrize("ending", ["force-deleted", "evicted"])
def test_pod_that_still_runs_keeps_its_vnpu_and_directory_whatever_the_api_server_says(rig, ending):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    old = rig.pod("job")
    directory = make_directory(rig, f"{old['metadata']['uid']}_c0")
    vnpu = rig.driver.create_vnpu(0, SMALL)
    wait_for_listings(rig)
    rig.kubelet.remove_pod(old, still_running=True)
    if ending == "evicted":
        rig.set_status(old, phase="Failed")
    else:
        rig.api.delete_pod("job")
    rig.run_pod("other" if ending == "evicted" else "job", rig.ask(1))  # now the checkpoint has forgotten the old pod
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and directory.exists(), THREE_PASSES_SECONDS)
    rig.kubelet.stop_containers(old)
    until(lambda: not rig.driver.vnpus() and not directory.exists())


def test_empty_cgroup_of_a_deleted_pod_holds_up_no_clean_up(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    pod = rig.pod("job")
    vnpu = rig.driver.create_vnpu(0, SMALL)
    wait_for_listings(rig)
    rig.kubelet.remove_pod(pod, still_running=True)
    rig.api.delete_pod("job")
    (rig.kubelet.cgroups / f"pod{pod['metadata']['uid']}/sandbox/cgroup.procs").write_text("")
    assert f"vNPU {vnpu}" in until(lambda: rig.events("VNPUReclaimed"))[0]


@pytest.mark.parametrize(
    "cgroup",
    [
        "host/sys/fs/cgroup/kubepods.slice/kubepods-pod{underscores}.slice/crio-0a1b.scope/container",
        "sys/fs/cgroup/system.slice/containerd.service/kubepods-besteffort-pod{underscores}.slice:cri-containerd:0a1b",
    ],
    ids=["v2-systemd-in-a-pod", "two-drivers"],
)
def test_pod_runs_while_a_process_is_at_or_under_its_cgroup(rig, cgroup):
    shutil.rmtree(rig.host / "sys/fs/cgroup")
    uid = str(uuid.uuid4())
    container = rig.host / cgroup.format(dashes=uid, underscores=uid.replace("-", "_"))
    container.mkdir(parents=True)
    (container.parent / "cgroup.procs").write_text("")
    (container / "cgroup.procs").write_text("4321\n")
    directory = make_directory(rig, f"{uid}_c0")
    abandoned = make_directory(rig)
    rig.start_plugin(EVERY_SECOND)
    until(lambda: not abandoned.exists())
    assert stays(directory.exists, 0.5)
    (container / "cgroup.procs").write_text("")
    until(lambda: not directory.exists())


def test_pod_runs_under_cgroup_v1_which_hides_the_processes_of_other_pid_namespaces(rig):
    shutil.rmtree(rig.host / "sys/fs/cgroup")
    uid = str(uuid.uuid4())
    for hierarchy in ("memory", "pids"):
        cgroup = rig.host / f"sys/fs/cgroup/{hierarchy}/kubepods/pod{uid}"
        cgroup.mkdir(parents=True)
        (cgroup / "cgroup.procs").write_text("")
    (cgroup / "pids.current").write_text("2\n")
    directory = make_directory(rig, f"{uid}_c0")
    abandoned = make_directory(rig)
    rig.start_plugin(EVERY_SECOND)
    until(lambda: not abandoned.exists())
    assert stays(directory.exists, 0.5)
    (cgroup / "pids.current").write_text("0\n")
    until(lambda: not directory.exists())


def test_nothing_is_cleaned_up_while_the_cgroups_cannot_be_seen(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    rig.run_pod("next", rig.ask(1))  # now the checkpoint has forgotten the pod that leaked
    hidden = (rig.host / "sys/fs/cgroup").rename(rig.directory / "hidden")
    directory = make_directory(rig)
    set_idle(rig, vnpu)
    daemon.wait_for_log("WARNING .*/sys/fs/cgroup")
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and directory.exists(), THREE_PASSES_SECONDS)
    hidden.rename(rig.host / "sys/fs/cgroup")
    until(lambda: not rig.driver.vnpus() and not directory.exists())


# --- A driver call that hangs or fails ---


def hang_in_the_list(rig, vnpu):
    rig.driver.set(0, hang="vnpu")
    wait_for_listings(rig)
    set_idle(rig, vnpu)


def hang_in_the_last_reading(rig, vnpu):
    hanging = after_the_last_list(rig, lambda: rig.driver.set(0, hang="vnpu"))
    set_idle(rig, vnpu)
    until(hanging.is_set)


def hang_in_the_destroy(rig, vnpu):
    rig.driver.set(0, hang="destroy")
    set_idle(rig, vnpu)
    until(lambda: rig.driver.count_calls()["destroy"])


@pytest.mark.slow
@pytest.mark.parametrize("hang", [hang_in_the_list, hang_in_the_last_reading, hang_in_the_destroy])
def test_hang_costs_only_its_own_chip_and_the_log_names_that_chip(rig, hang):
    rig.set_constants(**QUICK_LISTINGS, HANG_SECONDS=3)
    daemon = rig.start_plugin(EVERY_SECOND)
    stuck = leak(rig, 0, used=1)
    hang(rig, stuck)
    directory = make_directory(rig)
    assert outlast_a_leak(rig, {stuck})
    until(lambda: not directory.exists())
    daemon.wait_for_log(r"(WARNING|ERROR) .*chip 0\b")
    assert [rig.offer(physical_id) for physical_id in range(1, 8)] == 7 * [HEALTHY]

    rig.driver.set(0, hang="")
    wait_until_destroyed(rig, stuck)
    assert rig.driver.count_calls()["destroy"] == 2  # a second call for the same ID could hit a new pod's vNPU


def test_pod_that_starts_while_the_last_reading_hangs_keeps_the_vnpu_whose_id_it_took(rig):
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    hang_in_the_last_reading(rig, vnpu)
    wait_for_listings(rig)
    start_behind_the_plugins_back(rig, "job", rig.ask(0, template=SMALL))
    rig.driver.set(0, hang="")
    assert outlast_a_leak(rig, {vnpu})


@pytest.mark.parametrize("failure", ["fail_vnpu", "fail_destroy"])
def test_failed_call_costs_only_its_own_chip_and_is_tried_again(rig, failure):
    daemon = rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    rig.driver.set(0, **{failure: -8010})
    set_idle(rig, vnpu)
    assert outlast_a_leak(rig, {vnpu})
    daemon.wait_for_log(r"WARNING .*chip 0\b.*-8010")
    rig.driver.set(0, **{failure: 0})
    wait_until_destroyed(rig, vnpu)


# --- When clean-up stands still ---


def leak_for_the_next_plugin(rig):
    """Leave an idle leak on chip 0, and no plugin running."""
    daemon = rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    daemon.stop()
    set_idle(rig, vnpu)
    return vnpu


def test_nothing_is_cleaned_up_before_the_nodes_name_is_confirmed(rig):
    vnpu = leak_for_the_next_plugin(rig)
    directory = make_directory(rig)
    daemon = rig.launch_plugin(EVERY_SECOND, "--node_name=misspelt")
    daemon.wait_for_log("misspelt.*knows no node")
    rig.wait_for_registration(2)
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and directory.exists(), THREE_PASSES_SECONDS)


def test_nothing_is_cleaned_up_while_another_plugin_lives(rig):
    old = rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    rig.start_plugin(EVERY_SECOND).wait_for_log("clean-up is paused.*another device plugin")
    assert stays(lambda: len(rig.kubelet.registrations) == 2, 1)  # a pass that began before has ended
    set_idle(rig, vnpu)
    directory = make_directory(rig)
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and directory.exists(), THREE_PASSES_SECONDS + 1)
    old.stop()
    until(lambda: not rig.driver.vnpus() and not directory.exists())


def test_plugin_under_another_common_word_counts_as_another_plugin(rig):
    rig.set_constants(**QUICK_LISTINGS, ABSENCE_SECONDS=0.5)
    vnpu = leak_for_the_next_plugin(rig)
    with listening(rig.kubelet.directory / "Ascend910B.sock"):
        rig.launch_plugin(EVERY_SECOND).wait_for_log("WARNING .*Ascend910B.sock")
        assert stays(lambda: rig.driver.vnpus() == {vnpu}, THREE_PASSES_SECONDS)
    wait_until_destroyed(rig, vnpu)


def filter_the_chip(rig):
    rig.configure_node(filterDevices={"index": [0]})
    until(lambda: len(rig.kubelet.healthy()) == 28)


def break_the_config(rig):
    rig.node_config_file.write_text("nodes: [")
    until(lambda: rig.scrape("ascend_device_plugin_config_valid") == [0])


def start_another_plugin(rig):
    rig.start_plugin("--check_idle_vnpu_interval=0")


@pytest.mark.parametrize("change", [filter_the_chip, break_the_config, start_another_plugin])
def test_change_during_the_last_pass_saves_the_vnpu(rig, change):
    rig.set_constants(**QUICK_LISTINGS, API_SECONDS=60, ALLOCATE_SECONDS=60)
    rig.start_with_metrics(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    answered = threading.Event()
    rig.api.faults += [Fault(CONSISTENT_LIST), Fault(CONSISTENT_LIST, before=lambda: change(rig), after=answered.set)]
    set_idle(rig, vnpu)
    until(answered.is_set, 60)
    assert stays(lambda: rig.driver.vnpus() == {vnpu}, 2)


def test_nothing_is_destroyed_until_a_rejected_edit_is_fixed(rig):
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 7, used=1)
    rig.configure_node(filterDevice={"index": [7]})
    until(lambda: rig.events("ConfigRejected"))
    set_idle(rig, vnpu)
    assert stays(lambda: rig.driver.vnpus() == {vnpu}, THREE_PASSES_SECONDS)
    rig.configure_node()
    wait_until_destroyed(rig, vnpu)


def test_warning_about_the_config_stops_no_clean_up(rig):
    rig.node_config_file.write_text("nodes: [{name: npu-node-a, notes: rack 4}, {name: b, filterDevice: {}}]")
    rig.start_plugin(EVERY_SECOND).wait_for_log("WARNING .*node-config.yaml: line 1")
    leak(rig, 0)
    assert until(lambda: rig.events("VNPUReclaimed"))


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
    rig.start_plugin(*flags)
    vnpu = leak(rig, 0, used=used)
    rig.api.requests.clear()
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
    vnpu = leak(rig, 0, used=1)
    rig.api.requests.clear()
    idle_since = time.monotonic()
    set_idle(rig, vnpu)
    wait_until_destroyed(rig, vnpu)
    assert count_lists(rig) >= passes
    assert time.monotonic() - idle_since >= seconds


def test_without_a_kubelet_the_log_says_so_and_nothing_is_cleaned_up(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    vnpu_id = leak(rig, 0, used=1)
    rig.kubelet.stop()
    daemon.wait_for_log("waiting for the kubelet to create")
    set_idle(rig, vnpu_id)
    assert stays(lambda: vnpu_id in rig.driver.vnpus(), THREE_PASSES_SECONDS)
    rig.kubelet.start()
    wait_until_destroyed(rig, vnpu_id)


def test_clean_up_lists_no_pods_for_a_running_pods_directory_or_under_a_rejected_config(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0))
    rig.node_config_file.write_text("nodes: [")
    daemon.wait_for_log("the last good config stays")
    (rig.host / SOFT_HOME / f"containers/{rig.pod('job')['metadata']['uid']}_c0").mkdir(parents=True)
    rig.driver.create_vnpu(1, SMALL)
    assert stays(lambda: count_lists(rig) == 0, THREE_PASSES_SECONDS)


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
    rig.api.faults.append(Fault(CONSISTENT_LIST, times=FOR_EVER, status=400))
    abandoned = make_directory(rig)
    daemon.wait_for_log("WARNING .*400")
    assert abandoned.exists()
    rig.api.faults.clear()
    until(lambda: not abandoned.exists())
    assert stays(in_use.exists, 0.5)
