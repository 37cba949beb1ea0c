"""Faults where the real kubelet's or API server's behaviour matters."""

import configparser
import os
import shlex
import signal

from testbed.cluster import PODS_PATH
from testbed.driver import PROJECT
from testbed.process import run, until
from testbed.scheduler import LOCK
from tests.e2e.conftest import WORD, identify, serve
from tests.helpers import stays


def assert_serves(cluster, name):
    until(lambda: cluster.allocatable(WORD) == 32)
    cluster.assign(name, cluster.driver.ask(7))
    assert cluster.read_env(name) == {"ASCEND_VISIBLE_DEVICES": "7"}


def test_sick_chip_leaves_allocatable_and_returns_while_its_pod_runs_on(cluster):
    serve(cluster)
    assert_serves(cluster, "job")
    before = identify(cluster, "job")
    cluster.driver.set(7, health=2, codes="80E01801")
    until(lambda: cluster.allocatable(WORD) == 28)
    cluster.driver.set(7, health=0)
    until(lambda: cluster.allocatable(WORD) == 32)
    until(lambda: "ChipRecovered" in cluster.kubectl("describe", "node"), every=0.5)
    assert cluster.kubectl("describe", "node").count("0x80E01801") == 1
    assert identify(cluster, "job") == before


def test_pod_whose_init_container_held_a_chip_survives_kubelet_restarts(cluster):
    plugin = serve(cluster)
    cluster.assign("job", cluster.driver.ask(1, init=True), cluster.driver.ask(2))
    cluster.wait_for_pod("job")
    before = identify(cluster, "job")
    for restart in range(3):
        cluster.stop("kubelet")
        cluster.start("kubelet")
        until(lambda restart=restart: plugin.log().count("registered") >= restart + 2)
        assert_serves(cluster, f"after-{restart}")  # by now the kubelet has admitted the older pods again
        assert identify(cluster, "job") == before


def test_deleted_socket_and_an_overlapping_plugins_exit(cluster):
    old = serve(cluster)
    os.unlink(f"/var/lib/kubelet/device-plugins/{WORD}.sock")
    until(lambda: old.log().count("registered") == 2)
    assert_serves(cluster, "first")
    new = serve(cluster, "--metrics_address=off")
    assert stays(lambda: (old.log().count("registered"), new.log().count("registered")) == (2, 1), 2)
    assert old.stop() == 0
    until(lambda: new.log().count("registered") == 2)
    assert_serves(cluster, "second")


def test_allocate_rides_out_a_restart_of_the_api_server(cluster):
    plugin = serve(cluster)
    plugin.popen.send_signal(signal.SIGSTOP)  # so that the kubelet's call is waiting when the server goes
    cluster.assign("job", cluster.driver.ask(3))
    assert stays(lambda: cluster.pod("job")["status"]["phase"] == "Pending", 1)
    cluster.stop("kube-apiserver")
    plugin.popen.send_signal(signal.SIGCONT)
    cluster.start("kube-apiserver")
    cluster.wait_for_api()
    assert cluster.read_env("job") == {"ASCEND_VISIBLE_DEVICES": "3"}
    until(lambda: LOCK not in cluster.node_annotations())


def test_sigkill_during_a_call_fails_that_pod_alone_and_its_lock_goes(cluster):
    plugin = serve(cluster)
    plugin.popen.send_signal(signal.SIGSTOP)
    cluster.assign("victim", cluster.driver.ask(0, template="vir10_3c_32g"))
    assert stays(lambda: cluster.pod("victim")["status"]["phase"] == "Pending", 1)
    plugin.stop(signal.SIGKILL)
    assert cluster.wait_for_pod("victim")["phase"] == "Failed"
    serve(cluster)
    cluster.api("POST", PODS_PATH, cluster.make_pod("heir", cluster.driver.ask(4)))
    assert cluster.read_env("heir") == {"ASCEND_VISIBLE_DEVICES": "4"}
    until(lambda: "DeadLockReleased" in cluster.kubectl("describe", "node"), 60, every=0.5)
    assert LOCK not in cluster.node_annotations()


def reboot(cluster, plugin):
    cluster.stop("kubelet")
    plugin.stop(signal.SIGKILL)
    cluster.kill_containers()


def test_pods_survive_a_reboot_only_if_the_plugin_is_up_before_the_kubelet(cluster):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(PROJECT / "examples/ascend-device-plugin.service")
    assert unit["Unit"]["Before"] == "kubelet.service"
    plugin = serve(cluster)
    assert_serves(cluster, "job")

    reboot(cluster, plugin)
    cluster.driver.set_driver(init_ms=2000)  # longer than the kubelet would wait
    plugin = cluster.launch_plugin()
    run(*shlex.split(unit["Service"]["ExecStartPost"].lstrip("-")))
    cluster.start("kubelet")
    until(lambda: identify(cluster, "job")[1][0][1:] == (1, True), 120, every=0.2)
    assert until(lambda: cluster.read_env("job")) == {"ASCEND_VISIBLE_DEVICES": "7"}

    reboot(cluster, plugin)
    cluster.start("kubelet")
    until(lambda: cluster.pod("job")["status"]["phase"] == "Failed", 120, every=0.2)
    assert "no healthy devices" in cluster.pod("job")["status"]["message"]
    check = cluster.launch_plugin("--check")
    check.wait_for_log("warn pods: pod default/job was rejected .* after a reboot")
