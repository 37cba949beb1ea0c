"""Soft slices, the rule that no slice is widened, and nodes without Ascend Docker Runtime."""

import json
import shutil
import struct

import pytest

from testbed.standins.process import until
from tests.allocation import SMALL, SOFT_HOME, expect_refusal, format_usage, mounts_of, sliced, whole
from tests.helpers import DATA, HEALTHY, UNHEALTHY

LOCAL_SHM = {"NPU_LOCAL_SHM_PATH": "/hami-vnpu-shmem/vnpu_local_shmem"}
POLICY = "huawei.com/npu-sched-policy"
DRIVER = "/usr/local/Ascend/driver"


def make_host_files(rig, *paths):
    for path in paths:
        file = rig.host / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def use_newer_library(rig):
    """The newer generation is known by the name of one of its variables."""
    newer = rig.assets / "newer"
    newer.write_bytes((rig.assets / "libvnpu.so").read_bytes() + b"\0NPU_MEMORY_LIMIT_MB\0")
    newer.rename(rig.assets / "libvnpu.so")


def format_chip_usage(slots, ready=1):
    """The newer generation's file for one chip. A slot is a PID, the bytes used and an active flag."""
    content = bytearray(6224)
    for number, (pid, used_bytes, active) in enumerate(slots):
        struct.pack_into("<i4xQ56xI", content, 1080 + 80 * number, pid, used_bytes, active)
    struct.pack_into("<I", content, 6220, ready)
    return content


def read_mode(rig):
    """What the scheduler is told: the two mode annotations, and a chip's count and cores."""
    annotations = rig.node_annotations()
    chip = rig.report()[0]
    return annotations["hami-vnpu-core"], annotations["hami.io/enpu"], chip["count"], chip["devcore"]


def write_config(rig, **settings):
    entry = {"chipName": "910B3", "commonWord": "Ascend910B3", "resourceName": "huawei.com/Ascend910B3"}
    entry |= {"memoryAllocatable": 65536, "aiCore": 20, "templates": [{"name": SMALL, "memory": 16384}]}
    rig.config_file.write_text(json.dumps({"vnpus": {**settings, "configs": [entry]}}))


# --- Never a wider slice ---


def test_template_node_refuses_what_it_cannot_serve_as_assigned(rig):
    rig.start_plugin()
    expect_refusal(rig, rig.assign("no-mode", rig.ask(0, quota_mib=4096), hami="2.11"), "4096.*65536")
    expect_refusal(rig, rig.assign("cores", rig.ask(0, cores=30), hami="2.11"), "soft slice")
    expect_refusal(rig, rig.assign("cores-only", rig.ask(0, cores=30), hami="2.11", mode="other"), "soft slice")
    expect_refusal(rig, rig.assign("two-chips", rig.ask(0, 1, template=SMALL), hami="2.10"), f"{SMALL}.*chip")
    expect_refusal(rig, rig.assign("enpu", rig.ask(0), hami="2.11", mode=" vCANN-RT"), "ENPU")

    pod = rig.make_pod("edited", rig.ask(0, template=SMALL))
    pod["metadata"]["annotations"]["huawei.com/Ascend910B3"] = json.dumps([{"UUID": rig.driver.uuid(0)}])
    expect_refusal(rig, rig.bind(pod), "16384")

    assert rig.run_pod("whole", rig.ask(2, 3), hami="2.11") == [whole(2, 3)]
    assert rig.run_pod("template", rig.ask(4, template=SMALL), hami="2.11", mode="template") == [sliced(4, SMALL)]


