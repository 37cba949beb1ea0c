"""The released annotations, labels, event reasons and metrics, as literals and seen from outside.

Add to these lists with each release. A change to an existing entry breaks somebody's manifest, alert or dashboard.
"""

import json
import re

from testbed.standins.apiserver import Fault
from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from testbed.standins.rig import fetch
from tests.allocation import SMALL, SOFT_HOME, format_usage

# --- Annotations, labels and events ---


def test_annotations_and_labels(rig):
    rig.start_plugin()
    rig.run_pod("job", rig.ask(0), rig.ask(1))
    until(lambda: rig.api.pod_annotations("job")["hami.io/bind-phase"] == "success")
    pod = rig.pod("job")["metadata"]
    assert pod["annotations"]["hami.io/Ascend910B3-devices-to-allocate"] == ";;"
    assert re.fullmatch(rf"{pod['uid']},2,\w*", pod["annotations"]["hami.io/Ascend910B3-devices-served"])

    node = rig.node_annotations()
    assert re.fullmatch(r"Reported_\d{4}\.\d\d\.\d\d \d\d:\d\d:\d\d", node.pop("hami.io/node-handshake-Ascend910B3"))
    assert json.loads(node.pop("hami.io/node-register-Ascend910B3"))[4] == {
        "id": "99C8E95B-502E749F-03459D96-11781EBD-FB2A8B59",
        "index": 4,
        "count": 4,
        "devmem": 65536,
        "devcore": 20,
        "type": "Ascend910B3",
        "numa": 0,
        "health": True,
        "devicevendor": "Ascend910B3",
        "custominfo": {"NetworkID": 1},
    }
    assert node == {"hami-vnpu-core": "false", "hami.io/enpu": "false"}
    assert rig.api.node_labels()["node.kubernetes.io/npu.chip.name"] == "910B3"
    assert rig.api.node_labels()["huawei.com/driver.version"] == "25.5.1"
    assert "99C8E95B-502E749F-03459D96-11781EBD-FB2A8B59-3" in rig.kubelet.devices
    assert (rig.kubelet.directory / "Ascend910B3.sock").samefile(
        rig.kubelet.directory / rig.kubelet.registrations[0].endpoint
    )


def test_event_reasons(rig):
    rig.set_constants(REPORT_SECONDS=3, LOCK_GRACE_SECONDS=1)
    rig.driver.set(7, down=1)
    rig.driver.set(0, health=2)
    rig.driver.create_vnpu(1, SMALL)
    rig.annotate_node({"hami.io/mutex.lock": "2026-03-02T10:00:00Z,default,gone", "ascend-device-plugin/cordon": "2"})
    rig.start_plugin("--check_idle_vnpu_interval=1")
    for reason in ("ChipFenced", "UnknownVNPU", "DeadLockReleased", "ChipsMissing", "ChipCordoned"):
        until(lambda reason=reason: rig.events(reason))
    rig.driver.set(0, health=0)
    rig.annotate_node({"ascend-device-plugin/cordon": "no-such-chip"})
    rig.config_file.write_text("vnpus: [")
    for reason in ("ChipRecovered", "ConfigRejected", "ChipUncordoned", "ConfigWarning"):
        until(lambda reason=reason: rig.events(reason))
    event = next(stored for path, stored in dict(rig.api.objects).items() if "/events/" in path)
    assert (event["involvedObject"]["kind"], event["involvedObject"]["name"]) == ("Node", "npu-node-a")
    assert event["source"]["component"] == "ascend-device-plugin"


def test_event_reasons_annotation_and_exit_code_of_0_3_0(make_rig):
    rig = make_rig(PRESETS["910C"][:4])
    rig.set_constants(FIRST_SEARCH_SECONDS=0.5, MAX_SEARCH_SECONDS=0.5)
    daemon = rig.start_plugin()
    pod = rig.assign("job", rig.ask(0))
    reply = rig.admit(pod)["c0"]
    assert dict(reply.annotations) == {"ascend-device-plugin/meant-for": f"{pod['metadata']['uid']}/c0"}
    until(lambda: rig.api.pod_events("ModuleSplit", "job"))

    misled = rig.assign("misled", rig.ask(2, 3), lock=False)
    rig.kubelet.record(misled, "c0", rig.kubelet.choose(2), reply)
    until(lambda: rig.api.pod_events("StartBlocked", "misled"))

    rival = rig.launch_plugin("--standalone")
    until(lambda: rig.events("PluginConflict"))
    assert rival.stop() == 0

    (rig.host / "host/dev").mkdir(parents=True)
    (rig.host / "host/dev/hisi_hdc").touch()
    assert daemon.wait() == 3
    assert rig.events("PluginRestarting")


def test_standalone_labels_of_0_3_0(rig):
    rig.start_plugin("--standalone")
    labels = {
        "accelerator": "huawei-Ascend910",
        "huawei.com/npu.chip.name": "910B3",
        "huawei.com/npu.driver.version": "25.5.1",
        "huawei.com/npu.chip.memory": "64G",
        "mind-cluster/npu-chip-memory": "64G",
    }
    until(lambda: labels.keys() <= rig.api.node_labels().keys())
    assert labels.items() <= rig.api.node_labels().items()


# --- Metrics ---

