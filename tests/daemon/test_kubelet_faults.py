"""The kubelet, other plugins and signals. tests/e2e repeats the main stories under a real kubelet."""

import fcntl
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.apiserver import Fault
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import run, until
from tests.allocation import LARGE, envs_of, whole
from tests.helpers import BOTH_MODES, stays
from tests.preludes import drop_capabilities
from tests.restarts import keeps_running

F_SETPIPE_SZ = 1031
FAILING_INOTIFY = "#include <errno.h>\nint inotify_init1(int flags) { errno = EMFILE; return -1; }"


def test_waits_for_a_kubelet_that_has_never_run_and_reports_nothing_meanwhile(rig):
    rig.kubelet.stop()
    rig.kubelet.directory.rmdir()
    daemon = rig.launch_plugin()
    daemon.wait_for_log("WARNING .*device-plugins")
    assert stays(lambda: not rig.node_annotations(), 1.5)
    rig.kubelet.start()
    rig.wait_for_registration(1)
    assert len(until(rig.report)) == 8
    assert daemon.stop(signal.SIGINT) == 0


def test_registers_again_after_every_mishap_and_leaks_nothing(rig):
    daemon = rig.start_plugin()
    footprints = []
    for _ in range(3):
        for mishap in rig.list_kubelet_mishaps():
            registrations = len(rig.kubelet.registrations)
            mishap()
            rig.wait_for_registration(registrations + 1)
        footprints.append(daemon.footprint())
    assert rig.run_pod("job", rig.ask(5)) == [whole(5)]
    assert all(footprints[-1][figure] <= footprints[0][figure] + 6 for figure in ("threads", "descriptors"))
    names = sorted(path.name for path in rig.kubelet.directory.iterdir())
    assert names == [
        rig.kubelet.registrations[-1].endpoint,
        "Ascend910B3.sock",
        "ascend-device-plugin",
        "kubelet.sock",
        "kubelet_internal_checkpoint",
    ]
    assert daemon.stop(signal.SIGQUIT) == 0


def test_deleted_socket_is_noticed_through_inotify(rig):
    rig.set_constants(TICK_SECONDS=600, FIRST_STREAM_SECONDS=600, **{"Wakeup.UNWATCHED_SECONDS": 600})
    rig.start_plugin()
    assert stays(lambda: len(rig.kubelet.registrations) == 1, 1)
    (rig.kubelet.directory / "Ascend910B3.sock").unlink()
    rig.wait_for_registration(2)


@pytest.mark.no_fork
def test_without_inotify_it_warns_and_polls(rig):
    library = rig.directory / "failing-inotify.so"
    run("cc", "-shared", "-fPIC", "-o", library, "-xc", "-", stdin=FAILING_INOTIFY)
    rig.environment["LD_PRELOAD"] = str(library)
    rig.start_plugin().wait_for_log("WARNING .*inotify.*Too many open files")
    (rig.kubelet.directory / "Ascend910B3.sock").unlink()
    rig.wait_for_registration(2)


def test_sighup_fails_no_queued_pod(rig):
    daemon = rig.start_plugin()
    pods = [rig.assign(f"job-{n}", rig.ask(n), rig.ask(7 - n), lock=False) for n in range(4)]
    for n, pod in enumerate(pods):
        daemon.popen.send_signal(signal.SIGHUP)
        assert envs_of(rig.admit(pod)) == [whole(n), whole(7 - n)]


def test_kubelet_that_restarts_during_a_call_gets_the_same_answer_again(rig):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(3), rig.ask(4))
    rig.kubelet.add_pod(pod)
    rig.api.faults.append(Fault("GET /api/v1/pods", before=rig.kubelet.restart))
    with pytest.raises(AdmissionError):
        rig.kubelet.allocate(rig.kubelet.healthy()[:1])
    rig.wait_for_registration(2)
    assert envs_of(rig.admit(pod)) == [whole(3), whole(4)]


def test_reply_that_the_kubelet_never_recorded_is_given_again(rig):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(3, template=LARGE))
    rig.kubelet.add_pod(pod)
    lost = rig.kubelet.allocate(rig.kubelet.healthy()[:1])
    rig.restart_kubelet()
    assert envs_of(rig.admit(pod)) == [dict(lost.envs)]


