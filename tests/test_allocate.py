"""Allocate: the vectors, and telling pods apart."""

import json
import random
import re

import pytest

import deviceplugin_pb2 as pb
from testbed.apiserver import Fault
from testbed.driver import make_chip
from testbed.kubelet import AdmissionError
from testbed.process import until
from testbed.scheduler import LOCK
from tests.helpers import DATA, stays

VECTORS = json.loads((DATA / "allocate-cases.json").read_text())


def prepare(make_rig, case):
    entry = VECTORS["chips"][case["chips"]]
    chips = [
        make_chip(entry["chipName"], d["phyId"], d["cardId"], d["deviceId"], uuid=d["uuid"]) for d in entry["devices"]
    ]
    rig = make_rig(chips, pod_resources=False)
    rig.config_file.write_text(json.dumps({"vnpus": [entry]}))
    if case["softSlicing"]:
        rig.enable_soft_slicing()
    rig.api.annotate_node(case["node"]["annotations"])
    return rig, entry["commonWord"], [rig.api.create_pod(pod) for pod in case["pods"]]


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_vector(make_rig, case):
    rig, word, pods = prepare(make_rig, case)
    rig.start_with_metrics()
    for call in case["calls"]:
        if call.get("restartBefore"):
            rig.plugin.stop()
            rig.start_with_metrics()
        ids = rig.kubelet.healthy()[-call["deviceIdCount"] :]
        if "error" in call:
            with pytest.raises(AdmissionError, match=r"^(this pod|pod \w+/\w+).*; \w+"):
                rig.kubelet.allocate(ids)
            until(lambda call=call: rig.scrape("ascend_device_plugin_allocations_total", outcome=call["error"]) == [1])
        else:
            assert dict(rig.kubelet.allocate(ids).envs) == call["env"]
        assert stays(rig.lock, 0.2) if call["lockAfter"] else until(lambda: not rig.lock())
    assert rig.api.node_annotations().get(LOCK) == case["final"]["lock"]
    served = {call.get("pod") for call in case["calls"]}
    for before in pods:
        namespace, name = before["metadata"]["namespace"], before["metadata"]["name"]
        old, new = before["metadata"].get("annotations", {}), rig.api.pod_annotations(name, namespace)
        phase = case["final"]["bindPhase"][f"{namespace}/{name}"]
        assert new.get("hami.io/bind-phase") == phase
        assert all(new.get(key) == old.get(key) for key in (f"hami.io/{word}-devices-allocated", f"huawei.com/{word}"))
        if f"{namespace}/{name}" in served:
            assert word not in new[f"hami.io/{word}-devices-to-allocate"]
        elif phase != "failed":
            assert rig.api.objects[rig.api.pod_path(name, namespace)] is before


def test_pods_that_arrive_together_get_their_own_slices(rig):
    rig.start_plugin()
    asks = [rig.ask(n // 2, template=["vir05_1c_16g", "vir10_3c_32g"][n % 2]) for n in range(16)]
    pods = [(rig.assign(f"pod-{n}", ask, lock=False), n) for n, ask in enumerate(asks)]
    pods += [(rig.assign(f"stray-{n}", rig.ask(0), lock=False, assigned=False), None) for n in range(4)]
    random.Random(1).shuffle(pods)
    for pod, n in pods:
        name = pod["metadata"]["name"]
        if n is None:
            with pytest.raises(AdmissionError, match=f"pod default/{name} .* skipped the scheduler"):
                rig.admit(pod)
            continue
        env = {"ASCEND_VISIBLE_DEVICES": str(n // 2), "ASCEND_VNPU_SPECS": asks[n].template}
        assert dict(rig.admit(pod)["c0"].envs) == env
        assert rig.kubelet.held["default", name]["c0"][0].startswith(rig.driver.uuid(n // 2))


def test_one_container_costs_four_requests_on_kept_connections(rig):
    rig.start_plugin()
    rig.api.requests.clear()
    rig.run_pod("job", rig.ask(1))
    assert [re.sub(r"\?.*(resourceVersion=0)", r" \1", request) for request in rig.api.requests] == [
        "GET /api/v1/pods resourceVersion=0",
        "PATCH /api/v1/namespaces/default/pods/job",
        "GET /api/v1/nodes/npu-node-a",
        "PATCH /api/v1/nodes/npu-node-a",
    ]
    assert len(rig.api.connections) <= 2


def test_advice_for_one_pod_is_not_used_for_another(rig):
    rig.start_plugin()
    rig.assign("abandoned", rig.ask(1), lock=False)
    rig.kubelet.held = {("default", "abandoned"): {}}
    assert rig.kubelet.choose(1, [])[0].startswith(rig.driver.uuid(1))
    rig.assign("next", rig.ask(2), lock=False)
    rig.kubelet.held = {("default", "next"): {}}
    assert dict(rig.kubelet.allocate(rig.kubelet.healthy()[-1:]).envs) == {"ASCEND_VISIBLE_DEVICES": "2"}


def test_older_pod_that_looks_unserved_takes_no_call_from_one_that_the_cache_lacks(rig):
    rig.start_plugin()
    rig.assign("old", rig.ask(1), lock=False)
    rig.api.update(rig.api.pod_path("old"), {"status": {"containerStatuses": []}})
    rig.kubelet.held["default", "old"] = {}
    rig.api.stale_cache = dict(rig.api.objects)
    assert rig.run_pod("new", rig.ask(2)) == [{"ASCEND_VISIBLE_DEVICES": "2"}]


def test_stale_cache_and_concurrent_edits_cause_no_wrong_slice(rig):
    rig.start_plugin()
    rig.api.stale_cache = dict(rig.api.objects)
    assert rig.run_pod("unseen", rig.ask(1)) == [{"ASCEND_VISIBLE_DEVICES": "1"}]

    rig.assign("namesake", rig.ask(2))
    rig.api.stale_cache = dict(rig.api.objects)
    rig.delete_pod("namesake")
    envs = rig.run_pod("namesake", rig.ask(3), rig.ask(4))
    assert envs == [{"ASCEND_VISIBLE_DEVICES": "3"}, {"ASCEND_VISIBLE_DEVICES": "4"}]

    def edit():
        rig.api.update(rig.api.pod_path("edited"), {"metadata": {"labels": {"a": "b"}}})

    rig.api.faults.append(Fault("PATCH .*/pods/", times=3, before=edit))
    assert rig.run_pod("edited", rig.ask(5)) == [{"ASCEND_VISIBLE_DEVICES": "5"}]


def test_preference_never_fails_a_pod_and_the_rest_of_the_api_answers(rig):
    rig.start_plugin()
    assert (rig.kubelet.options.get_preferred_allocation_available, rig.kubelet.options.pre_start_required) == (1, 0)
    assert rig.kubelet.plugin.PreStartContainer(pb.PreStartContainerRequest()) == pb.PreStartContainerResponse()
    rig.api.forbidden.add("list pods")
    request = pb.PreferredAllocationRequest()
    request.container_requests.add(available_deviceIDs=rig.kubelet.healthy(), allocation_size=1)
    assert [list(c.deviceIDs) for c in rig.kubelet.plugin.GetPreferredAllocation(request).container_responses] == [[]]
    with pytest.raises(AdmissionError, match="403 to GET /api/v1/pods; apply the ClusterRole"):
        rig.admit(rig.assign("job", rig.ask(0)))
