"""Hosts as people have them: the driver in another place, a standing fault, stray files, a closed socket, a crash."""

import json
import os
import re

import pytest

from testbed.driver import DRIVER_DIRECTORY, PRESETS, make_chip
from testbed.process import until
from testbed.scheduler import Ask
from tests.allocation import mounts_of
from tests.checking import check, list_findings, run_check
from tests.preludes import drop_capabilities

BOTH_MODES = pytest.mark.parametrize("mode", [[], ["--standalone"]], ids=["scheduler", "standalone"])
NPU_SMI = "/usr/local/bin/npu-smi"
NPU_SMI_IN_SBIN = "/usr/local/sbin/npu-smi"


def allocate(rig, name="job", **ask):
    return rig.admit(rig.assign(name, rig.ask(0, **ask), lock=False))["c0"]


def make_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o755)


def make_directory(path):
    path.mkdir(parents=True)


# --- A crash in the driver ---


def assert_crash_is_located(plugin, cause):
    assert plugin.wait() != 0
    assert re.search(rf"Fatal Python error: {cause}.*ascend_device_plugin\.py", plugin.log(), re.DOTALL)


@BOTH_MODES
@pytest.mark.parametrize("call", ["load", "init", "list"])
def test_daemon_says_where_the_driver_aborted_at_the_start(rig, mode, call):
    rig.driver.set_driver(abort=call)
    assert_crash_is_located(rig.launch_plugin(*mode), "Aborted")


@pytest.mark.parametrize(("crash", "cause"), [("abort", "Aborted"), ("segfault", "Segmentation fault")])
def test_daemon_says_where_the_driver_crashed_while_it_served(rig, crash, cause):
    plugin = rig.start_plugin()
    rig.driver.set(3, **{crash: "all"})
    assert_crash_is_located(plugin, cause)


def test_check_says_where_the_driver_aborted(rig):
    rig.driver.set(3, abort="temperature")
    assert_crash_is_located(rig.launch_plugin("--check"), "Aborted")


# --- The 310B ---

# If the host's copy of one of these is loaded in place of ours, the process fails.
SYSTEM_LIBRARIES = "libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 libstdc++.so.6 libgcc_s.so.1 libz.so.1 libssl.so.3"


@pytest.fixture
def board(make_rig):
    """A 310B, with an entry in the scheduler's config."""
    rig = make_rig(PRESETS["310B"])
    entry = {"chipName": "310B1", "commonWord": "Ascend310B", "resourceName": "huawei.com/Ascend310B"}
    rig.config_file.write_text(json.dumps({"vnpus": [{**entry, "memoryAllocatable": 11577}]}))
    return rig


def leave_driver_only_in(rig, directory):
    rig.driver.move_libraries(rig.host / directory)
    for name in SYSTEM_LIBRARIES.split():
        (rig.host / directory / name).write_text("a library of another system\n" * 10)
    del rig.environment["LD_LIBRARY_PATH"]


@pytest.mark.no_fork
@pytest.mark.parametrize("directory", ["host/usr/lib64", "usr/lib64"], ids=["in a pod", "on the host"])
def test_chip_is_offered_with_the_driver_only_in_usr_lib64_and_the_hosts_libc_is_not_loaded(board, directory):
    leave_driver_only_in(board, directory)
    plugin = board.launch_plugin("--standalone", "--pass_device_specs")
    until(lambda: board.kubelet.healthy() or plugin.popen.poll() is not None)
    assert board.kubelet.healthy() == ["Ascend310-0"]
    assert board.kubelet.allocate(["Ascend310-0"]).envs["ASCEND_ALLOW_LINK"] == "True"


@pytest.mark.no_fork
@pytest.mark.parametrize("command", ["--check", "--trial"])
def test_check_and_trial_find_the_driver_in_usr_lib64(board, command):
    leave_driver_only_in(board, "host/usr/lib64")
    process = board.launch_plugin(command)
    process.wait()
    assert re.search("^ok +driver: ", process.log(), re.MULTILINE)
    assert board.driver.uuid(0) in process.log()


@pytest.mark.no_fork
def test_library_in_usr_lib64_whose_dependency_is_missing_is_refused_with_that_name(board):
    leave_driver_only_in(board, "host/usr/lib64")
    (board.host / "host/usr/lib64/libc_sec.so").unlink()
    check(board.launch_plugin("--check"), 1, r"fail driver: .*libc_sec\.so")


@pytest.mark.no_fork
def test_drivers_own_directory_wins_over_a_stale_library_in_usr_lib64(rig):
    for name in ("libdcmi.so", "libc_sec.so"):
        make_file(rig.host / "host/usr/lib64" / name)
    del rig.environment["LD_LIBRARY_PATH"]
    rig.start_plugin("--standalone")
    assert len(rig.kubelet.healthy()) == 8


@BOTH_MODES
def test_container_on_a_310b_may_have_links_in_its_mounts(board, mode):
    board.start_plugin(*mode)
    assert dict(allocate(board).envs) == {"ASCEND_VISIBLE_DEVICES": "0", "ASCEND_ALLOW_LINK": "True"}


# --- Fault codes that the operator has listed ---

STANDING_CODE = "80E3A203"


