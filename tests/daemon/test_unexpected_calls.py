"""Allocate for a pod that is not new, for an assignment that must not be served, and on older kubelets."""

import copy

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.kubelet import AdmissionError, StartError
from testbed.standins.process import until
from tests.allocation import LARGE, SMALL, envs_of, expect_refusal, sliced, whole
from tests.checking import list_findings, run_check
from tests.helpers import BOTH_MODES

TO_ALLOCATE = "hami.io/Ascend910B3-devices-to-allocate"
VOLCANO = {"scheduling.k8s.io/group-name": "podgroup-1"}


def make_static_pod(rig):
    pod = rig.make_pod("static-npu-node-a", rig.ask(1), assigned=False)
    pod["metadata"]["uid"] = "0123456789abcdef0123456789abcdef"
    return pod


# --- The kubelet asks about a pod that is not new ---


def test_static_pod_is_refused(rig):
    rig.start_plugin()
    with pytest.raises(AdmissionError, match="static pod"):
        rig.kubelet.admit(make_static_pod(rig))


@pytest.mark.parametrize("pod_resources", [True, False])
def test_static_pod_that_is_taken_for_a_finished_pod_never_starts(make_rig, pod_resources):
    rig = make_rig(kubelet_version="1.29.4", pod_resources=pod_resources)
    rig.start_plugin()
    rig.run_pod("finished", rig.ask(0))
    rig.finish_pod("finished")
    static = make_static_pod(rig)
    assert envs_of(rig.kubelet.admit(static)) == [{}]
    with pytest.raises(StartError):
        rig.kubelet.start_containers(static, 0.5)


@pytest.mark.parametrize("old_pod", ["running", "finished"])
def test_static_pod_without_an_npu_or_a_mirror_gets_no_old_pod_refused(make_rig, old_pod):
    rig = make_rig(kubelet_version="1.23.6")
    rig.start_plugin()
    static = make_static_pod(rig)
    if old_pod == "finished":
        rig.kubelet.add_pod(static)
    rig.run_pod("job", rig.ask(0))
    rig.kubelet.add_pod(static)
    if old_pod == "finished":
        rig.finish_pod("job")
    rig.kubelet.checkpoint.lose()
    assert envs_of(rig.kubelet.admit(rig.pod("job"))) == [{}]
    rig.plugin.stop()
    rig.kubelet.checkpoint.lose()
    rig.start_plugin()
    assert envs_of(rig.kubelet.admit(rig.pod("job"))) == [{}]


@pytest.mark.parametrize(("version", "lists_finished_pods"), [("1.29.4", True), ("1.31.4", False)])
def test_call_that_no_pod_explains_is_refused(make_rig, version, lists_finished_pods):
    rig = make_rig(kubelet_version=version)
    rig.start_plugin()
    rig.run_pod("running", rig.ask(0))
    rig.run_pod("other-count", rig.ask(1, 2))
    rig.finish_pod("other-count")
    rig.set_status(rig.assign("not-listed", rig.ask(3), lock=False), phase="Succeeded")
    with pytest.raises(AdmissionError, match="no such pod"):
        rig.kubelet.allocate(rig.kubelet.healthy()[:1])
    assert any("status.phase!=Pending" in request for request in rig.api.requests) == lists_finished_pods


# --- Assignments that must not be served ---


@pytest.mark.parametrize("scheduler_annotations", [{}, VOLCANO], ids=["hami", "volcano"])
def test_copy_of_a_served_pod_is_refused_unless_it_was_scheduled_anew(rig, scheduler_annotations):
    def make_copy(name, **annotations):
        pod = copy.deepcopy(rig.pod("original"))
        annotations = pod["metadata"]["annotations"] | annotations
        return {"metadata": {"name": name, "namespace": "default", "annotations": annotations}, "spec": pod["spec"]}

    rig.start_plugin()
    original = rig.make_pod("original", rig.ask(1))
    original["metadata"]["annotations"] |= scheduler_annotations
    rig.admit(rig.bind(original))
    until(lambda: rig.api.pod_annotations("original")["hami.io/bind-phase"] == "success")
    expect_refusal(rig, rig.bind(make_copy("copy")), "is a copy")
    placed_anew = rig.make_pod("placed", rig.ask(2))["metadata"]["annotations"]
    assert envs_of(rig.admit(rig.bind(make_copy("placed", **placed_anew)))) == [whole(2)]


def test_volcano_keeps_the_annotation_from_which_it_counts_usage(rig):
    rig.start_plugin()
    pod = rig.make_pod("job", rig.ask(1))
    pod["metadata"]["annotations"] |= VOLCANO
    pod["spec"]["schedulerName"] = "batch"
    rig.admit(rig.bind(pod, lock=False))
    until(lambda: rig.api.pod_annotations("job")["hami.io/bind-phase"] == "success")
    assert rig.api.pod_annotations("job")[TO_ALLOCATE] == pod["metadata"]["annotations"][TO_ALLOCATE]


def test_volcanos_slot_for_a_memory_limit_alone_goes_to_no_other_container(rig):
    def make_pod(name, *apps):
        """Volcano writes no slot for the init container. The last app container has only the memory limit."""
        pod = rig.make_pod(name, rig.ask(0, init=True), *apps)
        pod["metadata"]["annotations"] = rig.make_pod(name, *apps)["metadata"]["annotations"] | VOLCANO
        pod["spec"]["containers"][-1]["resources"] = {"limits": {"huawei.com/Ascend910B3-memory": "16384"}}
        return rig.bind(pod, lock=False)

    rig.start_plugin()
    pod = make_pod("two", rig.ask(1, template=LARGE), rig.ask(2, template=SMALL))
    assert envs_of(rig.admit(pod)) == [sliced(1, LARGE), sliced(1, LARGE)]
    expect_refusal(rig, make_pod("one", rig.ask(3, template=SMALL)), "assigned nothing to init container")


def test_soft_slice_on_a_chip_whose_device_share_is_off_is_refused(rig):
    rig.enable_soft_slicing()
    rig.driver.set(3, busy=1)
    rig.start_plugin().wait_for_log("chip 3 .*device-share is off")
    expect_refusal(rig, rig.assign("job", rig.ask(3, quota_mib=1000)), "chip 3 .*device-share")
    assert rig.run_pod("whole", rig.ask(3)) == [whole(3)]


# --- The API server and the kubelet's list ---


def test_reply_that_is_cut_short_is_asked_for_again(rig):
    rig.start_plugin()
    rig.api.faults.append(Fault("GET /api/v1/pods", times=3, cut_reply=True))
    rig.kubelet.add_pod(rig.assign("job", rig.ask(1)))
    assert dict(rig.kubelet.allocate(rig.kubelet.healthy()[:1]).envs) == whole(1)


@BOTH_MODES
def test_only_allocate_asks_an_old_kubelet_for_its_list(make_rig, mode):
    rig = make_rig(kubelet_version="1.29.4")
    rig.start_with_metrics("--check_idle_vnpu_interval=1", *mode)
    rig.run_pod("job", rig.ask(0))
    until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", pod="job"))
    output = run_check(rig, 0)
    assert "default/job/c0" in output
    assert not any("default/job" in line for line in list_findings(output, "warn"))
    assert set(rig.kubelet.list_calls) <= {"Allocate"}
