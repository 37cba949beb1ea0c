"""Two plugins on one node, as in a rolling update. Each is a process on the host."""

import os
import signal
import time
from contextlib import closing

import pytest

from testbed.cluster.cluster import DEVICE_PLUGINS, PATIENCE_SECONDS, PODS_PATH, paused
from testbed.cluster.go_plugin import start_go_plugin
from testbed.standins.process import until
from testbed.standins.rig import fetch
from tests.e2e.conftest import (
    LARGE,
    SMALL,
    WORD,
    assert_right,
    assert_runs_right,
    count_registrations,
    identify,
    wait_for_admission_to_begin,
    wait_for_registrations_to_end,
)
from tests.helpers import stays

UPDATES = int(os.environ.get("UPDATES", "2"))  # set more for a longer run
GANG_SIZE = 12
STANDALONE_WORD = "Ascend910"


def launch_beside(cluster, *flags, **options):
    """A further plugin, and a function that gives the status of its readiness probe."""
    address = f"127.0.0.1:{10400 + len(cluster.processes)}"
    plugin = cluster.launch_plugin(f"--metrics_address={address}", *flags, **options)
    return plugin, lambda: fetch(f"http://{address}/readyz")[0]


def start_successor(cluster, *flags, **options):
    """Returns once a DaemonSet would go on to stop the older plugin."""
    plugin, probe = launch_beside(cluster, *flags, **options)
    until(lambda: probe() == 200, PATIENCE_SECONDS, every=0.1)
    return plugin


def assert_is_served_by(cluster, plugin, name, ask):
    assert_runs_right(cluster, name, ask)
    plugin.wait_for_log(f"pod default/{name} container c0: ")


def stop_amid_a_gang(cluster, leaving, number):
    """Each gang meets the signal at another point. Returns why each of its pods that failed did so."""
    asks = {f"gang-{number}-{n}": cluster.ask(n % 8, template=LARGE if n < 8 else SMALL) for n in range(GANG_SIZE)}
    pods = [cluster.make_pod(name, ask) for name, ask in asks.items()]
    for position, pod in enumerate(pods):
        cluster.create_pod(pod)
        if position == 5 * number % GANG_SIZE:
            leaving.popen.send_signal(signal.SIGTERM)
    failures = {}
    for name, ask in asks.items():
        status = cluster.wait_for_pod(name)
        if status["phase"] == "Failed":
            failures[name] = status["message"]
        else:
            assert_right(cluster, name, ask)
    assert leaving.wait() == 0
    cluster.api("DELETE", f"{PODS_PATH}?gracePeriodSeconds=0")
    until(lambda: not cluster.list_device_ids(), PATIENCE_SECONDS, every=0.2)
    return failures


def list_sockets():
    return {path.name for path in DEVICE_PLUGINS.iterdir() if path.is_socket()} - {"kubelet.sock"}


# --- Updates ---


@pytest.mark.old_kubelets
@pytest.mark.parametrize("undone", [False, True], ids=["completed", "undone"])
def test_rolling_updates_amid_gangs_fail_no_pod(cluster, undone):
    serving = cluster.start_plugin()
    failures = {}
    for number in range(UPDATES):
        successor = start_successor(cluster)
        leaving, serving = (successor, serving) if undone else (serving, successor)
        failures |= stop_amid_a_gang(cluster, leaving, number)
    print(f"{len(failures)} of {UPDATES * GANG_SIZE} pods failed in {UPDATES} updates")
    assert failures == {}
    assert f"{WORD}.sock" in list_sockets()
    assert len([name for name in list_sockets() if WORD in name]) <= 2
    cluster.driver.set(7, health=2)
    until(lambda: cluster.allocatable(WORD) == 28, every=0.1)


def test_leaving_plugin_waits_for_pods_that_a_busy_kubelet_has_yet_to_admit(cluster):
    old = cluster.start_plugin()
    start_successor(cluster)
    asks = {f"pod-{n}": cluster.ask(n) for n in range(4)}
    with paused(cluster.processes["kubelet"]):
        for name, ask in asks.items():
            cluster.assign(name, ask, lock=False)
        old.popen.send_signal(signal.SIGTERM)
        assert stays(lambda: old.popen.poll() is None, 3)
    for name, ask in asks.items():
        assert_right(cluster, name, ask)
    assert old.wait() == 0


@pytest.mark.old_kubelets
def test_successor_registers_between_two_containers_of_a_pod(cluster):
    old = cluster.start_plugin()
    pods = {f"pod-{n}": [cluster.ask(n, template=SMALL), cluster.ask(n + 4, template=LARGE)] for n in range(3)}
    with paused(old):
        for name, asks in pods.items():
            cluster.assign(name, *asks, lock=False)
            wait_for_admission_to_begin(cluster, "pod-0")
        new = start_successor(cluster)
    for name, asks in pods.items():
        assert_right(cluster, name, *asks)
    new.wait_for_log("pod default/pod-0 container c1: ")


