"""Odd nodes and roles, which must cost neither a chip nor a flood of requests."""

import pytest

from testbed.apiserver import Fault
from testbed.driver import PRESETS, write_pci_device
from testbed.scheduler import Ask
from tests.allocation import FOR_EVER, mounts_of
from tests.helpers import stays
from tests.restarts import QUICK_SEARCH, starts_no_search, wait_for_searches


def test_pod_that_holds_a_chip_under_a_name_of_any_domain_keeps_it_from_being_offered_again(rig):
    rig.start_plugin("--standalone", "--resource_name=example.com/chip")
    pod = rig.make_pod("job", Ask(["any"]))
    pod["spec"]["containers"][0]["resources"] = {"limits": {"example.com/chip": "1"}}
    rig.admit(rig.bind(pod))
    rig.plugin.stop()
    rig.launch_plugin("--standalone").wait_for_log("offering no chips: .*example.com/chip")
    assert len(rig.kubelet.registrations) == 1


@pytest.mark.parametrize(("link", "target"), [("physfn", "../0000:a0:00.0"), ("driver", "../../drivers/vfio-pci")])
def test_virtual_function_or_chip_of_a_virtual_machine_is_no_missing_chip(rig, link, target):
    device = rig.host / "sys/bus/pci/devices/0000:01:00.1"
    write_pci_device(device, 0x19E5, 0xD802, 0x120000)
    (device / link).symlink_to(target)
    rig.set_constants(**QUICK_SEARCH)
    rig.start_plugin()
    assert starts_no_search(rig, 2)
    (device / link).unlink()
    wait_for_searches(rig, 1)


def test_label_that_a_policy_forbids_is_named_and_does_not_repeat_the_report(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.set_constants(RETRY_SECONDS=0.1)
    rig.api.faults += [Fault("PATCH .*/nodes/"), Fault("PATCH .*/nodes/", times=FOR_EVER, status=400)]
    rig.start_plugin("--standalone").wait_for_log("WARNING cannot set the node's labels accelerator")
    requests = len(rig.api.requests)
    assert stays(lambda: len(rig.api.requests) == requests, 1)


def test_file_that_only_our_own_container_still_has_is_not_mounted(rig):
    for directory in ("usr/local/dcmi", "host/usr/local"):
        (rig.host / directory).mkdir(parents=True)
    rig.start_plugin("--standalone", "--pass_device_specs")
    assert "/usr/local/dcmi" not in mounts_of(rig.kubelet.allocate(["Ascend910-0"]))
    (rig.host / "host/usr/local/dcmi").mkdir()
    assert "/usr/local/dcmi" in mounts_of(rig.kubelet.allocate(["Ascend910-0"]))
