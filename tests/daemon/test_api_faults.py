"""The API server fails or refuses, and node locks go stale."""

import threading
import time

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.scheduler import LOCK, format_lock
from tests.allocation import FOR_EVER, envs_of, wait_for_outcome, whole
from tests.helpers import UNHEALTHY, stays

HANDSHAKE = "hami.io/node-handshake-Ascend910B3"
DENIAL = 'admission webhook "guard.example" denied the request: these annotations are protected'


def test_long_outage_fails_the_pod_in_the_end_and_its_lock_goes(rig):
    rig.set_constants(ALLOCATE_SECONDS=4, LOCK_GRACE_SECONDS=1)
    rig.start_with_metrics()
    rig.api.faults.append(Fault("GET /api/v1/pods", times=FOR_EVER, status=503))
    with pytest.raises(AdmissionError, match="the API server answered 503 .*; recreate the pod"):
        rig.admit(rig.assign("job", rig.ask(1)))
    assert len(rig.api.requests) < 50  # it backed off
    rig.api.faults.clear()
    wait_for_outcome(rig, "api_error")
    until(lambda: not rig.lock(), 20)


@pytest.mark.slow
def test_heartbeat_answers_the_handshake_on_its_timer_and_never_breaks_a_waiting_pods_lock(rig):
    rig.set_constants(REPORT_SECONDS=5, REPORT_JITTER_SECONDS=0, LOCK_GRACE_SECONDS=1)
    rig.start_plugin()
    rig.assign("waiting", rig.ask(0))
    rig.annotate_node({HANDSHAKE: "Requesting_2026-03-02 10:00:00"})
    assert stays(lambda: rig.node_annotations()[HANDSHAKE].startswith("Requesting"), 2)
    until(lambda: rig.node_annotations()[HANDSHAKE].startswith("Reported_"))
    until(lambda: rig.api.requests.count("GET /api/v1/namespaces/default/pods/waiting") >= 2)
    assert not any(request.startswith("GET /api/v1/pods") for request in rig.api.requests)
    assert rig.lock()


@pytest.mark.slow
def test_stale_locks_are_released_after_a_grace_and_by_compare_and_swap(rig):
    rig.set_constants(REPORT_SECONDS=1, REPORT_JITTER_SECONDS=0, LOCK_GRACE_SECONDS=1)
    rig.start_plugin()
    rig.assign("running", rig.ask(0), lock=False)
    rig.update_pod("running", {"status": {"phase": "Running"}})
    rig.assign("refused", rig.ask(1), lock=False)
    rig.update_pod("refused", {"metadata": {"annotations": {"hami.io/bind-phase": "failed"}}})
    pulling = rig.assign("pulling", rig.ask(3), lock=False)
    rig.set_status(pulling, containerStatuses=[{"name": "c0", "state": {"waiting": {"reason": "ContainerCreating"}}}])
    for name in ("gone", "running", "refused", "pulling"):
        lock = format_lock(name, age_seconds=100, fraction=".123456789")
        locked_at = time.monotonic()
        rig.annotate_node({LOCK: lock})
        until(lambda: not rig.lock())
        assert time.monotonic() - locked_at >= 1
        until(lambda lock=lock: any(lock in event for event in rig.events("DeadLockReleased")))

    rig.assign("next", rig.ask(2), lock=False)
    next_lock = format_lock("next")
    rig.api.faults.append(Fault("GET .*/pods/replaced", after=lambda: rig.annotate_node({LOCK: next_lock})))
    rig.annotate_node({LOCK: format_lock("replaced")})
    until(lambda: rig.lock() == next_lock)
    assert stays(lambda: rig.lock() == next_lock, 1)


def test_allocate_rides_out_each_kind_of_error(rig):
    rig.start_with_metrics()
    faults = [Fault(method, times=2, status=s) for s in (401, 403, 429, 500, 503) for method in ("GET", "PATCH")]
    faults += [Fault("PATCH .*/pods/", status=409), Fault("/nodes/", times=3, status=500)]
    faults += [Fault("PATCH .*/pods/", times=2, lose_reply=True), Fault("PATCH .*/nodes/", lose_reply=True)]
    faults += [Fault("PATCH .*/nodes/", status=409)]
    for number, fault in enumerate(faults):
        rig.api.faults.append(fault)
        assert rig.run_pod(f"job-{number}", rig.ask(1), rig.ask(2)) == [whole(1), whole(2)]
        until(lambda fault=fault: fault.times == 0)
        rig.delete_pod(f"job-{number}")
    until(lambda: rig.scrape("ascend_device_plugin_api_errors_total", code=503) == [4])
    assert not rig.events("DeadLockReleased")


