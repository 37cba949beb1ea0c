"""Guards of the config, the monitor, the reports and the probes that no other test notices."""

from testbed.apiserver import Fault
from testbed.process import until
from testbed.rig import fetch
from testbed.scheduler import LOCK, format_lock
from tests.allocation import FOR_EVER
from tests.helpers import UNHEALTHY, chip, stays


def read_readiness(rig):
    return fetch(f"http://{rig.metrics_address}/readyz")[1]


def test_node_configmap_that_does_not_exist_is_no_mistake_at_start_or_on_a_reload(rig):
    (rig.directory / "nodes").mkdir()
    daemon = rig.start_with_metrics(f"--node_config_file={rig.directory}/nodes")
    rig.config_file.touch()
    daemon.wait_for_log("config reloaded")
    assert rig.scrape("ascend_device_plugin_config_valid") == [1]


def test_readiness_names_a_missing_configmap(rig):
    (rig.directory / "devices").mkdir()
    rig.launch_plugin(f"--config_file={rig.directory}/devices", f"--metrics_address={rig.metrics_address}")
    assert "ConfigMap" in until(lambda: read_readiness(rig))


def test_plugin_that_cannot_report_to_the_scheduler_is_not_ready(rig):
    rig.api.faults.append(Fault("PATCH .*/nodes/", times=FOR_EVER, status=400))
    rig.launch_plugin(f"--metrics_address={rig.metrics_address}")
    assert until(lambda: "not reported to the scheduler" in read_readiness(rig))


def test_labels_that_meet_a_conflict_are_set_without_waiting_for_the_next_report(make_rig):
    rig = make_rig()
    rig.set_constants(REPORT_SECONDS=60, RETRY_SECONDS=0.1)
    rig.driver.set(0, fail_hbm=-8010)  # or its size, which comes later, would cause a second report anyway
    rig.api.faults += [Fault("PATCH .*/nodes/"), Fault("PATCH .*/nodes/", status=409)]
    rig.start_plugin("--standalone")
    assert until(lambda: rig.api.node_labels().get("accelerator")) == "huawei-Ascend910"


def test_first_device_list_waits_for_a_slow_chip_and_no_longer(rig):
    rig.set_constants(FIRST_READINGS_SECONDS=600)
    rig.driver.set(3, slow_health=1500)
    daemon = rig.start_plugin()
    assert "chips [0, 1, 2, 3, 4, 5, 6, 7] as" in daemon.wait_for_log(" offers ")


def test_only_a_950_is_named_with_its_npu_id():
    assert [str(chip(3, name)) for name in ("910B3", "Ascend950DT")] == [
        "chip 3 (card 3, U3)",
        "chip 3 (card 3, NPU ID 3, U3)",
    ]


def test_lock_that_was_released_is_not_looked_into_again_while_reports_fail(rig):
    rig.set_constants(REPORT_SECONDS=1, REPORT_JITTER_SECONDS=0, LOCK_GRACE_SECONDS=0.1)
    rig.annotate_node({LOCK: format_lock("gone")})
    rig.start_plugin().wait_for_log("released the node lock")
    rig.api.faults.append(Fault("PATCH .*/nodes/", times=FOR_EVER, status=400))
    rig.api.requests.clear()
    assert stays(lambda: not any(request.startswith("GET /api/v1/nodes/") for request in rig.api.requests), 2.5)


def test_last_chip_is_still_polled_while_all_the_others_hang(rig):
    rig.set_constants(HANG_SECONDS=600)
    rig.start_plugin()
    for number in range(7):
        rig.driver.set(number, hang="health")
    polls = rig.driver.count_calls()["health"]
    until(lambda: rig.driver.count_calls()["health"] >= polls + 9)
    rig.driver.set(7, health=2)
    until(lambda: rig.offer(7) == UNHEALTHY)
