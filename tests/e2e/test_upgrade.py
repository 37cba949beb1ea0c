"""Pods run on while the plugin is upgraded from 0.1.0, and rolled back to it."""

import re
import sys

import pytest

from testbed.driver import PROJECT
from testbed.process import SCRIPT, run, until
from tests.e2e.conftest import LARGE, SMALL, WORD, assert_right, assert_runs_right, crash_container, identify

RELEASE_0_1_0 = "806d6e6"
FILES = ("ascend_device_plugin.py", "deviceplugin_pb2.py", "deviceplugin_pb2_grpc.py")


@pytest.fixture
def earlier_release(tmp_path):
    """The command that runs 0.1.0."""
    git = ["git", "-c", f"safe.directory={PROJECT}", "-C", PROJECT]  # root may not own the clone
    try:
        run(*git, "cat-file", "-e", f"{RELEASE_0_1_0}^{{commit}}")
    except RuntimeError:
        pytest.skip(f"0.1.0 is commit {RELEASE_0_1_0}, which this copy lacks: use a clone with the full history")
    for name in FILES:
        (tmp_path / name).write_text(run(*git, "show", f"{RELEASE_0_1_0}:{name}"))
    command = (sys.executable, str(tmp_path / FILES[0]))
    assert "0.1.0" in run(*command, "--version")
    return command


def switch_to(cluster, command):
    assert cluster.plugin.stop() == 0
    until(lambda: cluster.allocatable(WORD) == 0, every=0.1)
    cluster.start_plugin("--check_idle_vnpu_interval=1", command=command)


def assert_only_a_leak_is_destroyed(cluster, owned):
    leaked = cluster.driver.create_vnpu(7, SMALL)
    until(lambda: leaked not in cluster.driver.vnpus())
    assert cluster.driver.vnpus() == owned


def test_pods_run_on_through_an_upgrade_and_a_rollback(cluster, earlier_release):
    ask = cluster.ask
    pods = {
        "before": [ask(0, init=True), ask(1, template=SMALL), ask(1, template=LARGE)],
        "upgraded": [ask(2, init=True), ask(3, template=LARGE), ask(3, template=SMALL)],
        "rolled-back": [ask(4, template=SMALL), ask(5, 6)],
    }
    cluster.start_plugin(command=earlier_release)
    assert_runs_right(cluster, "before", *pods["before"])
    owned = {cluster.driver.create_vnpu(1, SMALL), cluster.driver.create_vnpu(1, LARGE)}
    identities = {"before": identify(cluster, "before")}
    report = cluster.report()

    switch_to(cluster, SCRIPT)
    assert_runs_right(cluster, "upgraded", *pods["upgraded"])
    owned |= {cluster.driver.create_vnpu(3, SMALL), cluster.driver.create_vnpu(3, LARGE)}
    identities["upgraded"] = identify(cluster, "upgraded")
    assert_only_a_leak_is_destroyed(cluster, owned)
    assert cluster.report() == report
    check = cluster.launch_plugin("--check")
    check.wait()
    assert "default/before/c2" in check.log()
    assert not re.findall(r"^(?:warn|fail) .*default/.*", check.log(), re.MULTILINE)

    switch_to(cluster, earlier_release)
    assert_runs_right(cluster, "rolled-back", *pods["rolled-back"])
    assert_only_a_leak_is_destroyed(cluster, owned)
    assert {name: identify(cluster, name) for name in identities} == identities
    crash_container(cluster, "upgraded", "c2")
    assert_right(cluster, "upgraded", *pods["upgraded"])
