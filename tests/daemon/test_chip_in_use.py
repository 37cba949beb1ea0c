"""A scheduler can assign a chip that another pod still holds. If either has it whole, the newcomer waits."""

import uuid

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.process import until
from testbed.standins.scheduler import format_time
from tests.allocation import SMALL, sliced, whole
from tests.checking import list_findings, run_check
from tests.gates import (
    expect_held_back,
    is_left_alone,
    is_open,
    review_quickly,
    run_under_earlier_plugin,
    stays_shut,
    wait_for_bind_phase,
)
from tests.helpers import stays

WHOLE = {}
TEMPLATE = {"template": SMALL}
SOFT = {"quota_mib": 1000}


@pytest.fixture
def rig(rig):
    review_quickly(rig)
    return rig


def admit_waiting(rig, name, ask):
    """Admit a pod that must wait for a chip. Returns its gate."""
    pod = rig.assign(name, ask)
    rig.kubelet.admit(pod)
    expect_held_back(rig, pod)
    return rig.kubelet.find_gate(pod)


def replace_by_namesake(rig):
    rig.api.delete_pod("holder")
    rig.assign("holder", rig.ask(1), lock=False)


ENDINGS = {
    "succeeded": lambda rig: rig.set_status(rig.pod("holder"), phase="Succeeded"),
    "failed": lambda rig: rig.set_status(rig.pod("holder"), phase="Failed"),
    "gone": lambda rig: rig.api.delete_pod("holder"),
    "replaced": replace_by_namesake,
    "being deleted": lambda rig: rig.update_pod("holder", {"metadata": {"deletionTimestamp": format_time()}}),
}


@pytest.mark.parametrize(
    ("held", "wanted"),
    [(WHOLE, WHOLE), (WHOLE, TEMPLATE), (TEMPLATE, WHOLE), (WHOLE, SOFT), (SOFT, WHOLE)],
    ids=["whole-whole", "whole-template", "template-whole", "whole-soft", "soft-whole"],
)
def test_newcomer_waits_if_either_pod_has_the_chip_whole(rig, held, wanted):
    if SOFT in (held, wanted):
        rig.enable_soft_slicing()
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(1, **held))
    gate = admit_waiting(rig, "newcomer", rig.ask(1, **wanted))
    event = until(lambda: rig.api.pod_events("ChipInUse", "newcomer"))[0]
    assert event["type"] == "Warning"
    assert "default/holder" in event["message"]
    assert rig.api.pod_events("ChipInUse", "holder") == []
    assert gate.is_file()


def test_waiting_pod_is_not_failed_and_holds_up_no_other_pod(rig):
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(1))
    admit_waiting(rig, "newcomer", rig.ask(1))
    wait_for_bind_phase(rig, "newcomer", "success")
    until(lambda: not rig.lock())
    assert rig.run_pod("other", rig.ask(2)) == [whole(2)]
    assert is_left_alone(rig, "newcomer")


def test_chip_of_a_pods_second_container_is_held_too(rig):
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(4), rig.ask(5, 1))
    assert admit_waiting(rig, "newcomer", rig.ask(6, 1)).is_file()


def test_slices_share_a_chip_and_so_do_the_containers_of_one_pod(rig):
    rig.start_plugin()
    for name in ("first", "second"):
        assert rig.run_pod(name, rig.ask(1, template=SMALL)) == [sliced(1, SMALL)]
    assert rig.run_pod("one-pod", rig.ask(2, init=True), rig.ask(2), rig.ask(2)) == [whole(2)] * 3
    assert rig.events("ChipInUse") == []


@pytest.mark.parametrize("ending", ENDINGS)
def test_gate_opens_when_the_holder_ends_although_its_cgroup_has_a_process(rig, ending):
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(1))
    gate = admit_waiting(rig, "newcomer", rig.ask(1))
    ENDINGS[ending](rig)
    assert until(lambda: is_open(gate))


@pytest.mark.parametrize("ending", ["succeeded", "gone", "being deleted"])
def test_chip_that_a_scheduler_reuses_on_purpose_holds_no_start_back(rig, ending):
    rig.set_constants(GATE_REVIEW_SECONDS=600)
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(1))
    ENDINGS[ending](rig)
    assert rig.run_pod("newcomer", rig.ask(1)) == [whole(1)]
    assert rig.events("ChipInUse") == []


