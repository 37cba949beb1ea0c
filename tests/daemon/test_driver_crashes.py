"""The driver crashes the process, and the log says where."""

import re

import pytest

from tests.helpers import BOTH_MODES


def assert_crash_is_located(plugin, cause):
    assert plugin.wait() != 0
    assert re.search(rf"Fatal Python error: {cause}.*ascend_device_plugin\.py", plugin.log(), re.DOTALL)


@BOTH_MODES
@pytest.mark.parametrize("call", ["load", "init", "list"])
def test_daemon_says_where_the_driver_aborted_at_the_start(rig, mode, call):
    rig.driver.set_driver(abort=call)
    assert_crash_is_located(rig.launch_plugin(*mode), "Aborted")


@pytest.mark.parametrize(("crash", "cause"), [("abort", "Aborted"), ("segfault", "Segmentation fault")])
def test_daemon_says_where_the_driver_crashed_while_it_served(rig, crash, cause):
    plugin = rig.start_plugin()
    rig.driver.set(3, **{crash: "all"})
    assert_crash_is_located(plugin, cause)


def test_check_says_where_the_driver_aborted(rig):
    rig.driver.set(3, abort="temperature")
    assert_crash_is_located(rig.launch_plugin("--check"), "Aborted")
