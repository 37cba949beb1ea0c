"""/healthz and /readyz."""

import re
import socket
import sys

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.process import until
from testbed.standins.rig import fetch
from tests.allocation import FOR_EVER
from tests.checking import status_of


def test_probes_tell_alive_from_ready_and_a_port_in_use_stops_nothing(rig):
    with socket.create_server(rig.metrics_endpoint):
        rig.start_with_metrics().wait_for_log("metrics and probes are disabled")
    until(lambda: status_of(rig, "/readyz") == 200)
    rig.kubelet.stop()
    rig.api.stop()
    rig.driver.set(0, hang="all")
    until(lambda: status_of(rig, "/readyz") == 503)
    assert status_of(rig, "/healthz") == status_of(rig, "/metrics") == 200


PLUGIN_THAT_GETS_STUCK = """
import os, threading
import ascend_device_plugin as plugin

def make_stick(owner, name):
    original = getattr(owner, name)
    def method(*arguments):
        if os.path.exists("stuck"):
            threading.Event().wait()
        return original(*arguments)
    setattr(owner, name, method)

make_stick(plugin.NodeReporter, "step")
make_stick(plugin.Wakeup, "wait")
plugin.STUCK_LOOP_SECONDS = 4
plugin.REPORT_JITTER_SECONDS = 0
plugin.run()
"""


@pytest.mark.slow
def test_healthz_names_every_stuck_loop_but_those_that_wait_on_the_driver(rig):
    def list_stuck_loops():
        return set(re.findall("the (.*?) loop is stuck", fetch(f"http://{rig.metrics_address}/healthz")[1]))

    rig.command = [sys.executable, "-c", PLUGIN_THAT_GETS_STUCK]
    rig.start_with_metrics("--check_idle_vnpu_interval=1")
    rig.driver.set(0, hang="all")
    until(lambda: rig.offer(0)[0] == {"Unhealthy"})  # by now, the call has hung for longer than a loop may
    until(lambda: status_of(rig, "/healthz") == 200)
    (rig.directory / "stuck").touch()
    until(lambda: list_stuck_loops() == {"main", "reporter"})
    assert status_of(rig, "/healthz") == 503


def read_readiness(rig):
    return fetch(f"http://{rig.metrics_address}/readyz")[1]


def test_readiness_names_a_missing_configmap(rig):
    (rig.directory / "devices").mkdir()
    rig.launch_plugin(f"--config_file={rig.directory}/devices", f"--metrics_address={rig.metrics_address}")
    assert "ConfigMap" in until(lambda: read_readiness(rig))


def test_plugin_that_cannot_report_to_the_scheduler_is_not_ready(rig):
    rig.api.faults.append(Fault("PATCH .*/nodes/", times=FOR_EVER, status=400))
    rig.launch_plugin(f"--metrics_address={rig.metrics_address}")
    assert until(lambda: "not reported to the scheduler" in read_readiness(rig))
