"""The systemd unit, under a real systemd that runs as a user's manager inside the sandbox."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from testbed.cluster.cluster import PATIENCE_SECONDS
from testbed.standins.driver import PROJECT
from testbed.standins.process import Process, run, until
from tests.helpers import stays

SYSTEMD = "/lib/systemd/systemd"
UNIT = PROJECT / "examples/ascend-device-plugin.service"
SETTINGS = Path("/etc/ascend-device-plugin")
COMMAND = Path("/opt/ascend-device-plugin/bin/ascend-device-plugin")

pytestmark = pytest.mark.skipif(not os.path.exists(SYSTEMD), reason="needs systemd")


@pytest.fixture
def systemctl(cluster, tmp_path):
    """The unit is installed for standalone mode. The manager knows no other service, so it starts none."""
    run("sh", "-ec", "\n".join(re.findall(r"^#   \$ (.*)", UNIT.read_text(), re.MULTILINE)))
    (SETTINGS / "environment").write_text("MODE_FLAGS=--standalone --pass_device_specs\n")
    COMMAND.parent.mkdir(parents=True)
    COMMAND.write_text(f'#!/bin/sh\nexec {sys.executable} {PROJECT}/ascend_device_plugin.py "$@" 2>> {tmp_path}/log\n')
    COMMAND.chmod(0o755)
    units = tmp_path / "units"
    units.mkdir()
    shutil.copy(UNIT, units)
    for target in ("default", "basic"):
        (units / f"{target}.target").write_text("[Unit]\n")
    Path("/run/systemd/system").mkdir(parents=True)  # systemd takes this to mean that it has booted the machine
    places = {"XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_UNIT_PATH": str(units), "HOME": str(tmp_path)}
    environment = {"PATH": os.environ["PATH"], **places}
    manager = Process([SYSTEMD, "--user", "--log-target=console"], tmp_path / "manager.log", environment)

    def run_systemctl(*arguments):
        return run("systemctl", "--user", *arguments, UNIT.name, env=environment).strip()

    try:
        until((tmp_path / "systemd/private").exists)
        yield run_systemctl
        run_systemctl("stop")
    finally:
        manager.popen.kill()
        print(manager.log(), *(path.read_text() for path in tmp_path.glob("log")))
        for directory in (SETTINGS, COMMAND.parent.parent, "/run/systemd"):
            shutil.rmtree(directory)


def read_property(systemctl, name):
    return systemctl("show", "--value", f"--property={name}")


def test_unit_is_started_once_it_serves_and_restarts_for_a_late_chip(cluster, systemctl):
    cluster.driver.set(7, absent=1)
    systemctl("start")
    waited_us = int(read_property(systemctl, "ActiveEnterTimestampMonotonic"))
    waited_us -= int(read_property(systemctl, "ExecMainStartTimestampMonotonic"))
    assert waited_us < 59e6  # so it was the socket that ended the wait
    assert "/device-plugins/." in Path("/proc/net/unix").read_text()
    until(lambda: cluster.allocatable("Ascend910") == 7, PATIENCE_SECONDS, every=0.1)
    assert cluster.scrape("ascend_device_plugin_config_valid") == [1]

    cluster.driver.set(7, absent=0)
    until(lambda: cluster.allocatable("Ascend910") == 8, PATIENCE_SECONDS, every=0.1)
    assert read_property(systemctl, "NRestarts") == "1"


def test_unit_waits_for_a_driver_that_is_loading(cluster, systemctl):
    cluster.driver.set_loaded(False)
    systemctl("start", "--no-block")
    until(lambda: read_property(systemctl, "SubState") == "start-pre", every=0.1)
    assert stays(lambda: read_property(systemctl, "MainPID") == "0", 1)
    cluster.driver.set_loaded(True)
    until(lambda: cluster.allocatable("Ascend910") == 8, PATIENCE_SECONDS, every=0.1)


def test_unit_never_gives_up_on_a_plugin_that_exits_before_it_serves(systemctl):
    """Six starts in ten seconds are more than systemd allows by default."""
    COMMAND.write_text("#!/bin/sh\nexit 3\n")
    systemctl("start", "--no-block")
    until(lambda: int(read_property(systemctl, "NRestarts")) >= 6, 50, every=0.5)
    assert read_property(systemctl, "ActiveState") != "failed"
