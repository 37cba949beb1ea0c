"""The edges of serving beside another plugin, each of which one condition guards."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

import ascend_device_plugin as plugin
import deviceplugin_pb2 as pb
from testbed.process import until
from tests.allocation import SMALL
from tests.helpers import chip, load_config, snapshot_of, stays
from tests.restarts import keeps_running

PAUSED = "clean-up is paused while another"
STANDING_BY = "standing by until"
STILL_RUNNING = "another device plugin is still running"


@pytest.mark.parametrize(
    ("resource", "device_id", "looks_free"),
    [("huawei.com/Ascend910", "Ascend910-0", False), ("huawei.com/ascend-1980", "ascend-1980-0", True)],
)
def test_chip_that_is_held_under_another_standalone_name_would_look_free(resource, device_id, looks_free):
    snapshot = snapshot_of([chip(0)], load_config(standalone=True))
    assert plugin.would_look_free(resource, [device_id], snapshot) == looks_free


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


def test_calls_cannot_hold_up_the_exit_for_ever(rig):
    rig.set_constants(NEXT_CALL_SECONDS=600, ALLOCATE_SECONDS=0)
    daemon = rig.start_plugin("--standalone")
    rig.run_pod("job", rig.ask(0))
    assert daemon.stop() == 0


def test_standalone_plugin_answers_other_callers_and_keeps_the_kubelets_stream(rig):
    rig.start_plugin("--standalone")
    stream = rig.kubelet.plugin.ListAndWatch(pb.Empty())
    assert len(next(stream).devices) == 8
    stream.cancel()
    assert stays(lambda: len(rig.kubelet.registrations) == 1, 0.5)
    rig.driver.set(0, health=2)
    until(lambda: len(rig.kubelet.healthy()) == 7)


@pytest.mark.parametrize(
    ("seconds_left", "is_opened", "is_alive"), [(600, False, True), (0, False, False), (0, True, True)]
)
def test_stream_counts_as_alive_while_it_is_open_or_may_still_open(seconds_left, is_opened, is_alive):
    assert plugin.DeviceStream(plugin.Deadline(seconds_left), is_opened).is_alive() == is_alive


def test_action_after_a_call_that_has_ended_runs_at_once():
    done = []
    plugin.run_after_call(SimpleNamespace(add_callback=lambda action: False), lambda: done.append(True))
    assert done == [True]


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


def test_exit_waits_for_the_call_about_a_pods_next_container(rig):
    rig.set_constants(NEXT_CALL_SECONDS=600)
    daemon = rig.start_plugin("--standalone")
    rig.run_pod("job", rig.ask(0))
    daemon.popen.terminate()
    assert keeps_running(daemon, 1.5)


def test_pause_before_the_next_register_holds_until_the_kubelet_is_new(rig):
    rig.set_constants(**{"KubeletRegistration.FIRST_PAUSE_SECONDS": 20})
    rig.start_plugin()
    rig.kubelet.hang_up()
    assert stays(lambda: len(rig.kubelet.registrations) == 1, 1)
    rig.kubelet.restart()
    until(lambda: len(rig.kubelet.registrations) == 2, 15)


def test_without_a_kubelet_the_log_says_so_and_nothing_is_cleaned_up(rig):
    daemon = rig.start_plugin("--check_idle_vnpu_interval=1")
    rig.kubelet.stop()
    daemon.wait_for_log("waiting for the kubelet to create")
    leak = rig.driver.create_vnpu(0, SMALL)
    assert stays(lambda: leak in rig.driver.vnpus(), 3)


def test_plugin_that_returns_from_standing_by_reports_at_once_and_only_then(rig):
    def count_reports():
        return sum(request.startswith("PATCH /api/v1/nodes/") for request in rig.api.requests)

    rig.set_constants(REPORT_SECONDS=600, REQUESTED_REPORT_SECONDS=0, REPORT_PAUSE_SECONDS=0)
    old = rig.start_plugin()
    rig.restart_kubelet()
    assert stays(lambda: count_reports() == 1, 1)
    new = rig.start_plugin()
    old.wait_for_log(STANDING_BY)
    until(lambda: count_reports() == 2)
    new.stop(signal.SIGKILL)
    until(lambda: count_reports() == 3)


def test_pod_of_the_other_mode_that_shows_up_later_does_not_take_a_serving_plugin_off_the_node(rig):
    rig.start_plugin()
    job = rig.assign("job", rig.ask(0), lock=False)
    rig.kubelet.record(job, "c0", ["Ascend910-0"], resource="huawei.com/Ascend910")
    rig.kubelet.make_sandbox(job)
    rig.restart_kubelet()
    assert stays(lambda: len(rig.kubelet.healthy()) == 32 and not rig.events("PluginConflict"), 1)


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