def test_successor_that_the_api_server_refuses_leaves_the_old_plugin_serving(cluster):
    old = cluster.start_plugin()
    token = cluster.api("POST", "/api/v1/namespaces/default/serviceaccounts/default/token", {"spec": {}})
    kubeconfig = cluster.write_kubeconfig("no-permissions", {"token": token["status"]["token"]})
    new, probe = launch_beside(cluster, KUBECONFIG=kubeconfig)
    new.wait_for_log("403")
    assert stays(lambda: count_registrations(new) == 0, 3)
    assert_is_served_by(cluster, old, "beside", cluster.ask(0))
    assert probe() == 503
    assert new.stop() == 0
    assert_is_served_by(cluster, old, "after", cluster.ask(1))
    assert (count_registrations(old), count_registrations(new)) == (1, 0)


@pytest.mark.old_kubelets
def test_pods_that_come_half_a_second_after_the_successor_was_killed_run(cluster):
    old = cluster.start_plugin()
    new = start_successor(cluster)
    assert_is_served_by(cluster, new, "before", cluster.ask(7))
    asks = {f"pod-{n}": cluster.ask(n) for n in range(4)}
    pods = [cluster.make_pod(name, ask) for name, ask in asks.items()]
    new.stop(signal.SIGKILL)
    time.sleep(0.5)
    for pod in pods:
        cluster.create_pod(pod)
    for name, ask in asks.items():
        assert_right(cluster, name, ask)
    old.wait_for_log("pod default/pod-3 container c0: ")


# --- Beside the Go plugin, which never registers again ---


def test_plugin_that_ran_beside_the_go_plugin_says_last_how_to_bring_that_one_back(cluster, go_plugin):
    assert_runs_right(cluster, "before", cluster.ask(0))
    before = identify(cluster, "before")
    ours = start_successor(cluster)
    assert_is_served_by(cluster, ours, "debugged", cluster.ask(1))
    assert ours.stop() == 0
    assert "delete its pod" in ours.log().splitlines()[-1]
    until(lambda: cluster.allocatable(WORD) == 0, every=0.1)

    go_plugin.close()
    with closing(start_go_plugin(cluster)):
        assert_runs_right(cluster, "after", cluster.ask(2))
    assert identify(cluster, "before") == before


def test_rolling_update_from_the_go_plugin(cluster, go_plugin):
    ours = start_successor(cluster)
    go_plugin.close()  # it removes <commonWord>.sock, whoever has that name by then
    until(lambda: count_registrations(ours) > 1 and f"{WORD}.sock" in list_sockets())
    wait_for_registrations_to_end(ours)
    assert_is_served_by(cluster, ours, "job", cluster.ask(0))


def launch_into_a_conflict(cluster, common_word, *flags):
    """A plugin that would offer the chips a second time, under this name."""
    cluster.api("DELETE", "/api/v1/namespaces/default/events")
    plugin, probe = launch_beside(cluster, *flags)
    until(lambda: cluster.events("PluginConflict") or count_registrations(plugin), PATIENCE_SECONDS, every=0.2)
    assert stays(lambda: count_registrations(plugin) == 0, 2)
    assert (probe(), cluster.allocatable(common_word)) == (503, 0)
    return plugin, probe


def test_standalone_plugin_offers_nothing_until_the_go_plugin_is_removed(cluster, go_plugin):
    ours, probe = launch_into_a_conflict(cluster, STANDALONE_WORD, "--standalone")
    assert WORD in ours.wait_for_log("remove")
    assert_runs_right(cluster, "job", cluster.ask(0))
    cluster.delete_pods()
    go_plugin.close()
    until(lambda: cluster.allocatable(STANDALONE_WORD) == 8 and probe() == 200, PATIENCE_SECONDS, every=0.1)


def test_drained_node_moves_to_standalone_mode_and_back(cluster):
    serving = cluster.start_plugin()
    for common_word, devices, flags in [(STANDALONE_WORD, 8, ["--standalone"]), (WORD, 32, [])]:
        successor, _ = launch_into_a_conflict(cluster, common_word, *flags)
        assert serving.stop() == 0
        serving = successor
        until(lambda word=common_word, devices=devices: cluster.allocatable(word) == devices, every=0.1)
    assert_is_served_by(cluster, serving, "job", cluster.ask(0))
    assert cluster.allocatable(STANDALONE_WORD) == 0