def test_init_container_holds_its_chip_until_it_has_finished(rig):
    rig.start_plugin()
    holder = rig.assign("holder", rig.ask(1, init=True), rig.ask(2), lock=False)
    rig.kubelet.admit(holder)
    rig.kubelet.start_containers(holder)
    rig.set_status(holder, initContainerStatuses=[{"name": "c0", "state": {"running": {}}}])
    gate = admit_waiting(rig, "newcomer", rig.ask(1))
    rig.set_status(holder, initContainerStatuses=[{"name": "c0", "state": {"terminated": {"exitCode": 1}}}])
    assert stays_shut(gate)  # it will run again
    rig.start_pod(holder)
    assert until(lambda: is_open(gate))


def test_sidecar_holds_its_chip_between_two_runs(rig):
    rig.start_plugin()
    manifest = rig.make_pod("holder", rig.ask(1, init=True), rig.ask(2))
    manifest["spec"]["initContainers"][0]["restartPolicy"] = "Always"
    holder = rig.bind(manifest, lock=False)
    rig.admit(holder)
    rig.set_status(holder, initContainerStatuses=[{"name": "c0", "state": {"terminated": {"exitCode": 0}}}])
    assert admit_waiting(rig, "newcomer", rig.ask(1)).is_file()


def test_admitted_pod_holds_its_chip_before_it_has_a_process(rig):
    rig.start_plugin()
    rig.kubelet.admit(rig.assign("holder", rig.ask(1), lock=False))
    assert admit_waiting(rig, "newcomer", rig.ask(1)).is_file()
    assert is_open(rig.kubelet.find_gate(rig.pod("holder")))


def test_pod_of_an_earlier_plugin_holds_its_chip(rig):
    rig.start_plugin()
    run_under_earlier_plugin(rig, "holder", 1)
    assert admit_waiting(rig, "newcomer", rig.ask(1)).is_file()


def test_gate_stays_shut_while_the_api_server_cannot_say_whether_the_holder_has_ended(rig):
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(1))
    gate = admit_waiting(rig, "newcomer", rig.ask(1))
    rig.api.stop()
    rig.api.delete_pod("holder")
    assert stays_shut(gate)
    rig.api.start()
    assert until(lambda: is_open(gate))


def test_waiting_pods_get_the_chip_one_by_one_also_after_a_restart(rig):
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(1))
    first = admit_waiting(rig, "first", rig.ask(1))
    second = admit_waiting(rig, "second", rig.ask(1))
    assert rig.plugin.stop() == 0
    rig.kubelet.checkpoint.entries.reverse()  # a real kubelet writes them in any order
    rig.kubelet.checkpoint.write()
    rig.start_plugin()
    assert stays_shut(first)
    rig.finish_pod("holder")
    until(lambda: is_open(first))
    assert stays_shut(second)
    rig.finish_pod("first")
    until(lambda: is_open(second))


def test_check_names_the_pod_that_waits(rig):
    rig.start_plugin()
    rig.run_pod("holder", rig.ask(1))
    admit_waiting(rig, "newcomer", rig.ask(1))
    output = run_check(rig, 0, "warn pods: .*default/newcomer")
    assert not any("default/holder" in finding for finding in list_findings(output, "warn"))


def test_waiting_pod_is_no_holder_in_the_metrics_and_costs_no_request_once_it_is_deleted(rig):
    review_quickly(rig)
    rig.start_with_metrics()
    rig.run_pod("holder", rig.ask(1))
    pod = rig.assign("newcomer", rig.ask(1))
    rig.kubelet.admit(pod)
    expect_held_back(rig, pod)
    limit = "hami_vgpu_memory_limit_bytes"
    assert [len(rig.scrape(limit, pod=name)) for name in ("holder", "newcomer")] == [1, 0]
    rig.delete_pod("newcomer")

    def is_quiet():
        rig.api.requests.clear()
        return stays(lambda: not rig.api.requests, 0.5)

    until(is_quiet)


def test_static_pod_that_an_earlier_plugin_served_keeps_its_chip(rig):
    review_quickly(rig)
    rig.start_plugin()
    static = rig.make_pod("static", rig.ask(1))
    static["metadata"]["uid"] = uuid.uuid4().hex
    rig.kubelet.make_sandbox(static)
    rig.kubelet.record(static, "c0", [f"{rig.driver.uuid(1)}-0"], pb.ContainerAllocateResponse(envs=whole(1)))
    pod = rig.assign("newcomer", rig.ask(1))
    rig.kubelet.admit(pod)
    expect_held_back(rig, pod)
    rig.kubelet.stop_containers(static)
    until(lambda: is_open(rig.kubelet.find_gate(pod)))
