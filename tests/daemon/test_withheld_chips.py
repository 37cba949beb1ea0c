"""A withheld chip takes no new pod, but a device that a running pod holds stays listed and healthy.

A kubelet that restarts fails a pod whose devices are missing or unhealthy.
"""

import pytest

from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.scheduler import Ask
from tests.allocation import LARGE, SMALL, expect_refusal, wait_for_outcome, whole
from tests.helpers import HEALTHY, stays

HELD = 2
FREE = 5


def cordon(rig, *physical_ids):
    rig.annotate_node({"ascend-device-plugin/cordon": ",".join(map(str, physical_ids))})


def filter_out(rig, *physical_ids):
    rig.configure_node(filterDevices={"index": physical_ids})


def make_vnpus(rig, *physical_ids):
    for physical_id in physical_ids:
        rig.driver.create_vnpu(physical_id, LARGE)


each_reason = pytest.mark.parametrize("withhold", [cordon, filter_out, make_vnpus])
each_mode = pytest.mark.parametrize("flags", [[], ["--standalone"]], ids=["scheduler", "standalone"])


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(REPORT_SECONDS=0.5, REPORT_JITTER_SECONDS=0, SLOW_POLL_SECONDS=0.2, TICK_SECONDS=0.1)
    return rig


def hold_the_chip(rig):
    """Run the pod "holder" on the chip HELD, with an NPU init container. Returns its one device ID."""
    pod = rig.assign("holder", rig.ask(HELD, init=True), rig.ask(HELD))
    if rig.standalone:
        ids = [f"Ascend910-{HELD}"]
        for container in ("c0", "c1"):
            rig.kubelet.record(pod, container, ids, rig.kubelet.allocate(ids))
    rig.admit(pod)
    until(lambda: not rig.lock())
    (device,) = rig.kubelet.device_ids(pod)["c1"]
    return device


def is_on_offer(rig, physical_id):
    if rig.standalone:
        return f"Ascend910-{physical_id}" in rig.kubelet.healthy()
    return bool(rig.offer(physical_id)[2])


def withhold_both_chips(rig, withhold):
    """The free chip shows when the plugin has acted."""
    withhold(rig, HELD, FREE)
    until(lambda: not is_on_offer(rig, FREE))


@each_mode
@each_reason
def test_held_device_stays_healthy_through_restarts_of_the_kubelet_and_the_plugin(rig, flags, withhold):
    rig.start_plugin(*flags)
    device = hold_the_chip(rig)
    withhold_both_chips(rig, withhold)
    assert stays(lambda: device in rig.kubelet.healthy(), 0.5)
    rig.restart_kubelet()
    assert device in rig.kubelet.healthy()
    rig.plugin.stop()
    rig.start_plugin(*flags)
    assert stays(lambda: device in rig.kubelet.healthy(), 0.5)


@each_mode
@each_reason
def test_held_device_of_a_withheld_chip_is_unhealthy_while_the_chip_is_faulty(rig, flags, withhold):
    rig.start_plugin(*flags)
    device = hold_the_chip(rig)
    withhold_both_chips(rig, withhold)
    rig.driver.set(HELD, health=2, codes="80E01801")
    until(lambda: rig.kubelet.devices.get(device) == "Unhealthy")


@each_reason
def test_scheduler_can_place_nothing_on_a_withheld_chip_and_a_pod_already_assigned_is_refused(rig, withhold):
    rig.start_with_metrics()
    rig.run_pod("holder", rig.ask(HELD, template=SMALL))
    withhold_both_chips(rig, withhold)
    until(lambda: not is_on_offer(rig, HELD))
    for physical_id in (HELD, FREE):
        pod = rig.assign(f"late-{physical_id}", rig.ask(physical_id, template=SMALL))
        expect_refusal(rig, pod, f"chip {physical_id} ")
    wait_for_outcome(rig, "chip_unavailable", 2)
    assert rig.run_pod("other", rig.ask(3)) == [whole(3)]
    assert rig.events("ChipFenced") == []


@each_reason
def test_standalone_allocate_refuses_a_withheld_chip_that_the_kubelet_still_takes_for_healthy(rig, withhold):
    rig.start_with_metrics("--standalone")
    device = hold_the_chip(rig)
    withhold_both_chips(rig, withhold)

    def is_refused():
        try:
            rig.kubelet.allocate(["Ascend910-0", device])
        except AdmissionError as error:
            return f"chip {HELD} " in str(error)
        return False

    until(is_refused)
    assert device in rig.kubelet.healthy()
    rig.finish_pod("holder")
    assert is_refused()
    wait_for_outcome(rig, "chip_unavailable", 2)


@pytest.mark.parametrize(("withhold", "health"), [(cordon, "Unhealthy"), (filter_out, None), (make_vnpus, None)])
def test_standalone_device_is_withdrawn_when_its_holder_ends(rig, withhold, health):
    rig.start_plugin("--standalone")
    device = hold_the_chip(rig)
    withhold_both_chips(rig, withhold)
    assert rig.kubelet.devices.get(f"Ascend910-{FREE}") == health
    assert rig.kubelet.devices.get(device) == "Healthy"
    rig.finish_pod("holder")  # the checkpoint keeps its entry
    until(lambda: rig.kubelet.devices.get(device) == health)
    assert len(rig.kubelet.healthy()) == 6


def test_filtered_chip_keeps_only_its_held_device_and_only_while_the_pod_has_a_process(rig):
    rig.start_plugin()
    device = hold_the_chip(rig)
    filter_out(rig, HELD)
    until(lambda: len(rig.kubelet.devices) == 7 * 4 + 1)
    pod = rig.pod("holder")
    rig.kubelet.remove_pod(pod, still_running=True)
    rig.api.delete_pod("holder")
    assert stays(lambda: device in rig.kubelet.healthy(), 0.5)
    (rig.kubelet.cgroups / f"pod{pod['metadata']['uid']}/sandbox/cgroup.procs").write_text("")
    until(lambda: len(rig.kubelet.devices) == 7 * 4)


def test_lower_count_of_containers_keeps_the_held_devices_until_their_pods_end(rig):
    rig.start_plugin()
    names = [f"job-{number}" for number in range(4)]
    for name in names:
        rig.run_pod(name, rig.ask(HELD, template=SMALL))
    held = {device for name in names for device in rig.kubelet.device_ids(rig.pod(name))["c0"]}
    assert len(held) == HEALTHY[2]
    rig.configure_node(vDeviceCount=1)
    until(lambda: [entry["count"] for entry in rig.report()] == 8 * [1])
    rig.restart_kubelet()
    assert held <= set(rig.kubelet.healthy())
    rig.plugin.stop()
    rig.start_plugin()
    assert held <= set(rig.kubelet.healthy())
    for name in names:
        rig.finish_pod(name)
    until(lambda: len(rig.kubelet.devices) == 8)


def test_standalone_holder_is_known_without_the_api_server(rig):
    del rig.environment["KUBECONFIG"]
    rig.start_plugin("--standalone")
    device = hold_the_chip(rig)
    withhold_both_chips(rig, filter_out)
    assert stays(lambda: device in rig.kubelet.healthy(), 0.5)
    (env,) = rig.run_pod("rest", Ask(6 * ["any"]))
    assert env == whole(0, 1, 3, 4, 6, 7)
