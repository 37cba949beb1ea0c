"""The driver or a chip comes after the daemon has started, so the daemon exits to be restarted."""

import shutil
import signal
import time
from pathlib import Path

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.driver import DRIVER_DIRECTORY, write_pci_device
from testbed.standins.process import until
from tests.checking import status_of
from tests.helpers import BOTH_MODES, HEALTHY
from tests.restarts import (
    PATIENCE_SECONDS,
    QUICK_SEARCH,
    RESTART_CODE,
    is_running,
    keeps_running,
    list_searches,
    restart_on_request,
    starts_no_search,
)

SHARED_NODES = ["davinci_manager", "devmm_svm", "hisi_hdc"]


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(**QUICK_SEARCH)
    return rig


def enter_container(rig):
    """From now on the kernel's device nodes appear under /host/dev, and /dev stays as it is."""
    rig.driver.dev = shutil.copytree(rig.host / "dev", rig.host / "host/dev")


def restart_container(rig, *flags):
    assert rig.plugin.popen.wait(PATIENCE_SECONDS) == RESTART_CODE
    shutil.copytree(rig.driver.dev, rig.host / "dev", dirs_exist_ok=True)
    rig.start_plugin(*flags)


def allocate_device_nodes(rig):
    return {device.host_path for device in rig.admit(rig.assign("job", rig.ask(*range(8))))["c0"].devices}


@BOTH_MODES
def test_container_that_started_before_the_driver_is_restarted_and_pods_get_every_node(rig, mode):
    rig.driver.set_loaded(False)
    enter_container(rig)
    first = rig.plugin = rig.launch_plugin("--pass_device_specs", *mode)
    first.wait_for_log("driver")
    assert keeps_running(first, 1)

    for name in SHARED_NODES[1:]:
        (rig.driver.dev / name).touch()
    rig.driver.set_loaded(True)
    restart_container(rig, "--pass_device_specs", *mode)
    (line,) = [line for line in first.log().splitlines() if "restarting to" in line]
    (event,) = rig.events("PluginRestarting")
    assert event in line
    assert allocate_device_nodes(rig) == {
        f"/dev/{name}" for name in [*SHARED_NODES, *map("davinci{}".format, range(8))]
    }


@pytest.mark.parametrize("directory", ["host/dev", "sys/class/devmm_svm_class"])
def test_shared_node_that_only_the_host_has_causes_one_restart_and_no_search(rig, directory):
    rig.start_plugin("--pass_device_specs")
    (rig.host / directory).mkdir(parents=True)
    (rig.host / directory / "devmm_svm").touch()
    assert rig.plugin.popen.wait(PATIENCE_SECONDS) == RESTART_CODE
    assert "devmm_svm" in rig.plugin.wait_for_log("restarting to")
    (rig.host / "dev/devmm_svm").touch()
    assert keeps_running(rig.start_plugin("--pass_device_specs"), 2)
    assert "/dev/devmm_svm" in allocate_device_nodes(rig)
    assert list_searches(rig) == []


def test_restart_names_the_new_chip_in_the_log_and_in_an_event(rig):
    rig.driver.set(7, absent=1)
    plugin = rig.start_plugin()
    rig.driver.set(7, absent=0)
    assert plugin.popen.wait(PATIENCE_SECONDS) == RESTART_CODE
    (event,) = rig.events("PluginRestarting")
    assert event in plugin.wait_for_log("chip.*7.*restarting to")


def test_restart_does_not_wait_for_an_api_server_that_is_away(rig):
    rig.driver.set(7, absent=1)
    plugin = rig.start_plugin()
    rig.api.stop()
    rig.driver.set(7, absent=0)
    plugin.wait_for_log("restarting to")
    assert plugin.popen.wait(20) == RESTART_CODE


def test_restart_waits_while_a_config_edit_is_rejected(rig):
    good = rig.config_file.read_text()
    rig.driver.set(7, absent=1)
    plugin = rig.start_plugin()
    rig.config_file.write_text("vnpus: [")
    until(lambda: rig.events("ConfigRejected"))
    rig.driver.set(7, absent=0)
    (rig.host / "host/dev").mkdir(parents=True)
    (rig.host / "host/dev/hisi_hdc").touch()  # the other reason for a restart, which needs no search
    assert keeps_running(plugin, 4)
    assert rig.run_pod("job", rig.ask(3)) == [{"ASCEND_VISIBLE_DEVICES": "3"}]

    rig.config_file.write_text(good)
    (rig.host / "dev/hisi_hdc").touch()
    restart_on_request(rig)
    until(lambda: rig.offer(7) == HEALTHY)


