"""Soft slices, vNPU clean-up, and nodes without Ascend Docker Runtime."""

import shutil

import pytest

from testbed.apiserver import Fault
from testbed.kubelet import AdmissionError
from testbed.process import until
from tests.helpers import HEALTHY, stays

SMALL, LARGE = "vir05_1c_16g", "vir10_3c_32g"
HOME = "usr/local/hami-vnpu-core"


def mounts_of(reply):
    return {mount.container_path: (mount.host_path, mount.read_only) for mount in reply.mounts}


def test_soft_slice_gets_the_go_plugins_mounts_and_its_folder_goes_with_the_pod(rig):
    rig.enable_soft_slicing()
    rig.start_plugin("--check_idle_vnpu_interval=1")
    until(lambda: rig.offer(0) == HEALTHY)
    assert (rig.api.node_annotations()["hami-vnpu-core"], rig.report()[0]["devcore"]) == ("true", 100)
    pods = [rig.assign(name, rig.ask(0, quota_mib=1000)) for name in ("ends", "stays")]
    names = [f"{pod['metadata']['uid']}_c0" for pod in pods]
    same = ["/usr/local/bin/npu-smi", "/etc/ascend_install.info", "/usr/local/Ascend/driver/lib64/driver"]
    for pod, name in zip(pods, names):
        assert mounts_of(rig.admit(pod)["c0"]) == {
            **{path: (path, True) for path in [*same, "/usr/local/Ascend/driver/version.info"]},
            "/hami-vnpu-core": (f"/{HOME}", True),
            "/etc/ld.so.preload": (f"/{HOME}/ld.so.preload", True),
            "/hami-shared-region": ("/usr/local/hami-shared-region", False),
            "/hami-vnpu-shmem": (f"/{HOME}/containers/{name}", False),
        }
    ends, remains = (rig.host / HOME / "containers" / name for name in names)
    assert {path.stat().st_mode & 0o777 for path in (ends, rig.host / "usr/local/hami-shared-region")} == {0o777}
    (ends / "link").symlink_to(rig.assets)
    rig.api.update(rig.api.pod_path("ends"), {"status": {"phase": "Succeeded"}})
    until(lambda: not ends.exists())
    assert remains.exists()
    assert (rig.assets / "libvnpu.so").exists()


