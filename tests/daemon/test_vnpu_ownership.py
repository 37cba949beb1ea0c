"""Only a vNPU that one of our pods made is ever destroyed. Any other stays, and keeps new pods off its chip."""

import shutil
import signal
import uuid

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from tests.allocation import LARGE, SMALL, expect_refusal, sliced, wait_for_outcome, whole
from tests.helpers import HEALTHY, stays
from tests.vnpus import (
    EVERY_SECOND,
    QUICK_LISTINGS,
    leak,
    outlast_a_leak,
    set_idle,
    wait_for_listings,
    wait_until_destroyed,
)


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(**QUICK_LISTINGS)
    return rig


def boot(rig):
    """Give the node a new boot ID, for the next plugin that starts."""
    path = rig.directory / "boot_id"
    path.write_text(f"{uuid.uuid4()}\n")
    rig.set_constants(**QUICK_LISTINGS, BOOT_ID_FILE=repr(str(path)))


def forget_ended_pods(rig):
    """The kubelet drops their replies from its checkpoint at its next allocation."""
    rig.run_pod("later", rig.ask(5))


def run_as_the_go_plugin_would(rig, name, physical_id):
    pod = rig.assign(name, rig.ask(physical_id, template=SMALL), lock=False)
    reply = pb.ContainerAllocateResponse(envs=sliced(physical_id, SMALL))
    rig.kubelet.record(pod, "c0", [f"{rig.driver.uuid(physical_id)}-0"], reply)
    rig.kubelet.start_containers(pod)
    rig.set_status(pod, phase="Running", containerStatuses=[{"name": "c0", "state": {"running": {}}}])


def is_named_as_unknown(rig, vnpu_id):
    return any(f"-v {vnpu_id}" in event for event in rig.events("UnknownVNPU"))


def assert_not_ours(rig, physical_id, vnpu_id):
    until(lambda: rig.offer(physical_id)[2] == 0 and is_named_as_unknown(rig, vnpu_id))
    assert outlast_a_leak(rig, {vnpu_id})


def assert_destroyed_as_ours(rig, vnpu_id):
    wait_until_destroyed(rig, vnpu_id)
    assert rig.events("UnknownVNPU") == []


# --- vNPUs of others ---


@pytest.mark.parametrize("used", [0, 1], ids=["idle", "in-use"])
def test_hand_made_vnpu_stays_and_its_chip_takes_no_pod_until_it_is_gone(rig, used):
    rig.start_with_metrics(EVERY_SECOND)
    vnpu = rig.driver.create_vnpu(2, SMALL, used)
    assert_not_ours(rig, 2, vnpu)
    expect_refusal(rig, rig.assign("late", rig.ask(2, template=SMALL)), "chip 2 .*vNPU")
    wait_for_outcome(rig, "chip_unavailable")
    assert len(rig.events("UnknownVNPU")) == 1
    assert rig.events("ChipFenced") == []

    rig.driver.remove_vnpu(vnpu)
    until(lambda: rig.offer(2) == HEALTHY)
    assert rig.run_pod("after", rig.ask(2)) == [whole(2)]


def test_chip_whose_vnpu_was_there_before_the_plugin_is_never_offered(rig):
    vnpu = rig.driver.create_vnpu(2, SMALL)
    rig.start_plugin(EVERY_SECOND)
    assert rig.offer(2)[2] == 0
    assert_not_ours(rig, 2, vnpu)


def test_event_gives_the_command_with_the_cards_id_and_the_chips_id_on_that_card(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    vnpu = rig.driver.create_vnpu(3, "vir02")
    rig.start_plugin()
    (event,) = until(lambda: rig.events("UnknownVNPU"))
    assert f"npu-smi set -t destroy-vnpu -i 32768 -c 1 -v {vnpu}" in event


@pytest.mark.parametrize(
    ("pods_chip", "pods_template"),
    [(0, LARGE), (1, SMALL), (0, "")],
    ids=["another-template", "another-chip", "whole-chip"],
)
def test_reply_that_does_not_fit_makes_no_vnpu_ours(rig, pods_chip, pods_template):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(pods_chip, template=pods_template))
    vnpu = rig.driver.create_vnpu(0, SMALL)
    wait_for_listings(rig)
    rig.finish_pod("job")
    assert_not_ours(rig, 0, vnpu)


def test_reply_that_comes_after_the_vnpu_does_not_make_it_ours(rig):
    rig.start_plugin(EVERY_SECOND)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    until(lambda: is_named_as_unknown(rig, vnpu))
    run_as_the_go_plugin_would(rig, "job", 0)
    wait_for_listings(rig)
    rig.finish_pod("job")
    assert_not_ours(rig, 0, vnpu)


