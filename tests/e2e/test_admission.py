"""Every container gets its own slice, whatever else the kubelet is doing."""

import random
import signal
import time
from contextlib import closing

import pytest

from testbed.cluster.cluster import METRICS_URL, PATIENCE_SECONDS, PODS_PATH, paused
from testbed.cluster.proxies import DistantApiServer, SlowPodResources
from testbed.cluster.webhook import Webhook, allow
from testbed.standins.process import until
from testbed.standins.rig import fetch
from tests.e2e.conftest import (
    LARGE,
    SMALL,
    WORD,
    assert_right,
    assert_runs_right,
    count_registrations,
    replace_by_force,
    restart_kubelet_with_plugin_first,
    run_check,
    run_to_completion,
    scheduled_earlier,
    start_cleaning_plugin,
    wait_for_admission_to_begin,
)
from tests.e2e.gates import has_met_a_shut_gate

pytestmark = pytest.mark.old_kubelets


@pytest.fixture
def distant_plugin(cluster):
    """A plugin whose every request to the API server takes 300 ms longer."""
    with closing(DistantApiServer(0.3)) as proxy:
        yield cluster.start_plugin(KUBECONFIG=cluster.write_plugin_kubeconfig(proxy.url))


def assert_refused_as_unassigned(cluster, name):
    status = cluster.wait_for_pod(name)
    assert (status["phase"], status["reason"]) == ("Failed", "UnexpectedAdmissionError")
    assert f"pod default/{name}: " in status["message"]
    assert "no NPU assigned" in status["message"]


def keep_until_started(cluster, pod):
    """As its controller would. If any patch overlaps a forced deletion, the API server can delete the namesake too."""
    name = pod["metadata"]["name"]

    def has_started():
        if not cluster.pod(name):
            cluster.create_pod(pod)
        return cluster.phase(name) != "Pending"

    until(has_started, PATIENCE_SECONDS, every=0.1)


# --- Which pod is asking ---


