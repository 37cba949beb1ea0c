"""No container starts with a reply that was meant for another, and no other container depends on the plugin."""

import re
import shutil
import signal
import uuid

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.checkpoint import GATE_MOUNT
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.rig import NODE
from tests.allocation import LARGE, SMALL, envs_of, mounts_of, sliced, wait_for_outcome, whole
from tests.checking import check, run_check
from tests.gates import (
    BIND_PHASE,
    SEVERAL_REVIEWS_SECONDS,
    STAMP,
    STARTS_BLOCKED,
    allocate_unrecorded,
    expect_held_back,
    is_failed_by_us,
    is_left_alone,
    is_open,
    misdirect,
    review_quickly,
    run_under_earlier_plugin,
    stays_shut,
    take_reply_for_a_decoy,
    wait_for_bind_phase,
)
from tests.helpers import stays

EITHER_MODE = pytest.mark.parametrize("mode", [[], ["--standalone"]], ids=["scheduler", "standalone"])


@pytest.fixture
def rig(rig):
    review_quickly(rig)
    return rig


# --- Opening ---


@EITHER_MODE
def test_kubelet_is_asked_for_no_call_before_a_start(rig, mode):
    rig.start_plugin(*mode)
    assert not rig.kubelet.options.pre_start_required
    assert not rig.kubelet.registrations[0].options.pre_start_required


def test_standalone_reply_has_no_gate(rig):
    rig.start_plugin("--standalone")
    (reply,) = rig.admit(rig.assign("job", rig.ask(0))).values()
    assert GATE_MOUNT not in mounts_of(reply)


def test_gate_is_shut_and_the_pod_untouched_until_the_checkpoint_shows_the_reply(rig):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(1))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    assert re.fullmatch(r"\d+-[0-9a-f]+", gate.name)
    (mount,) = reply.mounts
    assert (mount.container_path, mount.read_only) == (GATE_MOUNT, True)
    assert mount.host_path == f"{rig.kubelet.directory}/ascend-device-plugin/gates/{gate.name}/open"
    assert stays_shut(gate)
    assert rig.api.pod_annotations("job")[BIND_PHASE] == "allocating"
    assert rig.lock()
    rig.kubelet.record(pod, "c0", ids, reply)
    until(lambda: is_open(gate) and not rig.lock())
    wait_for_bind_phase(rig, "job", "success")


@pytest.mark.parametrize("version", ["1.18.8", "1.34.3"])
def test_each_container_has_a_gate_of_its_own_which_opens_without_waiting_for_a_review(make_rig, version):
    rig = make_rig(kubelet_version=version)
    rig.set_constants(GATE_REVIEW_SECONDS=600)
    rig.start_plugin()
    for chip in range(4):
        rig.run_pod(f"job-{chip}", rig.ask(chip, init=True), rig.ask(chip, template=SMALL), rig.ask(chip + 4))
    assert len({entry.find_gate() for entry in rig.kubelet.checkpoint.entries} - {None}) == 12
    assert rig.kubelet.starts_held_back == 0


def test_gate_opens_without_the_api_server(rig):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(1))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    rig.api.stop()
    rig.kubelet.record(pod, "c0", ids, reply)
    assert until(lambda: is_open(gate))


def test_container_restarts_while_the_plugin_is_down(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(1))
    rig.plugin.stop(signal.SIGKILL)
    rig.kubelet.restart()
    assert is_open(rig.kubelet.find_gate(rig.pod("job")))
    rig.kubelet.start_containers(rig.pod("job"), 0)


def test_dead_pods_entry_with_the_same_device_id_holds_no_sound_pod_back(rig):
    rig.start_plugin()
    dead, dead_gate = misdirect(rig, rig.make_pod("dead", rig.ask(1)))
    wait_for_bind_phase(rig, "dead", "failed")
    rig.finish_pod("dead", "Failed")
    ids = rig.kubelet.device_ids(dead)["c0"]
    pod = rig.assign("job", rig.ask(2))
    rig.kubelet.add_pod(pod)
    rig.kubelet.record(pod, "c0", ids, rig.kubelet.allocate(ids))
    rig.start_pod(pod)
    assert dead_gate.is_file()
    assert not is_failed_by_us(rig, "job")


