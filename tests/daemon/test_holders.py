"""Who holds a chip follows from the node's own records: the replies, and the cgroups that have a process."""

import uuid

import pytest

from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from testbed.standins.scheduler import format_assignment
from tests.allocation import LARGE, SMALL
from tests.checking import find_row, run_check
from tests.helpers import stays

LIMIT = "hami_vgpu_memory_limit_bytes"
MIB = 1 << 20


def rewrite_assignment(rig, name, ask):
    """As Volcano does to a running pod after a preemption that it abandons."""
    rig.update_pod(name, {"metadata": {"annotations": format_assignment("Ascend910B3", [ask], "2.9")}})


def break_chip(rig, physical_id):
    rig.driver.set(physical_id, health=2, codes="80E01801")


# --- Cgroups ---


@pytest.mark.parametrize("whose", ["the leak's pod", "an unknown pod"])
def test_empty_cgroup_holds_up_no_clean_up(rig, whose):
    rig.set_constants(SLOW_POLL_SECONDS=0.2)
    rig.start_plugin()
    rig.run_pod("job", rig.ask(0, template=SMALL))
    rig.plugin.stop()
    leak = rig.driver.create_vnpu(0, SMALL)
    owner = rig.pod("job") if whose == "the leak's pod" else {"metadata": {"uid": str(uuid.uuid4())}}
    rig.delete_pod("job")
    rig.kubelet.make_sandbox(owner)
    rig.kubelet.empty_cgroup(owner)
    rig.start_plugin("--check_idle_vnpu_interval=1")
    assert f"vNPU {leak} " in until(lambda: rig.events("VNPUReclaimed"))[0]


@pytest.mark.parametrize("place", ["", "sandbox", "container/nested"])
def test_other_mode_waits_for_a_process_anywhere_in_a_pods_cgroup_and_no_longer(make_rig, place):
    rig = make_rig(PRESETS["310P Duo"])
    rig.set_constants(ABSENCE_SECONDS=0.2, TICK_SECONDS=0.1)
    rig.start_plugin()
    rig.run_pod("job", rig.ask(2))
    rig.plugin.stop()
    pod = rig.pod("job")
    rig.kubelet.empty_cgroup(pod)
    cgroup = rig.kubelet.cgroups / f"pod{pod['metadata']['uid']}" / place
    cgroup.mkdir(parents=True, exist_ok=True)
    (cgroup / "cgroup.procs").write_text("4321\n")
    rig.api.delete_pod("job")
    rig.launch_plugin("--standalone").wait_for_log("offering no chips: .*pod")
    assert len(rig.kubelet.registrations) == 1
    rig.kubelet.empty_cgroup(pod)
    rig.wait_for_registration(2)


def test_pod_whose_cgroup_is_empty_has_no_series_and_gets_no_fault_event(rig):
    rig.start_plugin()
    for name in ("ended", "running"):
        rig.run_pod(name, rig.ask(1, template=SMALL))
    rig.plugin.stop()
    rig.kubelet.empty_cgroup(rig.pod("ended"))
    rig.start_with_metrics()
    until(lambda: rig.scrape(LIMIT, pod="running"))
    assert rig.scrape(LIMIT, pod="ended") == []
    break_chip(rig, 1)
    until(lambda: rig.api.pod_events("ChipFenced", "running"))
    assert stays(lambda: not rig.api.pod_events("ChipFenced", "ended"), 0.3)


# --- Annotations that no longer say what a container has ---


def test_fault_is_told_to_the_pod_whose_reply_has_the_chip(rig):
    rig.start_plugin()
    rig.run_pod("victim", rig.ask(1))
    rig.run_pod("bystander", rig.ask(2))
    rewrite_assignment(rig, "victim", rig.ask(3))
    rewrite_assignment(rig, "bystander", rig.ask(1))
    break_chip(rig, 1)
    assert "chip 1 " in until(lambda: rig.api.pod_events("ChipFenced", "victim"))[0]["message"]
    row = find_row(run_check(rig, 1, "fail chips: chip 1 "), rig.driver.uuid(1))
    assert "default/victim" in row
    assert "default/bystander" not in row
    assert rig.api.pod_events("ChipFenced", "bystander") == []


def test_metrics_give_the_chip_and_the_size_of_the_reply(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(1, template=SMALL))
    rig.plugin.stop()
    rewrite_assignment(rig, "job", rig.ask(3, template=LARGE))
    rig.start_with_metrics()
    assert until(lambda: rig.scrape(LIMIT, namespace="default", pod="job", container="c0")) == [16384 * MIB]
    assert rig.scrape(LIMIT, device_uuid=rig.driver.uuid(1)) == [16384 * MIB]


def test_pod_that_is_assigned_but_not_admitted_holds_nothing(rig):
    rig.start_plugin()
    rig.run_pod("running", rig.ask(1, template=SMALL))
    rig.assign("queued", rig.ask(1, template=SMALL), lock=False)
    break_chip(rig, 1)
    until(lambda: rig.api.pod_events("ChipFenced", "running"))
    assert stays(lambda: not rig.api.pod_events("ChipFenced", "queued"), 0.3)
