"""The released surface, as literals and seen from outside: nothing here imports or reads the plugin's source.

Add to these lists with each release. A change to an existing entry breaks somebody's manifest, alert or dashboard.
"""

import json
import re
import shutil
import signal
import textwrap
from pathlib import Path

import pytest

import deviceplugin_pb2 as pb
from testbed.apiserver import Fault
from testbed.driver import PRESETS
from testbed.process import until
from testbed.rig import fetch
from tests.allocation import LARGE, SMALL, SOFT_HOME, envs_of, format_usage, sliced, whole

RELEASE_0_1_0 = Path(__file__).parent / "data/0.1.0"  # its config files, and pods as it left them

# --- Flags and exit codes ---

FLAGS_0_1_0 = {
    "config_file": "devices.yaml",
    "node_config_file": "nodes.yaml",
    "node_name": "npu-node-a",
    "kubelet_root": "kubelet",
    "host_root": "host",
    "check_idle_vnpu_interval": "0",
    "pass_device_specs": None,
    "metrics_address": "[::1]:9395",
    "npu_exporter_metrics": None,
    "report_time_offset": "-1",
    "v": "4",
    "check": None,
}
FLAGS_0_2_0 = {
    "standalone": None,
    "ignore_fault_codes": "0x81078603,80E01801",
    "pod_resources_socket": "kubelet.sock",
    "enable_periodic_idle_vnpu_cleanup": None,
    "idle_vnpu_cleanup_grace_period": "1h30m",
    "idle_vnpu_cleanup_confirmations": "3",
}
FLAGS_0_3_0 = {
    "trial": None,
    "resource_name": "huawei.com/ascend-1980",
    "mount_driver": None,
}
IGNORED_FLAGS = {
    "hw_loglevel": "-1",
    "vmodule": "server=4",
    "log_dir": "",
    "log_file": "plugin.log",
    "log_file_max_size": "1800",
    "log_backtrace_at": ":0",
    "stderrthreshold": "INFO",
    "alsologtostderrthreshold": "2",
    "logtostderr": None,
    "alsologtostderr": None,
    "add_dir_header": None,
    "one_output": None,
    "skip_headers": None,
    "skip_log_headers": None,
    "legacy_stderr_threshold_behavior": None,
}


def test_every_flag_is_accepted_in_each_of_gos_forms(rig):
    words = []
    for name, value in (FLAGS_0_1_0 | FLAGS_0_2_0 | FLAGS_0_3_0 | IGNORED_FLAGS).items():
        for flag in (f"-{name}", f"--{name}"):
            if value is None:
                words += [flag, *(f"{flag}={truth}" for truth in ("true", "1", "T", "false", "0", "F"))]
            else:
                words += [flag, value, f"{flag}={value}"]
    process = rig.spawn(*words, "-version")
    assert process.wait() == 0
    assert re.fullmatch(r"version: \d+\.\d+\.\d+\n", process.log())


def test_exit_codes(rig):
    help_text = rig.spawn("--help")
    failures = {2: rig.spawn("--config"), 1: rig.launch_plugin("--config_file=absent.yaml")}
    check = rig.launch_plugin("--check")
    assert help_text.wait() == 0
    assert set(FLAGS_0_1_0 | FLAGS_0_2_0 | FLAGS_0_3_0) <= set(re.findall(r"--(\w+)", help_text.log()))
    assert all(process.wait() == code for code, process in failures.items())
    assert check.wait() == 1
    assert re.search("^fail ", check.log(), re.MULTILINE)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        assert rig.start_plugin().stop(number) == 0


# --- Config files ---

ENTRY = """
- chipName: 910B3
  commonWord: Word
  resourceName: example.com/chip
  resourceMemoryName: example.com/memory
  memoryAllocatable: %d
  aiCore: 24
  templates: [{name: small, memory: 1000}, {name: large, memory: 2000}]
"""
LIST = "vnpus:" + ENTRY
MAPPING = "vnpus:\n  configs:" + textwrap.indent(ENTRY, "  ")