HAMI_CHIP = {"device_index", "device_uuid", "device_type"}
HAMI_CONTAINER = {"namespace", "pod", "container", "device_uuid", "vdevice_index"}
EXPORTER_CHIP = {"id", "vdie_id", "model_name", "node"}
EXPORTER_CONTAINER = EXPORTER_CHIP | {"namespace", "pod_name", "container_name"}
METRICS_0_1_0 = {
    "hami_host_gpu_memory_used_bytes": HAMI_CHIP,
    "hami_host_gpu_utilization_ratio": HAMI_CHIP,
    "hami_vgpu_memory_limit_bytes": HAMI_CONTAINER,
    "hami_vgpu_memory_used_bytes": HAMI_CONTAINER,
    "hami_container_device_utilization_ratio": HAMI_CONTAINER,
    "npu_chip_info_health_status": EXPORTER_CHIP,
    "npu_chip_info_utilization": EXPORTER_CHIP,
    "npu_chip_info_temperature": EXPORTER_CHIP,
    "npu_chip_info_power": EXPORTER_CHIP,
    "npu_chip_info_hbm_used_memory": EXPORTER_CHIP,
    "npu_chip_info_hbm_total_memory": EXPORTER_CHIP,
    "npu_chip_info_used_memory": EXPORTER_CHIP,
    "npu_chip_info_total_memory": EXPORTER_CHIP,
    "ascend_device_plugin_build_info": {"version", "python", "mode"},  # mode is from 0.2.0
    "ascend_device_plugin_chip_healthy": {"id", "device_uuid"},
    "ascend_device_plugin_allocations_total": {"outcome"},
    "ascend_device_plugin_allocate_duration_seconds_bucket": {"le"},
    "ascend_device_plugin_allocate_duration_seconds_sum": set(),
    "ascend_device_plugin_allocate_duration_seconds_count": set(),
    "ascend_device_plugin_registrations_total": set(),
    "ascend_device_plugin_api_errors_total": {"code"},
    "ascend_device_plugin_last_report_age_seconds": set(),
    "ascend_device_plugin_vnpus_reclaimed_total": set(),
}
METRICS_0_2_0 = {
    "ascend_device_plugin_chips_missing": set(),
    "ascend_device_plugin_chip_fault": {"id", "device_uuid", "code"},
    "ascend_device_plugin_chip_info": {"id", "device_uuid", "card", "model", "driver_version"},
    "ascend_device_plugin_config_valid": set(),
}
METRICS_0_3_0 = {
    "ascend_device_plugin_starts_blocked_total": set(),
    "ascend_device_plugin_chips": set(),
    "ascend_device_plugin_chip_cordoned": {"id", "device_uuid"},
    "container_npu_utilization": EXPORTER_CONTAINER,
    "container_npu_used_memory": EXPORTER_CONTAINER,
    "container_npu_total_memory": EXPORTER_CONTAINER,
}
METRICS_0_4_0 = {
    "ascend_device_plugin_chip_faults_total": {"id", "device_uuid"},
    "ascend_device_plugin_chip_withheld": {"id", "device_uuid", "reason"},
}
OUTCOMES_0_1_0 = {"granted", "no_pending_pod", "bad_annotation", "no_slot", "count_mismatch", "unknown_uuid"}
OUTCOMES_0_1_0 |= {"unsupported", "host_error", "api_error", "internal_error"}
OUTCOMES_0_2_0 = {"kubelet_error", "chip_unavailable", "unknown_device"}
BUCKETS = ["0.005", "0.01", "0.025", "0.05", "0.1", "0.25", "1", "5", "30", "+Inf"]


def read_label_names(page):
    series = re.findall(r"^(\w+)({.*})? \S+$", page, re.MULTILINE)
    return {name: set(re.findall(r'(\w+)="', labels)) for name, labels in series}


def test_metrics_labels_and_routes(make_rig):
    chips = [{**chip, "physical_id": number} for number, chip in enumerate(PRESETS["310P Duo"])]
    rig = make_rig(chips)
    rig.driver.set(3, health=2, codes="80E01801")
    rig.annotate_node({"ascend-device-plugin/cordon": "2"})
    rig.enable_soft_slicing()
    rig.start_with_metrics("--npu_exporter_metrics")
    rig.api.faults.append(Fault("GET /api/v1/pods", status=503))
    rig.run_pod("job", rig.ask(0, quota_mib=1000), rig.ask(1))
    (next((rig.host / SOFT_HOME / "containers").iterdir()) / "vnpu_local_shmem").write_bytes(format_usage(77))

    def read_page():
        return fetch(f"http://{rig.metrics_address}/metrics")[1]

    expected = METRICS_0_1_0 | METRICS_0_2_0 | METRICS_0_3_0 | METRICS_0_4_0
    until(lambda: read_label_names(read_page()).keys() >= expected.keys())
    page = read_page()
    assert read_label_names(page) == expected
    assert set(re.findall(r'outcome="(\w+)"', page)) == OUTCOMES_0_1_0 | OUTCOMES_0_2_0
    assert re.findall(r'\ble="([^"]+)"', page) == BUCKETS
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", page, re.MULTILINE):
        if name != "ascend_device_plugin_allocate_duration_seconds":
            assert kind == ("counter" if name.endswith("_total") else "gauge")
    assert [fetch(f"http://{rig.metrics_address}/{route}")[0] for route in ("healthz", "readyz")] == [200, 200]
