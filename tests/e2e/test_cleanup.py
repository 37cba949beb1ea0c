"""Leaked vNPUs are destroyed under a real kubelet, and those that a container could own or no pod made are kept."""

import json
import re
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from testbed.cluster import etcd
from testbed.cluster.cluster import PATIENCE_SECONDS, PODS_PATH, paused
from testbed.standins.process import until
from testbed.standins.scheduler import IMAGE
from tests.e2e.conftest import (
    SMALL,
    assert_runs_right,
    leak_vnpu,
    read_waiting_reason,
    replace_by_force,
    run_to_completion,
    start_cleaning_plugin,
    start_soft_slicing_plugin,
    wait_for_a_leak_to_go,
)
from tests.helpers import stays

FINISHED_PODS = 2500
POD_BYTES = 25_000
SOFT_DIRECTORIES = Path("/usr/local/hami-vnpu-core/containers")
SEVERAL_PASSES_SECONDS = 5


def read_peak_memory_mib(process):
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def test_idle_pod_and_one_without_an_image_keep_their_vnpus_while_leaks_beside_them_go(cluster):
    start_cleaning_plugin(cluster)
    cluster.assign("idle", cluster.ask(0, template=SMALL))
    stuck = cluster.make_pod("stuck", cluster.ask(1, template=SMALL))
    stuck["spec"]["containers"][0]["image"] = "localhost/missing:test"
    cluster.create_pod(stuck)
    cluster.wait_for_pod("idle")
    until(lambda: read_waiting_reason(cluster, "stuck") == "ErrImageNeverPull", PATIENCE_SECONDS, every=0.1)
    owned = {cluster.driver.create_vnpu(0, SMALL), cluster.driver.create_vnpu(1, SMALL)}
    wait_for_a_leak_to_go(cluster, 2)
    until(lambda: "destroyed leaked vNPU" in cluster.kubectl("describe", "node"), every=0.5)
    assert cluster.driver.vnpus() == owned

    surplus = cluster.driver.create_vnpu(1, SMALL)
    cluster.plugin.wait_for_log("is kept: .*delete pod default/stuck")
    assert cluster.driver.vnpus() == {*owned, surplus}
    cluster.delete_pods()
    until(lambda: not cluster.driver.vnpus(), PATIENCE_SECONDS)


def test_leak_of_a_pod_that_ended_while_the_plugin_was_down_goes_and_a_vnpu_made_by_hand_stays(cluster):
    plugin = start_cleaning_plugin(cluster)
    assert_runs_right(cluster, "job", cluster.ask(0, template=SMALL))
    plugin.stop()
    leaked = cluster.driver.create_vnpu(0, SMALL)
    by_hand = cluster.driver.create_vnpu(1, SMALL)
    cluster.delete_pod("job")
    start_cleaning_plugin(cluster)
    until(lambda: leaked not in cluster.driver.vnpus(), PATIENCE_SECONDS, every=0.1)
    (event,) = until(lambda: cluster.events("UnknownVNPU"), every=0.2)
    assert re.search(rf"npu-smi set -t destroy-vnpu .*\b{by_hand}\b", event)
    assert cluster.driver.vnpus() == {by_hand}


def test_container_that_runs_while_its_status_still_shows_a_back_off_keeps_its_vnpu(cluster, tmp_path):
    """It crashes until the file `hold` exists. Then it runs, and its postStart hook lasts as long as that file."""
    start_cleaning_plugin(cluster)
    pod = cluster.make_pod("job", cluster.ask(0, template=SMALL))
    pod["spec"]["volumes"] = [{"name": "signs", "hostPath": {"path": str(tmp_path)}}]
    hook = ["sh", "-c", "while [ -e /signs/hold ]; do sleep 1; done"]
    pod["spec"]["containers"][0] |= {
        "command": ["sh", "-c", "[ -e /signs/hold ] && touch /signs/running && exec sleep 9999; sleep 1; exit 1"],
        "lifecycle": {"postStart": {"exec": {"command": hook}}},
        "volumeMounts": [{"name": "signs", "mountPath": "/signs"}],
    }
    cluster.create_pod(pod)
    until(lambda: read_waiting_reason(cluster, "job") == "CrashLoopBackOff", PATIENCE_SECONDS, every=0.1)
    (tmp_path / "hold").touch()
    try:
        until((tmp_path / "running").exists, PATIENCE_SECONDS, every=0.1)
        owned = cluster.driver.create_vnpu(0, SMALL)
        wait_for_a_leak_to_go(cluster, 1)
        assert "running" not in cluster.container_status("job")["state"]
        assert cluster.driver.vnpus() == {owned}
    finally:
        (tmp_path / "hold").unlink()


