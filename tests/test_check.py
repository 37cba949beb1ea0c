"""--check finds the causes behind the usual reports."""

import re
import shutil

from testbed.apiserver import Fault, merge_patch
from testbed.process import until
from testbed.scheduler import LOCK, format_lock


def check(process, code, *patterns):
    assert process.wait() == code
    assert [pattern for pattern in patterns if not re.search(f"^{pattern}", process.log(), re.MULTILINE)] == []
    return process.log()


def set_allocatable(rig, count):
    rig.api.update(rig.api.node_path, {"status": {"allocatable": {"huawei.com/Ascend910B3": str(count)}}})


def test_sound_node_passes_with_no_further_flags_and_nothing_is_written(rig):
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.start_plugin()
    rig.run_pod("job", rig.ask(2, template="vir05_1c_16g"))
    set_allocatable(rig, 32)
    rig.api.annotate_node({"hami.io/node-handshake-Ascend910B3": "Requesting_2026-03-02 10:00:00"})
    del rig.environment["ASCEND_DOCKER_RUNTIME"], rig.environment["NODE_NAME"]  # only the daemon has these
    objects = dict(rig.api.objects)
    row = f"2 +2/0 +2 +910B3 +{rig.driver.uuid(2)} +healthy +3002/65536 +1/4 +default/job/c0:vir05_1c_16g$"
    output = check(rig.spawn("--check"), 0, row)
    assert {line.split()[0] for line in output.partition("\n\n")[2].splitlines()} == {"ok"}
    assert (rig.api.objects, len(rig.kubelet.registrations), set(rig.driver.log())) == (objects, 1, {"init"})


def test_warnings_name_pods_and_ids_but_do_not_fail(rig):
    rig.driver.set(7, hbm_mib=32768)
    rig.start_plugin("--check_idle_vnpu_interval=0")
    set_allocatable(rig, 32)
    leak = rig.driver.create_vnpu(5, "vir10_3c_32g")
    rejected = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices present"}
    for name, container, status in [
        ("root", {"securityContext": {"privileged": True}}, {}),
        ("picky", {"env": [{"name": "ASCEND_VISIBLE_DEVICES", "value": "7"}]}, {}),
        ("rebooted", {}, rejected),
    ]:
        containers = [merge_patch(rig.assign(name, rig.ask(0), lock=False)["spec"]["containers"][0], container)]
        rig.api.update(rig.api.pod_path(name), {"spec": {"containers": containers}, "status": status})
    rig.assign("stray", rig.ask(1), lock=False, assigned=False)
    rig.api.update(rig.api.pod_path("stray"), {"status": {"phase": "Failed"}})
    rig.api.forbidden.add("create events")
    check(
        rig.spawn("--check"),
        0,
        "warn chips: chip 7 .* has 32768 MiB, but memoryAllocatable is 65536",
        "warn api: no right to create events",
        "warn scheduler: no scheduler has answered the handshake",
        "warn runtime: no sign of Ascend Docker Runtime",
        f"warn vnpus: vNPU {leak} .* on chip 5 is leaked",
        "warn pods: chip 0 .* is booked for 131072 MiB of its 65536",
        "warn pods: pod default/root is privileged",
        "warn pods: pod default/picky sets its own ASCEND_VISIBLE_DEVICES",
        "warn pods: pod default/rebooted was rejected .*after a reboot",
        "warn pods: pod default/stray skipped the scheduler",
    )


def test_what_takes_chips_out_of_service_fails(rig):
    rig.enable_soft_slicing()
    rig.start_plugin()
    until(lambda: len(rig.driver.shared()) == 8)
    rig.plugin.stop()
    rig.kubelet.stop()
    library = rig.host / "usr/local/hami-vnpu-core/libvnpu.so"
    library.write_bytes(library.read_bytes()[:18] + b"\x16\0")  # s390
    (rig.driver.state / "share3").unlink()
    rig.driver.set(1, health=3, codes="80E01801")
    rig.driver.set(6, name="910B9")
    rig.api.annotate_node({LOCK: format_lock("vanished", age_seconds=100)})
    rig.api.forbidden.add("patch pods")
    check(
        rig.launch_plugin("--check"),
        1,
        "fail config: chip 6 .* is a 910B9",
        "fail chips: chip 1 .* 0x80E01801",
        "fail chips: chip 3 .* device-share is off",
        "fail api: no right to patch pods",
        "fail kubelet: nothing answers at .*device-plugins/kubelet.sock",
        f"fail report: annotation .* disagree on .*{rig.driver.uuid(1)}",
        "fail report: allocatable huawei.com/Ascend910B3 is 0, but the chips give 24",
        "fail lock: the node lock of default/vanished is 1.. s old and its pod is gone",
        "warn soft slicing: .* another architecture",
    )
    assert 3 not in rig.driver.shared()


def test_hung_driver_and_api_are_named_and_the_rest_is_still_checked(rig):
    rig.configure_node(hami_vnpu_core=True)
    rig.driver.set(2, hang="all")
    rig.api.faults.append(Fault(times=float("inf"), delay=60))
    patterns = ["fail driver: card 2 device 0: no answer", "fail api: no answer", "warn pods: cannot check"]
    check(
        rig.launch_plugin("--check"),
        1,
        *patterns,
        r"0 .* healthy .* \? +\?$",
        "warn soft slicing: .*there is no .*libvnpu.so",
    )


def test_missing_driver_and_credentials_are_named(rig):
    shutil.rmtree(rig.host)
    rig.kubeconfig.unlink()
    patterns = ["fail driver: cannot load libdcmi.so", "fail api: no credentials", "warn chips: cannot check"]
    check(rig.launch_plugin("--check"), 1, *patterns)


def test_chip_without_a_config_entry_is_named(rig):
    rig.config_file.write_text(rig.config_file.read_text().replace("chipName: 910B3", "chipName: other"))
    check(rig.launch_plugin("--check"), 1, "fail config: .* no chipName '910B3'")