@pytest.mark.docker
def test_sixteen_assigned_pods_and_four_that_skipped_the_scheduler_at_once(cluster):
    cluster.start_plugin()
    asks = {f"pod-{n}": cluster.ask(n // 2, template=LARGE if n % 2 else SMALL) for n in range(16)}
    pods = [cluster.make_pod(name, ask) for name, ask in asks.items()]
    pods += [cluster.make_pod(f"stray-{n}", cluster.ask(0), assigned=False) for n in range(4)]
    random.Random(1).shuffle(pods)
    for pod in pods:
        pod["spec"]["restartPolicy"] = "Never"  # under Docker, a late gate fails such a pod
        cluster.create_pod(pod)
    for name, ask in asks.items():
        assert_right(cluster, name, ask)
    assert [name for name in asks if has_met_a_shut_gate(cluster, name)] == []
    for n in range(4):
        assert_refused_as_unassigned(cluster, f"stray-{n}")
    if cluster.version >= (1, 31):  # only there may the plugin ask which of several pods it is advising on
        device_ids = cluster.list_device_ids()
        assert all(device_ids[name][0].startswith(ask.uuids[0]) for name, ask in asks.items())


def test_pods_with_npu_init_containers_are_replaced_by_force_twice_in_a_row(cluster):
    def list_asks(number, generation):
        init = cluster.ask((number + 3 * generation) % 8, template=SMALL, init=True)
        if number % 2:
            return [init, cluster.ask()]  # the kubelet lists such a pod with no devices, even while it runs
        return [init, cluster.ask((number + 3 * generation + 4) % 8, template=LARGE)]

    cluster.start_plugin()
    generations = [
        [cluster.make_pod(f"job-{n}", *list_asks(n, generation)) for n in range(4)] for generation in range(3)
    ]
    for pod in generations[0]:
        cluster.create_pod(pod)
    for number in range(4):
        assert_right(cluster, f"job-{number}", *list_asks(number, 0))
    for pod in generations[1]:
        replace_by_force(cluster, pod)
    if cluster.version < (1, 29):  # under any plugin, it can crash if such a pod is deleted while it starts
        for number, pod in enumerate(generations[1]):
            keep_until_started(cluster, pod)
            assert_right(cluster, f"job-{number}", *list_asks(number, 1))
    for pod in generations[2]:
        replace_by_force(cluster, pod)
    for number, pod in enumerate(generations[2]):
        keep_until_started(cluster, pod)
        assert_right(cluster, f"job-{number}", *list_asks(number, 2))


@pytest.mark.parametrize("assigned", [True, False], ids=["other-assigned", "other-skipped-the-scheduler"])
def test_pod_is_replaced_under_its_name_while_another_is_being_admitted(cluster, distant_plugin, assigned):
    assert_runs_right(cluster, "job", cluster.ask(0, init=True), cluster.ask())
    successor = [cluster.ask(1, template=SMALL, init=True), cluster.ask()]
    other = cluster.ask(2, template=LARGE)
    with paused(distant_plugin):
        cluster.assign("other", other, lock=False, assigned=assigned)
        wait_for_admission_to_begin(cluster, "other")
        replace_by_force(cluster, scheduled_earlier(cluster.make_pod("job", *successor)))
    assert_right(cluster, "job", *successor)
    if assigned:
        assert_right(cluster, "other", other)
    else:
        assert_refused_as_unassigned(cluster, "other")


def test_finished_pod_is_replaced_under_its_name_while_another_is_being_admitted(cluster):
    if cluster.version >= (1, 34):
        pytest.skip("from 1.34 the kubelet does not list finished pods")
    plugin = cluster.start_plugin()
    run_to_completion(cluster, "job", cluster.ask(0))
    successor = cluster.ask(1, template=SMALL)
    other = cluster.ask(2, template=LARGE)
    with paused(plugin):
        cluster.assign("other", other, lock=False)
        wait_for_admission_to_begin(cluster, "other")
        replace_by_force(cluster, scheduled_earlier(cluster.make_pod("job", successor)))
    assert_right(cluster, "other", other)
    assert_right(cluster, "job", successor)


def test_sound_pod_follows_one_that_the_kubelet_rejected(cluster):
    def delay_rejection(request):
        if request["name"] == "rejected":
            time.sleep(2)  # as when the kubelet has many statuses to send
        return allow()

    if cluster.version >= (1, 34):
        pytest.skip("from 1.34 the kubelet does not list rejected pods")
    cluster.start_plugin()
    rejected = scheduled_earlier(cluster.make_pod("rejected", cluster.ask(0, template=SMALL)))
    rejected["spec"]["securityContext"] = {"sysctls": [{"name": "kernel.msgmax", "value": "65536"}]}
    sound = cluster.ask(1, template=LARGE)
    with closing(Webhook(cluster, "UPDATE", "pods/status", delay_rejection)):
        cluster.create_pod(rejected)
        wait_for_admission_to_begin(cluster, "rejected")
        cluster.assign("sound", sound, lock=False)
        assert_right(cluster, "sound", sound)
        assert cluster.wait_for_pod("rejected")["reason"] == "SysctlForbidden"


def test_kubelet_takes_one_and_a_half_seconds_to_list_its_pods(cluster, tmp_path_factory):
    asks = {f"pod-{n}": cluster.ask(n, template=SMALL) for n in range(3)}
    with closing(SlowPodResources(tmp_path_factory.mktemp("root"), 1.5)) as proxy:
        cluster.start_plugin(f"--kubelet_root={proxy.root}")
        for position, (name, ask) in enumerate(asks.items()):
            cluster.create_pod(scheduled_earlier(cluster.make_pod(name, ask), seconds=10 * position))
        for name, ask in asks.items():
            assert_right(cluster, name, ask)
        assert proxy.calls >= len(asks)


def test_last_npu_pod_ends_while_the_kubelet_waits_for_a_preferred_allocation(cluster):
    def has_ended():
        statuses = cluster.pod("last").get("status", {}).get("containerStatuses", [])
        return not any("running" in status["state"] for status in statuses)

    if cluster.version < (1, 23):
        pytest.skip("before 1.23 a List during GetPreferredAllocation is harmless, or there is no such call")
    plugin = cluster.start_plugin()
    assert_runs_right(cluster, "last", cluster.ask(0))
    asks = {"next": cluster.ask(1), "queued": cluster.ask(2)}  # of two pods, only List can tell which is asking
    with paused(plugin):
        cluster.api("DELETE", f"{PODS_PATH}/last?gracePeriodSeconds=3")
        for name, ask in asks.items():
            cluster.assign(name, ask, lock=False)
        until(has_ended, every=0.1)
        if cluster.version < (1, 31):
            run_check(cluster)  # a List from it would crash the kubelet just as well
    kubelet = cluster.processes["kubelet"].popen
    until(lambda: kubelet.poll() is not None or cluster.phase("queued") != "Pending", PATIENCE_SECONDS, every=0.1)
    assert kubelet.poll() is None
    for name, ask in asks.items():
        assert_right(cluster, name, ask)


@pytest.mark.parametrize("mode", [[], ["--standalone"]], ids=["scheduler", "standalone"])
def test_check_metrics_and_cleanup_never_call_list_on_a_kubelet_that_could_crash(cluster, tmp_path_factory, mode):
    if not (1, 23) <= cluster.version < (1, 31):
        pytest.skip("only 1.23 to 1.29 can crash on a List")
    with closing(SlowPodResources(tmp_path_factory.mktemp("root"), 0)) as proxy:
        flags = [*mode, f"--kubelet_root={proxy.root}"]
        start_cleaning_plugin(cluster, *flags)
        cluster.assign("job", cluster.ask(0, template=SMALL), lock=False)
        assert cluster.wait_for_pod("job")["phase"] == "Running"
        calls_of_allocate = proxy.calls
        assert "default/job" in run_check(cluster, *flags)
        assert fetch(METRICS_URL)[0] == 200
        if not mode:
            leaked = cluster.driver.create_vnpu(0, SMALL)
            cluster.delete_pod("job")
            until(lambda: leaked not in cluster.driver.vnpus())
        assert proxy.calls == calls_of_allocate


def test_sighup_while_six_pods_are_queued(cluster, distant_plugin):
    asks = {f"pod-{n}": cluster.ask(n, template=SMALL) for n in range(6)}
    with paused(distant_plugin):
        for name, ask in asks.items():
            cluster.assign(name, ask, lock=False)
        until(cluster.list_device_ids, every=0.05)
    for reloads in (1, 2, 3):
        distant_plugin.popen.send_signal(signal.SIGHUP)
        until(lambda expected=reloads: distant_plugin.log().count("config reloaded") == expected)
    for name, ask in asks.items():
        assert_right(cluster, name, ask)
    assert (cluster.allocatable(WORD), count_registrations(distant_plugin)) == (32, 1)


# --- The kubelet asks again ---


def test_succeeded_pod_stays_so_through_a_kubelet_restart(cluster):
    if not (1, 22) <= cluster.version < (1, 31):
        pytest.skip("only 1.22 to 1.29 call Allocate again for a finished pod")
    cluster.start_plugin()
    run_to_completion(cluster, "done", cluster.ask(0))
    assert_runs_right(cluster, "before", cluster.ask(1))  # with it, the kubelet forgets the finished pod's devices
    restart_kubelet_with_plugin_first(cluster)
    assert_runs_right(cluster, "after", cluster.ask(2))  # by now the kubelet has admitted the older pods again
    assert cluster.phase("done") == "Succeeded"
    assert cluster.pod("done")["metadata"]["annotations"]["hami.io/bind-phase"] == "success"
