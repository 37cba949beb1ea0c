"""--resource_name: manifests that were written for a managed cloud run with no edit."""

import pytest

from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from tests.allocation import allocate, read_chips
from tests.checking import check, list_findings, update_allocatable

CLOUD_NAME = "huawei.com/ascend-1980"


@pytest.mark.parametrize(("preset", "word"), [("910B", "ascend-1980"), ("310P Duo", "ascend-310")])
@pytest.mark.no_fork
def test_chips_are_offered_under_the_managed_clouds_name_and_no_other(make_rig, preset, word):
    rig = make_rig(PRESETS[preset])
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.start_with_metrics("--standalone", f"--resource_name=huawei.com/{word}")
    assert [registration.resource_name for registration in rig.kubelet.registrations] == [f"huawei.com/{word}"]
    assert sorted(rig.kubelet.healthy()) == [f"{word}-{physical_id}" for physical_id in rig.driver.chips]
    assert len(read_chips(allocate(rig, chips=(2, 3)))) == 2
    until(lambda: len(rig.scrape("hami_vgpu_memory_limit_bytes", pod="job")) == 2)
    update_allocatable(rig)
    output = check(rig.spawn("--check"), 0, f"resource: +huawei.com/{word}$", r"\d.*default/job/c0")
    assert list_findings(output, "warn") == []


@pytest.mark.parametrize(
    "flags",
    [
        f"--resource_name={CLOUD_NAME}",
        "--standalone --resource_name=ascend-1980",
        "--standalone --resource_name=huawei.com/../ascend",
        "--standalone --resource_name=huawei.com/Ascend910,huawei.com/ascend-1980",
    ],
    ids=["under a scheduler", "no domain", "a path", "two names"],
)
def test_resource_name_that_cannot_work_is_refused(rig, flags):
    process = rig.launch_plugin(*flags.split())
    assert process.wait() == 2
    assert "--resource_name" in process.log() and "unknown flag" not in process.log()