def test_filtered_chip_causes_no_restart_until_its_filter_goes(rig):
    rig.configure_node(filterDevices={"index": [6], "uuid": [rig.driver.uuid(7)]})
    for physical_id in (6, 7):
        rig.driver.set(physical_id, absent=1)
    plugin = rig.start_plugin()
    for physical_id in (6, 7):
        rig.driver.set(physical_id, absent=0)
    child = until(lambda: list_searches(rig), PATIENCE_SECONDS)[0]
    until(lambda: not is_running(child), PATIENCE_SECONDS)
    assert keeps_running(plugin, 2)
    assert len(rig.kubelet.registrations) == 1

    rig.configure_node()
    restart_on_request(rig)
    until(lambda: rig.offer(6) == rig.offer(7) == HEALTHY)


@pytest.mark.parametrize(("signals", "code"), [([], RESTART_CODE), ([signal.SIGTERM], 0)], ids=["alone", "SIGTERM"])
def test_restart_waits_for_the_allocation_in_flight_and_a_sigterm_meanwhile_is_a_stop(rig, signals, code):
    rig.set_constants(**QUICK_SEARCH, ALLOCATE_SECONDS=PATIENCE_SECONDS, API_SECONDS=PATIENCE_SECONDS)
    rig.driver.set(7, absent=1)
    plugin = rig.start_plugin()

    def add_chip():
        rig.driver.set(7, absent=0)
        until(lambda: "restarting to" in plugin.log(), PATIENCE_SECONDS)
        time.sleep(0.5)
        for number in signals:
            plugin.popen.send_signal(number)

    pod = rig.assign("job", rig.ask(3))
    device_ids = rig.kubelet.choose(1)
    rig.kubelet.add_pod(pod)
    rig.api.faults.append(Fault("GET /api/v1/pods", before=add_chip))
    reply = rig.kubelet.allocate(device_ids)
    rig.kubelet.record(pod, "c0", device_ids, reply)
    assert dict(reply.envs) == {"ASCEND_VISIBLE_DEVICES": "3"}
    assert plugin.wait() == code
    assert not rig.lock()


def count_wakeups(process):
    statuses = (path.read_text() for path in Path(f"/proc/{process.popen.pid}/task").glob("*/status"))
    return sum(int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0]) for status in statuses)


@pytest.mark.slow
def test_node_without_a_driver_sleeps_and_restarts_when_one_is_installed(make_rig):
    rig = make_rig()
    rig.driver.set_loaded(False)
    shutil.rmtree(rig.host / "sys")
    elsewhere = (rig.host / DRIVER_DIRECTORY).rename(rig.directory / "not-installed")
    plugin = rig.plugin = rig.launch_plugin("--standalone", f"--metrics_address={rig.metrics_address}")
    plugin.wait_for_log("no Ascend driver")
    until(lambda: rig.scrape("ascend_device_plugin_chips") == [0] and status_of(rig, "/readyz") == 200)
    time.sleep(1)
    before = count_wakeups(plugin)
    time.sleep(5)
    assert count_wakeups(plugin) - before <= 10

    elsewhere.rename(rig.host / DRIVER_DIRECTORY)
    rig.driver.set_loaded(True)
    restart_on_request(rig, "--standalone")
    rig.wait_for_registration(1)
    assert list_searches(rig) == []


def test_node_with_the_library_and_no_sign_of_a_chip_is_ready_and_starts_no_child(make_rig):
    rig = make_rig([])
    rig.set_constants(**QUICK_SEARCH)
    write_pci_device(rig.host / "sys/bus/pci/devices/0000:75:00.0", 0x19E5, 0xA250, 0x120000)  # a Kunpeng CPU has it
    rig.plugin = rig.launch_plugin("--standalone", f"--metrics_address={rig.metrics_address}")
    until(lambda: status_of(rig, "/readyz") == 200)
    assert starts_no_search(rig, 2)
