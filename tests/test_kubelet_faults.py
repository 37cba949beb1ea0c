"""The kubelet, other plugins and signals. tests/e2e repeats the main stories under a real kubelet."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from testbed.apiserver import Fault
from testbed.kubelet import AdmissionError
from testbed.process import until
from tests.helpers import stays


def wait_for_registration(rig, number):
    until(lambda: len(rig.kubelet.registrations) >= number and len(rig.kubelet.healthy()) == 32)


def test_waits_for_a_kubelet_that_has_never_run(rig):
    rig.kubelet.stop()
    rig.kubelet.folder.rmdir()
    daemon = rig.launch_plugin()
    daemon.wait_for_log("WARNING cannot serve")
    rig.kubelet.start()
    wait_for_registration(rig, 1)
    assert daemon.stop(signal.SIGINT) == 0


@pytest.mark.slow
def test_registers_again_after_every_mishap_and_leaks_nothing(rig):
    daemon = rig.start_plugin()
    footprints = []
    for _ in range(5):
        for mishap in rig.list_kubelet_mishaps():
            registrations = len(rig.kubelet.registrations)
            mishap()
            wait_for_registration(rig, registrations + 1)
        footprints.append(daemon.footprint())
    assert rig.run_pod("job", rig.ask(5)) == [{"ASCEND_VISIBLE_DEVICES": "5"}]
    assert all(footprints[-1][figure] <= footprints[0][figure] + 6 for figure in ("threads", "descriptors"))
    assert sorted(path.name for path in rig.kubelet.folder.iterdir()) == ["Ascend910B3.sock", "kubelet.sock"]
    assert daemon.stop(signal.SIGQUIT) == 0


def test_kubelet_that_restarts_during_a_call_gets_the_same_answer_again(rig):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(3), rig.ask(4))
    rig.api.faults.append(Fault("PATCH .*/pods/", after=lambda: (rig.kubelet.restart(), time.sleep(0.3))))
    with pytest.raises(AdmissionError):
        rig.kubelet.admit(pod)
    wait_for_registration(rig, 2)
    assert [reply.envs["ASCEND_VISIBLE_DEVICES"] for reply in rig.admit(pod).values()] == ["3", "4"]


def test_abandoned_call_that_read_a_stale_pod_uncounts_nothing(rig):
    rig.start_plugin()
    rig.assign("job", rig.ask(3, init=True), rig.ask(4))
    rig.kubelet.held["default", "job"] = {}
    rig.api.stale_cache, ids = dict(rig.api.objects), rig.kubelet.healthy()[:1]
    assert rig.kubelet.allocate(ids).envs["ASCEND_VISIBLE_DEVICES"] == "3"
    rig.api.faults.append(Fault("PATCH .*/pods/", after=lambda: (rig.kubelet.restart(), time.sleep(0.3))))
    with pytest.raises(AdmissionError):
        rig.kubelet.allocate(ids)
    wait_for_registration(rig, 2)
    assert rig.kubelet.allocate(ids).envs["ASCEND_VISIBLE_DEVICES"] == "4"


@pytest.mark.slow
def test_registration_that_no_stream_follows_is_repeated(rig, monkeypatch):
    monkeypatch.setattr(rig.kubelet, "_watch", lambda *_: monkeypatch.undo())
    rig.launch_plugin()
    wait_for_registration(rig, 2)
    assert len(rig.kubelet.registrations) == 2


@pytest.mark.parametrize("leaver", [0, 1], ids=["old-exits", "new-exits"])
def test_two_live_plugins_do_not_fight_and_the_survivor_serves(rig, leaver):
    daemons = [rig.start_plugin(), rig.start_plugin()]
    assert stays(lambda: len(rig.kubelet.registrations) == 2, 1.5)
    assert daemons[leaver].stop() == 0
    rig.kubelet.hang_up()
    wait_for_registration(rig, 3)
    until(lambda: stays(rig.kubelet.healthy, 0.3))
    assert rig.run_pod("job", rig.ask(5)) == [{"ASCEND_VISIBLE_DEVICES": "5"}]


def test_sigterm_lets_the_call_in_flight_finish_and_releases_its_lock(rig):
    daemon = rig.start_plugin()
    rig.api.faults.append(Fault("PATCH .*/pods/", delay=1))
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(rig.admit, rig.assign("job", rig.ask(4)))
        until(lambda: "PATCH /api/v1/namespaces/default/pods/job" in rig.api.requests)
        assert daemon.stop() == 0
    assert dict(replies.result()["c0"].envs) == {"ASCEND_VISIBLE_DEVICES": "4"}
    assert not rig.lock()


@pytest.mark.slow
def test_sigkill_at_each_step_of_allocate_gives_no_other_pod_the_slice(rig):
    def kill():
        rig.plugin.stop(signal.SIGKILL)

    points = [Fault("GET .*/nodes/", before=kill, status=500), Fault("GET /api/v1/pods", before=kill)]
    points += [Fault("PATCH .*/pods/", before=kill, status=500), Fault("PATCH .*/pods/", after=kill)]
    rig.start_plugin()
    for number, fault in enumerate(points):
        rig.api.faults.append(fault)
        victim = rig.assign(f"victim-{number}", rig.ask(0, template="vir10_3c_32g"), rig.ask(1))
        with suppress(AdmissionError):
            rig.kubelet.admit(victim)  # not rig.admit: the API server may not yet know that the pod has failed
        rig.plugin.wait()
        rig.start_plugin()
        heir = rig.assign(f"heir-{number}", rig.ask(4 + number), lock=False)
        assert dict(rig.admit(heir)["c0"].envs) == {"ASCEND_VISIBLE_DEVICES": str(4 + number)}
        rig.api.update(rig.api.pod_path(f"victim-{number}"), {"status": {"phase": "Failed"}})
    until(lambda: not rig.lock())


def test_dead_thread_ends_the_process(rig):
    plant = "def step(self): raise RuntimeError('planted by a ' + 'test')"
    rig.command = [sys.executable, "-c", f"import ascend_device_plugin as p\n{plant}\np.Sweeper.step = step\np.run()"]
    daemon = rig.launch_plugin()
    assert daemon.wait() == 1
    assert "sweeper" in daemon.wait_for_log("died, so the plugin exits")
