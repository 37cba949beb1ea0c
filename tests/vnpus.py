"""Shorthands for the tests of vNPUs that pods leave behind."""

import uuid

from testbed.standins.process import until
from tests.allocation import LARGE, SMALL
from tests.helpers import stays

EVERY_SECOND = "--check_idle_vnpu_interval=1"
THREE_PASSES_SECONDS = 3
QUICK_LISTINGS = {"SLOW_POLL_SECONDS": 0.1, "TICK_SECONDS": 0.05}
SPARE_CHIP = 6


def wait_for_listings(rig):
    """Until each chip's vNPUs have been listed several times. A listing is one call, and one more for each vNPU."""
    total = rig.driver.count_calls()["vnpu"] + 5 * (len(rig.driver.chips) + len(rig.driver.vnpus()))
    until(lambda: rig.driver.count_calls()["vnpu"] >= total)


def leak(rig, physical_id, template=SMALL, used=0, vnpu_id=None):
    """Run a pod whose vNPU outlives it. With `used`, clean-up has to wait for set_idle."""
    name = f"leaky-{uuid.uuid4().hex[:8]}"
    rig.run_pod(name, rig.ask(physical_id, template=template))
    vnpu_id = rig.driver.create_vnpu(physical_id, template, used, vnpu_id)
    wait_for_listings(rig)
    rig.finish_pod(name)
    return vnpu_id


def set_idle(rig, vnpu_id, template=SMALL):
    rig.driver.create_vnpu((vnpu_id - 100) // 16, template, used=0, vnpu_id=vnpu_id)


def wait_until_destroyed(rig, vnpu_id):
    until(lambda: vnpu_id not in rig.driver.vnpus())


def outlast_a_leak(rig, vnpu_ids):
    """Whether just these vNPUs are left once clean-up has destroyed a newer leak, and so had its chance at them."""
    wait_until_destroyed(rig, leak(rig, SPARE_CHIP, LARGE))
    return stays(lambda: rig.driver.vnpus() == vnpu_ids, 0.5)
