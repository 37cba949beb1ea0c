"""The Allocate vectors: pods as each scheduler writes them, and the reply that each container must get."""

import json

import pytest

from testbed.standins.driver import make_chip
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.scheduler import LOCK
from tests.allocation import wait_for_outcome
from tests.helpers import DATA, stays


def list_cases():
    for name in ("allocate-cases.json", "allocate-cases-2.11.json"):
        vectors = json.loads((DATA / name).read_text())
        for case in vectors["cases"]:
            yield pytest.param(vectors["chips"][case["chips"]], case, id=case["name"])


def make_node(make_rig, entry, case):
    chips = [
        make_chip(entry["chipName"], device["phyId"], device["cardId"], device["deviceId"], uuid=device["uuid"])
        for device in entry["devices"]
    ]
    rig = make_rig(chips, pod_resources=False)
    rig.config_file.write_text(json.dumps({"vnpus": [entry]}))
    if case["softSlicing"]:
        rig.enable_soft_slicing()
    rig.annotate_node(case["node"]["annotations"])
    return rig


def make_call(rig, call, pods):
    ids = rig.kubelet.healthy()[-call["deviceIdCount"] :]
    if "error" in call:
        with pytest.raises(AdmissionError, match=r"; \w+"):  # the cause, then the remedy
            rig.kubelet.allocate(ids)
        wait_for_outcome(rig, call["error"])
    else:
        reply = rig.kubelet.allocate(ids)
        assert dict(reply.envs) == call["env"]
        rig.kubelet.record(pods[call["pod"]], call["container"], ids, reply)


@pytest.mark.parametrize(("entry", "case"), list(list_cases()))
def test_vector(make_rig, entry, case):
    rig = make_node(make_rig, entry, case)
    pods = {"{namespace}/{name}".format(**pod["metadata"]): rig.api.create_pod(pod) for pod in case["pods"]}
    for recorded in case.get("recorded", []):
        key, _, container = recorded.rpartition("/")
        rig.kubelet.record(pods[key], container, [f"{entry['devices'][0]['uuid']}-0"], resource=entry["resourceName"])
    rig.start_with_metrics()
    for call in case["calls"]:
        if call.get("restartBefore"):
            rig.plugin.stop()
            rig.start_with_metrics()
        make_call(rig, call, pods)
        if call["lockAfter"]:
            assert stays(rig.lock, 0.2)
        else:
            until(lambda: not rig.lock())
    assert rig.plugin.stop() == 0  # it first makes the writes that follow a reply

    assert rig.node_annotations().get(LOCK) == case["final"]["lock"]
    word = entry["commonWord"]
    served = {call.get("pod") for call in case["calls"]}
    for key, before in pods.items():
        after = rig.api.objects[rig.api.pod_path(before["metadata"]["name"], before["metadata"]["namespace"])]
        old = before["metadata"].get("annotations", {})
        new = after["metadata"].get("annotations", {})
        phase = case["final"]["bindPhase"][key]
        assert new.get("hami.io/bind-phase") == phase
        for name in (f"hami.io/{word}-devices-allocated", f"huawei.com/{word}"):
            assert new.get(name) == old.get(name)
        if key in served:
            assert word not in new[f"hami.io/{word}-devices-to-allocate"]
        elif phase != "failed":
            assert after == before
