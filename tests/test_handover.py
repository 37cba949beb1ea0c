"""Two plugins on one node: updates, stand-by, and conflicts. tests/e2e repeats the main stories."""

import signal
import socket
import time
from contextlib import contextmanager

import pytest

import ascend_device_plugin as plugin
from testbed.apiserver import Fault
from testbed.driver import PRESETS
from testbed.process import MODULE, until
from testbed.rig import fetch
from testbed.scheduler import LOCK, format_lock
from tests.allocation import FOR_EVER, whole
from tests.checking import check, status_of
from tests.helpers import HEALTHY, UNHEALTHY, stays

OLD, USUAL, NEWEST = "1.23.6", "1.34.3", "1.37.0"  # one for each set of rules on two plugins
RELEASE_0_2_0 = "38813ad"
HANDSHAKE = "hami.io/node-handshake-Ascend910B3"


def assert_serves(rig, name="job"):
    until(lambda: stays(rig.kubelet.is_settled, 0.3))
    assert rig.run_pod(name, rig.ask(5)) == [whole(5)]
    rig.delete_pod(name)


@contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(path))
        other.listen()
        yield


@pytest.mark.parametrize(
    ("phase", "facts", "expected"),
    [
        ("WAITING", "", "REGISTERING"),
        ("WAITING", "has_recent_peer", "WAITING"),
        ("WAITING", "has_peer has_recent_peer is_displaced has_api_access", "REGISTERING"),
        ("WAITING", "has_peer should_stop", "STOPPED"),
        ("REGISTERING", "", "REGISTERING"),
        ("REGISTERING", "has_peer is_displaced", "STANDING_BY"),
        ("SERVING", "is_registered has_peer", "SERVING"),
        ("SERVING", "", "REGISTERING"),
        ("SERVING", "is_registered has_peer is_displaced", "STANDING_BY"),
        ("SERVING", "is_registered has_conflict", "CONFLICT"),
        ("SERVING", "is_registered should_stop", "STOPPED"),
        ("SERVING", "is_registered has_peer should_stop", "SERVING"),
        ("STANDING_BY", "has_peer is_displaced should_stop", "STANDING_BY"),
        ("STANDING_BY", "has_peer is_displaced should_stop is_quiet", "STOPPED"),
        ("STANDING_BY", "has_peer is_displaced is_quiet", "STANDING_BY"),
        ("STANDING_BY", "is_registered", "REGISTERING"),
        ("CONFLICT", "has_conflict has_api_access", "CONFLICT"),
        ("CONFLICT", "has_recent_peer", "WAITING"),
        ("CONFLICT", "", "REGISTERING"),
    ],
)
def test_table_of_the_hand_over(phase, facts, expected):
    observed = plugin.Observed(**dict.fromkeys(facts.split(), True))
    assert plugin.next_phase(plugin.Phase[phase], observed).name == expected


# --- Updates ---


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
    try:
        rig.command = rig.check_out(RELEASE_0_2_0)
    except RuntimeError:
        pytest.skip("this copy lacks the history that has release 0.2.0")
    rig.start_plugin()
    rig.command = MODULE
    update()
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


# --- Conflicts ---


@pytest.mark.parametrize("name", ["Ascend910B3.sock", "ascend-1980.sock", "Ascend-0123abcd-my-npus.sock"])
def test_no_chip_is_offered_beside_a_plugin_with_another_resource_name(rig, name):
    rig.set_constants(ABSENCE_SECONDS=0.5)
    with listening(rig.kubelet.directory / name), listening(rig.kubelet.directory / "nvidia-gpu.sock"):
        rig.launch_plugin("--standalone", f"--metrics_address={rig.metrics_address}")
        assert name in until(lambda: rig.events("PluginConflict"))[0]
        status, reason = fetch(f"http://{rig.metrics_address}/readyz")
        assert (status, "remove" in reason, rig.kubelet.registrations) == (503, True, [])
        check(rig.launch_plugin("--standalone", "--check"), 1, f"fail kubelet: .*{name}")
    with listening(rig.kubelet.directory / "nvidia-gpu-shared.sock"):
        until(lambda: status_of(rig, "/readyz") == 200)


def test_chips_are_withdrawn_when_such_a_plugin_comes_later(rig):
    rig.set_constants(ABSENCE_SECONDS=0.5)
    rig.start_plugin()
    with listening(rig.kubelet.directory / "Ascend910.sock"):
        until(lambda: not rig.kubelet.devices)
        until(lambda: rig.list_plugin_sockets() == ["Ascend910.sock"])  # the stream ends first
    until(lambda: rig.offer(0) == HEALTHY)


@pytest.mark.parametrize(
    ("preset", "first", "second"),
    [("910B", [], ["--standalone"]), ("310P Duo", [], ["--standalone"]), ("310P Duo", ["--standalone"], [])],
    ids=["other-name", "same-name", "to-a-scheduler"],
)
def test_other_mode_waits_until_the_old_plugin_and_its_pods_are_gone(make_rig, preset, first, second):
    rig = make_rig(PRESETS[preset])
    rig.set_constants(ABSENCE_SECONDS=0.2)
    old = rig.start_plugin(*first)
    rig.run_pod("job", rig.ask(2))
    new = rig.launch_plugin(*second)
    new.wait_for_log("offering no chips: .*remove")
    old.stop()
    new.wait_for_log("offering no chips: .*pod")
    assert stays(lambda: len(rig.kubelet.registrations) == 1, 1.5)
    rig.delete_pod("job")
    rig.wait_for_registration(2)


def test_plugin_does_not_return_from_standing_by_while_a_pod_of_the_other_mode_runs(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.set_constants(ABSENCE_SECONDS=0.2)
    ours = rig.start_plugin("--standalone")
    pod = rig.assign("job", rig.ask(2))
    with listening(rig.directory / "other"):
        (rig.directory / "other").rename(rig.kubelet.directory / "Ascend310P.sock")
        ours.wait_for_log("standing by")
        rig.kubelet.record(pod, "c0", [f"{rig.driver.uuid(2)}-0"])
        rig.kubelet.start_containers(pod)
    ours.wait_for_log("offering no chips: .*pod")
    until(lambda: not rig.kubelet.devices)


def test_pod_on_a_pre_made_vnpu_or_a_gpu_keeps_no_chip_from_being_offered(rig):
    for name, resource in (("vnpu", "huawei.com/Ascend910-5c.1cpu.16g"), ("gpu", "nvidia.com/gpu")):
        pod = rig.api.create_pod({"metadata": {"name": name, "namespace": "default"}, "spec": {"containers": []}})
        rig.kubelet.record(pod, "c0", ["device-0"], resource=resource)
        (rig.kubelet.cgroups / f"pod{pod['metadata']['uid']}/sandbox").mkdir(parents=True)
    rig.start_plugin("--standalone")
    assert len(rig.kubelet.healthy()) == 8