def test_pod_is_refused_while_its_gate_cannot_be_made(rig):
    rig.start_with_metrics()
    shutil.rmtree(rig.kubelet.gates, ignore_errors=True)
    rig.kubelet.gates.parent.mkdir(exist_ok=True)
    rig.kubelet.gates.touch()
    with pytest.raises(AdmissionError, match="gate"):
        rig.admit(rig.assign("refused", rig.ask(1), lock=False))
    wait_for_outcome(rig, "host_error")
    rig.kubelet.gates.unlink()
    assert rig.run_pod("next", rig.ask(1)) == [whole(1)]


# --- Exits and restarts of the plugin ---


def test_exiting_plugin_opens_what_it_can(rig):
    rig.set_constants(GATE_REVIEW_SECONDS=600)
    rig.start_plugin()
    _, wrong_gate = misdirect(rig, rig.make_pod("misled", rig.ask(2)), has_sandbox=True)
    pod = rig.assign("job", rig.ask(1))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    rig.plugin.popen.send_signal(signal.SIGSTOP)
    rig.kubelet.record(pod, "c0", ids, reply)
    rig.plugin.popen.send_signal(signal.SIGTERM)
    assert rig.plugin.stop(signal.SIGCONT) == 0
    assert is_open(gate)
    assert wrong_gate.is_file()


@EITHER_MODE
def test_next_plugin_opens_what_a_killed_one_left(rig, mode):
    rig.start_plugin()
    _, wrong_gate = misdirect(rig, rig.make_pod("misled", rig.ask(2)), has_sandbox=True)
    pod = rig.assign("job", rig.ask(1))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    rig.plugin.stop(signal.SIGKILL)
    rig.kubelet.record(pod, "c0", ids, reply)
    expect_held_back(rig, pod)
    rig.launch_plugin(*mode)
    until(lambda: is_open(gate))
    assert stays_shut(wrong_gate)
    assert not is_failed_by_us(rig, "job")


# --- Another's reply ---


@pytest.mark.parametrize("version", ["1.18.8", "1.34.3"])
def test_container_with_anothers_reply_never_starts_and_its_pod_is_failed(make_rig, version):
    """Without pod-resources, the pod with the earlier bind time is taken for the one that asks."""
    rig = make_rig(pod_resources=False, kubelet_version=version)
    review_quickly(rig)
    rig.start_with_metrics()
    assert rig.scrape(STARTS_BLOCKED) == [0]
    asking = rig.assign("asking", rig.ask(1, template=SMALL), lock=False)
    rig.assign("other", rig.ask(2, template=LARGE), lock=False)
    rig.update_pod("other", {"metadata": {"annotations": {"hami.io/bind-time": "999999999"}}})
    assert envs_of(rig.kubelet.admit(asking)) == [sliced(2, LARGE)]
    expect_held_back(rig, asking)
    until(lambda: is_failed_by_us(rig, "asking"))
    assert until(lambda: rig.api.pod_events("StartBlocked", "asking"))[0]["type"] == "Warning"
    wait_for_bind_phase(rig, "asking", "failed")
    until(lambda: rig.scrape(STARTS_BLOCKED) == [1])
    assert stays(lambda: rig.scrape(STARTS_BLOCKED) == [1], 2)

    assert rig.api.pod_annotations("other")[BIND_PHASE] == "allocating"
    assert envs_of(rig.admit(rig.pod("other"))) == [sliced(2, LARGE)]
    assert not is_failed_by_us(rig, "other")
    assert rig.kubelet.find_gate(asking).is_file()  # the two replies have one stamp


def test_reply_for_another_container_of_the_same_pod_stays_shut(rig):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(1), rig.ask(2))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    rig.kubelet.record(pod, "c1", ids, reply)
    assert "c1" in until(lambda: rig.api.pod_events("StartBlocked", "job"))[0]["message"]
    assert gate.is_file()


def test_trial_names_a_container_whose_gate_stays_shut(rig):
    rig.start_plugin()
    misdirect(rig, rig.make_pod("misled", rig.ask(1)), has_sandbox=True)
    check(rig.launch_plugin("--trial"), 0, "default/misled/c0: differs; ")


@pytest.mark.parametrize("cgroup", ["absent", "empty"])
def test_misled_pod_without_a_process_is_failed_and_its_lock_released(rig, cgroup):
    rig.start_plugin()
    pod, gate = misdirect(rig, rig.make_pod("misled", rig.ask(1)), has_sandbox=cgroup == "empty")
    rig.kubelet.empty_cgroup(pod)
    until(lambda: is_failed_by_us(rig, "misled") and not rig.lock())
    assert gate.is_file()


