"""Allocate: telling which container is asking, under old and new kubelets, and what is refused."""

import random
import threading
import time

import grpc
import pytest

import deviceplugin_pb2 as pb
from testbed.standins.apiserver import Fault
from testbed.standins.kubelet import AdmissionError, StartError
from testbed.standins.process import until
from testbed.standins.scheduler import LOCK, format_lock
from tests.allocation import FOR_EVER, LARGE, SMALL, envs_of, expect_refusal, sliced, wait_for_outcome, whole
from tests.gates import expect_held_back
from tests.helpers import UNHEALTHY, count_reports, stays

HANDSHAKE = "hami.io/node-handshake-Ascend910B3"


def is_untouched(rig, pod):
    return rig.pod(pod["metadata"]["name"])["metadata"]["annotations"] == pod["metadata"]["annotations"]


# --- Which container is asking ---


@pytest.mark.parametrize("version", ["1.18.8", "1.29.4", "1.34.3"])
def test_pods_that_arrive_together_get_their_own_slices(make_rig, version):
    rig = make_rig(kubelet_version=version)
    rig.start_plugin()
    expected = {}
    pods = [rig.assign(f"stray-{n}", rig.ask(0), lock=False, assigned=False) for n in range(4)]
    for n in range(16):
        template = [SMALL, LARGE][n % 2]
        pods.append(rig.assign(f"pod-{n}", rig.ask(n // 2, template=template), lock=False))
        expected[f"pod-{n}"] = sliced(n // 2, template)
    random.Random(1).shuffle(pods)
    for pod in pods:
        name = pod["metadata"]["name"]
        if name in expected:
            assert envs_of(rig.admit(pod)) == [expected[name]]
        else:
            with pytest.raises(AdmissionError, match=f"pod default/{name}: .*no NPU assigned"):
                rig.admit(pod)
            assert is_untouched(rig, pod)


def test_pods_recreated_under_their_names_twice_get_their_own_chips(rig):
    rig.start_plugin()

    def create(generation):
        chips = [(n + generation) % 8 for n in range(4)]
        asks = [[rig.ask(chip, template=SMALL, init=True), rig.ask(7 - chip, template=LARGE)] for chip in chips]
        return {chip: rig.assign(f"pod-{n}", *asks[n], lock=False) for n, chip in enumerate(chips)}

    pods = create(0)
    for generation in (1, 2):
        for pod in pods.values():
            rig.api.delete_pod(pod["metadata"]["name"])
        successors = create(generation)
        for pod in pods.values():  # the kubelet has yet to learn of the deletions, and these replies start nothing
            rig.kubelet.admit(pod)
            expect_held_back(rig, pod)
        for pod in pods.values():
            rig.kubelet.remove_pod(pod)
        pods = successors
    for chip, pod in pods.items():
        assert envs_of(rig.admit(pod)) == [sliced(chip, SMALL), sliced(7 - chip, LARGE)]


@pytest.mark.parametrize("assigned", [True, False], ids=["assigned", "skipped-the-scheduler"])
def test_namesake_of_a_listed_pod_takes_no_call_from_the_pod_being_admitted(rig, assigned):
    rig.start_plugin()
    old = rig.assign("job", rig.ask(0, init=True), rig.ask(), lock=False)
    rig.admit(old)
    until(lambda: not is_untouched(rig, old))
    other = rig.assign("other", rig.ask(1), lock=False, assigned=assigned)
    rig.api.delete_pod("job")
    namesake = rig.assign("job", rig.ask(2, init=True), rig.ask(), lock=False)
    rig.api.faults.append(Fault(times=FOR_EVER, delay=0.3))
    if assigned:
        assert envs_of(rig.admit(other)) == [whole(1)]
    else:
        with pytest.raises(AdmissionError, match="pod default/other: .*no NPU assigned"):
            rig.admit(other)
    assert is_untouched(rig, namesake)
    rig.kubelet.remove_pod(old)
    assert envs_of(rig.admit(namesake)) == [whole(2)]


def test_patch_does_not_move_a_namesake_to_the_back_of_the_queue(rig):
    rig.start_plugin()
    old = {name: rig.assign(name, rig.ask(0, init=True), rig.ask(), lock=False) for name in ("a", "b")}
    rig.admit(old["b"])
    until(lambda: not is_untouched(rig, old["b"]))
    for name in old:
        rig.api.delete_pod(name)
    first = rig.assign("a", rig.ask(1, init=True), rig.ask(), lock=False)
    rig.assign("b", rig.ask(2, init=True), rig.ask(), lock=False)
    rig.kubelet.admit(old["a"])
    rig.update_pod("a", {"metadata": {"labels": {"edited": "yes"}}})
    rig.kubelet.remove_pod(old["a"])
    assert envs_of(rig.admit(first)) == [whole(1)]


def test_finished_pod_replaced_under_its_name_passes_its_chip_to_no_other(make_rig):
    rig = make_rig(kubelet_version="1.29.4")
    rig.set_constants(REJECTION_SHOWS_SECONDS=1)
    rig.start_plugin()
    rig.run_pod("job", rig.ask(0))
    rig.finish_pod("job")
    finished = rig.pod("job")
    other = rig.assign("other", rig.ask(1), lock=False)
    rig.api.delete_pod("job")
    namesake = rig.assign("job", rig.ask(2), lock=False)
    assert envs_of(rig.admit(other)) == [whole(1)]
    rig.kubelet.remove_pod(finished)
    assert envs_of(rig.admit(namesake)) == [whole(2)]


@pytest.mark.parametrize("phase", ["Failed", "Pending"])
def test_pod_waits_until_the_api_shows_that_its_rival_was_rejected(make_rig, phase):
    rig = make_rig(kubelet_version="1.29.4")
    rig.set_constants(REJECTION_SHOWS_SECONDS=20)
    rig.start_plugin()
    rejected = rig.assign("rejected", rig.ask(0, template=LARGE), lock=False)
    rig.kubelet.end_pod(rejected)
    threading.Timer(1, rig.set_status, [rejected], {"phase": phase}).start()
    assert rig.run_pod("sound", rig.ask(1, template=SMALL)) == [sliced(1, SMALL)]
    assert is_untouched(rig, rejected)


@pytest.mark.parametrize("pod_resources", [True, False], ids=["listed", "no-pod-resources"])
def test_pod_that_we_refused_is_left_out_before_the_api_shows_it(make_rig, pod_resources):
    rig = make_rig(kubelet_version="1.29.4", pod_resources=pod_resources)
    rig.start_plugin()
    rig.api.forbidden.add("patch pods")
    with pytest.raises(AdmissionError, match="pod default/a-refused"):
        rig.kubelet.admit(rig.assign("a-refused", rig.ask(0, quota_mib=1000), lock=False))
    assert envs_of(rig.admit(rig.assign("sound", rig.ask(1), lock=False))) == [whole(1)]


def test_pods_that_a_preference_has_read_do_not_decide_the_allocation(make_rig):
    rig = make_rig(kubelet_version="1.29.4")
    rig.start_plugin()
    device_ids = rig.kubelet.healthy()[:1]
    rejected = rig.assign("rejected", rig.ask(0), lock=False)
    rig.kubelet.end_pod(rejected)
    rig.kubelet.prefer(1, device_ids)
    rig.set_status(rejected, phase="Failed")
    rig.kubelet.add_pod(rig.assign("sound", rig.ask(1), lock=False))
    assert dict(rig.kubelet.allocate(device_ids).envs) == whole(1)


def test_slow_list_is_waited_for(rig):
    rig.start_plugin()
    rig.kubelet.list_delay_seconds = 1.5
    first = rig.assign("first", rig.ask(1, template=SMALL), lock=False)
    second = rig.assign("second", rig.ask(2, template=LARGE), lock=False)
    assert envs_of(rig.admit(second)) == [sliced(2, LARGE)]
    assert envs_of(rig.admit(first)) == [sliced(1, SMALL)]


def test_failing_list_is_tried_again_and_never_replaced_by_a_guess(rig):
    rig.set_constants(ALLOCATE_SECONDS=4)
    rig.start_with_metrics()
    pods = [rig.assign(f"pod-{n}", rig.ask(n), lock=False) for n in range(3)]
    rig.kubelet.list_error = grpc.StatusCode.RESOURCE_EXHAUSTED
    with pytest.raises(AdmissionError, match="pod-resources"):
        rig.admit(pods[2])
    wait_for_outcome(rig, "kubelet_error")

    rig.kubelet.add_pod(pods[1])
    rig.kubelet.list_calls.clear()

    def recover():
        until(lambda: len(rig.kubelet.list_calls) >= 2)
        rig.kubelet.list_error = None

    threading.Thread(target=recover).start()
    assert dict(rig.kubelet.allocate(rig.kubelet.healthy()[:1]).envs) == whole(1)


def test_unreadable_checkpoint_is_a_clear_refusal(rig):
    rig.start_with_metrics()
    rig.kubelet.checkpoint.path.write_text('{"Data": {"PodDeviceEntries": [{"PodU')
    with pytest.raises(AdmissionError, match="kubelet_internal_checkpoint"):
        rig.run_pod("job", rig.ask(1))
    wait_for_outcome(rig, "kubelet_error")


def test_other_resources_in_the_checkpoint_do_not_count_as_served(rig):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(1), rig.ask(2))
    rig.kubelet.record(pod, "c0", ["GPU-0"], resource="nvidia.com/gpu")
    assert dict(rig.kubelet.allocate(rig.kubelet.healthy()[:1]).envs) == whole(1)


def test_restarted_kubelet_that_asks_for_a_finished_pod_gets_an_empty_reply(make_rig):
    rig = make_rig(kubelet_version="1.23.6")
    rig.start_plugin()
    rig.run_pod("finished", rig.ask(0, template=SMALL))
    rig.finish_pod("finished")
    rig.run_pod("running", rig.ask(1))
    finished = rig.pod("finished")
    rig.restart_kubelet()
    assert envs_of(rig.kubelet.admit(finished)) == [{}]
    assert rig.plugin.stop() == 0
    assert rig.pod("finished") == finished


def test_namesake_that_gets_the_reply_of_a_deleted_pod_in_a_stale_cache_does_not_start(rig):
    rig.start_plugin()
    old = rig.assign("job", rig.ask(1), lock=False)
    rig.api.freeze_cache()
    rig.admit(old)
    rig.delete_pod("job")
    assert rig.run_pod("between", rig.ask(2)) == [whole(2)]  # now the checkpoint has forgotten the old one
    with pytest.raises(StartError):
        rig.run_pod("job", rig.ask(3))


def test_stale_cache_causes_no_wrong_slice(rig):
    rig.start_plugin()
    rig.api.freeze_cache()
    assert rig.run_pod("unseen", rig.ask(1)) == [whole(1)]

    started = rig.assign("started", rig.ask(2), lock=False)
    rig.set_status(started, phase="Pending")
    rig.kubelet.add_pod(started)
    rig.api.freeze_cache()
    assert rig.run_pod("also-unseen", rig.ask(3)) == [whole(3)]

    stray = rig.assign("stray", rig.ask(4), lock=False, assigned=False)
    rig.kubelet.add_pod(stray)
    rig.api.freeze_cache()
    rig.set_status(stray, phase="Failed")
    assert rig.run_pod("not-the-stray", rig.ask(5)) == [whole(5)]


def test_without_pod_resources_the_order_of_binding_decides_with_a_warning(make_rig):
    rig = make_rig(pod_resources=False)
    daemon = rig.start_plugin()
    late = rig.assign("a-late", rig.ask(1), lock=False)
    early = rig.assign("b-early", rig.ask(2), rig.ask(3), lock=False)
    rig.update_pod("b-early", {"metadata": {"annotations": {"hami.io/bind-time": "999999999"}}})
    assert envs_of(rig.admit(early)) == [whole(2), whole(3)]
    assert envs_of(rig.admit(late)) == [whole(1)]
    daemon.wait_for_log("WARNING .*pod-resources/kubelet.sock")


def test_moved_pod_resources_socket_is_used(rig):
    rig.kubelet.stop()
    rig.kubelet.pod_resources_socket = rig.directory / "data/pod-resources/kubelet.sock"
    rig.kubelet.start()
    rig.start_plugin(f"--pod_resources_socket={rig.kubelet.pod_resources_socket}")
    rig.assign("first", rig.ask(1), lock=False)
    assert rig.run_pod("second", rig.ask(2)) == [whole(2)]


def test_limit_is_read_as_the_kubelet_reads_it(rig):
    rig.start_plugin()
    for number, quantity in enumerate(["+2", "2.", "2e0", "2000m"]):
        pod = rig.make_pod(f"job-{number}", rig.ask(number, number + 4))
        pod["spec"]["containers"][0]["resources"]["limits"]["huawei.com/Ascend910B3"] = quantity
        assert envs_of(rig.admit(rig.bind(pod, lock=False))) == [whole(number, number + 4)]


def count_consistent_lists(rig):
    lists = [request for request in rig.api.requests if request.startswith("GET /api/v1/pods")]
    return sum("resourceVersion=0" not in request for request in lists)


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


# --- Preferred devices ---


@pytest.mark.parametrize(("version", "may_list"), [("v1.29.4+k3s1", False), ("", False), ("v1.31.4", True)])
def test_preference_calls_list_only_where_that_cannot_crash_the_kubelet(rig, version, may_list):
    rig.api.update(rig.api.node_path, {"status": {"nodeInfo": {"kubeletVersion": version}}})
    rig.start_plugin()
    rig.assign("queued", rig.ask(1), lock=False)
    pod = rig.assign("job", rig.ask(2), lock=False)
    assert envs_of(rig.admit(pod)) == [whole(2)]
    assert ("GetPreferredAllocation" in rig.kubelet.list_calls) == may_list
    if may_list:
        assert rig.kubelet.device_ids(pod)["c0"][0].startswith(rig.driver.uuid(2))


def test_preference_for_one_pod_is_not_used_for_another(rig):
    rig.start_plugin()
    abandoned = rig.assign("abandoned", rig.ask(1), lock=False)
    rig.kubelet.add_pod(abandoned)
    ids = rig.kubelet.choose(1)
    assert ids[0].startswith(rig.driver.uuid(1))
    rig.kubelet.remove_pod(abandoned)
    rig.kubelet.add_pod(rig.assign("next", rig.ask(2), lock=False))
    assert dict(rig.kubelet.allocate(ids).envs) == whole(2)


def test_preference_never_fails_a_pod(rig):
    rig.start_plugin()
    assert rig.kubelet.options == pb.DevicePluginOptions(get_preferred_allocation_available=True)
    rig.api.forbidden.add("list pods")
    assert rig.kubelet.prefer(1, rig.kubelet.healthy()) == []


# --- What is written ---


def test_one_container_costs_five_requests_on_kept_connections(rig):
    rig.start_plugin()
    rig.api.requests.clear()
    rig.run_pod("job", rig.ask(1))
    until(lambda: rig.api.pod_annotations("job")["hami.io/bind-phase"] == "success")
    assert all("resourceVersion=0" in request for request in rig.api.requests[:2])
    assert sorted(request.partition("?")[0] for request in rig.api.requests) == [
        "GET /api/v1/nodes/npu-node-a",
        "GET /api/v1/pods",
        "GET /api/v1/pods",
        "PATCH /api/v1/namespaces/default/pods/job",
        "PATCH /api/v1/nodes/npu-node-a",
    ]
    assert len(rig.api.connections) <= 3


def test_patch_does_not_reach_a_namesake(rig):
    rig.start_plugin()
    namesakes = []

    def recreate():
        rig.api.delete_pod("job")
        namesakes.append(rig.assign("job", rig.ask(2), lock=False))

    answered = threading.Event()
    rig.api.faults.append(Fault("PATCH .*/pods/", before=recreate, after=answered.set))
    rig.kubelet.admit(rig.assign("job", rig.ask(1), lock=False))
    until(answered.is_set)
    assert is_untouched(rig, namesakes[0])


def test_lock_that_has_passed_to_the_next_pod_is_not_released(rig):
    rig.start_plugin()
    next_lock = format_lock("next")
    answered = threading.Event()
    rig.api.faults.append(
        Fault("PATCH .*/nodes/", before=lambda: rig.annotate_node({LOCK: next_lock}), after=answered.set)
    )
    rig.admit(rig.assign("job", rig.ask(1)))
    until(answered.is_set)
    assert stays(lambda: rig.lock() == next_lock, 0.3)


# --- Refusals ---


def test_new_pod_on_an_unhealthy_chip_is_refused_before_its_first_container(rig):
    rig.start_with_metrics()
    rig.driver.set(3, health=2)
    until(lambda: rig.offer(3) == UNHEALTHY)
    pod = rig.assign("job", rig.ask(2), rig.ask(3))
    expect_refusal(rig, pod, "chip 3 .*unhealthy")
    assert rig.kubelet.device_ids(pod) == {}
    wait_for_outcome(rig, "chip_unavailable")


def test_refusal_of_an_unassigned_pod_names_its_scheduler_and_prompts_a_report_at_most_every_5_s(rig):
    rig.set_constants(REPORT_SECONDS=600)
    rig.start_plugin()

    def refuse(name, scheduler, scheduled=True):
        pod = rig.make_pod(name, rig.ask(0), assigned=False)
        pod["spec"]["schedulerName"] = scheduler
        if scheduled:
            pod["status"] = {"conditions": [{"type": "PodScheduled", "status": "True"}]}
        with pytest.raises(AdmissionError, match=f"pod default/{name}: .*schedulerName is {scheduler}") as refusal:
            rig.admit(rig.bind(pod, lock=False))
        return str(refusal.value).rpartition("; ")[2]

    rig.annotate_node({HANDSHAKE: None})
    rig.api.requests.clear()
    started = time.monotonic()
    assert "spec.nodeName" in refuse("pinned", "volcano", scheduled=False)
    until(lambda: HANDSHAKE in rig.node_annotations())
    assert "--standalone" in refuse("default", "default-scheduler")
    assert "devices.ascend.enabled" in refuse("hami", "hami-scheduler")
    for number in range(5):
        assert "Volcano knows no chips" in refuse(f"job-{number}", "volcano")
        assert stays(lambda: count_reports(rig) <= 1 + (time.monotonic() - started) // 5, 0.2)
    until(lambda: count_reports(rig) >= 2)


def test_container_that_overrides_its_chips_is_served_with_a_warning(rig):
    daemon = rig.start_plugin()
    pod = rig.make_pod("job", rig.ask(1))
    pod["spec"]["containers"][0]["env"] = [{"name": "ASCEND_VISIBLE_DEVICES", "value": ""}]
    assert envs_of(rig.admit(rig.bind(pod))) == [whole(1)]
    daemon.wait_for_log("WARNING .*default/job.*ASCEND_VISIBLE_DEVICES")


def test_refusal_prompts_one_report_and_no_second_when_the_pause_ends(rig):
    rig.set_constants(REQUESTED_REPORT_SECONDS=1, REPORT_PAUSE_SECONDS=0, REPORT_SECONDS=600)
    rig.start_plugin()
    with pytest.raises(AdmissionError):
        rig.admit(rig.assign("stray", rig.ask(1), lock=False, assigned=False))
    until(lambda: count_reports(rig) == 2)
    assert stays(lambda: count_reports(rig) == 2, 2)
