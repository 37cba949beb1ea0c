"""No container starts with another's slice or on another's whole chip, and no running pod depends on the plugin."""

import re
import threading
import time
from contextlib import closing
from functools import partial

import pytest
import yaml

from testbed.cluster import etcd
from testbed.cluster.cluster import CHECKPOINT, NODE, NODE_PATH, PATIENCE_SECONDS, PLUGIN_USER, PODS_PATH, paused
from testbed.cluster.webhook import Webhook, allow, deny
from testbed.standins.driver import PROJECT
from testbed.standins.process import until
from testbed.standins.scheduler import format_time
from tests.e2e.conftest import (
    LARGE,
    SMALL,
    WORD,
    assert_right,
    assert_runs_right,
    count_registrations,
    crash_container,
    has_restarted,
    identify,
    read_waiting_reason,
    reboot,
    restart_kubelet_with_plugin_first,
    run_check,
    run_to_completion,
    scheduled_earlier,
    wait_for_admission_to_begin,
)
from tests.e2e.daemonsets import read_plugin_logs, roll_out_and_run_a_pod, wait_for_no_plugin
from tests.e2e.gates import (
    GATES,
    assert_is_failed_by_the_plugin,
    assert_right_or_never_started,
    assert_waits_at_its_gate,
    find_gate,
    has_met_a_shut_gate,
    list_started_containers,
)
from tests.helpers import stays

NO_POD_RESOURCES = "--pod_resources_socket=/run/missing/kubelet.sock"
STARTS_BLOCKED = "ascend_device_plugin_starts_blocked_total"
BIND_PHASE = "hami.io/bind-phase"
POLICY = "frozen by the site's policy"
SEVERAL_REVIEWS_SECONDS = 5


def assert_static_pod_does_not_start(cluster, file_name):
    """Returns the refusals. Use each name once: the UID comes from the file, and the kubelet admits no UID twice."""
    name = cluster.create_static_pod(cluster.make_pod(file_name, cluster.ask(0), assigned=False))
    return assert_is_refused_or_waits(cluster, name)


def assert_is_refused_or_waits(cluster, name):
    list_refusals = partial(cluster.events, "UnexpectedAdmissionError", about=name)

    def is_decided():
        return list_refusals() or has_met_a_shut_gate(cluster, name) or list_started_containers(cluster, name)

    until(is_decided, PATIENCE_SECONDS, every=0.2)
    assert not list_started_containers(cluster, name), cluster.read_env(name)
    return list_refusals()


def queue_with_bind_times_reversed(cluster, pods):
    """The kubelet asks about the first pod while the last one looks the oldest."""
    with paused(cluster.plugin):
        for position, (name, asks) in enumerate(pods.items()):
            cluster.create_pod(scheduled_earlier(cluster.make_pod(name, *asks), seconds=10 * position))
            wait_for_admission_to_begin(cluster, next(iter(pods)))


# --- Sound pods ---


@pytest.mark.docker
def test_crashed_container_restarts_while_the_plugin_is_down(cluster):
    ask = cluster.ask(0, template=SMALL)
    cluster.start_plugin()
    pod = cluster.make_pod("job", ask)
    pod["spec"]["containers"][0]["securityContext"] = {"readOnlyRootFilesystem": True, "runAsUser": 1000}
    cluster.create_pod(pod)
    assert_right(cluster, "job", ask)
    cluster.plugin.stop()
    crash_container(cluster, "job", "c0")
    assert_right(cluster, "job", ask)


@pytest.mark.old_kubelets
def test_container_with_a_limit_of_zero_starts(cluster):
    cluster.start_plugin()
    pods = {"alone": [cluster.ask()], "beside": [cluster.ask(0), cluster.ask()]}
    for name, asks in pods.items():
        pod = cluster.make_pod(name, *asks)
        pod["spec"]["containers"][-1]["resources"] = {"limits": {f"huawei.com/{WORD}": "0"}}
        cluster.create_pod(pod)
        assert_right(cluster, name, *asks)  # 1.18 can crash if such a container starts while another pod is admitted