@pytest.mark.parametrize(
    ("field", "state"), [("state", "waiting"), ("state", "terminated"), ("lastState", "terminated")]
)
@pytest.mark.parametrize("kind", ["containerStatuses", "initContainerStatuses"])
def test_misled_pod_with_a_process_is_failed_once_its_status_quotes_the_gate(rig, kind, field, state):
    rig.start_plugin()
    manifest = rig.make_pod("misled", rig.ask(1, init=kind == "initContainerStatuses"), rig.ask())
    pod, gate = misdirect(rig, manifest, has_sandbox=True)
    status = {"name": "c0", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    rig.set_status(pod, **{kind: [status]})
    assert is_left_alone(rig, "misled")
    error = f"error while creating mount source path '{gate}/open': mkdir {gate}: not a directory"
    rig.set_status(pod, **{kind: [{**status, field: {state: {"message": error}}}]})
    until(lambda: is_failed_by_us(rig, "misled"))


def test_running_container_is_not_failed_for_an_old_error_or_for_another_gate(rig):
    rig.start_plugin()
    pod, gate = misdirect(rig, rig.make_pod("job", rig.ask(1)), has_sandbox=True)
    old_error = {"terminated": {"message": f"stat {gate}/open: not a directory"}}
    other_error = {"waiting": {"message": f"stat {gate.parent}/1-0123abcd/open: not a directory"}}
    for status in ({"state": {"running": {}}, "lastState": old_error}, {"state": other_error}):
        rig.set_status(pod, phase="Running", containerStatuses=[{"name": "c0", **status}])
        assert is_left_alone(rig, "job")


def test_misled_pod_is_failed_after_an_outage_of_the_api_server(rig):
    rig.start_with_metrics()
    pod, gate = misdirect(rig, rig.make_pod("misled", rig.ask(1)), has_sandbox=True)
    rig.api.stop()
    rig.kubelet.stop_containers(pod)
    assert stays_shut(gate)
    rig.api.start()
    until(lambda: is_failed_by_us(rig, "misled"))
    assert until(lambda: rig.scrape(STARTS_BLOCKED) == [1])


def test_namesake_of_a_misled_pod_is_not_failed(rig):
    rig.start_plugin()
    pod, gate = misdirect(rig, rig.make_pod("job", rig.ask(1)), has_sandbox=True)
    rig.api.delete_pod("job")
    rig.assign("job", rig.ask(3), lock=False)
    rig.kubelet.stop_containers(pod)
    assert stays_shut(gate)
    assert stays(lambda: not is_failed_by_us(rig, "job"), SEVERAL_REVIEWS_SECONDS)
    assert rig.api.pod_events("StartBlocked", "job") == []


@pytest.mark.parametrize("version", ["1.23.6", "1.34.3"])
def test_pod_runs_on_when_the_checkpoint_is_lost_and_is_failed_only_when_it_cannot_start_again(make_rig, version):
    rig = make_rig(kubelet_version=version)
    review_quickly(rig)
    rig.start_plugin()
    rig.run_pod("job", rig.ask(5, template=LARGE))
    rig.kubelet.checkpoint.lose()
    rig.restart_kubelet()
    assert envs_of(rig.kubelet.admit(rig.pod("job"))) == [{}]
    assert rig.run_pod("new", rig.ask(1)) == [whole(1)]
    assert is_left_alone(rig, "job")
    expect_held_back(rig, rig.pod("job"))
    until(lambda: is_failed_by_us(rig, "job"))
    assert not is_failed_by_us(rig, "new")


def test_running_pod_is_not_failed_where_the_cgroups_cannot_be_seen(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(5))
    shutil.rmtree(rig.host / "sys/fs/cgroup")
    rig.kubelet.checkpoint.lose()
    assert envs_of(rig.kubelet.admit(rig.pod("job"))) == [{}]
    assert is_left_alone(rig, "job")


# --- Replies of earlier plugins ---


@pytest.mark.parametrize("stamp", [None, "{uid}/c0"], ids=["no stamp", "right stamp"])
def test_reply_of_an_earlier_plugin_runs_on(rig, stamp):
    rig.start_plugin()
    pod = run_under_earlier_plugin(rig, "old", 1, stamp)
    assert is_left_alone(rig, "old")
    rig.kubelet.stop_containers(pod)  # as in a reboot
    assert is_left_alone(rig, "old")


def test_wrong_stamp_without_a_gate_fails_its_pod_although_it_has_a_process(rig):
    rig.start_plugin().stop()
    run_under_earlier_plugin(rig, "old", 1, f"{uuid.uuid4()}/c0")
    rig.start_plugin()
    assert until(lambda: is_failed_by_us(rig, "old") and rig.api.pod_events("StartBlocked", "old"))


# --- Removing gates ---


def test_open_gate_goes_once_the_checkpoint_lacks_it(rig):
    rig.start_plugin()
    for name in ("stays", "ends"):
        rig.run_pod(name, rig.ask(1, template=SMALL))
    rig.delete_pod("ends")
    rig.run_pod("next", rig.ask(2))
    kept = {rig.kubelet.find_gate(rig.pod(name)) for name in ("stays", "next")}
    until(lambda: rig.kubelet.list_gates() == kept)
    assert all(is_open(gate) for gate in kept)


def test_unrecorded_shut_gate_goes_only_after_a_later_one_is_recorded(rig):
    review_quickly(rig, GATE_PATIENCE_SECONDS=0.1)
    rig.start_plugin()
    rig.run_pod("earlier", rig.ask(1))
    rig.plugin.stop()
    rig.start_plugin()
    _, _, gate = take_reply_for_a_decoy(rig)
    assert stays_shut(gate)
    rig.run_pod("later", rig.ask(2))
    until(lambda: not gate.exists())


def test_unrecorded_shut_gate_is_kept_for_a_while_even_after_a_later_one(rig):
    rig.start_plugin()
    _, _, gate = take_reply_for_a_decoy(rig)
    rig.run_pod("later", rig.ask(2))
    assert stays_shut(gate)


def test_recorded_shut_gate_is_kept_until_the_kubelet_forgets_its_pod(rig):
    review_quickly(rig, GATE_PATIENCE_SECONDS=0.1)
    rig.start_plugin()
    pod, gate = misdirect(rig, rig.make_pod("misled", rig.ask(1)))
    wait_for_bind_phase(rig, "misled", "failed")
    rig.run_pod("later", rig.ask(2))
    rig.api.delete_pod("misled")
    assert stays_shut(gate)
    rig.kubelet.remove_pod(pod)
    rig.run_pod("last", rig.ask(3))
    until(lambda: not gate.exists())


@pytest.mark.parametrize("content", [None, '{"Data": {"PodDeviceEntries": null}}', '{"Data": {"Pod'])
def test_shut_gate_outlasts_a_checkpoint_that_is_absent_empty_or_broken(rig, monkeypatch, content):
    review_quickly(rig, GATE_PATIENCE_SECONDS=0.1)
    rig.start_plugin()
    _, gate = misdirect(rig, rig.make_pod("misled", rig.ask(1)), has_sandbox=True)
    rig.run_pod("later", rig.ask(2))
    monkeypatch.setattr(rig.kubelet.checkpoint, "write", lambda: None)
    rig.kubelet.checkpoint.path.unlink()
    if content:
        rig.kubelet.checkpoint.path.write_text(content)
    assert stays_shut(gate)


# --- The host's path ---


def run_in_a_pod(rig):
    """Returns the UID of the plugin's own pod, which the API server does not have yet."""
    uid = str(uuid.uuid4())
    mounts = rig.directory / "mountinfo"
    mounts.write_text(f"812 790 8:1 /var/lib/kubelet/pods/{uid}/etc-hosts /etc/hosts rw,relatime - ext4 /dev/sda1 rw\n")
    rig.environment.update(KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=str(rig.api.port))
    review_quickly(rig, OWN_MOUNTS_FILE=repr(str(mounts)))
    return uid


def create_plugin_pod(rig, uid, mount_path, source):
    mounts = [{"name": "logs", "mountPath": "/var/log"}, {"name": "plugins", "mountPath": str(mount_path)}]
    spec = {
        "nodeName": NODE,
        "containers": [{"name": "device-plugin", "volumeMounts": mounts}],
        "volumes": [{"name": "logs", "hostPath": {"path": "/var/log"}}, {"name": "plugins", **source}],
    }
    metadata = {"name": f"plugin-{uid[:8]}", "namespace": "kube-system", "uid": uid}
    rig.api.create_pod({"metadata": metadata, "spec": spec, "status": {"phase": "Running"}})


@pytest.mark.parametrize("mounted", ["device-plugins", ""], ids=["the directory", "its parent"])
def test_mount_names_the_path_that_the_plugins_own_pod_has_from_the_host(rig, mounted):
    seen = rig.kubelet.directory.parent
    on_host = rig.directory / "opt-rke"
    on_host.symlink_to(seen)
    create_plugin_pod(rig, str(uuid.UUID(int=0)), seen / mounted, {"hostPath": {"path": "/another/plugins"}})
    create_plugin_pod(rig, run_in_a_pod(rig), seen / mounted, {"hostPath": {"path": str(on_host / mounted)}})
    rig.start_plugin()
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]
    assert rig.kubelet.find_gate(rig.pod("job")).parent == on_host / "device-plugins/ascend-device-plugin/gates"
    _, gate = misdirect(rig, rig.make_pod("misled", rig.ask(2)))
    until(lambda: is_failed_by_us(rig, "misled"))
    assert gate.is_file()