def wrap_in_configmap(key, text):
    return f"kind: Namespace\n---\napiVersion: v1\nkind: ConfigMap\ndata:\n  {key}: |\n" + textwrap.indent(text, "    ")


def read_offer(rig):
    """The node's mode, its number of chips, and the first chip's count, memory and cores."""
    report = rig.report()
    return (
        rig.node_annotations()["hami-vnpu-core"],
        len(report),
        *(report[0][k] for k in ("count", "devmem", "devcore")),
    )


def reload(rig, file, content):
    scratch = rig.directory / "edit"
    scratch.write_bytes(content if isinstance(content, bytes) else content.encode())
    scratch.rename(file)
    rig.plugin.popen.send_signal(signal.SIGHUP)


def test_forms_of_the_device_config(rig):
    rig.config_file.write_text(LIST % 1000)
    rig.start_plugin()
    assert (rig.kubelet.resource, rig.list_plugin_sockets()[-1]) == ("example.com/chip", "Word.sock")
    forms = [
        (MAPPING % 2000).encode(),
        wrap_in_configmap("device-config.yaml", "nvidia: {}\n" + MAPPING % 3000).encode(),
        wrap_in_configmap("ascend-config.yaml", LIST % 4000).encode(),
        ("# 昇腾\n" + LIST % 5000).replace("\n", "\r\n").encode("utf-16"),
        ("# 昇腾\n" + LIST % 6000).replace(": ", "：").replace(", ", "，").encode(),
        ("# 昇腾\n" + LIST % 7000).encode("gbk"),
        (LIST % 8000).replace("8000", '"８０００"').replace("chipName", "CHIPNAME").encode("utf-8-sig"),
    ]
    for count, form in enumerate(forms, 2):
        reload(rig, rig.config_file, form)
        until(lambda count=count: read_offer(rig) == ("false", 8, count, 1000 * count, 24))


def test_keys_of_both_config_files(rig):
    rig.config_file.write_text(MAPPING % 4000)
    rig.enable_soft_slicing()
    rig.node_config_file.write_text("nodes: []")
    rig.start_plugin()
    device_configs = {
        MAPPING % 4000 + "  hamiVnpuCore: true\n  deviceCoreScaling: 1.5": ("true", 8, 4, 4000, 150),
        LIST % 4000 + "hamiVnpuCore: true": ("true", 8, 4, 4000, 100),
        MAPPING % 4000 + "  hamiVnpuMode: hamiCore\n  deviceSplitCount: 7": ("true", 8, 7, 4000, 100),
        MAPPING % 4000 + "  hamiVnpuCore: true\n  hamiCorePolicy: fixed": ("true", 8, 4, 4000, 100),
    }
    for text, offer in device_configs.items():
        reload(rig, rig.config_file, text)
        until(lambda offer=offer: read_offer(rig) == offer)
    reload(rig, rig.config_file, MAPPING % 4000 + "  hamiVnpuCore: true")
    filters = f"filterDevices: {{index: [7], uuid: [{rig.driver.uuid(6)}]}}"
    node_entries = {
        "name: npu-node-a, vDeviceCount: 2": ("false", 8, 2, 4000, 24),  # without hami-vnpu-core, it is false
        f"name: npu-node-a, hami-vnpu-core: true, deviceCoreScaling: 2, {filters}": ("true", 6, 4, 4000, 200),
        "name: npu-node-*, hamiVnpuMode: hami-core, hamiCorePolicy: fixed, vDeviceCount: 3": ("true", 8, 3, 4000, 100),
    }
    for entry, offer in node_entries.items():
        reload(rig, rig.node_config_file, f"nodes: [{{{entry}}}]")
        until(lambda offer=offer: read_offer(rig) == offer)
    assert not rig.events("ConfigRejected")


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("config.yaml", "Ascend910B3"),
        ("volcano-configmap.yaml", "Ascend910B3"),
        ("config-before-hami-2.7.yaml", "Ascend910B"),
    ],
)
def test_config_files_of_0_1_0_mean_what_they_did(rig, name, word):
    rig.enable_soft_slicing()
    shutil.copy(RELEASE_0_1_0 / name, rig.config_file)
    shutil.copy(RELEASE_0_1_0 / "node-config.yaml", rig.node_config_file)
    daemon = rig.start_plugin()
    until(lambda: read_offer(rig) == ("true", 8, 10, 65536, 100))
    assert rig.kubelet.resource == f"huawei.com/{word}"
    assert "WARNING" not in daemon.log()