@pytest.mark.parametrize("change", ["resource renamed", "standalone mode"])
def test_crashed_container_restarts_under_a_plugin_that_serves_another_resource(cluster, tmp_path, change):
    ask = cluster.ask(0, template=SMALL)
    cluster.start_plugin()
    assert_runs_right(cluster, "job", ask)
    cluster.plugin.stop()
    renamed = tmp_path / "config.yaml"
    renamed.write_text((PROJECT / "config.yaml").read_text().replace(WORD, "Renamed"))
    successor = cluster.launch_plugin("--standalone" if change == "standalone mode" else f"--config_file={renamed}")
    until(lambda: count_registrations(successor) or cluster.events("PluginConflict"), PATIENCE_SECONDS, every=0.2)
    crash_container(cluster, "job", "c0")
    assert_right(cluster, "job", ask)


def test_gate_of_an_ended_pod_is_removed_and_that_of_a_running_pod_stays(cluster):
    cluster.start_plugin()
    assert_runs_right(cluster, "ended", cluster.ask(0))
    cluster.delete_pod("ended")
    assert_runs_right(cluster, "running", cluster.ask(1))  # with it, the kubelet forgets the other pod
    until(lambda: list(GATES.iterdir()) == [find_gate(cluster, "running")], every=0.2)
    assert (find_gate(cluster, "running") / "open").exists()


# --- A wrong guess ---


@pytest.mark.docker
@pytest.mark.old_kubelets
def test_pods_that_were_taken_for_another_never_start_and_are_failed(cluster):
    cluster.start_plugin(NO_POD_RESOURCES)
    pods = {f"pod-{n}": [cluster.ask(n, template=SMALL), cluster.ask(n + 4, template=LARGE)] for n in range(4)}
    queue_with_bind_times_reversed(cluster, pods)
    for name, asks in pods.items():
        assert_right_or_never_started(cluster, name, *asks)
    failed = [name for name in pods if cluster.phase(name) == "Failed"]
    assert "pod-0" in failed
    for name in failed:
        assert_is_failed_by_the_plugin(cluster, name)
    assert len(failed) <= sum(cluster.scrape(STARTS_BLOCKED)) <= 2 * len(failed)  # once for each reply
    assert_runs_right(cluster, "sound", cluster.ask(0, template=LARGE))


@pytest.mark.docker
def test_container_waits_through_a_restart_of_the_plugin_until_its_pod_can_be_failed(cluster):
    def refuse_deadlines(request):
        if request["userInfo"]["username"] == PLUGIN_USER and "activeDeadlineSeconds" in request["object"]["spec"]:
            return deny(403, f"deadlines are {POLICY}")
        return allow()

    cluster.start_plugin(NO_POD_RESOURCES)
    pods = {"held": [cluster.ask(0, template=SMALL)], "other": [cluster.ask(1, template=LARGE)]}
    with closing(Webhook(cluster, "UPDATE", "pods", refuse_deadlines)):
        queue_with_bind_times_reversed(cluster, pods)
        assert_right(cluster, "other", *pods["other"])
        assert_waits_at_its_gate(cluster, "held")

        cluster.plugin.stop()
        cluster.start_plugin().wait_for_log(POLICY)
        assert re.search("^warn pods: .*default/held", run_check(cluster), re.MULTILINE)
        assert find_gate(cluster, "held").is_file()
    assert_is_failed_by_the_plugin(cluster, "held")
    assert not list_started_containers(cluster, "held")


def test_blocked_pod_is_failed_although_a_webhook_refuses_its_bind_phase(cluster):
    def refuse_bind_phases(request):
        old, new = (request[key]["metadata"]["annotations"][BIND_PHASE] for key in ("oldObject", "object"))
        return allow() if new == old else deny(403, f"the bind phase is {POLICY}")

    cluster.start_plugin(NO_POD_RESOURCES)
    with closing(Webhook(cluster, "UPDATE", "pods", refuse_bind_phases)):
        queue_with_bind_times_reversed(cluster, {"held": [cluster.ask(0)], "other": [cluster.ask(1)]})
        assert_is_failed_by_the_plugin(cluster, "held")