@pytest.mark.parametrize("source", [None, {"persistentVolumeClaim": {"claimName": "plugins"}}], ids=["no pod", "claim"])
def test_pods_are_refused_while_the_hosts_path_is_unknown(rig, source):
    uid = run_in_a_pod(rig)
    if source:
        create_plugin_pod(rig, uid, rig.kubelet.directory, source)
    rig.start_with_metrics()
    with pytest.raises(AdmissionError, match="host"):
        rig.admit(rig.assign("job", rig.ask(1)))
    wait_for_outcome(rig, "host_error")


def test_plugins_pod_that_mounts_its_own_hosts_file_is_found_by_its_termination_log(rig):
    uid = run_in_a_pod(rig)
    mount = f"812 790 8:1 /var/lib/kubelet/pods/{uid}/containers/device-plugin/1a2b /dev/termination-log rw - ext4 x rw"
    (rig.directory / "mountinfo").write_text(f"{mount}\n")
    create_plugin_pod(rig, uid, rig.kubelet.directory, {"hostPath": {"path": "/opt/rke/device-plugins"}})
    rig.start_plugin()
    (reply,) = rig.kubelet.admit(rig.assign("job", rig.ask(1))).values()
    assert reply.mounts[0].host_path.startswith("/opt/rke/device-plugins/")