# --- What 0.1.0 left on a node ---


def test_pods_and_directories_of_0_1_0_live_on(rig):
    pods = {
        name: rig.api.create_pod(pod) for name, pod in json.loads((RELEASE_0_1_0 / "pods.json").read_text()).items()
    }
    envs = {"template": sliced(0, SMALL), "soft": {**whole(1), "NPU_MEM_QUOTA": "4096"}, "half-served": whole(2)}
    for physical_id, (name, pod) in enumerate(pods.items()):
        reply = pb.ContainerAllocateResponse(envs=envs[name])
        rig.kubelet.record(pod, "c0", [f"{rig.driver.uuid(physical_id)}-0"], reply, "huawei.com/Ascend910B3")
        rig.kubelet.make_sandbox(pod)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    directory = rig.host / SOFT_HOME / "containers" / f"{pods['soft']['metadata']['uid']}_c0"
    directory.mkdir(parents=True)
    (directory / "vnpu_local_shmem").write_bytes(format_usage(77))
    rig.enable_soft_slicing()
    rig.start_with_metrics("--check_idle_vnpu_interval=1")

    assert envs_of(rig.admit(pods["half-served"])) == [sliced(3, LARGE)]
    assert rig.scrape("hami_vgpu_memory_limit_bytes", pod="template") == [16384 << 20]
    assert rig.scrape("hami_vgpu_memory_used_bytes", pod="soft") == [77]
    assert (rig.driver.vnpus(), directory.exists()) == ({vnpu}, True)
    rig.finish_pod("template")
    until(lambda: rig.events("VNPUReclaimed"))
    rig.finish_pod("soft")
    until(lambda: not directory.exists())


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
    "ascend_device_plugin_chip_faults_total": {"id", "device_uuid"},
    "ascend_device_plugin_chip_cordoned": {"id", "device_uuid"},
    "container_npu_utilization": EXPORTER_CONTAINER,
    "container_npu_used_memory": EXPORTER_CONTAINER,
    "container_npu_total_memory": EXPORTER_CONTAINER,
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
    rig.enable_soft_slicing()
    rig.start_with_metrics("--npu_exporter_metrics")
    rig.api.faults.append(Fault("GET /api/v1/pods", status=503))
    rig.run_pod("job", rig.ask(0, quota_mib=1000), rig.ask(1))
    (next((rig.host / SOFT_HOME / "containers").iterdir()) / "vnpu_local_shmem").write_bytes(format_usage(77))

    def read_page():
        return fetch(f"http://{rig.metrics_address}/metrics")[1]

    expected = METRICS_0_1_0 | METRICS_0_2_0 | METRICS_0_3_0
    until(lambda: read_label_names(read_page()).keys() >= expected.keys())
    page = read_page()
    assert read_label_names(page) == expected
    assert set(re.findall(r'outcome="(\w+)"', page)) == OUTCOMES_0_1_0 | OUTCOMES_0_2_0
    assert re.findall(r'\ble="([^"]+)"', page) == BUCKETS
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", page, re.MULTILINE):
        if name != "ascend_device_plugin_allocate_duration_seconds":
            assert kind == ("counter" if name.endswith("_total") else "gauge")
    assert [fetch(f"http://{rig.metrics_address}/{route}")[0] for route in ("healthz", "readyz")] == [200, 200]