def test_soft_node_tells_slices_from_whole_chips(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    assert rig.run_pod("whole", rig.ask(0), hami="2.11") == [whole(0)]
    assert rig.run_pod("no-mode", rig.ask(1, quota_mib=4096), hami="2.11")[0]["NPU_MEM_QUOTA"] == "4096"
    assert rig.run_pod("hami-2.10", rig.ask(2, template=SMALL), hami="2.10")[0]["NPU_MEM_QUOTA"] == "16384"
    assert rig.run_pod("other-mode", rig.ask(3, template=SMALL), hami="2.11", mode="x") == [sliced(3, SMALL)]

    pod = rig.make_pod("unequal", rig.ask(4, 5, quota_mib=4096), hami="2.11")
    annotations = pod["metadata"]["annotations"]
    for key in ("hami.io/Ascend910B3-devices-allocated", "huawei.com/Ascend910B3"):
        annotations[key] = annotations[key].replace("4096", "8192", 1)
    expect_refusal(rig, rig.bind(pod), "c0")


# --- The node's mode ---


def test_mode_and_split_count_follow_the_first_setting_that_is_set(rig):
    rig.enable_soft_slicing()
    rig.node_config_file.write_text("nodes: []")
    shutil.copy(DATA / "hami-2.11.yaml", rig.config_file)
    rig.start_plugin()
    until(lambda: read_mode(rig) == ("true", "false", 10, 100))
    assert len(rig.kubelet.healthy()) == 80

    rig.configure_node(hami_vnpu_core=True, hamiVnpuMode="template")
    until(lambda: read_mode(rig) == ("false", "false", 4, 20))
    rig.configure_node(vDeviceCount=6)
    until(lambda: read_mode(rig) == ("true", "false", 6, 100))
    rig.configure_node(hami_vnpu_core=False)
    until(lambda: read_mode(rig) == ("false", "false", 4, 20))


def test_enpu_in_the_config_gives_a_template_node_and_a_warning(rig):
    write_config(rig, hamiVnpuMode="enpu", deviceSplitCount=10)
    rig.start_plugin().wait_for_log("WARNING .*(enpu|ENPU)")
    assert read_mode(rig) == ("false", "false", 4, 20)
    assert rig.run_pod("job", rig.ask(0, template=SMALL), hami="2.11") == [sliced(0, SMALL)]


# --- Soft slices ---


def test_soft_slice_gets_the_go_plugins_mounts_but_only_of_files_that_exist(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    until(lambda: rig.offer(0) == HEALTHY)
    assert read_mode(rig) == ("true", "false", 4, 100)
    host_files = [f"{DRIVER}/lib64/driver"]
    for name, added in [("bare", []), ("full", ["/usr/local/bin/npu-smi", "/etc/ascend_install.info"])]:
        make_host_files(rig, *added, f"{DRIVER}/version.info")
        pod = rig.assign(name, rig.ask(0, quota_mib=1000), lock=False)
        directory = f"{SOFT_HOME}/containers/{pod['metadata']['uid']}_c0"
        assert mounts_of(rig.admit(pod)["c0"]) == {
            **{path: (path, True) for path in [*host_files, *added, f"{DRIVER}/version.info"]},
            "/hami-vnpu-core": (f"/{SOFT_HOME}", True),
            "/etc/ld.so.preload": (f"/{SOFT_HOME}/ld.so.preload", True),
            "/hami-shared-region": ("/usr/local/hami-shared-region", False),
            "/hami-vnpu-shmem": (f"/{directory}", False),
        }
        for writable in (directory, "usr/local/hami-shared-region"):
            assert (rig.host / writable).stat().st_mode & 0o777 == 0o777


def test_reply_follows_the_library_on_the_host_whose_generation_stays_while_a_slice_runs(rig):
    rig.enable_soft_slicing()
    daemon = rig.start_plugin("--check_idle_vnpu_interval=1")
    older = {**whole(4, 1), **LOCAL_SHM, "NPU_GLOBAL_SHM_PATH": "/hami-shared-region/4_global_registry"}
    older |= {"NPU_MEM_QUOTA": "4096", "NPU_PRIORITY": "30"}
    assert rig.run_pod("older", rig.ask(4, 1, quota_mib=4096, cores=30)) == [older]

    use_newer_library(rig)
    daemon.wait_for_log("WARNING .*libvnpu.so stays as it is.*drain the node")
    assert rig.run_pod("still-older", rig.ask(4, 1, quota_mib=4096, cores=30)) == [older]
    for name in ("older", "still-older"):
        rig.delete_pod(name)
    daemon.wait_for_log("libvnpu.so that reads NPU_MEMORY_LIMIT_MB")
    rig.driver.set(7, health=2)  # once this shows, so does the library
    until(lambda: rig.offer(7) == UNHEALTHY)
    newer = {**whole(4, 1), **LOCAL_SHM, "NPU_GLOBAL_SHM_PATH": "/hami-shared-region/global_registry"}
    newer |= {"NPU_MEMORY_LIMIT_MB": "4096", "NPU_COMPUTE_LIMIT": "30", "NPU_SCHED_POLICY": "spatial"}
    assert rig.run_pod("newer", rig.ask(4, 1, quota_mib=4096, cores=30)) == [newer]
    assert rig.run_pod("no-cores", rig.ask(4, 1, quota_mib=4096)) == [{**newer, "NPU_COMPUTE_LIMIT": "100"}]


@pytest.mark.parametrize(("node_setting", "expected"), [({}, "fixed"), ({"hamiCorePolicy": " Dynamic"}, "dynamic")])
def test_policy_is_the_pods_else_the_nodes_else_the_global_one(rig, node_setting, expected):
    def assign_with_policy(name, policy):
        pod = rig.make_pod(name, rig.ask(0, quota_mib=4096))
        pod["metadata"]["annotations"][POLICY] = policy
        return rig.bind(pod)

    write_config(rig, hamiCorePolicy="fixed")
    rig.enable_soft_slicing(**node_setting)
    use_newer_library(rig)
    rig.start_plugin()
    assert rig.run_pod("plain", rig.ask(0, quota_mib=4096))[0]["NPU_SCHED_POLICY"] == expected
    expect_refusal(rig, assign_with_policy("bad", "fastest"), POLICY)
    assert rig.admit(assign_with_policy("own", "overdraft"))["c0"].envs["NPU_SCHED_POLICY"] == "overdraft"


def test_newer_librarys_use_is_read_from_one_file_for_each_chip(rig):
    rig.enable_soft_slicing()
    use_newer_library(rig)
    rig.start_with_metrics()
    rig.run_pod("job", rig.ask(6, 2, 4, 5, quota_mib=1000), rig.ask(3, quota_mib=1000))
    per_chip, single = sorted((rig.host / SOFT_HOME / "containers").iterdir())
    slots = [(7, 100, 1), (8, 1000, 0), (0, 1000, 1), (9, 23, 1)]
    (per_chip / "vnpu_local_shmem.device-6").write_bytes(format_chip_usage(slots))
    (per_chip / "vnpu_local_shmem.device-2").write_bytes(format_chip_usage([(7, 5, 1)]))
    (per_chip / "vnpu_local_shmem.device-4").write_bytes(format_chip_usage(slots, ready=0))
    (per_chip / "vnpu_local_shmem.device-5").write_bytes(format_chip_usage(slots)[:6200])
    (single / "vnpu_local_shmem").write_bytes(format_usage(77))
    used = "hami_vgpu_memory_used_bytes"
    assert sorted(rig.scrape(used)) == [5, 77, 123]
    assert rig.scrape(used, container="c0", vdevice_index=6, device_uuid=rig.driver.uuid(6)) == [123]
    assert rig.scrape(used, container="c1", vdevice_index=0, device_uuid=rig.driver.uuid(3)) == [77]


def test_soft_slice_whose_directory_cannot_be_made_is_refused(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    (rig.host / SOFT_HOME / "containers").touch()
    expect_refusal(rig, rig.assign("job", rig.ask(0, quota_mib=1000), rig.ask(1)), "cannot make .*directory")


def test_running_soft_slice_keeps_its_files_when_the_kubelet_asks_again(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    rig.run_pod("job", rig.ask(0, quota_mib=1000))
    usage = next((rig.host / SOFT_HOME / "containers").iterdir()) / "vnpu_local_shmem"
    usage.write_bytes(format_usage(77))
    rig.kubelet.checkpoint.lose()
    rig.kubelet.admit(rig.pod("job"))
    assert usage.read_bytes() == format_usage(77)


def test_library_is_staged_by_rename_and_soft_slicing_follows_its_presence(rig):
    rig.configure_node(hami_vnpu_core=True)
    daemon = rig.start_plugin()
    daemon.wait_for_log("soft slicing is .*: there is no .*libvnpu.so")
    assert read_mode(rig) == ("false", "false", 4, 20)
    assert not rig.driver.shared()

    rig.enable_soft_slicing()
    until(lambda: rig.node_annotations()["hami-vnpu-core"] == "true")
    staged = rig.host / SOFT_HOME / "libvnpu.so"
    with staged.open("rb") as mapped:
        (rig.assets / "libvnpu.so").write_bytes(staged.read_bytes() + b"rebuilt")
        until(lambda: staged.read_bytes().endswith(b"rebuilt"))
        assert not mapped.read().endswith(b"rebuilt")

    daemon.stop()
    shutil.rmtree(rig.assets)
    rig.start_plugin()
    assert "NPU_MEM_QUOTA" in rig.run_pod("job", rig.ask(0, quota_mib=1000))[0]


def test_busy_chip_is_withheld_from_the_scheduler_only_and_device_share_is_kept_on(rig):
    rig.enable_soft_slicing(filterDevices={"index": [7]})
    rig.driver.set(1, busy=1)
    rig.start_plugin().wait_for_log("chip 1 .* takes no new pods: .*-8013")
    until(lambda: [rig.offer(n) for n in range(3)] == [HEALTHY, ({"Healthy"}, True, 0), HEALTHY])
    rig.driver.set(1, busy=0)
    (rig.driver.state / "share2").unlink()
    until(lambda: rig.offer(1) == HEALTHY and rig.driver.shared() == set(range(7)))


# --- Without Ascend Docker Runtime ---


def test_device_specs_carry_the_chips_nodes_and_refuse_a_template(rig):
    make_host_files(rig, "/dev/hisi_hdc")
    rig.start_plugin("--pass_device_specs")
    reply = rig.admit(rig.assign("job", rig.ask(5, 2), lock=False))["c0"]
    nodes = ["/dev/davinci5", "/dev/davinci2", "/dev/davinci_manager", "/dev/hisi_hdc"]
    assert [(d.host_path, d.container_path, d.permissions) for d in reply.devices] == [(n, n, "rw") for n in nodes]
    assert mounts_of(reply) == {f"{DRIVER}/lib64": (f"{DRIVER}/lib64", True)}
    expect_refusal(rig, rig.assign("sliced", rig.ask(0, template=SMALL)), f"{SMALL}, which only Ascend Docker Runtime")
