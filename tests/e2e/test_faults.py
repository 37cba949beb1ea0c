"""Faults and maintenance where the real kubelet's or API server's behaviour matters."""

import configparser
import os
import shlex
import signal

import pytest

from testbed.cluster.cluster import DEVICE_PLUGINS, PATIENCE_SECONDS, paused
from testbed.standins.driver import PROJECT
from testbed.standins.process import SCRIPT, run, until
from tests.e2e.conftest import (
    LARGE,
    SMALL,
    WORD,
    assert_right,
    assert_runs_right,
    count_registrations,
    has_restarted,
    identify,
    reboot,
    scheduled_earlier,
    wait_for_admission_to_begin,
    wait_for_registrations_to_end,
)

EXIT_FOR_RESTART = 3


def assert_serves(cluster, name, physical_id=7):
    until(lambda: cluster.allocatable(WORD) == 32)
    assert_runs_right(cluster, name, cluster.ask(physical_id))


# --- Chips ---


def test_unhealthy_chip_leaves_allocatable_and_returns_while_its_pod_runs_on(cluster):
    cluster.start_plugin()
    assert_serves(cluster, "job")
    before = identify(cluster, "job")
    cluster.driver.set(7, health=2, codes="80E01801")
    until(lambda: cluster.allocatable(WORD) == 28)
    cluster.driver.set(7, health=0, codes="")
    until(lambda: cluster.allocatable(WORD) == 32)
    until(lambda: cluster.events("ChipRecovered"), every=0.2)
    assert cluster.kubectl("describe", "node").count("0x80E01801") == 1
    assert identify(cluster, "job") == before


def test_chip_that_the_kernel_gets_late_is_offered_after_a_restart_while_a_running_pod_is_untouched(cluster):
    cluster.driver.set(2, absent=1)
    plugin = cluster.start_plugin()
    assert cluster.allocatable(WORD) == 28
    assert_runs_right(cluster, "job", cluster.ask(3, init=True), cluster.ask(5, template=SMALL))
    before = identify(cluster, "job")
    cluster.driver.set(2, absent=0)
    assert plugin.popen.wait(PATIENCE_SECONDS) == EXIT_FOR_RESTART
    assert "chip 2" in cluster.events("PluginRestarting")[0]
    cluster.start_plugin()  # as the kubelet or systemd would
    until(lambda: cluster.allocatable(WORD) == 32 and len(cluster.report()) == 8, every=0.2)
    assert_runs_right(cluster, "late", cluster.ask(2), cluster.ask(6))
    assert identify(cluster, "job") == before


# --- The kubelet ---


def test_pod_whose_init_container_held_a_chip_survives_kubelet_restarts(cluster):
    if cluster.version < (1, 22):
        pytest.skip("an older kubelet leaves a plugin no time to register")
    plugin = cluster.start_plugin()
    assert_runs_right(cluster, "job", cluster.ask(1, init=True), cluster.ask(2))
    before = identify(cluster, "job")
    for restart in range(3):
        registrations = count_registrations(plugin)
        cluster.restart_kubelet()
        until(lambda earlier=registrations: count_registrations(plugin) > earlier, PATIENCE_SECONDS)
        assert_serves(cluster, f"after-{restart}", 5 + restart)  # by now the kubelet has admitted the older pods again
        assert identify(cluster, "job") == before


def test_kubelet_with_a_moved_root_directory(cluster):
    root = "/var/lib/moved-kubelet"
    cluster.restart_kubelet(f"--root-dir={root}")
    until(lambda: os.path.exists(f"{root}/pod-resources/kubelet.sock"), PATIENCE_SECONDS)
    assert not os.path.exists(f"{root}/device-plugins")
    plugin = cluster.start_plugin(f"--pod_resources_socket={root}/pod-resources/kubelet.sock")
    asks = {f"pod-{n}": cluster.ask(n, template=SMALL) for n in range(4)}
    with paused(plugin):
        for position, (name, ask) in enumerate(asks.items()):
            cluster.create_pod(scheduled_earlier(cluster.make_pod(name, ask), seconds=10 * position))
    for name, ask in asks.items():
        assert_right(cluster, name, ask)
    assert "pod-resources" not in "".join(line for line in plugin.log().splitlines() if "WARNING" in line)