@pytest.mark.parametrize("restart", [False, True], ids=["same-plugin", "next-plugin"])
def test_ended_pods_reply_counts_no_longer_once_its_chip_has_been_listed(rig, restart):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    wait_for_listings(rig)
    rig.finish_pod("job")
    wait_for_listings(rig)
    if restart:
        rig.plugin.stop()
    vnpu = rig.driver.create_vnpu(0, SMALL)
    if restart:
        rig.start_plugin(EVERY_SECOND)
    assert rig.kubelet.device_ids(rig.pod("job"))  # the checkpoint still has the reply
    assert_not_ours(rig, 0, vnpu)


def test_leak_is_destroyed_beside_a_hand_made_vnpu(rig):
    rig.start_plugin(EVERY_SECOND)
    leaked = leak(rig, 0, used=1)
    hand_made = rig.driver.create_vnpu(0, LARGE)
    set_idle(rig, leaked)
    assert_not_ours(rig, 0, hand_made)


# --- vNPUs of our pods ---


def test_vnpu_of_a_running_pod_leaves_its_chip_on_offer(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("first", rig.ask(0, template=SMALL))
    rig.driver.create_vnpu(0, SMALL, used=1)
    wait_for_listings(rig)
    assert rig.run_pod("second", rig.ask(0, template=SMALL)) == [sliced(0, SMALL)]
    assert (rig.offer(0), rig.events("UnknownVNPU")) == (HEALTHY, [])


def test_vnpu_of_a_running_pod_leaves_its_chip_on_offer_while_the_cgroups_cannot_be_seen(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    shutil.rmtree(rig.host / "sys/fs/cgroup")
    wait_for_listings(rig)
    rig.driver.create_vnpu(0, SMALL, used=1)
    wait_for_listings(rig)
    assert stays(lambda: rig.offer(0) == HEALTHY and not rig.events("UnknownVNPU"), 0.5)


def test_vnpu_of_a_pod_that_is_slow_to_start_is_ours(rig):
    rig.start_plugin(EVERY_SECOND)
    pod = rig.assign("job", rig.ask(0, template=SMALL))
    rig.kubelet.admit(pod)
    until(lambda: not rig.lock())
    wait_for_listings(rig)  # the pod has a reply and no process, like one that has ended
    rig.kubelet.start_containers(pod)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    wait_for_listings(rig)
    rig.finish_pod("job")
    assert_destroyed_as_ours(rig, vnpu)


def test_vnpu_of_a_pod_that_the_go_plugin_served_is_ours(rig):
    rig.start_plugin(EVERY_SECOND).stop()
    run_as_the_go_plugin_would(rig, "job", 0)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.start_plugin(EVERY_SECOND)
    wait_for_listings(rig)
    assert rig.offer(0) == HEALTHY
    rig.finish_pod("job")
    assert_destroyed_as_ours(rig, vnpu)


def test_pod_that_ends_and_leaks_while_the_plugin_is_down_has_its_leak_destroyed(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    rig.plugin.stop()
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.delete_pod("job")
    rig.start_plugin(EVERY_SECOND)
    assert_destroyed_as_ours(rig, vnpu)


def test_ended_pods_reply_counts_until_a_listing_of_its_own_chip_succeeds(rig):
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    rig.driver.set(0, fail_vnpu=-8010)
    wait_for_listings(rig)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.finish_pod("job")
    wait_for_listings(rig)
    rig.driver.set(0, fail_vnpu=0)
    assert_destroyed_as_ours(rig, vnpu)


# --- The marks ---


@pytest.mark.parametrize("reboot", [False, True], ids=["restart", "reboot"])
def test_mark_outlasts_the_plugin_and_the_pods_reply(rig, reboot):
    boot(rig)
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    forget_ended_pods(rig)
    rig.plugin.stop(signal.SIGKILL)
    if reboot:
        boot(rig)
    set_idle(rig, vnpu)
    rig.start_plugin(EVERY_SECOND)
    assert_destroyed_as_ours(rig, vnpu)


def test_mark_outlasts_a_listing_that_fails(rig):
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    forget_ended_pods(rig)
    rig.driver.set(0, fail_vnpu=-8010)
    wait_for_listings(rig)
    set_idle(rig, vnpu)
    rig.driver.set(0, fail_vnpu=0)
    assert_destroyed_as_ours(rig, vnpu)


@pytest.mark.parametrize("reboot", [False, True], ids=["same-boot", "next-boot"])
def test_mark_goes_with_a_vnpu_that_goes_by_itself(rig, reboot):
    boot(rig)
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    forget_ended_pods(rig)
    rig.driver.remove_vnpu(vnpu)
    wait_for_listings(rig)
    if reboot:
        rig.plugin.stop()
        boot(rig)
    rig.driver.create_vnpu(0, SMALL, vnpu_id=vnpu)
    if reboot:
        rig.start_plugin(EVERY_SECOND)
    assert_not_ours(rig, 0, vnpu)


def test_mark_does_not_pass_to_a_vnpu_of_another_template_with_the_same_id(rig):
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0, used=1)
    rig.plugin.stop()
    rig.driver.create_vnpu(0, LARGE, vnpu_id=vnpu)
    rig.start_plugin(EVERY_SECOND)
    assert_not_ours(rig, 0, vnpu)


def destroy_a_leak(rig):
    """Start a plugin, and let it destroy a leak on chip 0 whose pod the checkpoint has forgotten."""
    boot(rig)
    rig.start_plugin(EVERY_SECOND)
    vnpu = leak(rig, 0)
    forget_ended_pods(rig)
    wait_until_destroyed(rig, vnpu)
    wait_for_listings(rig)
    return vnpu


@pytest.mark.slow
def test_vnpu_that_we_destroyed_is_still_ours_when_each_boot_brings_it_back(rig):
    vnpu = destroy_a_leak(rig)
    rig.plugin.stop()
    rig.start_plugin(EVERY_SECOND)  # a plugin that never sees the vNPU must keep its mark too
    for _ in range(2):
        wait_for_listings(rig)
        rig.plugin.stop()
        boot(rig)
        rig.driver.create_vnpu(0, SMALL, vnpu_id=vnpu)
        rig.start_plugin(EVERY_SECOND)
        assert_destroyed_as_ours(rig, vnpu)


@pytest.mark.slow
@pytest.mark.parametrize("restart", [False, True], ids=["same-plugin", "next-plugin"])
def test_hand_made_vnpu_that_takes_a_destroyed_id_within_the_boot_is_not_ours_even_after_a_reboot(rig, restart):
    vnpu = destroy_a_leak(rig)
    if restart:
        rig.plugin.stop()
    rig.driver.create_vnpu(0, SMALL, vnpu_id=vnpu)
    if restart:
        rig.start_plugin(EVERY_SECOND)
    assert_not_ours(rig, 0, vnpu)
    rig.plugin.stop()
    boot(rig)
    rig.start_plugin(EVERY_SECOND)
    assert_not_ours(rig, 0, vnpu)


def test_pods_vnpu_that_takes_a_destroyed_id_within_the_boot_is_ours(rig):
    vnpu = destroy_a_leak(rig)
    leak(rig, 0, vnpu_id=vnpu)
    assert_destroyed_as_ours(rig, vnpu)


@pytest.mark.parametrize("content", [b"", b'{"cut": [', b"\xff\0\0\0", b"7", b"[null]"])
def test_damaged_file_of_marks_makes_no_vnpu_ours_and_stops_no_clean_up(rig, content):
    marks = rig.kubelet.directory / "ascend-device-plugin/vnpus.json"
    marks.parent.mkdir(exist_ok=True)
    marks.write_bytes(content)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.start_plugin(EVERY_SECOND)
    assert_not_ours(rig, 0, vnpu)


def test_vnpu_that_was_first_seen_without_the_cgroups_does_not_become_ours_by_an_ended_pods_reply(rig):
    rig.set_constants(**QUICK_LISTINGS)
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    rig.finish_pod("job")
    hidden = (rig.host / "sys/fs/cgroup").rename(rig.directory / "hidden")
    wait_for_listings(rig)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    wait_for_listings(rig)
    hidden.rename(rig.host / "sys/fs/cgroup")
    assert outlast_a_leak(rig, {vnpu})


def test_leak_of_a_pod_that_starts_and_ends_between_two_listings_is_ours(rig):
    rig.set_constants(**QUICK_LISTINGS)
    rig.start_plugin(EVERY_SECOND)
    pod = rig.assign("job", rig.ask(0, template=SMALL))
    (rig.kubelet.cgroups / f"pod{pod['metadata']['uid']}").mkdir()  # the kubelet makes it before the sandbox
    rig.kubelet.admit(pod)
    wait_for_listings(rig)
    rig.plugin.stop()
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.finish_pod("job")
    rig.start_plugin(EVERY_SECOND)
    until(lambda: vnpu not in rig.driver.vnpus())
    assert rig.events("UnknownVNPU") == []


def test_vnpu_whose_template_cannot_be_read_withholds_only_a_chip_that_no_pod_has_sliced(rig):
    rig.set_constants(**QUICK_LISTINGS)
    rig.start_with_metrics(EVERY_SECOND)
    rig.run_pod("job", rig.ask(1, template=SMALL))
    for physical_id in (1, 2):
        rig.driver.create_vnpu(physical_id, "unknown")
    wait_for_listings(rig)
    until(lambda: rig.offer(2)[2] == 0)
    assert rig.offer(1)[2] == 4
    assert [rig.scrape("ascend_device_plugin_chip_withheld", id=n, reason="has_vnpu") for n in (1, 2)] == [[], [1]]
