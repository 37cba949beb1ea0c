"""The 310B, whose boards keep the driver in /usr/lib64."""

import json
import re

import pytest

from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from tests.allocation import allocate
from tests.checking import check
from tests.helpers import BOTH_MODES, make_file

# If the host's copy of one of these is loaded in place of ours, the process fails.
SYSTEM_LIBRARIES = "libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 libstdc++.so.6 libgcc_s.so.1 libz.so.1 libssl.so.3"


@pytest.fixture
def board(make_rig):
    """A 310B, with an entry in the scheduler's config."""
    rig = make_rig(PRESETS["310B"])
    entry = {"chipName": "310B1", "commonWord": "Ascend310B", "resourceName": "huawei.com/Ascend310B"}
    rig.config_file.write_text(json.dumps({"vnpus": [{**entry, "memoryAllocatable": 11577}]}))
    return rig


def leave_driver_only_in(rig, directory):
    rig.driver.move_libraries(rig.host / directory)
    for name in SYSTEM_LIBRARIES.split():
        (rig.host / directory / name).write_text("a library of another system\n" * 10)
    del rig.environment["LD_LIBRARY_PATH"]


@pytest.mark.no_fork
@pytest.mark.parametrize("directory", ["host/usr/lib64", "usr/lib64"], ids=["in a pod", "on the host"])
def test_chip_is_offered_with_the_driver_only_in_usr_lib64_and_the_hosts_libc_is_not_loaded(board, directory):
    leave_driver_only_in(board, directory)
    plugin = board.launch_plugin("--standalone", "--pass_device_specs")
    until(lambda: board.kubelet.healthy() or plugin.popen.poll() is not None)
    assert board.kubelet.healthy() == ["Ascend310-0"]
    assert board.kubelet.allocate(["Ascend310-0"]).envs["ASCEND_ALLOW_LINK"] == "True"


@pytest.mark.no_fork
@pytest.mark.parametrize("command", ["--check", "--trial"])
def test_check_and_trial_find_the_driver_in_usr_lib64(board, command):
    leave_driver_only_in(board, "host/usr/lib64")
    process = board.launch_plugin(command)
    process.wait()
    assert re.search("^ok +driver: ", process.log(), re.MULTILINE)
    assert board.driver.uuid(0) in process.log()


@pytest.mark.no_fork
def test_library_in_usr_lib64_whose_dependency_is_missing_is_refused_with_that_name(board):
    leave_driver_only_in(board, "host/usr/lib64")
    (board.host / "host/usr/lib64/libc_sec.so").unlink()
    check(board.launch_plugin("--check"), 1, r"fail driver: .*libc_sec\.so")


@pytest.mark.no_fork
def test_drivers_own_directory_wins_over_a_stale_library_in_usr_lib64(rig):
    for name in ("libdcmi.so", "libc_sec.so"):
        make_file(rig.host / "host/usr/lib64" / name)
    del rig.environment["LD_LIBRARY_PATH"]
    rig.start_plugin("--standalone")
    assert len(rig.kubelet.healthy()) == 8


@BOTH_MODES
def test_container_on_a_310b_may_have_links_in_its_mounts(board, mode):
    board.start_plugin(*mode)
    assert dict(allocate(board).envs) == {"ASCEND_VISIBLE_DEVICES": "0", "ASCEND_ALLOW_LINK": "True"}