def test_deleted_socket_comes_back(cluster):
    plugin = cluster.start_plugin()
    path = DEVICE_PLUGINS / f"{WORD}.sock"
    path.unlink()
    until(lambda: path.exists() and count_registrations(plugin) > 1)
    wait_for_registrations_to_end(plugin)
    assert_serves(cluster, "job")


def test_pods_survive_a_reboot_only_if_the_plugin_is_up_before_the_kubelet(cluster):
    if cluster.version < (1, 29):
        pytest.skip("an older kubelet lets pods wait for a late plugin")
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(PROJECT / "examples/ascend-device-plugin.service")
    assert "kubelet.service" in unit["Unit"]["Before"].split()
    plugin = cluster.start_plugin()
    assert_serves(cluster, "job")

    reboot(cluster, plugin)
    cluster.driver.set_driver(init_ms=2000)  # longer than the kubelet would wait
    plugin = cluster.launch_plugin()
    run("env", f"MAINPID={plugin.popen.pid}", *shlex.split(unit["Service"]["ExecStartPost"].lstrip("-")))
    cluster.start("kubelet")
    until(lambda: has_restarted(cluster, "job", "c0"), PATIENCE_SECONDS, every=0.2)
    assert_right(cluster, "job", cluster.ask(7))

    reboot(cluster, plugin)
    cluster.start("kubelet")
    until(lambda: cluster.phase("job") == "Failed", PATIENCE_SECONDS, every=0.2)
    assert "no healthy devices" in cluster.pod("job")["status"]["message"]


# --- The API server ---


def test_allocate_rides_out_a_restart_of_the_api_server(cluster):
    plugin = cluster.start_plugin()
    with paused(plugin):
        cluster.assign("job", cluster.ask(3))
        wait_for_admission_to_begin(cluster, "job")
        cluster.stop("kube-apiserver")
    cluster.start("kube-apiserver")
    cluster.wait_for_api()
    assert_right(cluster, "job", cluster.ask(3))
    until(lambda: not cluster.lock())


# --- The plugin's own process ---


def test_sigkill_during_a_call_fails_that_pod_alone_and_its_lock_goes(cluster):
    plugin = cluster.start_plugin()
    with paused(plugin):
        cluster.assign("victim", cluster.ask(0, template=LARGE))
        wait_for_admission_to_begin(cluster, "victim")
        plugin.stop(signal.SIGKILL)
    assert cluster.wait_for_pod("victim")["phase"] == "Failed"
    cluster.start_plugin()
    cluster.assign("heir", cluster.ask(4), lock=False)
    assert_right(cluster, "heir", cluster.ask(4))
    until(lambda: cluster.events("DeadLockReleased"), 60, every=0.2)
    assert not cluster.lock()


def test_pods_are_served_while_nobody_reads_stderr(cluster, tmp_path):
    os.mkfifo(tmp_path / "stderr")
    with open(os.open(tmp_path / "stderr", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as pipe:
        cluster.launch_plugin(command=["sh", "-c", f'exec "$@" 2> {tmp_path}/stderr', "sh", *SCRIPT])
        until(lambda: cluster.allocatable(WORD) == 32 and cluster.report(), PATIENCE_SECONDS, every=0.1)
        while pipe.write(b"\n"):  # None once the pipe is full
            pass
        for number in range(3):
            assert cluster.run_pod(f"job-{number}", cluster.ask(number)) == [{"ASCEND_VISIBLE_DEVICES": str(number)}]
        kept = bytearray()

        def has_read_the_last_pods_line():
            kept.extend(pipe.read() or b"")
            return b"default/job-2" in kept

        until(has_read_the_last_pods_line)
    assert b"default/job-0" in kept