def test_soft_slice_whose_folder_cannot_be_made_is_refused_and_settled(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    (rig.host / HOME / "containers").touch()
    with pytest.raises(AdmissionError, match="pod default/job: cannot make the soft slice's folder"):
        rig.run_pod("job", rig.ask(0, quota_mib=1000), rig.ask(1))
    until(lambda: not rig.lock())
    assert rig.api.pod_annotations("job")["hami.io/bind-phase"] == "failed"


def test_library_is_staged_by_rename_and_soft_slicing_follows_its_presence(rig):
    rig.configure_node(hami_vnpu_core=True)
    daemon, staged = rig.start_plugin(), rig.host / HOME / "libvnpu.so"
    daemon.wait_for_log("soft slicing is off: there is no .*libvnpu.so")
    assert (rig.api.node_annotations()["hami-vnpu-core"], rig.report()[0]["devcore"]) == ("false", 20)
    assert not rig.driver.shared()

    rig.enable_soft_slicing()
    until(lambda: rig.api.node_annotations()["hami-vnpu-core"] == "true")
    with staged.open("rb") as mapped:
        (rig.assets / "libvnpu.so").write_bytes(b"newer")
        until(lambda: staged.read_bytes() == b"newer")
        assert mapped.read(4) == b"\x7fELF"

    daemon.stop()
    shutil.rmtree(rig.assets)
    rig.start_plugin()
    assert "NPU_MEM_QUOTA" in rig.run_pod("job", rig.ask(0, quota_mib=1000))[0]


def test_busy_chip_is_fenced_for_the_scheduler_only_and_device_share_is_kept_on(rig):
    rig.enable_soft_slicing(filterDevices={"index": [7]})
    rig.driver.set(1, busy=1)
    rig.start_plugin().wait_for_log("chip 1 .* takes no new pods: .*-8013")
    until(lambda: [rig.offer(n) for n in range(3)] == [HEALTHY, ({"Healthy"}, True, 0), HEALTHY])
    rig.driver.set(1, busy=0)
    (rig.driver.state / "share2").unlink()
    until(lambda: rig.offer(1) == HEALTHY and rig.driver.shared() == set(range(7)))


def count_lists(rig):
    return sum(request.startswith("GET /api/v1/pods") for request in rig.api.requests)


def test_only_the_unambiguous_leak_is_destroyed(rig):
    rig.configure_node(filterDevices={"index": [7]})
    daemon = rig.start_with_metrics("--check_idle_vnpu_interval=1")
    rig.run_pod("downloading", rig.ask(0, template=SMALL))
    rig.run_pod("one-of-two", rig.ask(1, template=SMALL))
    kept = {rig.driver.create_vnpu(n, SMALL) for n in (0, 1, 1, 7)}
    kept |= {rig.driver.create_vnpu(2, SMALL, used) for used in (1, 0xFFFFFFFF)}
    rig.api.requests.clear()
    leak = rig.driver.create_vnpu(0, LARGE)
    assert f"vNPU {leak} ({LARGE}) on chip 0" in until(lambda: rig.api.events("VNPUReclaimed"))[0]
    assert count_lists(rig) >= 2
    assert not any("resourceVersion" in request for request in rig.api.requests)
    daemon.wait_for_log("on chip 1 is kept: its ownership is ambiguous while default/one-of-two")
    assert stays(lambda: rig.driver.vnpus() == kept, 2)
    assert rig.driver.log() == ["init", f"destroy {leak}"]
    assert rig.scrape("ascend_device_plugin_vnpus_reclaimed_total") == [1]


def test_changed_restart_count_and_failed_lists_start_the_sweeps_again(rig):
    daemon = rig.start_plugin("--check_idle_vnpu_interval=1")
    rig.run_pod("crashing", rig.ask(0, template=SMALL))

    def crash():
        status = {"name": "c0", "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "restartCount": count_lists(rig)}
        rig.api.update(rig.api.pod_path("crashing"), {"status": {"containerStatuses": [status]}})

    faults = [Fault("GET /api/v1/pods", times=3, before=crash), Fault("GET /api/v1/pods", status=400)]
    rig.api.requests.clear()
    rig.api.faults += faults
    rig.driver.create_vnpu(0, SMALL)
    until(lambda: not rig.driver.vnpus())
    assert count_lists(rig) == 3 + 1 + 2
    daemon.wait_for_log("destroying nothing, since pods cannot be listed")


def test_force_deleted_pod_keeps_its_vnpu_even_while_the_kubelet_is_down(rig):
    daemon = rig.start_plugin("--check_idle_vnpu_interval=1")
    rig.run_pod("job", rig.ask(0, template=SMALL))
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.api.delete_pod("job")
    daemon.wait_for_log("ambiguous while default/job")
    rig.kubelet.stop()
    daemon.wait_for_log("destroying nothing.*the kubelet does not answer")
    assert stays(lambda: rig.driver.vnpus() == {vnpu}, 2.5)


@pytest.mark.parametrize(("interval", "used"), [(0, 0), (1, 1)], ids=["turned-off", "none-unbound"])
def test_sweep_with_nothing_to_do_asks_nothing(rig, interval, used):
    vnpu = rig.driver.create_vnpu(0, SMALL, used)
    rig.start_plugin(f"--check_idle_vnpu_interval={interval}")
    assert stays(lambda: rig.driver.vnpus() == {vnpu} and not count_lists(rig), 2.5)


def test_device_specs_carry_the_chips_nodes_and_refuse_a_template(rig):
    (rig.host / "dev").mkdir()
    (rig.host / "dev/hisi_hdc").touch()
    rig.start_plugin("--pass_device_specs")
    reply = rig.admit(rig.assign("job", rig.ask(5, 2)))["c0"]
    nodes = ["/dev/davinci5", "/dev/davinci2", "/dev/davinci_manager", "/dev/hisi_hdc"]
    assert [(d.host_path, d.container_path, d.permissions) for d in reply.devices] == [(n, n, "rw") for n in nodes]
    assert mounts_of(reply) == {"/usr/local/Ascend/driver/lib64": ("/usr/local/Ascend/driver/lib64", True)}
    with pytest.raises(AdmissionError, match=f"pod default/sliced: .*{SMALL}, which only Ascend Docker Runtime"):
        rig.run_pod("sliced", rig.ask(0, template=SMALL))
    until(lambda: not rig.lock())
    assert rig.api.pod_annotations("sliced")["hami.io/bind-phase"] == "failed"
