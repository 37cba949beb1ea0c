"""The samples in the manual are what the daemon really prints. On a failure, copy the new text into both pages."""

import re

import pytest

from testbed.standins.apiserver import merge_patch
from testbed.standins.driver import PRESETS, PROJECT
from testbed.standins.kubelet import AdmissionError, StartError
from testbed.standins.process import until
from tests.checking import run_check

TEMPLATE = "vir05_1c_16g"
# How a real kubelet words the event for an error from Allocate.
KUBELET_REFUSAL = "Allocate failed due to rpc error: code = FailedPrecondition desc = {}, which is unexpected"


def assert_in_manual(heading, output):
    page = (PROJECT / "docs/troubleshooting.md").read_text()
    sample = re.search(f"# {heading}\n.*?```text\n(.*?)```", page, re.DOTALL)[1]
    assert sample.splitlines() == output.splitlines(), f"the sample should be:\n{output}"


def format_event(reason, source, message):
    """As `kubectl describe pod` shows it, without the age."""
    return f"Warning  {reason}  {source}  {message}"


@pytest.fixture
def rig(make_rig):
    """Four chips. One pod holds a whole chip, and one a vNPU."""
    rig = make_rig(PRESETS["910B"][:4])
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.start_plugin()
    rig.run_pod("train", rig.ask(1))
    rig.run_pod("infer", rig.ask(2, template=TEMPLATE))
    rig.driver.create_vnpu(2, TEMPLATE, used=1)
    return rig


def break_chip(rig, physical_id):
    rig.driver.set(physical_id, health=2, codes="80E01801")
    until(lambda: rig.offer(physical_id) == ({"Unhealthy"}, False, 0))


def test_check_on_a_broken_node(rig):
    pod = rig.make_pod("notebook", rig.ask(0))
    pod["spec"]["containers"][0]["securityContext"] = {"privileged": True}
    rig.admit(rig.bind(pod, lock=False))
    break_chip(rig, 1)
    rig.driver.create_vnpu(3, TEMPLATE)
    until(lambda: rig.offer(3) == ({"Healthy"}, True, 0))
    assert_in_manual("Run the check", run_check(rig, 1))


def test_event_of_a_refused_pod(rig):
    break_chip(rig, 3)
    with pytest.raises(AdmissionError) as refusal:
        rig.run_pod("job", rig.ask(3))
    event = format_event("UnexpectedAdmissionError", "kubelet", KUBELET_REFUSAL.format(refusal.value))
    assert_in_manual("UnexpectedAdmissionError", event)


def test_event_of_a_blocked_start(make_rig):
    rig = make_rig(pod_resources=False)
    rig.start_plugin()
    job = rig.assign("job", rig.ask(1), lock=False)
    bound_earlier = {"metadata": {"annotations": {"hami.io/bind-time": "1"}}}
    rig.bind(merge_patch(rig.make_pod("other", rig.ask(2)), bound_earlier), lock=False)
    with pytest.raises(StartError):
        rig.admit(job)
    (event,) = until(lambda: rig.api.pod_events("StartBlocked", "job"))
    line = format_event(event["reason"], event["source"]["component"], event["message"])
    assert_in_manual("CreateContainerError", line)
