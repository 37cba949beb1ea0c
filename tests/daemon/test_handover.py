"""Two plugins on one node: updates and stand-by. tests/e2e repeats the main stories."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.process import MODULE, until
from testbed.standins.scheduler import LOCK, format_lock
from tests.allocation import FOR_EVER, whole
from tests.checking import status_of
from tests.helpers import UNHEALTHY, count_reports, listening, stays
from tests.restarts import keeps_running

OLD, USUAL, NEWEST = "1.23.6", "1.34.3", "1.37.0"  # one for each set of rules on two plugins
HANDSHAKE = "hami.io/node-handshake-Ascend910B3"
PAUSED = "clean-up is paused while another"
STANDING_BY = "standing by until"
STILL_RUNNING = "another device plugin is still running"


def assert_serves(rig, name="job"):
    until(lambda: stays(rig.kubelet.is_settled, 0.3))
    assert rig.run_pod(name, rig.ask(5)) == [whole(5)]
    rig.delete_pod(name)


@pytest.mark.parametrize("version", [OLD, USUAL, NEWEST])
@pytest.mark.parametrize("leaver", [0, 1], ids=["old-exits", "new-exits"])
def test_two_plugins_do_not_fight_and_the_survivor_serves_with_two_sockets(make_rig, version, leaver):
    rig = make_rig(kubelet_version=version)
    daemons = [rig.start_plugin(), rig.start_plugin()]
    assert stays(lambda: len(rig.kubelet.registrations) == 2, 0.7)
    assert daemons[leaver].stop() == 0
    assert_serves(rig)
    endpoints = [request.endpoint for request in rig.kubelet.registrations]
    assert len(set(endpoints)) == len(endpoints)
    until(lambda: rig.list_plugin_sockets() == [endpoints[-1], "Ascend910B3.sock"])
    assert rig.kubelet.count_streams() == 1
    assert ("delete its pod" in daemons[leaver].log().splitlines()[-1]) == (leaver == 1)


def test_newest_kubelet_never_refuses_us_and_is_never_without_devices(make_rig):
    def update():
        old = rig.plugin
        rig.start_plugin()
        assert old.stop() == 0
        assert_serves(rig)

    rig = make_rig(kubelet_version=NEWEST)
    rig.start_plugin()
    update()
    rig.plugin.popen.send_signal(signal.SIGHUP)
    rig.plugin.wait_for_log("config reloaded")
    update()
    rig.driver.set(0, health=2)
    until(lambda: rig.offer(0) == UNHEALTHY)
    assert (rig.kubelet.blocked_endpoints, rig.kubelet.outages, len(rig.list_plugin_sockets())) == (set(), 0, 2)


@pytest.mark.parametrize(("limit_seconds", "leaves"), [(600, False), (1, True)], ids=["waits", "gives-up"])
def test_plugin_leaves_only_once_admissions_pause_or_its_time_is_up(rig, limit_seconds, leaves):
    def is_still_there():
        rig.kubelet.checkpoint.write()  # as for each container that is admitted
        return old.popen.poll() is None

    rig.set_constants(QUIET_SECONDS=2, MAX_LEAVING_SECONDS=limit_seconds)
    old = rig.start_plugin()
    rig.start_plugin()
    old.popen.send_signal(signal.SIGTERM)
    assert stays(is_still_there, 30 if leaves else 3.5) != leaves
    assert old.wait() == 0


def test_plugin_does_not_leave_while_a_pod_is_queued_though_the_checkpoint_is_quiet(rig):
    rig.set_constants(QUIET_SECONDS=0.2)
    old = rig.start_plugin()
    rig.start_plugin()
    queued = rig.assign("queued", rig.ask(0), lock=False)
    rig.assign("no-npu", rig.ask(), lock=False)
    old.popen.send_signal(signal.SIGTERM)
    assert stays(lambda: old.popen.poll() is None, 2)
    rig.admit(queued)
    assert old.popen.wait(10) == 0


@pytest.mark.parametrize(("status", "leaves"), [(503, False), (400, True)])
def test_api_server_that_is_busy_may_hide_queued_pods_but_one_that_refuses_holds_nobody_up(rig, status, leaves):
    rig.set_constants(QUIET_SECONDS=0.2, BRIEF_SECONDS=0.2, MAX_LEAVING_SECONDS=600)
    old = rig.start_plugin()
    rig.start_plugin()
    rig.api.faults.append(Fault("GET /api/v1/pods", times=FOR_EVER, status=status))
    old.popen.send_signal(signal.SIGTERM)
    assert stays(lambda: old.popen.poll() is None, 20 if leaves else 2) != leaves


def test_call_in_flight_outlives_a_new_register(make_rig):
    def register_again():
        (rig.kubelet.directory / "Ascend910B3.sock").unlink()
        until(lambda: len(rig.kubelet.registrations) == 2)
        time.sleep(0.5)

    rig = make_rig(kubelet_version=OLD)
    rig.start_plugin()
    rig.kubelet.add_pod(rig.assign("job", rig.ask(5)))
    rig.api.faults.append(Fault("GET /api/v1/pods", before=register_again))
    assert dict(rig.kubelet.allocate(rig.kubelet.healthy()[:1]).envs) == whole(5)
    until(rig.kubelet.is_settled)


def test_plugin_that_is_alone_leaves_at_once(rig):
    rig.set_constants(QUIET_SECONDS=600, MAX_LEAVING_SECONDS=600)
    assert rig.start_plugin().stop() == 0
    assert rig.list_plugin_sockets() == []


@pytest.mark.parametrize("permission", ["get nodes", "list pods", "patch nodes"])
def test_new_plugin_without_a_permission_displaces_nobody(rig, permission):
    rig.set_constants(RETRY_SECONDS=0.2, BRIEF_SECONDS=0.5)
    rig.start_plugin()
    rig.api.forbidden.add(permission)
    new = rig.launch_plugin(f"--metrics_address={rig.metrics_address}")
    new.wait_for_log(f"another plugin serves .*{permission.split()[0]}")
    assert (status_of(rig, "/readyz"), len(rig.kubelet.registrations), len(rig.list_plugin_sockets())) == (503, 1, 2)
    rig.api.forbidden.clear()
    until(lambda: status_of(rig, "/readyz") == 200)
    assert len(rig.kubelet.registrations) == 2


def test_restart_of_the_kubelet_does_not_let_a_plugin_without_access_in(rig):
    rig.set_constants(ABSENCE_SECONDS=30)
    rig.start_plugin()
    rig.api.forbidden.add("list pods")
    new = rig.launch_plugin()
    new.wait_for_log("another plugin serves")
    rig.restart_kubelet()
    assert stays(lambda: "registered" not in new.log(), 1)


def test_plugin_that_is_alone_registers_without_the_api_server(rig):
    rig.api.faults.append(Fault(times=FOR_EVER, status=403))
    rig.launch_plugin()
    rig.wait_for_registration(1)
    assert len(rig.kubelet.healthy()) == 32


def test_plugin_that_stands_by_writes_nothing_and_is_back_when_the_other_is_killed(rig):
    def has_fallen_silent():
        rig.api.requests.clear()
        return stays(lambda: all(request.startswith("GET") for request in rig.api.requests), 1)

    rig.set_constants(REPORT_SECONDS=0.3, REPORT_JITTER_SECONDS=0, LOCK_GRACE_SECONDS=0.1)
    old = rig.start_with_metrics()
    rig.command = MODULE
    new = rig.start_plugin()
    old.wait_for_log("standing by")
    until(has_fallen_silent)
    new.popen.send_signal(signal.SIGSTOP)
    rig.api.requests.clear()
    rig.annotate_node({HANDSHAKE: None, LOCK: format_lock("gone")})
    rig.driver.set(0, health=2)
    old.wait_for_log("chip 0 .* is unhealthy")
    assert stays(lambda: all(request.startswith("GET") for request in rig.api.requests), 2.5)
    assert status_of(rig, "/readyz") == 200
    new.stop(signal.SIGKILL)
    until(lambda: rig.offer(0) == UNHEALTHY and HANDSHAKE in rig.node_annotations())
    assert_serves(rig)
    until(lambda: len(rig.list_plugin_sockets()) == 2)


def test_both_plugins_register_with_a_new_kubelet_and_either_can_then_leave(rig):
    def restart_until_settled():
        rig.kubelet.restart()
        until(lambda: stays(rig.kubelet.is_settled, 0.5))
        return stays(lambda: rig.kubelet.is_settled() and rig.kubelet.count_streams() == 2, 0.5)

    daemons = [rig.start_plugin(), rig.start_plugin()]
    until(restart_until_settled)  # both register only if neither sees the other first, and stands by
    assert daemons[0].stop() == 0
    assert_serves(rig)


def test_plugin_registers_again_when_any_peer_goes_since_the_kubelet_may_have_been_using_that_one(rig):
    with listening(rig.kubelet.directory / "Ascend-00000000-Ascend910B3.sock"):
        rig.start_plugin()
    rig.wait_for_registration(2)
    until(lambda: len(rig.list_plugin_sockets()) == 2)


def test_plugin_that_stands_by_does_not_replace_the_device_list_of_its_successor(rig):
    old = rig.start_plugin()
    rig.start_plugin("--ignore_fault_codes=80E01801")
    old.wait_for_log("standing by")
    rig.driver.set(0, health=1, codes="80E01801")
    old.wait_for_log("chip 0 .* is unhealthy")
    assert stays(lambda: len(rig.kubelet.healthy()) == 32, 0.5)


def test_stream_that_opens_late_is_not_taken_for_that_of_a_later_register(rig, monkeypatch):
    def watch_late(client):
        time.sleep(0.4)
        watch(client)

    rig.start_plugin()
    watch = rig.kubelet._watch
    monkeypatch.setattr(rig.kubelet, "_watch", watch_late)
    for registrations in (2, 3):
        (rig.kubelet.directory / "Ascend910B3.sock").unlink()
        until(lambda count=registrations: len(rig.kubelet.registrations) >= count, every=0.002)
    until(lambda: stays(rig.kubelet.is_settled, 1.5))
    assert rig.run_pod("job", rig.ask(5)) == [whole(5)]


def test_sighup_sends_the_devices_again_and_does_not_register(rig):
    daemon = rig.start_plugin()
    listed_at = rig.kubelet.listed_at
    daemon.popen.send_signal(signal.SIGHUP)
    daemon.wait_for_log("config reloaded")
    until(lambda: rig.kubelet.listed_at > listed_at)
    assert stays(lambda: len(rig.kubelet.registrations) == 1, 0.5)


def test_plugin_of_another_kind_stays_reachable_and_only_our_own_dead_sockets_are_removed(rig):
    well_known = rig.kubelet.directory / "Ascend910B3.sock"
    not_ours = rig.kubelet.directory / "Ascend-other.sock"
    not_ours.touch()
    other = grpc.server(ThreadPoolExecutor(1))
    other.add_insecure_port(f"unix:{well_known}")
    other.start()
    try:
        inode = well_known.stat().st_ino
        rig.start_plugin()
        assert well_known.stat().st_ino != inode
        assert inode in [path.stat().st_ino for path in rig.kubelet.directory.glob("Ascend-*-Ascend910B3.sock")]
        assert not_ours.exists()
    finally:
        other.stop(0).wait()


@pytest.mark.parametrize("has_credentials", [True, False])
def test_standalone_plugin_takes_over_without_the_permissions_of_the_other_mode(rig, has_credentials):
    rig.api.forbidden |= {"list pods", "patch pods"}
    if not has_credentials:
        del rig.environment["KUBECONFIG"]
    old = rig.start_plugin("--standalone")
    rig.start_plugin("--standalone")
    assert old.wait_for_log("standing by")


def test_plugin_that_never_had_a_socket_does_not_linger(rig):
    rig.start_plugin()
    rig.api.forbidden.add("list pods")
    rig.set_constants(LINGER_SECONDS=600, BRIEF_SECONDS=0.5)
    new = rig.launch_plugin()
    new.wait_for_log("another plugin serves")
    assert new.stop() == 0


def test_log_speaks_of_another_plugin_only_while_there_is_one_and_no_socket_is_left_over(rig):
    def count(process):
        return [process.log().count(text) for text in (PAUSED, STANDING_BY, STILL_RUNNING)]

    rig.start_plugin().stop(signal.SIGKILL)
    rig.set_constants(QUIET_SECONDS=0.2)
    old = rig.start_plugin()
    until(lambda: len(rig.list_plugin_sockets()) == 2)
    new = rig.start_plugin()
    old.wait_for_log(STANDING_BY)
    new.wait_for_log(PAUSED)
    assert len(rig.list_plugin_sockets()) == 3
    assert (old.stop(), new.stop()) == (0, 0)
    assert count(old) == [0, 1, 0]
    assert count(new)[1:] == [0, 0]


def test_standalone_plugin_lingers_only_beside_a_peer_and_has_no_clean_up_to_pause(rig):
    rig.set_constants(LINGER_SECONDS=600, QUIET_SECONDS=0, ALLOCATE_SECONDS=600)
    old = rig.start_plugin("--standalone")
    new = rig.start_plugin("--standalone")
    old.wait_for_log(STANDING_BY)
    old.popen.terminate()
    until(lambda: len(rig.list_plugin_sockets()) == 2)
    assert keeps_running(old, 1)
    assert new.stop() == 0
    assert PAUSED not in new.log()


def test_plugin_that_returns_from_standing_by_reports_at_once_and_only_then(rig):
    rig.set_constants(REPORT_SECONDS=600, REQUESTED_REPORT_SECONDS=0, REPORT_PAUSE_SECONDS=0)
    old = rig.start_plugin()
    rig.restart_kubelet()
    assert stays(lambda: count_reports(rig) == 1, 1)
    new = rig.start_plugin()
    old.wait_for_log(STANDING_BY)
    until(lambda: count_reports(rig) == 2)
    new.stop(signal.SIGKILL)
    until(lambda: count_reports(rig) == 3)


PLUGIN_THAT_PAUSES_AFTER_A_LOOK = """
import os, time
import ascend_device_plugin as plugin

def look_and_pause(*arguments, look=plugin.list_other_plugins):
    others = look(*arguments)
    if os.path.exists("pause"):
        os.rename("pause", "paused")
        while os.path.exists("paused"):
            time.sleep(0.01)
    return others

plugin.list_other_plugins = look_and_pause
plugin.run()
"""


def test_successor_that_comes_just_after_a_look_at_the_peers_keeps_its_place(rig):
    rig.command = [sys.executable, "-c", PLUGIN_THAT_PAUSES_AFTER_A_LOOK]
    old = rig.start_plugin("--standalone")
    (rig.directory / "pause").touch()
    (rig.kubelet.directory / "any-change").touch()
    until((rig.directory / "paused").exists)
    rig.start_plugin("--standalone")
    (rig.directory / "paused").unlink()
    until(lambda: STANDING_BY in old.log() or len(rig.kubelet.registrations) > 2)
    assert len(rig.kubelet.registrations) == 2