def test_plugin_in_a_pod_that_it_cannot_identify_guesses_no_path(rig):
    uid = run_in_a_pod(rig)
    (rig.directory / "mountinfo").write_text("812 790 8:1 /etc/hosts /etc/hosts rw - ext4 /dev/sda1 rw\n")
    create_plugin_pod(rig, uid, rig.kubelet.directory, {"hostPath": {"path": "/opt/rke/device-plugins"}})
    rig.start_plugin()
    with pytest.raises(AdmissionError, match="hostPath"):
        rig.kubelet.admit(rig.assign("job", rig.ask(1)))


def test_plugin_that_cannot_tell_the_hosts_path_does_not_take_over(rig):
    rig.start_plugin()
    run_in_a_pod(rig)
    rig.launch_plugin().wait_for_log("another plugin serves .*hostPath")
    assert len(rig.kubelet.registrations) == 1
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]


def test_running_pod_is_not_failed_for_the_message_of_an_init_container_that_succeeded(rig):
    review_quickly(rig)
    rig.start_plugin().stop()
    pod = rig.assign("job", rig.ask(1, init=True), rig.ask(), lock=False)
    rig.kubelet.make_sandbox(pod)
    rig.kubelet.record(pod, "c0", ["x-0"], pb.ContainerAllocateResponse(annotations={STAMP: "nobody"}))
    done = {"name": "c0", "state": {"terminated": {"exitCode": 0, "message": "model converted"}}}
    running = {"name": "c1", "state": {"running": {}}}
    rig.set_status(pod, phase="Running", initContainerStatuses=[done], containerStatuses=[running])
    rig.start_plugin()
    assert is_left_alone(rig, "job")


def test_plugin_that_exits_waits_for_the_kubelet_to_record_its_last_reply(rig):
    rig.set_constants(BRIEF_SECONDS=600)
    daemon = rig.start_plugin()
    pod = rig.assign("job", rig.ask(1))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    daemon.popen.terminate()
    until(lambda: not rig.list_plugin_sockets())
    assert stays(lambda: daemon.popen.poll() is None, 0.5)
    rig.kubelet.record(pod, "c0", ids, reply)
    assert daemon.wait() == 0
    assert (is_open(gate), rig.lock()) == (True, None)


def test_check_names_a_pod_that_waits_at_its_gate(rig):
    rig.start_plugin()
    misdirect(rig, rig.make_pod("misled", rig.ask(1)), has_sandbox=True)
    run_check(rig, 0, "warn pods: .*default/misled")