@pytest.mark.parametrize("webhook", ["undoes", "denies", "is-down", "hangs"])
def test_webhook_that_stops_our_patch_costs_no_slice_and_no_lock(rig, webhook):
    daemon = rig.start_plugin()
    assigned = {}

    def undo():
        for name, annotations in list(assigned.items()):
            served = {"hami.io/Ascend910B3-devices-served": None}
            rig.update_pod(name, {"metadata": {"annotations": {**annotations, **served}}})

    behaviours = {
        "undoes": {"after": undo},
        "denies": {"status": 403, "message": DENIAL},
        "is-down": {"status": 500, "message": 'failed calling webhook "guard.example": connection refused'},
        "hangs": {"delay": 60, "status": 500},
    }
    rig.api.faults.append(Fault("PATCH .*/pods/", times=FOR_EVER, **behaviours[webhook]))
    for number in range(3):
        pod = rig.assign(f"job-{number}", rig.ask(number), rig.ask(7))
        assigned[f"job-{number}"] = pod["metadata"]["annotations"]
        assert envs_of(rig.kubelet.admit(pod)) == [whole(number), whole(7)]  # it stays Pending, as during a pull
        until(lambda: not rig.lock(), 9)  # sooner than a request's timeout, or the release of stale locks
    if webhook == "denies":
        assert "ClusterRole" not in daemon.wait_for_log(DENIAL)


def test_missing_permission_is_quoted_and_blamed(rig):
    rig.start_plugin()
    rig.api.forbidden.add("list pods")
    with pytest.raises(AdmissionError, match='403 .*cannot list resource "pods".*ClusterRole'):
        rig.admit(rig.assign("job", rig.ask(0)))


def test_lock_of_a_pod_deleted_during_its_call_goes(rig):
    rig.start_plugin()
    rig.api.faults.append(Fault("PATCH .*/pods/", before=lambda: rig.api.delete_pod("job")))
    rig.kubelet.admit(rig.assign("job", rig.ask(1)))
    until(lambda: not rig.lock())
    assert not rig.events("DeadLockReleased")


def test_retry_after_is_honored(rig):
    rig.start_plugin()
    times = []
    for status in (429, 0):
        fault = Fault("GET /api/v1/pods", status=status, retry_after=1, before=lambda: times.append(time.monotonic()))
        rig.api.faults.append(fault)
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]
    assert times[1] - times[0] >= 1


def test_retry_after_for_an_event_delays_only_events(rig):
    rig.start_plugin()
    rig.api.faults.append(Fault("POST", status=429, retry_after=999))
    rig.driver.set(7, health=2)
    until(lambda: rig.api.faults[0].times == 0 and rig.offer(7) == UNHEALTHY)
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]
    assert rig.kubelet.allocate_seconds < 10
    assert not rig.events("ChipFenced")


@pytest.mark.slow
def test_allocate_and_the_report_outlast_a_restart_of_the_api_server(rig):
    daemon = rig.start_plugin()
    rig.api.stop()
    rig.driver.set(7, health=2)
    daemon.wait_for_log("cannot report on the node: no answer from the API server")
    threading.Timer(1, rig.api.start).start()
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]
    until(lambda: rig.offer(7) == UNHEALTHY and rig.events("ChipFenced"))
    daemon.wait_for_log("reporting on the node again")


def test_works_without_the_permission_to_create_events_and_says_so_once(rig):
    rig.api.forbidden.add("create events")
    daemon = rig.start_plugin()
    for physical_id in (0, 1):
        rig.driver.set(physical_id, health=2)
    until(lambda: sum("POST" in request for request in rig.api.requests) == 2)
    assert rig.run_pod("job", rig.ask(2)) == [whole(2)]
    assert "examples/events-role.yaml" in daemon.wait_for_log("events are disabled")
    assert daemon.log().count("events are disabled") == 1


@pytest.mark.slow
def test_outage_costs_at_most_30_requests_in_30_seconds_and_no_slower_allocate_after_it(rig):
    daemon = rig.start_plugin()
    rig.run_pod("running", rig.ask(7))
    rig.api.faults.append(Fault(times=FOR_EVER, status=503))
    rig.driver.set(7, health=2)  # a report and events are now waiting
    daemon.wait_for_log("chip 7 .* unhealthy")
    before = len(rig.api.requests)
    assert stays(lambda: len(rig.api.requests) - before <= 30, 30), rig.api.requests[before:]
    rig.api.faults.clear()
    assert envs_of(rig.admit(rig.assign("job", rig.ask(1)))) == [whole(1)]
    assert rig.kubelet.prefer_seconds + rig.kubelet.allocate_seconds < 2
    until(lambda: rig.offer(7) == UNHEALTHY and rig.events("ChipFenced") and not rig.lock())


def test_retry_after_that_outlasts_the_deadline_is_not_waited_for(rig):
    rig.set_constants(ALLOCATE_SECONDS=3)
    rig.start_plugin()
    rig.api.faults.append(Fault("GET /api/v1/pods", status=429, retry_after=10))
    rig.kubelet.add_pod(rig.assign("job", rig.ask(1)))
    with pytest.raises(AdmissionError, match="429"):
        rig.kubelet.allocate(rig.kubelet.healthy()[:1])


def test_lock_that_was_released_is_not_looked_into_again_while_reports_fail(rig):
    rig.set_constants(REPORT_SECONDS=1, REPORT_JITTER_SECONDS=0, LOCK_GRACE_SECONDS=0.1)
    rig.annotate_node({LOCK: format_lock("gone")})
    rig.start_plugin().wait_for_log("released the node lock")
    rig.api.faults.append(Fault("PATCH .*/nodes/", times=FOR_EVER, status=400))
    rig.api.requests.clear()
    assert stays(lambda: not any(request.startswith("GET /api/v1/nodes/") for request in rig.api.requests), 2.5)
