"""The released flags, exit codes and config keys, as literals. A release may add to them, but change none."""

import re
import shutil
import signal
import textwrap

import pytest

from testbed.standins.process import until
from tests.helpers import DATA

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
    shutil.copy(DATA / "0.1.0" / name, rig.config_file)
    shutil.copy(DATA / "0.1.0" / "node-config.yaml", rig.node_config_file)
    daemon = rig.start_plugin()
    until(lambda: read_offer(rig) == ("true", 8, 10, 65536, 100))
    assert rig.kubelet.resource == f"huawei.com/{word}"
    assert "WARNING" not in daemon.log()
