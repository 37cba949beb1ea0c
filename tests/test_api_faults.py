"""The API server fails, and node locks go stale."""

import threading
import time

import pytest

from testbed.apiserver import Fault
from testbed.kubelet import AdmissionError
from testbed.process import until
from testbed.scheduler import LOCK, format_lock
from tests.helpers import UNHEALTHY, stays


@pytest.mark.slow
def test_long_outage_fails_the_pod_in_the_end_and_its_lock_goes(rig):
    rig.start_plugin()
    outage = Fault("PATCH .*/pods/", times=float("inf"), status=503)
    rig.api.faults.append(outage)
    with pytest.raises(AdmissionError, match="pod default/job: the API server answered 503 .*; recreate the pod"):
        rig.admit(rig.assign("job", rig.ask(1)))
    assert len(rig.api.requests) < 50  # it backed off
    outage.times = 0
    until(lambda: not rig.lock())
    assert rig.api.pod_annotations("job")["hami.io/bind-phase"] == "failed"


@pytest.mark.slow
def test_heartbeat_answers_the_handshake_on_its_timer_and_never_breaks_a_waiting_pods_lock(rig):
    key = "hami.io/node-handshake-Ascend910B3"
    rig.start_plugin()
    rig.assign("waiting", rig.ask(0))
    rig.plugin.stop()
    rig.api.annotate_node({key: None})
    rig.start_plugin()
    until(lambda: key in rig.api.node_annotations())
    rig.driver.set(0, hang="temperature")
    rig.api.annotate_node({key: "Requesting_2026-03-02 10:00:00"})
    assert stays(lambda: rig.api.node_annotations()[key].startswith("Requesting"), 5)
    until(lambda: rig.api.node_annotations()[key].startswith("Reported_"), 60)
    assert "GET /api/v1/namespaces/default/pods/waiting" in rig.api.requests
    assert not any(request.startswith("GET /api/v1/pods") for request in rig.api.requests)
    assert rig.lock()


@pytest.mark.slow
def test_dead_locks_are_released_after_a_grace_and_by_compare_and_swap(make_rig):
    rigs = {case: make_rig() for case in ("gone", "past Pending", "already settled", "replaced")}
    next_lock = format_lock("next")
    replaced = rigs["replaced"]
    replaced.api.faults.append(Fault("GET .*/pods/job", after=lambda: replaced.api.annotate_node({LOCK: next_lock})))
    for case, status, phase in [("past Pending", "Running", "allocating"), ("already settled", "Pending", "failed")]:
        metadata = {"name": "job", "namespace": "default", "annotations": {"hami.io/bind-phase": phase}}
        rigs[case].api.create_pod({"metadata": metadata, "spec": {}, "status": {"phase": status}})
    for rig in rigs.values():
        rig.api.annotate_node({LOCK: format_lock("job", age_seconds=100)})
        rig.launch_plugin()
    assert stays(lambda: all(rig.lock() for rig in rigs.values()), 8)
    del rigs["replaced"]
    for case, rig in rigs.items():
        assert case in until(lambda rig=rig: rig.api.events("DeadLockReleased"))[0]
        assert not rig.lock()
    until(lambda: replaced.api.requests.count("PATCH /api/v1/nodes/npu-node-a") >= 2)
    assert stays(lambda: replaced.lock() == next_lock, 0.5)


def test_allocate_rides_out_each_kind_of_error(rig):
    rig.start_with_metrics()
    faults = [Fault(match, times=2, status=s) for s in (401, 403, 429, 500, 503) for match in ("GET", "PATCH")]
    faults += [Fault("PATCH .*/pods/", times=2, status=409), Fault("/nodes/", times=3, status=500)]
    faults += [Fault("PATCH .*/pods/", times=2, lose_reply=True), Fault("PATCH .*/nodes/", lose_reply=True)]
    faults += [Fault("PATCH .*/nodes/", status=409)]
    for number, fault in enumerate(faults):
        rig.api.faults.append(fault)
        envs = rig.run_pod(f"job-{number}", rig.ask(1), rig.ask(2))
        assert envs == [{"ASCEND_VISIBLE_DEVICES": "1"}, {"ASCEND_VISIBLE_DEVICES": "2"}]
        assert fault.times == 0
        rig.delete_pod(f"job-{number}")
    assert rig.scrape("ascend_device_plugin_api_errors_total", code=503) == [4]
    assert not rig.api.events("DeadLockReleased")


@pytest.mark.slow
def test_lock_of_a_pod_deleted_during_its_call_goes(rig):
    rig.start_plugin()
    rig.api.faults.append(Fault("PATCH .*/pods/", before=lambda: rig.api.delete_pod("job")))
    with pytest.raises(AdmissionError):
        rig.kubelet.admit(rig.assign("job", rig.ask(1)))
    assert "its pod is gone" in until(lambda: rig.api.events("DeadLockReleased"))[0]


def test_without_pod_resources_a_pod_that_failed_unnamed_passes_its_slice_to_no_other(make_rig):
    rig = make_rig(pod_resources=False)
    rig.start_plugin()
    first, second = (rig.assign(name, rig.ask(n), lock=False) for n, name in enumerate("ab"))
    rig.api.faults.append(Fault("GET /api/v1/pods", times=2, status=400))
    with pytest.raises(AdmissionError):
        rig.kubelet.admit(first)
    threading.Timer(2, rig.api.update, [rig.api.pod_path("a"), {"status": {"phase": "Failed"}}]).start()
    assert dict(rig.admit(second)["c0"].envs) == {"ASCEND_VISIBLE_DEVICES": "1"}


def test_retry_after_is_honoured(rig):
    rig.start_plugin()
    times = []
    for status in (429, 0):
        rig.api.faults.append(
            Fault("/pods/", status=status, retry_after=1, before=lambda: times.append(time.monotonic()))
        )
    rig.run_pod("job", rig.ask(1))
    assert times[1] - times[0] >= 1


@pytest.mark.slow
def test_long_retry_after_for_another_request_fails_no_pod(rig):
    rig.start_plugin()
    rig.api.faults.append(Fault("POST", status=429, retry_after=999))
    rig.driver.set(7, health=2)
    until(lambda: rig.api.faults[0].times == 0)
    assert rig.run_pod("job", rig.ask(1)) == [{"ASCEND_VISIBLE_DEVICES": "1"}]


def test_allocate_and_the_report_outlast_a_restart_of_the_api_server(rig):
    daemon = rig.start_plugin()
    rig.api.stop()
    rig.driver.set(7, health=2)
    daemon.wait_for_log("cannot report to the scheduler: no answer from the API server")
    threading.Timer(1, rig.api.start).start()
    assert rig.run_pod("job", rig.ask(1)) == [{"ASCEND_VISIBLE_DEVICES": "1"}]
    until(lambda: rig.offer(7) == UNHEALTHY and rig.api.events("ChipFenced"))
    daemon.wait_for_log("reporting to the scheduler again")


def test_works_on_without_the_right_to_create_events_and_says_so_once(rig):
    rig.api.forbidden.add("create events")
    daemon = rig.start_plugin()
    for physical_id in (0, 1):
        rig.driver.set(physical_id, health=2)
    until(lambda: sum("POST" in request for request in rig.api.requests) == 2)
    assert rig.run_pod("job", rig.ask(2)) == [{"ASCEND_VISIBLE_DEVICES": "2"}]
    assert daemon.log().count("working on without events") == 1
