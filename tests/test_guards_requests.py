"""The conditions that spare the API server, the kubelet and the driver a needless or stale question."""

import grpc
import pytest

from testbed.apiserver import Fault
from testbed.kubelet import AdmissionError
from testbed.process import until
from tests.allocation import SMALL, SOFT_HOME, envs_of, whole
from tests.helpers import stays

EVERY_SECOND = "--check_idle_vnpu_interval=1"
TWO_PASSES_SECONDS = 2.5


def count_consistent_lists(rig):
    lists = [request for request in rig.api.requests if request.startswith("GET /api/v1/pods")]
    return sum("resourceVersion=0" not in request for request in lists)


# --- Choosing the pod ---


def test_usual_pod_needs_only_the_cache_and_one_list_from_the_kubelet_and_causes_no_warning(rig):
    daemon = rig.start_plugin()
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]
    assert count_consistent_lists(rig) == 0
    assert rig.kubelet.list_calls == ["Allocate"]
    daemon.wait_for_log("pod default/job container c0: ")
    assert "ASCEND_VISIBLE_DEVICES" not in daemon.log().replace("ASCEND_VISIBLE_DEVICES=1", "")


def test_without_pod_resources_the_cache_is_not_trusted(make_rig):
    rig = make_rig(pod_resources=False)
    rig.start_plugin()
    rig.assign("deleted", rig.ask(1), lock=False)
    rig.api.freeze_cache()
    rig.api.delete_pod("deleted")
    assert rig.run_pod("job", rig.ask(2)) == [whole(2)]


def test_only_candidate_does_not_wait_for_rejections_to_show(make_rig):
    rig = make_rig(kubelet_version="1.29.4")
    rig.start_plugin()
    with pytest.raises(AdmissionError, match="no NPU assigned"):
        rig.admit(rig.assign("stray", rig.ask(1), lock=False, assigned=False))
    assert count_consistent_lists(rig) == 1


def test_new_kubelet_has_no_rejections_to_wait_for_and_the_bind_time_does_not_count(rig):
    rig.start_plugin()
    first = rig.assign("first", rig.ask(1), lock=False)
    namesake = rig.make_pod("namesake", rig.ask(2))
    namesake["metadata"]["annotations"]["hami.io/bind-time"] = "1"
    rig.kubelet.add_pod(rig.bind(namesake, lock=False))
    assert envs_of(rig.admit(first)) == [whole(1)]
    assert count_consistent_lists(rig) == 1


@pytest.mark.parametrize(
    "fault",
    [{"list_delay_seconds": 4}, {"list_error": grpc.StatusCode.DEADLINE_EXCEEDED}],
    ids=["we notice first", "the kubelet notices first"],
)
def test_list_that_outlasts_the_deadline_is_not_called_again(rig, fault):
    rig.set_constants(ALLOCATE_SECONDS=3)
    rig.start_plugin()
    vars(rig.kubelet).update(fault)
    with pytest.raises(AdmissionError, match="DEADLINE_EXCEEDED"):
        rig.admit(rig.assign("job", rig.ask(1)))
    assert rig.kubelet.list_calls == ["Allocate"]


# --- The API server ---


def test_retry_after_that_outlasts_the_deadline_is_not_waited_for(rig):
    rig.set_constants(ALLOCATE_SECONDS=3)
    rig.start_plugin()
    rig.api.faults.append(Fault("GET /api/v1/pods", status=429, retry_after=10))
    rig.kubelet.add_pod(rig.assign("job", rig.ask(1)))
    with pytest.raises(AdmissionError, match="429"):
        rig.kubelet.allocate(rig.kubelet.healthy()[:1])


# --- Reports ---


def test_refusal_prompts_one_report_and_no_second_when_the_pause_ends(rig):
    def count_reports():
        return sum(request.startswith("PATCH /api/v1/nodes/") for request in rig.api.requests)

    rig.set_constants(REQUESTED_REPORT_SECONDS=1, REPORT_PAUSE_SECONDS=0, REPORT_SECONDS=600)
    rig.start_plugin()
    with pytest.raises(AdmissionError):
        rig.admit(rig.assign("stray", rig.ask(1), lock=False, assigned=False))
    until(lambda: count_reports() == 2)
    assert stays(lambda: count_reports() == 2, 2)


# --- Clean-up ---


def test_clean_up_reads_no_checkpoint_when_there_is_nothing_to_judge(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    rig.kubelet.checkpoint.path.write_text("broken")
    assert stays(lambda: "clean-up" not in daemon.log(), TWO_PASSES_SECONDS)


def test_clean_up_lists_no_pods_for_a_running_pods_directory_or_under_a_rejected_config(rig):
    daemon = rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0))
    rig.node_config_file.write_text("nodes: [")
    daemon.wait_for_log("the last good config stays")
    (rig.host / SOFT_HOME / f"containers/{rig.pod('job')['metadata']['uid']}_c0").mkdir(parents=True)
    rig.driver.create_vnpu(1, SMALL)
    assert stays(lambda: count_consistent_lists(rig) == 0, TWO_PASSES_SECONDS)