@pytest.mark.old_kubelets
def test_pod_without_annotations_that_was_taken_for_another_is_failed(cluster):
    with paused(cluster.start_plugin(NO_POD_RESOURCES)):
        stray = cluster.assign("stray", cluster.ask(0), lock=False, assigned=False)
        wait_for_admission_to_begin(cluster, "stray")
        cluster.assign("other", cluster.ask(1), lock=False)
    assert "annotations" not in stray["metadata"]
    assert_right(cluster, "other", cluster.ask(1))
    assert_is_failed_by_the_plugin(cluster, "stray")
    assert not list_started_containers(cluster, "stray")
    assert "annotations" not in cluster.pod("stray")["metadata"]


@pytest.mark.old_kubelets
def test_blocked_static_pod_does_not_start_after_a_reboot_while_the_plugin_is_late(cluster):
    plugin = cluster.start_plugin(NO_POD_RESOURCES)
    with paused(plugin):
        name = cluster.create_static_pod(cluster.make_pod("blocked", cluster.ask(0), assigned=False))
        wait_for_admission_to_begin(cluster, name)
        cluster.assign("other", cluster.ask(1), lock=False)
    assert_right(cluster, "other", cluster.ask(1))
    assert_waits_at_its_gate(cluster, name)

    reboot(cluster, plugin)
    cluster.api("DELETE", "/api/v1/namespaces/default/events")
    cluster.start("kubelet")
    assert_is_refused_or_waits(cluster, name)  # from 1.29, the kubelet refuses every NPU pod while it has no plugin


@pytest.fixture
def plugin_pod_with_another_kubelet_root(cluster, images):
    """It sees device-plugins under /kubelet. It has no pod-resources socket there, so it must guess."""
    objects = yaml.safe_load_all((PROJECT / "daemonset.yaml").read_text())
    (daemonset,) = [item for item in objects if item["kind"] == "DaemonSet"]
    (container,) = daemonset["spec"]["template"]["spec"]["containers"]
    (mount,) = [mount for mount in container["volumeMounts"] if mount["mountPath"].endswith("/device-plugins")]
    mount["mountPath"] = "/kubelet/device-plugins"
    container["args"].append("--kubelet_root=/kubelet")
    container["env"].append({"name": "SIMULATED_DCMI", "value": f"{mount['mountPath']}/{cluster.driver.state.name}"})
    config_map = PROJECT / "examples/volcano-configmap.yaml"
    cluster.kubectl("apply", "-f", config_map, "-f", "-", stdin=yaml.safe_dump(daemonset))
    cluster.kubectl("label", "node", NODE, "ascend=on")
    yield
    print(read_plugin_logs(cluster))
    cluster.kubectl("label", "node", NODE, "ascend-")
    cluster.kubectl("delete", "-f", config_map, "-f", "-", stdin=yaml.safe_dump(daemonset))
    wait_for_no_plugin(cluster)


@pytest.mark.usefixtures("plugin_pod_with_another_kubelet_root")
def test_gate_has_the_hosts_path_when_the_plugins_pod_sees_another(cluster):
    roll_out_and_run_a_pod(cluster, 0)
    assert find_gate(cluster, "on-0").parent == GATES
    with paused(cluster.processes["kubelet"]):
        cluster.assign("held", cluster.ask(1), lock=False)
        cluster.create_pod(scheduled_earlier(cluster.make_pod("other", cluster.ask(2))))
    assert_right(cluster, "other", cluster.ask(2))
    assert_is_failed_by_the_plugin(cluster, "held")
    assert not list_started_containers(cluster, "held")