def test_container_that_runs_while_its_siblings_image_is_being_pulled_keeps_its_vnpu(cluster, tmp_path):
    """The kubelet starts c0, and then waits for a registry that never answers. Until then it writes no status."""
    start_cleaning_plugin(cluster)
    pod = cluster.make_pod("job", cluster.ask(0, template=SMALL), cluster.ask())
    pod["spec"]["volumes"] = [{"name": "signs", "hostPath": {"path": str(tmp_path)}}]
    pod["spec"]["containers"][0] |= {
        "image": "localhost/missing:test",
        "command": ["sh", "-c", "touch /signs/running; exec sleep 9999"],
        "volumeMounts": [{"name": "signs", "mountPath": "/signs"}],
    }
    pod["spec"]["containers"][1]["imagePullPolicy"] = "IfNotPresent"
    cluster.create_pod(pod)
    until(lambda: "running" in cluster.container_status("job", "c1").get("state", {}), PATIENCE_SECONDS, every=0.1)
    with socket.create_server(("127.0.0.1", 0)) as registry:
        slow_image = f"127.0.0.1:{registry.getsockname()[1]}/slow:test"
        cluster.kubectl("set", "image", "pod/job", f"c0={IMAGE}", f"c1={slow_image}")
        until((tmp_path / "running").exists, PATIENCE_SECONDS, every=0.1)
        owned = cluster.driver.create_vnpu(0, SMALL)
        wait_for_a_leak_to_go(cluster, 1)
        assert read_waiting_reason(cluster, "job") == "ErrImageNeverPull"
        assert cluster.driver.vnpus() == {owned}


@contextmanager
def running_on_after_a_forced_deletion(cluster, ask):
    """A container that ignores SIGTERM, as any PID 1 without a handler does. It ends with the block."""
    pod = cluster.make_pod("job", ask)
    pod["spec"]["terminationGracePeriodSeconds"] = PATIENCE_SECONDS
    uid = cluster.create_pod(pod)["metadata"]["uid"]
    assert cluster.wait_for_pod("job")["phase"] == "Running"
    if ask.template:
        cluster.driver.create_vnpu(0, ask.template)  # as the runtime does, while the kubelet still has the reply
    task = cluster.find_task("job")
    cluster.api("DELETE", f"{PODS_PATH}/job")  # the kubelet keeps to this grace period, once it has begun
    until(lambda: cluster.events("Killing", about="job"), PATIENCE_SECONDS, every=0.1)
    namesake = ask._replace(uuids=[cluster.driver.uuid(7)])
    replace_by_force(cluster, cluster.make_pod("job", namesake))
    try:
        assert cluster.read_env("job")["ASCEND_VISIBLE_DEVICES"] == "7"
        yield uid
    finally:
        assert cluster.is_task_running(task)
        cluster.kill_task(task)


def test_force_deleted_pod_keeps_its_vnpu_beside_a_namesake_until_its_container_ends(cluster):
    start_cleaning_plugin(cluster)
    with running_on_after_a_forced_deletion(cluster, cluster.ask(0, template=SMALL)):
        (old,) = cluster.driver.vnpus()
        new = cluster.driver.create_vnpu(7, SMALL)
        assert stays(lambda: cluster.driver.vnpus() == {old, new}, SEVERAL_PASSES_SECONDS)
    until(lambda: cluster.driver.vnpus() == {new}, PATIENCE_SECONDS)