@pytest.mark.slow
def test_registration_that_no_stream_follows_is_repeated(rig, monkeypatch):
    monkeypatch.setattr(rig.kubelet, "_watch", lambda *_: monkeypatch.undo())
    rig.launch_plugin()
    until(rig.kubelet.healthy)
    assert len(rig.kubelet.registrations) == 2


def test_sigterm_lets_the_call_in_flight_finish_and_releases_its_lock(rig):
    daemon = rig.start_plugin()
    slow_list = Fault("GET /api/v1/pods", times=2, delay=1)
    rig.api.faults.append(slow_list)
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(rig.admit, rig.assign("job", rig.ask(4)))
        until(lambda: slow_list.times == 0)
        assert daemon.stop() == 0
    assert envs_of(replies.result()) == [whole(4)]
    assert not rig.lock()
    assert rig.api.pod_annotations("job")["hami.io/bind-phase"] == "success"


def test_sigkill_at_each_step_of_allocate_gives_no_other_pod_the_slice(rig):
    def kill():
        rig.plugin.stop(signal.SIGKILL)

    points = [Fault("GET /api/v1/pods", before=kill), Fault("GET .*/nodes/", before=kill, status=500)]
    points += [Fault("PATCH .*/pods/", before=kill, status=500), Fault("PATCH .*/pods/", after=kill)]
    rig.set_constants(LOCK_GRACE_SECONDS=1)
    rig.start_plugin()
    for number, fault in enumerate(points):
        rig.api.faults.append(fault)
        victim = rig.assign(f"victim-{number}", rig.ask(0, template=LARGE), rig.ask(1))
        with suppress(AdmissionError):
            rig.kubelet.admit(victim)  # not rig.admit: the API server may not yet know that the pod has failed
        rig.plugin.wait()
        rig.start_plugin()
        heir = rig.assign(f"heir-{number}", rig.ask(4 + number), lock=False)
        assert envs_of(rig.admit(heir)) == [whole(4 + number)]
        rig.set_status(victim, phase="Failed")
        until(lambda number=number: rig.api.pod_annotations(f"heir-{number}")["hami.io/bind-phase"] == "success")
        until(lambda: not rig.lock())


def test_pods_are_served_while_nobody_reads_the_log_and_few_lines_are_kept(rig):
    os.mkfifo(rig.directory / "stderr")
    with open(rig.directory / "stderr", "r+b", buffering=0) as pipe:
        fcntl.fcntl(pipe, F_SETPIPE_SZ, 4096)
        os.set_blocking(pipe.fileno(), False)
        rig.set_constants(MAX_WAITING_LOG_LINES=20)
        rig.command = ["sh", "-c", 'exec "$@" 2>stderr', "sh", *rig.command]
        daemon = rig.start_plugin("--v=9")
        for number in range(30):
            assert rig.run_pod(f"job-{number}", rig.ask(number % 8)) == [whole(number % 8)]
            rig.delete_pod(f"job-{number}")
        log = bytearray()

        def read_on():
            log.extend(pipe.read(1 << 16) or b"")
            daemon.popen.send_signal(signal.SIGHUP)  # for one more line
            return b"config reloaded" in log

        until(read_on, every=0.2)
        assert log.count(b"container c0") < 30


def test_dead_thread_ends_the_process(rig):
    plant = "def step(self): raise RuntimeError('planted by a ' + 'test')"
    program = f"import ascend_device_plugin as p\n{plant}\np.GarbageCollector.step = step\np.run()"
    rig.command = [sys.executable, "-c", program]
    daemon = rig.launch_plugin()
    assert daemon.wait() == 1
    daemon.wait_for_log("died, so the plugin exits")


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


def test_exit_waits_for_the_call_about_a_pods_next_container(rig):
    rig.set_constants(NEXT_CALL_SECONDS=600)
    daemon = rig.start_plugin("--standalone")
    rig.run_pod("job", rig.ask(0))
    daemon.popen.terminate()
    assert keeps_running(daemon, 1.5)


@BOTH_MODES
def test_daemon_gives_the_systems_error_for_kubelet_sock_and_registers_once_it_may(rig, mode):
    drop_capabilities(rig)
    (rig.kubelet.directory / "kubelet.sock").chmod(0)
    line = rig.launch_plugin(*mode).wait_for_log(r"(WARNING|ERROR).*kubelet\.sock")
    assert "Permission denied" in line and "is it running" not in line
    (rig.kubelet.directory / "kubelet.sock").chmod(0o700)
    rig.wait_for_registration(1)