def list_healthy(make_rig, states, *flags):
    """The names of the states in which a 310B4 is offered."""
    rig = make_rig([make_chip("310B4", n, n, **state) for n, state in enumerate(states.values())])
    rig.start_plugin("--standalone", *flags)
    assert len(rig.kubelet.devices) == len(states)
    return [name for n, name in enumerate(states) if f"Ascend310-{n}" in rig.kubelet.healthy()]


def test_chip_with_only_listed_codes_is_healthy_at_any_level(make_rig):
    healthy = {
        "minor": {"health": 1, "codes": STANDING_CODE},
        "major": {"health": 2, "codes": STANDING_CODE},
        "critical": {"health": 3, "codes": f"{STANDING_CODE} 80E01801"},
    }
    unhealthy = {
        "one code more": {"health": 2, "codes": f"{STANDING_CODE} 80E18402"},
        "no code": {"health": 2},
        "codes cannot be read": {"health": 2, "codes": STANDING_CODE, "fail_errorcode": -8005},
        "health cannot be read": {"codes": STANDING_CODE, "fail_health": -8005},
        "lost": {"health": 0xFFFFFFFF, "codes": STANDING_CODE},
    }
    flag = f"--ignore_fault_codes={STANDING_CODE},80E01801"
    assert list_healthy(make_rig, healthy | unhealthy, flag) == list(healthy)


def test_standing_code_of_the_310b4_is_not_ignored_by_default(make_rig):
    assert list_healthy(make_rig, {"sound": {}, "major": {"health": 2, "codes": STANDING_CODE}}) == ["sound"]


def test_scheduler_and_check_agree_that_a_chip_with_a_listed_major_code_is_healthy(rig):
    flag = f"--ignore_fault_codes={STANDING_CODE}"
    rig.driver.set(0, health=2, codes=STANDING_CODE)
    rig.start_plugin(flag)
    assert rig.offer(0) == ({"Healthy"}, True, 4)
    assert list_findings(run_check(rig, 0, flags=[flag]), "fail") == []


# --- A mount's source must be of the right kind ---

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


# --- A socket that may not be opened ---


@BOTH_MODES
def test_daemon_gives_the_systems_error_for_kubelet_sock_and_registers_once_it_may(rig, mode):
    drop_capabilities(rig)
    (rig.kubelet.directory / "kubelet.sock").chmod(0)
    line = rig.launch_plugin(*mode).wait_for_log(r"(WARNING|ERROR).*kubelet\.sock")
    assert "Permission denied" in line and "is it running" not in line
    (rig.kubelet.directory / "kubelet.sock").chmod(0o700)
    rig.wait_for_registration(1)


@pytest.mark.parametrize("name", ["device-plugins/kubelet.sock", "pod-resources/kubelet.sock"])
def test_check_gives_the_systems_error_for_a_socket_of_the_kubelet(rig, name):
    drop_capabilities(rig)
    (rig.kubelet.directory.parent / name).chmod(0)
    check(rig.launch_plugin("--check"), 1, f"fail kubelet: (?=.*{name}).*Permission denied")


# --- What --check says of a pod ---

RUNTIME_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


def run_pod(rig, name, chips, **container):
    pod = rig.make_pod(name, rig.ask(*chips), Ask([]))
    pod["spec"]["containers"][0].update(container)
    rig.admit(rig.bind(pod, lock=False))


def read_pod_warnings(rig):
    """By the pod's name."""
    warnings = [line for line in list_findings(run_check(rig, 0), "warn") if line.startswith("warn pods: ")]
    return {name: line for line in warnings for name in re.findall(r"default/([\w-]+)", line)}


@BOTH_MODES
def test_check_names_a_pod_that_selects_a_chip_beyond_its_own(make_rig, mode):
    rig = make_rig([make_chip("910B3", n, n) for n in range(16)])
    rig.start_plugin(*mode)
    wrong = {"hosts-number": ([4], "4"), "one-past": ([0], "1"), "one-of-two": ([2, 3], "0,2")}
    right = {"first": ([5], "0"), "both": ([6, 7], "0,1"), "second": ([8, 9], "1"), "no-npu": ([], "4")}
    right["expanded-later"] = ([10], "$(CHIPS)")
    for name, (chips, value) in (wrong | right).items():
        run_pod(rig, name, chips, env=[{"name": RUNTIME_VISIBLE, "value": value}])
    source = {"configMapKeyRef": {"name": "job", "key": "chips"}}
    run_pod(rig, "value-unknown", [11], env=[{"name": RUNTIME_VISIBLE, "valueFrom": source}])

    warnings = read_pod_warnings(rig)
    assert sorted(warnings) == sorted(wrong)
    assert [line for line in warnings.values() if not re.search(rf"{RUNTIME_VISIBLE}.*\b0\b", line)] == []


@BOTH_MODES
def test_check_allows_that_the_runtime_may_give_the_device_nodes_to_the_pods_user(rig, mode):
    rig.start_plugin(*mode)
    run_pod(rig, "job", [0], securityContext={"runAsUser": os.getuid() + 4000, "runAsGroup": os.getgid() + 4000})
    for node in rig.driver.dev.iterdir():
        node.chmod(0o660)
    warning = read_pod_warnings(rig)["job"]
    assert "device_ownership_from_security_context" in warning and "supplementalGroups" in warning
