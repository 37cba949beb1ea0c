"""--pass_device_specs and --mount_driver: which of the host's files a container gets."""

import pytest

from testbed.standins.driver import DRIVER_DIRECTORY
from tests.allocation import allocate, mounts_of
from tests.helpers import BOTH_MODES, make_file, make_host_files

HCCN_FILES = ["/etc/hccn.conf", "/usr/local/Ascend/driver/tools/hccn_tool", "/var/queue_schedule"]
NPU_SMI = "/usr/local/bin/npu-smi"
NPU_SMI_IN_SBIN = "/usr/local/sbin/npu-smi"


@BOTH_MODES
def test_files_for_jobs_across_nodes_are_given_read_only_once_the_host_has_them(rig, mode):
    rig.start_plugin("--pass_device_specs", *mode)
    assert mounts_of(allocate(rig, "bare")).keys().isdisjoint([*HCCN_FILES, NPU_SMI])

    rig.finish_pod("bare")
    make_host_files(rig, "/host/etc/hccn.conf", HCCN_FILES[1], "/host/var/queue_schedule/socket")
    make_host_files(rig, "/host/usr/local/sbin/npu-smi")
    mounts = mounts_of(allocate(rig, "sbin"))
    assert [mounts.get(path) for path in HCCN_FILES] == [(path, True) for path in HCCN_FILES]
    assert mounts[NPU_SMI] == ("/usr/local/sbin/npu-smi", True)

    rig.finish_pod("sbin")
    make_host_files(rig, f"/host{NPU_SMI}")
    assert mounts_of(allocate(rig, "both"))[NPU_SMI] == (NPU_SMI, True)


@BOTH_MODES
def test_mount_driver_false_leaves_our_mounts_out_and_keeps_the_device_nodes(rig, mode):
    make_host_files(rig, NPU_SMI, "/etc/ascend_install.info", *HCCN_FILES)
    rig.start_plugin("--pass_device_specs", "--mount_driver=false", *mode)
    reply = allocate(rig)
    assert mounts_of(reply) == {}
    assert {device.host_path for device in reply.devices} == {"/dev/davinci0", "/dev/davinci_manager"}


def test_mount_driver_false_keeps_what_enforces_a_soft_slice(rig):
    rig.enable_soft_slicing()
    rig.start_plugin("--pass_device_specs", "--mount_driver=false")
    mounts = mounts_of(rig.admit(rig.assign("job", rig.ask(0, quota_mib=1000)))["c0"])
    assert set(mounts) == {"/hami-vnpu-core", "/etc/ld.so.preload", "/hami-shared-region", "/hami-vnpu-shmem"}


def test_shipped_flags_give_the_same_reply_with_and_without_ascend_docker_runtime(rig):
    rig.start_plugin("--standalone", "--pass_device_specs")
    without = rig.kubelet.allocate(["Ascend910-3"])
    rig.plugin.stop()
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"  # a pod may still name another runtime
    rig.start_plugin("--standalone", "--pass_device_specs")
    assert rig.kubelet.allocate(["Ascend910-3"]) == without
    assert without.envs and without.devices and without.mounts


def test_file_that_only_our_own_container_still_has_is_not_mounted(rig):
    for directory in ("usr/local/dcmi", "host/usr/local"):
        (rig.host / directory).mkdir(parents=True)
    rig.start_plugin("--standalone", "--pass_device_specs")
    assert "/usr/local/dcmi" not in mounts_of(rig.kubelet.allocate(["Ascend910-0"]))
    (rig.host / "host/usr/local/dcmi").mkdir()
    assert "/usr/local/dcmi" in mounts_of(rig.kubelet.allocate(["Ascend910-0"]))


# --- A mount's source must be of the right kind ---


def make_directory(path):
    path.mkdir(parents=True)


# A pod sees the driver's directory at its own path, and the rest of the host under /host.
VIEWS = pytest.mark.parametrize("view", ["host", ""], ids=["in a pod", "on the host"])
FILES = [NPU_SMI, "/etc/ascend_install.info", "/etc/hccl_rootinfo.json", "/etc/hccn.conf"]
FILES += [f"/{DRIVER_DIRECTORY}/version.info", f"/{DRIVER_DIRECTORY}/tools/hccn_tool"]
DIRECTORIES = ["/usr/local/dcmi", "/var/queue_schedule", f"/{DRIVER_DIRECTORY}/include", f"/{DRIVER_DIRECTORY}/topo"]


def locate(rig, view, path):
    return rig.host / ("" if DRIVER_DIRECTORY in path else view) / path.lstrip("/")


@VIEWS
@BOTH_MODES
def test_pod_gets_the_tool_from_sbin_if_a_directory_was_left_in_bin(rig, view, mode):
    make_directory(locate(rig, view, NPU_SMI))
    make_file(locate(rig, view, NPU_SMI_IN_SBIN))
    rig.start_plugin("--pass_device_specs", *mode)
    assert mounts_of(allocate(rig))[NPU_SMI] == (NPU_SMI_IN_SBIN, True)


@VIEWS
@pytest.mark.parametrize("is_right", [True, False], ids=["right kind", "wrong kind"])
def test_each_source_is_mounted_only_if_it_is_of_the_right_kind(rig, view, is_right):
    for path in [*FILES, NPU_SMI_IN_SBIN]:
        (make_file if is_right else make_directory)(locate(rig, view, path))
    for path in DIRECTORIES:
        (make_directory if is_right else make_file)(locate(rig, view, path))
    rig.start_plugin("--pass_device_specs")
    mounts = mounts_of(allocate(rig))
    assert [path for path in FILES + DIRECTORIES if (path in mounts) != is_right] == []
    assert f"/{DRIVER_DIRECTORY}/lib64" in mounts


def test_soft_slice_gets_no_directory_in_place_of_a_file_of_the_driver(rig):
    strays = ["/etc/ascend_install.info", f"/{DRIVER_DIRECTORY}/version.info"]
    for path in [NPU_SMI, *strays]:
        make_directory(locate(rig, "host", path))
    make_file(locate(rig, "host", NPU_SMI_IN_SBIN))
    rig.enable_soft_slicing()
    rig.start_plugin()
    mounts = mounts_of(allocate(rig, quota_mib=1000))
    assert mounts[NPU_SMI] == (NPU_SMI_IN_SBIN, True)
    assert mounts.keys().isdisjoint(strays)


@pytest.mark.parametrize("target", ["../Ascend/tools/npu-smi", "/usr/local/Ascend/tools/npu-smi"])
def test_link_to_the_tool_is_mounted_although_a_pod_sees_the_host_under_another_root(rig, target):
    make_file(locate(rig, "host", "/usr/local/Ascend/tools/npu-smi"))
    link = locate(rig, "host", NPU_SMI)
    link.parent.mkdir()
    link.symlink_to(target)
    rig.start_plugin("--pass_device_specs")
    assert NPU_SMI in mounts_of(allocate(rig))


def test_directory_in_place_of_a_device_node_is_not_passed(rig):
    make_directory(rig.driver.dev / "devmm_svm")
    make_file(rig.driver.dev / "hisi_hdc")
    rig.start_plugin("--pass_device_specs")
    nodes = {device.host_path for device in allocate(rig).devices}
    assert nodes == {"/dev/davinci0", "/dev/davinci_manager", "/dev/hisi_hdc"}