@pytest.mark.old_kubelets
def test_no_pod_runs_with_the_slice_of_one_that_was_served_and_then_rejected(cluster):
    delayed = threading.Event()

    def delay_rejection(request):
        if request["name"] == "rejected" and not delayed.is_set():
            delayed.set()
            time.sleep(12)  # longer than the plugin waits for it
        return allow()

    if cluster.version >= (1, 34):
        pytest.skip("from 1.34 the kubelet does not list rejected pods")
    cluster.start_plugin()
    rejected = cluster.make_pod("rejected", cluster.ask(0, template=SMALL))
    rejected["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "10000"}
    asks = {}

    def assign_next():
        name = f"next-{len(asks)}"
        asks[name] = cluster.ask(1 + len(asks) % 7, template=LARGE)
        cluster.assign(name, asks[name], lock=False)
        return name

    def is_decided(name):
        """For a moment the kubelet still counts the rejected pod's CPUs, and rejects others too."""
        return list_started_containers(cluster, name) or cluster.events("OutOfcpu", about=name)

    with closing(Webhook(cluster, "UPDATE", "pods/status", delay_rejection)):
        rejected_uid = cluster.create_pod(rejected)["metadata"]["uid"]
        assert delayed.wait(PATIENCE_SECONDS)
        while rejected_uid in CHECKPOINT.read_text():  # once a later admission has dropped it, it looks unserved
            until(partial(is_decided, assign_next()), PATIENCE_SECONDS, every=0.1)
        assign_next()
        for name, ask in asks.items():
            assert_right_or_never_started(cluster, name, ask)
        assert cluster.wait_for_pod("rejected")["reason"] == "OutOfcpu"
    assert_runs_right(cluster, "sound", cluster.ask(0))  # the rejected pod holds nothing


# --- Two pods on one chip ---


@pytest.mark.docker
def test_pods_wait_for_a_chip_that_either_side_has_whole_until_its_holder_is_deleted(cluster):
    """Volcano assigns such chips, since it counts only a pod's first NPU container."""
    cluster.start_plugin()
    ask = cluster.ask
    assert_runs_right(cluster, "holder", ask(0), ask(1), ask(2), ask(3, template=SMALL))
    before = identify(cluster, "holder")
    newcomers = {"whole-on-whole": ask(1), "slice-on-whole": ask(2, template=SMALL), "whole-on-slice": ask(3)}
    for name, assigned in newcomers.items():
        cluster.assign(name, assigned)  # each waits for the lock of the one before
    assert_runs_right(cluster, "elsewhere", ask(4))
    for name in newcomers:
        assert_waits_at_its_gate(cluster, name)
        assert "default/holder" in until(partial(cluster.events, "ChipInUse", about=name), every=0.2)[0]
    assert identify(cluster, "holder") == before

    cluster.delete_pod("holder")
    for name, assigned in newcomers.items():
        until(partial(list_started_containers, cluster, name), PATIENCE_SECONDS, every=0.2)
        assert_right(cluster, name, assigned)
    assert not any(cluster.scrape(STARTS_BLOCKED))


@pytest.mark.docker
def test_pods_start_at_once_on_chips_that_schedulers_reuse_on_purpose(cluster):
    cluster.start_plugin()
    assert_runs_right(cluster, "initialized", cluster.ask(0, init=True), cluster.ask(7))
    leaving = cluster.make_pod("leaving", cluster.ask(1))
    leaving["spec"]["terminationGracePeriodSeconds"] = PATIENCE_SECONDS
    cluster.create_pod(leaving)
    assert_right(cluster, "leaving", cluster.ask(1))
    task = cluster.find_task("leaving")
    run_to_completion(cluster, "finished", cluster.ask(2))
    cluster.api("DELETE", f"{PODS_PATH}/leaving")
    try:
        for physical_id in (2, 1, 0):
            pod = cluster.make_pod(f"on-{physical_id}", cluster.ask(physical_id))
            pod["spec"]["restartPolicy"] = "Never"  # under Docker, a late gate fails such a pod
            cluster.create_pod(pod)
        for physical_id in range(3):
            assert_right(cluster, f"on-{physical_id}", cluster.ask(physical_id))
        assert cluster.is_task_running(task)
    finally:
        cluster.kill_task(task)
    assert not cluster.events("ChipInUse")


# --- Our patch ---


@pytest.mark.old_kubelets
def test_patch_that_meets_a_forced_deletion_behind_a_slow_webhook_leaves_the_pods_namesake(cluster):
    """A forced deletion marks the pod, and then removes it. The test takes both steps, with the patch between."""
    arrived, marked, reviewed_again, replaced = (threading.Event() for _ in range(4))

    def delay(request):
        if request["userInfo"]["username"] == PLUGIN_USER:
            is_marked = "deletionTimestamp" in request["oldObject"]["metadata"]
            (reviewed_again if is_marked else arrived).set()
            (replaced if is_marked else marked).wait(20)
        return allow()

    def count_answered_patches():
        entries = cluster.list_plugin_requests()
        return sum(entry["verb"] == "patch" and "/pods/namesake" in entry["requestURI"] for entry in entries)

    cluster.start_plugin()
    with closing(Webhook(cluster, "UPDATE", "pods", delay)):
        cluster.assign("namesake", cluster.ask(0), lock=False)
        assert arrived.wait(PATIENCE_SECONDS)
        # Kubelet 1.18 can crash if it still starts a deleted pod's container while it admits another pod.
        assert_right(cluster, "namesake", cluster.ask(0))
        with paused(cluster.processes["kubelet"]):  # or it would take the second step
            pod = cluster.pod("namesake")
            pod["metadata"] |= {"deletionTimestamp": format_time(), "deletionGracePeriodSeconds": 0}
            etcd.store_pod(pod)
            marked.set()
            until(lambda: reviewed_again.is_set() or count_answered_patches())
            etcd.remove_pods("default", "namesake")
            uid = cluster.assign("namesake", cluster.ask(1), lock=False)["metadata"]["uid"]
            replaced.set()
            until(count_answered_patches)
            assert cluster.pod("namesake").get("metadata", {}).get("uid") == uid
    assert_right(cluster, "namesake", cluster.ask(1))


# --- A lost checkpoint ---


def restart_kubelet_with_plugin_late(cluster):
    """The new kubelet admits its pods again before it knows the plugin."""
    pods = cluster.api("GET", PODS_PATH)["items"]
    with paused(cluster.plugin):
        cluster.restart_kubelet()
        until(lambda: len(cluster.list_device_ids()) == len(pods), PATIENCE_SECONDS, every=0.1)


def lose_checkpoint(cluster, restart_kubelet):
    cluster.stop("kubelet")
    CHECKPOINT.unlink()
    # Without its checkpoint, the kubelet would leave the resource of an earlier test allocatable for ever.
    resources = cluster.node()["status"]["capacity"]
    forgotten = {name: None for name in resources if name.startswith("huawei.com/") and not name.endswith(WORD)}
    cluster.api("PATCH", f"{NODE_PATH}/status", {"status": {"capacity": forgotten, "allocatable": forgotten}})
    restart_kubelet(cluster)
    until(lambda: CHECKPOINT.exists() and WORD in CHECKPOINT.read_text(), PATIENCE_SECONDS)  # it has the devices again


def assert_is_failed_instead_of_restarting(cluster, name, container):
    until(lambda: cluster.phase(name) == "Failed" or has_restarted(cluster, name, container), PATIENCE_SECONDS, 0.2)
    assert not has_restarted(cluster, name, container), cluster.read_env(name, container)
    assert_is_failed_by_the_plugin(cluster, name)


@pytest.mark.old_kubelets
@pytest.mark.parametrize(
    "restart_kubelet",
    [pytest.param(restart_kubelet_with_plugin_first, marks=pytest.mark.docker), restart_kubelet_with_plugin_late],
    ids=["plugin-first", "plugin-late"],
)
def test_pods_run_on_when_the_checkpoint_is_lost_and_only_one_whose_container_ends_is_failed(cluster, restart_kubelet):
    """If the plugin is first, an old kubelet stores the reply for nobody. Otherwise the containers have no entry."""
    pods = {
        "single": [cluster.ask(0, template=SMALL)],
        "several": [cluster.ask(1, init=True), cluster.ask(2, template=SMALL), cluster.ask(3, template=LARGE)],
    }
    cluster.start_plugin()
    for name, asks in pods.items():
        cluster.assign(name, *asks)
    for name, asks in pods.items():
        assert_right(cluster, name, *asks)
    before = [identify(cluster, name) for name in pods]
    lose_checkpoint(cluster, restart_kubelet)
    until(lambda: cluster.list_device_ids().keys() == pods.keys(), PATIENCE_SECONDS, every=0.1)
    assert_runs_right(cluster, "after", cluster.ask(4))  # by now the kubelet has admitted the older pods again
    assert stays(lambda: not cluster.events("StartBlocked"), SEVERAL_REVIEWS_SECONDS)
    assert [identify(cluster, name) for name in pods] == before
    cluster.kill_container("several", "c2")
    assert_is_failed_instead_of_restarting(cluster, "several", "c2")
    assert identify(cluster, "single") == before[0]
    assert "activeDeadlineSeconds" not in cluster.pod("single")["spec"]


@pytest.fixture
def unrecorded_pods(cluster):
    """The checkpoint was lost while `probed` ran and `waiting` waited for its image."""
    cluster.start_plugin()
    probed = cluster.make_pod("probed", cluster.ask(0))
    probe = {"exec": {"command": ["sh", "-c", "[ ! -e /dead ]"]}, "periodSeconds": 1, "timeoutSeconds": 60}
    probed["spec"]["containers"][0]["livenessProbe"] = probe
    waiting = cluster.make_pod("waiting", cluster.ask(1))
    waiting["spec"]["containers"][0]["image"] = "localhost/missing:test"
    cluster.create_pod(probed)
    cluster.create_pod(waiting)
    assert_right(cluster, "probed", cluster.ask(0))
    until(lambda: read_waiting_reason(cluster, "waiting") == "ErrImageNeverPull", PATIENCE_SECONDS, every=0.1)
    lose_checkpoint(cluster, restart_kubelet_with_plugin_late)


@pytest.mark.usefixtures("unrecorded_pods")
def test_container_that_a_probe_restarts_after_a_lost_checkpoint_gets_no_other_pods_chip(cluster):
    cluster.kubectl("exec", "probed", "--", "touch", "/dead")
    assert_is_failed_instead_of_restarting(cluster, "probed", "c0")


@pytest.mark.usefixtures("unrecorded_pods")
def test_static_pod_after_a_lost_checkpoint_gets_no_other_pods_chip(cluster):
    assert_static_pod_does_not_start(cluster, "beside-waiting")


# --- Pods that no scheduler placed as they are ---


@pytest.mark.old_kubelets
def test_static_pod_does_not_start_beside_a_finished_pod_that_asked_for_as_much(cluster):
    cluster.start_plugin()
    run_to_completion(cluster, "done", cluster.ask(0))
    refusals = assert_static_pod_does_not_start(cluster, "beside-done")
    if cluster.version >= (1, 34):  # an older kubelet could be asking about the finished pod, so the static one waits
        assert "static pod" in refusals[0]
    assert cluster.phase("done") == "Succeeded"


def test_copy_of_a_served_pod_is_refused_unless_it_is_scheduled_anew(cluster):
    def copy_original(name, annotations):
        original = cluster.pod("original")
        metadata = {"name": name, "annotations": original["metadata"]["annotations"] | annotations}
        cluster.create_pod(original | {"metadata": metadata})

    cluster.start_plugin()
    assert_runs_right(cluster, "original", cluster.ask(0))
    until(lambda: cluster.pod("original")["metadata"]["annotations"]["hami.io/bind-phase"] == "success")
    copy_original("copy", {})
    status = cluster.wait_for_pod("copy")
    assert (status["phase"], status.get("reason")) == ("Failed", "UnexpectedAdmissionError")
    assert "is a copy" in status["message"]
    copy_original("placed", cluster.make_pod("placed", cluster.ask(1))["metadata"]["annotations"])
    assert_right(cluster, "placed", cluster.ask(1))


def test_volcano_pod_with_an_npu_init_container_and_a_memory_only_container_is_right_or_refused(cluster):
    cluster.start_plugin()
    own = cluster.ask(1, template=SMALL)
    asks = [own._replace(init=True), own, cluster.ask()]  # the init container may borrow from the app container
    pod = cluster.make_pod("job", *asks)
    pod["spec"]["containers"][1]["resources"] = {"limits": {f"huawei.com/{WORD}-memory": "32768"}}
    # Volcano assigns nothing to an init container, but something to one that only limits its memory.
    assignment = cluster.make_pod("job", own, cluster.ask(2, template=LARGE))["metadata"]["annotations"]
    pod["metadata"]["annotations"] = {**assignment, "scheduling.k8s.io/group-name": "job"}
    cluster.create_pod(pod)
    assert_right_or_never_started(cluster, "job", *asks)