def test_force_deleted_pod_keeps_its_soft_directory_beside_a_namesake_until_its_container_ends(cluster, tmp_path):
    start_soft_slicing_plugin(cluster, tmp_path)
    with running_on_after_a_forced_deletion(cluster, cluster.ask(0, quota_mib=1000, cores=40)) as uid:
        old = SOFT_DIRECTORIES / f"{uid}_c0"
        assert stays(old.exists, SEVERAL_PASSES_SECONDS)
    until(lambda: not old.exists(), PATIENCE_SECONDS)
    assert (SOFT_DIRECTORIES / f"{cluster.pod('job')['metadata']['uid']}_c0").exists()


def test_vnpu_that_an_ephemeral_container_could_own_is_kept(cluster):
    if cluster.version < (1, 23):
        pytest.skip("ephemeral containers are off by default before 1.23")
    plugin = start_cleaning_plugin(cluster)
    assert_runs_right(cluster, "job", cluster.ask())
    env = ["--env=ASCEND_VISIBLE_DEVICES=2", f"--env=ASCEND_VNPU_SPECS={SMALL}"]
    cluster.kubectl(
        "debug", "job", f"--image={IMAGE}", "--container=debugger", *env, "--", "sh", "-c", "env; sleep 9999"
    )
    assert cluster.read_env("job", "debugger")["ASCEND_VNPU_SPECS"] == SMALL
    owned = leak_vnpu(cluster, 2)  # a reply fitted it, so only the debugger protects it
    plugin.wait_for_log(f"vNPU {owned} .* is kept: .*default/job")
    assert stays(lambda: cluster.driver.vnpus() == {owned}, 3)
    cluster.delete_pods()
    until(lambda: not cluster.driver.vnpus())


@pytest.fixture
def without_finished_pods_afterwards(cluster):
    yield
    cluster.stop("kubelet")  # a new one is quicker than one that has to forget them all
    etcd.remove_pods("default", "finished-")
    last_copy = f"{PODS_PATH}?resourceVersion=0&fieldSelector=metadata.name=finished-999"  # in etcd's order
    until(lambda: cluster.api("GET", last_copy).get("items") == [], PATIENCE_SECONDS, every=0.2)


@pytest.mark.usefixtures("without_finished_pods_afterwards")
def test_thousands_of_finished_pods_cost_little_memory_and_protect_no_vnpu(cluster):
    plugin = start_cleaning_plugin(cluster)
    assert_runs_right(cluster, "running", cluster.ask(0, template=SMALL))
    leaked = leak_vnpu(cluster, 1, used=1)
    run_to_completion(cluster, "finished", cluster.ask(1, template=SMALL))
    finished = cluster.pod("finished")
    finished["metadata"]["annotations"]["padding"] = "x" * (POD_BYTES - len(json.dumps(finished)))
    # A kubelet takes minutes over so many pods, so it must come to these two first.
    finished["metadata"]["creationTimestamp"] = "2100-01-01T00:00:00Z"
    with paused(cluster.processes["kubelet"]):
        cluster.assign("new", cluster.ask(2), lock=False)
        cluster.assign("stray", cluster.ask(3), lock=False, assigned=False)
        etcd.store_copies(finished, [f"finished-{number}" for number in range(FINISHED_PODS)])
        assert cluster.phase(f"finished-{FINISHED_PODS - 1}") == "Succeeded"
    until(lambda: "pod default/new container c0: ASCEND_VISIBLE_DEVICES=2" in plugin.log(), PATIENCE_SECONDS)
    until(lambda: re.search("pod default/stray: .*no NPU assigned", plugin.log()), PATIENCE_SECONDS)
    owned = cluster.driver.create_vnpu(0, SMALL)
    cluster.driver.create_vnpu(1, SMALL, used=0, vnpu_id=leaked)
    until(lambda: leaked not in cluster.driver.vnpus(), 2 * PATIENCE_SECONDS, every=0.1)
    assert cluster.driver.vnpus() == {owned}
    peak_mib = read_peak_memory_mib(plugin)
    print(f"peak memory: {peak_mib:.0f} MiB")
    assert peak_mib < 150
