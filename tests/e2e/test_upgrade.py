"""Pods run on while the plugin is upgraded from the last release or the Go plugin, and rolled back."""

import re
import sys

import pytest

from testbed.standins.driver import PROJECT
from testbed.standins.process import run, until
from tests.e2e.conftest import (
    LARGE,
    LISTING_OFTEN,
    PROGRAM_FILES,
    SMALL,
    WORD,
    assert_right,
    assert_runs_right,
    crash_container,
    identify,
    run_check,
    wait_for_a_leak_to_go,
    wait_for_registrations_to_end,
)
from tests.e2e.test_updates import start_successor

LAST_RELEASE = "0.3.0"
LAST_RELEASE_COMMIT = "77a013d"


@pytest.fixture
def last_release(tmp_path):
    """The command that runs it."""
    git = ["git", "-c", f"safe.directory={PROJECT}", "-C", PROJECT]  # root may not own the clone
    try:
        run(*git, "cat-file", "-e", f"{LAST_RELEASE_COMMIT}^{{commit}}")
    except RuntimeError:
        pytest.skip(f"this copy lacks the commit {LAST_RELEASE_COMMIT}: use a clone with the full history")
    for name in PROGRAM_FILES:
        (tmp_path / name).write_text(run(*git, "show", f"{LAST_RELEASE_COMMIT}:{name}"))
    command = (sys.executable, str(tmp_path / PROGRAM_FILES[0]))
    assert LAST_RELEASE in run(*command, "--version")
    return command


def roll_to(cluster, command):
    """As a DaemonSet does: the new plugin is ready before the old one stops."""
    successor = start_successor(cluster, "--check_idle_vnpu_interval=1", command=command)
    assert cluster.plugin.stop() == 0
    wait_for_registrations_to_end(successor)
    cluster.plugin = successor


def assert_restarts_right(cluster, name, container, asks):
    crash_container(cluster, name, container)
    assert_right(cluster, name, *asks)


def test_pods_run_and_restart_through_an_upgrade_and_a_rollback(cluster, last_release):
    ask = cluster.ask
    pods = {
        "before": [ask(0, init=True), ask(1, template=SMALL), ask(1, template=LARGE)],
        "upgraded": [ask(2, init=True), ask(3, template=LARGE), ask(3, template=SMALL)],
        "rolled-back": [ask(4, template=SMALL), ask(5, 6)],
    }
    cluster.start_plugin(command=last_release)
    assert_runs_right(cluster, "before", *pods["before"])
    owned = {cluster.driver.create_vnpu(1, SMALL), cluster.driver.create_vnpu(1, LARGE)}
    identities = {"before": identify(cluster, "before")}
    report = cluster.report()

    roll_to(cluster, LISTING_OFTEN)
    assert_runs_right(cluster, "upgraded", *pods["upgraded"])
    owned |= {cluster.driver.create_vnpu(3, SMALL), cluster.driver.create_vnpu(3, LARGE)}
    identities["upgraded"] = identify(cluster, "upgraded")
    wait_for_a_leak_to_go(cluster, 7)
    assert cluster.driver.vnpus() == owned
    assert cluster.report() == report
    check = run_check(cluster)
    assert "default/before/c2" in check
    assert not re.findall(r"^(?:warn|fail) .*default/.*", check, re.MULTILINE)
    assert identify(cluster, "before") == identities["before"]
    assert_restarts_right(cluster, "before", "c1", pods["before"])
    identities["before"] = identify(cluster, "before")

    roll_to(cluster, last_release)
    assert_runs_right(cluster, "rolled-back", *pods["rolled-back"])
    wait_for_a_leak_to_go(cluster, 7)
    assert cluster.driver.vnpus() == owned
    assert {name: identify(cluster, name) for name in identities} == identities
    for name in identities:
        assert_restarts_right(cluster, name, "c2", pods[name])


def test_pod_of_the_go_plugin_runs_on_through_a_takeover(cluster, go_plugin):
    ask = cluster.ask(3, template=SMALL)
    assert_runs_right(cluster, "before", ask)
    before = identify(cluster, "before")
    go_plugin.close()
    until(lambda: cluster.allocatable(WORD) == 0, every=0.1)
    cluster.start_plugin()
    assert_runs_right(cluster, "after", cluster.ask(4))
    assert identify(cluster, "before") == before
    assert_restarts_right(cluster, "before", "c0", [ask])
