"""What --check says of Ascend Docker Runtime, and of the files that it needs."""

import pytest

import ascend_device_plugin as plugin
from testbed.standins.driver import PRESETS, make_chip
from tests.checking import check, list_warnings
from tests.helpers import make_host_files


@pytest.mark.parametrize(
    ("chip", "word"),
    [
        (make_chip("Ascend950PR", 0, 0, pcie=""), "UB"),
        (make_chip("310B1", 0, 0), "310B"),
        (make_chip("310P1", 0, 0, pcie="", product="Atlas 200I SoC A1"), "SoC"),
        (make_chip("Ascend950PR", 0, 0), ""),
        (make_chip("310P3", 0, 0), ""),
    ],
    ids=["950 on UB", "310B", "200I SoC", "950 on PCIe", "310P"],
)
def test_check_says_which_hardware_needs_ascend_docker_runtime(make_rig, chip, word):
    rig = make_rig([chip])
    if word == "UB":
        make_host_files(rig, "/dev/uburma/udma0", "/dev/ummu/tid")
    rig.start_plugin("--standalone", "--pass_device_specs")
    warnings = list_warnings(rig, "--pass_device_specs")
    assert len(warnings) == bool(word)
    if word:
        assert warnings[0].startswith("warn runtime: ")
        assert word in warnings[0] and "Ascend Docker Runtime" in warnings[0]
        make_host_files(rig, "/etc/ascend-docker-runtime.d/base.list")
        assert not any("install" in warning for warning in list_warnings(rig, "--pass_device_specs"))


@pytest.mark.parametrize(("preset", "is_reported"), [("910B", True), ("310B", False)])
def test_npu_smi_may_be_a_link_only_on_a_310b(make_rig, preset, is_reported):
    rig = make_rig(PRESETS[preset])
    for path in (plugin.RUNTIME_FILES[0], "/usr/local/sbin/npu-smi"):
        (rig.host / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (rig.host / path[1:]).touch()
    (rig.host / "usr/local/bin").mkdir(exist_ok=True)
    (rig.host / "usr/local/bin/npu-smi").symlink_to("../sbin/npu-smi")
    process = rig.launch_plugin("--check", "--standalone")
    process.wait()
    assert ("npu-smi is a symbolic link" in process.log()) == is_reported


def test_driver_that_fails_on_a_node_with_ub_devices_brings_up_liburma(rig):
    (rig.host / "dev/uburma").mkdir()
    rig.driver.set_driver(fail_init=-8005)
    check(rig.launch_plugin("--check", "--pass_device_specs"), 1, "warn runtime: .*liburma")
